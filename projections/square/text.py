"""Carrying any string through a store that holds neither NUL nor a lone surrogate.

Such a character is stored as U+FDD0, which Unicode sets aside for a program's own use, and four hex
digits. So is U+FDD0 itself. Ordinary text is stored as it is, and stays readable in the log. Events
and tables hold escaped text; everything that this package takes or returns is the real text.
"""

import re
from typing import Any, TypeVar

from msgspec import Struct, json, structs

T = TypeVar("T")

_MARK = "\ufdd0"
_UNSTORABLE = f"[\0\ud800-\udfff{_MARK}]"
_ESCAPE = f"{_MARK}([0-9a-f]{{4}})"


def escape(value: T) -> T:
    """Return a string, or anything made of strings, in its stored form."""
    return _convert(value, escaping=True)  # type: ignore[no-any-return]


def unescape(value: T) -> T:
    """Undo `escape`."""
    return _convert(value, escaping=False)  # type: ignore[no-any-return]


def has_escapes(value: Struct) -> bool:
    """Return whether a stored value may need `unescape`. Asking is far quicker than doing it."""
    return _MARK.encode() in json.encode(value)


def _convert(value: Any, *, escaping: bool) -> Any:
    if isinstance(value, str):
        if not escaping:
            return re.sub(_ESCAPE, lambda found: chr(int(found[1], 16)), value) if _MARK in value else value
        if value.isascii() and "\0" not in value:
            return value
        return re.sub(_UNSTORABLE, lambda found: f"{_MARK}{ord(found[0]):04x}", value)
    if isinstance(value, tuple | list):
        return type(value)([_convert(item, escaping=escaping) for item in value])
    if isinstance(value, dict):
        return dict(_convert(list(value.items()), escaping=escaping))
    if isinstance(value, Struct):
        return type(value)(*_convert(structs.astuple(value), escaping=escaping))
    return value
