"""The identity of a callback: its source, and the closure values, constants and helpers that it reads.

A library's function is known by its name, since its source changes with every release. So are
classes. Lower-case lists, sets and dicts of a module are taken for state, and left out, and so is
whatever lies within an object that is neither data nor callable.
"""

import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

from flowkit.definition import sources
from flowkit.definition.defaults import holds_records
from flowkit.definition.fingerprints import ValueDescriber
from flowkit.definition.identity import class_name, material_of
from flowkit.definition.references import Reference, check_constant, describe, freeze
from flowkit.errors import PlanError
from flowkit.sites import STANDARD_LIBRARY, Site, caller_site
from flowkit.values.forms import field_names
from journal.core.sizes import Cyclic, TooDeep, TooLarge

P = ParamSpec("P")
T = TypeVar("T")

_INSTALLED = re.compile("/(site|dist)-packages/")


class Unreadable(Exception):
    """A callback's source cannot be found."""


class Captured(Generic[P, T]):
    """A callback whose author has said what it depends on."""

    def __init__(self, record: object, function: Callable[P, T]) -> None:
        self.material = material_of(freeze(record), _refuse_in_record)
        self.function = function

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> T:
        return self.function(*arguments, **named)


def capture(record: object, function: Callable[P, T]) -> Callable[P, T]:
    """Identify a callback by `record`, plain data, in place of the values that it reads.

    Use it when the callback's source cannot be read, or when it reads something that changes without
    changing what it means. Change the record whenever its behaviour changes.
    """
    return Captured(record, function)


def identify(
    callback: object, *, home: str, version: str | None, site: Site | None
) -> tuple[object, Callable[[ValueDescriber], object] | None]:
    """Return the material of a callback's key, and if it reads records, a function that describes it.

    `home` is the author's package, whose functions are never library code.
    """
    whole = _Describer(home, version, site, material_of)
    material = whole.describe(callback)
    if not whole.has_met_records:
        return material, None
    return material, lambda describer: _Describer(home, version, site, describer.planned).describe(callback)


def reached_by(function: FunctionType) -> Iterator[object]:
    """Yield what a function's code names: closure values, globals, and attributes of those."""
    names = set(sources.names_in(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in (*values, *closure_of(function).values(), *(function.__defaults__ or ())):
        yield value
        if isinstance(value, ModuleType | type):
            yield from (member for name, member in list(vars(value).items()) if name in names)
        elif isinstance(value, dict | list | tuple) and len(value) <= 1000:
            yield from list(value.values() if isinstance(value, dict) else value)


def is_library(function: FunctionType, home: str) -> bool:
    """Whether a function is flowkit's, or installed and outside `home`, the author's package."""
    return is_library_file(function.__code__.co_filename, function.__module__ or "", home)


def is_library_file(filename: str, module: str, home: str) -> bool:
    package = module.partition(".")[0]
    installed = filename.startswith(STANDARD_LIBRARY) or bool(_INSTALLED.search(filename))
    return package == "flowkit" or (installed and package != home)


class _Describer:
    """Makes the material of one callback's key, and visits each function only once."""

    def __init__(
        self,
        home: str,
        version: str | None,
        site: Site | None,
        read: Callable[[Any, Callable[[Any], object]], object],
    ) -> None:
        self.has_met_records = False
        self._read = read
        self._home = home
        self._version = version
        self._site = site
        self._seen: dict[object, int] = {}

    def describe(self, value: Any) -> object:
        if isinstance(value, Reference):
            message = (
                f"this function reads {describe(value)} from outside, where it has no value: "
                "pass it in, as in `compute(function, node.output)`"
            )
            raise PlanError("planned_value_computed", message, self._site)
        if isinstance(value, Captured):
            meaning = sources.meaning_of(value.function) if isinstance(value.function, FunctionType) else None
            return ["captured", value.material, meaning and meaning.material]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            bound = None if isinstance(value.__self__, ModuleType) else self._data(value.__self__)
            return [
                "method",
                self.describe(value.__func__) if isinstance(value, MethodType) else value.__name__,
                bound,
            ]
        if isinstance(value, functools.partial):
            return ["partial", self._data([value.func, value.args, value.keywords])]
        if isinstance(value, operator.itemgetter | operator.attrgetter | operator.methodcaller):
            return ["operator", repr(value)]
        if isinstance(value, re.Pattern):
            return ["pattern", self._data(value.pattern), value.flags]
        if callable(value) and isinstance(getattr(value, "__wrapped__", None), FunctionType):
            return self._function(value.__wrapped__)
        if isinstance(value, type) or type(value).__name__ in ("method_descriptor", "wrapper_descriptor"):
            return ["named", value.__name__]
        call = type(value).__call__ if callable(value) else None
        if isinstance(call, FunctionType) and not is_library(call, self._home):
            return self._callable_object(value, call)
        return class_name(value)

    def _callable_object(self, value: object, call: FunctionType) -> object:
        if id(value) in self._seen:
            return ["again", self._seen[id(value)]]
        self._seen[id(value)] = len(self._seen)
        kind: Any = type(value)
        names = field_names(kind) or getattr(value, "__dict__", ())
        return ["callable", self._function(call), self._data({name: getattr(value, name) for name in names})]

    def _data(self, value: object) -> object:
        try:
            with suppress(Cyclic, TooDeep):  # Those end in the RecursionError below.
                check_constant(value, sys.getrecursionlimit())
            self.has_met_records = self.has_met_records or holds_records(value)
            return self._read(value, self.describe)
        except RecursionError:
            return class_name(value)
        except TooLarge as error:
            message = f"this function reads a value that cannot be part of its key: {error}, or use `capture`"
            raise PlanError("invalid_payload", message, self._site) from None

    def _function(self, function: FunctionType) -> object:
        if function in self._seen:
            return ["again", self._seen[function]]
        self._seen[function] = len(self._seen)
        if is_library(function, self._home):
            return ["named", function.__name__, self._data(closure_of(function))]
        meaning = sources.meaning_of(function)
        if meaning is None:
            if self._version is None:
                raise Unreadable(function.__qualname__)
            return ["version", self._version]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return ["function", meaning.material, self._data(defaults), self._data(_reads(function, meaning))]


def _reads(function: FunctionType, meaning: sources.Meaning) -> dict[str, object]:
    reads = closure_of(function)
    for name in sorted(meaning.names.intersection(sources.names_in(function.__code__))):
        value = function.__globals__.get(name, sys)
        is_state = isinstance(value, list | set | dict | bytearray) and not name.isupper()
        if not is_state and not isinstance(value, ModuleType) and not name.startswith("__"):
            reads[name] = value
    for name, attribute in sorted(meaning.attributes):
        module = function.__globals__.get(name)
        if (
            isinstance(module, ModuleType)
            and module.__name__.partition(".")[0] not in sys.stdlib_module_names
        ):
            value = vars(module).get(attribute)
            if attribute.isupper() or isinstance(value, FunctionType):
                reads[f"{name}.{attribute}"] = value
    return reads


def closure_of(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return values


def _refuse_in_record(value: object) -> object:
    raise PlanError("invalid_payload", f"a capture's record holds plain data, not {value!r}", caller_site())
