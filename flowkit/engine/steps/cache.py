"""Results that stand in for running a sealed step: where each is kept, and who may reuse it.

An entry is a stream of its own, named by a digest of all that the result depends on. Its last event
is the result that stands, and that event's time is what a TTL is measured from.
"""

from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from flowkit.definition.action import Action
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.engine.logs import log
from flowkit.engine.steps.call import StepCall
from flowkit.errors import InvalidValue
from flowkit.workspace import CacheConflict, CacheCorruptionDetected, CachePolicy, Files
from flowkit.workspace.boundary import Evidence
from journal import Transaction, WriteTransaction
from projections.flows.events import NULL, ResultCached, StepCompleted, cache_stream


class StepCache:
    """Call `reuse`, and `share` if the step had to run. Of two results the first stands."""

    def __init__(self, call: StepCall, action: Action[..., Any], files: Files | None) -> None:
        self._call = call
        self._action = action
        self._files = files
        self._policy = action.cache if isinstance(action.cache, CachePolicy) else CachePolicy()
        self._services = call.run.services
        self._workspace = call.run.services.settings.workspace
        self._reads = ""
        """The fingerprint of the files that the step reads."""
        self._stream = ""
        self._seen_version = 0

    @staticmethod
    def applies_to(call: StepCall, action: Action[..., Any]) -> bool:
        return action.tier == "sealed" and (bool(action.cache) or call.declared_key is not None)

    async def reuse(self) -> msgspec.Raw | None:
        """Make the cached result the step's own, with its outputs, if there is one that can be."""
        if self._files and self._workspace:
            self._reads = await self._services.threads.call(self._workspace.fingerprint, self._files)
        self._stream = self._stream_name()
        with self._services.journal.read() as tx:
            self._seen_version = tx.version(self._stream)
            cached = self._fresh(tx)
        must_run = self._call.address in self._call.run.history.generations  # Someone asked to have it rerun.
        return None if cached is None or must_run else await self._adopt(cached)

    async def share(self, completed: StepCompleted, evidence: Evidence | None) -> StepCompleted:
        """Offer a result to the cache, and return the one that stands: another step may have been first."""
        if evidence and (evidence.uncacheable or evidence.reads != self._reads):
            return completed
        call = self._call
        ours = ResultCached(
            call.name, completed.value, msgspec.Raw(msgspec.json.encode(evidence)) if evidence else NULL
        )
        first = await call.run.writer.transact(partial(self._offer, ours))
        if first == ours:
            return completed
        if self._policy.nondeterministic:
            return replace(completed, value=await self._adopt(first) or completed.value)
        theirs = self._action.contract.result.decode(first.value, "the cached result")
        if (theirs,) != call.result or first.evidence != ours.evidence:
            raise CacheConflict(call.name)
        return completed

    def _offer(self, ours: ResultCached, tx: WriteTransaction) -> ResultCached:
        theirs = self._fresh(tx) if tx.version(self._stream) > self._seen_version else None
        if theirs is None:
            tx.append(self._stream, ours)
        return theirs or ours

    def _fresh(self, tx: Transaction) -> ResultCached | None:
        record = tx.event(self._stream, tx.version(self._stream))
        if record and isinstance(record.event, ResultCached) and self._policy.is_fresh(tx.now - record.at):
            return record.event
        return None

    async def _adopt(self, cached: ResultCached) -> msgspec.Raw | None:
        try:
            value = self._action.contract.result.decode(cached.value, "the cached result")
            if self._files is not None and self._workspace:
                evidence = msgspec.json.decode(cached.evidence, type=Evidence)
                if not await self._services.threads.call(self._workspace.reuse, self._files, evidence):
                    return None
            return self._call.store(value)
        except (InvalidValue, CacheCorruptionDetected) as error:
            log("warning", "a cached result cannot be used", step=self._call.name, error=str(error))
            return None

    def _stream_name(self) -> str:
        call, files, policy = self._call, self._files, self._policy
        environment, history = self._services.settings.cache_environment, call.run.history
        # A key alone reaches past its round only when all else that the step depends on has been declared.
        is_fully_declared = environment is not None and files is not None and files.mode == "hard"
        scope = policy.scope if self._action.cache or is_fully_declared else "round"
        within = {"flow": history.flow, "round": history.round}.get(scope)
        facts = [
            self._identity(),
            files,
            self._reads,
            call.ceiling.groups,
            environment,
            policy.nondeterministic,
            within,
        ]
        key = digest(material_of(facts, class_name), size=16)
        return cache_stream(key, call.run.id if scope in ("run", "round") else None)

    def _identity(self) -> object:
        call, action = self._call, self._action
        if call.declared_key is None:
            return ["input", action.key, {name: known.value for name, known in call.arguments.items()}]
        if call.key_is_object:  # It belongs to the caller, and so survives a change of the action's name.
            return ["object", call.declared_key, action.version]
        return ["text", call.declared_key, action.name, action.version, action.contract.result.signature]
