"""What plain JSON leaves out of a value that is sent to a run: zones, folds, unset fields and classes.

The sender does not know the declared type, so it cannot write an exact form. It lists these beside the JSON,
by where they are, and the reader puts them into whatever it has decoded.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from datetime import datetime, time
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from flowkit.errors import InvalidValue
from flowkit.values.differences import (
    FIELDS_SET,
    Steps,
    assign,
    classes_within,
    generic_origin,
    path_of,
    stored_parts,
    with_parts_replaced,
)
from flowkit.values.forms import field_names, is_model, stored_fields
from flowkit.values.ordered_sets import class_of
from flowkit.values.subclasses import subclass_fault
from flowkit.values.times import in_zone, zone_and_fold
from projections.flows.events import Detail

T = TypeVar("T")


def details_of(value: object) -> tuple[Detail, ...]:
    """Return what the plain JSON of a value would lose. The value must be one that can be stored."""
    if (classes := classes_within(value)) is not None:
        records = [kind for kind in classes if _class_names(kind)]
        is_lone = records == [type(value)] and _is_told_by_kind(records[0])
        if not records or (is_lone and not _may_omit_fields(records[0])):
            return ()
    return tuple(detail for steps, part in stored_parts(value) for detail in _details(part, steps))


def details_of_answer(value: object) -> tuple[Detail, ...]:
    """Like `details_of`, but always with the class of a record, since an answer has no `kind`."""
    kind = class_of(value)
    return (*details_of(value), *([Detail((), classes=_class_names(kind))] if _is_told_by_kind(kind) else ()))


def class_in(details: Iterable[Detail]) -> str:
    """Return the name of a whole value's class, if its details have it."""
    return next((each.classes[0] for each in details if each.classes and not each.steps), "")


def with_details(value: T, details: Iterable[Detail], in_unions: Set[str] = frozenset()) -> T:
    """Return a newly decoded value as it was sent. A detail that its type has no place for is left out.

    Raises `InvalidValue` if a record has been read as a base of the class that was sent, or as anything else
    although it is one of those that its reader has declared `in_unions`.
    """
    changes: list[tuple[Steps, Callable[[Any], object]]] = []
    for detail in details:
        if not detail.classes:
            changes.append((detail.steps, partial(_restored, detail)))
        elif (is_in_union := not in_unions.isdisjoint(detail.classes)) or len(detail.classes) > 1:
            changes.append((detail.steps, partial(_checked, detail, is_in_union)))
    return cast(T, with_parts_replaced(value, changes))


def unset_fields(value: object) -> list[Steps]:
    """Return the path of each stored field within a value that a model has not set."""
    return [
        (*steps, name)
        for steps, part in stored_parts(value)
        if is_model(kind := type(part))
        for name in stored_fields(kind)
        if name not in part.model_fields_set
    ]


def _details(value: Any, steps: Steps) -> Iterator[Detail]:
    kind = class_of(value)
    if isinstance(value, datetime | time) and zone_and_fold(value) != (None, 0):
        yield Detail(steps, *zone_and_fold(value))
    if is_model(kind) and (unset := kind.model_fields.keys() - value.model_fields_set):
        yield Detail(steps, unset=tuple(sorted(unset)))
    if _may_omit_fields(kind) and value.model_fields_set:
        yield Detail(steps, given=tuple(sorted(value.model_fields_set)))
    if _class_names(kind) and (steps or not _is_told_by_kind(kind)):
        yield Detail(steps, classes=_class_names(kind))


@lru_cache(maxsize=1024)
def _may_omit_fields(kind: Any) -> bool:
    """Whether it is a model whose JSON may lack a field, or have it under a name that is not read."""
    if not is_model(kind):
        return False
    return bool(kind.__pydantic_decorators__.model_serializers) or any(
        field.exclude
        or getattr(field, "exclude_if", None)
        or field.serialization_alias != field.validation_alias
        for field in kind.model_fields.values()
    )


@lru_cache(maxsize=1024)
def _class_names(kind: Any) -> tuple[str, ...]:
    """Return the names of a record's class and of the bases that a reader may have declared."""
    if issubclass(kind, BaseException):
        return ()
    records = (base for base in kind.__mro__ if is_model(base) or field_names(base) is not None)
    names = dict.fromkeys(generic_origin(base).__name__ for base in records)
    return tuple(name for name in names if name not in ("BaseModel", "RootModel", "Struct"))


def _is_told_by_kind(kind: Any) -> bool:
    """Whether the `kind` that is stored with a whole value says all that there is to say of its class."""
    return len(_class_names(kind)) == 1 and not issubclass(kind, tuple)


def _checked(detail: Detail, is_in_union: bool, part: object) -> object:
    (sent, *bases), read = detail.classes, generic_origin(type(part))
    if read.__name__ in bases and isinstance(part, tuple):  # A named tuple's subclass adds no field.
        return part
    if read.__name__ in bases:
        raise InvalidValue(f"at `{path_of(detail.steps)}`, {subclass_fault(sent, read)}")
    if is_in_union and read.__name__ != sent:
        raise InvalidValue(
            f"at `{path_of(detail.steps)}`, the {sent} that was sent would be read as {read.__name__}: "
            f"declare {sent} there, or give each member of the union a `Literal` field that tells it apart"
        )
    return part


def _restored(detail: Detail, part: Any) -> object:
    if isinstance(part, datetime | time) and not (detail.unset or detail.given):
        return in_zone(cast(Any, part), detail.zone, detail.fold)
    if is_model(kind := type(part)):
        given = kind.model_fields.keys() & detail.given
        assign(part, FIELDS_SET, (part.model_fields_set | given) - set(detail.unset))
    return part
