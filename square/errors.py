"""`SquareError`, which the square raises whenever it refuses something, and helpers that word one."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Code: TypeAlias = Literal[
    "invalid_name",
    "invalid_args",
    "not_joined",
    "already_joined",
    "already_done",
    "held",
    "capped",
    "throttled",
    "bell_quota",
    "behind",
    "not_found",
    "conflict",
    "io",
    "unavailable",
]


class SquareError(Exception):
    """Something was refused, and nothing was changed. Programs read `code` and `facts`."""

    def __init__(self, code: Code, message: str, facts: Mapping[str, Any] | None = None) -> None:
        super().__init__(code, message, facts)
        self.code = code
        self.message = message
        self.facts: dict[str, Any] = dict(facts or {})

    def __str__(self) -> str:
        return self.message


def invalid(message: str, **facts: Any) -> SquareError:
    """Return the error for an invalid argument."""
    return SquareError("invalid_args", message, facts)


def quoted(text: str) -> str:
    """Return someone's text as a message may hold it: short, in quotes, and with controls escaped."""
    return repr(text if len(text) <= 60 else f"{text[:59]}…")
