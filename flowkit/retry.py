"""When a failed attempt is tried again.

A policy is a pure function of the attempt number and the time since the first attempt. Both are
recorded, so a restarted process continues the schedule where the last one left it.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from flowkit.errors import Defect, FlowError
from flowkit.values.numbers import checked_count, is_count, is_finite
from journal.common.durations import Duration, backoff, checked_seconds

__all__ = ["TRANSIENT", "GiveUp", "InfraInterrupt", "RetryAfter", "RetryPolicy"]


class RetryAfter(FlowError):
    """Raise this to choose the delay before the next attempt, as a `Retry-After` header does.

    The attempt still counts against the policy's `max_attempts` and `expiration`.
    """

    code = "retry_after"
    fault = "wait"

    def __init__(self, delay: Duration) -> None:
        self.delay_ms = _milliseconds("delay", delay, zero=True)
        super().__init__(f"try again in {self.delay_ms / 1000:g} s")


class InfraInterrupt(FlowError):
    """Raise this when the infrastructure, not the work, ended an attempt: a preempted machine, say."""

    code = "infra_interrupt"
    fault = "infra"


@dataclass(frozen=True)
class GiveUp:
    """The decision to make no further attempt."""

    reason: Literal["non_retryable", "expired", "exhausted"]


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """Exponential backoff: wait `initial`, then `factor` times longer each time, up to `max_delay`.

    `max_attempts` counts the first attempt, and `expiration` runs from its start. `jitter`, from 0
    to 1, is the share of each delay that is left to chance. An error is final if one of its classes
    is in `non_retryable`, itself or by name, or if `retry_if` returns false for it.
    """

    max_attempts: int | None = None
    initial: Duration = 0.2
    factor: float = 1.5
    max_delay: Duration = 30
    expiration: Duration | None = None
    jitter: float = 0
    non_retryable: Sequence[type[BaseException] | str] = ()
    retry_if: Callable[[Exception], bool] | None = None

    def __post_init__(self) -> None:
        initial = _milliseconds("initial", self.initial)
        _require(initial > 0, "initial", "longer than zero", self.initial)
        _require(is_finite(self.factor) and self.factor > 0, "factor", "a number above zero", self.factor)
        longest = _milliseconds("max_delay", self.max_delay)
        _require(longest >= initial, "max_delay", f"at least initial ({self.initial})", self.max_delay)
        if self.max_attempts is not None:
            checked_count(self.max_attempts, "max_attempts")
        _require(self._window_ms > 0, "expiration", "longer than zero", self.expiration)
        _require(is_finite(self.jitter) and 0 <= self.jitter <= 1, "jitter", "from 0 to 1", self.jitter)
        _require(
            isinstance(self.non_retryable, list | tuple) and all(map(_names_an_error, self.non_retryable)),
            "non_retryable",
            "a list of exception classes or their names",
            self.non_retryable,
        )
        _require(self.retry_if is None or callable(self.retry_if), "retry_if", "a function", self.retry_if)
        object.__setattr__(self, "non_retryable", tuple(self.non_retryable))

    def next_delay(
        self, attempt: int, *, elapsed_ms: float | None = None, random: float = 1.0
    ) -> float | None:
        """Return the milliseconds to wait after `attempt` has failed, or None if it was the last."""
        remaining = self._remaining_ms(attempt, elapsed_ms)
        if remaining is None:
            return None
        initial = _milliseconds("initial", self.initial)
        grown = backoff(initial, attempt, factor=self.factor)
        delay = min(grown, _milliseconds("max_delay", self.max_delay), remaining)
        if delay == 0 or delay < min(grown, initial):
            return None
        if not self.jitter:
            return delay
        if not 0 <= random <= 1:
            return None
        return min(delay, delay * (1 - self.jitter) + random * delay * self.jitter)

    def decide(
        self, attempt: int, error: BaseException, *, elapsed_ms: float | None = None, random: float = 1.0
    ) -> float | GiveUp:
        """Return the milliseconds to wait after `attempt` has raised `error`, or why not to go on."""
        if not self._is_retryable(error):
            return GiveUp("non_retryable")
        delay = self._delay_after(attempt, error, elapsed_ms, random)
        if delay is not None:
            return delay
        if self.expiration is not None and self._delay_after(attempt, error, None, random) is not None:
            return GiveUp("expired")
        return GiveUp("exhausted")

    @property
    def _window_ms(self) -> float:
        return math.inf if self.expiration is None else _milliseconds("expiration", self.expiration)

    def _remaining_ms(self, attempt: int, elapsed_ms: float | None) -> float | None:
        """Return what is left of the window, or None if no attempt may follow this one."""
        if not is_count(attempt) or attempt >= (self.max_attempts or math.inf):
            return None
        if elapsed_ms is None:
            return math.inf
        in_window = is_finite(elapsed_ms) and 0 <= elapsed_ms <= self._window_ms
        return self._window_ms - elapsed_ms if in_window else None

    def _delay_after(
        self, attempt: int, error: BaseException, elapsed_ms: float | None, random: float
    ) -> float | None:
        if not isinstance(error, RetryAfter):
            return self.next_delay(attempt, elapsed_ms=elapsed_ms, random=random)
        # Never shortened to fit the window: the other side has said that sooner is useless.
        remaining = self._remaining_ms(attempt, elapsed_ms)
        return error.delay_ms if remaining is not None and error.delay_ms <= remaining else None

    def _is_retryable(self, error: BaseException) -> bool:
        if isinstance(error, Defect) or not isinstance(error, Exception):
            return False
        for cls in type(error).__mro__:
            spellings = (cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}")
            if any(spelling in self.non_retryable for spelling in spellings):
                return False
        return isinstance(error, RetryAfter) or self.retry_if is None or bool(self.retry_if(error))


def _milliseconds(field: str, duration: Duration, *, zero: bool = False) -> float:
    length = checked_seconds(duration, field, zero=zero, below=sys.float_info.max / 1000)
    return round(length * 1000.0, 6)  # So that 1.001 s is 1001 ms, and not a hair less.


def _names_an_error(entry: object) -> bool:
    return isinstance(entry, str) or (isinstance(entry, type) and issubclass(entry, BaseException))


def _require(holds: bool, field: str, expected: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{field} must be {expected}, not {value!r}")


TRANSIENT = RetryPolicy(initial=5, factor=2, max_delay=5 * 60, expiration=2 * 60 * 60)
"""A policy that outlasts an outage: it waits 5 s, doubling up to 5 minutes, for 2 hours."""
