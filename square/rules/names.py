"""The grammar of names and of activity ids.

A name is segments joined by `/`. A segment holds letters, numbers, marks, `_`, `-` and whole emoji.
The libraries that know Unicode are slow to load, so ASCII never touches them.
"""

import re
from functools import cache
from typing import TYPE_CHECKING

from projections.square.model import MAX_INDEX, name_key
from square.errors import SquareError, invalid, quoted

if TYPE_CHECKING:
    import regex

_ASCII_RUN = re.compile(r"[A-Za-z0-9_-]+")
_AS_EMOJI = "\ufe0f"
_LONGEST_EMOJI = 10


def check_name(name: str) -> None:
    """Refuse what is not a name."""
    if not isinstance(name, str):
        raise SquareError("invalid_name", f"a name is text, not {type(name).__name__}")
    if not all(map(_is_segment, name.split("/"))):
        fix = "use letters, digits, emoji, _ and -, with / between parts"
        if name.startswith("@"):
            fix = "leave out the @"
        raise SquareError("invalid_name", f"{quoted(name)} is not a name: {fix}")


def end_of_name(text: str, start: int) -> int:
    """Return where the longest name that begins at `start` ends, which is `start` if none does."""
    end = _end_of_segment(text, start)
    while end > start and text.startswith("/", end) and (further := _end_of_segment(text, end + 1)) > end + 1:
        end = further
    return end


def name_order(name: str) -> tuple[str, str]:
    """Return a key that sorts names as a dictionary would: by their letters, then by accents."""
    if name.isascii():
        return name_key(name), name_key(name)
    import unicodedata

    letters = unicodedata.normalize("NFD", name_key(name))
    return "".join(letter for letter in letters if not unicodedata.combining(letter)), letters


def activity_id(index: int) -> str:
    """Return the id of an activity."""
    return f"act/{index}"


def parse_id(text: str, **facts: object) -> int:
    """Return the index in an activity id. A refusal carries the facts given."""
    found = re.fullmatch(r"act/(0|[1-9][0-9]{0,15})", text) if isinstance(text, str) else None
    if found is None or int(found[1]) > MAX_INDEX:
        raise invalid(f"{quoted(str(text))} is not an activity id: write it like act/12", **facts)
    return int(found[1])


def _is_segment(text: str) -> bool:
    at = 0
    while at < len(text):
        end = _end_of_segment(text, at)
        if end > at and text.startswith(_AS_EMOJI, end):
            # A keycap begins with a digit, which the run has taken for its own.
            end = max(end, _end_of_emoji(text, end - 1))
        if end == at:
            return False
        at = end
    return at > 0


def _end_of_segment(text: str, at: int) -> int:
    while at < len(text):
        run = (_ASCII_RUN if text[at].isascii() else _unicode_run()).match(text, at)
        end = run.end() if run else _end_of_emoji(text, at)
        if end == at:
            break
        at = end
    return at


def _end_of_emoji(text: str, at: int) -> int:
    if (not text[at].isascii() and _is_symbol(text[at])) or text.startswith(_AS_EMOJI, at + 1):
        for end in range(min(len(text), at + _LONGEST_EMOJI), at, -1):
            if text[at:end] in _emoji():
                return end
    return at


def _is_symbol(character: str) -> bool:
    import unicodedata

    return unicodedata.category(character) in ("So", "Sk", "Sm", "Cn")


@cache
def _unicode_run() -> "regex.Pattern[str]":
    import regex

    return regex.compile(r"[[\p{L}\p{N}\p{M}]--\p{Variation_Selector}]+", regex.VERSION1)


@cache
def _emoji() -> frozenset[str]:
    """Return the sequences that Unicode recommends for general interchange."""
    from emoji import EMOJI_DATA, STATUS

    return frozenset(text for text, data in EMOJI_DATA.items() if data["status"] <= STATUS["fully_qualified"])
