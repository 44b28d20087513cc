"""The store for a journal in a schema.

Writers queue for one advisory lock, which the server grants in the order asked and takes back when a
transaction ends, however it ends. They then read the head, and since nobody else can write, READ
COMMITTED shows them one state. Readers take a REPEATABLE READ snapshot. Either begins in one round trip.

Notifications are sent after the commit, not in it: a commit that notifies takes a lock on the whole server
until it has reached the disk, so that journals would wait for each other's commits.
"""

import os
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from functools import partial

from psycopg.pq.abc import PGresult

from journal.common import forks
from journal.core.liveness import LivenessLocks, TemporaryFolder
from journal.core.transaction_state import APPENDED
from journal.errors import Damaged, JournalError, LockTimeout
from journal.stores.postgres import tables
from journal.stores.postgres.address import Address
from journal.stores.postgres.connection import Connection, NotInSchema, Standby
from journal.stores.postgres.dialect import Statement, bind, rows_of
from journal.stores.postgres.notifications import ChannelListener, Notifier
from journal.stores.postgres.pool import BEGIN_WRITE, Pool, lock_timeout
from journal.stores.postgres.resumable import CommitMarker, ResumableTransaction, StartState
from journal.stores.postgres.session import READ_SAVEPOINT, PostgresSession

COMMIT_MARKERS = (
    "CREATE TABLE journal_receipts (writer TEXT PRIMARY KEY, number BIGINT NOT NULL, at BIGINT NOT NULL)"
)
"""Holds each open journal's last commit. The server's transaction ids may be reused after a crash."""

_MARKER_KEPT_MS = 7 * 86_400_000
_BACKENDS_REMEMBERED = 1000

_BEGIN_READ = Statement("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
_HEAD = Statement(
    "SELECT format, position, catalog, CAST(date_part('epoch', clock_timestamp()) * 1000 AS BIGINT), "
    "pg_is_in_recovery()::int, pg_backend_pid(), pg_postmaster_start_time() FROM journal_head"
)
_SCRUB_PAUSE_SECONDS = 0.1
_TOUCH_HEAD = Statement("UPDATE journal_head SET position = position")
# The first lock only marks the transaction as this store's, since a process id may be a pooler's invention.
_TRY_WRITE_LOCK = "SELECT pg_advisory_xact_lock_shared(?) WHERE pg_try_advisory_xact_lock(?)"
_AWAIT_WRITE_LOCK = (
    "SELECT pg_advisory_xact_lock_shared(?), set_config('lock_timeout', ?, true), "
    "pg_advisory_xact_lock(?), set_config('lock_timeout', ?, true)"
)
# The server may not know yet that a connection has dropped, and keep the lock, or a place in its queue,
# for it. One that is busy is spared: it may be committing, and must not stop waiting for a standby.
_END_OUR_BACKEND = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid) "
    "WHERE wait_event IN ('ClientRead', 'advisory') "
    "AND locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = ?"
)
_WRITE_MARKER = (
    "INSERT INTO journal_receipts VALUES (?, ?, ?) "
    "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
)


class PostgresStore(forks.ForkAware):
    """A journal's store. Until `has_head` is set, transactions do not read the journal's own tables."""

    remote = True

    def __init__(self, address: Address, *, durability: str, timeout: float) -> None:
        self.location = address.location
        self.has_head = False
        self.pool = Pool(address, durability=durability, timeout=timeout)
        self._lock_key = address.lock_key
        self._lock_head = Statement(f"LOCK {address.table('journal_head')} IN ACCESS SHARE MODE")
        self._backends: set[tuple[object, ...]] = set()
        self._continuity = 0
        self._has_written = False
        # A dropped connection proves nothing. Only a process on the same machine can prove a death.
        self.liveness = LivenessLocks(TemporaryFolder())
        self._reset_process_state()
        forks.register(self)

    def begin_read(self) -> PostgresSession:
        transaction = ResumableTransaction(
            self.pool, self._open_snapshot, time.monotonic() + self.pool.timeout
        )
        transaction.queue(READ_SAVEPOINT)
        return PostgresSession(self.pool, transaction)

    def begin_write(self, timeout: float) -> PostgresSession:
        deadline, writer_lock = time.monotonic() + timeout, self._writer_lock
        if not writer_lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise LockTimeout.held_by("another thread of this process", self.location, timeout)
        try:
            transaction = ResumableTransaction(self.pool, partial(self._take_write_lock, timeout), deadline)
        except BaseException:
            writer_lock.release()
            raise
        return PostgresSession(self.pool, transaction, self._commit, writer_lock.release)

    def compact(self, timeout: float) -> None:
        with closing(self.begin_read()) as session:
            names = tables.owned(session)
        for name in names:
            with closing(self.begin_write(timeout)) as session:
                tables.compact(session, name)
                session.commit(())

    def scrub(self, timeout: float) -> bool:
        with closing(self.begin_write(timeout)) as session:
            now, owns_all = tables.current_transaction(session), tables.owns_all(session)
        deadline = time.monotonic() + timeout
        while True:  # A rewrite keeps each deleted row that some transaction may still see.
            with closing(self.begin_read()) as session:
                if not tables.has_readers_before(session, now):
                    break
            if time.monotonic() >= deadline:
                return False
            time.sleep(_SCRUB_PAUSE_SECONDS)
        self.compact(timeout)
        return owns_all

    def listen(self, topics: Collection[str]) -> ChannelListener:
        return self._notifier.listen(topics)

    def close(self) -> None:
        self._notifier.close()
        # Delete our marker, unless a commit may still need it, and those of processes killed long ago.
        sql = f"DELETE FROM {self.pool.address.table('journal_receipts')} WHERE writer = ? OR at < ?"
        cleanup = bind(sql, (self._writer, self._committed_at - _MARKER_KEPT_MS))
        self.pool.close(cleanup if self._commits and not self._writer_lock.locked() else None)

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._reset_process_state()

    def _reset_process_state(self) -> None:
        self._writer_lock = threading.Lock()
        self._last_write_connection: Connection | None = None
        self._notifier = Notifier(self.pool)
        self._writer = os.urandom(16).hex()
        self._owner_lock_key = int.from_bytes(os.urandom(8)) >> 1
        self._commits = 0
        self._committed_at = 0

    def _open_snapshot(self, connection: Connection, deadline: float) -> StartState:
        locks = [self._lock_head] if self.has_head else []
        return self._begin_and_read_head(
            connection, self.pool.configured(connection, _BEGIN_READ, *locks), 0
        )[1]

    def _take_write_lock(self, timeout: float, connection: Connection, deadline: float) -> StartState:
        if (last := self._last_write_connection) is not None and last.has_dropped:
            with suppress(JournalError):  # A role may be denied this, and then waits.
                connection.execute(
                    [bind(_END_OUR_BACKEND, [self._owner_lock_key], recurs=False)], self.pool.timeout
                )
        self._last_write_connection = connection
        if (left := deadline - time.monotonic()) > 0:
            usual = lock_timeout(self.pool.timeout)
            lock = bind(_AWAIT_WRITE_LOCK, (self._owner_lock_key, lock_timeout(left), self._lock_key, usual))
        else:  # A wait that times out, however short, puts an error in the server's log.
            lock = bind(_TRY_WRITE_LOCK, (self._owner_lock_key, self._lock_key))
        with suppress(LockTimeout):
            opening = [*self.pool.configured(connection, BEGIN_WRITE), lock]
            taken, start_state = self._begin_and_read_head(connection, opening, max(left, 0))
            if taken.ntuples:
                self._has_written = True
                return start_state
        raise LockTimeout.held_by("another writer", self.location, timeout)

    def _begin_and_read_head(
        self, connection: Connection, opening: list[Statement], wait: float
    ) -> tuple[PGresult, StartState]:
        """Run a transaction's first statements and read the head. Return the last one's result as well."""
        timeout = wait + self.pool.timeout
        if not self.has_head:
            return connection.results(opening, timeout)[-1], StartState([], 0, 0)
        try:
            *_, opened, head = connection.results([*opening, _HEAD], timeout)
            rows = rows_of(head)
        except NotInSchema:
            rows = []
        if not rows:
            raise Damaged.without_head(self.location)
        _, _, catalog, server_time, is_standby, pid, started = rows[0]
        if is_standby and self._has_written:  # It may not have applied our own commits yet.
            connection.close()
            raise Standby
        if (pid, started) not in self._backends:  # After a crash or a failover, every server process is new.
            if len(self._backends) >= _BACKENDS_REMEMBERED:
                self._backends.clear()
            self._continuity += 1
            self._backends.add((pid, started))
        connection.drop_stale_statements(catalog)
        return opened, StartState([row[:3] for row in rows], server_time, self._continuity)

    def _commit(self, transaction: ResumableTransaction, wrote: bool, topics: Collection[str]) -> None:
        if not wrote and not topics:
            transaction.close()
            return
        if topics and APPENDED not in topics:  # Those who cannot listen watch this row.
            transaction.queue(_TOUCH_HEAD)
        self._commits += 1
        self._committed_at = transaction.start_state.server_time
        ours = (self._writer, self._commits)
        if self.has_head:
            find = bind("SELECT 1 FROM journal_receipts WHERE writer = ? AND number = ?", ours, recurs=False)
        else:  # This commit makes the tables. If another has made them instead, that is as good.
            find = Statement("SELECT 1 WHERE to_regclass('journal_head') IS NOT NULL", recurs=False)
        marker = CommitMarker(bind(_WRITE_MARKER, (*ours, self._committed_at)), find)
        transaction.commit(marker, self._notifier.statements_for(topics))
