"""Describing a type for whoever types in a value of it, and lacks its code.

A form is a schema that also has formats, defaults and bounds. It is kept apart from a question's schema,
because that is part of the step's key, and a changed default must strand no run.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from flowkit.definition.defaults import VARIES, defaults_of
from flowkit.errors import InvalidValue
from flowkit.values.answers import size_fault
from flowkit.values.codec import store_undeclared
from flowkit.values.forms import constraints_of, form_of, forms_within, json_schema_of, recurs, schema_from
from flowkit.values.masking import secret_in
from projections.flows.events import ResultType

_FORMATS: dict[object, str] = {
    date: "date",
    datetime: "date-time",
    time: "time",
    timedelta: "duration",
    Decimal: "decimal",
    UUID: "uuid",
}
_PYDANTIC_FORMATS = {
    **dict.fromkeys(("PastDate", "FutureDate"), "date"),
    **dict.fromkeys(("AwareDatetime", "PastDatetime", "FutureDatetime"), "date-time"),
    "NaiveDatetime": "local-date-time",
    **dict.fromkeys(("AnyUrl", "AnyHttpUrl", "HttpUrl", "EmailStr"), "text"),
}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_PLAIN = (str, int, float, bool, type(None), list, object)


def question_form(annotation: Any) -> dict[str, Any] | None:
    """Return the form of a type, unless its schema says all that there is to say of it."""
    forms = forms_within(annotation)
    is_plain = all(
        each.kind == "choice" or each.subject in _PLAIN for each in forms
    ) and "Annotated" not in repr(annotation)
    is_told = is_plain and (annotation is Any or json_schema_of(annotation))
    return None if is_told else _form(annotation)


def result_type(annotation: Any) -> ResultType:
    """Return a type's name, without those of modules, and its form."""
    name = annotation.__name__ if isinstance(annotation, type) else repr(annotation)
    bare = re.sub(r"\b(?:[\w<>]+\.)+(?=[A-Za-z_])", "", name).replace("NoneType", "None")
    return ResultType(bare, {} if size_fault(form := _form(annotation)) else form)


def _form(annotation: Any, enclosing: tuple[Any, ...] = (), in_model: bool = False) -> dict[str, Any]:
    return _with_notes(_shape(annotation, enclosing, in_model), getattr(annotation, "__metadata__", ()))


def _shape(annotation: Any, enclosing: tuple[Any, ...], in_model: bool) -> dict[str, Any]:
    if recurs(annotation, enclosing):
        return {}
    kind, subject, parts = form_of(annotation, in_model)
    if kind == "path":
        return {"type": "string"}
    if kind == "leaf" and (format := _format_of(subject, annotation)):
        return {"format": format}  # No type, since a decimal or a duration may be given as a number too.
    if kind == "dict" and form_of(parts["value"], in_model).subject is Decimal:
        return {"type": "object", "additionalProperties": {"format": "decimal"}}
    if kind == "dict" or (kind == "union" and len(parts) > 2):
        parts = {}  # A schema says nothing of them, and in an SDK's types they take seconds to go through.
    inside = (*enclosing, annotation), in_model or kind == "model"
    defaults = defaults_of(subject) if kind in ("record", "model") else {}
    inner = {
        name: _form(part, *inside) | default_entry(defaults.get(name, VARIES)) for name, part in parts.items()
    }
    return _by_alias(subject, inner) if kind == "model" else schema_from(kind, subject, inner, in_model)


def _by_alias(model: Any, properties: dict[str, Any]) -> dict[str, Any]:
    """Return a model's form, with the keys by which pydantic reads its fields."""
    if model.__pydantic_root_model__:
        return dict(properties["root"])
    fields = model.model_fields
    keys = {
        name: field.validation_alias if isinstance(field.validation_alias, str) else name
        for name, field in fields.items()
    }
    return {
        "type": "object",
        "properties": {keys[name]: _with_notes(form, [fields[name]]) for name, form in properties.items()},
        "required": [keys[name] for name, field in fields.items() if field.is_required()],
    }


def _with_notes(form: dict[str, Any], notes: Iterable[object]) -> dict[str, Any]:
    """Add the description and a number's bounds, which msgspec's and pydantic's notes name alike."""
    is_number = form.get("format", form.get("type")) in ("integer", "number", "decimal")
    for note in notes:
        if isinstance(inner := getattr(note, "metadata", None), list):
            form = _with_notes(form, inner)
        if isinstance(description := getattr(note, "description", None), str):
            form = form | {"description": description}
        for name, keyword in _BOUNDS.items():
            if is_number and type(bound := getattr(note, name, None)) in (int, float, Decimal):
                form = form | {keyword: str(bound)}  # As text, which keeps a decimal exact.
    return form


def _format_of(kind: Any, annotation: Any) -> str | None:
    if kind is datetime and any(note.tz is False for note in constraints_of(annotation)):
        return "local-date-time"
    if getattr(kind, "__module__", "").startswith("pydantic"):
        return _PYDANTIC_FORMATS.get(getattr(kind, "__name__", ""))
    return _FORMATS.get(kind)


def default_entry(value: object) -> dict[str, Any]:
    """Return what a schema says of a default: nothing, if that varies, is large or holds a secret."""
    if value is VARIES:
        return {}
    with suppress(InvalidValue):
        data = bytes(store_undeclared(value, "the default", for_display=True).data)
        if not (secret_in(data.decode()) or size_fault(plain := msgspec.json.decode(data))):
            return {"default": plain}
    return {}
