"""What is done in the workspace around an attempt: its lock, its snapshot and its file boundary."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.identity import digest
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.phases import StepState
from flowkit.engine.steps.workspace_lock import WorkspaceLock
from flowkit.errors import DeclarationError, Defect
from flowkit.workspace import Files, SnapshotBoundaryRequired, WorkspaceFailed
from flowkit.workspace.boundary import Evidence
from projections.flows.events import StepCompleted

MAX_CHANGES_RECORDED = 1000


class WorkspaceScope:
    """For one turn of one step: `enter`, `take_snapshot`, `watch`, and in any case `leave`."""

    def __init__(self, call: StepCall, action: Action[..., Any], state: StepState) -> None:
        self.files: Files | None = None
        self.lock: WorkspaceLock | None = None
        self._call = call
        self._action = action
        self._state = state
        self._workspace = call.run.services.settings.workspace
        self._in_thread = call.run.services.threads.call
        self._is_compensable = action.tier == "compensable"

    async def enter(self) -> None:
        """Work out which files the step declares, and wait for the lock."""
        call, declared = self._call, self._action.files
        files = call.invoke(declared) if callable(declared) else declared
        if not isinstance(files, Files | None):
            raise DeclarationError(f"the files of {call.name} must be a Files(...), not {files!r}")
        self.files = files
        if self._workspace is not None:
            self.lock = WorkspaceLock(self._workspace, files, call, undoable=self._is_compensable)
            with _as_defect("take a turn in"):
                await self.lock.take(lambda: self._state.stop_reason is not None)
        elif files is not None or self._is_compensable:
            raise SnapshotBoundaryRequired(call.name)

    async def take_snapshot(self) -> str | None:
        """Undo what a compensable step's earlier attempts changed, and return its first snapshot."""
        if self.lock is None or not self._is_compensable:
            return None
        run, record = self._call.run, self._call.record
        key = digest(run.id, run.history.round, self._call.address, size=16)
        with _as_defect("snapshot or restore"):
            return await self.lock.begin_attempt(key, record.snapshot if record else None)

    async def watch(self, run: Callable[[], Awaitable[object]]) -> tuple[StepCompleted, Evidence | None]:
        """Run the attempt inside its boundary. Return its completion, and what the boundary saw."""
        effects, workspace = self._call.cell.vertex.effects, self._workspace
        with ExitStack() as held:
            boundary = None
            if workspace and self.files is not None:
                boundary = held.enter_context(await self._in_thread(workspace.boundary, self.files))
            elif workspace and (self._is_compensable or (effects and effects.writes)):
                held.enter_context(await self._in_thread(workspace.claim, effects))
            try:
                value = self._call.store(await run())
            finally:
                with _as_defect("compare"):
                    changed = await self.lock.end_attempt() if self.lock else []
            evidence: Evidence | None = boundary and await self._in_thread(boundary.finish)
        deviations = (
            tuple(f"{each.code}: {', '.join(each.paths)}" for each in evidence.deviations) if evidence else ()
        )
        return StepCompleted(
            self._call.address, value, changed=tuple(changed[:MAX_CHANGES_RECORDED]), deviations=deviations
        ), evidence

    async def leave(self) -> None:
        """Let other steps have the workspace."""
        if self.lock is not None:
            record = self._call.record
            try:
                with suppress(OSError):  # Whoever comes next clears up.
                    await self.lock.finish(will_retry=record is not None and not record.settled)
            finally:
                self.lock.abandon()


@contextmanager
def _as_defect(doing: str) -> Iterator[None]:
    try:
        yield
    except Defect:
        raise
    except Exception as error:
        raise WorkspaceFailed(f"could not {doing} the workspace: {error}") from error
