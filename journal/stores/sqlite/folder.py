"""The folder beside the file, which holds locks, FIFOs and a checksum, and no data.

Whoever uses it must work without it, if more slowly or with fewer checks: it may be deleted at any
time, or be impossible to make.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from journal.common.forks import PrivateFile
from journal.common.gitignore import ignore_in


class Folder:
    """Its entries get the journal's own permissions, so those who share the file share them too."""

    def __init__(self, journal: Path, *, may_create: bool) -> None:
        self._journal = journal
        self._path = f"{journal}-locks"
        self._may_create = may_create

    def path_of(self, name: str) -> str:
        return f"{self._path}/{name}"

    def open_file(self, name: str) -> PrivateFile:
        return self._open(name, os.O_RDWR, lambda path: path.touch(0o600, exist_ok=False))

    def open_fifo(self, name: str) -> PrivateFile:
        # As its own writer, the waiter neither blocks in `open` nor sees an end of file.
        return self._open(name, os.O_RDWR | os.O_NONBLOCK, lambda path: os.mkfifo(path, 0o600))

    def _open(self, name: str, flags: int, make: Callable[[Path], None]) -> PrivateFile:
        path = self.path_of(name)
        for _ in range(8):  # A ring may take a FIFO away between its making and its opening.
            try:
                return PrivateFile(path, flags | os.O_NOFOLLOW)
            except FileNotFoundError:
                self._make(Path(path), make)
        return PrivateFile(path, flags | os.O_NOFOLLOW)

    def _make(self, path: Path, make: Callable[[Path], None]) -> None:
        mode = self._journal.stat().st_mode & 0o666
        if self._may_create:
            with suppress(FileExistsError):
                path.parent.mkdir(0o700)
                path.parent.chmod(path.parent.stat().st_mode & 0o2000 | mode | (mode & 0o444) >> 2)
                ignore_in(path.parent, ["*"]).chmod(mode)
        with suppress(FileExistsError, FileNotFoundError):
            make(path)
            path.chmod(mode)
