"""Polling: check, sleep, and check again, each attempt in a round of its own."""

import inspect
import math
import typing
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Generic, Literal, TypeAlias, TypeVar, get_args

import msgspec

from flowkit.definition.combinators import done, fail
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow, call_with_rounds
from flowkit.definition.nodes import Node
from flowkit.errors import DeclarationError, PollExhausted
from flowkit.values.numbers import MAX_SAFE_INTEGER, checked_count, is_finite
from flowkit.waits.time import sleep
from journal import Duration
from journal.common import durations

T = TypeVar("T")
Backoff: TypeAlias = Literal["fixed", "linear", "exponential"]


class Checked(msgspec.Struct, Generic[T], frozen=True):
    """What a poll's check returns: whether it is over, and what it saw."""

    satisfied: bool
    output: T


class Poll(Flow[..., T]):
    """A flow that calls `check`, an action or a flow, until that is satisfied, and gives its output.

    It takes the check's arguments. A parameter of the check named `attempt` is the poll's to fill.
    Called from another flow or an action, it runs as a child, since its rounds are its own.
    """

    def __init__(
        self,
        name: str,
        check: Declaration[..., Checked[T]],
        *,
        interval: Duration,
        max_attempts: int,
        backoff: Backoff = "fixed",
        on_timeout: Literal["fail", "return-last"] = "fail",
    ) -> None:
        if not isinstance(check, Declaration):
            raise DeclarationError(f"the check of {name} is an @action or a @flow, not {check!r}")
        self._interval_ms = durations.checked_seconds(interval, "interval", zero=True, below=math.inf) * 1000
        check_schedule(self._interval_ms, max_attempts, backoff)
        if on_timeout not in ("fail", "return-last"):
            raise ValueError(f"on_timeout must be 'fail' or 'return-last', not {on_timeout!r}")
        self._check = check
        self._max_attempts = max_attempts
        self._backoff: Backoff = backoff
        self._on_timeout = on_timeout
        own = [each for each in check.contract.signature.parameters.values() if each.name != "attempt"]
        counter = inspect.Parameter("attempt", inspect.Parameter.KEYWORD_ONLY, default=1)
        contract = Contract(name, inspect.Signature([*own, counter]), self._annotations)
        super().__init__(contract, self._attempt, max_rounds=max_attempts, description=check.description)

    def __call__(self, *arguments: Any, **named: Any) -> Node[T]:
        return call_with_rounds(self, arguments, named)

    def reaches(self) -> Iterator[Declaration[..., Any]]:
        """Yield the check."""
        yield self._check

    def _annotations(self) -> dict[str, Any]:
        contract = self._check.contract
        result = contract.result.annotation
        if (typing.get_origin(result) or result) is not Checked:
            raise DeclarationError(f"{self._check.name} must be annotated to return Checked[...]")
        fields = {name: contract.annotation_of(name) for name in contract.signature.parameters}
        return fields | {"attempt": int, "return": next(iter(typing.get_args(result)), Any)}

    def _attempt(self, *arguments: Any, attempt: int, **named: Any) -> Node[Any]:
        if not 1 <= attempt <= self._max_attempts:
            raise ValueError(
                f"the attempt of {self.name} must be from 1 to {self._max_attempts}, not {attempt}"
            )
        fields = self.contract.signature.bind(*arguments, **named).arguments
        counted = {"attempt": attempt} if "attempt" in self._check.contract.signature.parameters else {}
        checked: Node[Checked[T]] = typing.cast(Any, self._check)(**fields, **counted)
        otherwise: Node[Any]
        if attempt < self._max_attempts:
            pause = sleep(poll_delay(self._interval_ms, self._backoff, attempt) / 1000)
            otherwise = pause.then(self.to(**fields, attempt=attempt + 1))
        elif self._on_timeout == "fail":
            otherwise = fail(PollExhausted(self.name, attempt))
        else:
            otherwise = done(checked.output.output)
        return checked.branch(attrgetter("satisfied"), then=done(checked.output.output), otherwise=otherwise)


def poll_delay(interval_ms: float, backoff: Backoff, attempt: int) -> float:
    """Return the milliseconds to wait after an attempt, counted from 1."""
    if backoff == "exponential":
        return durations.backoff(interval_ms, attempt)
    return float(interval_ms) * attempt if backoff == "linear" else interval_ms


def check_schedule(interval_ms: float, max_attempts: int, backoff: Backoff = "fixed") -> None:
    """Raise ValueError, naming the option at fault, for a schedule that no clock can keep."""
    if not is_finite(interval_ms) or interval_ms < 0:
        raise ValueError(f"interval must be finite and not negative, not {interval_ms!r} ms")
    checked_count(max_attempts, "max_attempts")
    if backoff not in get_args(Backoff):
        raise ValueError(f"backoff must be one of {get_args(Backoff)}, not {backoff!r}")
    # No wait follows the last attempt, so the longest follows the one before it.
    if max_attempts > 1 and poll_delay(interval_ms, backoff, int(max_attempts) - 1) > MAX_SAFE_INTEGER:
        raise ValueError(
            f"schedule is too long: {backoff} backoff from {interval_ms:g} ms outgrows any clock before "
            f"attempt {max_attempts}; lower the interval or max_attempts"
        )
