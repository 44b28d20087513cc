"""Numbers, dates and times as people type them. Each is taken exactly as it was typed, or refused."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from journal.cli.commands import repeated_key
from journal.common.durations import parse_duration
from journal.common.terminal import one_line
from journal_tools.ui.visits import BadRequest

EXPECTED = {
    "integer": "a whole number such as 1200",
    "number": "a number such as 1200 or 0.5",
    "decimal": "a number such as 1200 or 19.99",
    "date": "a date such as 2027-01-15",
    "date-time": "a time such as 2027-01-15 14:30",
    "local-date-time": "a time such as 2027-01-15 14:30",
    "time": "a time of day such as 14:30",
    "duration": "a length of time such as 90s, 15m, 2h or 3d",
    "uuid": "a UUID",
    "text": "text",
}
"""The kinds that fit on one line."""

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED_BY_POINTS = re.compile(r"[-+]?\d{1,3}\.\d{3}")
_MOST_DIGITS = 1000
_BOUNDS = {
    "exclusiveMinimum": ("more than", operator.gt),
    "minimum": ("at least", operator.ge),
    "exclusiveMaximum": ("less than", operator.lt),
    "maximum": ("at most", operator.le),
}
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60))


class _Digits(str):
    """A JSON number with a point or an exponent, as it was typed."""


def value_of(kind: str, text: str, label: str, zone: tzinfo | None) -> object:
    """Return the JSON data for some text. A time that names no zone is in `zone`, if there is one."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        match kind:
            case "integer" | "number" | "decimal":
                return _number(kind, text, label)
            case "date":
                return date.fromisoformat(text).isoformat()
            case "time" if ":" in text:
                return time.fromisoformat(text).isoformat()
            case "date-time" | "local-date-time" if ":" in text:
                return _in_zone(datetime.fromisoformat(text), zone if kind == "date-time" else None, label)
            case "duration" if text[-1].isalpha():
                return msgspec.to_builtins(parse_duration(text))
            case "uuid":
                return str(UUID(text))
            case "text":
                return text
    advice = (
        ": write it without commas, and with a point before decimals"
        if re.fullmatch(r"[-+\d.,]*,[\d.,]*", text)
        else ""
    )
    raise BadRequest(f"{label} must be {EXPECTED[kind]}, not {one_line(text, 40)!r}{advice}")


def text_of(kind: str, value: object) -> str:
    """Return what to type for some JSON data."""
    if kind == "duration":
        with suppress(msgspec.ValidationError):
            seconds = msgspec.convert(value, timedelta).total_seconds()
            unit, size = next((each for each in _UNITS if seconds and not seconds % each[1]), ("s", 1))
            return f"{seconds / size:.6f}".rstrip("0").rstrip(".") + unit
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def words_for(choices: Sequence[object]) -> list[str]:
    """Return what to call some choices. If plain words would hide a difference, they are all JSON."""
    words = [("No", "Yes")[each] if isinstance(each, bool) else text_of("", each) for each in choices]
    if len(set(words)) == len(words) and all(each and each == " ".join(each.split()) for each in words):
        return words
    # A browser shows several spaces as one.
    return [msgspec.json.encode(each).decode().replace("  ", " \N{NO-BREAK SPACE}") for each in choices]


def bounds_of(schema: dict[str, Any]) -> str:
    """Say between which bounds a number must lie, if it has any."""
    return " and ".join(f"{words} {schema[key]}" for key, (words, _) in _BOUNDS.items() if key in schema)


def is_within(number: object, schema: dict[str, Any]) -> bool:
    """Return whether a number keeps to the bounds that its schema has."""
    bounds = ((holds, schema[key]) for key, (_, holds) in _BOUNDS.items() if key in schema)
    return all(holds(Decimal(str(number)), Decimal(bound)) for holds, bound in bounds)


def parse_json(text: str, what: str, schema: dict[str, Any]) -> Any:
    """Return the data in JSON that a person has typed. Where `schema` has a decimal, it keeps its digits."""
    text = text.removeprefix("\ufeff")
    decoder = msgspec.json.Decoder(float_hook=_Digits)
    try:
        value, repeated = _with_numbers(decoder.decode(text), schema, what), repeated_key(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequest(
            f'{what} is not JSON ({error}): text goes in straight quotes, as in "this"'
        ) from None
    if repeated is not None:
        raise BadRequest(f"{what} has the key {one_line(repr(repeated), 60)} twice: keep one")
    return value


def _with_numbers(value: object, schema: dict[str, Any], what: str) -> object:
    if isinstance(value, _Digits):
        return str(value) if schema.get("format") == "decimal" else _exact_float(value, what)
    if isinstance(value, list):
        return [_with_numbers(item, schema.get("items", {}), what) for item in value]
    if isinstance(value, dict):
        named, others = schema.get("properties", {}), schema.get("additionalProperties", {})
        return {key: _with_numbers(each, named.get(key, others), what) for key, each in value.items()}
    return value


def _number(kind: str, text: str, label: str) -> object:
    if len(text) > _MOST_DIGITS or not _NUMBER.fullmatch(text):
        raise ValueError(text)
    if kind == "decimal":
        return str(Decimal(text))
    if kind == "number":
        nearest = _exact_float(text, label)
        return int(text) if text.lstrip("-+").isdecimal() else nearest
    if (whole := int(Decimal(text))) != Decimal(text) or _GROUPED_BY_POINTS.fullmatch(text):
        raise ValueError(text)
    return whole


def _exact_float(text: str, label: str) -> float:
    nearest = float(text)
    with suppress(ArithmeticError):
        if Decimal(repr(nearest)) == Decimal(text):
            return nearest
    raise BadRequest(
        f"{label} cannot hold {one_line(text, 40)} exactly, and would become {nearest!r}: "
        "give fewer digits. In JSON, a decimal goes in quotes"
    )


def _in_zone(at: datetime, zone: tzinfo | None, label: str) -> str:
    if at.tzinfo is None and zone is not None:
        at = at.replace(tzinfo=zone)
        if at.utcoffset() != at.replace(fold=1).utcoffset():
            raise BadRequest(f"{label} is a time that the clocks skip or repeat in {zone}: give it in UTC")
    return at.isoformat()
