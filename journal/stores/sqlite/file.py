"""The store for a journal in a file."""

import threading
import time
import weakref
from collections.abc import Collection
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw

from journal.common import forks
from journal.core.liveness import LivenessLocks
from journal.errors import Displaced, LockTimeout, ReadOnly, Unavailable
from journal.stores.sqlite import fifos
from journal.stores.sqlite.file_session import FileSession, SessionWithoutLog
from journal.stores.sqlite.folder import Folder
from journal.stores.sqlite.open_files import OpenFiles, open_files
from journal.stores.sqlite.pool import Pool, roll_back
from journal.stores.sqlite.preallocation import WalPreallocator
from journal.stores.sqlite.session import SqliteSession, explain
from journal.stores.sqlite.transaction_locks import SnapshotLock
from journal.stores.sqlite.write_queue import WriteQueue

# EXTRA is FULL, and also makes a commit durable while the file is not yet in WAL mode.
_SYNCHRONOUS = {"full": "EXTRA", "normal": "NORMAL"}
_KEPT_LOG_BYTES = 32 << 20
_INDEX_REBUILT_SECONDS = 5
_SCRUB_PAUSE_SECONDS = 0.1
_NAMES_CHECKED_SECONDS = 1
"""How often reads look for a displaced file, so that nobody waits for ever on one. Each commit looks."""


def _as_busy_timeout(seconds: float) -> int:
    return int(min(seconds, 86_400) * 1000) if seconds > 0 else 0


class FileStore(forks.ForkAware):
    """Begins transactions on a file. `location` is the path as it was given, for messages.

    `vfs` names an APSW VFS. A `lenient` reader, for salvage, takes a file shorter than its header says.
    """

    remote = False

    def __init__(
        self,
        location: str,
        *,
        read_only: bool,
        durability: str,
        timeout: float,
        vfs: str | None = None,
        lenient: bool = False,
    ) -> None:
        self.location = location
        self._path = Path(location).resolve()
        settings = (
            f"PRAGMA writable_schema = {int(lenient)}; PRAGMA query_only = ON"
            if read_only
            else f"PRAGMA synchronous = {_SYNCHRONOUS[durability]}; PRAGMA fullfsync = ON; "
            f"PRAGMA checkpoint_fullfsync = ON; PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}; "
            "PRAGMA wal_autocheckpoint = 0"  # `Wal` decides when.
        )
        self._timeout = timeout
        self._lenient = lenient
        self._is_read_only = read_only
        self._has_listened = False
        try:
            self._files = open_files(self._path)
        except OSError as error:
            raise Unavailable(f"{location} cannot be opened: {error.strerror}") from None
        self._folder = Folder(self._path, may_create=not read_only)
        self.liveness = LivenessLocks(self._folder)
        self._pool = Pool(
            self._path,
            self._files,
            partial(_connect, self._files, location, settings, timeout, vfs, read_only),
        )
        # Our locks would keep the log from being checkpointed, if a journal that nobody closes just vanished.
        weakref.finalize(self, self._pool.close)
        self._check_names_at = 0.0
        self._queue = WriteQueue(self._folder)
        self._preallocator = WalPreallocator(self._path)
        self._thread_lock = threading.Lock()
        self._closed = False
        forks.register(self)

    def begin_read(self) -> SqliteSession:
        if (now := time.monotonic()) >= self._check_names_at:
            try:
                self._files.check_names()
            except Displaced as error:
                self._pool.close_as_displaced(error)
                raise
            self._check_names_at = now + _NAMES_CHECKED_SECONDS
        if self._files.is_writable or self._lenient:
            return self._open_snapshot("BEGIN")
        # While a new writer rebuilds the log's index, SQLite refuses a reader who may not write. So retry.
        deadline = time.monotonic() + _INDEX_REBUILT_SECONDS
        while True:
            try:
                return self._open_snapshot("BEGIN; PRAGMA schema_version")
            except ReadOnly:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.001)

    def _open_snapshot(self, statement: str) -> SqliteSession:
        connection = self._pool.borrow()
        lock = self._files.wal.snapshot_lock if self._files.wal else None
        try:
            if lock is not None:
                lock.acquire(self._timeout)
        except BaseException:
            self._pool.give_back(connection)
            raise
        kind = SessionWithoutLog if self._files.reads_without_log(connection) else FileSession
        session = kind(connection, self.location, partial(self._end_read, lock), self._pool, self._files)
        return session.starting_with(statement)

    def begin_write(self, timeout: float, *, statement: str = "BEGIN IMMEDIATE") -> FileSession:
        """Wait for other threads, then in the queue of processes, then for the lock. Run `statement`."""
        deadline = time.monotonic() + timeout
        self._pool.check_process()
        if not self._thread_lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise LockTimeout.held_by("another thread of this process", self.location, timeout)
        connection = None
        try:
            if not self._queue.acquire(deadline - time.monotonic()):
                raise LockTimeout.held_by("another writer", self.location, timeout)
            self._preallocator.before_write()
            connection = self._pool.borrow()
            if not self._files.write_lock.acquire(deadline - time.monotonic()):
                raise LockTimeout.held_by("another writer", self.location, timeout)
        except BaseException:
            if connection is not None:
                self._pool.give_back(connection)
            self._leave_queue()
            raise
        session = FileSession(connection, self.location, self._end_write, self._pool, self._files)
        connection.set_busy_timeout(_as_busy_timeout(deadline - time.monotonic()))
        return session.starting_with(statement)

    def compact(self, timeout: float) -> None:
        with closing(self.begin_write(timeout, statement="")) as session:
            session.compact()
            session.empty_log()  # Only then does the file shrink.

    def scrub(self, timeout: float) -> bool:
        with closing(self.begin_write(timeout, statement="")) as session:
            session.compact()
        deadline = time.monotonic() + timeout
        while True:  # Other writers get their turn between the tries.
            with closing(self.begin_write(timeout, statement="")) as session:
                if session.empty_log():
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_SCRUB_PAUSE_SECONDS)

    def listen(self, topics: Collection[str]) -> fifos.FifoListener:
        if not self._has_listened and not self._is_read_only:
            self._has_listened = True
            fifos.remove_abandoned(self._folder)
        return fifos.FifoListener(self._folder, topics)

    def close(self) -> None:
        self._closed = True
        self._pool.close()
        if self._thread_lock.acquire(blocking=False):
            self._leave_queue()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._thread_lock = threading.Lock()

    def _end_read(
        self, lock: SnapshotLock | None, connection: apsw.Connection, topics: Collection[str]
    ) -> None:
        if self._pool.has_lent(connection):  # Or else it is the parent process's.
            if lock is not None:
                lock.release()
            self._pool.give_back(connection)

    def _end_write(self, connection: apsw.Connection, topics: Collection[str]) -> None:
        if not self._pool.has_lent(connection):
            return  # The transaction and its locks are the parent process's.
        try:
            connection.set_busy_timeout(_as_busy_timeout(self._timeout))
            roll_back(connection)
            self._files.write_lock.release()
            self._pool.give_back(connection)
        finally:
            self._leave_queue()
        fifos.ring(self._folder, topics)

    def _leave_queue(self) -> None:
        self._queue.release()
        if self._closed:
            self._queue.close()
        self._thread_lock.release()


def _connect(
    files: OpenFiles, location: str, settings: str, timeout: float, vfs: str | None, read_only: bool
) -> apsw.Connection:
    def open(uri: str) -> apsw.Connection:
        connection = apsw.Connection(uri, apsw.SQLITE_OPEN_URI | apsw.SQLITE_OPEN_READWRITE, vfs, 400)
        connection.set_busy_timeout(_as_busy_timeout(timeout))
        return connection

    try:
        return files.connect(open, settings, timeout, read_only=read_only)
    except apsw.Error as error:
        raise explain(error, location) from error
    except PermissionError:
        raise explain(apsw.PermissionsError(), location) from None
    except OSError as error:
        raise Unavailable(f"{location} cannot be opened: {error.strerror}") from None
