"""Finding what a value has lost on its way through JSON.

`==` cannot tell. It overlooks a time's zone, which fields of a model were set, and attributes that are no
fields. And it fails for NaN, for arrays, and for a time in the hour that a clock change repeats.
"""

import reprlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Set
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from flowkit.values.arrays import as_builtin, library_codec
from flowkit.values.forms import field_names, is_model, stored_fields
from flowkit.values.ordered_sets import OrderedFrozenSet, OrderedSet, class_of
from flowkit.values.sorting import sort_key
from flowkit.values.times import zone_and_fold

Steps = tuple[str | int, ...]

FIELDS_SET = "__pydantic_fields_set__"
_MODEL_SLOTS = (FIELDS_SET, "__pydantic_extra__", "__pydantic_private__")
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_SETS = frozenset({set, frozenset, OrderedSet, OrderedFrozenSet})
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


class Difference(NamedTuple):
    """A part of a value, the part that is in its place in the copy, and the way to them."""

    steps: Steps
    part: Any
    twin: Any


def differences(value: object, copy: object) -> Iterator[Difference]:
    """Yield the innermost parts that differ. A number or a container may have become its declared type."""
    return _differences(value, copy, (), (), True)


def _differences(
    value: Any, copy: Any, steps: Steps, enclosing: tuple[int, ...], is_stored: bool
) -> Iterator[Difference]:
    """A part `is_stored` unless it lies beside a record's fields. There a constructor made the copy's."""
    parts, twins = parts_of(value), parts_of(copy)
    if parts is None or twins is None:
        if parts is not twins or not _is_same_leaf(value, copy, is_stored):
            yield Difference(steps, value, copy)
    elif parts.keys() != twins.keys() or not _is_same_container(value, copy):
        yield Difference(steps, value, copy)
    elif id(value) not in enclosing:  # A constructor may give a child a reference to its parent.
        for step, part in parts.items():
            twin = twins[step]
            if step == FIELDS_SET:
                if part != twin:
                    yield Difference((*steps, step), part, twin)
            elif not (type(part) in _SCALARS and type(twin) is type(part) and part == twin):
                is_member = isinstance(value, _CONTAINERS) or step in stored_fields(class_of(value))
                yield from _differences(
                    part, twin, (*steps, step), (*enclosing, id(value)), is_stored and is_member
                )


def is_same(value: object, copy: object) -> bool:
    return (hides_nothing(value) and value == copy) or next(differences(value, copy), None) is None


def hides_nothing(value: object) -> bool:
    """Whether `==` sees all of a value, as it does of most. This is many times quicker than `differences`."""
    parts: list[Any] = [value]
    for part in parts:
        kind: Any = type(part)
        if kind in _SCALARS:
            continue
        if kind is list or kind is tuple or kind in _SETS:
            parts += part
        elif kind is dict:
            parts += part
            parts += part.values()
        elif kind is datetime or kind is time:
            if part.fold or not (part.tzinfo is None or type(part.tzinfo) is timezone):
                return False
        elif (names := _compared_fields(kind)) and (state := getattr(part, "__dict__", {})).keys() == names:
            if getattr(part, FIELDS_SET, names) != names:
                return False
            parts += state.values()
        elif not issubclass(kind, date | timedelta | Decimal | Enum | UUID) or issubclass(kind, datetime):
            return False
    return True


def describe_loss(value: object, copy: object) -> str:
    """Say what the first difference is, and what can be done about it."""
    steps, part, twin = next(differences(value, copy))
    path = "$" + "".join(f"[{step}]" if type(step) is int else f".{step}" for step in steps)
    lost = (state_of(part) or {}).keys() - (state_of(twin) or {}).keys() if type(part) is type(twin) else ()
    if lost:
        return (
            f"the attribute {min(lost)!r} of {type(part).__name__} at `{path}` is no field, "
            "and would be lost: make it a field or a `cached_property`, or give the class a Codec"
        )
    return (
        f"{type(part).__name__} {reprlib.repr(part)} at `{path}` would come back as "
        f"{type(twin).__name__} {reprlib.repr(twin)}: declare its exact type"
    )


def may_hide_state(kind: type) -> bool:
    """Whether two records of a class may be equal, and yet differ."""
    return is_dataclass(kind) or (issubclass(kind, msgspec.Struct) and kind.__struct_config__.dict)


def amended(value: Any, changes: list[tuple[Steps, Callable[[Any], object]]]) -> Any:
    """Replace the part that each way leads to with what its function makes of it, and return the whole.

    The value is changed in place where it can be. A way may lead nowhere, as to a field that has gone since.
    """
    inner = defaultdict(list)
    for steps, change in changes:
        if steps:
            inner[steps[0]].append((steps[1:], change))
        else:
            value = change(value)
    parts = (inner and parts_of(value)) or {}
    changed = {step: amended(parts[step], within) for step, within in inner.items() if step in parts}
    if not changed:
        return value
    if not isinstance(value, _CONTAINERS):
        for name, part in changed.items():
            assign(value, str(name), part)
        return value
    items = list((parts | changed).values())
    if isinstance(value, tuple):
        return tuple.__new__(type(value), items)
    if isinstance(value, set | frozenset):
        return class_of(value)(items)
    for place, item in zip(list(value) if isinstance(value, dict) else range(len(items)), items, strict=True):
        value[place] = item
    return value


def assign(record: Any, name: str, part: object) -> None:
    """Set an attribute, even of a frozen record, and without running its validators."""
    if not isinstance(record, msgspec.Struct):
        object.__setattr__(record, name, part)
    elif name in record.__struct_fields__:
        msgspec.structs.force_setattr(record, name, part)
    else:
        vars(record)[name] = part


def state_of(value: Any) -> dict[str, Any] | None:
    """Return all that a dataclass, a Struct or a model holds, in its fields or beside them."""
    kind: Any = type(value)
    if (layout := _layout_of(kind)) is None:
        return None
    slots, derived = layout
    state = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    state |= {name: part for name, part in getattr(value, "__dict__", {}).items() if name not in derived}
    return {name: part for name, part in state.items() if part is not None or name not in _MODEL_SLOTS}


def generic_origin(kind: Any) -> Any:
    """Return `Page` for the model `Page[Item]`, and any other class as it is."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


@lru_cache(maxsize=1024)
def _compared_fields(kind: Any) -> frozenset[str]:
    """Return the fields of a model or a dataclass, if `==` compares them all and `__dict__` holds them."""
    if is_model(kind):
        is_closed = kind.model_config.get("extra") != "allow" and not kind.__private_attributes__
        return frozenset(stored_fields(kind) if is_closed else ())
    if any(vars(base).get("__slots__") for base in kind.__mro__) or not is_dataclass(kind):
        return frozenset()
    return frozenset(field.name for field in fields(kind) if field.compare)


@lru_cache(maxsize=1024)
def _layout_of(kind: Any) -> tuple[tuple[str, ...], frozenset[str]] | None:
    """Return the attributes that `__dict__` may lack, and those in it that are worked out when needed."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    derived = {name for name, member in members.items() if isinstance(member, cached_property)}
    derived.add("__orig_class__")
    if is_model(kind):
        return _MODEL_SLOTS, frozenset(derived)
    if (names := field_names(kind)) is None or issubclass(kind, tuple | BaseException):
        return None
    slots = [name for name, member in members.items() if isinstance(member, MemberDescriptorType)]
    return (*names, *(name for name in slots if name not in names and name[:2] != "__")), frozenset(derived)


def parts_of(value: Any) -> dict[Any, Any] | None:
    if (state := state_of(value)) is not None:
        return state
    if isinstance(value, dict):  # A key that JSON cannot hold is known by its position.
        return {key if isinstance(key, str) else at: part for at, (key, part) in enumerate(value.items())}
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=sort_key)))
    return dict(enumerate(value)) if isinstance(value, list | tuple | deque) else None


def _is_same_container(value: Any, copy: Any) -> bool:
    kind: Any = type(value)
    if _layout_of(kind) is not None:
        return generic_origin(kind) is generic_origin(type(copy))
    if isinstance(value, dict) and isinstance(copy, dict):
        return is_same(*([key for key in each if not isinstance(key, str)] for each in (value, copy)))
    if isinstance(value, deque) and isinstance(copy, deque):
        return value.maxlen == copy.maxlen
    return any(isinstance(value, base) and isinstance(copy, base) for base in (list, tuple, Set))


def _is_same_leaf(value: Any, copy: Any, is_stored: bool) -> bool:
    value, copy = as_builtin(value), as_builtin(copy)
    kind: Any = type(value)
    if isinstance(value, datetime | time) and isinstance(copy, datetime | time):
        return (value.isoformat(), zone_and_fold(value)) == (copy.isoformat(), zone_and_fold(copy))
    if isinstance(value, BaseException):  # Its record says what was dropped.
        return isinstance(copy, BaseException)
    if isinstance(value, Iterator) and is_stored:  # Writing it has used it up.
        return False
    if kind is not type(copy) or isinstance(value, Enum | type):
        return is_equal(value, copy)
    if isinstance(value, FunctionType | MethodType):
        return bool(value.__qualname__ == copy.__qualname__)
    # `==` says nothing of these, so a codec that made the copy is taken at its word.
    if codec := library_codec(kind):
        return is_stored or is_same(codec.encode(value), codec.encode(copy))
    if all("__eq__" not in vars(base) for base in kind.__mro__[:-1]):
        return is_stored or not any(differences(_data_in(value), _data_in(copy)))
    return is_equal(value, copy)


def is_equal(value: Any, copy: Any) -> bool:
    """Return what `==` says, if it can say anything. NaN is equal to NaN."""
    try:
        return bool(value == copy or (value != value and copy != copy))
    except (TypeError, ValueError, RuntimeError):  # It compares item by item, as a tensor does.
        return type(value) is type(copy)


def _data_in(live: object) -> dict[str, object]:
    """Return the plain attributes of an object such as a client. The others may lead anywhere."""
    attributes = getattr(live, "__dict__", {}).items()
    return {name: part for name, part in attributes if type(part) in (*_SCALARS, *_CONTAINERS)}
