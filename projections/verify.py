"""The doctor: checks the log, replays it into a scratch journal, and compares every table."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import msgspec

from journal import Journal, Transaction
from journal.catalog import Definition, Entry
from journal.errors import Damaged
from journal.store import Row
from projections.projection import Projection

MAX_PROBLEMS = 100
"""How many problems are listed for the log, and for each table."""


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something stored that is not what was written, or does not follow from it."""

    message: str
    position: int | None = None
    table: str | None = None
    key: dict[str, Any] | None = None

    def __str__(self) -> str:
        return self.message


class Report(msgspec.Struct, frozen=True):
    """What the doctor found."""

    position: int
    checked: list[str]
    unchecked: dict[str, str]
    """Projections that could not be compared, each with the reason."""
    problems: list[Problem]

    @property
    def clean(self) -> bool:
        """Whether everything that was checked is right."""
        return not self.problems


def verify(journal: Journal, projections: Iterable[Projection] = ()) -> Report:
    """Check one snapshot of a journal against its own log. The journal is only read."""
    given = {projection.name: projection for projection in projections}
    checked: list[str] = []
    unchecked: dict[str, str] = {}
    problems: list[Problem] = []
    with journal.read() as tx:
        try:
            problems += [Problem(f"the database is damaged: {fault}") for fault in tx.session.faults()]
            problems += islice(check_log(tx), MAX_PROBLEMS)
            log_is_sound = not problems
            for name, entry in tx.catalog().items():
                obstacle = _obstacle(given.get(name), entry) if log_is_sound else "the log is damaged"
                if obstacle:
                    unchecked[name] = obstacle
                else:
                    problems += _check_projection(tx, given[name], entry)
                    checked.append(name)
        except Damaged as error:
            problems.append(Problem(str(error)))
        return Report(tx.position, checked, unchecked, problems)


def check_log(tx: Transaction, *, through: int | None = None) -> Iterator[Problem]:
    """Yield each event that is changed or missing, in order."""
    expected = 1
    for envelope in tx.envelopes(through=through):
        if envelope.position > expected:
            yield _missing(expected, envelope.position - 1)
        if envelope.position > tx.position:
            yield Problem(f"the event at position {envelope.position} was never committed", envelope.position)
        elif not envelope.intact:
            yield Problem(f"the event at position {envelope.position} was changed", envelope.position)
        expected = envelope.position + 1
    last = tx.position if through is None else through
    if expected <= last:
        yield _missing(expected, last)


def _missing(first: int, last: int) -> Problem:
    which = f"event at position {first} is" if first == last else f"events at positions {first} to {last} are"
    return Problem(f"the {which} missing", first)


def _obstacle(projection: Projection | None, entry: Entry) -> str | None:
    if projection is None:
        return "its code was not given"
    if (entry.version, entry.definition) != (projection.version, Definition.of(projection)):
        return f"the journal holds version {entry.version}, which is not the code given"
    return None


def _check_projection(tx: Transaction, projection: Projection, entry: Entry) -> list[Problem]:
    import tempfile  # Slow to import, and only the doctor needs it.

    through = None if entry.missed_from is None else entry.missed_from - 1
    tags = entry.definition.tags
    with (
        tempfile.TemporaryDirectory(prefix="journal-doctor-") as folder,
        Journal(Path(folder, "scratch"), projections=[projection], durability="normal") as scratch,
    ):
        with scratch.write() as writing:
            writing.restore(envelope for envelope in tx.envelopes(through=through) if envelope.type in tags)
        problems: list[Problem] = []
        with scratch.read() as replayed:
            for table in projection.tables:
                problems += islice(_compare_table(table, tx, replayed), MAX_PROBLEMS)
        return problems


def _compare_table(table: str, live: Transaction, replayed: Transaction) -> Iterator[Problem]:
    """Merge both sides in key order, so that memory stays flat."""
    columns, key_columns = replayed.session.columns(table)
    if live.session.columns(table)[0] != columns:
        yield Problem(f"table {table} is missing or has other columns than its schema", table=table)
        return
    key_columns = key_columns or columns
    key_indexes = [columns.index(column) for column in key_columns]
    order = ", ".join(f'"{column}" NULLS FIRST' for column in key_columns)
    query = f"SELECT * FROM {table} ORDER BY {order}"

    def rank(row: Row) -> list[tuple[int, Any]]:
        return [_rank(row[index]) for index in key_indexes]

    def problem(row: Row, fault: str) -> Problem:
        key = {columns[index]: row[index] for index in key_indexes}
        shown = ", ".join(f"{column}={brief(value)}" for column, value in key.items())
        return Problem(f"table {table}, row {shown}: {fault}", table=table, key=key)

    with closing(live.session.scan(query)) as found_rows, closing(replayed.session.scan(query)) as right_rows:
        found, right = next(found_rows, None), next(right_rows, None)
        while found is not None or right is not None:
            if found is not None and (right is None or (found != right and rank(found) < rank(right))):
                yield problem(found, "no event accounts for it")
                found = next(found_rows, None)
            elif right is not None and (found is None or (found != right and rank(right) < rank(found))):
                yield problem(right, "it is missing")
                right = next(right_rows, None)
            elif found is not None and right is not None:
                if found != right:
                    yield problem(found, _differences(columns, found, right))
                found, right = next(found_rows, None), next(right_rows, None)


def _rank(value: object) -> tuple[int, Any]:
    """Order values of mixed types as SQLite does: a damaged column may hold any."""
    return (
        0 if value is None else 2 if isinstance(value, str) else 3 if isinstance(value, bytes) else 1,
        value,
    )


def _differences(columns: list[str], found: Row, right: Row) -> str:
    return "; ".join(
        f"{column} is {brief(value)}, and replay gives {brief(expected)}"
        for column, value, expected in zip(columns, found, right, strict=True)
        if value != expected
    )
