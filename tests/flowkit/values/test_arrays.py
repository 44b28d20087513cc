"""Numbers that JSON lacks, and the values of numpy, pandas, pyarrow and polars."""

import math
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pydantic
import pytest

from flowkit import Action, Codec, DeclarationError, PlanError, action
from tests.support.round_trips import as_seen
from tools.harness.processes import output_of

DAYS = pd.date_range("2026-03-28", periods=2, tz="Europe/Paris", name="day")


class Score(pydantic.BaseModel):
    mean: float
    spread: float | None = None


class Bare(Score, ser_json_inf_nan="constants"):
    pass


@dataclass
class Report:
    rows: pd.DataFrame
    worst: float


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (float, math.nan, math.nan),
        (list[float | None], [math.inf, None, -math.inf, -0.0], [math.inf, None, -math.inf, -0.0]),
        (list[float | str], ["nan", math.nan], ["nan", math.nan]),
        (dict[str, Any], {"a": [math.nan], "b": np.int64(1), "$": 1}, {"a": [math.nan], "b": 1, "$": 1}),
        (Score, Score(mean=math.nan, spread=math.inf), Score(mean=math.nan, spread=math.inf)),
        (Score, Score(mean=1, spread=math.nan), Score(mean=1, spread=math.nan)),
        (Bare, Bare(mean=math.nan), Bare(mean=math.nan)),
        (Any, math.nan, math.nan),
        (Decimal, Decimal("NaN"), Decimal("NaN")),
        (float, np.float32(0.5), 0.5),
        (float, np.float64("nan"), math.nan),
        (float, np.int64(2), 2.0),
        (int | str, np.uint8(2), 2),
        (Any, np.int64(2), 2),
        (dict[str, bool], {np.str_("a"): np.True_}, {"a": True}),
        (datetime, DAYS[0], DAYS[0].to_pydatetime()),
        (datetime, pd.Timestamp(1), pd.Timestamp(1)),
        (datetime | None, pd.NaT, pd.NaT),
        (timedelta, pd.Timedelta(days=1), timedelta(days=1)),
        (pd.Timestamp, DAYS[1], DAYS[1]),
        (np.float32, np.float32(0.1), np.float32(0.1)),
    ],
)
def test_a_scalar_arrives_as_its_declared_type(kind, value, expected):
    assert list(map(repr, as_seen(kind, value))) == [repr(expected)] * 3


@pytest.mark.parametrize("kind", [np.ndarray, npt.NDArray[Any], np.ndarray | None])
@pytest.mark.parametrize(
    "array", [np.eye(3, dtype="f4")[::2].T, np.array([math.nan]), np.array(["2026"], "M8[D]"), np.array("a")]
)
def test_an_array_keeps_its_shape_and_its_dtype(kind, array):
    for seen in as_seen(kind, array):
        np.testing.assert_array_equal(seen, array, strict=True)
        assert seen.flags.writeable


FRAME = pd.DataFrame(
    {
        "number": [1.5, math.nan],
        "count": pd.array([1, None], "Int64"),
        "text": ["a", None],
        "object": pd.Series(["a", math.nan], DAYS, object),
        "kind": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
        "tags": [["a"], []],
        "price": [Decimal("1.50"), None],
        "born": [date(2000, 1, 1), date(2001, 1, 1)],
        "vector": [np.ones(2), np.zeros(2)],
    },
    index=DAYS,
)
OBJECTS = [
    [Decimal("1.1"), Decimal("2.25"), Decimal(3)],
    ["a", math.nan, None, pd.NA, pd.NaT],
    [1, 2.0, "b", True, 1 << 70],
    [{"x": 1}, {"y": (2,)}],
    [DAYS[0], datetime(2026, 1, 1), pd.Period("2026-01"), pd.Timedelta(1), date(2026, 1, 1)],
    [None, None],
    [True, None],
]
SALES = pd.DataFrame({"size": [1, 5, 9], "day": pd.date_range("2026-01-01", periods=3)}).assign(
    band=lambda sales: pd.cut(sales["size"], [0, 2, 6, 10]), when=lambda sales: pd.qcut(sales["day"], 2)
)


@pytest.mark.parametrize(
    "frame",
    [
        *(FRAME, FRAME.iloc[:0], FRAME.reset_index().iloc[::-1], FRAME[["number", "number"]]),
        *(pd.DataFrame(), pd.DataFrame(np.eye(2)), FRAME[["number"]].describe(), FRAME[[]]),
        FRAME.groupby(["kind", "born"]).agg({"number": ["min", "max"]}),
        pd.DataFrame({"a": [1, 2]}, pd.period_range("2026-01", periods=2, freq="M")),
        pd.DataFrame({"0": [1]}, pd.Index([5], name="0")),
        *(pd.DataFrame({"a": pd.Series(cells, dtype=object)}) for cells in OBJECTS),
        *(SALES, SALES.groupby("band", observed=False)[["size"]].sum(), SALES.set_index(["band", "day"])),
        pd.crosstab(SALES["band"], SALES["size"], margins=True),
        pd.crosstab([SALES["band"], SALES["size"]], [SALES["when"], SALES["day"]], margins=True),
        SALES.pivot_table("size", "day", "band", "sum", margins=True, observed=False),
        pd.DataFrame({"a": pd.interval_range(0, 2)}, pd.timedelta_range("1h", periods=2, freq="h")),
        pd.DataFrame([[1, 2]], columns=pd.Index([("a", 1), None], tupleize_cols=False, name=("b", 2))),
        pd.DataFrame({"a": [1, 2]}, pd.bdate_range("2026-01-02", periods=2)),
    ],
)
@pytest.mark.slow
def test_a_data_frame_keeps_its_index_and_its_dtypes(frame):
    for seen in as_seen(Report, Report(frame, math.inf)):
        pd.testing.assert_frame_equal(seen.rows, frame)
        assert repr(list(seen.rows.index)) == repr(list(frame.index))
        assert repr(seen.rows.to_numpy().tolist()) == repr(frame.to_numpy().tolist())


@pytest.mark.parametrize(
    "series", [FRAME["kind"], pd.Series([1]), FRAME["text"].value_counts(), SALES["band"].value_counts()]
)
def test_a_series_keeps_its_name(series):
    for seen in as_seen(pd.Series, series):
        pd.testing.assert_series_equal(seen, series)


def test_tables_of_arrow_and_polars_are_kept():
    table = pa.table({"a": [[1], None], "b": pa.array(["x", "y"]).dictionary_encode()}, metadata={"by": "me"})
    for value in (pa.concat_tables([table, table]), table.to_batches()[0]):
        assert all(seen.equals(value, check_metadata=True) for seen in as_seen(type(value), value))
    frame = pl.from_arrow(table).with_columns(c=math.nan, d=pl.lit("a long text, which is kept apart"))
    for seen_frame, seen_series in as_seen(tuple[pl.DataFrame, pl.Series], (frame, frame["d"])):
        polars.testing.assert_frame_equal(seen_frame, frame)
        polars.testing.assert_series_equal(seen_series, frame["d"])


@pytest.mark.parametrize(
    "value",
    [
        *(np.array([object()]), pd.DataFrame({"a": [1, object()]})),
        pl.DataFrame({"a": [object()]}),
    ],
)
def test_what_only_pickle_could_keep_is_refused(value):
    with pytest.raises(PlanError, match=r"could not be encoded|object at .* has no stored form"):
        Action.declare("take", payload={"value": type(value)})(value)


def test_an_array_of_a_subclass_is_refused():
    with pytest.raises(PlanError, match="MaskedArray"):
        Action.declare("take", payload={"value": np.ndarray})(np.ma.masked_equal([1, 2], 1))


class Money:
    def __init__(self, cents):
        self.cents = cents


Stored = Annotated[
    Money, Codec(encode=lambda money: (money.cents, b"\xff"), decode=lambda data: Money(data[0]))
]


class Bill(pydantic.BaseModel):
    total: Annotated[Money, Codec(encode=lambda money: money.cents, decode=Money)]


def test_the_refusal_of_a_class_names_a_fix_that_works():
    with pytest.raises(DeclarationError, match=r"Money has no stored form.*Annotated\[T, Codec\("):

        @action
        def pay(amounts: list[Money]) -> None: ...

    for seen in as_seen(dict[str, Stored | int | None], {"a": Money(5), "b": 6, "c": None}):
        assert (seen["a"].cents, seen["b"], seen["c"]) == (5, 6, None)


def test_the_field_of_a_model_needs_a_codec_too():
    class Loose(pydantic.BaseModel, arbitrary_types_allowed=True):
        total: Money

    with pytest.raises(DeclarationError, match=r"field total of Loose has no stored form.*Codec"):

        @action
        def bill() -> Loose: ...

    assert [seen.total.cents for seen in as_seen(Bill, Bill(total=Money(5)))] == [5] * 3


@pytest.mark.parametrize(
    ("codec", "said"),
    [
        (Codec(encode=lambda _: 1 / 0, decode=complex), "could not be encoded.*ZeroDivisionError"),
        (Codec(encode=lambda number: number.real, decode=complex), "would come back as"),
        (Codec(encode=lambda _: object(), decode=complex), "object.*has no stored form"),
    ],
)
def test_a_codec_that_fails_or_loses_something_is_refused(codec, said):
    with pytest.raises(PlanError, match=said):
        Action.declare("take", payload={"value": Annotated[complex, codec]})(1 + 2j)


def test_no_library_is_imported_unless_a_value_of_its_own_is_used():
    source = """
        import sys
        from datetime import datetime
        from zoneinfo import ZoneInfo
        from flowkit import Engine, action

        @action(cache=True)
        def pair(at: datetime) -> tuple[datetime, float]:
            return at, float("nan")

        with Engine(":memory:") as engine:
            engine.run(pair(datetime.now(ZoneInfo("Asia/Tokyo"))))
        print({"anthropic", "numpy", "openai", "pandas", "polars", "pyarrow", "pydantic"} & set(sys.modules))
    """
    assert output_of(source) == "set()"
