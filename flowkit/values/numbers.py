"""The checks that limits and schedules make on numbers."""

import sys
from typing import TypeGuard

MAX_SAFE_INTEGER = 2**53 - 1
"""The largest whole number that every JSON reader keeps exact."""


def is_finite(value: object) -> TypeGuard[float]:
    """Say whether a value is a number that a double can hold. A bool is no number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def is_count(value: object, most: int = MAX_SAFE_INTEGER) -> bool:
    """Say whether a value is a whole number from 1 to `most`."""
    return is_finite(value) and value % 1 == 0 and 1 <= value <= most


def checked_count(value: int, what: str, *, zero: bool = False) -> int:
    """Return a whole number from 1, or else from `zero`, or raise `ValueError`."""
    if not (is_count(value) or (zero and is_finite(value) and value == 0)):
        raise ValueError(f"{what} must be a whole number from {0 if zero else 1}, not {value!r}")
    return int(value)
