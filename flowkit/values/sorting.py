"""One order for values of any kinds, which owes nothing to hashes, addresses or the version of Python."""

import datetime
import decimal
import enum
import pathlib
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec

from flowkit.values.forms import stored_fields


def sort_key(value: Any) -> tuple[Any, ...]:
    """Return a key that compares with any other. Text, numbers and tuples keep their natural order.

    Replays depend on this order, so it must not change from one release to the next.
    """
    if isinstance(value, str):
        return "text", value
    if isinstance(value, int | float | decimal.Decimal) and value == value:  # NaN has no place among them.
        return "number", value
    if isinstance(value, tuple | list):
        return "sequence", *map(sort_key, value)
    if isinstance(value, set | frozenset):
        return "set", *sorted(map(sort_key, value))
    if isinstance(value, Mapping):
        return "mapping", *sorted(map(sort_key, value.items()))
    if isinstance(value, bytes | bytearray | msgspec.Raw):
        return "bytes", bytes(value)
    if isinstance(value, datetime.datetime | datetime.time):
        kind = "datetime" if isinstance(value, datetime.datetime) else "time"
        return kind, value.utcoffset() is not None, value  # Naive and aware ones cannot be compared.
    if isinstance(value, datetime.date):
        return "date", value
    if isinstance(value, datetime.timedelta):
        return "timedelta", value
    if isinstance(value, uuid.UUID):
        return "uuid", value
    if isinstance(value, pathlib.PurePath):
        return "path", value.parts, type(value).__name__
    return "object", type(value).__name__, sort_key(_contents_of(value))


def _contents_of(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, BaseException):
        return value.args, vars(value)
    kind: Any = type(value)
    return [getattr(value, name, None) for name in stored_fields(kind)] or repr(value)
