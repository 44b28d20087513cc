"""Copies for code that may change what it is given, so that no other reader of a value sees that."""

import copy
from collections import deque
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any

import msgspec

from flowkit.values.forms import field_names

IMMUTABLE = frozenset((type(None), bool, int, float, str, bytes))
_SHARED = (BaseException, Enum, ModuleType, frozenset, type)


def copy_of(value: Any, *, objects: bool = True) -> Any:
    """Return a deep copy of data. An object that is not data is copied only with `objects`, and if it can be.

    `copy.deepcopy` would take many times as long, and calls the constructors of exceptions.
    """
    return value if type(value) in IMMUTABLE else _Copier(objects).copy(value)


class _Copier:
    def __init__(self, objects: bool) -> None:
        self._objects = objects
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if type(value) in IMMUTABLE:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, list | dict | set | deque | bytearray):
            made = self._copies[id(value)] = copy.copy(value)
            if isinstance(value, list | dict | deque):
                self._copy_members(made)
            return made
        if isinstance(value, tuple):
            members = [self.copy(member) for member in value]
            is_same = all(new is old for new, old in zip(members, value, strict=True))
            return value if is_same else tuple.__new__(type(value), members)
        if isinstance(value, _SHARED):
            return value
        kind: Any = type(value)
        names = field_names(kind)
        return self._copy_object(value) if names is None else self._copy_record(value, names)

    def _copy_members(self, made: Any) -> None:
        if not IMMUTABLE.issuperset(map(type, made.values() if isinstance(made, dict) else made)):
            for place, member in list(made.items() if isinstance(made, dict) else enumerate(made)):
                made[place] = self.copy(member)

    def _copy_record(self, record: Any, names: tuple[str, ...]) -> Any:
        made = self._copies[id(record)] = copy.copy(record)
        assign = msgspec.structs.force_setattr if isinstance(made, msgspec.Struct) else object.__setattr__
        for name in getattr(record, "__dict__", None) or names:
            assign(made, name, self.copy(getattr(record, name)))
        return made

    def _copy_object(self, value: Any) -> Any:
        """Models, arrays and data frames know how to copy themselves. An object without state is a marker."""
        has_state = self._objects and not callable(value) and getattr(value, "__dict__", None)
        if has_state or hasattr(type(value), "__deepcopy__"):
            with suppress(TypeError):  # It holds something live, such as a lock.
                return copy.deepcopy(value, self._copies)
        return value
