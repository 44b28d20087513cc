"""The shapes of pydantic models. pydantic writes and validates the JSON, and these add what it leaves out."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from flowkit.values import tagged
from flowkit.values.details import unset_fields
from flowkit.values.differences import (
    FIELDS_SET,
    Difference,
    Steps,
    differences,
    generic_origin,
    has_no_hidden_state,
    with_parts_replaced,
)
from flowkit.values.forms import form_of
from flowkit.values.shape_base import Shape, at_path, expect_type
from flowkit.values.validators import dump, reader_of
from journal import Unstorable
from journal.errors import BadDefinition

_UNSET = "$unset"
_decode_paths = msgspec.json.Decoder(list[Steps]).decode


class ModelJson:
    """A model's JSON, with a function that finds the path of each field in it that was not set."""

    def __init__(self, data: bytes, find_unset: Callable[[], list[Steps]]) -> None:
        self._data = data
        self._find_unset = find_unset

    def plain(self) -> object:
        if type(self) is not ModelJson:  # As msgspec's hook, it is given whatever that cannot encode.
            raise TypeError(f"{type(self).__name__} has no plain JSON")
        return msgspec.Raw(self._data)

    def with_unset(self) -> object:
        unset = self._find_unset()
        return {**msgspec.json.decode(self._data), _UNSET: unset} if unset else self.plain()


class Model:
    """Every field is written, so that a default stays what it was when the class changes."""

    def __init__(self, kind: Any, *, is_recorded: bool) -> None:
        self._class = kind
        self._read = reader_of(kind).recall if is_recorded else reader_of(kind).validate
        # Otherwise 0.1.0 would take the list of unset fields for a part of the model.
        self._can_list_unset = kind.model_config.get("extra") != "allow" and not kind.__pydantic_root_model__

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, self._class, path)
        data = dump(value, path)
        return ModelJson(data, partial(self._find_unset, value, data))

    def _find_unset(self, value: Any, data: bytes) -> list[Steps]:
        if not (self._can_list_unset and data.startswith(b"{")) or has_no_hidden_state(value):
            return []
        return sorted(unset_fields(value), key=repr)

    def from_data(self, data: object, path: str) -> object:
        unset = []
        if self._can_list_unset and isinstance(data, dict) and _UNSET in data:
            data = dict(data)
            unset = data.pop(_UNSET)
        model = self._read(msgspec.json.encode(data), path)
        return _with_unset(model, unset, path) if unset else model


class ExactModel:
    """pydantic's JSON and the parts that it changes, or the model's whole state if that JSON is invalid.

    An SDK makes its models without validating them, and of other classes than its annotations say.
    """

    def __init__(self, kind: Any) -> None:
        self._class = kind
        self._read = reader_of(kind).recall

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, generic_origin(self._class), path)
        with suppress(Unstorable):
            data = dump(value, path)
            found = list(differences(value, self._read(data, path)))
            if all(each.steps for each in found):
                parts = [
                    [each.steps, tagged.to_data(each.part, path)] for each in found if not _is_unset(each)
                ]
                return {"json": msgspec.Raw(data), "unset": _unset_in(found), "parts": parts}
        return tagged.to_data(value, path, self._class)

    def from_data(self, data: object, path: str) -> object:
        match data:
            case {"json": plain, "unset": unset, "parts": list(parts)}:
                model = _with_unset(self._read(msgspec.json.encode(plain), path), unset, path)
                return with_parts_replaced(
                    model, [(steps, partial(_replacement, part, path)) for steps, part in parts]
                )
        expect_type(model := tagged.from_data(data, path, self._class), generic_origin(self._class), path)
        return model


class PydanticType:
    """A type such as `HttpUrl` or `AwareDatetime`, which is stored as the root of a model."""

    def __init__(self, kind: Any, shape_of: Callable[[Any], Shape]) -> None:
        if tagged.is_secret(kind):
            raise BadDefinition(f"a {kind.__name__} {tagged.SECRET_FIX}")
        pydantic = import_module("pydantic")
        try:
            self._root = pydantic.RootModel[kind]
        except pydantic.PydanticUserError as error:
            raise BadDefinition(f"{kind.__name__} has no stored form: {error.message}") from None
        self._shape = shape_of(self._root)

    def to_data(self, value: Any, path: str) -> object:
        model = self._root.model_construct(value)
        reader_of(self._root).recall(dump(model, path), path)  # It refuses a value of another type.
        return self._shape.to_data(model, path)

    def from_data(self, data: object, path: str) -> object:
        return self._shape.from_data(data, path).root


def is_pydantic_type(kind: object) -> bool:
    """Whether a class tells pydantic how it is stored."""
    return isinstance(kind, type) and hasattr(kind, "__get_pydantic_core_schema__")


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


def _is_unset(difference: Difference) -> bool:
    return difference.steps[-1:] == (FIELDS_SET,) and difference.part < difference.twin


def _unset_in(found: Iterable[Difference]) -> list[Steps]:
    places = [(*steps[:-1], name) for steps, part, twin in filter(_is_unset, found) for name in twin - part]
    return sorted(places, key=repr)


def _with_unset(model: Any, unset: object, path: str) -> Any:
    try:
        places = _decode_paths(msgspec.json.encode(unset))
    except msgspec.ValidationError as error:
        raise at_path(error, f"{path}.{_UNSET}") from None
    names: dict[Steps, set[str | int]] = defaultdict(set)
    for way in filter(None, places):
        names[way[:-1]].add(way[-1])
    return with_parts_replaced(
        model, [((*way, FIELDS_SET), partial(_without, each)) for way, each in names.items()]
    )


def _without(unset: set[str | int], names: set[str]) -> set[str]:
    return names - unset


def _replacement(data: object, path: str, _: object) -> object:
    return tagged.from_data(data, path)
