"""A pool that makes connections as needed, gives them our settings and replaces those that drop."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from journal.common import forks
from journal.common.durations import backoff
from journal.errors import Closed, StorageFailed
from journal.stores.postgres.address import Address
from journal.stores.postgres.connection import Connection, Dropped, NoAnswer, Standby
from journal.stores.postgres.dialect import Statement

T = TypeVar("T")

BEGIN_WRITE = Statement("BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE")
COMMIT, ROLLBACK = Statement("COMMIT"), Statement("ROLLBACK")

_IDLE_LIMIT = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5

_SETTINGS = {
    # Plan as SQLite does, by indexes and nested loops, once for each statement. A plan made from
    # statistics while a table was nearly empty would scan all of it until the next ANALYZE.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    # If a writer's machine vanishes, the server frees its lock within about 20 s.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "3",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "20000",
    "extra_float_digits": "3",
    "standard_conforming_strings": "on",
    "client_min_messages": "error",
}
# A stronger setting, such as remote_apply, is the administrator's to keep.
_DURABLE = "coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on')"


def lock_timeout(seconds: float) -> str:
    """Return a value for `lock_timeout`. It is at least 1 ms, because 0 would mean no limit."""
    return str(max(1, min(round(seconds * 1000), 2**31 - 1)))


class Pool(forks.ForkAware):
    """One journal's connections. `timeout` is how long to wait for a lock, or for the server to come back."""

    def __init__(self, address: Address, *, durability: str, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        # Temporary tables come last, since a pooler's other clients may have left some with our names.
        path = f'"{address.schema}", pg_temp'
        settings = {**_SETTINGS, "search_path": path, "lock_timeout": lock_timeout(timeout)}
        values = {name: f"'{value}'" for name, value in settings.items()}
        values["synchronous_commit"] = _DURABLE if durability == "full" else "'off'"
        calls = ", ".join(f"set_config('{name}', {value}, {{local}})" for name, value in values.items())
        self._for_session = Statement(f"SELECT {calls.format(local=False)}", recurs=False)
        self._for_transaction = Statement(f"SELECT {calls.format(local=True)}")
        self._lock_timeout = Statement(f"SET LOCAL lock_timeout = {lock_timeout(timeout)}")
        self._idle: list[Connection] = []
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._forks = 0
        self._lock = threading.Lock()
        self._closed = False
        forks.register(self)

    def connect(self, timeout: float = 0) -> Connection:
        """Make a connection that is the caller's to close."""
        forks_before, connection = self._forks, Connection(self.address)
        with self._lock:
            connection.is_shared_with_child = self._forks != forks_before
            self._all.add(connection)
        try:
            connection.probe(timeout)
            if not connection.is_pooled:
                connection.execute([self._for_session])
        except BaseException:
            connection.close()
            raise
        return connection

    def configured(self, connection: Connection, begin: Statement, *locks: Statement) -> list[Statement]:
        """Return the statements that begin a transaction with our settings, and lock before its snapshot."""
        if not connection.is_pooled:
            return [begin, *locks]
        return [begin, self._lock_timeout, *locks, self._for_transaction]

    def run(self, statements: list[str], timeout: float) -> None:
        """Commit statements without the write lock. They run again if the connection drops."""

        def commit(connection: Connection) -> None:
            work = [Statement(sql, recurs=False) for sql in statements]
            connection.execute([*self.configured(connection, BEGIN_WRITE), *work, COMMIT])

        self.release(self.borrow(commit, time.monotonic() + timeout)[0])

    def borrow(self, begin: Callable[[Connection], T], deadline: float) -> tuple[Connection, T]:
        """Call `begin` with one connection after another, until it succeeds or the deadline has passed."""
        attempt = 0
        while True:
            with self._lock:
                if self._closed:
                    raise Closed(f"{self.address.location} has been closed: open it again")
                kept = self._idle.pop() if self._idle else None
            try:
                return self._begin_on(kept or self.connect(max(deadline - time.monotonic(), 0)), begin)
            except Dropped as dropped:
                if kept is not None and not isinstance(dropped, NoAnswer):
                    continue  # An idle connection may have dropped long ago, so try another at once.
                if (left := deadline - time.monotonic()) <= 0:
                    raise self._explain(dropped) from None
            attempt += 1
            time.sleep(backoff(_FIRST_PAUSE_SECONDS, attempt, longest=min(_LONGEST_PAUSE_SECONDS, left)))

    def release(self, connection: Connection) -> None:
        """Take back a connection whose transaction has ended, and keep it if it can be used again."""
        with self._lock:
            # A socket that a child shares would keep our write lock held after this process has died.
            is_reusable = connection.usable and not connection.is_shared_with_child
            if is_reusable and not self._closed and len(self._idle) < _IDLE_LIMIT:
                self._idle.append(connection)
            else:
                connection.close()

    def close(self, cleanup: Statement | None = None) -> None:
        """Close the idle connections, after sending `cleanup` on one. The others close when released."""
        with self._lock:
            self._closed = True
            if cleanup is not None and self._idle:
                self._idle[-1].send(cleanup)
            while self._idle:
                self._idle.pop().close()

    def before_fork(self) -> None:
        self._lock.acquire()
        self._forks += 1

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            while self._all:
                self._all.pop().close_in_child()
            self._idle.clear()
        self._lock.release()

    def _explain(self, dropped: Dropped) -> StorageFailed:
        where = self.address.location
        if isinstance(dropped, Standby):
            return StorageFailed(f"{where} is on a standby server: connect to the primary, or promote it")
        return StorageFailed(
            f"{where} cannot be reached ({dropped}): check the server and the network, or raise `timeout`"
        )

    def _begin_on(self, connection: Connection, begin: Callable[[Connection], T]) -> tuple[Connection, T]:
        try:
            return connection, begin(connection)
        except BaseException:
            connection.send(ROLLBACK)
            self.release(connection)
            raise
