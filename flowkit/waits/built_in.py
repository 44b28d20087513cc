"""How the waits are made: each is a transactional action that raises `Suspend` until it can return.

So a wait is an ordinary step, with a key and a record, and looking for what it waits for is atomic
with saying that it waits.
"""

import inspect
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.contract import Contract
from flowkit.definition.references import Reference
from flowkit.errors import PlanError, Refused
from flowkit.runs.inbox import checked_label
from flowkit.sites import caller_site
from flowkit.values.codec import ValueCodec
from journal import Duration
from journal.common.durations import LONGEST_SECONDS, checked_seconds


@lru_cache(maxsize=512)
def wait_action(
    name: str, check: Callable[..., Any], result: Any = None, *, must_use: bool = False
) -> Action[..., Any]:
    """Declare a wait. `check` takes the codec of `result` first, and then the call's arguments."""
    _, *parameters = inspect.signature(check).parameters
    hints = typing.get_type_hints(check)
    contract = Contract.of_fields(name, {parameter: hints[parameter] for parameter in parameters}, result)
    codec: ValueCodec[Any] = contract.result
    declared: Action[..., Any] = Action(
        contract, lambda *arguments: check(codec, *arguments), transactional=True
    )
    declared.built_in, declared.must_use = True, must_use
    return declared


def planned_duration(duration: Duration | None, what: str) -> Duration | None:
    """Return a duration as seconds, which are the same key however it was written. A reference passes."""
    if duration is None or isinstance(duration, Reference):
        return duration
    return seconds_to_wait(duration, what)


def planned_label(text: str, what: str) -> str:
    """Return a name, or refuse it with the line that gave it. A reference is checked when it is read."""
    try:
        return text if isinstance(text, Reference) else checked_label(text, what)
    except Refused as refusal:
        raise PlanError(refusal.code, str(refusal), caller_site()) from None


def seconds_to_wait(duration: Duration, what: str) -> float:
    """Return a wait's length, or refuse it with the line that gave it."""
    try:
        return checked_seconds(duration, what, zero=True, below=LONGEST_SECONDS / 2)  # It is added to a time.
    except ValueError as error:
        raise PlanError("invalid_deadline", str(error), caller_site()) from None
