"""The store for a journal in a schema.

Writers queue for one advisory lock, which the server grants in the order asked and takes back when a
transaction ends, however it ends. They then read the head, and since nobody else can write, READ
COMMITTED shows them one state. Readers take a REPEATABLE READ snapshot. Either begins in one round trip.

Rings are sent after the commit, not in it: a commit that notifies takes a lock on the whole server
until it has reached the disk, so that journals would wait for each other's commits.
"""

import os
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from functools import partial

from psycopg.pq.abc import PGresult

from journal import forks, lifelines
from journal.errors import Damaged, JournalError, LockTimeout
from journal.postgres import tables
from journal.postgres.address import Address
from journal.postgres.bells import Bells, ChannelListener
from journal.postgres.connection import Connection, NotInSchema, Standby
from journal.postgres.conversation import Conversation, Greeting, Receipt
from journal.postgres.dialect import Statement, bind, rows_of
from journal.postgres.pool import BEGIN_WRITE, Pool, lock_timeout
from journal.postgres.session import READING, PostgresSession
from journal.transaction import APPENDED

RECEIPTS = (
    "CREATE TABLE journal_receipts (writer TEXT PRIMARY KEY, number BIGINT NOT NULL, at BIGINT NOT NULL)"
)
"""Each open journal's last commit. The server's own transaction numbers may be used again after a crash."""

_RECEIPT_KEPT_MS = 7 * 86_400_000
_BACKENDS_REMEMBERED = 1000

_BEGIN_READ = Statement("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
_HEAD = Statement(
    "SELECT format, position, catalog, CAST(date_part('epoch', clock_timestamp()) * 1000 AS BIGINT), "
    "pg_is_in_recovery()::int, pg_backend_pid(), pg_postmaster_start_time() FROM journal_head"
)
_TOUCH_HEAD = Statement("UPDATE journal_head SET position = position")
# The first lock only marks the transaction as this store's, since a process id may be a pooler's invention.
_TRY_TURN = "SELECT pg_advisory_xact_lock_shared(?) WHERE pg_try_advisory_xact_lock(?)"
_AWAIT_TURN = (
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
_WRITE_RECEIPT = (
    "INSERT INTO journal_receipts VALUES (?, ?, ?) "
    "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
)


class PostgresStore:
    """Until `has_head` is set, transactions do without the journal's tables."""

    remote = True

    def __init__(self, address: Address, *, durability: str, timeout: float) -> None:
        self.location = address.location
        self.has_head = False
        self.pool = Pool(address, durability=durability, timeout=timeout)
        self._lock_key = address.lock_key
        self._keep_tables = Statement(f"LOCK {address.table('journal_head')} IN ACCESS SHARE MODE")
        self._backends: set[tuple[object, ...]] = set()
        self._continuity = 0
        self._has_written = False
        self._lives = lifelines.TemporaryFolder()
        self._start_afresh()
        forks.register(self)

    def begin_read(self) -> PostgresSession:
        conversation = Conversation(self.pool, self._open_snapshot, time.monotonic() + self.pool.timeout)
        conversation.tell(READING)
        return PostgresSession(self.pool, conversation)

    def begin_write(self, timeout: float) -> PostgresSession:
        deadline, one_thread = time.monotonic() + timeout, self._one_thread
        if not one_thread.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise LockTimeout.held_by("another thread of this process", self.location, timeout)
        try:
            conversation = Conversation(self.pool, partial(self._take_turn, timeout), deadline)
        except BaseException:
            one_thread.release()
            raise
        return PostgresSession(self.pool, conversation, self._commit, one_thread.release)

    def compact(self, timeout: float) -> None:
        with closing(self.begin_read()) as session:
            names = tables.owned(session)
        for name in names:
            with closing(self.begin_write(timeout)) as session:
                tables.compact(session, name)
                session.commit(())

    def listen(self, topics: Collection[str]) -> ChannelListener:
        return self._bells.listen(topics)

    def lifeline(self) -> lifelines.FileLifeline:
        # A dropped connection proves nothing. Only a neighbour on the same machine can tell.
        return lifelines.FileLifeline(self._lives)

    def has_died(self, proof: str) -> bool:
        return lifelines.has_died(self._lives, proof)

    def bury(self, proof: str) -> None:
        lifelines.bury(self._lives, proof)

    def close(self) -> None:
        self._bells.close()
        # Our receipt goes, unless a commit may still need it, and so do those of processes killed long ago.
        sql = f"DELETE FROM {self.pool.address.table('journal_receipts')} WHERE writer = ? OR at < ?"
        farewell = bind(sql, (self._writer, self._committed_at - _RECEIPT_KEPT_MS))
        self.pool.close(farewell if self._commits and not self._one_thread.locked() else None)

    def before_fork(self) -> None:
        pass

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._one_thread = threading.Lock()
        self._last_to_write: Connection | None = None
        self._bells = Bells(self.pool)
        self._writer = os.urandom(16).hex()
        self._marker = int.from_bytes(os.urandom(8)) >> 1
        self._commits = 0
        self._committed_at = 0

    def _open_snapshot(self, connection: Connection, deadline: float) -> Greeting:
        locks = [self._keep_tables] if self.has_head else []
        return self._greet(connection, self.pool.configured(connection, _BEGIN_READ, *locks), 0)[1]

    def _take_turn(self, timeout: float, connection: Connection, deadline: float) -> Greeting:
        if (last := self._last_to_write) is not None and last.has_dropped:
            with suppress(JournalError):  # A role may be denied this, and then waits.
                connection.exchange([bind(_END_OUR_BACKEND, [self._marker], recurs=False)], self.pool.timeout)
        self._last_to_write = connection
        if (left := deadline - time.monotonic()) > 0:
            usual = lock_timeout(self.pool.timeout)
            turn = bind(_AWAIT_TURN, (self._marker, lock_timeout(left), self._lock_key, usual))
        else:  # A wait that times out, however short, puts an error in the server's log.
            turn = bind(_TRY_TURN, (self._marker, self._lock_key))
        with suppress(LockTimeout):
            opening = [*self.pool.configured(connection, BEGIN_WRITE), turn]
            taken, greeting = self._greet(connection, opening, max(left, 0))
            if taken.ntuples:
                self._has_written = True
                return greeting
        raise LockTimeout.held_by("another writer", self.location, timeout)

    def _greet(
        self, connection: Connection, opening: list[Statement], wait: float
    ) -> tuple[PGresult, Greeting]:
        """Run a transaction's first statements and read the head. Return the last one's result as well."""
        patience = wait + self.pool.timeout
        if not self.has_head:
            return connection.results(opening, patience)[-1], Greeting([], 0, 0)
        try:
            *_, opened, head = connection.results([*opening, _HEAD], patience)
            rows = rows_of(head)
        except NotInSchema:
            rows = []
        if not rows:
            raise Damaged(
                f"{self.location} has lost its head row: restore a backup, or run `journal salvage`"
            )
        _, _, catalog, server_time, is_standby, pid, started = rows[0]
        if is_standby and self._has_written:  # It may not have applied our own commits yet.
            connection.close()
            raise Standby
        if (pid, started) not in self._backends:  # After a crash or a failover, every server process is new.
            if len(self._backends) >= _BACKENDS_REMEMBERED:
                self._backends.clear()
            self._continuity += 1
            self._backends.add((pid, started))
        connection.tables_are_as_of(catalog)
        return opened, Greeting([row[:3] for row in rows], server_time, self._continuity)

    def _commit(self, conversation: Conversation, wrote: bool, topics: Collection[str]) -> None:
        if not wrote and not topics:
            conversation.close()
            return
        if topics and APPENDED not in topics:  # Those who cannot listen watch this row.
            conversation.tell(_TOUCH_HEAD)
        self._commits += 1
        self._committed_at = conversation.greeting.server_time
        ours = (self._writer, self._commits)
        if self.has_head:
            find = bind("SELECT 1 FROM journal_receipts WHERE writer = ? AND number = ?", ours, recurs=False)
        else:  # This commit makes the tables. If another has made them instead, that is as good.
            find = Statement("SELECT 1 WHERE to_regclass('journal_head') IS NOT NULL", recurs=False)
        receipt = Receipt(bind(_WRITE_RECEIPT, (*ours, self._committed_at)), find)
        conversation.commit(receipt, self._bells.rings(topics))
