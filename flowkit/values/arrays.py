"""Arrays, data frames and tables, each in its library's own format and never through pickle.

A class is known by its name, so a library is imported only to write or read a value of its own.
"""

import io
import sys
from datetime import date
from importlib import import_module
from importlib.util import find_spec
from types import NoneType
from typing import Any

from flowkit.values.custom import Codec
from journal.errors import BadDefinition

_ARROW_KEEPS = ({str}, {bytes}, {date}, {bool})
"""A column of objects survives Arrow if, apart from `None`, they are all of one of these classes."""


def library_codec(kind: object) -> Codec | None:
    """Return the codec of one of these libraries' classes."""
    if not isinstance(kind, type):
        return None
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if name in ("pandas.DataFrame", "pandas.Series") and not find_spec("pyarrow"):
        raise BadDefinition(f"{name} is stored in Arrow's format: install pyarrow")
    if name.startswith("numpy.") and issubclass(kind, sys.modules["numpy"].generic):
        return Codec(encode=_write_array, decode=lambda data: _read_array(data)[()])
    return _CODECS.get(name)


def as_builtin(value: Any) -> Any:
    """Return the built-in value that a scalar of numpy or pandas stands for, and any other value as it is."""
    numpy, pandas, kind = sys.modules.get("numpy"), sys.modules.get("pandas"), type(value)
    if numpy and issubclass(kind, numpy.bool_ | numpy.integer | numpy.floating | numpy.str_):
        return value if kind is numpy.timedelta64 else value.item()
    if pandas and kind is pandas.Timestamp and not value.nanosecond:
        return value.to_pydatetime()
    if pandas and kind is pandas.Timedelta and not value.nanoseconds:
        return value.to_pytimedelta()
    return value


def _write_array(array: Any) -> bytes:
    import_module("numpy").save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _read_array(data: bytes) -> Any:
    return import_module("numpy").load(io.BytesIO(data), allow_pickle=False)


def _write_table(table: Any) -> bytes:
    with import_module("pyarrow.ipc").new_stream(file := io.BytesIO(), table.schema) as stream:
        stream.write(table)
    return file.getvalue()


def _as_batch(table: Any) -> Any:
    """Return a table as one record batch. Written as a table, one without rows would lose its categories."""
    columns = [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
    ]
    return import_module("pyarrow").record_batch(columns, schema=table.schema) if columns else table


def _open_table(data: bytes) -> Any:
    return import_module("pyarrow.ipc").open_stream(data)


def _write_polars(frame: Any) -> bytes:
    if any(dtype.is_object() for dtype in frame.dtypes):  # It would write the objects' addresses.
        raise ValueError("a column holds Python objects")
    return bytes(frame.rechunk().write_ipc(None).getvalue())


def _read_polars(data: bytes) -> Any:
    return import_module("polars").read_ipc(io.BytesIO(data))


def _write_frame(frame: Any) -> dict[str, Any]:
    data = {
        "cells": _write_columns([column for _, column in frame.items()]),
        "index": _write_index(frame.index),
        "columns": _write_index(frame.columns),
        "attrs": frame.attrs,
    }
    import_module("pandas.testing").assert_frame_equal(_read_frame(data), frame, check_exact=True)
    return data


def _read_frame(data: dict[str, Any]) -> Any:
    pandas, index = import_module("pandas"), _read_index(data["index"])
    frame = pandas.DataFrame(dict(enumerate(_read_columns(data["cells"]))), pandas.RangeIndex(len(index)))
    frame.index, frame.columns, frame.attrs = index, _read_index(data["columns"]), data["attrs"]
    return frame


def _write_columns(columns: list[Any]) -> dict[str, Any]:
    """Store with Arrow the columns that it keeps as they are, and store categories and objects apart."""
    pandas = import_module("pandas")
    in_arrow, others = {}, {}
    for at, column in enumerate(columns):
        if isinstance(column.dtype, pandas.CategoricalDtype):
            values = column.array
            others[str(at)] = {
                "codes": values.codes,
                "of": _write_index(values.categories),
                "ordered": values.ordered,
            }
        elif column.dtype == object and set(map(type, column)) - {NoneType} not in _ARROW_KEEPS:
            others[str(at)] = {"objects": column.tolist()}
        else:
            in_arrow[str(at)] = column.reset_index(drop=True)
    table = import_module("pyarrow").Table.from_pandas(pandas.DataFrame(in_arrow), preserve_index=False)
    objects = [at for at, column in in_arrow.items() if column.dtype == object]
    return {"table": _write_table(_as_batch(table)), "objects": objects, "others": others}


def _read_columns(data: dict[str, Any]) -> list[Any]:
    pandas, table = import_module("pandas"), _open_table(data["table"]).read_all()
    # They are copied because Arrow's memory is read-only.
    columns = dict(table.drop_columns(data["objects"]).to_pandas().copy().items())
    columns |= {at: pandas.Series(table.column(at).to_pylist(), dtype=object) for at in data["objects"]}
    for at, other in data["others"].items():
        if "codes" in other:
            categories = pandas.CategoricalDtype(_read_index(other["of"]), other["ordered"])
            columns[at] = pandas.Series(pandas.Categorical.from_codes(other["codes"], dtype=categories))
        else:
            columns[at] = pandas.Series(other["objects"], dtype=object)
    return [columns[at] for at in sorted(columns, key=int)]


def _write_index(index: Any) -> dict[str, Any]:
    pandas = import_module("pandas")
    if isinstance(index, pandas.RangeIndex):
        return {"name": index.name, "range": [index.start, index.stop, index.step]}
    if isinstance(index, pandas.MultiIndex):
        return {"levels": list(map(_write_index, index.levels)), "codes": list(index.codes)}
    labels = _write_columns([pandas.Series(index, dtype=index.dtype)])
    frequency = None if isinstance(index, pandas.PeriodIndex) else getattr(index, "freqstr", None)
    return {"name": index.name, "labels": labels, "frequency": frequency}


def _read_index(data: dict[str, Any]) -> Any:
    pandas = import_module("pandas")
    if "range" in data:
        return pandas.RangeIndex(*data["range"], name=data["name"])
    if "levels" in data:
        levels = list(map(_read_index, data["levels"]))
        return pandas.MultiIndex(levels, data["codes"], names=[level.name for level in levels])
    [labels] = _read_columns(data["labels"])
    index = pandas.Index(labels, dtype=labels.dtype, tupleize_cols=False)
    index.name = data["name"]
    if data["frequency"]:
        index.freq = data["frequency"]
    return index


def _write_series(series: Any) -> dict[str, Any]:
    return {"name": series.name, "frame": _write_frame(series.to_frame(0))}


def _read_series(data: dict[str, Any]) -> Any:
    return _read_frame(data["frame"])[0].rename(data["name"])


def _write_timestamp(moment: Any) -> list[Any]:
    return [moment.nanosecond, moment.to_pydatetime(warn=False), moment.unit]


def _read_timestamp(data: list[Any]) -> Any:
    pandas, (nanoseconds, moment, unit) = import_module("pandas"), data
    whole = pandas.Timestamp(moment).as_unit(unit)
    return whole + pandas.Timedelta(nanoseconds, "ns") if nanoseconds else whole


_CODECS = {
    "numpy.ndarray": Codec(encode=_write_array, decode=_read_array),
    "pandas.DataFrame": Codec(encode=_write_frame, decode=_read_frame),
    "pandas.Series": Codec(encode=_write_series, decode=_read_series),
    "pandas.Timestamp": Codec(encode=_write_timestamp, decode=_read_timestamp),
    "pandas.Timedelta": Codec(
        encode=lambda span: span.to_timedelta64(), decode=lambda span: import_module("pandas").Timedelta(span)
    ),
    "pandas.Interval": Codec(
        encode=lambda span: [span.left, span.right, span.closed],
        decode=lambda data: import_module("pandas").Interval(*data),
    ),
    "pandas.Period": Codec(
        encode=lambda period: {"ordinal": period.ordinal, "freq": period.freqstr},
        decode=lambda data: import_module("pandas").Period(**data),
    ),
    "pandas.NAType": Codec(encode=lambda _: None, decode=lambda _: import_module("pandas").NA),
    "pandas.NaTType": Codec(encode=lambda _: None, decode=lambda _: import_module("pandas").NaT),
    "polars.DataFrame": Codec(encode=_write_polars, decode=_read_polars),
    "polars.Series": Codec(
        encode=lambda series: _write_polars(series.to_frame()),
        decode=lambda data: _read_polars(data).to_series(),
    ),
    "pyarrow.Table": Codec(
        encode=lambda table: _write_table(table.combine_chunks()),
        decode=lambda data: _open_table(data).read_all(),
    ),
    "pyarrow.RecordBatch": Codec(
        encode=_write_table, decode=lambda data: _open_table(data).read_next_batch()
    ),
}
