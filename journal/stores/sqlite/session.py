"""One SQLite transaction, with APSW's errors translated into the journal's."""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any, Self

import apsw

from journal.core.statements import multi_row_insert, split_schema
from journal.core.store import FORMAT, RAISE_FORMAT, Row, Space
from journal.errors import (
    BadStatement,
    Closed,
    Damaged,
    Foreign,
    JournalError,
    LockTimeout,
    ReadOnly,
    StorageFailed,
    Unavailable,
    Unstorable,
)
from journal.stores.additions import Attachment, finding_additions, restore_additions
from journal.stores.sqlite.pool import inherited

_FAILURES = (apsw.Error, UnicodeError, OverflowError, TypeError)
_ROWS_AT_ONCE = 32


def explain(error: Exception, location: str) -> JournalError:
    match error:
        case apsw.NotADBError():
            return Foreign(f"{location} is not a journal, nor any SQLite file: check the path")
        case apsw.CorruptError() | UnicodeDecodeError():
            return Damaged(f"{location} is truncated or damaged: restore a backup, or run `journal salvage`")
        case apsw.ConnectionClosedError():
            return Closed(f"{location} has been closed: open it again")
        case apsw.BusyError() | apsw.LockedError():
            return LockTimeout(f"another program holds SQLite's lock on {location}: end its transaction")
        case apsw.ReadOnlyError():
            return ReadOnly.by_permissions(location)
        case apsw.CantOpenError() | apsw.PermissionsError():
            return Unavailable(f"{location} cannot be opened: check its permissions and its folder's")
        case apsw.FullError():
            return StorageFailed(f"the disk that holds {location} is full: free some space and try again")
        case apsw.IOError():
            return StorageFailed(f"the disk failed on {location} ({error}): check it and try again")
        case UnicodeEncodeError() | OverflowError() | TypeError() | apsw.TooBigError():
            return Unstorable(f"a parameter cannot be stored: {error}")
        case _:
            return BadStatement(str(error))


class SqliteSession:
    """Implements `Session`. `finish` is called at the end, with the topics that a commit asked to ring."""

    continuity = 0

    def __init__(
        self,
        connection: apsw.Connection,
        location: str,
        finish: Callable[[apsw.Connection, Collection[str]], None],
        check_process: Callable[[], None],
    ) -> None:
        self._connection = connection
        self._location = location
        self._finish = finish
        self._check_process = check_process
        self._topics: Collection[str] = ()
        self._rolled_back_by: JournalError | None = None

    def starting_with(self, statement: str) -> Self:
        """Run the first statement, and end the session if that fails."""
        try:
            self.execute(statement)
        except BaseException:
            self.close()
            raise
        return self

    def head(self) -> list[Row]:
        try:
            return self.execute("SELECT format, position, catalog FROM journal_head")
        except BadStatement:  # The table is gone.
            return []

    def raise_format(self) -> None:
        self.execute(RAISE_FORMAT)
        self.execute(f"PRAGMA user_version = {FORMAT}")

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        if self._rolled_back_by is not None or inherited:
            self._check()
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except _FAILURES as error:
            raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if self._rolled_back_by is not None or inherited:
            self._check()
        try:
            if isinstance(rows, list) and len(rows) >= _ROWS_AT_ONCE:
                rows = self._insert_full_batches(sql, rows)
            self._connection.executemany(sql, rows).fetchall()  # It stops at a statement's first row.
        except _FAILURES as error:
            raise self._explain(error) from error

    def scan(self, sql: str, parameters: Sequence[Any] = ()) -> Generator[Row]:
        self._check()
        try:
            with closing(self._connection.cursor()) as cursor:
                yield from cursor.execute(sql, parameters)
        except _FAILURES as error:
            raise self._explain(error) from error

    def savepoint(self, name: str) -> None:
        self.execute(f"SAVEPOINT {name}")

    def release(self, name: str) -> None:
        self.execute(f"RELEASE {name}")

    def undo(self, name: str) -> None:
        self.execute(f"ROLLBACK TO {name}")
        self.release(name)

    @contextmanager
    def replacing(self, old_schema: str, statements: Sequence[str]) -> "Iterator[SqliteSession]":
        old_statements, old = split_schema(old_schema)
        with finding_additions(self, partial(self._attachments, old), old_statements) as additions:
            for table in reversed(old):
                self.execute(f"DROP TABLE IF EXISTS {table}")
        for statement in statements:
            self.create(statement)
        yield self
        declared = self._attachments(old) if additions else []
        restore_additions(self, [each for each in additions if each not in declared], self._attach)

    def create(self, statement: str) -> None:
        # A table keyed by its own primary key is one b-tree to write in each commit, not two.
        keyed = re.match(r"(?is)create\s+table\b.*\bprimary\s+key\b.*\)$", statement)
        self.execute(f"{statement} WITHOUT ROWID" if keyed else statement)

    def columns(self, table: str) -> tuple[list[str], list[str]]:
        rows = self.execute("SELECT name, pk FROM pragma_table_info(?) ORDER BY cid", (table,))
        return [name for name, _ in rows], [name for name, rank in sorted(rows, key=lambda r: r[1]) if rank]

    def lease_time(self, local: int) -> int:
        return local

    def faults(self) -> list[str]:
        return [fault for (fault,) in self.execute("PRAGMA integrity_check(20)") if fault != "ok"]

    def space(self) -> Space:
        tables = self.execute(
            "SELECT tbl_name, sum(pgsize) FROM dbstat('main', 1) JOIN sqlite_schema USING (name) "
            "WHERE tbl_name NOT GLOB 'sqlite_*' GROUP BY tbl_name"
        )
        [(total, free)] = self.execute(
            "SELECT page_count * page_size, freelist_count * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return Space(total, free, dict(tables))

    def commit(self, topics: Collection[str]) -> None:
        self.execute("COMMIT")
        self._topics = topics

    def close(self) -> None:
        self._finish(self._connection, self._topics)

    def _attachments(self, tables: Sequence[str]) -> list[Attachment]:
        sql = (
            "SELECT type, name, sql FROM sqlite_schema WHERE type IN ('index', 'trigger') "
            "AND lower(tbl_name) = ? AND sql IS NOT NULL ORDER BY rowid"
        )
        return [
            Attachment(kind, table, name, (definition,))
            for table in tables
            for kind, name, definition in self.execute(sql, (table,))
        ]

    def _attach(self, addition: Attachment) -> None:
        # Otherwise SQLite takes the quoted name of a column that is gone for a string.
        allowed_strings = self._connection.config(apsw.SQLITE_DBCONFIG_DQS_DDL, -1)
        self._connection.config(apsw.SQLITE_DBCONFIG_DQS_DDL, 0)
        try:
            for statement in addition.statements:
                self.execute(statement)
        finally:
            self._connection.config(apsw.SQLITE_DBCONFIG_DQS_DDL, allowed_strings)
        if addition.kind == "trigger":
            self._compile_triggers(addition.table)

    def _compile_triggers(self, table: str) -> None:
        """Raise if a trigger names a missing column. SQLite checks that only when it compiles a write."""
        changes = ", ".join(f'"{column}" = NULL' for column in self.columns(table)[0])
        writes = (
            f"INSERT INTO {table} DEFAULT VALUES",
            f"UPDATE {table} SET {changes}",
            f"DELETE FROM {table}",
        )
        try:
            for write in writes:
                self._connection.execute(f"EXPLAIN {write}", can_cache=False).fetchall()
        except _FAILURES as error:
            raise self._explain(error) from error

    def _insert_full_batches(self, sql: str, rows: list[Sequence[Any]]) -> list[Sequence[Any]]:
        """Insert many rows with each statement, which spares opening the tables for each. Return the rest."""
        wide = multi_row_insert(sql, _ROWS_AT_ONCE)
        if wide is None or set(map(len, rows)) != {sql.count("?")}:
            return rows
        whole = len(rows) - len(rows) % _ROWS_AT_ONCE
        batches = (rows[at : at + _ROWS_AT_ONCE] for at in range(0, whole, _ROWS_AT_ONCE))
        self._connection.executemany(wide, (tuple(chain.from_iterable(batch)) for batch in batches))
        return rows[whole:]

    def _check(self) -> None:
        self._check_process()
        if self._rolled_back_by is not None:
            raise self._rolled_back_by

    def _explain(self, error: Exception) -> JournalError:
        explained = explain(error, self._location)
        # SQLite may answer a failing disk by rolling back. Each later statement would then commit alone.
        if isinstance(explained, StorageFailed) and not self._connection.in_transaction:
            self._rolled_back_by = explained
        return explained


def open_scratch() -> SqliteSession:
    """Begin a transaction on a private database, which spills to a temporary file and is gone at the end."""
    session = SqliteSession(
        apsw.Connection(""), "a temporary file", lambda connection, _: connection.close(True), lambda: None
    )
    return session.starting_with("BEGIN")
