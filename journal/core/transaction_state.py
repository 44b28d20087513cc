"""The journal's side of a transaction: what it has gathered so far, and how it commits and ends.

`Journal` makes a state and hands its caller a `Transaction` over it. Only the state has `commit` and
`close`, so code inside a `with` block cannot end the transaction early.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from journal.core.catalog import Comparison
from journal.core.log import INSERT_EVENT
from journal.core.store import Row, Session
from journal.errors import BadStatement, Closed, JournalError

APPENDED = "journal/appended"
"""The topic that every commit with events rings."""


class ReadState:
    """A store's session, until it is closed. `head` is the log's last position when it began."""

    def __init__(self, session: Session, head: int, comparison: Comparison) -> None:
        self._session: Session | None = session
        self.head = head
        self.comparison = comparison

    def check_usable(self) -> Session:
        """Return the session, or raise if the transaction cannot go on."""
        if self._session is None:
            raise Closed("this transaction ended with its `with` block: open another")
        return self._session

    def session(self) -> Session:
        """Return the session, ready to run statements."""
        return self.check_usable()

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        return self.check_usable().execute(sql, parameters)

    def flush(self) -> None:
        """Make appended events visible to queries."""

    def close(self) -> None:
        """End the transaction, and roll back whatever has not been committed."""
        session, self._session = self._session, None
        if session is not None:
            session.close()


class WriteState(ReadState):
    """Holds appended events back until a query or the commit needs them, so that they go out together."""

    def __init__(self, session: Session, head: int, comparison: Comparison) -> None:
        super().__init__(session, head, comparison)
        self.unsent: list[Row] = []
        self.versions: dict[str, int] = {}
        """The version of each stream that has been looked up or appended to."""
        self.topics: set[str] = set()
        self.failure: BaseException | None = None
        """Set when a write stopped halfway. Catching that exception must not lead to a commit."""
        # How deep in `isolated` we are, and how many of those levels have needed a savepoint so far.
        self._depth = self._savepoints = 0

    def check_usable(self) -> Session:
        session = self._session or super().check_usable()
        if self.failure is not None:
            raise self.failure
        return session

    def session(self) -> Session:
        session = super().check_usable()
        while self._savepoints < self._depth:
            self._savepoints += 1
            session.savepoint(f"isolated_{self._savepoints}")
        return session

    @contextmanager
    def all_or_nothing(self) -> Iterator[Session]:
        """Give the session. If the block raises, the transaction can no longer commit."""
        self.check_usable()
        try:
            yield self.session()
        except BaseException as error:
            self.failure = error
            raise

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        session = self.check_usable()
        try:  # This is `all_or_nothing` written out, since every statement would pay for the call.
            if self._savepoints < self._depth:
                self.session()
            return session.execute(sql, parameters)
        except BaseException as error:
            self.failure = error
            raise

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.all_or_nothing() as session:
            session.execute_many(sql, rows)

    def flush(self) -> None:
        if self.unsent:
            rows, self.unsent = self.unsent, []
            self.execute_many(INSERT_EVENT, rows)

    def begin_isolated(self) -> None:
        """Begin work that can be undone by itself. Its savepoint waits until it runs a statement."""
        self.check_usable()
        self._depth += 1

    def keep_isolated(self) -> None:
        """Keep what the isolated work has done."""
        session = self.check_usable()
        if self._savepoints == self._depth:
            session.release(f"isolated_{self._depth}")

    def undo_isolated(self, unsent: list[Row], cause: Exception) -> None:
        """Go back to where the work began, when the events in `unsent` were being held back."""
        if self._savepoints == self._depth:
            try:
                self.session().undo(f"isolated_{self._depth}")
            except JournalError as error:  # The store has dropped the whole transaction.
                is_a_consequence = isinstance(error, BadStatement | Closed)
                self.failure = (self.failure or cause) if is_a_consequence else error
                return
        self.failure = None
        self.unsent = unsent
        self.versions = {row[2]: row[3] for row in unsent}

    def end_isolated(self) -> None:
        self._depth -= 1
        self._savepoints = min(self._savepoints, self._depth)

    def commit(self, position: int) -> None:
        """Make the transaction durable, with `position` as the log's last."""
        session = self.check_usable()
        if self.unsent:  # `flush` would also record a failure, which costs time and is of no use here.
            session.execute_many(INSERT_EVENT, self.unsent)
        if position > self.head:
            session.execute("UPDATE journal_head SET position = ?", (position,))
            self.topics.add(APPENDED)
        session.commit(self.topics)
