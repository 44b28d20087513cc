"""What is done around an attempt: the cache before it, the workspace's snapshot and boundary about it."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import msgspec

from flowkit.engine.context import StepContext
from flowkit.engine.logs import log
from flowkit.engine.step import result_codec
from flowkit.errors import DeclarationError, Defect, InvalidValue
from flowkit.plan.identity import class_name, digest, material_of
from flowkit.workspace import (
    CacheCorruptionDetected,
    CachePolicy,
    Evidence,
    Files,
    SnapshotBoundaryRequired,
    Workspace,
)
from journal import Transaction, WriteTransaction
from projections.flows.events import NULL, ResultCached, StepCompleted, cache_stream

if TYPE_CHECKING:
    from flowkit.engine.attempts import AttemptedStep


class CacheConflict(Defect):
    """Two runs got different results under one cache key."""

    code = "cache_conflict"


class Surroundings:
    """For one turn of one step. A failure before the attempt is kept, and becomes the attempt's."""

    def __init__(self, step: "AttemptedStep") -> None:
        self._step = step
        self._action = step.target
        self._worker = step.drive.worker
        self._in_thread = self._worker.threads.call
        self._policy = self._action.cache if isinstance(self._action.cache, CachePolicy) else CachePolicy()
        self._files: Files | None = None
        self._snapshot: str | None = None
        self._entry: tuple[str, int] | None = None
        """The cache entry's stream, and its version when it was looked at."""
        self._reads = ""
        self._obstacle: Exception | None = None

    async def reuse(self) -> bool:
        """Settle the step from the cache, and say whether that was possible."""
        try:
            self._files = self._declared_files()
            cached = await self._look_up()
            if cached is None or not await self._restore(cached):
                return False
            value = result_codec(self._step.call).decode(cached.value, "the cached result")
        except InvalidValue:
            return False
        except Exception as error:
            self._obstacle = error
            return False
        record = self._step.record
        completed = StepCompleted(self._step.address, self._step.store(value), cached=True)
        self._step.drive.ledger.record(self._step.started(record.attempt if record else 1), completed)
        return True

    async def prepare(self) -> str | None:
        """Put a compensable step's files as they were before its first attempt, and return that snapshot."""
        if self._action.tier == "compensable" and self._obstacle is None:
            record = self._step.record
            try:
                if record and record.snapshot:
                    self._snapshot = record.snapshot
                    await self._in_thread(self._workspace().restore, self._snapshot)
                else:
                    self._snapshot = await self._in_thread(self._workspace().snapshot, self._files)
            except Exception as error:
                self._obstacle = _as_defect(error, "snapshot or restore")
        return self._snapshot

    async def around(self, context: StepContext, run: Callable[[], Awaitable[object]]) -> StepCompleted:
        """Run the attempt inside its boundary, and return its completion."""
        if self._obstacle is not None:
            raise self._obstacle
        context.files = self._files
        workspace = self._worker.settings.workspace
        evidence: Evidence | None = None
        with ExitStack() as held:
            boundary = None
            if self._files is not None:
                boundary = held.enter_context(await self._in_thread(self._workspace().boundary, self._files))
            elif workspace and (self._snapshot or (self._action.effects and self._action.effects.writes)):
                held.enter_context(await self._in_thread(workspace.claim, self._action.effects))
            try:
                value = self._step.store(await run())
            finally:
                changed = await self._changes()
            if boundary is not None:
                evidence = await self._in_thread(boundary.finish)
        deviations = (
            tuple(f"{each.code}: {', '.join(each.paths)}" for each in evidence.deviations) if evidence else ()
        )
        cacheable = evidence is None or (evidence.uncacheable is None and evidence.reads == self._reads)
        if self._entry is not None and cacheable:
            value = await self._share(value, evidence)
        return StepCompleted(self._step.address, value, changed=changed, deviations=deviations)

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

    async def _changes(self) -> tuple[str, ...]:
        if self._snapshot is None:
            return ()
        try:
            return tuple((await self._in_thread(self._workspace().diff, self._snapshot))[:1000])
        except Exception as error:
            raise _as_defect(error, "compare") from error

    async def _look_up(self) -> ResultCached | None:
        step = self._step
        if self._action.tier != "sealed" or not (self._action.cache or step.declared_key is not None):
            return None
        if self._files is not None:
            self._reads = await self._in_thread(self._workspace().fingerprint, self._files)
        stream = self._stream()
        with self._worker.journal.read() as tx:
            self._entry = stream, tx.version(stream)
            # A step that someone asked to have run again must really run.
            return None if step.drive.history.generations[step.address] else self._fresh_entry(tx, stream)

    def _stream(self) -> str:
        step, action, environment = self._step, self._action, self._worker.settings.cache_environment
        if step.declared_key is None:
            identity: object = [
                "input",
                action.key,
                {name: known.value for name, known in step.arguments.items()},
            ]
        elif step.key_is_object:
            identity = ["object", step.declared_key, action.version]
        else:
            identity = [
                "text",
                step.declared_key,
                action.name,
                action.version,
                action.contract.result.signature,
            ]
        bounded = environment is not None and self._files is not None and self._files.mode == "hard"
        scope = self._policy.scope if action.cache or bounded else "run"
        facts = [
            identity,
            self._files,
            self._reads,
            step.ceiling.groups,
            environment,
            self._policy.nondeterministic,
        ]
        flow = step.drive.history.flow if scope == "flow" else None
        key = digest(material_of(facts, class_name), flow, size=16)
        return cache_stream(key, step.drive.id if scope == "run" else None)

    def _fresh_entry(self, tx: Transaction, stream: str) -> ResultCached | None:
        record = tx.event(stream, tx.version(stream))
        if record and isinstance(record.event, ResultCached) and self._policy.is_fresh(tx.now - record.at):
            return record.event
        return None

    async def _restore(self, cached: ResultCached) -> bool:
        if self._files is None:
            return True
        try:
            evidence = msgspec.json.decode(cached.evidence, type=Evidence)
            return bool(await self._in_thread(self._workspace().reuse, self._files, evidence))
        except CacheCorruptionDetected as error:
            log(
                "warning",
                "cached outputs were damaged, so the step runs",
                step=self._step.name,
                error=str(error),
            )
            return False

    async def _share(self, value: msgspec.Raw, evidence: Evidence | None) -> msgspec.Raw:
        """Store a result, unless another run stored one meanwhile, and return the one that stands."""
        assert self._entry is not None
        stream, seen = self._entry
        ours = ResultCached(
            self._step.name, value, msgspec.Raw(msgspec.json.encode(evidence)) if evidence else NULL
        )

        def store(tx: WriteTransaction) -> ResultCached:
            first = self._fresh_entry(tx, stream) if tx.version(stream) > seen else None
            if first is None:
                tx.append(stream, ours)
            return first or ours

        first = await self._step.drive.ledger.transact(store)
        if (first.value, first.evidence) == (ours.value, ours.evidence):
            return value
        theirs = result_codec(self._step.call).decode(first.value, "the cached result")
        if not self._policy.nondeterministic and ([theirs], first.evidence) != (
            self._step.value,
            ours.evidence,
        ):
            raise CacheConflict(
                f"{self._step.name} gave two different results for one key: "
                "add what differs to its key, or declare CachePolicy(nondeterministic=True)"
            )
        return self._step.store(theirs) if await self._restore(first) else value


def _as_defect(error: Exception, doing: str) -> Defect:
    return error if isinstance(error, Defect) else Defect(f"could not {doing} the workspace: {error}")
