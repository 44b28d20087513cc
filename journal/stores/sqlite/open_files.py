"""What one process holds on a journal's files, so that nothing else that it does can harm them.

SQLite takes POSIX locks, which belong to the process. They all vanish when it closes any descriptor of
the file, as a step does that zips its own folder, and they do not hold against a second copy of SQLite
in the process, such as Python's `sqlite3`. So for each of them that matters we hold a second lock, of
a kind that has neither fault:

- from the first connection to the last, the locks that keep the log and its index in place (`Wal`);
- through each read, a `SnapshotLock`, and through each write, the `WriteLock`.

Closing our own descriptors would drop SQLite's locks too. So all connections to one file share one
`OpenFiles`, which closes them only after the last connection.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import apsw

from journal.common import forks
from journal.common.forks import PrivateFile
from journal.common.journal_files import HEADER_BYTES, Header, open_here
from journal.errors import Displaced, Unavailable
from journal.stores.sqlite import layout, ranges
from journal.stores.sqlite.transaction_locks import WriteLock, wait_for
from journal.stores.sqlite.wal import Wal, check_name

# Locks belong to the process, so this registry is global.
_open: "weakref.WeakValueDictionary[tuple[int, int, Path, bool], OpenFiles]" = weakref.WeakValueDictionary()


def is_writable(path: Path) -> bool:
    """Whether we may write a file and its folder. Even root respects a file that nobody may write."""
    return bool(path.stat().st_mode & 0o222) and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def open_files(path: Path) -> "OpenFiles":
    """Return this process's `OpenFiles` for the file that is now at a resolved path."""
    status, writable = path.stat(), is_writable(path)
    with forks.not_forking:
        fresh = OpenFiles(path, status, writable)
        return _open.setdefault((status.st_dev, status.st_ino, path, writable), fresh)


class OpenFiles(forks.ForkAware):
    """Opens and closes the connections to one database file, and keeps its descriptors meanwhile."""

    def __init__(self, path: Path, status: os.stat_result, writable: bool) -> None:
        self._path = path
        self._status = status
        self.is_writable = writable
        self._start_afresh()
        forks.register(self)

    def _start_afresh(self) -> None:
        self._connections = 0
        self._mutex = threading.RLock()
        self._database: PrivateFile
        self.write_lock: WriteLock
        self.wal: Wal | None = None
        """Once it is set, it stays until the last connection closes."""
        self._without_log: dict[apsw.Connection, os.stat_result] = {}
        self.has_lost_log = False
        """Whether the file was parted from a log that held commits."""

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            open_here.pop(self, None)
            self._start_afresh()

    @property
    def may_reuse_connections(self) -> bool:
        """Whether connections may be kept. Otherwise each transaction's new one looks for a log afresh."""
        return self.is_writable and self.wal is not None

    def connect(
        self, open: Callable[[str], apsw.Connection], settings: str, timeout: float, *, read_only: bool
    ) -> apsw.Connection:
        """Call `open` with the file's URI, run `settings` on the connection, and take the log's locks."""
        with self._mutex:
            self.check_names()
            if not self._connections:
                flags = os.O_RDWR | os.O_APPEND if self.is_writable else os.O_RDONLY
                self._database = PrivateFile(str(self._path), flags)
                self.write_lock = WriteLock(self._database)
                open_here[self] = self._status.st_dev, self._status.st_ino
            self._connections += 1
            connection = None
            try:
                wait_for(lambda: ranges.lock(self._database, layout.IN_USE), timeout, self._path)
                if not self.is_writable and (status := self._lock_without_log(timeout)):
                    connection = open(f"{self._path.as_uri()}?mode=ro&immutable=1")
                    self._without_log[connection] = status
                else:
                    connection = open(self._uri(read_only))
                if self.wal is None:
                    take = partial(
                        ranges.lock, self._database, layout.OPENING_LOG, exclusive=self.is_writable
                    )
                    wait_for(take, timeout, self._path)
                try:
                    self._set_up(connection, settings, read_only)
                finally:
                    ranges.unlock(self._database, layout.OPENING_LOG)
            except BaseException:
                self._close(connection)
                raise
            return connection

    def disconnect(self, connection: apsw.Connection) -> None:
        """Close a connection. The last one of the last process copies the log into the database file."""
        with self._mutex:
            try:
                if self.wal is not None and self.is_writable:
                    self.wal.before_disconnect(connection, is_last=self._connections == 1)
            finally:
                self._close(connection)

    def check_names(self) -> None:
        """Raise `Displaced` unless each file that we have open is still where others will look for it."""
        with self._mutex:  # Otherwise the last connection might be closing, and rightly removing the log.
            if self.wal is not None:
                self.wal.check_names()
            else:
                check_name(str(self._path), self._status.st_ino)

    def reads_without_log(self, connection: apsw.Connection) -> bool:
        return connection in self._without_log

    def check_unchanged(self, connection: apsw.Connection) -> None:
        """Raise if a writer who does not know our locks has changed the file under a reader without a log."""
        if (before := self._without_log.get(connection)) is None:
            return  # A scan that its reader left unfinished ends after its transaction.
        now = os.fstat(self._database.descriptor)
        if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise Unavailable(
                f"another program changed {self._path} during this read: read again, or get write permission"
            )

    def _uri(self, read_only: bool) -> str:
        # SQLite makes `-wal` and `-shm` even to read, and only a connection that may write removes them.
        # But a reader leaves a log that is already there, which such a connection would copy into the file.
        leaves_log = read_only and (not self.is_writable or Path(f"{self._path}-wal").exists())
        return f"{self._path.as_uri()}?mode=ro" if leaves_log else self._path.as_uri()

    def _lock_without_log(self, timeout: float) -> os.stat_result | None:
        """If the file holds every commit, lock it against checkpoints and return its status."""
        if not self._header().is_wal:
            return None
        wait_for(lambda: ranges.lock(self._database, layout.SHARED), timeout, self._path)
        ranges.lock(self._database, layout.READING_WITHOUT_LOG)
        with suppress(FileNotFoundError):
            if Path(f"{self._path}-wal").stat().st_size:
                self._unlock_without_log()
                return None
        status = os.fstat(self._database.descriptor)
        self.has_lost_log = status.st_size > self._header().length
        return status

    def _unlock_without_log(self) -> None:
        if not self._without_log:
            ranges.unlock(self._database, layout.READING_WITHOUT_LOG)

    def _set_up(self, connection: apsw.Connection, settings: str, read_only: bool) -> None:
        """Have a connection open the log, if the file has one, and take our own locks on it."""
        failure = None
        try:
            connection.execute(settings).fetchall()
            has_log = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        except apsw.Error as error:
            failure, has_log = error, self._header().is_wal
        if has_log and self.wal is None and connection not in self._without_log:
            with suppress(FileNotFoundError):
                self.wal = Wal(str(self._path), self._database, uses_index=self.is_writable and not failure)
                self.has_lost_log = self.wal.was_lost
        if self.wal is not None and self.wal.is_open_with_other_files():
            raise Displaced(
                f"{self._path} is open elsewhere with other files beside it, since one was deleted, moved "
                "or replaced, or it has a second name: close it there first"
            )
        # A reader hears of damage from its first real statement, and salvage reads on.
        is_damage = isinstance(failure, apsw.CorruptError | apsw.NotADBError)
        if failure is not None and not (read_only and is_damage):
            raise failure

    def _close(self, connection: apsw.Connection | None) -> None:
        if connection is not None:
            connection.close(True)
            if self._without_log.pop(connection, None):
                self._unlock_without_log()
        self._connections -= 1
        if not self._connections:
            ranges.unlock(self._database, ranges.EVERYTHING)
            if self.wal is not None:
                self.wal.close()
                self.wal = None
            self._database.close()
            del open_here[self]

    def _header(self) -> Header:
        return Header.parse(os.pread(self._database.descriptor, HEADER_BYTES, 0))
