"""What is done around an attempt: the cache before it, the workspace's snapshot and boundary about it.

Each turn of a step goes `enter_and_reuse`, `prepare`, `around`, `leave`. What goes wrong in the first two
is raised by the third, so that it is recorded as the attempt's failure and the action's code never runs.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import msgspec

from flowkit.definition.identity import digest
from flowkit.engine.cache import CacheEntry
from flowkit.engine.context import StepContext
from flowkit.engine.logs import log
from flowkit.engine.workspace_turn import WorkspaceTurn
from flowkit.errors import DeclarationError, Defect, InvalidValue
from flowkit.workspace import (
    CacheConflict,
    CacheCorruptionDetected,
    Files,
    SnapshotBoundaryRequired,
    Workspace,
    WorkspaceFailed,
)
from flowkit.workspace.boundary import Evidence
from projections.flows.events import NULL, ResultCached, StepCompleted

if TYPE_CHECKING:
    from flowkit.engine.attempts import AttemptedStep

MAX_CHANGES_RECORDED = 1000


class Surroundings:
    """For one turn of one step."""

    def __init__(self, step: "AttemptedStep") -> None:
        self._step = step
        self._action = step.target
        self._worker = step.drive.worker
        self._in_thread = self._worker.threads.call
        self._files: Files | None = None
        self._snapshot: str | None = None
        self._turn: WorkspaceTurn | None = None
        self._entry: CacheEntry | None = None
        self._obstacle: Exception | None = None

    async def enter_and_reuse(self) -> bool:
        """Wait for the workspace. Then settle the step from the cache, and say whether that was possible."""
        step = self._step
        try:
            self._files = self._declared_files()
            await self._take_turn()
            if step.stopping:
                return False
            cached = await self._look_up()
            value = None if cached is None else await self._adopt(cached)
        except Exception as error:
            self._obstacle, value = error, None
        if value is not None:
            started = step.started(step.record.attempt if step.record else 1)
            step.drive.ledger.record(started, StepCompleted(step.address, value, cached=True))
        return value is not None

    async def prepare(self) -> str | None:
        """Undo what a compensable step's earlier attempts changed, and return its first snapshot."""
        if self._action.tier == "compensable" and self._obstacle is None:
            step, record = self._step, self._step.record
            try:
                if self._turn is None:
                    raise SnapshotBoundaryRequired(self._action.name)
                key = digest(step.drive.id, step.drive.history.round, step.address, size=16)
                self._snapshot = await self._turn.begin_attempt(key, record.snapshot if record else None)
            except Exception as error:
                self._obstacle = _as_defect(error, "snapshot or restore")
        return self._snapshot

    async def around(self, context: StepContext, run: Callable[[], Awaitable[object]]) -> StepCompleted:
        """Run the attempt inside its boundary, and return its completion."""
        if self._obstacle is not None:
            raise self._obstacle
        context.files, context.turn = self._files, self._turn
        try:
            completed = await self._within_boundary(run)
        finally:
            changed = await self._changes()
        return msgspec.structs.replace(completed, changed=changed)

    async def leave(self, *, will_retry: bool) -> None:
        """Let other steps have the workspace."""
        if self._turn is not None:
            try:
                with suppress(OSError):  # Whoever comes next clears up.
                    await self._turn.finish(will_retry=will_retry)
            finally:
                self._turn.abandon()

    async def _within_boundary(self, run: Callable[[], Awaitable[object]]) -> StepCompleted:
        effects = self._step.cell.vertex.effects
        with ExitStack() as held:
            boundary = None
            if self._files is not None:
                boundary = held.enter_context(await self._in_thread(self._workspace.boundary, self._files))
            elif self._snapshot or (self._worker.settings.workspace and effects and effects.writes):
                held.enter_context(await self._in_thread(self._workspace.claim, effects))
            value = self._step.store(await run())
            evidence: Evidence | None = boundary and await self._in_thread(boundary.finish)
        if (entry := self._entry) and (
            evidence is None or (evidence.uncacheable is None and evidence.reads == entry.reads)
        ):
            value = await self._share(entry, value, evidence)
        deviations = evidence.deviations if evidence else ()
        described = tuple(f"{each.code}: {', '.join(each.paths)}" for each in deviations)
        return StepCompleted(self._step.address, value, deviations=described)

    @property
    def _workspace(self) -> Workspace:
        if self._worker.settings.workspace is None:
            raise SnapshotBoundaryRequired(self._action.name)
        return self._worker.settings.workspace

    def _declared_files(self) -> Files | None:
        files, contract = self._action.files, self._action.contract
        declared = contract.invoke(files, contract.fresh(self._step.arguments)) if callable(files) else files
        if not isinstance(declared, Files | None):
            raise DeclarationError(f"the files of {self._action.name} must be a Files(...), not {declared!r}")
        return declared

    async def _take_turn(self) -> None:
        step, worker = self._step, self._worker
        if worker.settings.workspace is None:
            return
        self._turn = WorkspaceTurn(
            worker.settings.workspace,
            self._files,
            undoable=self._action.tier == "compensable",
            threads=worker.threads,
            lines=worker.workspace_lines,
            is_interrupted=lambda: (
                step.stopping or bool(step.nest and step.context and step.context.interrupted)
            ),
            where={"execution": step.drive.id, "step": step.name},
        )
        try:
            await step.interruptibly(self._turn.take())
        except Exception as error:
            raise _as_defect(error, "take a turn in") from error

    async def _changes(self) -> tuple[str, ...]:
        try:
            return tuple((await self._turn.end_attempt())[:MAX_CHANGES_RECORDED]) if self._turn else ()
        except Exception as error:
            raise _as_defect(error, "compare") from error

    async def _look_up(self) -> ResultCached | None:
        step = self._step
        if self._action.tier != "sealed" or not (self._action.cache or step.declared_key is not None):
            return None
        reads = await self._in_thread(self._workspace.fingerprint, self._files) if self._files else ""
        self._entry = CacheEntry(step, self._files, reads)
        with self._worker.journal.read() as tx:
            cached = self._entry.look_up(tx)
        # A step that someone asked to have run again must really run.
        return None if step.address in step.drive.history.generations else cached

    async def _adopt(self, cached: ResultCached) -> msgspec.Raw | None:
        """Make a cached result the step's own, with its outputs, or return nothing if it cannot be."""
        try:
            value = self._action.contract.result.decode(cached.value, "the cached result")
            if self._files is not None:
                evidence = msgspec.json.decode(cached.evidence, type=Evidence)
                if not await self._in_thread(self._workspace.reuse, self._files, evidence):
                    return None
            return self._step.store(value)
        except (InvalidValue, CacheCorruptionDetected) as error:
            log("warning", "a cached result cannot be used", step=self._step.name, error=str(error))
            return None

    async def _share(self, entry: CacheEntry, value: msgspec.Raw, evidence: Evidence | None) -> msgspec.Raw:
        """Offer a result to the cache, and return the one that stands: another step may have been first."""
        step = self._step
        ours = ResultCached(
            step.name, value, msgspec.Raw(msgspec.json.encode(evidence)) if evidence else NULL
        )
        first = await step.drive.ledger.transact(lambda tx: entry.offer(tx, ours))
        if first is ours or first == ours:
            return value
        if entry.policy.nondeterministic:
            return await self._adopt(first) or value
        theirs = self._action.contract.result.decode(first.value, "the cached result")
        if (theirs,) != step.value or first.evidence != ours.evidence:
            raise CacheConflict(step.name)
        return value


def _as_defect(error: Exception, doing: str) -> Defect:
    if isinstance(error, Defect):
        return error
    return WorkspaceFailed(f"could not {doing} the workspace: {error}")
