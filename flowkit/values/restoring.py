"""Giving a recorded value back the fields that its validators or its `__post_init__` changed as it was read.

That code runs at each reading, and may look at the clock. A replay must see what was recorded.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from flowkit.errors import InvalidValue
from flowkit.values.differences import assign
from flowkit.values.forms import Form, form_of, is_model, stored_fields

ReadField = Callable[[Any, bytes], object]
"""Gives the value of some recorded JSON, under an annotation."""


def runs_code(form: Form) -> bool:
    """Whether reading a record or a model runs code of its author's."""
    kind = form.subject
    if form.kind != "model":
        return form.kind == "record" and hasattr(kind, "__post_init__")
    marks = (mark for field in kind.model_fields.values() for mark in field.metadata)
    decorators = kind.__pydantic_decorators__
    return bool(
        decorators.field_validators
        or decorators.model_validators
        or getattr(kind, "__pydantic_post_init__", None)  # `BaseModel` itself has none.
        or any(hasattr(mark, "func") for mark in marks)
    )


def restore(value: Any, now: Any, recorded: Any, read: ReadField | None = None) -> bool:
    """Mend in place a value whose JSON data is `now`. Return false if it must be replaced whole."""
    if now == recorded:
        return True
    match now, recorded:
        case ({"$value": inner}, {"$value": before}) | ({"$tuple": inner}, {"$tuple": before}):
            return restore(value, inner, before, read)
        case dict(), dict() if isinstance(value, dict) and now.keys() == recorded.keys():
            now, recorded, value = list(now.values()), [recorded[key] for key in now], list(value.values())
        case dict(), dict() if stored_fields(value.__class__):
            _restore_fields(value, now, recorded, read)
            return True
    is_paired = all(
        isinstance(each, list | tuple) and len(each) == len(now) for each in (now, recorded, value)
    )
    return is_paired and {restore(*each, read) for each in zip(value, now, recorded, strict=True)} == {True}


def _restore_fields(
    record: Any, now: dict[str, Any], recorded: dict[str, Any], read: ReadField | None
) -> None:
    for name, key, annotation in _fields_of(type(record), now):
        if key not in now or key not in recorded:
            continue
        if restore(part := getattr(record, name), now[key], recorded[key], read):
            continue
        data = msgspec.json.encode(recorded[key])
        # What no longer fits its annotation has been converted on purpose.
        with suppress(InvalidValue, TypeError, ValueError):
            if is_model(type(record)):
                assign(record, name, sys.modules["pydantic"].TypeAdapter(annotation).validate_json(data))
                written = record.model_dump(mode="json", include={name}, by_alias=True, warnings=False)
                if written.get(key) != recorded[key]:  # Only a validator understands what a serializer wrote.
                    assign(record, name, part)
            elif read:
                assign(record, name, read(annotation, data))


def _fields_of(kind: Any, data: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield each field's name, its key in the JSON and its annotation."""
    keys: dict[str, str] = {}
    if is_model(kind):
        # A validator that sees the raw record is how a model brings old ones up to date.
        if any(each.info.mode != "after" for each in kind.__pydantic_decorators__.model_validators.values()):
            return
        keys = {name: field.serialization_alias or name for name, field in kind.model_fields.items()}
    elif issubclass(kind, msgspec.Struct):
        keys = {
            each.name: each.encode_name for each in msgspec.structs.fields(kind) if each.encode_name in data
        }
    for name, annotation in form_of(kind).parts.items():
        yield name, keys.get(name, name), annotation
