"""Noting the state of many values, so as to tell quickly and for certain that they are still the same.

`==` would not do: it takes `1` for `True`, and a class may have its own. The parts of one place and one class
are taken together, so that the loops over them run in C.
"""

import datetime
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from types import MemberDescriptorType, NoneType
from typing import Any, TypeAlias
from uuid import UUID

from flowkit.values.forms import stored_fields

_Place: TypeAlias = tuple[object, ...]

_SAME_IF_EQUAL = (str, int, bool, NoneType, bytes)
_SAME_IF_IDENTICAL = (
    float,
    Decimal,
    UUID,
    datetime.datetime,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)
_flat = chain.from_iterable


class _Opaque(Exception):
    """A value may change without showing it."""


_CANNOT_TELL = (_Opaque, AttributeError, RecursionError)


class ListSnapshot:
    """The state that each item of a list had when it was added."""

    def __init__(self) -> None:
        self.count = 0
        self._columns: dict[_Place, list[Any]] = {}

    def add(self, values: list[Any]) -> bool:
        """Note more values, which have been stored, unless some part of their state cannot be seen."""
        try:
            columns = list(_columns(values, ()))
        except _CANNOT_TELL:
            return False
        for place, column in columns:
            self._columns.setdefault(place, []).extend(column)
        self.count += len(values)
        return True

    def is_prefix_of(self, values: list[Any]) -> bool:
        """Return whether a list begins with the noted values. It may have become huge, or hold itself."""
        try:
            return all(
                self._columns.get(place) == column for place, column in _columns(values[: self.count], ())
            )
        except _CANNOT_TELL:
            return False


def _columns(values: list[Any], around: _Place) -> Iterator[tuple[_Place, list[Any]]]:
    """Yield the classes and the lengths at each place before what lies within them."""
    types: list[Any] = list(map(type, values))
    yield around, types
    is_uniform = bool(types) and types.count(types[0]) == len(types)
    for kind in types[:1] if is_uniform else set(types):
        alike = values if is_uniform else list(compress(values, map(is_, types, repeat(kind))))
        place = (*around, kind)
        if kind in _SAME_IF_EQUAL:
            yield place, alike
        elif kind in _SAME_IF_IDENTICAL or issubclass(kind, Enum):
            yield place, list(map(id, alike))
            yield (*place, "kept"), alike  # So that their ids are not used again.
        elif kind in (list, tuple, set, frozenset, dict):
            yield place, list(map(len, alike))
            yield from _columns(list(_flat(alike)), (*place, "members"))
            if kind is dict:
                yield from _columns(list(_flat(map(dict.values, alike))), (*place, "values"))
        else:
            for number, part_of in enumerate(_parts_of(kind)):
                yield from _columns(list(map(part_of, alike)), (*place, number))


@lru_cache(maxsize=1024)
def _parts_of(kind: Any) -> list[Callable[[Any], object]]:
    """Return what gives each part of a record's state: its slots, its `__dict__`, and a tuple's members."""
    if not stored_fields(kind) or issubclass(kind, list | dict | set | str | int | float | BaseException):
        raise _Opaque
    members = (each for base in kind.__mro__ for each in vars(base).values())
    slots = [attrgetter(each.__name__) for each in members if type(each) is MemberDescriptorType]
    return [*slots, *([vars] if kind.__dictoffset__ else []), *([tuple] if issubclass(kind, tuple) else [])]
