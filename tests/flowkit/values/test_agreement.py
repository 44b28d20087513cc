"""An action and its bare function agree, on generated types and on generated values of those."""

import enum
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Annotated, Generic, NotRequired, TypeVar
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes
from openai.types.chat.chat_completion import Choice
from typing_extensions import TypeAliasType, TypedDict

from flowkit import Codec, action
from flowkit.testing import TestEngine

T = TypeVar("T")
Rows = TypeAliasType("Rows", dict[str, list[T]], type_params=(T,))


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


@dataclass
class Box(Generic[T]):
    item: T


class Slot(TypedDict, Generic[T]):
    item: NotRequired[T]


class Visit(pydantic.BaseModel):
    at: datetime | None = None
    score: float = 0.5
    ip: IPv4Address | None = None
    url: pydantic.HttpUrl | None = None
    before: "list[Visit]" = []


def with_note(box, note):
    box.note = note
    return box


TEXTS = st.text(max_size=4) | st.sampled_from(["$", "$exact", "$unset", "$model", "nan"])
ZONES = st.none() | st.timezones()
TIMES = st.datetimes(datetime(1850, 1, 1), datetime(2100, 1, 1), timezones=ZONES)
COLUMNS = st.lists(st.tuples(st.floats(), TEXTS), max_size=3).map(
    lambda rows: {"number": [row[0] for row in rows], "text": [row[1] for row in rows]}
)
VISIT_FIELDS = {
    "at": st.none() | TIMES,
    "score": st.floats(),
    "ip": st.ip_addresses(v=4),
    "url": st.sampled_from(["https://a.example/", "https://b.example/?c"]),
    "before": st.deferred(lambda: st.lists(VISITS, max_size=1)),
}
VISITS = st.fixed_dictionaries({}, optional=VISIT_FIELDS).map(Visit.model_validate)
LEAVES = [
    (float, st.floats() | st.floats(width=32).map(np.float32)),
    (int, st.integers() | st.integers(-9, 9).map(np.int64)),
    (bool, st.booleans() | st.booleans().map(np.bool_)),
    (str, TEXTS),
    (bytes, st.binary(max_size=4)),
    (datetime, TIMES | st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1)).map(pd.Timestamp)),
    (time, st.times(timezones=ZONES)),
    (date, st.dates()),
    (timedelta, st.timedeltas()),
    (Decimal, st.decimals(allow_nan=False)),
    (UUID, st.uuids()),
    (Colour, st.sampled_from(Colour)),
    (PurePosixPath, TEXTS.map(PurePosixPath)),
    (frozenset[datetime], st.frozensets(TIMES, max_size=1)),
    (Visit, VISITS),
    (Choice, TEXTS.map(lambda reason: Choice.construct(finish_reason=reason, message={"content": reason}))),
    (Annotated[Fraction, Codec(encode=str, decode=Fraction)], st.fractions()),
    (np.ndarray, arrays(floating_dtypes() | integer_dtypes(), array_shapes(min_side=0, max_side=2))),
    (pd.DataFrame, COLUMNS.map(pd.DataFrame)),
    (pa.Table, COLUMNS.map(pa.table)),
    (pl.DataFrame, COLUMNS.map(pl.DataFrame)),
]


def containers_of(one, other):
    (kind, values), (other_kind, others) = one, other
    lists = st.lists(values, max_size=2)
    return st.sampled_from(
        [
            (list[kind], lists),
            (tuple[kind, other_kind], st.tuples(values, others)),
            (dict[str, kind], st.dictionaries(TEXTS, values, max_size=2)),
            (Rows[kind], st.dictionaries(TEXTS, lists, max_size=1)),
            (Box[kind], st.builds(Box, values) | st.builds(with_note, st.builds(Box, values), TIMES)),
            (Slot[kind], st.fixed_dictionaries({}, optional={"item": values})),
            (kind | None, values | st.none()),
            (tuple[kind] | list[other_kind], st.tuples(values) | st.lists(others, max_size=1)),
        ]
    )


TYPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(inner, inner).flatmap(lambda pair: containers_of(*pair)),
    max_leaves=4,
)


def meaning(value):
    """Describe all that code could learn of a value, without the help of anything in flowkit."""
    match value:
        case np.generic():
            return meaning(value.item())
        case datetime() | time():
            zone = getattr(value.tzinfo, "key", None)
            return value.isoformat() if zone in ("UTC", "Etc/UTC") else [value.isoformat(), zone, value.fold]
        case pydantic.BaseModel():
            return [type(value).__name__, sorted(value.model_fields_set), meaning(dict(value))]
        case dict():
            return {key: meaning(item) for key, item in sorted(value.items())}
        case list() | tuple() | frozenset():
            return [type(value).__name__, *map(meaning, value)]
        case np.ndarray():
            return [value.dtype.str, value.shape, value.tobytes()]
        case pd.DataFrame():
            return repr([value.dtypes, value.index, value.to_dict()])
        case pa.Table():
            return repr([value.schema, value.to_pydict()])
        case pl.DataFrame():
            return repr([value.schema, value.rows()])
    return ["Box", meaning(vars(value))] if isinstance(value, Box) else repr(value)


@seed(20)
@settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(TYPES.flatmap(lambda pair: st.tuples(st.just(pair[0]), pair[1])))
@pytest.mark.slow
def test_an_action_and_its_bare_function_agree(case):
    kind, value = case

    def examine(value: kind) -> tuple[str, kind]:
        return repr(meaning(value)), value

    with TestEngine() as engine:
        assert meaning(engine.run(action(examine, name="examine")(value))) == meaning(examine(value))
