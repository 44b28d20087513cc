"""The guarded services of one step."""

from functools import cached_property
from typing import TYPE_CHECKING

from flowkit.authority.capabilities import Ceiling
from flowkit.authority.effects import Effects
from flowkit.workspace.declarations import Files
from flowkit.workspace.fs import FileSystem
from flowkit.workspace.guard import Guard, StrPath
from flowkit.workspace.jj import Jj
from flowkit.workspace.spawn import Spawner

if TYPE_CHECKING:
    from flowkit.workspace.http import Http


class Services:
    """Files, programs, HTTP and jj, held to a ceiling. They hold nothing that needs closing.

    The file service also keeps to hermetic `effects` and hard `files`. Code that goes around the
    services is not restrained: this is no sandbox.
    """

    def __init__(
        self,
        workspace_root: StrPath,
        ceiling: Ceiling,
        effects: Effects | None = None,
        files: Files | None = None,
    ) -> None:
        self._guard = Guard(workspace_root, ceiling, effects, files)
        self.fs = FileSystem(self._guard)
        self.spawn = Spawner(self._guard)
        self.jj = Jj(self._guard)

    def require(self, operation: str, resource: str) -> None:
        """Raise `CapabilityDenied` unless a request is granted. For services of your own: `model:call`."""
        self._guard.require(operation, resource)

    @cached_property
    def http(self) -> "Http":
        """The HTTP service, which needs the `http` extra."""
        from flowkit.workspace.http import Http

        return Http(self._guard)
