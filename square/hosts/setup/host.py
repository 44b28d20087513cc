"""What the setup of every host has."""

import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from square.delivery.ledger import ledger_path
from square.delivery.transports import Program
from square.errors import SquareError
from square.results import Result

COMMAND = (sys.executable, "-P", "-m", "square")
"""This very interpreter, whatever the host's PATH is. Without -P it would import a project's own `square`."""

_VERSION_SECONDS = 15


class Finding(Result, frozen=True):
    """Something that is wrong, and the command that mends it if there is one."""

    problem: str
    command: str | None = None


class HostSetup(ABC):
    """The setup of one agent host. `folder` holds its settings, and `path` is our main file there."""

    name: str
    file: str
    package: str
    oldest: tuple[int, ...]
    """Earlier versions lack something that delivery needs, or were never tried."""
    next_step: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / self.file

    @abstractmethod
    def install(self, *, force: bool) -> bool:
        """Install the hooks or the plugin, and return whether that changed anything."""

    @abstractmethod
    def uninstall(self) -> bool:
        """Remove the hooks or the plugin, and return whether that changed anything."""

    def findings(self) -> Iterator[Finding]:
        """Yield whatever keeps the hooks or the plugin from working."""
        if (version := self.version()) is not None and version < self.oldest:
            found, needed = (".".join(map(str, numbers)) for numbers in (version, self.oldest))
            yield Finding(
                f"{self.name} is version {found}, and square needs {needed} or later",
                f"npm install --global {self.package}",
            )

    def version(self) -> tuple[int, ...] | None:
        """Return the version of the host's program, unless that is not on the PATH or does not say."""
        _, output = Program(self.name, os.environ).run("--version", timeout=_VERSION_SECONDS)
        found = re.search(rb"(\d+)\.(\d+)\.(\d+)", output)
        return tuple(map(int, found.groups())) if found else None

    def needs_install(self, problem: str) -> Finding:
        """Return a finding that installing mends."""
        return Finding(problem, f"square install {self.name}")


def make_ledger_folder() -> bool:
    """Make the ledger's folder, which a sandboxed command could not, and return whether it was missing."""
    folder = ledger_path(os.environ).parent
    was_missing = not folder.is_dir()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SquareError("io", f"{folder} cannot be made: {error.strerror}") from None
    return was_missing
