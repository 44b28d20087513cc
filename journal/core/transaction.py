"""Transactions: what a reader sees, and what a writer may do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from journal.common.clock import Clock
from journal.core import catalog, log, pruning
from journal.core.catalog import Entry
from journal.core.codec import check_text
from journal.core.envelope import Envelope, Record, checksum
from journal.core.events import Event, EventTypes
from journal.core.leases import Leases, WritableLeases
from journal.core.statements import effect_of
from journal.core.store import Row, Session
from journal.core.tables import Projector, apply_records
from journal.core.transaction_state import ReadState, WriteState
from journal.errors import BadStatement, Damaged, Unstorable, VersionConflict

T = TypeVar("T")

MAX_STREAM_CHARACTERS = 600
MAX_EVENT_BYTES = 256 << 20

_UNSENT_LIMIT = 256


class Transaction:
    """A snapshot of the log and its projections. It cannot be used after its `with` block."""

    def __init__(self, state: ReadState, types: EventTypes, clock: Clock) -> None:
        self.position = state.head
        """The position of the last event, or 0."""
        self.now = int(clock.now())
        """The time at which the transaction began, which is the time of the events it appends."""
        self._state = state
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
            self._state.flush()
        return self._state.execute(sql, parameters)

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
        query: log.EventQuery | None
        query = log.checked_query(self._types, after, through, stream, stream_prefix, types)
        while query is not None:
            self._state.flush()
            page, query = log.read_page(self.session, query)
            yield from log.decode_page(page, self._types)

    def stream(self, name: str, after_version: int = 0) -> Iterator[Record]:
        """Yield the events of one stream that follow a stream version, oldest first."""
        check_text(name, "the stream's name")
        more = True
        while more:
            self._state.flush()
            page, more = log.read_stream_page(self.session, name, after_version)
            yield from log.decode_page(page, self._types)
            after_version = page[-1][3] if page else after_version

    def event(self, stream: str, version: int) -> Record | None:
        """Return one event of a stream."""
        rows = self.execute(
            f"SELECT {log.COLUMNS} FROM events WHERE stream = ? AND version = ?", (stream, version)
        )
        return next(log.decode_page(rows, self._types), None)

    def envelopes(self, *, after: int = 0, through: int | None = None) -> Iterator[Envelope]:
        """Yield events as they are stored, whether or not they are intact."""
        self._state.flush()
        for envelope in log.read_envelopes(self.session, log.EventQuery(after, through)):
            yield envelope
            self._state.check_usable()

    def version(self, stream: str) -> int:
        """Return the number of events in a stream, which is 0 again once it has been pruned."""
        [(version,)] = self._state.execute("SELECT max(version) FROM events WHERE stream = ?", (stream,))
        return version or 0

    def leases(self, kind: str) -> Leases:
        """Return the leases of one kind."""
        return Leases(kind, self._lease_time(), self._state.execute)

    def catalog(self) -> dict[str, Entry]:
        """Return the projections that the journal holds, by name, with or without their code."""
        return catalog.read_entries(self.session)

    @property
    def session(self) -> Session:
        """The store's own transaction, for tools that check or repair a journal. It makes no checks."""
        return self._state.session()

    def _lease_time(self) -> int:
        """Return the store's time for leases, unless the journal was given a clock of its own."""
        session = self._state.check_usable()
        return session.lease_time(self.now) if type(self._clock) is Clock else self.now


class WriteTransaction(Transaction):
    """The journal's only writer, until its `with` block commits or an exception rolls it back."""

    _state: WriteState

    def __init__(self, state: WriteState, types: EventTypes, clock: Clock) -> None:
        """Begin by bringing the attached projections up to date."""
        super().__init__(state, types, clock)
        self._transaction = state.head + 1
        self._marked_tags: set[str] = set()
        self._catch_up()

    def append(self, stream: str, *events: Event, expected_version: int | None = None) -> int:
        """Add events to a stream, apply them to the projections, and return the stream's new version.

        With `expected_version`, raise `VersionConflict` unless the stream holds just that many events.
        A conflict or a value that cannot be stored changes nothing, so either may be caught.
        """
        version = self.version(stream)
        if expected_version is not None and expected_version != version:
            raise VersionConflict(stream, expected_version, version)
        state = self._state
        position, transaction, now = self.position, self._transaction, self.now
        batches: dict[Projector, list[Record]] = {}
        for data, event in [self._encode(event) for event in events]:
            version += 1
            self.position = position = position + 1
            tag, shape = event.__tag__, event.__shape__
            crc = checksum(position, transaction, stream, version, tag, shape, now, data)
            state.unsent.append((position, transaction, stream, version, tag, shape, now, data, crc))
            state.versions[stream] = version
            for projector in state.comparison.attached_by_tag.get(tag, ()):
                record = Record(position, transaction, stream, version, tag, now, event)
                batches.setdefault(projector, []).append(record)
            if tag in state.comparison.unattached_by_tag:
                self._mark_unattached_as_behind(tag)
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
        attached = self._state.comparison.projectors
        spared = {projector.name for projector in tidied} & attached.keys()
        self._state.flush()
        with self._state.all_or_nothing() as session:
            counts = pruning.mark_streams(session, streams)
            for event in pruning.remove_marked(session):
                self.append(pruning.STREAM, event)
                self._state.flush()
            self._state.versions.clear()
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
        state = self._state
        count = transaction = 0
        with state.all_or_nothing():
            for envelope in envelopes:
                if fault := self._fault_of(envelope, transaction):
                    raise Damaged(f"the event at position {envelope.position} {fault}")
                self.position, transaction = envelope.position, envelope.transaction
                state.unsent.append(envelope)
                state.versions[envelope.stream] = envelope.version
                for projector in state.comparison.attached_by_tag.get(envelope.type, ()):
                    self._apply(projector, log.decode_page([envelope], self._types))
                if envelope.type in state.comparison.unattached_by_tag:
                    self._mark_unattached_as_behind(envelope.type)
                if len(state.unsent) >= _UNSENT_LIMIT or len(envelope.data) > 1 << 16:
                    state.flush()
                    state.versions.clear()
                count += 1
        state.flush()
        self._transaction = self.position + 1
        return count

    def rebuild(self, projector: Projector, records: Iterable[Record] | None = None) -> None:
        """Drop a projection's tables, and fill new ones from the log, or from `records` in its place."""
        with self._state.all_or_nothing() as session:
            with catalog.reset(session, projector, self.catalog()) as building:
                records = self.events(types=projector.handlers) if records is None else records
                apply_records(building, projector, records)
            catalog.mark_current(session, projector)

    def ring(self, *topics: str) -> None:
        """Wake those who watch these topics, once this transaction has committed."""
        self._state.check_usable()
        self._state.topics.update(topics)

    def version(self, stream: str) -> int:
        self._state.check_usable()
        version = self._state.versions.get(stream)
        if version is None:
            if not isinstance(stream, str) or not 0 < len(stream) <= MAX_STREAM_CHARACTERS:
                raise Unstorable(f"a stream's name is text of 1 to {MAX_STREAM_CHARACTERS} characters")
            check_text(stream, "the stream's name")
            version = self._state.versions[stream] = super().version(stream)
        return version

    def stream(self, name: str, after_version: int = 0) -> Iterator[Record]:
        # A writer mostly asks for what it has just appended, which is still in memory.
        self._state.check_usable()
        if name in self._state.versions and (count := self._state.versions[name] - after_version) >= 0:
            newest_first = (row for row in reversed(self._state.unsent) if row[2] == name)
            if len(rows := list(islice(newest_first, count))) == count:
                return log.decode_page(rows[::-1], self._types)
        return super().stream(name, after_version)

    def appended(self, after: int, types: Iterable[type[Event]]) -> Iterator[Record]:
        """Like `events`, with no query if all that follows the position is still in memory."""
        self._state.check_usable()
        unsent, count = self._state.unsent, self.position - after
        if not 0 < count <= len(unsent):
            return self.events(after=after, types=types)
        tags = {kind.__tag__ for kind in types}
        return log.decode_page([row for row in unsent[-count:] if row[4] in tags], self._types)

    def leases(self, kind: str) -> WritableLeases:
        return WritableLeases(kind, self._lease_time(), self._state.execute)

    def attach(self, *, projections: Iterable[Projector] = (), events: Iterable[type[Event]] = ()) -> None:
        """Like `Journal.attach`, for code that finds out only in a transaction what it needs."""
        self._types.add(events)
        state = self._state
        before = state.comparison.projectors
        projectors = catalog.add_projectors(before, projections, self._types)
        if len(projectors) > len(before):
            with state.all_or_nothing():
                state.comparison = catalog.compare(
                    state.comparison.catalog_version, self.catalog(), projectors
                )
                self._catch_up()

    def isolated(self, work: "Callable[[WriteTransaction], T]") -> T:
        """Call `work`. If it raises, undo what it did, and leave the rest of the transaction usable."""
        state = self._state
        position, comparison, unsent, count = self.position, state.comparison, state.unsent, len(state.unsent)
        state.begin_isolated()
        try:
            result = work(self)
            state.keep_isolated()
        except Exception as error:
            self.position, state.comparison = position, comparison
            self._marked_tags.clear()
            state.undo_isolated(unsent[:count], error)
            raise
        finally:
            state.end_isolated()
        return result

    def _catch_up(self) -> None:
        for projector in self._state.comparison.behind:
            entry = self.catalog().get(projector.name)
            if entry and entry.version == projector.version and entry.missed_from:
                self._apply(projector, self.events(after=entry.missed_from - 1, types=projector.handlers))
                catalog.mark_current(self.session, projector)
            else:
                self.rebuild(projector)

    def _fault_of(self, envelope: Envelope, transaction: int) -> str | None:
        """Say why a stored event cannot come next, given the `transaction` of the event before it."""
        if not envelope.intact:
            return "does not match its checksum"
        if envelope.position <= self.position:
            return f"is repeated or out of order, after position {self.position}"
        begins_here = self.position < envelope.transaction <= envelope.position
        if envelope.transaction != transaction and not begins_here:
            return f"cannot belong to transaction {envelope.transaction}"
        stream, version = envelope.stream, envelope.version
        if version != (expected := self.version(stream) + 1):
            return f"has version {version} of stream {stream!r}, where {expected} comes next"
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
            apply_records(self._state, projector, records)
        except BaseException as error:
            self._state.failure = error
            raise

    def _mark_unattached_as_behind(self, tag: str) -> None:
        if tag not in self._marked_tags:
            with self._state.all_or_nothing() as session:
                catalog.mark_missed(session, self._state.comparison.unattached_by_tag[tag], self.position)
            self._marked_tags.add(tag)
