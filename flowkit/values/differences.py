"""Finding what a value has lost on its way through JSON.

`==` cannot tell. It overlooks a time's zone, which fields of a model were set, attributes that are no fields,
the order of keys, and the class of a `Counter` or a `StrEnum`. And it fails for NaN, for arrays, and for a
time in the hour that a clock change repeats.
"""

import reprlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import chain
from operator import attrgetter
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, NoneType
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from flowkit.values.arrays import as_builtin, library_codec
from flowkit.values.copies import IMMUTABLE
from flowkit.values.forms import field_names, is_model, only_fields, stored_fields
from flowkit.values.ordered_sets import OrderedFrozenSet, OrderedSet, class_of
from flowkit.values.sorting import sort_key
from flowkit.values.subclasses import is_subclassed, stands_for_plain
from flowkit.values.times import zone_and_fold
from journal.core.codec import scalar_fault

Steps = tuple[str | int, ...]

FIELDS_SET = "__pydantic_fields_set__"
_MODEL_SLOTS = (FIELDS_SET, "__pydantic_extra__", "__pydantic_private__")
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_SETS = frozenset({set, frozenset, OrderedSet, OrderedFrozenSet})
_LEAVES = IMMUTABLE | {date, timedelta, Decimal, UUID, bytearray}
"""The classes for which `==` is comparison enough."""
_fields_set_of = attrgetter(FIELDS_SET)
_flat = chain.from_iterable


class Difference(NamedTuple):
    """A `part` of a value, its `twin` in the same place of the copy, and the path to them."""

    steps: Steps
    part: Any
    twin: Any


def differences(value: object, copy: object, *, is_stored: bool = True) -> Iterator[Difference]:
    """Yield the innermost parts that differ. Plain data may have become its declared type.

    A part `is_stored` unless it lies beside a record's fields. There a constructor made the copy's.
    """
    return _differences(value, copy, (), (), is_stored)


def _differences(
    value: Any, copy: Any, steps: Steps, enclosing: tuple[int, ...], is_stored: bool
) -> Iterator[Difference]:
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
            elif not (type(part) in _LEAVES and type(twin) is type(part) and part == twin):
                is_member = isinstance(value, _CONTAINERS) or step in stored_fields(class_of(value))
                yield from _differences(
                    part, twin, (*steps, step), (*enclosing, id(value)), is_stored and is_member
                )


def is_same(value: object, copy: object) -> bool:
    is_plainly_so = equality_decides(count_lookalikes(value), copy) and value == copy
    return is_plainly_so or next(differences(value, copy), None) is None


def equality_decides(lookalikes: int | None, copy: object) -> bool:
    """Return whether `==` is enough to compare a value with its copy, given the value's `count_lookalikes`.

    `differences` is far slower.
    """
    return lookalikes == 0 or (lookalikes is not None and lookalikes == count_lookalikes(copy))


def has_no_hidden_state(value: object) -> bool:
    """Whether a value has no zone, no unset field, and no other state that `==` overlooks."""
    return count_lookalikes(value) is not None


def count_lookalikes(value: object, classes: list[type] | None = None) -> int | None:
    """Count the parts that may equal something else. Return `None` if `==` overlooks more than that.

    An enum or a named tuple may equal plain data, and a model one that has fewer fields set.

    It takes all the parts of one depth and one class together, so that the loops over them run in C.
    Their classes are added to `classes`, once for each depth.
    """
    count = 0
    level: list[Any] = [*value, *value.values()] if type(value) is dict else [value]
    while not IMMUTABLE.issuperset(kinds := set(map(type, level))):
        inner: list[Any] = []
        if classes is not None:
            classes += kinds
        for kind in kinds - IMMUTABLE:
            alike = level if len(kinds) == 1 else [part for part in level if type(part) is kind]
            is_lookalike, open_all = _opener_of(kind)
            if (parts := open_all(alike)) is None:
                return None
            inner += parts
            if is_lookalike:
                count += len(alike)
        level = inner
    return count


def classes_within(value: object) -> list[type] | None:
    """Return the classes at each depth of a value, or `None` if it has hidden state."""
    found: list[type] = []
    return None if count_lookalikes(value, found) is None else found


@lru_cache(maxsize=1024)
def _opener_of(kind: Any) -> tuple[bool, Callable[[list[Any]], Iterable[Any] | None]]:
    """Return whether a class is a lookalike, and what gives its instances' parts if they hide nothing."""
    if kind in (list, tuple) or kind in _SETS or stands_for_plain(kind):
        return False, _flat
    if kind is dict:
        return False, lambda dicts: chain(_flat(dicts), _flat(map(dict.values, dicts)))
    if kind in (datetime, time):
        return False, _open_times
    if issubclass(kind, tuple) and field_names(kind) and not kind.__dictoffset__:
        return True, _flat
    if issubclass(kind, msgspec.Struct) and not kind.__struct_config__.dict:
        return False, lambda structs: _flat(map(msgspec.structs.astuple, structs))
    if names := _compared_fields(kind):
        return is_model(kind), partial(_open_records, names, is_model(kind))
    if issubclass(kind, Enum):
        return issubclass(kind, str | int | float), lambda _: ()
    is_leaf = kind in _LEAVES or issubclass(kind, PurePath)
    return False, lambda _: () if is_leaf else None


def _open_times(times: list[datetime]) -> tuple[()] | None:
    others = set(map(type, map(attrgetter("tzinfo"), times))) - {NoneType, timezone}
    has_zones = any(not kind.__module__.startswith("pydantic_core.") for kind in others)  # Its own are fixed.
    return None if has_zones or any(map(attrgetter("fold"), times)) else ()


def _open_records(names: frozenset[str], are_models: bool, records: list[Any]) -> Iterable[Any] | None:
    states: list[Any] = list(map(vars, records))
    if are_models and not all(map(names.__eq__, map(_fields_set_of, records))):
        return None
    return _flat(map(dict.values, states)) if names.issuperset(_flat(states)) else None


def path_of(steps: Steps) -> str:
    return "$" + "".join(f"[{step}]" if type(step) is int else f".{step}" for step in steps)


def describe_loss(value: object, copy: object) -> str:
    """Say what the first difference is, and what can be done about it."""
    # A field that has lost its value says more than the list of those that were set.
    steps, part, twin = min(differences(value, copy), key=lambda each: FIELDS_SET in each.steps)
    path = path_of(steps)
    lost = (state_of(part) or {}).keys() - (state_of(twin) or {}).keys() if type(part) is type(twin) else ()
    if fault := scalar_fault(part, path):
        return fault
    if lost:
        return (
            f"the attribute {min(lost)!r} of {type(part).__name__} at `{path}` is no field, "
            "and would be lost: make it a field or a `cached_property`, or give the class a Codec"
        )
    return (
        f"{type(part).__name__} {reprlib.repr(part)} at `{path}` would come back as "
        f"{type(twin).__name__} {reprlib.repr(twin)}: declare its exact type"
    )


def with_parts_replaced(value: Any, changes: list[tuple[Steps, Callable[[Any], object]]]) -> Any:
    """Replace the part at each path with what its function returns for it, and return the whole.

    The value is changed in place if possible. A path that leads nowhere, as to a removed field, is skipped.
    """
    inner = defaultdict(list)
    for steps, change in changes:
        if steps:
            inner[steps[0]].append((steps[1:], change))
        else:
            value = change(value)
    parts = (inner and parts_of(value)) or {}
    changed = {
        step: with_parts_replaced(parts[step], within) for step, within in inner.items() if step in parts
    }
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
        return frozenset(() if only_fields(kind) is None else stored_fields(kind))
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


def stored_parts(value: Any, steps: Steps = ()) -> Iterator[tuple[Steps, Any]]:
    """Yield a value and each part of it that its JSON holds, except text and numbers, with their paths."""
    yield steps, value
    kind = class_of(value)
    fields = None if _layout_of(kind) is None else (*stored_fields(kind), "__pydantic_extra__")
    for step, part in (parts_of(value) or {}).items():
        if type(part) not in IMMUTABLE and (fields is None or step in fields):
            yield from stored_parts(part, (*steps, step))


def _is_same_container(value: Any, copy: Any) -> bool:
    kind: Any = type(value)
    if _layout_of(kind) is not None:
        return generic_origin(kind) is generic_origin(type(copy))
    if stands_for_plain(kind):
        return isinstance(copy, list | tuple)
    if is_subclassed(value) and kind is not type(copy):
        return False
    if isinstance(value, defaultdict) and _factory_of(value) is not _factory_of(copy):
        return False
    if isinstance(value, dict) and isinstance(copy, dict):
        return is_same(list(value), list(copy))
    if isinstance(value, deque) and isinstance(copy, deque):
        return value.maxlen == copy.maxlen
    return any(isinstance(value, base) and isinstance(copy, base) for base in (list, tuple, Set))


def _factory_of(mapping: Any) -> object:
    """Return what to compare of a `defaultdict`'s factory.

    A function comes back as another, so all count as one.
    """
    factory = mapping.default_factory
    return factory if factory is None or isinstance(factory, type) else FunctionType


def _is_same_leaf(value: Any, copy: Any, is_stored: bool) -> bool:
    value, copy = as_builtin(value), as_builtin(copy)
    kind: Any = type(value)
    if isinstance(value, datetime | time) and isinstance(copy, datetime | time):
        return (value.isoformat(), zone_and_fold(value)) == (copy.isoformat(), zone_and_fold(copy))
    if isinstance(value, BaseException):  # Its record says what was dropped.
        return isinstance(copy, BaseException)
    if isinstance(value, Iterator) and is_stored:  # Writing it has used it up.
        return False
    if isinstance(value, Enum) and kind is not type(copy):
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
    return {name: part for name, part in attributes if type(part) in (*IMMUTABLE, *_CONTAINERS)}
