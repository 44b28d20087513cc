"""Reading annotations. Everything else in this package sees types only through `form_of`."""

import collections
import collections.abc
import dataclasses
import enum
import pathlib
import types
import typing
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeGuard

import msgspec

Kind = Literal[
    "any", "leaf", "choice", "list", "set", "frozenset", "tuple", "fixed", "sequence",
    "dict", "union", "record", "model", "error", "path",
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
_WRAPPERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)


class Form(NamedTuple):
    """An annotation's kind, its class (a choice's values), and the annotations of its parts by name."""

    kind: Kind
    subject: Any
    parts: dict[str, Any]


def form_of(annotation: Any) -> Form:
    """Classify an annotation, looking through aliases and wrappers such as `Annotated`."""
    annotation = _unwrap(annotation)
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    numbered = {str(index): argument for index, argument in enumerate(arguments)}
    if origin is Any or origin is object:
        return Form("any", object, {})
    if origin is typing.Union or origin is types.UnionType:
        return Form("union", object, numbered)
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
    return _form_of_class(origin, arguments) if isinstance(origin, type) else Form("leaf", origin, {})


def is_model(kind: object) -> TypeGuard[Any]:
    """Whether a class is a pydantic model, which is told without importing pydantic."""
    return hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_fields")


def field_names(kind: type) -> tuple[str, ...] | None:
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


def _form_of_class(kind: type, arguments: tuple[Any, ...]) -> Form:
    if issubclass(kind, enum.Enum):
        return Form("choice", tuple(member.value for member in kind), {})
    if issubclass(kind, BaseException):
        return Form("error", kind, {})
    if issubclass(kind, pathlib.PurePath):
        return Form("path", kind, {})
    if is_model(kind):
        return Form("model", kind, {name: field.annotation for name, field in kind.model_fields.items()})
    names = field_names(kind)
    if names is None and not typing.is_typeddict(kind):
        return Form("leaf", kind, {})
    hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    bound = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
    fields = {name: _substitute(hints.get(name, Any), bound) for name in (hints if names is None else names)}
    return Form("record", kind, fields)


def _substitute(annotation: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(annotation, typing.TypeVar):
        return bound.get(annotation, annotation)
    variables = () if isinstance(annotation, type) else getattr(annotation, "__parameters__", ())
    return annotation[tuple(bound.get(each, each) for each in variables)] if variables else annotation


def _unwrap(annotation: Any) -> Any:
    while True:
        if typing.get_origin(annotation) in _WRAPPERS:
            annotation = typing.get_args(annotation)[0]
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif type(annotation).__name__ == "TypeAliasType":
            annotation = annotation.__value__
        elif isinstance(annotation, typing.TypeVar):
            annotation = annotation.__bound__ or Any
        elif annotation is None:
            return types.NoneType
        else:
            return annotation


def signature_of(annotation: Any, enclosing: tuple[Any, ...] = ()) -> object:
    """Describe a type by its structure alone, the same way on every Python.

    Class names, docstrings, defaults and the order of fields and of union members play no part.
    """
    if any(annotation is outer for outer in enclosing):
        return "recursive"
    kind, subject, parts = form_of(annotation)
    if kind == "leaf":
        return getattr(subject, "__name__", "unknown")
    if kind == "choice":
        return [kind, *sorted(repr(getattr(value, "value", value)) for value in subject)]
    described = {name: signature_of(part, (*enclosing, annotation)) for name, part in sorted(parts.items())}
    if kind == "union":
        return [kind, *sorted(described.values(), key=repr)]
    return ["record" if kind == "model" else kind, *map(list, described.items())]


def holds_errors(signature: object) -> bool:
    """Whether the type with this signature has an exception class anywhere within it."""
    return signature == ["error"] or (isinstance(signature, list) and any(map(holds_errors, signature)))


def holds_sets(annotation: Any, enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether a type has a set or a frozenset anywhere within it."""
    if any(annotation is outer for outer in enclosing):
        return False
    kind, subject, parts = form_of(annotation)
    inner = typing.get_args(_unwrap(annotation)) if subject in _MODEL_COLLECTIONS else parts.values()
    return kind in ("set", "frozenset") or any(holds_sets(part, (*enclosing, annotation)) for part in inner)


def json_schema_of(annotation: Any, enclosing: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Describe a type in the subset of JSON Schema that a form can show. It never refuses a good value."""
    if any(annotation is outer for outer in enclosing):
        return {}
    kind, subject, parts = form_of(annotation)
    inner = {name: json_schema_of(part, (*enclosing, annotation)) for name, part in parts.items()}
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
            return _object_schema(subject, inner)
        case _:
            return {}


def _object_schema(kind: Any, properties: dict[str, Any]) -> dict[str, Any]:
    if is_model(kind):
        required = [
            name for name, field in kind.model_fields.items() if field.is_required() and not field.alias
        ]
    elif dataclasses.is_dataclass(kind):
        missing = dataclasses.MISSING
        required = [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is missing]
    elif typing.is_typeddict(kind):
        required = [name for name in properties if name in kind.__required_keys__]
    elif issubclass(kind, tuple) or kind.__struct_config__.array_like:
        return {"type": "array"}
    else:
        fields = msgspec.structs.fields(kind)
        properties = {field.encode_name: properties[field.name] for field in fields}
        required = [field.encode_name for field in fields if field.required]
    return {"type": "object", "properties": properties, "required": required}
