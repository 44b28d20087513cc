"""What one process holds on a journal's files, so that nothing else that it does can harm them.

SQLite takes POSIX locks, which belong to the process. They all vanish when it closes any descriptor of
the file, as a step does that zips its own folder, and they do not hold against a second copy of SQLite
in the process, such as Python's `sqlite3`. So for each of them that matters we hold a second lock, of
a kind that has neither fault:

- from the first connection to the last, the locks that keep the log and its index in place;
- through each read, a read mark, so that no checkpoint passes its snapshot;
- through each write, a lock of our own, which also covers the checkpoint that may follow.

Closing our own descriptors would drop SQLite's locks too. So all connections to one file share one
`OpenFiles`, which closes them only after the last connection.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import apsw

from journal.common import forks
from journal.common.durations import backoff
from journal.common.forks import PrivateFile
from journal.common.journal_files import HEADER_BYTES, Header, open_here
from journal.errors import Displaced, LockTimeout, Unavailable
from journal.stores.sqlite import layout, ranges
from journal.stores.sqlite.wal import Wal, inode_at

_CHECKPOINT_FRAMES = 1000
_CHECKPOINT_PATIENCE_MS = 2000
_FIRST_PAUSE_SECONDS = 0.0001
_LONGEST_PAUSE_SECONDS = 0.01
_SHORTEST_WAIT_SECONDS = 1

# Locks belong to the process, so this must as well.
_open: "weakref.WeakValueDictionary[tuple[int, int, Path, bool], OpenFiles]" = weakref.WeakValueDictionary()


def is_writable(path: Path) -> bool:
    """Whether we may write a file and its folder. Even root respects a file that nobody may write."""
    return bool(path.stat().st_mode & 0o222) and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def open_files(path: Path) -> "OpenFiles":
    """Return this process's hold on the file that is now at a resolved path."""
    status, writable = path.stat(), is_writable(path)
    with forks.not_forking:
        fresh = OpenFiles(path, status.st_dev, status.st_ino, writable)
        return _open.setdefault((status.st_dev, status.st_ino, path, writable), fresh)


class OpenFiles:
    """Opens and closes the connections to one database file, and guards their transactions."""

    def __init__(self, path: Path, device: int, inode: int, writable: bool) -> None:
        self._path = path
        self._device = device
        self._inode = inode
        self.is_writable = writable
        self._start_afresh()
        forks.register(self)

    def _start_afresh(self) -> None:
        self._connections = 0
        self._mutex = threading.RLock()
        self._one_writer = threading.Lock()
        self._readers = 0
        self._keeps_snapshots = False
        self._database: PrivateFile
        self._wal: Wal | None = None
        self._without_log: dict[apsw.Connection, os.stat_result] = {}
        self.has_lost_log = False
        """Whether the file was parted from a log that held commits."""

    def before_fork(self) -> None:
        pass

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            open_here.pop(self, None)
            self._start_afresh()

    # Connections

    @property
    def may_reuse_connections(self) -> bool:
        """If not, each transaction needs a new connection, which may find that there is now a log."""
        return self.is_writable and self._wal is not None

    def connect(
        self, open: Callable[[str], apsw.Connection], settings: str, timeout: float, *, read_only: bool
    ) -> apsw.Connection:
        """Return what `open` makes of the right URI, with its `settings` run and the log's locks held."""
        with self._mutex:
            self.check_names()
            if not self._connections:
                flags = os.O_RDWR | os.O_APPEND if self.is_writable else os.O_RDONLY
                self._database = PrivateFile(str(self._path), flags)
                open_here[self] = self._device, self._inode
            self._connections += 1
            connection = None
            try:
                self._wait_for(lambda: ranges.lock(self._database, layout.IN_USE), timeout)
                if not self.is_writable and (status := self._freeze_database(timeout)):
                    connection = open(f"{self._path.as_uri()}?mode=ro&immutable=1")
                    self._without_log[connection] = status
                else:
                    connection = open(self._uri(read_only))
                self._set_up(connection, settings, read_only)
            except BaseException:
                self._close(connection)
                raise
            return connection

    def disconnect(self, connection: apsw.Connection) -> None:
        """Close a connection. The last one of the last process folds the log into the database file."""
        with self._mutex:
            try:
                if (wal := self._wal) and self.is_writable:
                    self._leave_log(wal, connection)
            finally:
                self._close(connection)

    def _uri(self, read_only: bool) -> str:
        # SQLite makes `-wal` and `-shm` even to read, and only a connection that may write removes them.
        # But a reader leaves a log that is already there, which such a connection would fold into the file.
        leaves_log = read_only and (not self.is_writable or Path(f"{self._path}-wal").exists())
        return f"{self._path.as_uri()}?mode=ro" if leaves_log else self._path.as_uri()

    def _freeze_database(self, timeout: float) -> os.stat_result | None:
        """For a reader who cannot make a log: if the file holds every commit, keep it as it is."""
        if not self._header().is_wal:
            return None
        self._wait_for(lambda: ranges.lock(self._database, layout.SHARED), timeout)
        ranges.lock(self._database, layout.READING_WITHOUT_LOG)
        with suppress(FileNotFoundError):
            if Path(f"{self._path}-wal").stat().st_size:
                self._thaw_database()
                return None
        status = os.fstat(self._database.descriptor)
        self.has_lost_log = status.st_size > self._header().length
        return status

    def _thaw_database(self) -> None:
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
        if has_log and self._wal is None and connection not in self._without_log:
            with suppress(FileNotFoundError):
                self._wal = Wal(str(self._path), self._database)
                self.has_lost_log = self._wal.was_lost
        if self._wal is not None and self._wal.is_disputed():
            raise Displaced(
                f"{self._path} is open elsewhere with other files beside it, since one was deleted, moved "
                "or replaced, or it has a second name: close it there first"
            )
        # A reader hears of damage from its first real statement, and salvage reads on.
        is_damage = isinstance(failure, apsw.CorruptError | apsw.NotADBError)
        if failure is not None and not (read_only and is_damage):
            raise failure

    def _leave_log(self, wal: Wal, connection: apsw.Connection) -> None:
        if wal.displaced_file():
            # The log's commits would vanish with its descriptor, or be applied to another database.
            if not wal.overwritten_file():
                with suppress(apsw.Error):
                    connection.set_busy_timeout(_CHECKPOINT_PATIENCE_MS)
                    connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        elif (
            self._connections == 1
            and ranges.lock(self._database, layout.IN_USE, exclusive=True)
            and not wal.overwritten_file()
        ):
            wal.let_go()

    def _close(self, connection: apsw.Connection | None) -> None:
        if connection is not None:
            connection.close(True)
            if self._without_log.pop(connection, None):
                self._thaw_database()
        self._connections -= 1
        if not self._connections:
            ranges.unlock(self._database, ranges.EVERYTHING)
            if self._wal is not None:
                self._wal.close()
                self._wal = None
            self._database.close()
            del open_here[self]

    # Reads

    def begin_read(self, timeout: float) -> None:
        """Call this with a connection in hand, before its snapshot opens."""
        with self._mutex:
            if self._wal is not None and not self._keeps_snapshots:
                self._wait_for(self._wal.keep_snapshots, timeout)
                self._keeps_snapshots = True
            self._readers += 1

    def end_read(self) -> None:
        with self._mutex:
            self._readers -= 1
            if self._wal is not None and self._keeps_snapshots and not self._readers:
                self._wal.release_snapshots()
                self._keeps_snapshots = False

    def reads_without_log(self, connection: apsw.Connection) -> bool:
        return connection in self._without_log

    def check_unchanged(self, connection: apsw.Connection) -> None:
        """Raise if a writer who does not know our locks has changed the file under a reader without a log."""
        if (before := self._without_log.get(connection)) is None:
            return  # A scan that its reader left unfinished ends after its transaction.
        now = os.fstat(self._database.descriptor)
        if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise Unavailable(
                f"another program changed {self._path} during this read: read again, or get leave to write it"
            )

    # Writes

    def begin_write(self, timeout: float) -> bool:
        """Call this with a connection in hand, before its transaction. Return false if time runs out."""
        deadline = time.monotonic() + timeout
        if not self._one_writer.acquire(timeout=max(0, min(timeout, threading.TIMEOUT_MAX))):
            return False
        is_ours = False
        try:
            is_ours = _poll(lambda: ranges.lock(self._database, layout.WRITING, exclusive=True), deadline)
        finally:
            if not is_ours:
                self._one_writer.release()
        return is_ours

    def end_write(self) -> None:
        ranges.unlock(self._database, layout.WRITING)
        self._one_writer.release()

    def check_files(self) -> None:
        self.check_names()
        if self._wal is not None and (name := self._wal.overwritten_file()):
            raise Displaced(
                f"{name} was overwritten while the journal was open: to restore a backup, close the journal "
                "everywhere, remove its -wal and -shm files, and copy the backup again"
            )

    def after_commit(self, connection: apsw.Connection) -> None:
        """Raise if the commit must not be acknowledged. Else checkpoint, if it is time."""
        self.check_files()
        if (wal := self._wal) is not None:
            index = wal.index()
            if index.frames >= _CHECKPOINT_FRAMES and wal.may_change_database():
                with suppress(apsw.Error):  # The commit stands, and the next one tries again.
                    connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_PASSIVE)
                index = wal.index()
            wal.mark_database(index)

    def empty_log(self, connection: apsw.Connection) -> None:
        """Fold the log into the database file. Readers who prevent that are not worth a long wait."""
        if self._wal is not None and self._wal.may_change_database():
            connection.set_busy_timeout(_CHECKPOINT_PATIENCE_MS)
            with suppress(apsw.BusyError):
                connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
            self._wal.mark_database(self._wal.index())

    def check_names(self) -> None:
        """Raise unless each file that we have open is still where others will look for it."""
        with self._mutex:  # Or the last connection might be closing, and rightly removing the log.
            if self._wal is not None:
                name = self._wal.displaced_file()
            else:
                name = None if inode_at(str(self._path)) == self._inode else str(self._path)
        if name is not None:
            raise Displaced(
                f"{name} was deleted, moved or replaced while the journal was open: open it again, "
                "and keep it where nothing tidies it away"
            )

    def _header(self) -> Header:
        return Header.parse(os.pread(self._database.descriptor, HEADER_BYTES, 0))

    def _wait_for(self, take_lock: Callable[[], bool], timeout: float) -> None:
        """Wait out another process's closing or checkpoint, which is brief even for one who cannot wait."""
        if not _poll(take_lock, time.monotonic() + max(timeout, _SHORTEST_WAIT_SECONDS)):
            raise LockTimeout(f"another program holds SQLite's lock on {self._path}: end its transaction")


def _poll(take_lock: Callable[[], bool], deadline: float) -> bool:
    attempt = 0
    while not take_lock():
        if time.monotonic() >= deadline:
            return False
        attempt += 1
        time.sleep(backoff(_FIRST_PAUSE_SECONDS, attempt, longest=_LONGEST_PAUSE_SECONDS))
    return True
