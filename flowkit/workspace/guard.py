"""The checks that the services make before they act."""

import os
from pathlib import Path
from typing import Literal, TypeAlias

from flowkit.authority.capabilities import Ceiling, Pattern, takes_path
from flowkit.authority.effects import Effects, covered
from flowkit.workspace.declarations import Files
from flowkit.workspace.errors import CapabilityDenied
from journal.common.journal_files import lies_in_journal

StrPath: TypeAlias = str | os.PathLike[str]
Access: TypeAlias = Literal["read", "write"]

_OUTSIDE_FIX = (
    "the path is not in the workspace, so add it, or a pattern that starts with / and matches it, "
    "to each capabilities= from the engine to the action"
)


class Guard:
    """Checks one step's requests. A path is judged by where it leads, not by how it is spelled."""

    def __init__(self, root: StrPath, ceiling: Ceiling, effects: Effects | None, files: Files | None) -> None:
        self.root = Path(root).resolve()
        self.ceiling = ceiling
        self._effects = effects if effects and effects.mode == "hermetic" else None
        self._files = files if files and files.mode == "hard" else None

    def require(self, operation: str, resource: str) -> None:
        """Raise unless the ceiling grants a request."""
        if takes_path(operation):
            self.require_path(operation, self.resolve(resource), folder=resource.endswith("/"))
        elif not self.ceiling.allows(operation, resource):
            raise CapabilityDenied(operation, resource)

    def resolve(self, path: StrPath, *, follow_last: bool = True) -> Path:
        """Return where a path leads from the workspace. Without `follow_last`, a link is itself the goal."""
        full = self.root / path
        if follow_last or full.name == "..":
            return Path(os.path.realpath(full))
        return Path(os.path.realpath(full.parent), full.name)

    def require_path(self, operation: str, real: Path, *, folder: bool = False) -> None:
        """Raise unless the ceiling grants an operation on a resolved path.

        A pattern that starts with a slash is shown the whole path, and any other the path from the
        workspace, so that the names above the workspace cannot satisfy it. A path outside the workspace
        has only its whole name, which a relative pattern does not match.
        """

        def grants(pattern: Pattern) -> bool:
            name = str(real) if pattern.resource.startswith("/") else self.name_of(real)
            return pattern.matches(operation, name) or (folder and pattern.matches(operation, f"{name}/"))

        if not self.ceiling.satisfies(grants):
            fix = None if real.is_relative_to(self.root) else _OUTSIDE_FIX
            raise CapabilityDenied(operation, self.name_of(real), fix=fix)

    def require_file(self, access: Access, real: Path, *, folder: bool = False, alias: StrPath = "") -> None:
        """Raise unless the ceiling, the effects and the boundary all allow an access.

        `alias` is the path as it was given. A boundary measures its reads through links, so it counts there.
        """
        operation, name = f"fs:{access}", self.name_of(real)
        self.require_path(operation, real, folder=folder)
        if lies_in_journal(real):
            fix = "it belongs to a journal: open that with `Journal`, or copy it with `journal backup`"
            raise CapabilityDenied(operation, name, "journal", fix)
        if self._effects:
            entries = self._effects.reads if access == "read" else self._effects.writes
            spellings = [name, str(real), f"{name}/", f"{real}/"] if folder else [name, str(real)]
            if real == self.root:
                spellings.append("")  # No entry covers a dot, and `**` must cover the workspace itself.
            if not any(covered(entries, spelling) for spelling in spellings):
                raise CapabilityDenied(operation, name, "effects", f"add the path to Effects({access}s=)")
        if self._files:
            paths, routes = self._files.change_set, [real]
            if access == "read":
                paths |= self._files.read_set
                if alias and ".." not in Path(alias).parts:
                    routes.append(self.root / alias)
            names = [self.name_of(route) for route in routes if route.is_relative_to(self.root)]
            if not any(n in paths or (folder and (n == "." or paths.reaches_into(n))) for n in names):
                raise CapabilityDenied(operation, name, "files", f"add the path to Files({access}s=)")

    def name_of(self, path: Path) -> str:
        """Return a path from the workspace if it lies inside, and whole if not."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)
