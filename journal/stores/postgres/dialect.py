"""Translates the SQL that both stores share for PostgreSQL, and converts values as SQLite would."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count, groupby, islice
from operator import attrgetter
from typing import NamedTuple

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, PyFormat, Transformer
from psycopg.pq.abc import PGresult
from psycopg.types.none import NoneDumper
from psycopg.types.numeric import FloatDumper, FloatLoader, Int8Dumper, IntLoader
from psycopg.types.string import StrDumper, TextLoader

from journal.core.statements import code_of, multi_row_insert
from journal.core.store import Row
from journal.errors import BadStatement, Unstorable

_NO_TYPE, _TEXT = 0, psycopg.postgres.types["text"].oid

_AS_TEXT = [PyFormat.TEXT]
_MAX_PARAMETERS = 65_535
_ROWS_PER_INSERT = 32
_BYTES_PER_INSERT = 1 << 20

_PLACEHOLDER_OR_QUOTED = re.compile(r"""\?|'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_COLUMN = re.compile(r'[(,]\s*(?:\w+|"[^"]+")\s+(text|integer|int)\b')


class _BooleanLoader(Loader):
    def load(self, data: Buffer) -> int:
        return int(data == b"t")


class _NumericLoader(Loader):
    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)


# These are only the types that SQLite has, whatever the program has registered with psycopg for itself.
_ADAPTERS = AdaptersMap(types=psycopg.postgres.types)
_ADAPTERS.register_dumper(str, StrDumper)
_ADAPTERS.register_dumper(int, Int8Dumper)
_ADAPTERS.register_dumper(float, FloatDumper)
_ADAPTERS.register_dumper(type(None), NoneDumper)
_ADAPTERS.register_loader(_NO_TYPE, TextLoader)
for _name in ("int2", "int4", "int8", "float4", "float8"):
    _ADAPTERS.register_loader(_name, IntLoader if _name.startswith("int") else FloatLoader)
_ADAPTERS.register_loader("bool", _BooleanLoader)
_ADAPTERS.register_loader("numeric", _NumericLoader)


class _PerThread(threading.local):
    """A transformer is slow to make for each statement, and threads cannot share one."""

    def __init__(self) -> None:
        self.transformer = Transformer(_ADAPTERS)


_thread = _PerThread()


class Statement(NamedTuple):
    """SQL with `?` for parameters, and those parameters as the server takes them."""

    sql: str
    types: tuple[int, ...] = ()
    values: Sequence[Buffer | None] = ()
    recurs: bool = True
    """Whether it is worth preparing."""

    def size(self) -> int:
        """Return how many bytes its parameters take."""
        return sum(map(len, filter(None, self.values)))


def bind(sql: str, parameters: Sequence[object] = (), *, recurs: bool = True) -> Statement:
    """Encode parameters. Each has the type of its value, as in SQLite."""
    transformer, marks = _thread.transformer, len(_placeholders_in(sql))
    if len(parameters) != marks:
        raise BadStatement(f"the statement has {marks} parameters, and {len(parameters)} were given")
    try:
        given = [value if value == value else None for value in parameters]  # To SQLite, NaN is NULL.
        values = transformer.dump_sequence(given, _AS_TEXT * marks)
    except (psycopg.Error, ValueError) as error:
        raise Unstorable(f"a parameter cannot be stored ({error}): give text, a number or None") from None
    return Statement(sql, transformer.types or (), values, recurs)


def bind_many(sql: str, rows: Iterable[Sequence[object]]) -> Iterator[Statement]:
    """Yield statements that run `sql` for each row. Rows of a plain INSERT share statements."""
    singles = (bind(sql, row) for row in rows)
    if multi_row_insert(sql, 1) is None:
        yield from singles
        return
    for types, alike in groupby(singles, attrgetter("types")):
        while batch := list(islice(alike, _ROWS_PER_INSERT)):
            is_large = sum(map(Statement.size, batch)) > _BYTES_PER_INSERT
            while batch:
                # Only powers of two, so that few statements need preparing.
                size = 1 if is_large else 1 << (len(batch).bit_length() - 1)
                values = [value for row in batch[:size] for value in row.values]
                yield Statement(multi_row_insert(sql, size) or sql, types * size, values)
                del batch[:size]


def translate(statement: Statement) -> tuple[bytes, list[int]]:
    """Return the text to prepare, with numbered parameters, and their types."""
    sql, types = statement.sql, statement.types
    parts: list[str] = []
    start = 0
    for number, mark, kind in zip(count(1), _placeholders_in(sql), types):
        # The server cannot always guess the type of a parameter, and a literal NULL needs none.
        parts += (sql[start:mark], " NULL " if kind == _NO_TYPE else f" ${number} ")
        start = mark + 1
    return "".join([*parts, sql[start:]]).encode(), [kind or _TEXT for kind in types]


def with_sqlite_types(statement: str) -> str:
    """Give a new table's columns SQLite's meanings: text sorts by its bytes, and integers have 64 bits."""
    for column in reversed(list(_COLUMN.finditer(code_of(statement)))):
        kind = 'TEXT COLLATE "C"' if column[1] == "text" else "BIGINT"
        statement = statement[: column.start(1)] + kind + statement[column.end(1) :]
    return statement


def with_size_padding(query: str) -> str:
    """Return a query of which any number of rows has a bounded size, however large the original's are.

    The server can limit only the number of rows that it sends. So each row is preceded by one row of
    NULLs for each 8 KiB that it holds. A new first column is 0 in the real rows, and in no others.
    """
    return (
        f"SELECT padded.padding, kept.* FROM ({query}) AS scanned, "
        "LATERAL (SELECT generate_series(length(record_send(scanned.*)) / 8192, 0, -1) AS padding) AS padded "
        "LEFT JOIN LATERAL (SELECT scanned.* WHERE padded.padding = 0 OFFSET 0) AS kept ON true"
    )


@lru_cache(maxsize=1024)
def changes_rows(sql: str) -> bool:
    """Return whether a statement may write."""
    return not code_of(sql).lstrip().startswith("select")


@lru_cache(maxsize=1024)
def is_write_without_rows(sql: str) -> bool:
    """Return whether a statement changes rows and returns none, so that it can be queued."""
    code = code_of(sql).lstrip()
    return code.startswith(("insert", "update", "delete")) and not re.search(r"\breturning\b", code)


def rows_of(result: PGresult) -> list[Row]:
    """Return a result's rows as Python values."""
    if not result.ntuples:
        return []
    transformer = _thread.transformer
    transformer.set_pgresult(result)
    try:
        return transformer.load_rows(0, result.ntuples, tuple)
    finally:
        transformer.set_pgresult(None)  # Or it would keep a large result in memory.


def size_of(rows: list[Row]) -> int:
    """Return about how many bytes rows hold."""
    return sum([len(value) if type(value) is str else 8 for row in rows for value in row])


@lru_cache(maxsize=1024)
def _placeholders_in(sql: str) -> list[int]:
    if re.search("[\0\ud800-\udfff]", sql):
        raise Unstorable("the statement holds a NUL character or a lone surrogate: remove it")
    marks = [found.start() for found in _PLACEHOLDER_OR_QUOTED.finditer(sql) if found[0] == "?"]
    if len(marks) > _MAX_PARAMETERS:  # libpq's failure cannot be told from a dropped connection.
        raise Unstorable(
            f"the statement has {len(marks):,} parameters, and the limit is {_MAX_PARAMETERS:,}: split it"
        )
    return marks
