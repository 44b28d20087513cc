"""The shapes of pydantic models. pydantic writes and validates the JSON, and these add what it leaves out."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec

from flowkit.values import tagged
from flowkit.values.differences import (
    FIELDS_SET,
    Difference,
    Steps,
    amended,
    differences,
    generic_origin,
    hides_nothing,
)
from flowkit.values.forms import form_of, forms_within
from flowkit.values.parts import at_path, expect_type
from flowkit.values.restoring import restore, runs_code
from journal import Unstorable
from journal.errors import BadDefinition

_UNSET = "$unset"


class Written:
    """A model's JSON, and the way to each field within it that was not set."""

    def __init__(self, data: bytes, unset: list[Steps]) -> None:
        self._data = data
        self._unset = unset

    def plain(self) -> object:
        return msgspec.Raw(self._data)

    def with_unset(self) -> object:
        return {**msgspec.json.decode(self._data), _UNSET: self._unset} if self._unset else self.plain()


class Model:
    """Every field is written, so that a default stays what it was when the class changes."""

    def __init__(self, kind: Any) -> None:
        self._class = kind
        # Otherwise 0.1.0 would take the list of unset fields for a part of the model.
        self._has_room = kind.model_config.get("extra") != "allow" and not kind.__pydantic_root_model__

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, self._class, path)
        data = _dump(value, path)
        copy = _validate(self._class, data, path)  # A union tries its next member if this raises.
        if hides_nothing(value) or not (self._has_room and data.startswith(b"{")):
            return Written(data, [])
        return Written(data, _unset_in(differences(value, copy)))

    def from_data(self, data: object, path: str) -> object:
        unset = []
        if self._has_room and isinstance(data, dict) and _UNSET in data:
            data = dict(data)
            unset = data.pop(_UNSET)
        model = _validate(self._class, msgspec.json.encode(data), path)
        return _with_unset(model, unset, path) if unset else model


class ExactModel:
    """pydantic's JSON and the parts that it changes, or the model's whole state if that JSON is invalid.

    An SDK makes its models without validating them, and of other classes than its annotations say.
    """

    def __init__(self, kind: Any) -> None:
        self._class = kind
        self._runs_code = any(map(runs_code, forms_within(kind)))

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, generic_origin(self._class), path)
        with suppress(Unstorable):
            data = _dump(value, path)
            found = list(differences(value, _validate(self._class, data, path)))
            if all(each.steps for each in found):
                parts = [
                    [each.steps, tagged.to_data(each.part, path)] for each in found if not _is_unset(each)
                ]
                return {"json": msgspec.Raw(data), "unset": _unset_in(found), "parts": parts}
        return tagged.to_data(value, path, self._class)

    def from_data(self, data: object, path: str) -> object:
        match data:
            case {"json": plain, "unset": unset, "parts": list(parts)}:
                model = _validate(self._class, msgspec.json.encode(plain), path)
                if self._runs_code:
                    restore(model, msgspec.json.decode(_dump(model, path)), plain)
                model = _with_unset(model, unset, path)
                return amended(model, [(steps, partial(_replacement, part, path)) for steps, part in parts])
        expect_type(model := tagged.from_data(data, path, self._class), generic_origin(self._class), path)
        return model


def refuse_unstorable_fields(annotation: Any, enclosing: tuple[Any, ...] = ()) -> None:
    """Refuse a model that cannot be made without a field that cannot be stored."""
    kind, model, _ = form_of(annotation, in_model=bool(enclosing))
    if kind != "model" or model in enclosing:
        return
    decorators = model.__pydantic_decorators__
    if (
        decorators.field_serializers
        or decorators.model_serializers
        or model.model_config.get("json_encoders")
    ):
        return  # Its author may have found a way.
    for name, field in model.model_fields.items():
        if not field.is_required() or field.metadata:
            continue
        held, what = field.annotation, f"the field {name} of {model.__name__}"
        if tagged.is_secret(held):
            raise BadDefinition(f"{what} {tagged.SECRET_FIX}")
        is_arbitrary = model.model_config.get("arbitrary_types_allowed") and isinstance(held, type)
        if is_arbitrary and form_of(held).kind == "leaf" and not tagged.codec_of_class(held):
            raise BadDefinition(f"{what} has no stored form: {tagged.FIX}")
        refuse_unstorable_fields(held, (*enclosing, model))


def refuse_secrets_in(dumped: object) -> None:
    """Refuse the data of a model if it holds a secret, which its JSON would turn into asterisks."""
    if tagged.is_secret(type(dumped)):
        raise Unstorable(f"a {type(dumped).__name__} {tagged.SECRET_FIX}")
    if isinstance(dumped, dict | list | tuple | set | frozenset):
        for part in dumped.values() if isinstance(dumped, dict) else dumped:
            refuse_secrets_in(part)


def _dump(model: Any, path: str) -> bytes:
    try:
        text = model.model_dump_json(by_alias=True, round_trip=True, warnings=False)
        return bytes(msgspec.json.decode(text, type=msgspec.Raw))  # A model may be set to write a bare NaN.
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise at_path(error, path) from None


def _validate(kind: Any, data: bytes, path: str) -> Any:
    try:
        return kind.model_validate_json(data)
    except ValueError as error:
        first = cast(Any, error).errors()[0]
        place = "".join(f".{step}" for step in first["loc"])
        raise Unstorable(f"{first['msg']} - at `{path}{place}`") from None
    except RecursionError:
        raise
    except Exception as error:  # A validator may expect raw input or a context, and not its own output.
        raise Unstorable(f"validating a {kind.__name__} raised {error!r} - at `{path}`") from None


def _is_unset(difference: Difference) -> bool:
    return difference.steps[-1:] == (FIELDS_SET,) and difference.part < difference.twin


def _unset_in(found: Iterable[Difference]) -> list[Steps]:
    places = [(*steps[:-1], name) for steps, part, twin in filter(_is_unset, found) for name in twin - part]
    return sorted(places, key=repr)


def _with_unset(model: Any, unset: object, path: str) -> Any:
    try:
        places = msgspec.convert(unset, list[Steps])
    except msgspec.ValidationError as error:
        raise at_path(error, f"{path}.{_UNSET}") from None
    return amended(model, [((*way[:-1], FIELDS_SET), partial(_without, way[-1])) for way in places if way])


def _without(name: object, names: set[str]) -> set[str]:
    return names - {name}


def _replacement(data: object, path: str, _: object) -> object:
    return tagged.from_data(data, path)
