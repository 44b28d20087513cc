"""JSON data that says what it is, for the parts of a value that no annotation describes well enough.

Plain data stands for itself. Anything else is `{"$": tag, "value": data}`, where the tag is a word or the
name of a class. Reading uses only classes that are loaded, and fills a record without its constructor.
"""

import math
import re
import sys
from collections import deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import msgspec

from flowkit.values.arrays import library_codec
from flowkit.values.classes import find_class, name_of
from flowkit.values.custom import Codec
from flowkit.values.differences import generic_origin, state_of
from flowkit.values.forms import field_names, is_model
from flowkit.values.ordered_sets import class_of
from flowkit.values.restoring import record_from_state
from flowkit.values.shape_base import at_path
from flowkit.values.sorting import sort_key
from flowkit.values.subclasses import base_of, is_subclassed, traits_of, with_traits
from flowkit.values.times import in_zone, zone_and_fold
from journal import Unstorable
from journal.core.codec import scalar_fault

FIX = (
    "use plain data, a dataclass, a msgspec Struct or a pydantic model, or say how it is stored with "
    "Annotated[T, Codec(encode=..., decode=...)]. Give live objects to Engine(resources=...)"
)
SECRET_FIX = "would be stored as asterisks, or for all to read: pass a Secret.env(NAME) in its place"


def _as_time(kind: Any) -> Codec:
    return Codec(
        encode=lambda moment: [moment.isoformat(), *zone_and_fold(moment)],
        decode=lambda data: in_zone(kind.fromisoformat(data[0]), *data[1:]),
    )


REGEX = Codec(
    encode=lambda regex: [regex.pattern, regex.flags],
    decode=lambda data: re.compile(data) if isinstance(data, str) else re.compile(*data),
)
_BUILT_IN: dict[Any, Codec] = {
    float: Codec(encode=repr, decode=float),
    dict: Codec(encode=lambda value: list(map(list, value.items())), decode=dict),
    type(Path()): Codec(encode=str, decode=Path),
    **{kind: _as_time(kind) for kind in (datetime, time)},
    re.Pattern: REGEX,
    tuple: Codec(encode=list, decode=tuple),
    deque: Codec(encode=lambda items: [list(items), items.maxlen], decode=lambda data: deque(*data)),
    **{kind: Codec(encode=partial(sorted, key=sort_key), decode=kind) for kind in (set, frozenset)},
    **{
        kind: Codec(encode=msgspec.to_builtins, decode=partial(msgspec.convert, type=kind))
        for kind in (bytes, bytearray, date, timedelta, Decimal, UUID)
    },
}
_BY_TAG = {kind.__name__: codec for kind, codec in _BUILT_IN.items()}


def needs_tag(value: float | Decimal | datetime | time) -> bool:
    """Whether the usual JSON of a number or a time would change it."""
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, Decimal):
        return value.is_qnan()
    if type(value) not in (datetime, time) or zone_and_fold(value) != (None, 0):
        return True
    return bool((value.utcoffset() or timedelta()) % timedelta(minutes=1))


def is_secret(kind: object) -> bool:
    """Whether it is one of pydantic's classes of secrets."""
    return hasattr(kind, "get_secret_value")


def to_data(value: Any, path: str, declared: type | None = None) -> object:
    """Return a value as JSON data. A `declared` class is not named, so that it may be renamed."""
    kind = class_of(value)
    if kind is str and (fault := scalar_fault(value, path)):
        raise Unstorable(fault)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [to_data(item, f"{path}[{at}]") for at, item in enumerate(value)]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: to_data(item, f"{path}.{key}") for key, item in value.items()}
    if kind in _BUILT_IN:
        return {"$": kind.__name__, "value": encoded(_BUILT_IN[kind], value, path)}
    if is_subclassed(value) and not isinstance(value, Enum):
        return {"$": "subclass", "value": [traits_as_data(value, path), to_data(base_of(value)(value), path)]}
    if is_model(kind) and kind.__pydantic_generic_metadata__["parameters"]:
        kind = generic_origin(kind)  # Another process may never have made `Page[T]`.
    return {"$": "" if kind is declared else name_of(kind), "value": encoded(_codec(kind, path), value, path)}


def from_data(data: Any, path: str, declared: type | None = None) -> Any:
    match data:
        case {"$": "subclass", "value": [traits, items]}:
            return with_traits(from_data(traits, path), from_data(items, path))
        case {"$": str(tag), "value": inner}:
            return decoded(_BY_TAG.get(tag) or _codec(_class_named(tag, declared, path), path), inner, path)
        case dict():
            return {key: from_data(item, f"{path}.{key}") for key, item in data.items()}
        case list():
            return [from_data(item, f"{path}[{at}]") for at, item in enumerate(data)]
    return data


def traits_as_data(value: Any, path: str) -> object:
    """Return as JSON data what a subclass adds to a dict, a list or a tuple."""
    try:
        traits = traits_of(value)
        with_traits(traits, base_of(value)())
        return to_data(traits, path)
    except Unstorable:
        raise Unstorable(
            f"the {type(value).__name__} at `{path}` has more than can be stored, such as a function or "
            f"a live object: pass {base_of(value).__name__}(value) for its items alone"
        ) from None


def encoded(codec: Codec, value: object, path: str) -> object:
    """Return what a codec makes of a value, as JSON data."""
    try:
        plain = codec.encode(value)
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise Unstorable(f"{type(value).__name__} at `{path}` could not be encoded ({reason})") from None
    return to_data(plain, path)


def decoded(codec: Codec, data: object, path: str) -> Any:
    plain = from_data(data, path)
    try:
        return codec.decode(plain)
    except Exception as error:
        raise at_path(error, path) from None


def _class_named(name: str, declared: type | None, path: str) -> type:
    kind = (find_class(name, object) or find_class(name.partition("[")[0], object)) if name else declared
    if kind is None:
        raise Unstorable(f"the class {name} of the value at `{path}` is not loaded: import it")
    return kind


def _codec(kind: Any, path: str) -> Codec:
    if is_secret(kind):
        raise Unstorable(f"the {kind.__name__} at `{path}` {SECRET_FIX}")
    if codec := codec_of_class(kind):
        return codec
    fix = "pass a list" if issubclass(kind, Iterator) else FIX
    raise Unstorable(f"{kind.__name__} at `{path}` has no stored form: {fix}")


@lru_cache(maxsize=1024)
def codec_of_class(kind: Any) -> Codec | None:
    if issubclass(kind, Enum):
        return Codec(encode=lambda member: member.value, decode=kind)
    if issubclass(kind, PurePath):
        return Codec(encode=str, decode=kind)
    if is_model(kind) or field_names(kind) is not None:
        return Codec(encode=state_of, decode=partial(record_from_state, kind))
    return _BUILT_IN.get(kind) or library_codec(kind) or _pydantic_codec(kind)


def _pydantic_codec(kind: Any) -> Codec | None:
    """Return a codec for any other type that pydantic knows, such as a URL, in a model's field."""
    if (pydantic := sys.modules.get("pydantic")) is None or kind is object:
        return None
    try:
        adapter = pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError:
        return None
    return Codec(encode=partial(adapter.dump_python, mode="json"), decode=adapter.validate_python)
