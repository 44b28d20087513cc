"""Lengths of time: converting, checking and parsing them, and exponential backoff."""

import math
import re
from datetime import timedelta
from typing import TypeAlias

from journal.common.terminal import one_line

Duration: TypeAlias = timedelta | float
"""A length of time: a `timedelta`, or a number of seconds."""

LONGEST_SECONDS = 2**53 / 1000
"""Every JSON reader keeps fewer milliseconds than this exact."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TYPED = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(ms|m|[shdwSHDW])")  # Not `M`, which may mean months.


def seconds(duration: Duration) -> float:
    """Return a duration in seconds."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def milliseconds(duration: Duration) -> int:
    """Return a duration in whole milliseconds."""
    return round(seconds(duration) * 1000)


def checked_seconds(
    duration: Duration, what: str, *, zero: bool = False, below: float = LONGEST_SECONDS
) -> float:
    """Return a duration in seconds, or raise `ValueError`. `zero` says whether that is allowed."""
    length = seconds(duration)
    is_number = isinstance(length, int | float) and not isinstance(length, bool)
    if not (is_number and (length > 0 or (zero and length == 0)) and length < below):
        least = "zero or longer" if zero else "longer than zero"
        raise ValueError(f"{what} must be {least}, as a timedelta or finite seconds, not {duration!r}")
    return float(length)


def checked_milliseconds(duration: Duration, what: str, *, zero: bool = False) -> int:
    """Like `checked_seconds`, in whole milliseconds. Only zero itself becomes zero."""
    length = checked_seconds(duration, what, zero=zero)
    return max(milliseconds(length), 1) if length else 0


def parse_duration(text: str) -> timedelta:
    """Return a length of time such as `30s` or `1.5h`, or raise `ValueError`."""
    found = _TYPED.fullmatch(text.strip())
    if found is None or (length := float(found[1]) * _UNITS[found[2].lower()]) >= LONGEST_SECONDS:
        shown = one_line(repr(text), 60)
        raise ValueError(f"{shown} is not a duration: write a number and ms, s, m, h, d or w, like 30m")
    return timedelta(seconds=length)


def backoff(first: float, attempt: int, *, factor: float = 2, longest: float = math.inf) -> float:
    """Return how long to wait after an attempt, counted from 1, in the unit of `first`."""
    try:
        return min(first * math.pow(factor, attempt - 1), longest)
    except OverflowError:
        return longest if first else 0
