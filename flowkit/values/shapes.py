"""The types that msgspec cannot store by itself, taken apart into pieces that it can.

They are pydantic models, paths, exceptions, unions of several classes, and whatever holds one of
those. A shape turns a value into JSON data, and that data back into a value. Both ways raise
`Unstorable` with the path of the part at fault.
"""

import dataclasses
import types
import typing
from functools import partial
from typing import Any, Protocol

import msgspec

from flowkit.values.forms import Form, form_of
from flowkit.values.ordered_sets import class_of
from journal import Unstorable
from journal.core.codec import Codec, describe_change
from journal.errors import BadDefinition

_PLAIN_LEAVES = {
    *("builtins.NoneType", "builtins.bool", "builtins.int", "builtins.float", "builtins.str"),
    *("builtins.bytes", "builtins.bytearray", "uuid.UUID", "decimal.Decimal"),
    *("datetime.datetime", "datetime.date", "datetime.time", "datetime.timedelta"),
}


class Shape(Protocol):
    def to_data(self, value: Any, path: str) -> object: ...
    def from_data(self, data: Any, path: str) -> Any: ...


def is_native(annotation: Any, enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether msgspec alone keeps the values of a type. Raises if nothing can."""
    if any(annotation is outer for outer in enclosing):
        return True
    kind, subject, parts = form_of(annotation)
    if kind == "leaf":
        name = f"{getattr(subject, '__module__', '')}.{getattr(subject, '__name__', subject)}"
        if name not in _PLAIN_LEAVES:
            raise BadDefinition(
                f"{name.removeprefix('builtins.')} has no stored form: use plain data, a dataclass, "
                "a msgspec Struct or a pydantic model, and give live objects to Engine(resources=...)"
            )
    if kind in ("model", "error", "path"):
        return False
    native = [is_native(part, (*enclosing, annotation)) for part in parts.values()]
    if not all(native) or kind == "sequence":
        return False
    if kind == "dict" and form_of(parts["key"]).kind not in ("any", "leaf", "choice"):
        return False  # It would be accepted here, and then refused on writing.
    try:
        msgspec.json.Decoder(annotation)
    except TypeError:
        if kind not in ("union", "dict") and not enclosing:
            raise
        return False
    return True


def shape_of(annotation: Any, errors: Shape, known: dict[int, Shape]) -> Shape:
    """Return a type's shape. `errors` is that of exceptions, and `known` has the records that may recur."""
    if id(annotation) in known:
        return known[id(annotation)]
    if is_native(annotation):
        return _Native(annotation)
    form = form_of(annotation)
    inner = partial(shape_of, errors=errors, known=known)
    match form.kind:
        case "record":
            record = known[id(annotation)] = _Record(form.subject, annotation)
            record.fields = {name: inner(part) for name, part in form.parts.items()}
            return record
        case "union":
            members = {_tag_of(part): (form_of(part), inner(part)) for part in form.parts.values()}
            if len(members) < len(form.parts):
                raise BadDefinition(f"two members of {annotation} have one name: rename one")
            return Union(members)
        case "model":
            return _Model(form.subject)
        case "path":
            return _Path(form.subject)
        case "error":
            return errors
        case "dict":
            return _Mapping(*(inner(part) for part in form.parts.values()))
        case _:
            return _Items(form, [inner(part) for part in form.parts.values()])


def _tag_of(annotation: Any) -> str:
    form = form_of(annotation)
    if form.kind in ("record", "model", "error", "path", "leaf"):
        return str(form.subject.__name__)
    if form.kind == "choice":
        return annotation.__name__ if isinstance(annotation, type) else "|".join(map(str, form.subject))
    return f"{form.kind}[{','.join(map(_tag_of, form.parts.values()))}]"


def expect_type(value: object, kinds: type | tuple[type, ...], path: str) -> None:
    if not isinstance(value, kinds):
        wanted = kinds[0] if isinstance(kinds, tuple) else kinds
        raise Unstorable(f"Expected `{wanted.__name__}`, got `{type(value).__name__}` - at `{path}`")


def at_path(error: Exception, path: str) -> Unstorable:
    """Return an error whose message names the place, within the whole value, of the part at fault."""
    text = str(error)
    return Unstorable(text.replace("`$", f"`{path}") if "`$" in text else f"{text} - at `{path}`")


class _Native:
    def __init__(self, annotation: Any) -> None:
        self._codec = Codec(annotation)

    def to_data(self, value: object, path: str) -> object:
        try:
            return msgspec.Raw(self._codec.round_trip(value)[0])
        except Unstorable as error:
            raise at_path(error, path) from None

    def from_data(self, data: object, path: str) -> object:
        try:
            return self._codec.decode(msgspec.json.encode(data))
        except msgspec.ValidationError as error:
            raise at_path(error, path) from None


class _Items:
    """A collection. An abstract sequence marks a tuple, so that it comes back as one."""

    def __init__(self, form: Form, items: list[Shape]) -> None:
        self._kind = form.kind
        self._items = items
        self._class: Any = {"set": set, "frozenset": frozenset, "tuple": tuple, "fixed": tuple}.get(
            form.kind, list
        )

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, (set, frozenset) if self._class in (set, frozenset) else (list, tuple), path)
        data = [shape.to_data(item, place) for shape, item, place in self._pair(value, path)]
        return {"$tuple": data} if self._kind == "sequence" and type(value) is tuple else data

    def from_data(self, data: Any, path: str) -> object:
        make = self._class
        if self._kind == "sequence" and isinstance(data, dict) and "$tuple" in data:
            make, data = tuple, data["$tuple"]
        expect_type(data, list, path)
        return make(shape.from_data(item, place) for shape, item, place in self._pair(data, path))

    def _pair(self, items: Any, path: str) -> list[tuple[Shape, Any, str]]:
        shapes = self._items if self._kind == "fixed" else self._items * len(items)
        if len(shapes) != len(items):
            raise Unstorable(f"Expected {len(shapes)} items, got {len(items)} - at `{path}`")
        return [
            (shape, item, f"{path}[{at}]") for at, (shape, item) in enumerate(zip(shapes, items, strict=True))
        ]


class _Mapping:
    """An object where every key is text, and otherwise a list of pairs."""

    def __init__(self, keys: Shape, values: Shape) -> None:
        self._keys = keys
        self._values = values

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, dict, path)
        keys = [self._keys.to_data(key, path) for key in value]
        items = [self._values.to_data(item, f"{path}[{key!r}]") for key, item in value.items()]
        if all(type(key) is str for key in value):
            return dict(zip(value, items, strict=True))
        return list(zip(keys, items, strict=True))

    def from_data(self, data: Any, path: str) -> object:
        expect_type(data, (dict, list), path)
        pairs = data.items() if isinstance(data, dict) else data
        if isinstance(data, list) and not all(isinstance(pair, list) and len(pair) == 2 for pair in data):
            raise Unstorable(f"Expected an object, or an array of pairs - at `{path}`")
        return {
            self._keys.from_data(key, path): self._values.from_data(item, f"{path}[{key!r}]")
            for key, item in pairs
        }


class _Record:
    def __init__(self, kind: Any, annotation: object) -> None:
        self.fields: dict[str, Shape] = {}
        self._class = kind
        self._annotation = annotation  # Keeps its id from being used again.
        self._is_dict = typing.is_typeddict(kind)
        is_dataclass = dataclasses.is_dataclass(kind)
        self._derived = (
            {field.name for field in dataclasses.fields(kind) if not field.init} if is_dataclass else set()
        )

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, dict if self._is_dict else self._class, path)
        given = value if self._is_dict else {name: getattr(value, name) for name in self.fields}
        return {
            name: shape.to_data(given[name], f"{path}.{name}")
            for name, shape in self.fields.items()
            if name in given
        }

    def from_data(self, data: Any, path: str) -> object:
        expect_type(data, dict, path)
        fields = {
            name: shape.from_data(data[name], f"{path}.{name}")
            for name, shape in self.fields.items()
            if name in data
        }
        derived = {name: fields.pop(name) for name in self._derived if name in fields}
        if self._is_dict and (missing := self._class.__required_keys__ - fields.keys()):
            raise Unstorable(f"Object missing required field `{min(missing)}` - at `{path}`")
        try:
            record = self._class(**fields)
        except (TypeError, ValueError) as error:
            raise at_path(error, path) from None
        for name, value in derived.items():
            object.__setattr__(record, name, value)
        return record


class Union:
    """Each value but `None` is stored with its member's name. JSON that a person wrote may omit that."""

    def __init__(self, members: dict[str, tuple[Form, Shape]]) -> None:
        self._optional = members.pop(types.NoneType.__name__, None) is not None
        self._members = members

    def to_data(self, value: object, path: str) -> object:
        if value is None and self._optional:
            return None
        exact = {tag: member for tag, member in self._members.items() if member[0].subject is class_of(value)}
        faults = []
        for tag, (_, shape) in (exact or self._members).items():
            try:
                data = shape.to_data(value, path)
            except Unstorable as fault:
                faults.append(fault)
            else:
                return data if len(self._members) == 1 else {"$type": tag, "$value": data}
        raise self._no_member(faults, type(value).__name__, path)

    def from_data(self, data: object, path: str, *, kind: str = "") -> object:
        if data is None and self._optional:
            return None
        if len(self._members) > 1 and isinstance(data, dict) and data.keys() == {"$type", "$value"}:
            kind, data = str(data["$type"]), data["$value"]
        faults = []
        for _, shape in [self._members[kind]] if kind in self._members else self._members.values():
            try:
                return shape.from_data(data, path)
            except Unstorable as fault:
                faults.append(fault)
        raise self._no_member(faults, "something else", path)

    def _no_member(self, faults: list[Unstorable], got: str, path: str) -> Unstorable:
        if len(faults) == 1:
            return faults[0]
        return Unstorable(f"Expected `{' | '.join(self._members)}`, got `{got}` - at `{path}`")


class _Model:
    def __init__(self, kind: Any) -> None:
        self._class = kind

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, self._class, path)
        try:
            data = value.model_dump_json(by_alias=True, round_trip=True).encode()
        except ValueError as error:
            raise at_path(error, path) from None
        copy = self._validate(data, path)
        if copy != value:
            changed = [
                name for name in self._class.model_fields if getattr(copy, name) != getattr(value, name)
            ]
            if changed and type(value) is self._class:
                name = changed[0]
                value, copy, path = getattr(value, name), getattr(copy, name), f"{path}.{name}"
            raise Unstorable(describe_change(value, copy, path))
        return msgspec.Raw(data)

    def from_data(self, data: object, path: str) -> object:
        return self._validate(msgspec.json.encode(data), path)

    def _validate(self, data: bytes, path: str) -> Any:
        try:
            return self._class.model_validate_json(data)
        except ValueError as error:
            first = typing.cast(Any, error).errors()[0]
            place = "".join(f".{step}" for step in first["loc"])
            raise Unstorable(f"{first['msg']} - at `{path}{place}`") from None


class _Path:
    def __init__(self, kind: type) -> None:
        self._class = kind
        self._text = _Native(str)

    def to_data(self, value: object, path: str) -> object:
        expect_type(value, self._class, path)
        return self._text.to_data(str(value), path)

    def from_data(self, data: object, path: str) -> object:
        return self._class(self._text.from_data(data, path))
