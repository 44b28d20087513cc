"""How long a poll waits between its attempts."""

from typing import Literal, TypeAlias, get_args

from flowkit.values.numbers import MAX_SAFE_INTEGER, checked_count, is_finite
from journal.common import durations

Backoff: TypeAlias = Literal["fixed", "linear", "exponential"]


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
