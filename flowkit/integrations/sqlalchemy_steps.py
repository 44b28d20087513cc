"""One step's transaction in an application's database, and the table that keeps it from being repeated.

    insert the step's key -> the action's code -> store its result -> COMMIT -> the journal -> drop the result

The key is random, and the journal has it before any code runs, so no other step has it in any journal. It is
the first thing that the transaction writes. So whoever comes second, after a crash or beside a stalled
worker, waits for the first to end, is refused by the primary key, and takes the recorded result.

A stalled worker may not have inserted the key yet. So whoever looks a step up and finds nothing leaves a
tombstone under the key, which says how often the step had been started. Only a later start can replace it.

The steps are written once, as synchronous code. For an async engine SQLAlchemy runs them in a greenlet.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.schema import CreateTable
from sqlalchemy.util import greenlet_spawn

from flowkit import Defect, step
from flowkit.errors import InDoubt
from flowkit.extending import OutsideCommit, outside_commit

MAX_LOCK_WAIT_SECONDS = 60
_PAUSES_AFTER_A_LOST_COMMIT = (0, 0.25, 1, 3)
_SECONDS_TO_FINISH_A_COMMIT = 10
_TOMBSTONE = "not committed by start "
"""With a number, it stands in place of a result. No JSON begins like this."""
TRANSACTION_ENDED = "the action ended the transaction beneath its session: use `session.rollback()`"


class StepTable:
    """The table of steps. A row has its run and its result only until the journal has recorded that."""

    def __init__(self, engine: sql.Engine, table: sql.Table, pause: Callable[[float], None]) -> None:
        self.engine = engine
        self.table = table
        self.pause = pause

    def exist(self, connection: sql.Connection) -> bool:
        return sql.inspect(connection).has_table(self.table.name, connection.schema_for_object(self.table))

    def begin(self, connection: sql.Connection) -> sql.RootTransaction:
        transaction = connection.begin()
        driver: Any = connection.connection.driver_connection
        if self.engine.name == "sqlite" and getattr(driver, "autocommit", None) is not True:
            # pysqlite begins only before a change of rows, and not at all if its isolation level is None.
            if not driver.in_transaction:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif self.engine.name == "sqlite" or connection.dialect.detect_autocommit_setting(
            connection.connection.dbapi_connection  # type: ignore[arg-type]
        ):
            raise Defect(
                "this database's engine commits each statement: give Database one without autocommit"
            )
        return transaction

    def claim(self, connection: sql.Connection, key: str, start: int, started_at: int) -> sql.Row[Any] | None:
        """Begin a transaction that holds a key for a start of its step, or else return the key's row."""
        column = self.table.c
        while row := self._insert(connection, key, started_at):
            if (shut_out := _starts_shut_out(row)) is None or shut_out >= start:
                return row
            connection.rollback()
            take_over = self.table.update().where(column.key == key, column.result == row.result)
            if self._begin_with(connection, take_over.values(result=None)):
                break
            connection.rollback()
        return None

    def find_result(self, key: str, starts: int, started_at: int) -> str | None:
        row = self.find_commit(key, starts, started_at)
        return None if row is None else _result_in(row)

    def find_commit(self, key: str, starts: int, started_at: int) -> sql.Row[Any] | None:
        """Return a step's row if it has committed, or else see that none of its starts so far ever will.

        Claiming the key waits for a commit under way.
        """
        with self.engine.connect() as connection:
            if row := self.claim(connection, key, starts + 1, started_at):
                return row if _starts_shut_out(row) is None else None
            update = self.table.update().where(self.table.c.key == key)
            connection.execute(update.values(result=f"{_TOMBSTONE}{starts}", started_at=started_at))
            connection.commit()
            return None

    def drop_result(self, key: str) -> None:
        self.change(self.table.update().where(self.table.c.key == key).values(run=None, result=None))

    def change(self, statement: sql.Executable) -> int:
        with self.engine.connect() as connection:
            count = self._begin_with(connection, statement)
            connection.commit()
            return count

    def _insert(self, connection: sql.Connection, key: str, started_at: int) -> sql.Row[Any] | None:
        """Begin a transaction that has inserted a key, or else return the row that has it."""
        insert = self.table.insert().values(key=key, started_at=started_at)
        for is_first in (True, False):
            try:
                self._begin_with(connection, insert)
                return None
            except DBAPIError as error:
                connection.rollback()
                if not self.exist(connection):
                    self._create(connection)
                elif row := connection.execute(self.table.select().where(self.table.c.key == key)).first():
                    return row
                elif not is_first or _is_locked(error):  # At first, another may just have made the table.
                    raise
                connection.rollback()
        raise Defect(f"the table {self.table.fullname} is gone as soon as it has been created")

    def _begin_with(self, connection: sql.Connection, statement: sql.Executable) -> int:
        """Begin with a statement, retrying while SQLite is locked: its own wait is too short."""
        deadline = time.monotonic() + MAX_LOCK_WAIT_SECONDS
        while True:
            try:
                self.begin(connection)
                return connection.execute(statement).rowcount
            except DBAPIError as error:
                if not _is_locked(error) or time.monotonic() > deadline or _is_interrupted():
                    raise
                connection.rollback()
                self.pause(0.01)

    def _create(self, connection: sql.Connection) -> None:
        connection.rollback()
        try:
            self._begin_with(connection, CreateTable(self.table, if_not_exists=True))
            connection.commit()
        except DBAPIError as error:
            connection.rollback()
            if not self.exist(connection):  # Otherwise another step has just created it.
                statement = " ".join(str(CreateTable(self.table).compile(self.engine)).split())
                raise Defect(
                    f"the table {self.table.fullname} could not be created ({error.orig}): have someone run "
                    f"`{statement}`, and grant SELECT, INSERT, UPDATE and DELETE on it"
                ) from None


class CommitRecords:
    """What the engine asks about a step whose outcome the journal lacks."""

    def __init__(self, rows: StepTable) -> None:
        self._rows = rows

    def find(self, key: str, starts: int, now: int) -> bytes | None:
        result = self._rows.find_result(key, starts, now)
        return None if result is None else result.encode()

    def forget(self, key: str) -> None:
        self._rows.drop_result(key)


class AsyncCommitRecords:
    """Like `CommitRecords`, for an async engine."""

    def __init__(self, records: CommitRecords) -> None:
        self._records = records

    async def find(self, key: str, starts: int, now: int) -> bytes | None:
        return await greenlet_spawn(self._records.find, key, starts, now)

    async def forget(self, key: str) -> None:
        await greenlet_spawn(self._records.forget, key)


class Attempt:
    """One run of an action's code, in one transaction."""

    def __init__(self, rows: StepTable, call: Callable[[sql.Connection, Callable[[Any], Any]], Any]) -> None:
        self._rows = rows
        self._call = call
        self._is_committing = False
        self._is_async = False

    def run(self) -> Any:
        if (outside := outside_commit()) is None:  # A test has called the bare function.
            with self._rows.engine.connect() as connection, self._rows.begin(connection):
                return self._call(connection, lambda value: value)
        key = step().idempotency_key
        result = self._write(outside, key)
        drop = partial(self._rows.drop_result, key)
        outside.once_recorded(partial(greenlet_spawn, drop) if self._is_async else drop)
        return outside.decode(result.encode())

    async def arun(self) -> Any:
        """A cancellation that comes once the commit has been sent waits to hear how that ended."""
        self._is_async = True
        task = asyncio.ensure_future(greenlet_spawn(self.run))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            if not self._is_committing:
                task.cancel()
            await asyncio.wait([task], timeout=_SECONDS_TO_FINISH_A_COMMIT)
            if task.cancel() and self._is_committing:
                raise InDoubt(_doubt_message("its commit was never answered")) from None
        return await task

    def _write(self, outside: OutsideCommit, key: str) -> str:
        try:
            with self._claimed(outside, key) as (connection, row):
                if row is not None:
                    return _result_in(row)
                return self._run_and_commit(connection, outside, key)
        except Exception:
            if not self._is_committing or (result := self._find_after_lost_commit(outside, key)) is None:
                raise
            return result

    @contextmanager
    def _claimed(
        self, outside: OutsideCommit, key: str
    ) -> Iterator[tuple[sql.Connection, sql.Row[Any] | None]]:
        has_looked, is_in_doubt = False, outside.may_have_happened
        start, started_at = outside.start_number, step().started_at
        try:
            if is_in_doubt:  # The earlier starts must stay shut out even if this one rolls back.
                self._rows.find_commit(key, start - 1, started_at)
            with self._rows.engine.connect() as connection:
                row, has_looked = self._rows.claim(connection, key, start, started_at), True
                yield connection, row
        except (Exception, asyncio.CancelledError) as error:
            if is_in_doubt and not has_looked:
                raise InDoubt(_doubt_message(f"its database could not be asked: {error!r:.200}")) from error
            raise

    def _run_and_commit(self, connection: sql.Connection, outside: OutsideCommit, key: str) -> str:
        table = self._rows.table
        sql.event.listen(connection, "commit", _refuse_commit)
        result: str = self._call(connection, outside.encode).decode()
        sql.event.remove(connection, "commit", _refuse_commit)
        update = table.update().where(table.c.key == key).values(run=step().run_id, result=result)
        if connection.execute(update).rowcount != 1:
            raise Defect(TRANSACTION_ENDED)
        if step().interrupted:
            raise TimeoutError("the step was stopped before its commit, and has written nothing")
        self._is_committing = True
        connection.commit()
        return result

    def _find_after_lost_commit(self, outside: OutsideCommit, key: str) -> str | None:
        """Return the result if the commit happened."""
        for pause in _PAUSES_AFTER_A_LOST_COMMIT:
            self._rows.pause(pause)
            with suppress(SQLAlchemyError, OSError):
                return self._rows.find_result(key, outside.start_number, step().started_at)
        raise InDoubt(_doubt_message("the connection was lost during its commit"))


def _starts_shut_out(row: sql.Row[Any]) -> int | None:
    """Return the number on a tombstone, or nothing if the row is that of a commit."""
    is_tombstone = row.result is not None and row.result.startswith(_TOMBSTONE)
    return int(row.result.removeprefix(_TOMBSTONE)) if is_tombstone else None


def _result_in(row: sql.Row[Any]) -> str:
    if _starts_shut_out(row) is not None:
        raise Defect("another worker has taken the step over from this one, which has written nothing")
    if row.result is None:
        raise InDoubt("it has committed, and its result is no longer in its database: settle it with one")
    return str(row.result)


def _doubt_message(why: str) -> str:
    return f"{why}. Settling it with a rerun is safe, and repeats no write"


def _refuse_commit(connection: sql.Connection) -> NoReturn:
    connection.invalidate()  # After a failed commit, SQLAlchemy would not roll back.
    raise Defect("the action committed the connection beneath its session: use `session.commit()`")


def _is_locked(error: DBAPIError) -> bool:
    return str(getattr(error.orig, "sqlite_errorname", "")).startswith("SQLITE_BUSY")


def _is_interrupted() -> bool:
    return outside_commit() is not None and step().interrupted
