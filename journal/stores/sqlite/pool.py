"""The pool of a file's connections. Each serves one transaction at a time, in any thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import apsw

from journal.common import forks
from journal.errors import Displaced, Unavailable
from journal.stores.sqlite.open_files import OpenFiles

_IDLE_LIMIT = 8
_FORK_TIMEOUT_SECONDS = 5

# Files on which this process inherited a connection in use. SQLite's locks on them cannot be trusted.
inherited: set[Path] = set()


def roll_back(connection: apsw.Connection) -> None:
    if connection.in_transaction:
        with suppress(apsw.Error):
            connection.execute("ROLLBACK")


class Pool(forks.ForkAware):
    def __init__(self, path: Path, files: OpenFiles, connect: Callable[[], apsw.Connection]) -> None:
        self._path = path
        self._files = files
        self._connect = connect
        self._idle: list[apsw.Connection] = []
        self._lent: dict[apsw.Connection, int] = {}
        self._lock = threading.Lock()
        self._returned: threading.Condition | None = None
        """Made by the first fork, which waits for the lent connections."""
        self._keeps_idle = True
        self._displaced: str | None = None
        forks.register(self)

    def check_process(self) -> None:
        if inherited and self._path in inherited:
            raise Unavailable(
                f"this process was forked during a transaction on {self._path}, and cannot use it safely: "
                "fork outside the `with` block, or use multiprocessing's 'spawn'"
            )

    def borrow(self) -> apsw.Connection:
        self.check_process()
        if self._displaced is not None:
            raise Displaced(self._displaced)
        with self._lock:
            connection = self._idle.pop() if self._idle else self._connect()
            self._lent[connection] = threading.get_ident()
        return connection

    def has_lent(self, connection: apsw.Connection) -> bool:
        """Return false for a connection that a forked child has inherited."""
        return connection in self._lent

    def give_back(self, connection: apsw.Connection) -> None:
        roll_back(connection)
        with self._lock:
            del self._lent[connection]
            if (
                self._files.may_reuse_connections
                and self._keeps_idle
                and not connection.in_transaction
                and len(self._idle) < _IDLE_LIMIT
            ):
                self._idle.append(connection)
            else:
                self._files.disconnect(connection)
            if self._returned is not None:
                self._returned.notify()

    def close(self) -> None:
        """Close the idle connections now, and the others as they come back."""
        with self._lock:
            self._keeps_idle = False
            self._close_idle()

    def close_as_displaced(self, error: Displaced) -> None:
        """Lend no more connections. Closing them saves what the log holds, and lets others open the file."""
        self._displaced = str(error)
        self.close()

    def before_fork(self) -> None:
        self._lock.acquire()
        forking = threading.get_ident()
        self._returned = self._returned or threading.Condition(self._lock)
        self._returned.wait_for(lambda: set(self._lent.values()) <= {forking}, _FORK_TIMEOUT_SECONDS)
        self._close_idle()

    def after_fork(self, *, in_child: bool) -> None:
        self._lock.release()
        if in_child:
            self._lock, self._returned = threading.Lock(), None
            while self._lent:
                import ctypes

                # Never freed, not even at exit: closing it would roll back the parent's transaction.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._lent.popitem()[0]))
                inherited.add(self._path)

    def _close_idle(self) -> None:
        while self._idle:
            self._files.disconnect(self._idle.pop())
