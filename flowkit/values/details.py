"""What plain JSON leaves out of a value that is sent to a run: zones, folds and which fields were set.

The sender does not know the declared type, so it cannot write an exact form. It lists these beside the JSON,
by where they are, and the reader puts them into whatever it has decoded.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, time
from functools import partial
from typing import Any, TypeVar, cast

from flowkit.values.differences import FIELDS_SET, Steps, amended, assign, hides_nothing, parts_of
from flowkit.values.forms import is_model, stored_fields
from flowkit.values.ordered_sets import class_of
from flowkit.values.times import in_zone, zone_and_fold
from projections.flows.events import Detail

T = TypeVar("T")


def details_of(value: object) -> tuple[Detail, ...]:
    """Return what the plain JSON of a value would lose. The value must be one that can be stored."""
    return () if hides_nothing(value) else tuple(_details(value, ()))


def with_details(value: T, details: Iterable[Detail]) -> T:
    """Return a newly decoded value as it was sent. A detail that its type has no place for is left out."""
    return cast(T, amended(value, [(detail.steps, partial(_restored, detail)) for detail in details]))


def _details(value: Any, steps: Steps) -> Iterator[Detail]:
    kind = class_of(value)
    if isinstance(value, datetime | time) and zone_and_fold(value) != (None, 0):
        yield Detail(steps, *zone_and_fold(value))
    if is_model(kind) and (unset := kind.model_fields.keys() - value.model_fields_set):
        yield Detail(steps, unset=tuple(sorted(unset)))
    fields = () if isinstance(value, tuple) else stored_fields(kind)
    for step, part in (parts_of(value) or {}).items():
        if not fields or step in fields:
            yield from _details(part, (*steps, step))


def _restored(detail: Detail, part: Any) -> object:
    if isinstance(part, datetime | time) and not detail.unset:
        return in_zone(cast(Any, part), detail.zone, detail.fold)
    if is_model(type(part)):
        assign(part, FIELDS_SET, part.model_fields_set - set(detail.unset))
    return part
