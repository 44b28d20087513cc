"""The defaults of records' fields, and which values have them."""

import builtins
import dataclasses
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter
from types import FunctionType
from typing import Any

import msgspec

from flowkit.definition.references import Reference, Template
from flowkit.values.copies import IMMUTABLE
from flowkit.values.differences import is_same
from flowkit.values.forms import forms_within, is_model, stored_fields

VARIES = object()
"""The default of a field whose factory may give another value each time, as `uuid4` does."""


@lru_cache(maxsize=1024)
def defaults_of(kind: Any) -> Mapping[str, object]:
    """Return the defaults of a record's fields. Those that have none are left out."""
    if is_model(kind):
        declared = {name: each for name, each in kind.model_fields.items() if not each.is_required()}
    elif dataclasses.is_dataclass(kind):
        missing = dataclasses.MISSING
        declared = {
            f.name: f for f in dataclasses.fields(kind) if not f.default is f.default_factory is missing
        }
    elif issubclass(kind, msgspec.Struct):
        declared = {each.name: each for each in msgspec.structs.fields(kind) if not each.required}
    else:
        return dict(getattr(kind, "_field_defaults", {}))
    return {
        name: _made_by(field.default_factory) if callable(field.default_factory) else field.default
        for name, field in declared.items()
    }


def is_default(value: object, default: object) -> bool:
    if type(value) in (Reference, Template) or default is Parameter.empty:
        return False
    if {type(value), type(default)} == {int, float}:
        return value == default
    return type(value) is type(default) and is_same(default, value)


def holds_records(value: Any) -> bool:
    kind: Any = type(value)
    if kind in IMMUTABLE or kind is Reference:
        return False
    if kind is Template:
        return holds_records(value.parts) or type(value.model) not in (list, tuple, dict)
    if kind in (list, tuple, set, frozenset, dict):
        return any(map(holds_records, value.values() if kind is dict else value))
    return bool(stored_fields(kind))


def records_within(annotation: Any) -> list[Any]:
    """Return the classes with fields that a type has anywhere within it. A typed dict is one."""
    return [*{form.subject: None for form in forms_within(annotation) if form.kind in ("record", "model")}]


def records_in_unions(annotation: Any) -> set[Any]:
    """Return those of them whose class is part of a value's meaning, since another could stand there."""
    unions = (form.parts.values() for form in forms_within(annotation) if form.kind == "union")
    choices = ([kinds for part in parts if (kinds := records_within(part))] for parts in unions)
    return {kind for choice in choices if len(choice) > 1 for kinds in choice for kind in kinds}


def _made_by(factory: Callable[..., object]) -> object:
    """Call only a factory that builds a value of constants. Other code may read a clock, or count."""
    if isinstance(factory, FunctionType):
        code, names = factory.__code__, vars(builtins) | factory.__globals__
        is_plain = not (code.co_freevars or code.co_varnames) and all(
            name.isupper() or name == "copy" or isinstance(names.get(name), type) for name in code.co_names
        )
    else:
        is_plain = isinstance(factory, type)
    return made if is_plain and is_same(made := factory(), factory()) else VARIES
