"""Polling: check, sleep, and check again, each attempt in a round of its own."""

import inspect
import math
import typing
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import msgspec

from flowkit.definition.combinators import done, fail
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow, call_with_rounds
from flowkit.definition.nodes import Node
from flowkit.errors import DeclarationError, PollExhausted
from flowkit.waits.backoff import Backoff, check_schedule, poll_delay
from flowkit.waits.time import sleep
from journal import Duration
from journal.common.durations import checked_seconds

T = TypeVar("T")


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
        self._interval_ms = checked_seconds(interval, "interval", zero=True, below=math.inf) * 1000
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
