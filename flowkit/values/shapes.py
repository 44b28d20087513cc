"""The types that msgspec cannot store by itself, taken apart into pieces that it can.

They are pydantic models, paths, exceptions, types with a codec, unions of several classes, and whatever
holds one of those. A shape turns a value into JSON data, and that data back into a value. Both ways raise
`Unstorable` with the path of the part at fault.

A type has a second, exact shape, for the values that its usual JSON would change. That one takes every
container apart, so that it can put tagged data where msgspec would lose something.
"""

import dataclasses
import re
import types
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from flowkit.values import tagged
from flowkit.values.arrays import as_builtin, library_codec
from flowkit.values.differences import assign, generic_origin, state_of
from flowkit.values.forms import (
    Custom,
    Form,
    constraints_of,
    form_of,
    is_alias,
    is_model,
    is_typed_dict,
    recurs,
    required_keys,
)
from flowkit.values.models import ExactModel, Model, PydanticType, is_pydantic_type
from flowkit.values.ordered_sets import class_of
from flowkit.values.restoring import recalling_codec, reconstruct_record, runs_code
from flowkit.values.sent_classes import Marked, record_name, records_in
from flowkit.values.shape_base import Shape, at_path, expect_type
from flowkit.values.subclasses import is_subclassed, stands_for_plain, with_items, with_traits
from journal import Unstorable
from journal.core.codec import Codec
from journal.errors import BadDefinition

_PLAIN_LEAVES = {
    *("builtins.NoneType", "builtins.bool", "builtins.int", "builtins.float", "builtins.str"),
    *("builtins.bytes", "builtins.bytearray", "uuid.UUID", "decimal.Decimal"),
    *("datetime.datetime", "datetime.date", "datetime.time", "datetime.timedelta"),
}


def is_native(annotation: Any, enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether msgspec alone keeps the values of a type. Raises if nothing can."""
    if recurs(annotation, enclosing):
        return True
    kind, subject, parts = form_of(annotation)
    if kind in ("model", "error", "path", "custom", "sequence") or library_codec(subject):
        return False
    if kind == "leaf" and (subject is re.Pattern or is_pydantic_type(subject)):
        return False
    if kind == "leaf":
        name = f"{getattr(subject, '__module__', '')}.{getattr(subject, '__name__', subject)}"
        if name not in _PLAIN_LEAVES:
            raise BadDefinition(f"{name.removeprefix('builtins.')} has no stored form: {tagged.FIX}")
    if not all(is_native(part, (*enclosing, annotation)) for part in parts.values()):
        return False
    if kind == "dict" and form_of(parts["key"]).kind not in ("any", "leaf", "choice"):
        return False  # It would be accepted here, and then refused on writing.
    try:
        msgspec.json.Decoder(annotation)
    except (TypeError, RecursionError):
        if kind not in ("union", "dict") and not enclosing and not is_alias(annotation):
            raise
        return False
    return True


class ShapeMaker:
    """Makes the shapes of a type and of its parts. `errors` is that of exceptions.

    Only the shapes for JSON from `outside` let validators and `__post_init__` refuse a value or change it.
    """

    def __init__(self, errors: Shape, purpose: Literal["outside", "usual", "exact"]) -> None:
        self._errors = errors
        self._exact = purpose == "exact"
        self._is_recorded = purpose != "outside"
        self._made: dict[object, tuple[object, Shape]] = {}
        """Each has its annotation, which keeps that one's id from being used again."""

    def shape_of(self, annotation: Any) -> Shape:
        key = annotation if is_alias(annotation) else id(annotation)
        if key not in self._made:
            self._made[key] = annotation, _Recursion(lambda: self._made[key][1])
            shape, limits = self._make(annotation), constraints_of(annotation)
            self._made[key] = annotation, _Constrained(shape, limits) if self._exact and limits else shape
        return self._made[key][1]

    def _make(self, annotation: Any) -> Shape:
        kind, subject, parts = form = form_of(annotation)
        if not self._exact and is_native(annotation):
            return _Native(annotation, is_recorded=self._is_recorded)
        shapes = {name: self.shape_of(part) for name, part in parts.items() if kind != "model"}
        match kind:
            case "custom":
                return _Custom(subject)
            case "leaf" if codec := library_codec(subject):
                return _Custom(Custom(subject, codec))
            case "leaf" if subject is re.Pattern:
                return _Custom(Custom(subject, tagged.REGEX))
            case "leaf" if is_pydantic_type(subject):
                return PydanticType(subject, self.shape_of)
            case "leaf" | "choice":
                native = _Native(annotation if is_native(annotation) else subject)
                return _ExactLeaf(native, subject) if self._exact else native
            case "any":
                return _ExactAny() if self._exact else _Native(Any)
            case "record" if is_typed_dict(subject):
                return self._or_model(_TypedDict(subject, shapes, _ExactAny() if self._exact else None))
            case "record":
                return _Record(
                    subject,
                    shapes,
                    keeps_state=self._exact,
                    is_reconstructed=self._is_recorded and runs_code(form),
                )
            case "union":
                members = {tag: (form_of(parts[name]), shapes[name]) for name, tag in _tags_of(form).items()}
                return Union(members)
            case "model":
                return ExactModel(subject) if self._exact else Model(subject, is_recorded=self._is_recorded)
            case "path":
                return _Path(subject)
            case "error":
                return self._errors
            case "dict":
                return self._or_model(_Mapping(*shapes.values()))
            case _:
                items = _Items(form, list(shapes.values()))
                return _OrSubclass(items) if self._exact else items

    def _or_model(self, shape: Shape) -> Shape:
        return _DictOrModel(_OrSubclass(shape)) if self._exact else shape


def _tags_of(union: Form) -> dict[str, str]:
    """Name each member. Namesakes, of which an SDK has many, are told apart by their modules."""
    for qualified in (False, True):
        tags = {name: _tag_of(part, qualified) for name, part in union.parts.items()}
        if len(set(tags.values())) == len(tags):
            return tags
    raise BadDefinition(f"two members of {' | '.join(tags.values())} have one name: rename one")


def _tag_of(annotation: Any, qualified: bool, enclosing: tuple[Any, ...] = ()) -> str:
    if recurs(annotation, enclosing):
        return "recursive"
    kind, subject, parts = form_of(annotation)
    if kind in ("record", "model", "error", "path", "leaf", "custom"):
        named = subject.kind if kind == "custom" else subject
        return f"{named.__module__}.{named.__name__}" if qualified else str(named.__name__)
    if kind == "choice":
        return annotation.__name__ if isinstance(annotation, type) else "|".join(map(str, subject))
    return (
        f"{kind}[{','.join(_tag_of(part, qualified, (*enclosing, annotation)) for part in parts.values())}]"
    )


class _Recursion:
    """A type within itself, whose shape is still being made."""

    def __init__(self, shape: Callable[[], Shape]) -> None:
        self._shape = shape

    def to_data(self, value: object, path: str) -> object:
        return self._shape().to_data(value, path)

    def from_data(self, data: object, path: str) -> object:
        return self._shape().from_data(data, path)


class _Custom:
    """A value with a `Codec`, stored as `{"$codec": data}`. JSON that a person wrote may be the data alone.

    The mark tells a digest that the JSON may say more than the value shows.
    """

    def __init__(self, custom: Custom) -> None:
        self._class, self._codec = custom

    def to_data(self, value: object, path: str) -> object:
        expect_type(value, self._class, path)
        return {"$codec": tagged.encoded(self._codec, value, path)}

    def from_data(self, data: Any, path: str) -> object:
        is_marked = isinstance(data, dict) and data.keys() == {"$codec"}
        return tagged.decoded(self._codec, data["$codec"] if is_marked else data, path)


class _Constrained:
    """Checks what a `msgspec.Meta` asks of a value that msgspec no longer sees whole."""

    def __init__(self, shape: Shape, constraints: list[msgspec.Meta]) -> None:
        self._shape = shape
        self._constraints = constraints

    def to_data(self, value: object, path: str) -> object:
        return self._shape.to_data(value, path)

    def from_data(self, data: object, path: str) -> object:
        value = self._shape.from_data(data, path)
        annotated: Any = Annotated
        try:
            with suppress(TypeError):  # They do not apply to its class.
                msgspec.convert(value, annotated[type(value), *self._constraints])
        except msgspec.ValidationError as error:
            raise at_path(error, path) from None
        return value


class _ExactLeaf:
    def __init__(self, native: Shape, kind: object) -> None:
        self._native = native
        self._tagged_class: Any = kind if kind in (float, Decimal, datetime, time) else ()

    def to_data(self, value: object, path: str) -> object:
        value = as_builtin(value)
        if isinstance(value, self._tagged_class) and tagged.needs_tag(value):
            return tagged.to_data(value, path)
        data = self._native.to_data(value, path)
        if isinstance(value, Enum) and self._native.from_data(data, path) is not value:
            return tagged.to_data(value, path)
        return data

    def from_data(self, data: object, path: str) -> object:
        if not isinstance(data, dict):
            return self._native.from_data(data, path)
        if isinstance(value := tagged.from_data(data, path), Enum):
            self._native.from_data(value.value, path)
        else:
            expect_type(value, self._tagged_class or types.NoneType, path)
        return value


class _ExactAny:
    """Plain data, in which there may also be models, enums, subclasses, and numbers that JSON lacks."""

    def __init__(self) -> None:
        self._plain = _Native(Any)

    def to_data(self, value: object, path: str) -> object:
        return tagged.to_data(self._checked(value, path), path)

    def from_data(self, data: object, path: str) -> object:
        return tagged.from_data(data, path)

    def _checked(self, value: Any, path: str) -> object:
        kind = type(value := as_builtin(value))
        if kind is float or is_model(kind) or isinstance(value, Enum):
            return value
        if stands_for_plain(kind):
            value = list(value)
        if isinstance(value, list):
            plain: object = [self._checked(item, f"{path}[{at}]") for at, item in enumerate(value)]
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            plain = {
                self._checked(key, path): self._checked(item, f"{path}[{key!r}]")
                for key, item in value.items()
            }
        else:
            return self._plain.from_data(self._plain.to_data(value, path), path)
        return with_items(value, plain)


class _OrSubclass:
    """A container that may be of a subclass, as a `Counter` is where a dict is declared."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def to_data(self, value: object, path: str) -> object:
        data = self._shape.to_data(value, path)
        if not is_subclassed(value):
            return data
        return {"$subclass": tagged.traits_as_data(value, path), "$value": data}

    def from_data(self, data: object, path: str) -> object:
        match data:
            case {"$subclass": {"class": str()} as traits, "$value": items}:
                return with_traits(tagged.from_data(traits, path), self._shape.from_data(items, path))
        return self._shape.from_data(data, path)


class _DictOrModel:
    """The SDKs take their own models wherever their annotations ask for a dict, as in a list of messages."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def to_data(self, value: object, path: str) -> object:
        if is_model(type(value)):
            return ["$model", tagged.to_data(value, path)]
        return self._shape.to_data(value, path)

    def from_data(self, data: object, path: str) -> object:
        match data:
            case ["$model", model]:
                return tagged.from_data(model, path)
        return self._shape.from_data(data, path)


class _Native:
    def __init__(self, annotation: Any, *, is_recorded: bool = False) -> None:
        self._codec = recalling_codec(annotation) if is_recorded else Codec(annotation)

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
        return {"$tuple": data} if self._kind == "sequence" and isinstance(value, tuple) else data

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


class _TypedDict:
    """`others` is the shape of the keys that its class does not declare, if they are kept."""

    def __init__(self, kind: Any, fields: dict[str, Shape], others: Shape | None) -> None:
        self._fields = fields
        self._others = others
        self._required = required_keys(kind)

    def to_data(self, value: Any, path: str) -> object:
        self._check(value, path)
        data = {}
        for name, part in value.items():
            if (shape := self._fields.get(name, self._others)) is None:
                raise Unstorable(f"Object contains unknown field `{name}` - at `{path}`")
            data[name] = shape.to_data(part, f"{path}.{name}")
        return data

    def from_data(self, data: Any, path: str) -> object:
        self._check(data, path)
        return {
            name: shape.from_data(part, f"{path}.{name}")
            for name, part in data.items()
            if (shape := self._fields.get(name, self._others))
        }

    def _check(self, given: Any, path: str) -> None:
        expect_type(given, dict, path)
        if missing := self._required - given.keys():
            raise Unstorable(f"Object missing required field `{min(missing)}` - at `{path}`")


class _Record:
    def __init__(
        self, kind: Any, fields: dict[str, Shape], *, keeps_state: bool, is_reconstructed: bool
    ) -> None:
        self._class = kind
        self._fields = fields
        self._keeps_state = keeps_state
        self._is_reconstructed = is_reconstructed
        # A pydantic dataclass takes its fields by their aliases, and has validated these before.
        self._constructor = "__post_init__" if hasattr(kind, "__pydantic_validator__") else "__init__"
        is_dataclass = dataclasses.is_dataclass(kind)
        self._derived = (
            {field.name for field in dataclasses.fields(kind) if not field.init} if is_dataclass else set()
        )

    def to_data(self, value: Any, path: str) -> object:
        expect_type(value, self._class, path)
        data = {
            name: shape.to_data(getattr(value, name), f"{path}.{name}")
            for name, shape in self._fields.items()
        }
        for name, part in ((self._keeps_state and state_of(value)) or {}).items():
            if name not in self._fields:
                # If the constructor does not make it either, the copy will differ, and be refused.
                with suppress(Unstorable, RecursionError):
                    data[f"${name}"] = tagged.to_data(part, f"{path}.{name}")
        return data

    def from_data(self, data: Any, path: str) -> object:
        expect_type(data, dict, path)
        fields = {
            name: shape.from_data(data[name], f"{path}.{name}")
            for name, shape in self._fields.items()
            if name in data
        }
        later = (
            {}
            if self._is_reconstructed
            else {name: fields.pop(name) for name in self._derived & fields.keys()}
        )
        if self._keeps_state:
            later |= {name[1:]: tagged.from_data(part, path) for name, part in data.items() if name[0] == "$"}
            if not (self._is_reconstructed or issubclass(self._class, tuple)):
                later |= fields  # An `__init__` of its author's may change them.
        try:
            record = (
                reconstruct_record(self._class, fields, self._constructor)
                if self._is_reconstructed
                else self._class(**fields)
            )
            for name, value in later.items():
                assign(record, name, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise at_path(error, path) from None
        return record


class Union:
    """Each value but `None` is stored with its member's name. JSON that a person wrote may omit that."""

    def __init__(self, members: dict[str, tuple[Form, Shape]]) -> None:
        self._optional = members.pop(types.NoneType.__name__, None) is not None
        self._members = members

    def to_data(self, value: object, path: str) -> object:
        if value is None and self._optional:
            return None
        kinds = class_of(value), type(as_builtin(value))
        exact = {tag: member for tag, member in self._members.items() if member[0].subject in kinds}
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
        if kind in self._members:
            members = [self._members[kind]]
        elif isinstance(data, Marked) and len(self._members) > 1:
            members = self._members_for(data, path)
        else:
            members = list(self._members.values())
        faults = []
        for _, shape in members:
            try:
                return shape.from_data(data, path)
            except Unstorable as fault:
                faults.append(fault)
        raise self._no_member(faults, "something else", path)

    def _members_for(self, data: Marked, path: str) -> list[tuple[Form, Shape]]:
        """Return the members of a sent record's class, or else all, led by those that name what it holds."""
        for name in data.classes:
            if named := [member for member in self._members.values() if record_name(member[0]) == name]:
                if len(named) > 1:
                    _refuse_namesakes(named, data, path)
                return named
        tags = sorted(self._members, key=lambda tag: -len(self._records_within[tag] & data.within))
        return [self._members[tag] for tag in tags]

    @cached_property
    def _records_within(self) -> dict[str, frozenset[str]]:
        return {tag: records_in(form.parts.values()) for tag, (form, _) in self._members.items()}

    def _no_member(self, faults: list[Unstorable], got: str, path: str) -> Unstorable:
        if len(faults) == 1:
            return faults[0]
        return Unstorable(f"Expected `{' | '.join(self._members)}`, got `{got}` - at `{path}`")


def _refuse_namesakes(members: list[tuple[Form, Shape]], data: object, path: str) -> None:
    """Refuse data that fits two classes of one name, since the sender gives no more than the name."""
    fitting = set()
    for form, shape in members:
        with suppress(Unstorable):
            shape.from_data(data, path)
            fitting.add(generic_origin(form.subject))
    if len(fitting) > 1:
        raise Unstorable(
            f"the record at `{path}` fits two classes named {fitting.pop().__name__}: rename one"
        )


class _Path:
    def __init__(self, kind: type) -> None:
        self._class = kind
        self._text = _Native(str)

    def to_data(self, value: object, path: str) -> object:
        expect_type(value, self._class, path)
        return self._text.to_data(str(value), path)

    def from_data(self, data: object, path: str) -> object:
        return self._class(self._text.from_data(data, path))
