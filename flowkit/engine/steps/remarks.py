"""The remark that an action's code may leave with a `ClosureCall`, once it has stopped waiting for it."""

import threading
from collections.abc import Callable
from typing import Any

import msgspec

from flowkit.engine.derived_values import recorded_values
from flowkit.engine.steps.run import ActiveRun
from flowkit.values.codec import ValueCodec
from flowkit.values.masking import refuse_secret
from projections.flows.events import StepRemarked

_ANY: ValueCodec[Any] = ValueCodec(Any)


class StepRemarks:
    """Any thread may use it. Code that has been interrupted, and so will be replayed, leaves none."""

    def __init__(self, run: ActiveRun, address: str, is_interrupted: Callable[[], bool]) -> None:
        self._run = run
        self._address = address
        self._is_interrupted = is_interrupted

    def read(self) -> Any:
        record = self._run.history.steps.get(self._address)
        return None if record is None else _ANY.recall(record.remark, "a step's remark")

    def write(self, remark: object) -> None:
        data, _ = _ANY.round_trip(remark, "a step's remark")
        refuse_secret(data, "a step's remark", recorded=recorded_values(self._run.history))
        if threading.get_ident() == self._run.services.loop_thread:
            self._record(data)
        else:
            self._run.services.loop.call_soon_threadsafe(self._record, data)

    def _record(self, data: bytes) -> None:
        if self._address in self._run.history.steps and not self._is_interrupted():
            self._run.writer.record(StepRemarked(self._address, msgspec.Raw(data)))
