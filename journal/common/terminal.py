"""Showing stored text on a terminal, where it must stay text."""

import re
from datetime import datetime, tzinfo

# C0 and C1 controls, which drive a terminal; overrides and isolates, which reorder what it shows;
# and lone surrogates, which cannot be printed.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_BLOCK = re.compile(f"[{_UNSAFE}]")
_UNSAFE_IN_LINE = re.compile(rf"[\t\n{_UNSAFE}]")


def printable(text: str) -> str:
    """Escape every control character but newline and tab."""
    return _UNSAFE_IN_BLOCK.sub(_escape, text)


def one_line(text: str, width: int | None = None) -> str:
    """Escape every control character, and cut the text to `width` characters if that is given."""
    if width is not None and len(text) > width:
        text = text[: width - 1] + "…"
    return _UNSAFE_IN_LINE.sub(_escape, text)


def printable_json(data: bytes) -> str:
    """Return the same JSON, with the controls that JSON allows raw written as escapes."""
    return _UNSAFE_IN_BLOCK.sub(lambda found: f"\\u{ord(found[0]):04x}", data.decode())


def counted(number: int, one: str, many: str | None = None) -> str:
    """Return a number with its noun. `many` is a plural that an `s` does not make."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def timestamp(at: int, zone: tzinfo | None = None) -> str:
    """Return a time in a zone, or else the local one, to the millisecond."""
    try:
        return datetime.fromtimestamp(at / 1000, zone).replace(tzinfo=None).isoformat(" ", "milliseconds")
    except (OverflowError, OSError, ValueError):
        return f"{at} ms"


def _escape(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
