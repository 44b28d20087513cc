"""A thread that has outlived its timeout keeps its shared slot, and its step's next attempt waits."""

import asyncio
import time
from functools import partial
from typing import Any

from flowkit.definition.action import Action
from flowkit.engine.logs import log
from flowkit.engine.steps.call import StepCall
from flowkit.runs import limits
from journal import JournalError
from projections.flows.slots import Line

_LONGEST_WAIT_MS = 600_000
_RETRY_SECONDS = 0.5


def overrun_of(call: StepCall) -> "asyncio.Future[Any] | None":
    """Return the thread of an earlier attempt of a step, if that is still running in this worker."""
    overruns = call.run.services.overruns
    return overruns.get(call.invocation_key) if overruns else None


def track_overrun(call: StepCall, thread: "asyncio.Future[Any]") -> None:
    """Keep track of a thread until it ends, which may be after its run has."""
    services, name, worker = call.run.services, call.invocation_key, call.run.services.worker_id
    log("warning", "a thread has outlived its timeout", run=call.run.id, step=call.name)
    services.overruns[name] = thread
    thread.add_done_callback(lambda _: services.overruns.pop(name, None))
    line = next((Line.of(quota) for quota in call.quotas if not quota.period), None)
    if line is None:
        return
    held = call.run.writer.transact(lambda tx: limits.keep_slot(tx, name, line, worker))
    held.add_done_callback(asyncio.Future.exception)

    async def free_slot() -> None:
        await asyncio.wait([held])
        while not services.is_closing:  # A worker that closes frees all of its own.
            try:
                await services.journal.awrite(partial(limits.free_slots, worker=worker, only=name))
                break
            except JournalError:
                await asyncio.sleep(_RETRY_SECONDS)

    thread.add_done_callback(lambda _: services.spawn(free_slot()))


class OverrunWait:
    """A bounded wait for such a thread to end."""

    def __init__(self, call: StepCall, action: Action[..., Any], thread: "asyncio.Future[Any]") -> None:
        self._services = call.run.services
        self._thread = thread
        self._began = time.monotonic()
        self._too_long = self._services.loop.create_future()
        self._until = self._services.clock.now() + max(action.timeout_ms or 0, _LONGEST_WAIT_MS)

    @property
    def since(self) -> float | None:
        """When the wait began, in real time, or nothing once it is over."""
        return None if self._thread.done() or self._too_long.done() else self._began

    async def wait(self) -> None:
        alarm = self._services.alarms.set(self._until, lambda: self._too_long.set_result(None))
        try:
            await asyncio.wait([self._thread, self._too_long], return_when=asyncio.FIRST_COMPLETED)
        finally:
            alarm.cancel()
