"""A PostgreSQL transaction that behaves, to the journal, as a SQLite one does."""

import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count

from journal.core.statements import split_schema
from journal.core.store import RAISE_FORMAT, Row, Session, Space
from journal.errors import JournalError, StorageFailed
from journal.stores.additions import Attachment, finding_additions, restore_additions
from journal.stores.postgres import tables
from journal.stores.postgres.connection import Connection
from journal.stores.postgres.dialect import (
    Statement,
    bind,
    bind_many,
    changes_rows,
    is_write_without_rows,
    with_size_padding,
    with_sqlite_types,
)
from journal.stores.postgres.pool import BEGIN_WRITE, Pool
from journal.stores.postgres.resumable import ResumableTransaction, StartState
from journal.stores.postgres.tables import IN_OUR_SCHEMA

READ_SAVEPOINT = Statement("SAVEPOINT reading")
"""A reader returns to this savepoint after a failed query, which would otherwise abort its snapshot."""

_FEW_ROWS = 64
_ROWS_PER_FETCH = 1024
_WRITES_BETWEEN_CLEANUPS = 1000

_EMPTY_QUERY = Statement("SELECT")
_MAY_USE_TEMPORARY = "has_database_privilege(current_database(), 'TEMPORARY') AND NOT pg_is_in_recovery()"


class PostgresSession:
    """A session, which is read-only unless `commit` is given. `finish` is called once, when it closes."""

    def __init__(
        self,
        pool: Pool,
        transaction: ResumableTransaction,
        commit: Callable[[ResumableTransaction, bool, Collection[str]], None] | None = None,
        finish: Callable[[], None] | None = None,
    ) -> None:
        self.continuity = transaction.start_state.continuity
        self._pool = pool
        self._transaction = transaction
        self._commit = commit
        self._finish = finish
        self._wrote = False
        self._unconfirmed = False
        """Whether a statement may have failed without the caller's knowledge."""
        self._failures = 0
        self._cursors = count()
        self._temporary: list[str] | None = None
        """While new tables are temporary ones, their names."""
        self._temporary_writes = 0

    def head(self) -> list[Row]:
        return self._transaction.start_state.head

    def raise_format(self) -> None:
        self.execute(RAISE_FORMAT)

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        statement = bind(sql, parameters)
        self._remove_dead_rows_if_due()
        if self._commit is not None and is_write_without_rows(sql):
            self._write(statement)
            return []
        self._wrote = self._wrote or changes_rows(sql)
        return self._query(statement)

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        for statement in bind_many(sql, rows):
            self._remove_dead_rows_if_due()
            self._write(statement)

    def scan(self, sql: str, parameters: Sequence[object] = ()) -> Generator[Row]:
        # Most scans are short, and a cursor is planned anew each time.
        rows = self._query(bind(f"{with_size_padding(sql)} LIMIT {_FEW_ROWS}", parameters))
        if len(rows) < _FEW_ROWS:
            yield from (row[1:] for row in rows if not row[0])
            return
        cursor, failures = f"scan_{next(self._cursors)}", self._failures
        self._transaction.stop_recording()
        self._transaction.queue(
            bind(f"DECLARE {cursor} NO SCROLL CURSOR FOR {with_size_padding(sql)}", parameters, recurs=False)
        )
        try:
            while True:
                rows = self._query(Statement(f"FETCH {_ROWS_PER_FETCH} FROM {cursor}", recurs=False))
                yield from (row[1:] for row in rows if not row[0])
                if len(rows) < _ROWS_PER_FETCH:
                    break
        finally:
            if failures == self._failures:  # A failure has closed it already.
                self._transaction.queue(Statement(f"CLOSE {cursor}", recurs=False))

    def savepoint(self, name: str) -> None:
        if self._unconfirmed:
            self._query(_EMPTY_QUERY)
        self._transaction.queue(Statement(f"SAVEPOINT {name}"))

    def release(self, name: str) -> None:
        (self._query if self._unconfirmed else self._transaction.queue)(Statement(f"RELEASE {name}"))

    def undo(self, name: str) -> None:
        try:
            self._query(Statement(f"ROLLBACK TO {name}"))
        except JournalError:  # The server skips it if a queued statement before it has failed.
            self._query(Statement(f"ROLLBACK TO {name}"))
        self.release(name)

    def create(self, statement: str) -> None:
        self._wrote = True
        self._query(Statement(with_sqlite_types(statement), recurs=False))
        if (table := tables.created_by(statement)) and self._temporary is not None:
            self._temporary.append(table)
        elif table:
            self._queue_ddl(*tables.missing_identities(self, table))

    @contextmanager
    def replacing(self, old_schema: str, statements: Sequence[str]) -> Iterator[Session]:
        """Fill temporary tables and copy them in, so that readers wait only for the copy.

        A role that may make none fills the real tables, and readers wait for that.
        """
        schema = self._pool.address.schema
        new = [table for table in map(tables.created_by, statements) if table]
        [(is_staged,)] = self.execute(f"SELECT {_MAY_USE_TEMPORARY} AND min(position) > 0 FROM events")
        if is_staged:
            self._queue_ddl(f'SET LOCAL search_path = pg_temp, "{schema}"')
            self._temporary = []
            try:
                self._create_all(statements)
                yield self
            finally:
                self._temporary = None
            self._queue_ddl(f'SET LOCAL search_path = "{schema}", pg_temp')
        access = {table: tables.access_to(self, table) for table in new}
        # A table can be neither dropped nor altered while the check of one of its constraints is deferred.
        self._queue_ddl("SET CONSTRAINTS ALL IMMEDIATE")
        additions = self._recreate(old_schema, statements)
        # Subscribers must get the new rows, and triggers must not fire for them.
        restore_additions(self, [each for each in additions if each.kind in tables.REPLICATION], self._attach)
        if new:  # A subscriber hears nothing of the drop, and would be sent rows that it has already.
            self._queue_ddl(f"TRUNCATE {', '.join(new)}")
        if is_staged:
            self._queue_ddl(*(f"INSERT INTO {table} TABLE pg_temp.{table}" for table in new))
            self._queue_ddl(*(f"DROP TABLE pg_temp.{table}" for table in reversed(new)))
        else:
            self._queue_ddl("SET CONSTRAINTS ALL DEFERRED")
            yield self
            self._queue_ddl("SET CONSTRAINTS ALL IMMEDIATE")
        restore_additions(
            self, [each for each in additions if each.kind not in tables.REPLICATION], self._attach
        )
        for table, grants in access.items():
            columns = [None, *self.columns(table)[0]]
            self._queue_ddl(*(sql for column, sql in grants if column in columns))
        self._query(Statement("SET CONSTRAINTS ALL DEFERRED"))

    def scratch(self) -> Session | None:
        def begin(connection: Connection, deadline: float) -> StartState:
            connection.execute(self._pool.configured(connection, BEGIN_WRITE), timeout=0)
            return StartState([], 0, 0)

        if not self.execute(f"SELECT {_MAY_USE_TEMPORARY}")[0][0]:
            return None
        try:
            transaction = ResumableTransaction(self._pool, begin, time.monotonic())
        except StorageFailed:  # We may be holding the only connection that a pooler has.
            return None
        transaction.tables_changed()
        scratch = PostgresSession(self._pool, transaction, commit=lambda *_: None)
        scratch._queue_ddl("SET LOCAL search_path = pg_temp")
        scratch._temporary = []
        return scratch

    def columns(self, table: str) -> tuple[list[str], list[str]]:
        rows = self.execute(
            "SELECT attname, array_position(conkey, attnum) FROM pg_attribute "
            "LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p' "
            "WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            (table,),
        )
        key = sorted((rank, name) for name, rank in rows if rank)
        return [name for name, _ in rows], [name for _, name in key]

    def lease_time(self, local: int) -> int:
        return self._transaction.start_state.server_time

    def faults(self) -> list[str]:
        sql = f"SELECT relname FROM pg_class JOIN pg_index ON indexrelid = oid WHERE {IN_OUR_SCHEMA}"
        return [f"the index {name} is not valid" for (name,) in self.execute(f"{sql} AND NOT indisvalid")]

    def space(self) -> Space:
        rows = self.execute(
            "SELECT relname, pg_total_relation_size(oid), pg_stat_get_live_tuples(oid), "
            f"pg_stat_get_dead_tuples(oid) FROM pg_class WHERE {IN_OUR_SCHEMA} AND relkind = 'r'"
        )
        sizes = {name: size for name, size, _, _ in rows}
        free = sum(size * dead // (live + dead) for _, size, live, dead in rows if dead)
        return Space(sum(sizes.values()), free, sizes)

    def commit(self, topics: Collection[str]) -> None:
        assert self._commit is not None
        self._commit(self._transaction, self._wrote, topics)

    def close(self) -> None:
        finish, self._finish = self._finish, None
        try:
            self._transaction.close()
        finally:
            if finish is not None:
                finish()

    def _recreate(self, old_schema: str, statements: Sequence[str]) -> list[Attachment]:
        """Replace the old tables with empty new ones. Return what had been added to the old ones."""
        old_statements, old = split_schema(old_schema)
        list_attachments = partial(tables.attachments, self, old)
        with finding_additions(self, list_attachments, old_statements) as additions:
            for table in reversed(old):
                # A new table looks empty to an older snapshot. Readers lock the head before they take theirs.
                self._queue_ddl(
                    "LOCK journal_head", f"DROP TABLE IF EXISTS {self._pool.address.table(table)}"
                )
        self._create_all(statements)
        declared = list_attachments() if additions else []
        return [each for each in additions if each not in declared]

    def _attach(self, addition: Attachment) -> None:
        for sql in addition.statements:
            self._query(Statement(sql, recurs=False))

    def _create_all(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.create(statement)
        self._transaction.tables_changed()

    def _remove_dead_rows_if_due(self) -> None:
        if self._temporary:
            self._temporary_writes += 1
            if self._temporary_writes % _WRITES_BETWEEN_CLEANUPS == 0:
                tables.remove_dead_rows(self, self._temporary)

    def _queue_ddl(self, *statements: str) -> None:
        for sql in statements:
            self._write(Statement(sql, recurs=False))

    def _write(self, statement: Statement) -> None:
        self._wrote = self._unconfirmed = True
        self._transaction.queue(statement)

    def _query(self, statement: Statement) -> list[Row]:
        self._unconfirmed = True
        try:
            rows = self._transaction.execute(statement)
        except JournalError:
            self._failures += 1
            if self._commit is None:
                self._transaction.queue(Statement("ROLLBACK TO reading"))
            raise
        self._unconfirmed = False
        return rows
