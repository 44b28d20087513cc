"""Arrays, data frames and tables, each in its library's own format and never through pickle.

A class is known by its name, so a library is imported only to write or read a value of its own.
"""

import io
import math
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from flowkit.values.custom import Codec
from journal.errors import BadDefinition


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
    """A table without rows writes no batch, and so would lose its categories."""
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
    """Arrow forgets an index's frequency, and which columns held Python's own objects."""
    array = import_module("numpy").ndarray
    objects = [
        [at, any(cell != cell for cell in column if isinstance(cell, float))]
        for at, (_, column) in enumerate(frame.items())
        if column.dtype == object and array not in map(type, column)
    ]
    # By position, since Arrow takes only names that are text and distinct.
    cells = frame.set_axis(list(map(str, range(frame.shape[1]))), axis="columns")
    tables = import_module("pyarrow").Table
    data = {
        "cells": _write_table(_as_batch(tables.from_pandas(cells))),
        "columns": _write_table(tables.from_pandas(type(frame)(index=frame.columns))),
        "frequency": getattr(frame.index, "freqstr", None),
        "objects": objects,
        "attrs": frame.attrs,
    }
    import_module("pandas.testing").assert_frame_equal(
        _read_frame(data), frame, check_exact=True, check_index_type=False, check_column_type=False
    )
    return data


def _read_frame(data: dict[str, Any]) -> Any:
    pandas, table = import_module("pandas"), _open_table(data["cells"]).read_all()
    frame = table.to_pandas().copy()  # Arrow's memory is read-only.
    for at, has_nan in data["objects"]:
        cells = [math.nan if has_nan and cell is None else cell for cell in table.column(at).to_pylist()]
        frame.isetitem(at, pandas.Series(cells, index=frame.index, dtype=object))
    frame.columns, frame.attrs = _open_table(data["columns"]).read_pandas().index, data["attrs"]
    if data["frequency"] and not frame.index.freq:
        frame.index.freq = data["frequency"]
    return frame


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
