"""Every limit of the square, and the checks of sizes and durations."""

import re
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from journal.common.durations import Duration, checked_milliseconds
from projections.square.model import MAX_INDEX
from square.errors import invalid, quoted

MAX_BODY_BYTES = 1 << 20
MAX_NAME_CHARACTERS = 256
MAX_MENTIONS = 10
MAX_LISTENS = 10
DEFAULT_PAGE = 10
MAX_PAGE = 100
PREVIEW_CHARACTERS = 1500
BELL_INTERVAL_MS = 3_600_000

# ECMAScript's white space, which other programs that read these files trim by. Unlike `str.strip`,
# it takes a byte order mark and leaves U+0085.
_BLANKS = (
    "\t\n\v\f\r \xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000\ufeff"
)


class Timings(Struct, frozen=True, kw_only=True):
    """The square's intervals, in milliseconds. Each has a variable: `SQUARE_` and its name in capitals."""

    throttle_window_ms: int = 60_000
    unread_block_grace_ms: int = 90_000
    watch_stale_ms: int = 180_000
    watch_heartbeat_ms: int = 60_000
    watch_poll_ms: int = 10_000
    held_wait_budget_ms: int = 600_000
    notify_delivery_wait_ms: int = 5000
    wake_limit: int = 10
    """A count: how often in a row agents may wake one agent, with no person and no work between."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Return the defaults, with whatever the variables override."""
        given = {
            field: read_variable(environment, f"SQUARE_{field.upper()}") for field in cls.__struct_fields__
        }
        return cls(**{field: value for field, value in given.items() if value is not None})


DEFAULT_TIMINGS = Timings()


def read_variable(environment: Mapping[str, str], name: str, *, least: int = 1) -> int | None:
    """Return the whole number that a variable holds, unless it is unset or blank."""
    text = environment.get(name, "").strip()
    if text and not (re.fullmatch("[0-9]{1,15}", text) and int(text) >= least):
        raise invalid(f"{name} is {quoted(text)}: set it to a whole number from {least} up, or unset it")
    return int(text) if text else None


def trim(text: str) -> str:
    """Return text without the blanks at its ends."""
    return text.strip(_BLANKS)


def tidy(text: str) -> str:
    """Return text trimmed, and with Unix line ends."""
    return trim(text.replace("\r\n", "\n"))


def check_text(text: str, what: str) -> None:
    """Refuse new text that is too long, or is not Unicode."""
    if not isinstance(text, str):
        raise invalid(f"{what} must be text, not {type(text).__name__}")
    try:
        too_long = len(text) > MAX_BODY_BYTES or len(text.encode()) > MAX_BODY_BYTES
    except UnicodeEncodeError as error:
        raise invalid(f"{what} is not UTF-8 at character {error.start + 1}: convert it to UTF-8") from None
    if too_long:
        raise invalid(f"{what} is over the limit of 1 MiB: put it in a file, and give the file's path")


def check_count(value: int, what: str, *, least: int = 1, most: int = MAX_INDEX) -> None:
    """Refuse anything but a whole number from `least` to `most`."""
    if type(value) is not int or not least <= value <= most:
        span = f"from {least} up" if most == MAX_INDEX else f"from {least} to {most}"
        raise invalid(f"{what} must be a whole number {span}, not {value!r}")


def checked_wait_ms(duration: Duration, what: str) -> int:
    """Return a time to wait in milliseconds, and refuse one that is negative or endless."""
    try:
        return checked_milliseconds(duration, what, zero=True)
    except ValueError as error:
        raise invalid(str(error)) from None
