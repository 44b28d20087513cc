"""Transactions: what a reader sees, what a writer may do, and what a projection's handler gets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from journal import catalog
from journal.catalog import Entry, Projector, Standing
from journal.codec import check_text
from journal.envelope import Envelope, Record, checksum
from journal.errors import BadStatement, Closed, Damaged, JournalError, Unstorable, VersionConflict
from journal.events import Event, EventTypes
from journal.leases import Leases, WritableLeases
from journal.log import COLUMNS, Selection, decode_page, read_page
from journal.statements import effect_of
from journal.store import Row, Session

T = TypeVar("T")

APPENDED = "journal/appended"
"""The topic that every commit with events rings."""

MAX_STREAM_CHARACTERS = 600
MAX_EVENT_BYTES = 256 << 20

_INSERT = f"INSERT INTO events ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


def select(
    after: int,
    through: int | None,
    stream: str | None,
    stream_prefix: str | None,
    types: Iterable[type[Event] | str] | None,
) -> Selection:
    tags = None if types is None else tuple(t if isinstance(t, str) else t.__tag__ for t in types)
    for text in (stream, stream_prefix, *(tags or ())):
        check_text(text or "", "the filter")
    return Selection(after, through, stream, stream_prefix, tags)


class Transaction:
    """A snapshot of the log and its projections. It is dead after its `with` block."""

    def __init__(self, session: Session, types: EventTypes, position: int, now: int) -> None:
        self.position = position
        """The position of the last event, or 0."""
        self.now = now
        """The time at which the transaction began, which is the time of the events it appends."""
        self._open_session: Session | None = session
        self._types = types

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
        for page in self._pages(select(after, through, stream, stream_prefix, types)):
            yield from decode_page(page, self._types)

    def event(self, stream: str, version: int) -> Record | None:
        """Return one event of a stream."""
        rows = self.execute(
            f"SELECT {COLUMNS} FROM events WHERE stream = ? AND version = ?", (stream, version)
        )
        return next(decode_page(rows, self._types), None)

    def envelopes(self, *, after: int = 0, through: int | None = None) -> Iterator[Envelope]:
        """Yield events as they are stored, whether or not they are intact."""
        for page in self._pages(Selection(after, through)):
            yield from map(Envelope._make, page)

    def version(self, stream: str) -> int:
        """Return the number of events in a stream."""
        version: int | None = self._run("SELECT max(version) FROM events WHERE stream = ?", (stream,))[0][0]
        return version or 0

    def leases(self, kind: str) -> Leases:
        """Return the leases of one kind."""
        return Leases(kind, self.session.lease_time(self.now), self._run)

    def catalog(self) -> dict[str, Entry]:
        """Return the projections that the journal holds, by name, with or without their code."""
        return catalog.read_entries(self.session)

    @property
    def session(self) -> Session:
        """The store's own transaction, for tools that check or repair a journal. It guards nothing."""
        if self._open_session is None:
            raise Closed("this transaction ended with its `with` block: open another")
        return self._open_session

    def _end(self) -> None:
        session, self._open_session = self.session, None
        session.close()

    def _run(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        return self.session.execute(sql, parameters)

    def _flush(self) -> None:
        """Make appended events visible to queries."""

    def _pages(self, first: Selection) -> Iterator[list[Row]]:
        selection: Selection | None = first
        while selection is not None:
            self._flush()
            page, selection = read_page(self.session, selection)
            yield page


class Tables:
    """What a projection's handler gets: its own tables, and the record that it is applying."""

    __slots__ = ("_projector", "_transaction", "record")

    def __init__(self, transaction: Transaction, projector: Projector, record: Record) -> None:
        self.record = record
        self._transaction = transaction
        self._projector = projector

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run one statement, with `?` for each parameter, and return its rows."""
        for table in effect_of(sql).writes:
            if table not in self._projector.tables:
                raise BadStatement(
                    f"projection {self._projector.name!r} may write only the tables in its schema, not {table}"
                )
        return self._transaction._run(sql, parameters)


class WriteTransaction(Transaction):
    """The journal's only writer, until its `with` block commits or an exception rolls it back."""

    def __init__(
        self, session: Session, types: EventTypes, position: int, now: int, standing: Standing
    ) -> None:
        super().__init__(session, types, position, now)
        self._first_position = position + 1
        self._standing = standing
        self._unsent: list[Row] = []
        self._versions: dict[str, int] = {}
        self._marked_tags: set[str] = set()
        self._topics: set[str] = set()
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
        for data, event in [self._encode(event) for event in events]:
            version += 1
            self.position += 1
            tag = event.__tag__
            fields = (
                self.position,
                self._first_position,
                stream,
                version,
                tag,
                event.__shape__,
                self.now,
                data,
            )
            self._unsent.append((*fields, checksum(*fields)))
            self._versions[stream] = version
            if projectors := self._standing.ours.get(tag):
                record = Record(self.position, self._first_position, stream, version, tag, self.now, event)
                self._apply(projectors, record)
            if tag in self._standing.others:
                self._mark_others(tag)
        return version

    def restore(self, envelopes: Iterable[Envelope]) -> None:
        """Add another journal's events as they are, with their positions and times."""
        for envelope in envelopes:
            if not envelope.intact or envelope.position <= self.position:
                raise Damaged(f"the event at position {envelope.position} is changed or out of order")
            self.position = envelope.position
            self._unsent.append(envelope)
            self._versions.pop(envelope.stream, None)
            if projectors := self._standing.ours.get(envelope.type):
                self._apply(projectors, next(decode_page([envelope], self._types)))
            if envelope.type in self._standing.others:
                self._mark_others(envelope.type)
            if len(self._unsent) >= 256 or len(envelope.data) > 1 << 16:
                self._flush()
        self._flush()

    def rebuild(self, projector: Projector) -> None:
        """Drop a projection's tables, and fill new ones from the log."""
        self._types.add(projector.handlers)
        self._guarded(catalog.reset, projector, self.catalog())
        self._replay(projector, after=0)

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

    def leases(self, kind: str) -> WritableLeases:
        return WritableLeases(kind, self.session.lease_time(self.now), self._run)

    def isolated(self, work: "Callable[[WriteTransaction], T]") -> T:
        """Call `work`. If it raises, undo what it did, and leave the rest of the transaction usable."""
        self._flush()
        self._run("SAVEPOINT isolated")
        position = self.position
        try:
            result = work(self)
            self._ensure_usable()
        except Exception as error:
            self._undo_to_savepoint(position, error)
            raise
        self._run("RELEASE isolated")
        return result

    def _undo_to_savepoint(self, position: int, cause: Exception) -> None:
        try:
            self.session.execute("ROLLBACK TO isolated")
            self.session.execute("RELEASE isolated")
        except JournalError:
            self._failure = self._failure or cause  # The store has dropped the whole transaction.
            return
        self._failure = None
        self.position = position
        self._unsent.clear()
        self._versions.clear()
        self._marked_tags.clear()

    def _catch_up(self) -> None:
        for projector in self._standing.behind:
            entry = self.catalog().get(projector.name)
            if entry is not None and entry.version == projector.version and entry.missed_from is not None:
                self._replay(projector, after=entry.missed_from - 1)
            else:
                self.rebuild(projector)

    def _replay(self, projector: Projector, *, after: int) -> None:
        for record in self.events(after=after, types=projector.handlers):
            self._apply((projector,), record)
        catalog.mark_current(self.session, projector)

    def _encode(self, event: Event) -> tuple[str, Event]:
        try:
            data, copy = self._types.codec(type(event)).round_trip(event)
            if len(data) > MAX_EVENT_BYTES:
                raise Unstorable(f"it takes {len(data):,} bytes, and the limit is {MAX_EVENT_BYTES:,}")
        except Unstorable as error:
            raise Unstorable(f"{event.__tag__} cannot be stored: {error}") from None
        return data.decode(), copy

    def _apply(self, projectors: Iterable[Projector], record: Record) -> None:
        for projector in projectors:
            tables = Tables(self, projector, record)
            try:
                for handler in projector.handlers[type(record.event)]:
                    handler(tables, record.event)
            except BaseException as error:
                error.add_note(f"projection {projector.name!r}, {record.type} at position {record.position}")
                self._failure = error
                raise

    def _mark_others(self, tag: str) -> None:
        if tag not in self._marked_tags:
            self._guarded(catalog.mark_missed, self._standing.others[tag], self.position)
            self._marked_tags.add(tag)

    def _run(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        self._ensure_usable()
        try:
            return self.session.execute(sql, parameters)
        except BaseException as error:
            self._failure = error
            raise

    def _flush(self) -> None:
        if self._unsent:
            rows, self._unsent = self._unsent, []
            self._guarded(lambda session: session.execute_many(_INSERT, rows))

    def _guarded(self, write: Callable[..., None], *arguments: object) -> None:
        self._ensure_usable()
        try:
            write(self.session, *arguments)
        except BaseException as error:
            self._failure = error
            raise

    def _ensure_usable(self) -> None:
        if self.session and self._failure is not None:
            raise self._failure

    def _commit(self) -> set[str]:
        """Commit, and return the topics to ring."""
        self._ensure_usable()
        if self.position >= self._first_position:
            self._flush()
            self._run("UPDATE journal_head SET position = ?", (self.position,))
            self._topics.add(APPENDED)
        self.session.commit(self._topics)
        return self._topics
