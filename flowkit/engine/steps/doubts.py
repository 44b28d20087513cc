"""Irreversible steps of which nobody knows whether they took effect, until a person says so."""

from collections.abc import Callable
from typing import Any

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.codec import ValueCodec
from journal import Event
from projections.flows import StepRecord
from projections.flows import events as e

WORKER_STOPPED = "it was started, and its worker stopped before recording how it ended"
STILL_RUNNING = "it ran past its timeout, and its thread was still running"


def needs_verdict(record: StepRecord) -> bool:
    """Return whether an irreversible step that was started and never settled must not simply run again."""
    return record.idempotency_key is None or (record.wait is not None and record.wait.reason == "in_doubt")


def verdict_on(
    record: StepRecord, codec: ValueCodec[Any], store: Callable[[Any], msgspec.Raw], *, collected: bool
) -> Event:
    """Return the event that follows a person's word about a step in doubt, or that waits for it."""
    resolution, detail = record.resolution, WORKER_STOPPED
    if resolution and resolution.error:
        return e.StepFailed(record.address, resolution.error, collected=collected)
    if resolution and (given := resolution.value):
        try:
            value = codec.decode(given.data, "the value", kind=given.kind)
            return e.StepCompleted(record.address, store(value))
        except InvalidValue as error:
            detail = f"{detail}; it was settled, but {error}"
    return e.StepWaiting(record.address, record.name, "in_doubt", detail=detail)


def unwanted_verdict(record: StepRecord, codec: ValueCodec[Any]) -> Event:
    """Like `verdict_on`, for a step that the walk no longer runs. It may still have an undo to arm."""
    return verdict_on(
        record, codec, lambda value: msgspec.Raw(codec.round_trip(value, "the value")[0]), collected=False
    )
