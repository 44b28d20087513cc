"""For a library whose action commits a record of its result elsewhere, before the journal has it.

If the action's function has the attribute `commit_records`, the worker that comes after a crash asks that for
the step's result, so that its undo runs even if the step does not. It has two methods, synchronous or not:

- `find(key, starts, now)` returns what `OutsideCommit.encode` gave. If nothing was committed it returns None,
  and from then on must refuse any `start_number` up to `starts`, whose worker may only have stalled.
- `forget(key)` is called once the journal has the result.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from flowkit.definition.action import is_async
from flowkit.engine.logs import log
from flowkit.engine.steps.call import StepCall, result_codec
from flowkit.runs.consent import has_unknown_outcome


class OutsideCommit:
    """What such an action needs to know of its step. `outside_commit()` gives it."""

    def __init__(self, call: StepCall) -> None:
        self._call = call
        self._callbacks: list[Callable[[], Any]] = []

    @property
    def may_have_happened(self) -> bool:
        """Whether an earlier start of the step ended in a crash, or with `InDoubt`."""
        return has_unknown_outcome(self._call.record.attempts[:-1] if self._call.record else [])

    @property
    def start_number(self) -> int:
        """Which start of the step this is, from 1. A crash or a retry may repeat an attempt's, never this."""
        return len(self._call.record.attempts) if self._call.record else 1

    def encode(self, result: object) -> bytes:
        """Return a result as the journal will store it, or raise as the engine would."""
        return bytes(self._call.store(result))

    def decode(self, data: bytes) -> Any:
        """Return the result that `encode` was given."""
        return result_codec(self._call.node).recall(data, f"the result of {self._call.name}")

    def once_recorded(self, function: Callable[[], Any]) -> None:
        """Call a function, synchronous or not, when the result is durable in the journal.

        The run goes on meanwhile. A crash may come first, and an error is only logged.
        """
        self._callbacks.append(function)

    async def follow_up(self, recorded: "asyncio.Future[None]") -> None:
        """For the engine: call those functions, once a commit has succeeded."""
        run = self._call.run
        try:
            await recorded
            for function in self._callbacks:
                await (function() if is_async(function) else run.services.threads.call(function))
        except Exception as error:
            log(
                "warning",
                "a step was not tidied up",
                run=run.id,
                step=self._call.name,
                error=repr(error),
            )
