"""Parsing the command's arguments and its standard input."""

import io
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from journal.common.durations import checked_milliseconds, milliseconds, parse_duration
from square.errors import invalid, quoted
from square.limits import MAX_BODY_BYTES

_ROOM_FOR_BLANKS = 4096


def duration_ms(text: str) -> int:
    """Parse a time to wait, such as `30m` or `1.5h`, into milliseconds."""
    try:
        return checked_milliseconds(parse_duration(text), "the time to wait")
    except ValueError as error:
        raise invalid(str(error)) from None


def parse_time(text: str, now: int) -> int:
    """Parse a time that is an offset from now, such as `-2h`, or a date. A date without a zone is local."""
    with suppress(ValueError):
        offset = milliseconds(parse_duration(text.strip().removeprefix("-")))
        return now - offset if text.strip().startswith("-") else now + offset
    try:
        iso = re.sub(r" (?=[+-][0-9:]+$)", "", text.strip())
        return round(datetime.fromisoformat(iso).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise invalid(
            f"{quoted(text)} is not a time: write it like -2h or '2030-01-31 09:00 +01:00'"
        ) from None


def comma_list(values: Sequence[str], flag: str) -> tuple[str, ...] | None:
    """Return the items of an option that may be repeated and may hold commas, if it was given."""
    items = tuple(item.strip() for value in values for item in value.split(",") if item.strip())
    if values and not items:
        raise invalid(f"{flag} is empty: give it a value, or leave it out")
    return items or None


def stdin_is_piped() -> bool:
    """Return whether standard input is something other than a person at a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def read_stdin(what: str) -> str:
    """Return standard input as text, without a byte order mark and with Unix line ends."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        return ""
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    longest = MAX_BODY_BYTES + _ROOM_FOR_BLANKS
    try:
        text = sys.stdin.read(longest + 1)
    except UnicodeDecodeError:
        raise invalid(f"{what} on standard input is not UTF-8: convert it, for example with iconv") from None
    if len(text) > longest:
        raise invalid(f"{what} is over the limit of 1 MiB: put it in a file, and give the file's path")
    return text
