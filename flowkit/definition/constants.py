"""The constants that some functions read, so that a cached result does not outlive an edit of a prompt.

A constant is a value under an upper-case name, in a function's module or in a module or class that it
names. What the functions themselves change is state, and is left out. So is the inside of a library's live
object, such as a client.

A constant is read again for each call, since it may have been edited in place. Its digest is that of its
pickle, which is quick to make and tells apart all that code can, such as the order of a dict's keys. The
pickle is never kept or loaded. If another version of a library writes it differently, the cache only misses.
"""

import argparse
import array
import functools
import inspect
import os
import pickle
import re
import string
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from hashlib import blake2b
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from flowkit.definition import sources
from flowkit.definition.callbacks import closure_of
from flowkit.definition.captures import changed_by, function_in, is_a_value, is_authors_class, slots_of
from flowkit.definition.identity import digest
from flowkit.values.copies import IMMUTABLE
from flowkit.values.forms import field_names, is_model

MAX_CACHED_CONSTANT_BYTES = 64 << 20
"""Reading more for each call would hold up the worker. Text and bytes cannot change, and have no limit."""

_PLAIN = IMMUTABLE | {list, tuple, dict, bytearray}
_SETTINGS = (SimpleNamespace, argparse.Namespace, string.Template)
"""A library's objects that are no more than their attributes."""
_OPERATORS = {
    f"__{name}__" for name in ("call", "getitem", "setitem", "next", "enter", "exit", "aenter", "aexit")
}
"""Methods that code calls without naming them."""


class _Usage(NamedTuple):
    """The names that some code mentions, and the attributes that it changes."""

    named: frozenset[str]
    changed: frozenset[str]


class _TooLarge(Exception):
    pass


class _NotPlain(Exception):
    pass


class Constants:
    """Finds the names once, and reads their values each time. `owner` is the class of a method's object."""

    def __init__(self, functions: Sequence[FunctionType], owner: type, home: str) -> None:
        self._usage = _with_functions(_Usage(frozenset(), frozenset()), functions)
        self._home = home
        state = {name for function in functions for name in changed_by(function.__code__)}
        self._places = [
            place for each in functions for place in _places_of(each, owner) if place[1] not in state
        ]
        self._known: dict[int, tuple[object, str | None]] = {}
        """By place, a value that need not be read again: text, or one that could not be read."""
        self._last_digests: dict[str, str] = {}

    def digests(self, on_unreadable: Callable[[str], None]) -> list[str] | None:
        """Return a digest of each, or `None` if one cannot be read. The reason for that is given once."""
        found = set()
        for place, (get, name) in enumerate(self._places):
            value = get(name)
            if (known := self._known.pop(place, None)) and known[0] is value:
                made = known[1]
            else:
                made = self._digest_of(name, value, on_unreadable)
            if made is None or type(value) in IMMUTABLE:
                self._known[place] = value, made
            if made is None:
                return None
            found.add(made)
        return sorted(found)

    def _digest_of(self, name: str, value: object, on_unreadable: Callable[[str], None]) -> str | None:
        room = float("inf") if type(value) in IMMUTABLE else MAX_CACHED_CONSTANT_BYTES
        try:
            return digest(name, self._read(name, value, room))
        except _TooLarge:
            on_unreadable(f"the constant {name} takes over {MAX_CACHED_CONSTANT_BYTES >> 20} MiB")
        except Exception as error:  # An object's own methods may raise anything.
            on_unreadable(f"the constant {name} cannot be read ({type(error).__name__})")
        return None

    def _read(self, name: str, value: object, room: float) -> str:
        if last := self._last_digests.get(name):
            # Looking at each part takes most of the time, and plain data has the same pickle without that.
            with suppress(_NotPlain, _TooLarge):
                if _Reader(self._usage, self._home, room).digest_of(value, _PlainPickler) == last:
                    return last
        made = self._last_digests[name] = _Reader(self._usage, self._home, room).digest_of(value)
        return made


class _Reader:
    """Reads one constant, of at most `room` bytes."""

    def __init__(self, usage: _Usage, home: str, room: float) -> None:
        self.room = room
        self._usage = usage
        self._home = home
        self._seen: dict[int, tuple[int, object]] = {}
        """By id, each object's number, and the object itself, which keeps the id from being used again."""

    def digest_of(self, value: object, kind: type[pickle.Pickler] | None = None) -> str:
        file = _HashedFile(self)
        pickler = kind(file, protocol=5) if kind else _DescribingPickler(file, self)
        pickler.fast = True  # Otherwise it would matter which equal parts are one object.
        pickler.dump(value)
        return file.hash.hexdigest()

    def describe(self, value: Any) -> object:
        """Return what stands for a value that is not plain data, the same in every process."""
        if isinstance(value, type | FunctionType | ModuleType):
            return getattr(value, "__qualname__", value.__name__)
        if isinstance(value, Enum):
            return value.name, value.value
        if _is_array(value):
            return self.digest_of(value, pickle.Pickler)
        if isinstance(value, set | frozenset):
            is_sortable = set(map(type, value)) in ({str}, {int})
            return sorted(value if is_sortable else map(self.digest_of, value))
        if isinstance(value, Mapping):
            return None if value is os.environ else list(value.items())
        if isinstance(value, list | tuple | deque):
            return list(value)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float | bytes):
            return value.__getnewargs__()
        if isinstance(value, re.Pattern):  # Its `repr` is cut short.
            return value.pattern, value.flags
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType | BuiltinFunctionType):
            return value.__name__, value.__self__
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> object:
        kind: Any = type(value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        names = [*((*kind.model_fields, "model_extra") if is_model(kind) else field_names(kind) or ())]
        if isinstance(value, BaseException):
            names.append("args")
        if isinstance(value, (*_SETTINGS, BaseException)) or is_authors_class(kind, self._home):
            self._usage = _with_methods(self._usage, kind)
            own = {*getattr(value, "__dict__", ()), *slots_of(kind)}
            names += sorted(own.difference(names, self._usage.changed, _cached_properties(kind)))
        if not names:
            text = repr(value) if is_a_value(kind) else ""
            return None if " at 0x" in text else text
        self._seen[id(value)] = len(self._seen), value
        return {name: getattr(value, name, None) for name in names}


class _DescribingPickler(pickle.Pickler):
    def __init__(self, file: "_HashedFile", reader: _Reader) -> None:
        super().__init__(file, protocol=5)
        self._reader = reader

    def persistent_id(self, value: object) -> object:
        return None if type(value) in _PLAIN else (type(value).__name__, self._reader.describe(value))


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise _NotPlain


class _HashedFile:
    def __init__(self, reader: _Reader) -> None:
        self.hash = blake2b(digest_size=16)
        self._reader = reader

    def write(self, data: Any) -> None:
        flat = pickle.PickleBuffer(data).raw()
        self._reader.room -= len(flat)
        if self._reader.room < 0:
            raise _TooLarge
        self.hash.update(flat)


def _is_array(value: object) -> bool:
    """Whether it is an array, a frame, a table or a tensor, of whichever library."""
    kind = type(value)
    return kind is array.array or hasattr(kind, "__array__") or hasattr(kind, "__arrow_c_stream__")


def _with_functions(usage: _Usage, functions: Sequence[FunctionType]) -> _Usage:
    return _Usage(
        usage.named.union(*(sources.names_in(function.__code__) for function in functions)),
        usage.changed.union(*(changed_by(function.__code__, attributes_only=True) for function in functions)),
    )


@functools.lru_cache(maxsize=256)
def _with_methods(usage: _Usage, kind: type) -> _Usage:
    """Add the methods of a class that the code may call. What only the others change is a setting."""
    while True:
        members = (function_in(inspect.getattr_static(kind, name, None)) for name in usage.named | _OPERATORS)
        more = _with_functions(usage, [each for each in members if isinstance(each, FunctionType)])
        if more == usage:
            return usage
        usage = more


@functools.lru_cache(maxsize=256)
def _cached_properties(kind: type) -> frozenset[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))


def _places_of(function: FunctionType, owner: type) -> Iterator[tuple[Callable[[str], Any], str]]:
    names = set(sources.names_in(function.__code__))
    closure = closure_of(function)
    scopes: list[Mapping[str, Any]] = [function.__globals__]
    holders: list[Any] = [*owner.__mro__, *closure.values(), *map(function.__globals__.get, names)]
    seen = set()
    for holder in holders:
        if isinstance(holder, ModuleType | type) and id(holder) not in seen:
            seen.add(id(holder))
            scopes.append(vars(holder))
            holders += [*map(vars(holder).get, names), *(holder.__mro__ if isinstance(holder, type) else ())]
    yield from ((scope.get, name) for scope in scopes for name in names if name.isupper() and name in scope)
    # An origin knows a captured array only by its class.
    yield from ((closure.get, name) for name, value in closure.items() if _is_array(value))
