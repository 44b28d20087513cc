"""What tells one product of a factory from another: the values that its function has captured.

Those are its closure, the object of a method, and the arguments of a partial. They are looked at once, as
the function is declared. What the function itself changes is its state and not its configuration, and is
left out. So is the inside of a library's object, which holds ids and times that a restart would change.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import msgspec

from flowkit.definition import sources
from flowkit.definition.callbacks import closure_of, is_library_file
from flowkit.definition.identity import class_name, digest, digest_of_large, material_of
from flowkit.values.forms import stored_fields
from journal import Unstorable
from journal.core.sizes import SizeLimit, TooLarge, check_size

STEP_MARK = "@"
"""Begins the name of a captured action or flow."""

_LARGE_TABLE = SizeLimit(1 << 20, "")
"""A value past this size gets a `digest_of_large`."""

_DEEPEST = 4
_CONTAINERS = (list, dict, set, bytearray)
_NAMESPACES = ("Namespace", "SimpleNamespace")
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}


def plain_function(code: Any) -> Any:
    """Return the function behind a decorator's wrapper, a method, a partial or a callable object."""
    while not isinstance(code := inspect.unwrap(code), FunctionType):
        if isinstance(code, functools.partial | MethodType):
            code = code.func if isinstance(code, functools.partial) else code.__func__
        elif isinstance(call := getattr(type(code), "__call__", None), FunctionType):  # noqa: B004
            code = call
        else:
            break
    return code


class Captures:
    """The captured values of one function. `home` is its author's package."""

    def __init__(self, code: Callable[..., Any], home: str) -> None:
        self.digests: dict[str, str] = {}
        """By the path to each value, such as `config.region`."""
        self.live: list[object] = []
        """The objects that a digest cannot stand for."""
        self._home = home
        self._named: set[str] = set()
        self._changed: set[str] = set()
        self._seen: set[object] = set()
        self._add_callable("", code, 0)

    def _add_callable(self, prefix: str, code: Any, depth: int) -> None:
        function = plain_function(code)
        captured: dict[Any, object]
        while code is not function:
            if isinstance(code, functools.partial):
                captured, code = {**dict(enumerate(code.args)), **code.keywords}, code.func
            elif isinstance(code, MethodType):
                captured, code = {"self": code.__self__}, code.__func__
            elif hasattr(code, "__wrapped__"):
                # Around a function that also stands alone, a wrapper is a factory's and not a decorator's.
                stands_alone = getattr(function, "__globals__", {}).get(function.__name__) is function
                captured = closure_of(code) if stands_alone and isinstance(code, FunctionType) else {}
                code = code.__wrapped__
            else:
                captured, code = {"self": code}, function
            self._add_all(prefix, captured, function, depth)
        if isinstance(function, FunctionType):
            self._add_all(prefix, closure_of(function), function, depth)

    def _add_all(self, prefix: str, captured: dict[Any, object], reader: object, depth: int) -> None:
        if captured:
            self._read(reader)
        for name, value in captured.items():
            self._add(f"{prefix}{name}", str(name), value, depth + 1)

    def _add(self, path: str, name: str, value: Any, depth: int) -> None:
        if depth > _DEEPEST:
            return
        if hasattr(type(value), "reaches"):  # An action or a flow.
            self.digests[STEP_MARK + path] = digest(value.name, size=4)
            if value.captures is not None:
                self.digests |= {f"{path}.{inner}": each for inner, each in value.captures.digests.items()}
                self.live += value.captures.live
        elif isinstance(value, FunctionType | MethodType | functools.partial):
            self.digests[path] = digest(self._describe(plain_function(value)), size=4)
            self._add_callable(f"{path}.", value, depth)
        elif (attributes := self._attributes_of(value)) is not None:
            self.digests[path] = digest(class_name(value), size=4)
            for each in [each for each in attributes if each in self._named] or attributes:
                self._add(f"{path}.{each}", each, getattr(value, each, None), depth + 1)
        elif isinstance(value, _CONTAINERS) and (name in self._changed or not value):
            self.live.append(value)  # It is there to be filled, though a dict may hold settings too.
            for key, text in value.items() if isinstance(value, dict) and len(value) < 100 else ():
                if type(key) is type(text) is str:
                    self.digests[f"{path}.{digest(ascii(key), size=2)}"] = digest(ascii(text), size=4)
        elif isinstance(value, Mapping) and not isinstance(value, dict | MappingProxyType):
            self.live.append(value)  # Such as `os.environ`, or a view of a database.
        elif name not in self._changed:
            with suppress(Unstorable, RecursionError, msgspec.EncodeError):
                self.digests[path] = self._digest_of_data(value)

    def _digest_of_data(self, value: object) -> str:
        try:
            check_size(value, _LARGE_TABLE)
        except TooLarge:
            return digest_of_large(value, size=4)
        return digest(material_of(value, self._describe), size=4)

    def _attributes_of(self, value: object) -> list[str] | None:
        """Return the attributes of a record, or of an object of the author's. Note the methods it may use."""
        kind: Any = type(value)
        is_authors = is_authors_class(kind, self._home)
        own = (
            (*getattr(value, "__dict__", ()), *slots_of(kind))
            if is_authors or kind.__name__ in _NAMESPACES
            else ()
        )
        attributes = stored_fields(kind) or own
        if isinstance(value, (type, Enum, str, int, *_CONTAINERS)) or not attributes:
            return None
        while unread := [each for each in self._methods_named(kind) if each not in self._seen]:
            for method in unread:
                self._read(method)
        if is_authors:
            self._changed |= _changed_by_methods(kind)
        return list(attributes)

    def _methods_named(self, kind: type) -> Iterator[FunctionType]:
        for name in list(self._named):
            member = inspect.getattr_static(kind, name, None)
            member = function_in(member)
            if isinstance(member, FunctionType):
                yield member

    def _read(self, function: object) -> None:
        if isinstance(function, FunctionType) and function not in self._seen:
            self._seen.add(function)
            self._named.update(sources.names_in(function.__code__))
            self._changed.update(changed_by(function.__code__))

    def _describe(self, value: Any) -> object:
        if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
            meaning = sources.meaning_of(value)
            return meaning and meaning.material
        if hasattr(type(value), "reaches"):
            return [value.name, sorted(value.captures.digests.items()) if value.captures else None]
        if isinstance(value, FunctionType | type | ModuleType):
            name = getattr(value, "__qualname__", value.__name__)
            if "<locals>" not in name:  # A local one is made anew with each product.
                self.live.append(value)
            return name
        if is_a_value(type(value)) and " at 0x" not in (text := repr(value)):
            return ascii(text)
        self.live.append(value)
        return class_name(value)


@functools.lru_cache(maxsize=1024)
def is_authors_class(kind: type, home: str) -> bool:
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__ != "builtins" and not is_library_file(filename, kind.__module__, home)


def is_a_value(kind: Any) -> bool:
    """Return whether a library's objects are like URLs, patterns and zones, and not like clients."""
    is_compared = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return (
        is_compared and not hasattr(kind, "get_secret_value") and "mock" not in kind.__module__
    ) or kind.__name__ == "ZoneInfo"


def slots_of(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def function_in(member: object) -> object:
    """Return the function of a method, however it is decorated."""
    return getattr(member, "__wrapped__", None) or getattr(member, "fget", None) or member


@functools.lru_cache(maxsize=256)
def _changed_by_methods(kind: type) -> frozenset[str]:
    """Return what a class's objects change once they have been made."""
    methods = (function_in(member) for base in kind.__mro__ for member in vars(base).values())
    later = (
        each for each in methods if isinstance(each, FunctionType) and not each.__name__.endswith("init__")
    )
    return frozenset(name for method in later for name in changed_by(method.__code__))


def changed_by(code: CodeType, *, attributes_only: bool = False) -> Iterator[str]:
    """Yield the variables and attributes that some code assigns, or whose contents it changes."""
    instructions = list(dis.get_instructions(code))
    subscripts = {_start(each) for each in instructions if each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")}
    for each, following in pairwise(instructions):
        if attributes_only and not each.opname.endswith("_ATTR"):
            continue
        is_changed = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _MUTATORS
        is_loaded = each.opname in ("LOAD_DEREF", "LOAD_ATTR", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL")
        if each.opname in ("STORE_DEREF", "STORE_ATTR", "STORE_GLOBAL") or (
            is_loaded and (is_changed or _start(each) in subscripts)
        ):
            yield each.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from changed_by(constant, attributes_only=attributes_only)


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
