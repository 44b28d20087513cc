"""A transaction that can continue on a new connection when its own has dropped.

Statements whose rows nobody reads are queued, and sent with the next statement whose rows are needed.

If the connection drops, the server rolls the transaction back. We begin another, send the same statements
again and compare the results, starting with the journal's head. If all are the same, the caller would have
done just what it did, so it continues and never learns of the drop. If not, it gets `ConnectionLost`.

A drop during COMMIT leaves the outcome unknown. So each commit also writes a marker row, and the new
transaction looks for that first. It holds the write lock by then, so the old one has certainly ended.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from journal.core.store import Row
from journal.errors import Closed, ConnectionLost, JournalError, OutcomeUnknown
from journal.stores.postgres.connection import Connection, Dropped
from journal.stores.postgres.dialect import Statement, size_of
from journal.stores.postgres.pool import COMMIT, ROLLBACK, Pool

_QUEUED_STATEMENTS = 500
_QUEUED_BYTES = 4 << 20
_RECORDED_STATEMENTS = 2000
_RECORDED_BYTES = 8 << 20


class StartState(NamedTuple):
    """The journal's head and the server's state, as a transaction reads them when it begins."""

    head: list[Row]
    server_time: int
    continuity: int


Begin: TypeAlias = Callable[[Connection, float], StartState]
"""A function that begins a transaction on a connection, and waits no later than a deadline."""


class CommitMarker(NamedTuple):
    """`write` records one commit as part of it, and `find` returns a row if that commit happened."""

    write: Statement
    find: Statement


class ResumableTransaction:
    """Borrows a connection and begins a transaction. The connection is returned when that ends."""

    def __init__(self, pool: Pool, begin: Begin, deadline: float) -> None:
        self._pool = pool
        self._begin = begin
        self._connection, self.start_state = pool.borrow(lambda new: begin(new, deadline), deadline)
        self._queued: list[Statement] = []
        self._queued_bytes = 0
        self._history: list[tuple[list[Statement], list[Row]]] | None = []
        self._history_count = self._history_bytes = 0
        self._ended: JournalError | None = None

    def queue(self, statement: Statement) -> None:
        """Queue a statement. It is sent with the next `execute` at the latest, which may raise its error."""
        self._queued_bytes += statement.size()
        if len(self._queued) < _QUEUED_STATEMENTS and self._queued_bytes < _QUEUED_BYTES:
            self._queued.append(statement)
        else:
            self.stop_recording()
            self.execute(statement)

    def execute(self, statement: Statement) -> list[Row]:
        """Run a statement, after those that are queued, and return its rows."""
        batch, deadline = self._take_batch(statement), 0.0
        while True:
            try:
                rows = self._connection.execute(batch)
            except Dropped as dropped:
                deadline = deadline or time.monotonic() + self._pool.timeout
                self._resume(dropped, deadline)
            except BaseException:
                self.stop_recording()
                raise
            else:
                self._record(batch, rows)
                return rows

    def commit(self, marker: CommitMarker, then: Sequence[Statement]) -> None:
        """Commit exactly once, and send `then` without waiting for it."""
        # In a transaction that has failed, COMMIT alone would roll back silently. Writing the marker raises.
        self._queued.append(marker.write)
        batch, deadline = self._take_batch(COMMIT), 0.0
        while True:
            try:
                self._connection.execute(batch)
                if then:
                    self._connection.send(*then)
                self._end()
                return
            except Dropped as dropped:
                deadline = deadline or time.monotonic() + self._pool.timeout
                if self._resume(dropped, deadline, marker):
                    self.close(then=then)
                    return

    def stop_recording(self) -> None:
        """Stop recording statements, so that a dropped connection ends the transaction."""
        self._history = None

    def tables_changed(self) -> None:
        """Note that tables have been made or dropped."""
        self._connection.drop_stale_statements(None)

    def close(self, *, then: Sequence[Statement] = ()) -> None:
        """Roll back unless committed, and send `then` without waiting for it."""
        if self._ended is None:
            # These are one batch, since the server reads no further batch from a client that has left.
            self._connection.send(ROLLBACK, *then)
            self._end()

    def _take_batch(self, last: Statement) -> list[Statement]:
        if self._ended is not None:
            raise self._ended
        batch, self._queued, self._queued_bytes = [*self._queued, last], [], 0
        return batch

    def _record(self, batch: list[Statement], rows: list[Row]) -> None:
        if self._history is not None:
            self._history.append((batch, rows.copy()))
            self._history_count += len(batch)
            self._history_bytes += sum(map(Statement.size, batch)) + size_of(rows)
            if self._history_count > _RECORDED_STATEMENTS or self._history_bytes > _RECORDED_BYTES:
                self.stop_recording()

    def _end(self, error: JournalError | None = None) -> None:
        self._ended = error or Closed("this transaction has ended: open another")
        self._pool.release(self._connection)

    def _resume(self, dropped: Dropped, deadline: float, marker: CommitMarker | None = None) -> bool:
        """Repeat the lost transaction in a new one, or return true if it turns out to have committed."""
        where = self._pool.address.location
        lost = ConnectionLost(
            f"the connection to {where} dropped ({dropped}), and nothing changed: try again"
        )
        in_doubt = marker is not None

        def repeat(connection: Connection) -> bool:
            nonlocal in_doubt
            head = self._begin(connection, deadline).head
            if marker is not None and connection.execute([marker.find]):
                return True
            in_doubt = False
            if self._history is None or head != self.start_state.head:
                raise lost
            if any(connection.execute(batch) != rows for batch, rows in self._history):
                raise lost
            return False

        self._end(lost)
        if not in_doubt and self._history is None:
            raise lost
        try:
            self._connection, committed = self._pool.borrow(repeat, deadline)
        except JournalError as error:
            if in_doubt:
                raise OutcomeUnknown(
                    f"the connection dropped during a commit, and then {error}. "
                    "Read the journal to learn whether it was committed"
                ) from None
            self._ended = error
            raise
        self._ended = None
        # Without this, a statement that always drops the connection would be repeated for ever.
        if not committed and time.monotonic() > deadline:
            self._connection.send(ROLLBACK)
            self._end(lost)
            raise lost
        return committed
