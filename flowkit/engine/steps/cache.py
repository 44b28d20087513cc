"""Results that stand in for running a sealed step: where each is kept, and who may reuse it.

An entry is a stream of its own, named by a digest of all that the result depends on but its code. The last
event that this code has written is the result that stands, and a TTL is measured from when that was made.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from flowkit.definition.action import Action
from flowkit.definition.callbacks import closure_of
from flowkit.definition.constants import Constants
from flowkit.definition.declaration import own_functions
from flowkit.definition.identity import (
    class_name,
    complete_material,
    digest,
    key_orders_in,
    material_of,
    material_of_arguments,
)
from flowkit.definition.origins import SCRIPT, digest_of_code
from flowkit.definition.references import Known
from flowkit.engine.logs import log
from flowkit.engine.steps.call import StepCall
from flowkit.errors import InvalidValue
from flowkit.values.copies import IMMUTABLE
from flowkit.workspace import CacheConflict, CacheCorruptionDetected, CachePolicy, Files
from flowkit.workspace.boundary import Evidence
from journal import Transaction, WriteTransaction
from projections.flows.events import NULL, ResultCached, StepCompleted, cache_stream

_MOST_NAMESAKES = 8
"""How far back to look among the results of other versions of the code, and of other modules."""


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
        self.stream = ""
        self._seen_version = 0
        code = _code_of(call, action)
        self._is_usable, self._code = code is not None, code or ""

    @staticmethod
    def applies_to(call: StepCall, action: Action[..., Any]) -> bool:
        return action.tier == "sealed" and (bool(action.cache) or call.declared_key is not None)

    async def reuse(self) -> msgspec.Raw | None:
        """Make the cached result the step's own, with its outputs, if there is one that can be."""
        if not self._is_usable:
            return None
        if self._files and self._workspace:
            self._reads = await self._services.threads.call(self._workspace.fingerprint, self._files)
        self.stream = self._stream_name()
        with self._services.journal.read() as tx:
            self._seen_version = tx.version(self.stream)
            cached = self._fresh(tx)
        must_rerun = self._call.address in self._call.run.history.generations
        if cached is None or must_rerun:
            return None
        if cached.code != self._code:  # The first release did not say, so it counts as this code's from now.
            self._call.run.writer.post(
                lambda tx: self._offer(replace(cached, code=self._code, run=self._call.run.id), tx)
            )
        return await self._adopt(cached)

    async def share(self, completed: StepCompleted, evidence: Evidence | None) -> StepCompleted:
        """Offer a result to the cache, and return the one that stands: another step may have been first."""
        if not self._is_usable or (evidence and (evidence.uncacheable or evidence.reads != self._reads)):
            return completed
        call, completed = self._call, replace(completed, entry=self.stream)
        proof = msgspec.Raw(msgspec.json.encode(evidence)) if evidence else NULL
        ours = ResultCached(call.name, completed.value, proof, self._code, run=call.run.id)
        first = await call.run.writer.transact(partial(self._offer, ours))
        if first == ours:
            return completed
        if self._policy.nondeterministic:
            return replace(completed, value=await self._adopt(first) or completed.value)
        theirs = self._action.contract.result.recall(first.value, "the cached result")
        results = Known(bytes(first.value), theirs), Known(bytes(completed.value), *call.result)
        if complete_material(results[0]) != complete_material(results[1]) or first.evidence != ours.evidence:
            raise CacheConflict(call.name)
        return completed

    def _offer(self, ours: ResultCached, tx: WriteTransaction) -> ResultCached:
        theirs = self._fresh(tx) if tx.version(self.stream) > self._seen_version else None
        if theirs is None:
            tx.append(self.stream, ours)
        return theirs or ours

    def _fresh(self, tx: Transaction) -> ResultCached | None:
        last = tx.version(self.stream)
        for version in range(last, max(0, last - _MOST_NAMESAKES), -1):
            record = tx.event(self.stream, version)
            if not (record and isinstance(cached := record.event, ResultCached)):
                continue
            if cached.code == self._code or (not cached.code and version == last):
                made_at = cached.made_at or record.at
                return replace(cached, made_at=made_at) if self._policy.is_fresh(tx.now - made_at) else None
        return None

    async def _adopt(self, cached: ResultCached) -> msgspec.Raw | None:
        try:
            value = self._action.contract.result.recall(cached.value, "the cached result")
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
        facts: list[object] = [
            files,
            self._reads,
            call.ceiling.groups,
            environment,
            policy.nondeterministic,
            within,
        ]
        if variables := self._services.registry.variables.significant_in(call.cell.new_context()):
            facts.append(variables)
        key = digest(["list", self._identity(), *(material_of(fact, class_name) for fact in facts)], size=16)
        return cache_stream(key, call.run.id if scope in ("run", "round") else None)

    def _identity(self) -> object:
        """Return the material of what the step was asked to do."""
        call, action = self._call, self._action
        if call.declared_key is None:
            return ["list", "input", action.key, material_of_arguments(call.arguments, complete_material)]
        if call.key_is_object:  # It belongs to the caller, and so survives a change of the action's name.
            return material_of(["object", call.declared_key, action.version], class_name)
        signature = action.contract.result.signature
        return material_of(["text", call.declared_key, action.name, action.version, signature], class_name)


def _code_of(call: StepCall, action: Action[..., Any]) -> str | None:
    """Return a digest of the code's origin, its input's key order and, for `cache=`, its source.

    Return `None` if it reads a constant that no digest can stand for.
    """
    if call.key_is_object:  # The key belongs to the caller, who may give it to any action.
        return ""
    whose = (origin := action.origin) and [
        Path(origin.file).stem if origin.module == SCRIPT else origin.module,
        origin.function,
        origin.captured,
    ]
    code = call.run.services.registry.code_of(action) if action.cache else None
    source = None
    if code is not None:
        text, constants = _read(code, action.package)
        if (digests := constants.digests(partial(_warn_of_constant, call.name))) is None:
            return None
        source = "".join([text, *digests])
    # The stream's name leaves out the order of a dict's keys, which the function can see.
    given = call.arguments.items() if call.declared_key is None else ()
    orders = [(name, order) for name, known in sorted(given) if (order := key_orders_in(known.value))]
    return digest(whose, source, *orders)


def _warn_of_constant(step: str, fault: str) -> None:
    fix = "give the action a dict as its `idempotency_key`, with the constant's version in it"
    log("warning", "a step is not cached", step=step, reason=f"{fault}: {fix}")


@lru_cache(maxsize=256)
def _read(code: Callable[..., Any], home: str) -> tuple[str, Constants]:
    functions = own_functions(code, home)
    # A decorator's arguments are part of the text around a function.
    given = (closure_of(each).values() for each in functions if hasattr(each, "__wrapped__"))
    arguments = sorted(ascii(value) for values in given for value in values if type(value) in IMMUTABLE)
    owner = type(getattr(code, "__self__", code))
    return digest(digest_of_code(functions), arguments), Constants(functions, owner, home)
