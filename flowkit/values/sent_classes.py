"""Telling a union which of its members a sent record was, where its JSON would fit several.

The sender lists the class of each record by its place. The reader puts those names on the JSON data itself,
so they reach each union without the shapes around it knowing of them.
"""

from collections.abc import Iterable
from types import NoneType
from typing import Any

from flowkit.values.differences import Steps, generic_origin
from flowkit.values.forms import Form, forms_within


class Marked:
    """A JSON object or array that was a record, or holds one."""

    classes: tuple[str, ...] = ()
    """The names of its own class and then of its bases, if it was a record."""
    within: frozenset[str] = frozenset()
    """Those of the records that it holds."""


class _MarkedObject(Marked, dict[str, Any]):
    pass


class _MarkedArray(Marked, list[Any]):
    pass


def with_marks(data: Any, records: Iterable[tuple[Steps, tuple[str, ...]]]) -> Any:
    """Return JSON data with the classes of its records. A path that an alias hides is skipped."""
    if not isinstance(data, dict | list):
        return data
    marked: Any = _MarkedObject(data) if isinstance(data, dict) else _MarkedArray(data)
    inner: dict[str | int, list[tuple[Steps, tuple[str, ...]]]] = {}
    within: set[str] = set()
    for steps, classes in records:
        if steps:
            inner.setdefault(steps[0], []).append((steps[1:], classes))
            within.update(classes)
        else:
            marked.classes = classes
    marked.within = frozenset(within)
    for position, place in enumerate(data if isinstance(data, dict) else range(len(data))):
        # A key that was not text is known by its position.
        if found := inner.get(place) or inner.get(position):
            marked[place] = with_marks(data[place], found)
    return marked


def record_name(form: Form) -> str | None:
    """Return the name by which a sender knows a declared class, if it is a record's."""
    return generic_origin(form.subject).__name__ if form.kind in ("record", "model") else None


def records_in(annotations: Iterable[Any]) -> frozenset[str]:
    """Return the names of all the records within some types."""
    return frozenset(filter(None, (record_name(form) for each in annotations for form in forms_within(each))))


def records_in_unions(annotation: Any) -> frozenset[str]:
    """Return the names of the records within a type that a union could take for something else."""
    names: set[str] = set()
    for form in forms_within(annotation):
        members = [part for part in form.parts.values() if part is not NoneType]
        if form.kind == "union" and len(members) > 1:
            names |= records_in(members)
    return frozenset(names)
