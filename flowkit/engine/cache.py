"""Results that stand in for running a sealed step: where each is kept, and who may reuse it.

An entry is a stream of its own, named by a digest of all that the result depends on. Its last event
is the result that stands, and that event's time is what a TTL is measured from.
"""

from typing import TYPE_CHECKING

from flowkit.definition.identity import class_name, digest, material_of
from flowkit.workspace import CachePolicy, Files
from journal import Transaction, WriteTransaction
from projections.flows.events import ResultCached, cache_stream

if TYPE_CHECKING:
    from flowkit.engine.attempts import AttemptedStep


class CacheEntry:
    """The place of one step's result. `reads` is the fingerprint of the files that it reads."""

    def __init__(self, step: "AttemptedStep", files: Files | None, reads: str) -> None:
        self.policy = step.target.cache if isinstance(step.target.cache, CachePolicy) else CachePolicy()
        self.reads = reads
        self._stream = _stream_of(step, self.policy, files, reads)
        self._seen = 0

    def look_up(self, tx: Transaction) -> ResultCached | None:
        """Return the result that stands, unless it is too old."""
        self._seen = tx.version(self._stream)
        return self._fresh(tx)

    def offer(self, tx: WriteTransaction, ours: ResultCached) -> ResultCached:
        """Store a result, unless another was stored since `look_up`, and return the one that stands."""
        theirs = self._fresh(tx) if tx.version(self._stream) > self._seen else None
        if theirs is None:
            tx.append(self._stream, ours)
        return theirs or ours

    def _fresh(self, tx: Transaction) -> ResultCached | None:
        record = tx.event(self._stream, tx.version(self._stream))
        if record and isinstance(record.event, ResultCached) and self.policy.is_fresh(tx.now - record.at):
            return record.event
        return None


def _stream_of(step: "AttemptedStep", policy: CachePolicy, files: Files | None, reads: str) -> str:
    environment, history = step.drive.worker.settings.cache_environment, step.drive.history
    # A key alone reaches past its round only when all else that the step depends on has been declared.
    fully_declared = environment is not None and files is not None and files.mode == "hard"
    scope = policy.scope if step.target.cache or fully_declared else "round"
    within = history.flow if scope == "flow" else history.round if scope == "round" else None
    facts = [_identity(step), files, reads, step.ceiling.groups, environment, policy.nondeterministic, within]
    key = digest(material_of(facts, class_name), size=16)
    return cache_stream(key, step.drive.id if scope in ("run", "round") else None)


def _identity(step: "AttemptedStep") -> object:
    action = step.target
    if step.declared_key is None:
        return ["input", action.key, {name: known.value for name, known in step.arguments.items()}]
    if step.key_is_object:  # It belongs to the caller, and so survives a change of the action's name.
        return ["object", step.declared_key, action.version]
    return ["text", step.declared_key, action.name, action.version, action.contract.result.signature]
