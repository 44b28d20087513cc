"""What a caller has really said: a call's arguments, less whatever only has its default.

A new field or parameter with a default changes a step's key, and so does a changed default that it uses.
Neither changes this. So a run can find its recorded steps again after such an edit.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

import msgspec

from flowkit.definition.references import Known, Reference, Template
from flowkit.values import tagged
from flowkit.values.copies import IMMUTABLE
from flowkit.values.differences import is_same, state_of
from flowkit.values.forms import field_names, is_model, stored_fields


def given_arguments(signature: Signature, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, in order, without those that equal their parameters' defaults."""
    return {
        name: argument
        for name, argument in sorted(arguments.items())
        if type(argument) is not Known or not _is_default(argument.value, signature.parameters[name].default)
    }


def holds_records(value: Any) -> bool:
    kind: Any = type(value)
    if kind in IMMUTABLE or kind is Reference:
        return False
    if kind is Template:
        return holds_records(value.parts) or type(value.model) not in (list, tuple, dict)
    if kind in (list, tuple, dict):
        return any(map(holds_records, value.values() if kind is dict else value))
    return bool(stored_fields(kind))


def without_defaults(value: Any) -> Any:
    """Return a value with each record as a dict of the fields that do not have their defaults.

    A record may say in `__matched_as__` what stands in for some of its fields.
    """
    kind: Any = type(value)
    if kind in IMMUTABLE or kind is Reference:
        return value
    if kind is Known:
        return without_defaults(value.value)
    if isinstance(value, list | tuple) and not hasattr(kind, "_fields"):
        return value if IMMUTABLE.issuperset(map(type, value)) else [without_defaults(each) for each in value]
    if kind is Template:
        model, members = value.model, dict(zip(value.names, value.parts, strict=True))
    elif kind is dict:
        return {name: without_defaults(member) for name, member in value.items()}
    elif (names := field_names(kind)) is not None:
        model, members = value, {name: getattr(value, name) for name in names}
    elif is_model(kind):
        model, members = value, dict(value)
    else:
        return value
    return {name: without_defaults(member) for name, member in _said_of(model, members).items()}


def given_data(value: object) -> object:
    """Return as JSON data every part of a value, but for the fields that have their defaults."""
    return tagged.to_data(_given(value), "$")


def _given(value: Any) -> object:
    kind: Any = type(value)
    if kind in (list, tuple):
        return kind(map(_given, value))
    if kind is dict:
        return {name: _given(member) for name, member in value.items()}
    if kind in IMMUTABLE or not (names := stored_fields(kind)):
        return value
    state = state_of(value) or {name: getattr(value, name) for name in names}
    return [kind.__name__, {name: _given(member) for name, member in _said_of(value, state).items()}]


def _said_of(record: Any, members: dict[str, Any]) -> dict[str, Any]:
    kind: Any = type(record)
    defaults = _defaults_of(kind)
    return {
        name: member
        for name, member in (members | getattr(record, "__matched_as__", {})).items()
        if not (name in defaults and _is_default(member, defaults[name]))
    }


@lru_cache(maxsize=1024)
def _defaults_of(kind: Any) -> dict[str, object]:
    if is_model(kind):
        fields = ((name, each.default, each.default_factory) for name, each in kind.model_fields.items())
    elif dataclasses.is_dataclass(kind):
        fields = ((each.name, each.default, each.default_factory) for each in dataclasses.fields(kind))
    elif issubclass(kind, msgspec.Struct):
        fields = ((each.name, each.default, each.default_factory) for each in msgspec.structs.fields(kind))
    else:
        return dict(getattr(kind, "_field_defaults", {}))
    return {name: _made_by(factory) if callable(factory) else default for name, default, factory in fields}


def _made_by(factory: Callable[[], object]) -> object:
    """A class gives the same each time, as does `lambda: ["a"]`. Another function may read a clock."""
    code = factory.__code__ if isinstance(factory, FunctionType) else None
    is_literal = code is not None and not (code.co_names or code.co_freevars or code.co_varnames)
    return factory() if is_literal or isinstance(factory, type) else Parameter.empty


def _is_default(value: object, default: object) -> bool:
    if type(value) in (Reference, Template) or default is Parameter.empty:
        return False
    if {type(value), type(default)} == {int, float}:
        return value == default
    return type(value) is type(default) and is_same(default, value)
