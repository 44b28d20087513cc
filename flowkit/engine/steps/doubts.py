"""Irreversible steps of which nobody knows whether they took effect, until a person says so."""

from collections.abc import Callable
from typing import Any

import msgspec

from flowkit.definition.entry_forms import result_type
from flowkit.engine.steps.run import ActiveRun
from flowkit.errors import InvalidValue
from flowkit.values.codec import ValueCodec
from journal import Event
from projections.flows import StepRecord
from projections.flows import events as e

WORKER_STOPPED = "it was started, and its worker stopped before recording how it ended"
STILL_RUNNING = "it ran past its timeout, and its thread was still running"

_ANY: ValueCodec[Any] = ValueCodec(Any)


def needs_verdict(record: StepRecord) -> bool:
    """Return whether an irreversible step that was started and never settled must not simply run again."""
    return record.idempotency_key is None or (record.wait is not None and record.wait.reason == "in_doubt")


def verdict_on(
    record: StepRecord, codec: ValueCodec[Any], store: Callable[[Any], msgspec.Raw], *, collected: bool
) -> Event:
    """Return the event that records a person's verdict on a step in doubt, or that waits for one."""
    resolution, detail = record.resolution, WORKER_STOPPED
    if resolution and resolution.error:
        return e.StepFailed(record.address, resolution.error, collected=collected)
    if resolution and (given := resolution.value):
        try:
            value = codec.encoding.decode(given.data, "the value", given.kind, resolution.details)
            return e.StepCompleted(record.address, store(value))
        except InvalidValue as error:
            detail = f"{detail}; it was settled, but {error}"
    return in_doubt(record.address, record.name, codec, detail)


def in_doubt(address: str, name: str, codec: ValueCodec[Any], detail: str) -> e.StepWaiting:
    """Return the event by which a step waits for a person's verdict."""
    return e.StepWaiting(address, name, "in_doubt", detail=detail, returns=result_type(codec.annotation))


def doubt_if_unverified(run: ActiveRun, address: str) -> None:
    """As a step is given up, put it in doubt if it may have committed in another database."""
    doubt, record = run.unverified.pop(address, None), run.history.steps.get(address)
    if doubt and record and not record.settled and address not in run.history.doubts:
        run.writer.record(doubt)


def verdict_on_given_up(run: ActiveRun, address: str) -> Event | None:
    """Return the event for the verdict on a step in doubt that the walk no longer runs, if it has one.

    Without one, the step is shown as in doubt again, so that a person can settle it.
    """
    record = run.history.steps[address]
    if not record.resolution:
        if record.wait is None:
            run.writer.record(run.history.doubts[address])
        return None
    codec = codec_of(run, record)

    def store(value: object) -> msgspec.Raw:
        return msgspec.Raw(codec.round_trip(value, "the value")[0])

    return verdict_on(record, codec, store, collected=False)


def codec_of(run: ActiveRun, record: StepRecord) -> ValueCodec[Any]:
    """Return the codec of a step's result, which takes any value if this worker lacks the action."""
    action = run.services.registry.get(record.name, record.origin)
    return action.contract.result if action else _ANY
