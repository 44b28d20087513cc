"""The doctor: checks the log, replays it into scratch tables, and compares every table."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from reprlib import repr as brief
from typing import Any

import msgspec

from journal import Journal, Transaction
from journal.core.catalog import STALE, Definition, Entry
from journal.core.store import Row, ServerSession, Session
from journal.core.tables import Projector, apply_records
from journal.errors import BadStatement, Damaged, NestedTransaction, StorageFailed, TooNew
from journal.maintenance.checking import Problem, check_log
from journal.maintenance.progress import Progress, silently, tracked

MAX_PROBLEMS = 100
"""How many problems are listed for the log, and for each table."""

_TYPE_ORDER = {type(None): 0, str: 2, bytes: 3}  # Numbers are 1.
_NO_SCRATCH = (
    "it must be checked on the primary server, with a second connection and the right to make temporary "
    "tables. A replay in SQLite, whose SQL differs, disagrees with it"
)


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


def verify(
    journal: Journal, *, projections: Iterable[Projector] = (), progress: Progress = silently
) -> Report:
    """Check one snapshot of a journal against its own log, with these projections and the attached ones."""
    from journal.stores.sqlite.session import open_scratch  # APSW is slow to import.

    given = {projection.name: projection for projection in (*journal.projections, *projections)}
    checked: list[str] = []
    unchecked: dict[str, str] = {}
    with journal.read() as tx:
        problems = _first_problems(check_log(tx, progress), "the log")
        log_is_intact = not problems
        problems += _first_problems(_check_database(tx), "the database")
        for name, entry in tx.catalog().items():
            reason = _why_unchecked(given.get(name), entry) if log_is_intact else "the log is damaged"
            if reason:
                unchecked[name] = reason
                continue
            server = tx.session if isinstance(tx.session, ServerSession) else None
            on_server = server.scratch() if server else None
            with closing(on_server or open_scratch()) as scratch:
                found = _check_projection(tx, scratch, given[name], entry, progress)
            if found and server and not on_server:
                unchecked[name] = f"{_NO_SCRATCH}: {found[0]}"
            else:
                problems += found
                checked.append(name)
        return Report(tx.position, checked, unchecked, problems)


def _first_problems(found: Iterator[Problem], subject: str, table: str | None = None) -> list[Problem]:
    """Return the first problems that a check finds. If the check itself fails, that is one more."""
    problems: list[Problem] = []
    try:
        problems.extend(islice(found, MAX_PROBLEMS))
    except (Damaged, BadStatement) as error:
        problems.append(Problem(f"{subject} cannot be read: {error}", table=table))
    return problems


def _check_database(tx: Transaction) -> Iterator[Problem]:
    for fault in tx.session.faults():
        yield Problem(f"the database is damaged: {fault}")


def _why_unchecked(projection: Projector | None, entry: Entry) -> str | None:
    if projection is None:
        return "its code was not given"
    if (entry.version, entry.definition) != (projection.version, Definition.of(projection)):
        return f"the journal holds version {entry.version}, which is not the code given"
    if entry.missed_from == STALE:
        return "it is waiting to be rebuilt after a prune"
    return None


def _check_projection(
    tx: Transaction, scratch: Session, projection: Projector, entry: Entry, progress: Progress
) -> list[Problem]:
    last = tx.position if entry.missed_from is None else entry.missed_from - 1
    records = tx.events(through=last, types=projection.handlers)
    try:
        for statement in projection.statements:
            scratch.create(statement)
        apply_records(scratch, projection, tracked(records, f"checking {projection.name}", last, progress))
        scratch.execute("SELECT 1")  # A server reports a write that failed only with the next query.
    except (NestedTransaction, StorageFailed, TooNew):
        raise  # These do not mean that the journal is damaged.
    except Exception as error:
        where = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
        return [Problem(f"projection {projection.name!r} cannot be replayed: {error!r}{where}")]
    return [
        problem
        for table in projection.tables
        for problem in _first_problems(_compare_table(table, tx.session, scratch), f"table {table}", table)
    ]


def _compare_table(table: str, live: Session, replayed: Session) -> Iterator[Problem]:
    """Merge both sides in key order, so that memory stays flat."""
    columns, key_columns = replayed.columns(table)
    if live.columns(table)[0] != columns:
        yield Problem(f"table {table} is missing or has other columns than its schema", table=table)
        return
    key_columns = key_columns or columns
    key_indexes = [columns.index(column) for column in key_columns]
    order = ", ".join(f'"{column}" NULLS FIRST' for column in key_columns)
    query = f"SELECT * FROM {table} ORDER BY {order}"

    def rank(row: Row) -> list[tuple[int, Any]]:
        """Order values of mixed types as SQLite does: a damaged column may hold any."""
        return [(_TYPE_ORDER.get(type(row[index]), 1), row[index]) for index in key_indexes]

    def problem(row: Row, fault: str) -> Problem:
        key = {columns[index]: row[index] for index in key_indexes}
        shown = ", ".join(f"{column}={brief(value)}" for column, value in key.items())
        return Problem(f"table {table}, row {shown}: {fault}", table=table, key=key)

    with closing(live.scan(query)) as found_rows, closing(replayed.scan(query)) as right_rows:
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


def _differences(columns: list[str], found: Row, right: Row) -> str:
    return "; ".join(
        f"{column} is {brief(value)}, and replay gives {brief(expected)}"
        for column, value, expected in zip(columns, found, right, strict=True)
        if value != expected
    )
