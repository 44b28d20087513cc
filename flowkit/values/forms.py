"""Reading annotations. Everything else in this package sees types only through `form_of`."""

import collections
import collections.abc
import dataclasses
import enum
import os
import pathlib
import sys
import types
import typing
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeGuard

import msgspec

from flowkit.values.custom import Codec

Kind = Literal[
    "any", "leaf", "choice", "list", "set", "frozenset", "tuple", "fixed", "sequence",
    "dict", "union", "record", "model", "error", "path", "custom",
]  # fmt: skip

_COLLECTIONS: dict[object, Kind] = {
    list: "list",
    collections.abc.MutableSequence: "list",
    set: "set",
    collections.abc.Set: "set",
    collections.abc.MutableSet: "set",
    frozenset: "frozenset",
    collections.abc.Sequence: "sequence",
    collections.abc.Collection: "sequence",
    collections.abc.Iterable: "sequence",
}
_MAPPINGS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)
_MODEL_COLLECTIONS = (
    collections.defaultdict,
    collections.OrderedDict,
    collections.Counter,
    collections.deque,
)
"""Only pydantic stores these, so their forms have no parts."""
_KEY_MARKS = ("Required", "NotRequired", "ReadOnly")
_WRAPPERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)


class Form(NamedTuple):
    """An annotation's kind, its class (a choice's values), and the annotations of its parts by name."""

    kind: Kind
    subject: Any
    parts: dict[str, Any]


class Custom(NamedTuple):
    """The subject of a type that has a codec. `kind` is the class of its values, as far as that is known."""

    kind: type
    codec: Codec


def form_of(annotation: Any, in_model: bool = False) -> Form:
    """Classify an annotation, looking through aliases and wrappers such as `Annotated`.

    What is `in_model` is pydantic's to store, and is read no further than 0.1.0 read it: keys depend on that.
    """
    annotation = _unwrap(annotation, in_model)
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return Form("custom", Custom(_class_of(arguments[0]), _codecs_in(annotation)[-1]), {})
    numbered = {str(index): argument for index, argument in enumerate(arguments)}
    if origin is Any or origin is object:
        return Form("any", object, {})
    if origin is typing.Union or origin is types.UnionType:
        # The SDKs take an open file wherever they take data. A value that is one is refused when it comes.
        kept = {at: part for at, part in numbered.items() if typing.get_origin(part) is not typing.IO}
        return Form("union", object, numbered if in_model else kept or numbered)
    if origin is os.PathLike and not in_model:
        return Form("path", pathlib.Path, {})
    if origin is Literal:
        return Form("choice", arguments, {})
    if origin in _COLLECTIONS:
        return Form(_COLLECTIONS[origin], origin, {"item": arguments[0] if arguments else Any})
    if origin in _MAPPINGS:
        return Form("dict", dict, dict(zip(("key", "value"), arguments or (Any, Any), strict=True)))
    if origin is tuple:
        if annotation is tuple or arguments[-1:] == (...,):
            return Form("tuple", tuple, {"item": arguments[0] if arguments else Any})
        return Form("fixed", tuple, numbered)
    if not isinstance(origin, type) or (in_model and is_typed_dict(origin) != typing.is_typeddict(origin)):
        return Form("leaf", origin, {})
    return _form_of_class(origin, arguments, in_model)


def is_alias(annotation: Any) -> bool:
    """Whether it was made by `type`, or by `TypeAliasType`. It may have been given arguments since."""
    return type(typing.get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def recurs(annotation: Any, enclosing: tuple[Any, ...]) -> bool:
    """Whether a type is within itself. A generic alias is a new object each time that it gets arguments."""
    return (
        annotation in enclosing if is_alias(annotation) else any(annotation is outer for outer in enclosing)
    )


def constraints_of(annotation: Any) -> list[msgspec.Meta]:
    """Return the `msgspec.Meta` that a type is annotated with."""
    if is_alias(annotation):
        return constraints_of(_value_of_alias(annotation))
    return [note for note in getattr(annotation, "__metadata__", ()) if isinstance(note, msgspec.Meta)]


def is_typed_dict(kind: object) -> bool:
    """Unlike `typing.is_typeddict`, this knows those of `typing_extensions` too."""
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def required_keys(kind: Any) -> frozenset[str]:
    """Return a typed dict's required keys, which its class gets wrong where annotations are text."""
    marks = {name: _marks_of(hint) for name, hint in _hints_of(kind).items()}
    return frozenset(
        name
        for name, marked in marks.items()
        if "Required" in marked or (name in kind.__required_keys__ and "NotRequired" not in marked)
    )


def is_model(kind: object) -> TypeGuard[Any]:
    """Whether a class is a pydantic model, which is told without importing pydantic."""
    return hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_fields")


@lru_cache(maxsize=1024)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """Return the fields of a Struct, a dataclass or a named tuple."""
    if issubclass(kind, type):  # Its instances are classes, and msgspec's has a `__struct_fields__` too.
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    names: tuple[str, ...] | None = getattr(
        kind, "_fields" if issubclass(kind, tuple) else "__struct_fields__", None
    )
    return names


@lru_cache(maxsize=1024)
def stored_fields(kind: Any) -> tuple[str, ...]:
    """Return the fields that are stored of a record or a model. Any other class has none."""
    if is_model(kind):
        return tuple(name for name, field in kind.model_fields.items() if not field.exclude)
    return field_names(kind) or ()


def only_fields(kind: Any) -> tuple[str, ...] | None:
    """Return a record's fields, if one that is read back can have no attributes but those and its class's."""
    if is_model(kind):
        closed = kind.model_config.get("extra") != "allow" and not kind.__private_attributes__
        return (*kind.model_fields, *kind.model_computed_fields) if closed else None
    if not isinstance(kind, type) or hasattr(kind, "__post_init__") or hasattr(kind, "__getattr__"):
        return None
    return field_names(kind)


def _form_of_class(kind: Any, arguments: tuple[Any, ...], in_model: bool) -> Form:
    if issubclass(kind, enum.Enum):
        return Form("choice", tuple(member.value for member in kind), {})
    if issubclass(kind, BaseException):
        return Form("error", kind, {})
    if issubclass(kind, pathlib.PurePath):
        return Form("path", kind, {})
    if is_model(kind):
        return Form("model", kind, {name: field.annotation for name, field in kind.model_fields.items()})
    names = field_names(kind)
    if names is None and not is_typed_dict(kind):
        return Form("leaf", kind, {})
    hints = _hints_of(kind)
    bound = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
    fields = {name: _substitute(hints.get(name, Any), bound) for name in (hints if names is None else names)}
    return Form(
        "record", kind, fields if in_model else {name: _unmarked(hint) for name, hint in fields.items()}
    )


@lru_cache(maxsize=1024)
def _hints_of(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)


def _marks_of(hint: Any) -> list[str]:
    """Return the names of the wrappers around a field's type, from the outside in."""
    name = getattr(typing.get_origin(hint), "__name__", "")
    return [name, *_marks_of(typing.get_args(hint)[0])] if name in (*_KEY_MARKS, "Annotated") else []


def _unmarked(hint: Any) -> Any:
    """Remove what only a typed dict's key may be marked with, since msgspec refuses it anywhere else."""
    marks = _marks_of(hint)
    if set(marks).isdisjoint(_KEY_MARKS):
        return hint
    inner, *notes = typing.get_args(hint)
    annotated: Any = typing.Annotated
    return annotated[_unmarked(inner), *notes] if notes else _unmarked(inner)


def _codecs_in(annotation: Any) -> list[Codec]:
    return [note for note in typing.get_args(annotation)[1:] if isinstance(note, Codec)]


def _class_of(annotation: Any) -> type:
    annotation = _unwrap(annotation)
    kind = typing.get_origin(annotation) or annotation
    is_checkable = kind not in (Any, types.UnionType, typing.Union) and not getattr(
        kind, "_is_protocol", False
    )
    return dict if is_typed_dict(kind) else kind if isinstance(kind, type) and is_checkable else object


def _value_of_alias(annotation: Any) -> Any:
    alias = typing.get_origin(annotation) or annotation
    variables = alias.__type_params__
    # Before Python 3.12, an alias can name itself only in quotes.
    holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
    names = {each.__name__: each for each in (alias, *variables)}
    module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    value = typing.get_type_hints(holder, module, names, include_extras=True)["value"]
    bound = dict(zip(variables, typing.get_args(annotation), strict=False))
    return _substitute(value, bound) if bound else value


def _substitute(annotation: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(annotation, typing.TypeVar):
        return bound.get(annotation, annotation)
    variables = () if isinstance(annotation, type) else getattr(annotation, "__parameters__", ())
    return annotation[tuple(bound.get(each, each) for each in variables)] if variables else annotation


def _unwrap(annotation: Any, in_model: bool = False) -> Any:
    while True:
        if typing.get_origin(annotation) in _WRAPPERS:
            if _codecs_in(annotation) and not in_model:
                return annotation
            annotation = typing.get_args(annotation)[0]
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif is_alias(annotation) and not in_model:
            annotation = _value_of_alias(annotation)
        elif type(annotation).__name__ == "TypeAliasType":
            annotation = annotation.__value__
        elif isinstance(annotation, typing.TypeVar):
            annotation = annotation.__bound__ or Any
        elif annotation is None:
            return types.NoneType
        else:
            return annotation


def signature_of(annotation: Any, enclosing: tuple[Any, ...] = (), in_model: bool = False) -> object:
    """Describe a type by its structure alone, the same way on every Python.

    Class names, docstrings, defaults and the order of fields and of union members play no part.
    """
    if recurs(annotation, enclosing):
        return "recursive"
    kind, subject, parts = form_of(annotation, in_model)
    if kind == "custom":
        return [kind, subject.kind.__name__]
    if kind == "leaf":
        return getattr(subject, "__name__", "unknown")
    if kind == "choice":
        return [kind, *sorted(repr(getattr(value, "value", value)) for value in subject)]
    inside = (*enclosing, annotation), in_model or kind == "model"
    described = {name: signature_of(part, *inside) for name, part in sorted(parts.items())}
    if kind == "union":
        return [kind, *sorted(described.values(), key=repr)]
    return ["record" if kind == "model" else kind, *map(list, described.items())]


def holds_errors(signature: object) -> bool:
    """Whether the type with this signature has an exception class anywhere within it."""
    return signature == ["error"] or (isinstance(signature, list) and any(map(holds_errors, signature)))


def forms_within(annotation: Any, enclosing: tuple[Any, ...] = (), in_model: bool = False) -> Iterator[Form]:
    """Yield the form of a type, and of every type within it."""
    if recurs(annotation, enclosing):
        return
    kind, subject, parts = form = form_of(annotation, in_model)
    yield form
    is_collection = subject in _MODEL_COLLECTIONS
    for part in typing.get_args(_unwrap(annotation, in_model)) if is_collection else parts.values():
        yield from forms_within(part, (*enclosing, annotation), in_model or kind == "model")


def json_schema_of(
    annotation: Any, enclosing: tuple[Any, ...] = (), in_model: bool = False
) -> dict[str, Any]:
    """Describe a type in the subset of JSON Schema that a form can show. It never refuses a good value."""
    if recurs(annotation, enclosing):
        return {}
    kind, subject, parts = form_of(annotation, in_model)
    inside = (*enclosing, annotation), in_model or kind == "model"
    return schema_from(
        kind, subject, {name: json_schema_of(part, *inside) for name, part in parts.items()}, in_model
    )


def schema_from(kind: Kind, subject: Any, inner: dict[str, Any], in_model: bool) -> dict[str, Any]:
    """Return the schema of a type, given those of its parts."""
    match kind:
        case "leaf":
            names = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
            return {"type": names[subject]} if subject in names else {}
        case "choice":
            return {"enum": [getattr(value, "value", value) for value in subject]}
        case "list" | "set" | "frozenset" | "tuple" | "sequence":
            return {"type": "array", "items": inner["item"]}
        case "dict":
            return {"type": "object"}
        case "union":
            others = [schema for schema in inner.values() if schema != {"type": "null"}]
            if len(others) == 1 and "enum" in others[0]:
                return {"enum": [*others[0]["enum"], None]}
            return {**others[0], "nullable": True} if len(others) == 1 and others[0] else {}
        case "record" | "model":
            return _object_schema(subject, inner, in_model)
        case _:
            return {}


def _object_schema(kind: Any, properties: dict[str, Any], in_model: bool) -> dict[str, Any]:
    if is_model(kind):
        required = [
            name for name, field in kind.model_fields.items() if field.is_required() and not field.alias
        ]
    elif dataclasses.is_dataclass(kind):
        missing = dataclasses.MISSING
        required = [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is missing]
    elif is_typed_dict(kind):
        keys = kind.__required_keys__ if in_model else required_keys(kind)
        required = [name for name in properties if name in keys]
    elif issubclass(kind, tuple) or kind.__struct_config__.array_like:
        return {"type": "array"}
    else:
        fields = msgspec.structs.fields(kind)
        properties = {field.encode_name: properties[field.name] for field in fields}
        required = [field.encode_name for field in fields if field.required]
    return {"type": "object", "properties": properties, "required": required}
