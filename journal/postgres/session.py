"""A PostgreSQL transaction that behaves, to the journal, as a SQLite one does."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count

from journal.errors import JournalError
from journal.postgres.conversation import Conversation
from journal.postgres.dialect import Statement, bind, bind_many, changes_rows, definition, is_silent, size_of
from journal.sqlite.session import open_scratch
from journal.statements import split_schema
from journal.store import Row, Session, Space

READING = Statement("SAVEPOINT reading")
"""Ends a reader's opening. To the server, one failed query would otherwise spoil the whole snapshot."""

_FEW_ROWS = 32
_MOST_ROWS = 1024
_FETCH_BYTES = 4 << 20

_NOTHING = Statement("SELECT")
_OURS = "relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())"


class PostgresSession:
    """Without `commit` it only reads. `finish` is called once, at the end."""

    def __init__(
        self,
        conversation: Conversation,
        continuity: int,
        commit: Callable[[Conversation, bool, Collection[str]], None] | None = None,
        finish: Callable[[], None] | None = None,
    ) -> None:
        self.continuity = continuity
        self._conversation = conversation
        self._commit = commit
        self._finish = finish
        self._wrote = False
        self._unconfirmed = False
        """Whether a statement may have failed without the caller's knowledge."""
        self._failures = 0
        self._cursors = count()

    def head(self) -> list[Row]:
        return self._conversation.greeting.head

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        statement = bind(sql, parameters)
        if self._commit is not None and is_silent(sql):
            self._write(statement)
            return []
        self._wrote = self._wrote or changes_rows(sql)
        return self._ask(statement)

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        for statement in bind_many(sql, rows):
            self._write(statement)

    def scan(self, sql: str, parameters: Sequence[object] = ()) -> Generator[Row]:
        # Most scans are short, and a cursor is planned anew each time.
        rows = self._ask(bind(f"SELECT * FROM ({sql}) AS scanned LIMIT {_FEW_ROWS}", parameters))
        if len(rows) < _FEW_ROWS:
            yield from rows
            return
        cursor, failures = f"scan_{next(self._cursors)}", self._failures
        self._conversation.forgo_resuming()
        self._conversation.tell(
            bind(f"DECLARE {cursor} NO SCROLL CURSOR FOR {sql}", parameters, recurs=False)
        )
        try:
            while rows:
                fitting = len(rows) * _FETCH_BYTES // (size_of(rows) + 1)
                size = max(1, min(_MOST_ROWS, 8 * len(rows), fitting))
                rows = self._ask(Statement(f"FETCH {size} FROM {cursor}", recurs=False))
                yield from rows
                if len(rows) < size:
                    break
        finally:
            if failures == self._failures:  # A failure has closed it already.
                self._conversation.tell(Statement(f"CLOSE {cursor}", recurs=False))

    def savepoint(self, name: str) -> None:
        if self._unconfirmed:
            self._ask(_NOTHING)
        self._conversation.tell(Statement(f"SAVEPOINT {name}"))

    def release(self, name: str) -> None:
        (self._ask if self._unconfirmed else self._conversation.tell)(Statement(f"RELEASE {name}"))

    def undo(self, name: str) -> None:
        try:
            self._ask(Statement(f"ROLLBACK TO {name}"))
        except JournalError:  # It may only have been skipped, behind a waiting statement that failed.
            self._ask(Statement(f"ROLLBACK TO {name}"))
        self.release(name)

    def create(self, statement: str) -> None:
        self._wrote = True
        self._ask(Statement(definition(statement), recurs=False))

    @contextmanager
    def replacing(self, old: Iterable[str], statements: Sequence[str]) -> Iterator[Session]:
        # Replaying here would cost a round trip for each query, and quadratic time for a row that
        # changes with every event, since the server keeps each version until the transaction ends.
        with closing(open_scratch()) as scratch:
            for statement in statements:
                scratch.create(statement)
            yield scratch
            for table in old:
                # A new table looks empty to an older snapshot. Readers lock the head before they take theirs.
                self._write(Statement("LOCK journal_head IN ACCESS EXCLUSIVE MODE"))
                self._write(Statement(f'DROP TABLE IF EXISTS "{table}"', recurs=False))
            for statement in statements:
                self.create(statement)
            self._conversation.tables_changed()
            for table in split_schema(";".join(statements))[1]:
                marks = ", ".join("?" * len(scratch.columns(table)[0]))
                with closing(scratch.scan(f"SELECT * FROM {table}")) as rows:
                    self.execute_many(f'INSERT INTO "{table}" VALUES ({marks})', rows)
            self._ask(_NOTHING)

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
        return self._conversation.greeting.server_time

    def faults(self) -> list[str]:
        sql = (
            f"SELECT relname FROM pg_class JOIN pg_index ON indexrelid = oid WHERE {_OURS} AND NOT indisvalid"
        )
        return [f"the index {name} is not valid" for (name,) in self.execute(sql)]

    def space(self) -> Space:
        rows = self.execute(
            "SELECT relname, pg_total_relation_size(oid), pg_stat_get_live_tuples(oid), "
            f"pg_stat_get_dead_tuples(oid) FROM pg_class WHERE {_OURS} AND relkind = 'r'"
        )
        tables = {name: size for name, size, _, _ in rows}
        free = sum(size * dead // (live + dead) for _, size, live, dead in rows if dead)
        return Space(sum(tables.values()), free, tables)

    def commit(self, topics: Collection[str]) -> None:
        assert self._commit is not None
        self._commit(self._conversation, self._wrote, topics)

    def close(self) -> None:
        finish, self._finish = self._finish, None
        try:
            self._conversation.close()
        finally:
            if finish is not None:
                finish()

    def _write(self, statement: Statement) -> None:
        self._wrote = self._unconfirmed = True
        self._conversation.tell(statement)

    def _ask(self, statement: Statement) -> list[Row]:
        self._unconfirmed = True
        try:
            rows = self._conversation.ask(statement)
        except JournalError:
            self._failures += 1
            if self._commit is None:
                self._conversation.tell(Statement("ROLLBACK TO reading"))
            raise
        self._unconfirmed = False
        return rows
