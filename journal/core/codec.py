"""Encoding values as JSON, so that each comes back equal and of its declared type, or is refused.

The check is the round trip itself, which is fast and cannot miss a case. Only when it fails does
a slow walk look for the part that caused it.
"""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from journal.core.sizes import MAX_DEPTH, TOO_DEEP, SizeLimit, check_size
from journal.errors import BadDefinition, Unstorable

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_ABSENT = object()
_SURROGATE = re.compile("[\ud800-\udfff]")


class Codec(Generic[T]):
    """Encodes and decodes the values of one type. Without a `limit`, measuring them is left to the caller."""

    def __init__(self, declared: type[T], limit: SizeLimit | None = None) -> None:
        self._limit = limit
        try:
            self.decode = msgspec.json.Decoder(declared).decode
        except (TypeError, NameError) as error:
            raise BadDefinition(f"{declared!r} cannot be stored: {error}") from None

    def round_trip(self, value: T) -> tuple[bytes, T]:
        """Return the value's JSON, and the value as a reader of that JSON will see it."""
        if self._limit is not None:
            check_size(value, self._limit, MAX_DEPTH + 1)  # An event is a level around its fields.
        try:
            data = _encode(value)
            copy = self.decode(data)
        except RecursionError:
            raise Unstorable(TOO_DEEP) from None
        except (msgspec.MsgspecError, TypeError, ValueError, OverflowError) as error:
            raise Unstorable(_find_unencodable(value, "$") or str(error)) from None
        if copy != value:
            raise Unstorable(_find_unencodable(value, "$") or describe_change(value, copy, "$"))
        return data, copy


def check_text(text: str, what: str) -> None:
    """Refuse text that a TEXT column cannot hold on every store."""
    if "\0" in text or _SURROGATE.search(text):
        raise Unstorable(f"{what} {text!r} holds a NUL or a lone surrogate: remove it")


def scalar_fault(value: object, path: str) -> str | None:
    """Say why JSON cannot hold this number or string, if it cannot."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value} at `{path}` has no JSON form: use None or a string"
    if isinstance(value, str) and _SURROGATE.search(value):
        return f"the text at `{path}` holds a lone surrogate: replace it, or store bytes"
    return None


def describe_change(value: object, copy: object, path: str) -> str:
    """Name the innermost part of `value` that differs in `copy`."""
    if type(value) is type(copy):
        copied = dict(_parts(copy))
        for step, part in _parts(value):
            twin = copied.get(step, _ABSENT)
            if twin is not _ABSENT and twin != part:
                return describe_change(part, twin, path + step)
    return (
        f"{type(value).__name__} {reprlib.repr(value)} at `{path}` would come back as "
        f"{type(copy).__name__} {reprlib.repr(copy)}: declare its exact type"
    )


def _find_unencodable(value: object, path: str) -> str | None:
    if fault := scalar_fault(value, path):
        return fault
    for step, part in _parts(value):
        if fault := _find_unencodable(part, path + step):
            return fault
    try:
        _encode(value)
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError) as error:
        return f"{error} - at `{path}`"
    return None


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    else:
        kind = type(value)
        for name in getattr(kind, "__struct_fields__", None) or getattr(kind, "__dataclass_fields__", ()):
            yield f".{name}", getattr(value, name, None)
