"""Refusing a value that is too large or too deep, before its JSON is built.

A value that is small in memory can be huge as JSON, because one part may occur in it many times. So it
is measured first. A large part that occurs again is not walked again, and the walk stops at the limit.

The measure errs low, by at most a few times, so whoever encodes the value checks the exact size too.
"""

import dataclasses
import decimal
import enum
import pathlib
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import msgspec

from journal.errors import Unstorable

MAX_DEPTH = 200

TOO_DEEP = f"it is nested too deeply, and the limit is {MAX_DEPTH} levels: flatten it"

Outline: TypeAlias = tuple[int, Iterable[Any] | None]
"""The bytes that a value takes apart from its parts, and those parts if it has any."""

_FEW_PARTS = 100
"""Fewer than the levels that a value may have, so a value with no more parts is not too deep."""
_SMALL_TEXT = 1 << 14
_LONG_TEXT = 256
_TEXT_CHUNK = 1 << 16
_WORTH_REMEMBERING = 64
_encode = msgspec.json.Encoder().encode
_Raw, _Struct, _fields_of = msgspec.Raw, msgspec.Struct, msgspec.structs.astuple


class TooLarge(Unstorable):
    """A value's JSON would pass a limit. `excess` says so in words that follow the value's name."""

    def __init__(self, excess: str) -> None:
        super().__init__(excess)
        self.excess = excess

    def __str__(self) -> str:
        return f"it {self.excess}"


class TooDeep(Unstorable):
    """A value is nested past a limit."""


class Cyclic(Unstorable):
    """A value contains itself."""


class SizeLimit(NamedTuple):
    """The most bytes that some kind of value may take, and what to do about one that takes more."""

    most: int
    fix: str

    def excess(self, size: int) -> str:
        """Say what is wrong with a value that takes at least `size` bytes, in words that follow its name."""
        rounded = f"{self.most >> 20} MiB" if self.most >> 20 else f"{self.most >> 10} KiB"
        return f"takes {size:,} bytes or more, and the limit is {self.most:,} ({rounded}): {self.fix}"


def outline_of(value: Any) -> Outline:
    """Describe one level of a value. Something that has no JSON form counts as one byte."""
    kind: Any = type(value)
    return _outliner(kind)(value)


def check_size(
    value: object,
    limit: SizeLimit,
    max_depth: int = MAX_DEPTH,
    outline: Callable[[Any], Outline] = outline_of,
) -> None:
    """Raise `TooLarge`, `TooDeep` or `Cyclic`, unless a value can be encoded in bounded time and memory."""
    if not _is_small(value):
        _measure(value, limit, max_depth, outline)


def _is_small(value: object) -> bool:
    """Return whether a value has only a few small parts, as nearly all do. Building that is harmless."""
    parts: list[Any] = [value]
    for part in parts:
        kind = type(part)
        if kind is str or kind is _Raw:
            if len(part) > _SMALL_TEXT:
                return False
        elif kind is int:
            if part.bit_length() > _SMALL_TEXT:
                return False
        elif not (part is None or kind is bool or kind is float):
            if kind is not dict and kind is not list and kind is not tuple:
                if not issubclass(kind, _Struct):
                    return False
                part = _fields_of(part)
            if len(parts) + len(part) > _FEW_PARTS:
                return False
            parts += part
            if kind is dict:
                parts += part.values()
    return True


def _measure(value: object, limit: SizeLimit, max_depth: int, outline: Callable[[Any], Outline]) -> None:
    # The commonest types are handled in line, for speed. It does not recurse, so that its verdict does not
    # depend on how deep the caller's stack is.
    most = limit.most
    size = 0
    height = 0  # The levels of nesting found so far among `parts`.
    parts: Iterator[Any] = iter((value,))
    inner: Iterable[Any] | None
    # Each container that is being walked, with the state to go back to when it is done.
    enclosing: list[tuple[object, Iterator[Any], int, int]] = []
    # By id: a size, a height, and the container itself, which keeps the id from being used again.
    measured: dict[int, tuple[int, int, object]] = {}
    while True:
        for part in parts:
            kind = type(part)
            if kind is str:
                if (length := len(part)) < _LONG_TEXT:
                    size += length + 2
                    continue
                own, inner = _text_size(part, most - size), None
            elif kind is int:
                size += (part.bit_length() >> 2) or 1
                continue
            elif kind is float or kind is bool or part is None:
                size += 3
                continue
            elif measured and (known := measured.get(id(part))):
                own, inner, height = known[0], None, max(height, known[1])
                if len(enclosing) + height > max_depth:
                    raise TooDeep(TOO_DEEP)
            elif kind is dict:
                try:
                    own, inner = len("".join(part)) + 4 * len(part) + 1, part.values() or None
                except TypeError:  # Some key is not text.
                    own, inner = outline(part)
            elif kind is list or kind is tuple:
                own, inner = len(part) + 1, part or None
            else:
                own, inner = outline(part)
            size += own
            if size > most:
                raise _cycle_in(enclosing) or TooLarge(limit.excess(size))
            if inner is not None:
                enclosing.append((part, parts, size - own, height))
                if len(enclosing) > max_depth:
                    raise _cycle_in(enclosing) or TooDeep(TOO_DEEP)
                parts, height = iter(inner), 0
                break
        else:
            if size > most:
                raise _cycle_in(enclosing) or TooLarge(limit.excess(size))
            if not enclosing:
                return
            container, parts, size_before, height_before = enclosing.pop()
            height += 1
            if size - size_before > _WORTH_REMEMBERING:
                measured[id(container)] = size - size_before, height, container
            if height_before > height:
                height = height_before


def _cycle_in(enclosing: list[tuple[object, Iterator[Any], int, int]]) -> Cyclic | None:
    if len({id(entry[0]) for entry in enclosing}) < len(enclosing):
        return Cyclic("it contains itself: replace the inner reference with a name or an id")
    return None


def _text_size(text: str, room: int) -> int:
    """Measure a long text exactly, since escapes can make it six times as long, but stop once past `room`."""
    if len(text) > room:
        return len(text)
    size = 2
    try:
        for start in range(0, len(text), _TEXT_CHUNK):
            size += len(_encode(text[start : start + _TEXT_CHUNK])) - 2
    except UnicodeEncodeError:  # The encoder refuses it, and says where.
        return len(text)
    return size


@lru_cache(maxsize=1024)
def _outliner(kind: Any) -> Callable[[Any], Outline]:
    if issubclass(kind, enum.Enum):
        return lambda member: (0, (member.value,))
    if issubclass(kind, str | bytes | bytearray | memoryview | msgspec.Raw):
        return lambda data: (len(data), None)
    if issubclass(kind, decimal.Decimal | pathlib.PurePath | uuid.UUID):
        return lambda value: (len(str(value)), None)
    if issubclass(kind, Mapping):
        return lambda items: (2 * len(items) + 1, chain.from_iterable(items.items()) if items else None)
    if issubclass(kind, list | tuple | set | frozenset | deque):
        return lambda items: (len(items) + 1, items or None)
    if issubclass(kind, msgspec.Struct):
        return _struct_outliner(kind)
    if hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_fields"):
        return _model_outliner(kind)
    fields = (
        dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else getattr(kind, "__attrs_attrs__", ())
    )
    names = [field.name for field in fields]
    own = _object_size(names)
    return lambda record: (own, [getattr(record, name, None) for name in names] or None)


def _struct_outliner(kind: Any) -> Callable[[Any], Outline]:
    names = [
        min(pair, key=len) for pair in zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)
    ]
    config = kind.__struct_config__
    own = 1 if config.array_like or config.omit_defaults else _object_size(names)
    return lambda struct: (own, msgspec.structs.astuple(struct) or None)


def _model_outliner(kind: Any) -> Callable[[Any], Outline]:
    fields = {name: field for name, field in kind.model_fields.items() if not field.exclude}
    own = _object_size([field.serialization_alias or name for name, field in fields.items()])
    if kind.__pydantic_root_model__:
        own = 0

    def outline(model: Any) -> Outline:
        extra = chain.from_iterable((model.model_extra or {}).items())
        return own, [*(getattr(model, name, None) for name in fields), *extra]

    return outline


def _object_size(names: list[str]) -> int:
    """Return the bytes of an object's names and punctuation."""
    return 1 + sum(len(name) + 4 for name in names)
