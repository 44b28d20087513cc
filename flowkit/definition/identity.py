"""Keys: digests of what a step is, which stay the same across processes and Python versions.

What goes into a key is called its material: nested lists of text, whole numbers, booleans and null.
It is written as compact JSON and hashed with BLAKE2b. Floats are written in hexadecimal, and sets and
mappings are sorted, so neither formatting nor the hash seed plays a part. Journals hold these keys.

The material of a step's key may never change, and it leaves things out: a time's zone, which fields were
set, and all but the class of an unknown object. That is safe because a step's input is compared too.
Whatever reuses a result on the strength of a digest alone takes `complete_material`.
"""

import datetime
import enum
import pathlib
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec

from flowkit.definition.references import Known, Reference, Template
from flowkit.values import tagged
from flowkit.values.copies import IMMUTABLE
from flowkit.values.encoding import VALUE_LIMIT
from flowkit.values.failures import attributes_of
from flowkit.values.forms import field_names, is_model, stored_fields
from journal import Unstorable
from journal.core.sizes import check_size

_encode = msgspec.json.Encoder().encode
_TEXT_MODULES = ("uuid", "decimal", "fractions")
_SAYS_MORE = re.compile(
    rb'"\$(codec"|exact"|unset"|tuple"|type":"(Decimal"|bytearray"|(tuple|fixed|frozenset)\[))'
)
"""The marks by which stored JSON tells values apart that have one material."""
_DECLARED = re.compile(rb'("fault":"[a-z]+"),"declared":true(?=})')


def digest(*material: object, size: int = 8) -> str:
    """Return the key of some material, in hexadecimal."""
    return blake2b(_encode(material), digest_size=size, person=b"flowkit.1").hexdigest()


def new_hash(data: bytes = b"") -> blake2b:
    """Return a hasher that gives a `digest` when it is fed the JSON of the material."""
    return blake2b(data, digest_size=8, person=b"flowkit.1")


def material_of(value: Any, other: Callable[[Any], object]) -> object:
    """Describe a value for a key. `other` describes references, and whatever is not data."""
    kind: Any = type(value)
    if value is None or kind is int or kind is bool:
        return value
    if kind is str:
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if kind is float:  # This and the next two come again for subclasses, after tests that take far longer.
        return ["float", value.hex()]
    if kind is list:
        return ["list", *[material_of(item, other) for item in value]]
    if kind is dict:
        return _container(value, value, [material_of(part, other) for part in value.values()], other)
    if kind is Reference:
        return other(value)
    if kind is Template:
        return _container(value.model, value.names, [material_of(part, other) for part in value.parts], other)
    if isinstance(value, enum.Enum):
        return ["enum", kind.__name__, material_of(value.value, other)]
    if isinstance(value, str | int):
        return material_of(str.__str__(value) if isinstance(value, str) else int(value), other)
    if isinstance(value, float):
        return ["float", value.hex()]
    if isinstance(value, bytes | bytearray):
        return ["bytes", blake2b(value, digest_size=16).hexdigest()]
    if isinstance(value, set | frozenset):
        return ["set", *sorted((material_of(item, other) for item in value), key=_encode)]
    if isinstance(value, datetime.date | datetime.time):
        return [kind.__name__, value.isoformat()]
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if isinstance(value, pathlib.PurePath | range | complex) or kind.__module__ in _TEXT_MODULES:
        return ["text", str(value)]
    if isinstance(value, BaseException):
        return [kind.__name__, material_of([value.args, dict(attributes_of(value))], other)]
    names = (*kind.model_fields, *(value.model_extra or ())) if is_model(kind) else field_names(kind)
    if names is not None:
        return _container(value, names, [material_of(getattr(value, name), other) for name in names], other)
    if isinstance(value, list | tuple):
        return ["list", *[material_of(item, other) for item in value]]
    if isinstance(value, Mapping):
        return _container(value, value.keys(), [material_of(part, other) for part in value.values()], other)
    return other(value)


def _container(model: object, names: Any, parts: list[object], other: Callable[[Any], object]) -> object:
    if type(model) in (list, tuple):
        return ["list", *parts]
    pairs = [[material_of(name, other), part] for name, part in zip(names, parts, strict=True)]
    pairs.sort(key=lambda pair: _encode(pair[0]))
    return ["dict" if isinstance(model, Mapping) else type(model).__name__, *pairs]


def class_name(value: object) -> object:
    """Describe something that is not data by its class alone."""
    return ["object", type(value).__name__]


def digest_of_large(value: object, size: int = 8) -> str:
    """Return a digest of a table of megabytes. Its JSON is far quicker to make than its `material_of`."""
    check_size(value, VALUE_LIMIT)
    try:
        material: object = msgspec.Raw(msgspec.json.encode(value, order="deterministic"))
    except (TypeError, ValueError):  # It holds more than JSON data, or keys that are not text.
        material = material_of(value, class_name)
    return digest(material, size=size)


def complete_material(argument: Known) -> object:
    """Describe every part of an argument. That is its `material_of`, wherever this leaves nothing out."""
    unknown: list[object] = []
    material = material_of(argument.value, unknown.append)
    if unknown or _SAYS_MORE.search(argument.data):
        return [material, _sorted(msgspec.json.decode(_as_undeclared(argument.data)))]
    return material


def _as_undeclared(data: bytes) -> bytes:
    """Return stored JSON with every error in it undeclared, so that `raises=` changes no digest."""
    return _DECLARED.sub(lambda found: found[1].replace(b'"expected"', b'"bug"'), data)


def key_orders_in(value: object) -> list[object]:
    """Describe the order of the keys of each dict within a value, which no other material shows."""
    orders: list[object] = []
    pending: list[Any] = [value]
    for part in pending:
        if type(part) in IMMUTABLE:
            continue
        if isinstance(part, dict) and len(part) > 1:
            orders.append(material_of(list(part), class_name))
        if isinstance(part, dict | list | tuple | deque):
            pending += part.values() if isinstance(part, dict) else part
        else:
            kind: Any = type(part)
            pending += (getattr(part, name) for name in stored_fields(kind))
            pending += [part.model_extra] if is_model(kind) else ()
    return orders


def first_release_material(argument: Known) -> object:
    """Describe an argument of a run, less its zones, its unset fields and its attributes that are no fields.

    0.1.0 stored none of those, and its runs must still be joined by the input that started them.
    """
    if b'"$codec"' not in argument.data:
        with suppress(Unstorable):  # Only its annotation knows how it is stored.
            return material_of(argument.keyed, lambda part: _sorted(tagged.to_data(part, "$")))
    return complete_material(argument)


def material_of_arguments(arguments: Mapping[str, Known], describe: Callable[[Known], object]) -> object:
    """Describe a call's arguments, in the layout that `material_of` gives a dict."""
    return _container(arguments, arguments, list(map(describe, arguments.values())), class_name)


def _sorted(data: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(data, order="sorted"))
