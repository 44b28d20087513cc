"""Transactions on a file, with the checks that its files are still the ones that were opened."""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, TypeVar

import apsw

from journal.core.store import Row
from journal.errors import Displaced
from journal.stores.sqlite.open_files import OpenFiles
from journal.stores.sqlite.pool import Pool
from journal.stores.sqlite.session import SqliteSession, explain

T = TypeVar("T")

_LOST_LOG = (
    "it was copied or moved without its -wal file, so it may lack its latest commits: "
    "put that file beside it, or take it as it is with `journal backup`"
)


class FileSession(SqliteSession):
    """A transaction whose commit returns only if whoever next opens the journal will find it."""

    def __init__(
        self,
        connection: apsw.Connection,
        location: str,
        finish: Callable[[apsw.Connection, Collection[str]], None],
        pool: Pool,
        files: OpenFiles,
    ) -> None:
        super().__init__(connection, location, finish, pool.check_process)
        self._pool = pool
        self._files = files

    def faults(self) -> list[str]:
        return [_LOST_LOG, *super().faults()] if self._files.has_lost_log else super().faults()

    def commit(self, topics: Collection[str]) -> None:
        self._write_checked(super().commit, topics)

    def compact(self) -> None:
        """Rewrite the database without its free space. No transaction may be open."""
        self._write_checked(self.execute, "VACUUM")

    def empty_log(self) -> bool:
        """Move all of the log into the database file, unless readers prevent it. Say whether it is empty."""
        try:
            return self._files.wal is None or self._files.wal.empty(self._connection)
        except apsw.Error as error:
            raise explain(error, self._location) from error
        except Displaced as error:
            self._pool.close_as_displaced(error)
            raise

    def _write_checked(self, write: Callable[[T], object], argument: T) -> None:
        self._check()
        try:
            if (wal := self._files.wal) is not None:
                wal.check_contents(wal.check_names())
                write(argument)
                wal.after_commit(self._connection)
            else:
                self._files.check_names()
                write(argument)
                self._files.check_names()
        except Displaced as error:
            self._pool.close_as_displaced(error)
            raise


class SessionWithoutLog(FileSession):
    """Reads the database file without its log, for a user who may not write. SQLite takes no lock then."""

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            return super().execute(sql, parameters)
        finally:
            self._files.check_unchanged(self._connection)

    def scan(self, sql: str, parameters: Sequence[Any] = ()) -> Generator[Row]:
        try:
            yield from super().scan(sql, parameters)
        finally:
            self._files.check_unchanged(self._connection)
