"""One transaction's statements, which outlive the connection that they began on.

Statements whose rows nobody reads wait here, and travel with the next one whose rows somebody does.

If the connection drops, the server rolls the transaction back. We begin another, say the same things
again and compare the answers, the journal's head first. If all are as they were, the caller would have
done just what it did, and it never learns of the drop. If not, it gets `ConnectionLost`.

A drop during COMMIT leaves the outcome unknown. So each commit also writes a receipt, and the new
transaction looks for that first. It holds the write lock by then, so the old one has certainly ended.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from journal.errors import Closed, ConnectionLost, JournalError, OutcomeUnknown
from journal.postgres.connection import Connection, Dropped
from journal.postgres.dialect import Statement, size_of
from journal.postgres.pool import COMMIT, ROLLBACK, Pool
from journal.store import Row

_WAITING_STATEMENTS = 500
_WAITING_BYTES = 4 << 20
_REMEMBERED_STATEMENTS = 2000
_REMEMBERED_BYTES = 8 << 20


class Greeting(NamedTuple):
    """What a transaction learns as it begins."""

    head: list[Row]
    server_time: int
    continuity: int


Begin: TypeAlias = Callable[[Connection, float], Greeting]
"""Begins a transaction by a deadline."""


class Receipt(NamedTuple):
    """Statements that write proof of one commit, and that return a row if it was committed."""

    write: Statement
    find: Statement


class Conversation:
    def __init__(self, pool: Pool, begin: Begin, deadline: float) -> None:
        self._pool = pool
        self._begin = begin
        self._connection, self.greeting = pool.borrow(lambda new: begin(new, deadline), deadline)
        self._waiting: list[Statement] = []
        self._waiting_bytes = 0
        self._said: list[tuple[list[Statement], list[Row]]] | None = []
        self._said_count = self._said_bytes = 0
        self._ended: JournalError | None = None

    def tell(self, statement: Statement) -> None:
        """Run a statement, at the latest with the next question. Its error may be raised then."""
        self._waiting_bytes += statement.size()
        if len(self._waiting) < _WAITING_STATEMENTS and self._waiting_bytes < _WAITING_BYTES:
            self._waiting.append(statement)
        else:
            self.forgo_resuming()
            self.ask(statement)

    def ask(self, statement: Statement) -> list[Row]:
        """Run a statement, after those that wait, and return its rows."""
        batch, deadline = self._take(statement), 0.0
        while True:
            try:
                rows = self._connection.exchange(batch)
            except Dropped as dropped:
                deadline = deadline or time.monotonic() + self._pool.timeout
                self._resume(dropped, deadline)
            except BaseException:
                self.forgo_resuming()
                raise
            else:
                self._remember(batch, rows)
                return rows

    def commit(self, receipt: Receipt, then: Sequence[Statement]) -> None:
        """Commit exactly once, and post `then` without waiting for it."""
        # In a transaction that has failed, COMMIT alone would roll back in silence. The receipt is refused.
        self._waiting.append(receipt.write)
        batch, deadline = self._take(COMMIT), 0.0
        while True:
            try:
                self._connection.exchange(batch)
                if then:
                    self._connection.post(*then)
                self._end(_over())
                return
            except Dropped as dropped:
                deadline = deadline or time.monotonic() + self._pool.timeout
                if self._resume(dropped, deadline, receipt):
                    self.close(then=then)
                    return

    def forgo_resuming(self) -> None:
        """Stop remembering, when there would be too much to remember."""
        self._said = None

    def tables_changed(self) -> None:
        """Note that tables have been made or dropped."""
        self._connection.tables_are_as_of(None)

    def close(self, *, then: Sequence[Statement] = ()) -> None:
        """Roll back unless committed, and post `then`."""
        if self._ended is None:
            self._connection.post(ROLLBACK, *then)  # As one: the server reads no more once it finds us gone.
            self._end(_over())

    def _take(self, last: Statement) -> list[Statement]:
        if self._ended is not None:
            raise self._ended
        batch, self._waiting, self._waiting_bytes = [*self._waiting, last], [], 0
        return batch

    def _remember(self, batch: list[Statement], rows: list[Row]) -> None:
        if self._said is not None:
            self._said.append((batch, rows.copy()))
            self._said_count += len(batch)
            self._said_bytes += sum(map(Statement.size, batch)) + size_of(rows)
            if self._said_count > _REMEMBERED_STATEMENTS or self._said_bytes > _REMEMBERED_BYTES:
                self.forgo_resuming()

    def _end(self, error: JournalError) -> None:
        self._ended = error
        self._pool.give_back(self._connection)

    def _resume(self, dropped: Dropped, deadline: float, receipt: Receipt | None = None) -> bool:
        """Bring a new transaction to where the lost one was, unless its receipt shows that it committed."""
        where = self._pool.address.location
        gone = ConnectionLost(
            f"the connection to {where} dropped ({dropped}), and nothing changed: try again"
        )
        in_doubt = receipt is not None

        def again(connection: Connection) -> bool:
            nonlocal in_doubt
            head = self._begin(connection, deadline).head
            if receipt is not None and connection.exchange([receipt.find]):
                return True
            in_doubt = False
            if self._said is None or head != self.greeting.head:
                raise gone
            if any(connection.exchange(batch) != rows for batch, rows in self._said):
                raise gone
            return False

        self._end(gone)
        if not in_doubt and self._said is None:
            raise gone
        try:
            self._connection, committed = self._pool.borrow(again, deadline)
        except JournalError as error:
            if in_doubt:
                raise OutcomeUnknown(
                    f"the connection dropped during a commit, and then {error}. "
                    "Read the journal to learn whether it was committed"
                ) from None
            self._ended = error
            raise
        self._ended = None
        if not committed and time.monotonic() > deadline:  # Or a statement that always drops it never ends.
            self._connection.post(ROLLBACK)
            self._end(gone)
            raise gone
        return committed


def _over() -> Closed:
    return Closed("this transaction has ended: open another")
