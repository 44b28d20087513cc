"""The store for a journal in memory: one connection, which one thread uses at a time."""

import os
import threading
from collections.abc import Collection
from contextlib import closing, suppress

import apsw

from journal.core.liveness import LivenessLocks
from journal.errors import LockTimeout, Unavailable
from journal.stores.sqlite.fifos import FifoListener
from journal.stores.sqlite.pool import roll_back
from journal.stores.sqlite.session import SqliteSession


class MemoryStore:
    location = ":memory:"
    remote = False
    liveness = LivenessLocks(None)

    def __init__(self) -> None:
        self._connection = apsw.Connection(":memory:", statementcachesize=400)
        self._thread_lock = threading.RLock()
        self._pid = os.getpid()

    def begin_read(self) -> SqliteSession:
        self._check_process()
        self._thread_lock.acquire()
        return SqliteSession(self._connection, self.location, self._end_read, self._check_process)

    def begin_write(self, timeout: float) -> SqliteSession:
        self._check_process()
        if not self._thread_lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise LockTimeout(f"another thread has been in a transaction for over {timeout:g} s: end it")
        session = SqliteSession(self._connection, self.location, self._end_write, self._check_process)
        return session.starting_with("BEGIN")

    def compact(self, timeout: float) -> None:
        with closing(self.begin_read()) as session:
            session.execute("VACUUM")

    def scrub(self, timeout: float) -> bool:
        self.compact(timeout)
        return True

    def listen(self, topics: Collection[str]) -> FifoListener:
        return FifoListener(None, topics)

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._thread_lock:
                self._connection.close(True)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise Unavailable("a journal in memory belongs to the process that opened it: use a file")

    def _end_read(self, connection: apsw.Connection, topics: Collection[str]) -> None:
        self._thread_lock.release()

    def _end_write(self, connection: apsw.Connection, topics: Collection[str]) -> None:
        try:
            with suppress(apsw.ConnectionClosedError):
                roll_back(connection)
        finally:
            self._thread_lock.release()
