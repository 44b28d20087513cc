"""From the SQL that both stores share to PostgreSQL's, and from its results to the rows that SQLite gives."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count, groupby, islice
from operator import attrgetter
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from journal.envelope import MAX_INTEGER
from journal.errors import BadStatement, Unstorable
from journal.statements import code_of, widened
from journal.store import Row

# The server's own numbers for types. NULL has none.
_NULL, _BOOLEAN, _BIGINT, _SMALLINT, _INTEGER, _TEXT = 0, 16, 20, 21, 23, 25
_REAL, _DOUBLE, _NUMERIC = 700, 701, 1700

_MIN_INTEGER = -MAX_INTEGER - 1
_MAX_PARAMETERS = 65_535
_ROWS_PER_INSERT = 32
_BYTES_PER_INSERT = 1 << 20

_MARK_OR_HIDING_PLACE = re.compile(r"""\?|'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_COLUMN = re.compile(r'[(,]\s*(?:\w+|"[^"]+")\s+(text|integer|int)\b')


class Statement(NamedTuple):
    """SQL with `?` for parameters, and those parameters as the server takes them."""

    sql: str
    types: tuple[int, ...] = ()
    values: Sequence[bytes | None] = ()
    recurs: bool = True
    """Whether it is worth preparing."""

    def size(self) -> int:
        """Return how many bytes its parameters take."""
        return sum(map(len, filter(None, self.values)))


def bind(sql: str, parameters: Iterable[object] = (), *, recurs: bool = True) -> Statement:
    """Encode parameters. Each has the type of its value, as in SQLite."""
    types: list[int] = []
    values: list[bytes | None] = []
    for value in parameters:
        if isinstance(value, str):
            types.append(_TEXT)
            values.append(_encode(value))
        elif isinstance(value, int) and _MIN_INTEGER <= value <= MAX_INTEGER:
            types.append(_BIGINT)
            values.append(b"%d" % value)
        elif isinstance(value, float) and not math.isnan(value):
            types.append(_DOUBLE)
            values.append(b"%.17g" % value)
        elif value is None or isinstance(value, float):  # To SQLite, NaN is NULL.
            types.append(_NULL)
            values.append(None)
        else:
            raise Unstorable(
                f"a parameter cannot be stored: this {type(value).__name__} is not text, a float, "
                "an integer of 64 bits or None"
            )
    if len(types) != len(_marks_in(sql)):
        raise BadStatement(f"the statement has {len(_marks_in(sql))} parameters, and {len(types)} were given")
    return Statement(sql, tuple(types), values, recurs)


def bind_many(sql: str, rows: Iterable[Sequence[object]]) -> Iterator[Statement]:
    """Yield statements that run `sql` for each row. Rows of a plain INSERT share statements."""
    singles = (bind(sql, row) for row in rows)
    if widened(sql, 1) is None:
        yield from singles
        return
    for types, alike in groupby(singles, attrgetter("types")):
        while batch := list(islice(alike, _ROWS_PER_INSERT)):
            is_large = sum(map(Statement.size, batch)) > _BYTES_PER_INSERT
            while batch:
                # Only powers of two, so that few statements need preparing.
                size = 1 if is_large else 1 << (len(batch).bit_length() - 1)
                values = [value for row in batch[:size] for value in row.values]
                yield Statement(widened(sql, size) or sql, types * size, values)
                del batch[:size]


def translate(statement: Statement) -> tuple[bytes, list[int]]:
    """Return the text to prepare, with numbered parameters, and their types."""
    sql, types = statement.sql, statement.types
    parts: list[str] = []
    start = 0
    for number, mark, kind in zip(count(1), _marks_in(sql), types):
        # The server cannot always guess the type of a parameter, and a literal NULL needs none.
        parts += (sql[start:mark], " NULL " if kind == _NULL else f" ${number} ")
        start = mark + 1
    return "".join([*parts, sql[start:]]).encode(), [kind or _TEXT for kind in types]


def definition(statement: str) -> str:
    """Give a new table's columns SQLite's meanings: text sorts by its bytes, and integers have 64 bits."""
    for column in reversed(list(_COLUMN.finditer(code_of(statement)))):
        kind = 'TEXT COLLATE "C"' if column[1] == "text" else "BIGINT"
        statement = statement[: column.start(1)] + kind + statement[column.end(1) :]
    return statement


@lru_cache(maxsize=1024)
def changes_rows(sql: str) -> bool:
    """Return whether a statement may write."""
    return not code_of(sql).lstrip().startswith("select")


@lru_cache(maxsize=1024)
def is_silent(sql: str) -> bool:
    """Return whether a statement changes rows and returns none, so that nobody need wait for it."""
    code = code_of(sql).lstrip()
    return code.startswith(("insert", "update", "delete")) and not re.search(r"\breturning\b", code)


def rows_of(result: PGresult) -> list[Row]:
    """Decode a result."""
    if not result.ntuples:
        return []
    value_at = result.get_value
    columns = [(index, _LOADERS.get(result.ftype(index), bytes.decode)) for index in range(result.nfields)]
    return [
        tuple([None if (value := value_at(row, index)) is None else load(value) for index, load in columns])
        for row in range(result.ntuples)
    ]


def size_of(rows: list[Row]) -> int:
    """Return about how many bytes rows hold."""
    return sum([len(value) if type(value) is str else 8 for row in rows for value in row])


@lru_cache(maxsize=1024)
def _marks_in(sql: str) -> list[int]:
    _encode(sql)
    marks = [found.start() for found in _MARK_OR_HIDING_PLACE.finditer(sql) if found[0] == "?"]
    if len(marks) > _MAX_PARAMETERS:  # libpq's refusal cannot be told from a dropped connection.
        raise Unstorable(
            f"the statement has {len(marks):,} parameters, and the limit is {_MAX_PARAMETERS:,}: split it"
        )
    return marks


def _encode(text: str) -> bytes:
    if "\0" in text:
        raise Unstorable("a parameter cannot be stored: it holds a NUL character")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise Unstorable(f"a parameter cannot be stored: {error}") from None


_LOADERS: dict[int, Callable[[bytes], object]] = {
    _BIGINT: int,
    _INTEGER: int,
    _SMALLINT: int,
    _DOUBLE: float,
    _REAL: float,
    _BOOLEAN: lambda value: int(value == b"t"),
    _NUMERIC: lambda value: int(value) if value.lstrip(b"-").isdigit() else float(value),
}
