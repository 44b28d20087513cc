"""Steps whose code is a closure, for a library that owns the loop and hands over one piece of work at a time.

No engine needs to know such a step beforehand, since only the code that awaits it can make it again.
"""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, Protocol

from flowkit.definition.action import Action
from flowkit.definition.contract import Contract
from flowkit.definition.nodes import Call, runtime_in_use
from flowkit.retry import RetryPolicy


class Remarks(Protocol):
    """Where an engine keeps one step's remark."""

    def read(self) -> Any: ...
    def write(self, remark: object) -> None: ...


class ClosureCall(Call[Any]):
    """A sealed step that awaits `function()`, and records the plain JSON data that it gives.

    `about` stands for its input: it is shown, and a replay compares it unless the call has a `.key(...)`.
    The function shares memory with the code that awaits it, so it starts only once that code has been
    given all that it had got before.
    """

    __slots__ = ("function", "remarks")

    def __init__(
        self,
        name: str,
        function: Callable[[], Awaitable[object]],
        about: object = None,
        *,
        retry: RetryPolicy | None = None,
    ) -> None:
        declared = _declare(name, retry)
        super().__init__(declared, declared.contract.bind((about,), {}), "step")
        self.function = function
        self.remarks: Remarks | None = None

    @property
    def remark(self) -> Any:
        """After it has been awaited: what an earlier run of the code left with `leave_remark`, or `None`."""
        return self.remarks and self.remarks.read()

    def leave_remark(self, remark: object) -> None:
        """After it has been awaited: record JSON data with the step, ahead of whatever the code asks next."""
        if self.remarks:
            self.remarks.write(remark)

    async def code(self, about: object) -> object:
        """Do the work. The engine calls this in place of an action's function."""
        return await self.function()


def can_run_nodes() -> bool:
    """Return whether a node may be awaited here, as it may in the code of a sealed action."""
    runtime = runtime_in_use.get()
    return bool(getattr(runtime, "runs_nodes", False))


@lru_cache(maxsize=1024)
def _declare(name: str, retry: RetryPolicy | None) -> Action[..., Any]:
    contract = Contract.of_fields(name, {"about": Any}, Any)
    return Action(contract, None) if retry is None else Action(contract, None, retry=retry)
