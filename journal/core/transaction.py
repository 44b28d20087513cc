"""Transactions: what a reader sees, and what a writer may do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

from journal.common.clock import Clock
from journal.core import catalog, pruning
from journal.core.catalog import Entry, Projector, Standing
from journal.core.codec import check_text
from journal.core.envelope import Envelope, Record, checksum
from journal.core.events import Event, EventTypes
from journal.core.leases import Leases, WritableLeases
from journal.core.log import (
    COLUMNS,
    Selection,
    decode_page,
    read_envelopes,
    read_page,
    read_stream_page,
    select,
)
from journal.core.statements import effect_of
from journal.core.store import Row, Session
from journal.core.tables import Tables
from journal.errors import (
    BadStatement,
    Closed,
    Damaged,
    JournalError,
    Unstorable,
    VersionConflict,
)

T = TypeVar("T")

APPENDED = "journal/appended"
"""The topic that every commit with events rings."""

MAX_STREAM_CHARACTERS = 600
MAX_EVENT_BYTES = 256 << 20

_UNSENT_LIMIT = 256
_INSERT = f"INSERT INTO events ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


def apply_records(session: Session, projector: Projector, records: Iterable[Record]) -> None:
    """Run a projection's handlers on the tables that a session holds."""
    Tables(projector, session.execute, session.execute_many)._apply(records)


class Transaction:
    """A snapshot of the log and its projections. It is dead after its `with` block."""

    def __init__(self, session: Session, types: EventTypes, position: int, clock: Clock) -> None:
        self.position = position
        """The position of the last event, or 0."""
        self.now = int(clock.now())
        """The time at which the transaction began, which is the time of the events it appends."""
        self._open_session: Session | None = session
        self._types = types
        self._clock = clock

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run one query, with `?` for each parameter, and return its rows."""
        effect = effect_of(sql)
        if effect.writes:
            raise BadStatement(
                f"only a projection's handler may write to {min(effect.writes)}: append an event instead"
            )
        if effect.reads_log:
            self._flush()
        return self._run(sql, parameters)

    def events(
        self,
        *,
        after: int = 0,
        through: int | None = None,
        stream: str | None = None,
        stream_prefix: str | None = None,
        types: Iterable[type[Event] | str] | None = None,
    ) -> Iterator[Record]:
        """Yield the events that pass every filter given, oldest first."""
        selection: Selection | None = select(self._types, after, through, stream, stream_prefix, types)
        while selection is not None:
            self._flush()
            page, selection = read_page(self.session, selection)
            yield from decode_page(page, self._types)

    def stream(self, name: str, after_version: int = 0) -> Iterator[Record]:
        """Yield the events of one stream that follow a stream version, oldest first."""
        check_text(name, "the stream's name")
        more = True
        while more:
            self._flush()
            page, more = read_stream_page(self.session, name, after_version)
            yield from decode_page(page, self._types)
            after_version = page[-1][3] if page else after_version

    def event(self, stream: str, version: int) -> Record | None:
        """Return one event of a stream."""
        rows = self.execute(
            f"SELECT {COLUMNS} FROM events WHERE stream = ? AND version = ?", (stream, version)
        )
        return next(decode_page(rows, self._types), None)

    def envelopes(self, *, after: int = 0, through: int | None = None) -> Iterator[Envelope]:
        """Yield events as they are stored, whether or not they are intact."""
        self._flush()
        for envelope in read_envelopes(self.session, Selection(after, through)):
            yield envelope
            self._ensure_usable()

    def version(self, stream: str) -> int:
        """Return the number of events in a stream, which is 0 again once it has been pruned."""
        version: int | None = self._run("SELECT max(version) FROM events WHERE stream = ?", (stream,))[0][0]
        return version or 0

    def leases(self, kind: str) -> Leases:
        """Return the leases of one kind."""
        return Leases(kind, self._lease_time(), self._run)

    def catalog(self) -> dict[str, Entry]:
        """Return the projections that the journal holds, by name, with or without their code."""
        return catalog.read_entries(self.session)

    @property
    def session(self) -> Session:
        """The store's own transaction, for tools that check or repair a journal. It guards nothing."""
        return self._unended()

    def _lease_time(self) -> int:
        """Return the time that holders of leases share, unless a clock of the caller's own rules."""
        session = self._ensure_usable()
        return session.lease_time(self.now) if type(self._clock) is Clock else self.now

    def _unended(self) -> Session:
        if self._open_session is None:
            raise Closed("this transaction ended with its `with` block: open another")
        return self._open_session

    def _end(self) -> None:
        session, self._open_session = self._unended(), None
        session.close()

    def _run(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        return self.session.execute(sql, parameters)

    def _flush(self) -> None:
        """Make appended events visible to queries."""

    def _ensure_usable(self) -> Session:
        return self._unended()


class WriteTransaction(Transaction):
    """The journal's only writer, until its `with` block commits or an exception rolls it back."""

    def __init__(
        self,
        session: Session,
        types: EventTypes,
        position: int,
        clock: Clock,
        standing: Standing,
        versions: dict[str, int],
    ) -> None:
        super().__init__(session, types, position, clock)
        self._began_after = position
        self._transaction = position + 1
        self._standing = standing
        self._unsent: list[Row] = []
        self._versions = versions
        self._marked_tags: set[str] = set()
        self._topics: set[str] = set()
        # How deep in `isolated` we are, and how many of those levels have needed a savepoint so far.
        self._depth = self._saved = 0
        # Set when a write stopped halfway. Catching that exception must not lead to a commit.
        self._failure: BaseException | None = None

    def append(self, stream: str, *events: Event, expected_version: int | None = None) -> int:
        """Add events to a stream, apply them to the projections, and return the stream's new version.

        With `expected_version`, raise `VersionConflict` unless the stream holds just that many events.
        A conflict or a value that cannot be stored changes nothing, so either may be caught.
        """
        version = self.version(stream)
        if expected_version is not None and expected_version != version:
            raise VersionConflict(stream, expected_version, version)
        position, transaction, now = self.position, self._transaction, self.now
        batches: dict[Projector, list[Record]] = {}
        for data, event in [self._encode(event) for event in events]:
            version += 1
            self.position = position = position + 1
            tag, shape = event.__tag__, event.__shape__
            sealed = checksum(position, transaction, stream, version, tag, shape, now, data)
            self._unsent.append((position, transaction, stream, version, tag, shape, now, data, sealed))
            self._versions[stream] = version
            for projector in self._standing.ours.get(tag, ()):
                record = Record(position, transaction, stream, version, tag, now, event)
                batches.setdefault(projector, []).append(record)
            if tag in self._standing.others:
                self._mark_others(tag)
        for projector, records in batches.items():
            self._apply(projector, records)
        return version

    def prune(self, streams: Iterable[str], *, tidied: Iterable[Projector] = ()) -> int:
        """Remove whole streams, record which positions went, and return how many events that was.

        Tables must stay a function of what is left, so each projection that handles a removed event
        is rebuilt: now if it is attached, or else when it next is. Name in `tidied` the attached ones
        that an event of your own, in this transaction, puts right. `Journal.compact` frees the space.
        """
        if isinstance(streams, str):
            raise TypeError(f"prune takes several streams: write [{streams!r}]")
        attached = self._standing.projectors
        spared = {projector.name for projector in tidied} & attached.keys()
        self._flush()
        with self._all_or_nothing() as session:
            counts = pruning.doom(session, streams)
            for event in pruning.remove_doomed(session):
                self.append(pruning.STREAM, event)
                self._flush()
            self._versions.clear()
            for name, entry in self.catalog().items():
                if name in spared or counts.keys().isdisjoint(entry.definition.tags):
                    continue
                if name in attached:
                    self.rebuild(attached[name])
                else:
                    catalog.write_entry(session, name, entry._replace(missed_from=catalog.STALE))
        return sum(counts.values())

    def restore(self, envelopes: Iterable[Envelope]) -> int:
        """Add another journal's events as they are, with their positions and times, and count them."""
        count = transaction = 0
        with self._all_or_nothing():
            for envelope in envelopes:
                if fault := self._fault_of(envelope, transaction):
                    raise Damaged(f"the event at position {envelope.position} {fault}")
                self.position, transaction = envelope.position, envelope.transaction
                self._unsent.append(envelope)
                self._versions[envelope.stream] = envelope.version
                for projector in self._standing.ours.get(envelope.type, ()):
                    self._apply(projector, decode_page([envelope], self._types))
                if envelope.type in self._standing.others:
                    self._mark_others(envelope.type)
                if len(self._unsent) >= _UNSENT_LIMIT or len(envelope.data) > 1 << 16:
                    self._flush()
                    self._versions.clear()
                count += 1
        self._flush()
        self._transaction = self.position + 1
        return count

    def rebuild(self, projector: Projector, records: Iterable[Record] | None = None) -> None:
        """Drop a projection's tables, and fill new ones from the log, or from `records` in its place."""
        with self._all_or_nothing() as session:
            with catalog.reset(session, projector, self.catalog()) as building:
                records = self.events(types=projector.handlers) if records is None else records
                apply_records(building, projector, records)
            catalog.mark_current(session, projector)

    def ring(self, *topics: str) -> None:
        """Wake those who watch these topics, once this transaction has committed."""
        self._ensure_usable()
        self._topics.update(topics)

    def version(self, stream: str) -> int:
        self._ensure_usable()
        version = self._versions.get(stream)
        if version is None:
            if not isinstance(stream, str) or not 0 < len(stream) <= MAX_STREAM_CHARACTERS:
                raise Unstorable(f"a stream's name is text of 1 to {MAX_STREAM_CHARACTERS} characters")
            check_text(stream, "the stream's name")
            version = self._versions[stream] = super().version(stream)
        return version

    def stream(self, name: str, after_version: int = 0) -> Iterator[Record]:
        # A writer mostly asks for what it has just appended, which is still at hand.
        self._ensure_usable()
        if name in self._versions and (count := self._versions[name] - after_version) >= 0:
            newest_first = (row for row in reversed(self._unsent) if row[2] == name)
            if len(rows := list(islice(newest_first, count))) == count:
                return decode_page(rows[::-1], self._types)
        return super().stream(name, after_version)

    def leases(self, kind: str) -> WritableLeases:
        return WritableLeases(kind, self._lease_time(), self._run)

    def attach(self, *, projections: Iterable[Projector] = (), events: Iterable[type[Event]] = ()) -> None:
        """Like `Journal.attach`, for code that finds out only in a transaction what it needs."""
        self._types.add(events)
        before = self._standing.projectors
        projectors = catalog.joined(before, projections, self._types)
        if len(projectors) > len(before):
            with self._all_or_nothing():
                self._standing = catalog.compare(self._standing.counter, self.catalog(), projectors)
                self._catch_up()

    def isolated(self, work: "Callable[[WriteTransaction], T]") -> T:
        """Call `work`. If it raises, undo what it did, and leave the rest of the transaction usable."""
        # Work that only appends runs no statement, and is undone by forgetting. So a savepoint waits
        # until something needs the session, and a whole group's events can go out together.
        self._ensure_usable()
        position, unsent, count, standing = self.position, self._unsent, len(self._unsent), self._standing
        self._depth += 1
        try:
            result = work(self)
            session = self._ensure_usable()
            if self._saved == self._depth:
                session.release(f"isolated_{self._depth}")
        except Exception as error:
            self._standing = standing
            self._undo(position, unsent[:count], error)
            raise
        finally:
            self._depth -= 1
            self._saved = min(self._saved, self._depth)
        return result

    @property
    def session(self) -> Session:
        session = self._unended()
        self._save(session)
        return session

    def _save(self, session: Session) -> None:
        while self._saved < self._depth:
            self._saved += 1
            session.savepoint(f"isolated_{self._saved}")

    def _undo(self, position: int, unsent: list[Row], cause: Exception) -> None:
        if self._saved == self._depth:
            try:
                self._unended().undo(f"isolated_{self._depth}")
            except JournalError as error:  # The store has dropped the whole transaction.
                is_a_consequence = isinstance(error, BadStatement | Closed)
                self._failure = (self._failure or cause) if is_a_consequence else error
                return
        self._failure = None
        self.position = position
        self._unsent = unsent
        self._versions.clear()
        self._versions.update((row[2], row[3]) for row in unsent)
        self._marked_tags.clear()

    def _catch_up(self) -> None:
        for projector in self._standing.behind:
            entry = self.catalog().get(projector.name)
            if entry and entry.version == projector.version and entry.missed_from:
                self._apply(projector, self.events(after=entry.missed_from - 1, types=projector.handlers))
                catalog.mark_current(self.session, projector)
            else:
                self.rebuild(projector)

    def _fault_of(self, envelope: Envelope, transaction: int) -> str | None:
        """Say why a stored event cannot come next, after one of that transaction."""
        if not envelope.intact:
            return "does not match its checksum"
        if envelope.position <= self.position:
            return f"is repeated or out of order, after position {self.position}"
        if (
            envelope.transaction != transaction
            and not self.position < envelope.transaction <= envelope.position
        ):
            return f"cannot belong to transaction {envelope.transaction}"
        if envelope.version != (expected := self.version(envelope.stream) + 1):
            return (
                f"has version {envelope.version} of stream {envelope.stream!r}, where {expected} comes next"
            )
        return None

    def _encode(self, event: Event) -> tuple[str, Event]:
        try:
            data, copy = self._types.codec(type(event)).round_trip(event)
            if len(data) > MAX_EVENT_BYTES:
                raise Unstorable(f"it takes {len(data):,} bytes, and the limit is {MAX_EVENT_BYTES:,}")
        except Unstorable as error:
            raise Unstorable(f"{event.__tag__} cannot be stored: {error}") from None
        return data.decode(), copy

    def _apply(self, projector: Projector, records: Iterable[Record]) -> None:
        try:
            Tables(projector, self._run, self._run_many)._apply(records)
        except BaseException as error:
            self._failure = error
            raise

    def _mark_others(self, tag: str) -> None:
        if tag not in self._marked_tags:
            with self._all_or_nothing() as session:
                catalog.mark_missed(session, self._standing.others[tag], self.position)
            self._marked_tags.add(tag)

    def _run(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        session = self._ensure_usable()
        try:
            if self._saved < self._depth:
                self._save(session)
            return session.execute(sql, parameters)
        except BaseException as error:
            self._failure = error
            raise

    def _run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self._all_or_nothing() as session:
            session.execute_many(sql, rows)

    def _flush(self) -> None:
        if self._unsent:
            rows, self._unsent = self._unsent, []
            self._run_many(_INSERT, rows)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[Session]:
        session = self._ensure_usable()
        try:
            self._save(session)
            yield session
        except BaseException as error:
            self._failure = error
            raise

    def _ensure_usable(self) -> Session:
        session = self._open_session or self._unended()
        if self._failure is not None:
            raise self._failure
        return session

    def _commit(self) -> None:
        session = self._ensure_usable()
        if self._unsent:  # Not by `_flush`, whose care for a caught failure each commit would pay for.
            session.execute_many(_INSERT, self._unsent)
        if self.position > self._began_after:
            session.execute("UPDATE journal_head SET position = ?", (self.position,))
            self._topics.add(APPENDED)
        session.commit(self._topics)
