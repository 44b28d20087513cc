"""The store for a journal in a file."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import apsw

from journal import forks, lifelines
from journal.errors import JournalError, LockTimeout
from journal.sqlite import bells
from journal.sqlite.folder import Folder
from journal.sqlite.lock import WriteQueue
from journal.sqlite.pool import Pool
from journal.sqlite.runway import Runway
from journal.sqlite.session import SqliteSession, explain

# EXTRA is FULL, and also makes a commit durable while the file is not yet in WAL mode.
_SYNCHRONOUS = {"full": "EXTRA", "normal": "NORMAL"}
_KEPT_LOG_BYTES = 32 << 20
_CHECKPOINT_PATIENCE_MS = 2000


def is_writable(path: Path) -> bool:
    """Whether we may write a file and its folder. Even root respects a file that nobody may write."""
    return bool(path.stat().st_mode & 0o222) and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def _as_busy_timeout(seconds: float) -> int:
    return int(min(seconds, 86_400) * 1000) if seconds > 0 else 0


class FileStore:
    """`location` is the path as it was given, for messages. `vfs` names an APSW VFS to go through.

    A `lenient` reader takes a file that is shorter than its header says, for salvage.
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
        self._read_only = read_only
        self._settings = (
            f"PRAGMA writable_schema = {int(lenient)}; PRAGMA query_only = ON"
            if read_only
            else f"PRAGMA synchronous = {_SYNCHRONOUS[durability]}; PRAGMA fullfsync = ON; "
            f"PRAGMA checkpoint_fullfsync = ON; PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}"
        )
        self._timeout_ms = _as_busy_timeout(timeout)
        self._vfs = vfs
        self._folder = Folder(self._path, may_create=not read_only)
        self._pool = Pool(self._path, self._connect)
        self._queue = WriteQueue(self._folder)
        self._runway = Runway(self._path)
        self._one_thread = threading.Lock()
        self._closed = False
        forks.register(self)

    def begin_read(self) -> SqliteSession:
        session = SqliteSession(self._pool.borrow(), self.location, self._end_read, self._pool.check_process)
        return session.starting_with("BEGIN")

    def begin_write(self, timeout: float, *, statement: str = "BEGIN IMMEDIATE") -> SqliteSession:
        """Wait for our turn, and run `statement` in it."""
        deadline = time.monotonic() + timeout
        self._pool.check_process()
        if not self._one_thread.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise LockTimeout.held_by("another thread of this process", self.location, timeout)
        try:
            if not self._queue.acquire(deadline - time.monotonic()):
                raise LockTimeout.held_by("another writer", self.location, timeout)
            self._runway.before_write()
            connection = self._pool.borrow()
        except BaseException:
            self._leave_queue()
            raise
        session = SqliteSession(connection, self.location, self._end_write, self._pool.check_process)
        connection.set_busy_timeout(_as_busy_timeout(deadline - time.monotonic()))
        return session.starting_with(statement)

    def compact(self, timeout: float) -> None:
        with closing(self.begin_write(timeout, statement="VACUUM")) as session:
            # The file shrinks once the log is folded into it. A reader on an older snapshot can
            # prevent that for now, and is not worth keeping writers waiting: a later checkpoint does it.
            session.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_PATIENCE_MS}")
            session.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def listen(self, topics: Collection[str]) -> bells.FifoListener:
        return bells.FifoListener(self._folder, topics)

    def lifeline(self) -> lifelines.FileLifeline:
        return lifelines.FileLifeline(self._folder)

    def has_died(self, proof: str) -> bool:
        return lifelines.has_died(self._folder, proof)

    def bury(self, proof: str) -> None:
        lifelines.bury(self._folder, proof)

    def close(self) -> None:
        self._closed = True
        self._pool.close()
        if self._one_thread.acquire(blocking=False):
            self._leave_queue()

    def before_fork(self) -> None:
        pass

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._one_thread = threading.Lock()

    def _connect(self) -> apsw.Connection:
        try:
            connection = apsw.Connection(
                self._uri(), apsw.SQLITE_OPEN_URI | apsw.SQLITE_OPEN_READWRITE, self._vfs, 400
            )
        except apsw.Error as error:
            raise explain(error, self.location) from error
        try:
            connection.set_busy_timeout(self._timeout_ms)
            connection.execute(self._settings).fetchall()
        except apsw.Error as error:
            connection.close(True)
            raise explain(error, self.location) from error
        return connection

    def _uri(self) -> str:
        """Choose how to open the file so that a reader leaves it, and its folder, as they were."""
        uri = self._path.as_uri()
        if not self._read_only:
            return uri
        if Path(f"{self._path}-wal").exists():
            return f"{uri}?mode=ro"  # Otherwise closing would fold the write-ahead log into the file.
        # SQLite makes `-wal` and `-shm` even to read, and only a connection that may write removes them.
        return uri if self._may_write() else f"{uri}?mode=ro&immutable=1"

    def _may_write(self) -> bool:
        try:
            return is_writable(self._path)
        except OSError:
            return False

    def _end_read(self, connection: apsw.Connection, topics: Collection[str]) -> None:
        # An immutable connection would never notice a writer who came later.
        self._pool.give_back(connection, reusable=not self._read_only or self._may_write())

    def _end_write(self, connection: apsw.Connection, topics: Collection[str]) -> None:
        try:
            self._pool.check_process()
        except JournalError:
            return  # The transaction and its locks are the parent process's.
        try:
            connection.set_busy_timeout(self._timeout_ms)
            self._pool.give_back(connection)
        finally:
            self._leave_queue()
        bells.ring(self._folder, topics)

    def _leave_queue(self) -> None:
        self._queue.release()
        if self._closed:
            self._queue.close()
        self._one_thread.release()
