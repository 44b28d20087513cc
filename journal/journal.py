"""The journal: an append-only log whose projections change in the same transaction."""

import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

from msgspec import Struct

from journal.common.clock import Clock
from journal.common.durations import Duration, seconds
from journal.common.locations import Location, is_url, parsed_url
from journal.core import catalog
from journal.core.catalog import Comparison
from journal.core.envelope import Record
from journal.core.events import Event, EventTypes
from journal.core.liveness import LivenessLock
from journal.core.log import EventQuery, checked_query, decode_page, read_page
from journal.core.pruning import Pruned
from journal.core.store import FORMAT, Session, Store, check_format
from journal.core.tables import Projector
from journal.core.transaction import Transaction, WriteTransaction
from journal.core.transaction_state import APPENDED, ReadState, WriteState
from journal.core.watch import Watch, Watches
from journal.errors import Closed, ConnectionLost, Damaged, NestedTransaction, ReadOnly, Unavailable

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from journal.core.group_commit import GroupCommit

T = TypeVar("T")
S = TypeVar("S", bound=ReadState)

Mode: TypeAlias = Literal["create", "write", "read"]

_LONGEST_WAIT = 365 * 86_400.0
_REMEMBERED_STREAMS = 20_000


def open_store(location: Location, *, mode: str, durability: str = "full", timeout: float = 30) -> Store:
    """Open the store that a location names. Mode `"salvage"` reads whatever a damaged one still holds."""
    options: dict[str, Any] = {"mode": mode, "durability": durability, "timeout": timeout}
    if is_url(location):
        parsed_url(os.fspath(location))  # Refuse a bad URL before asking for a driver to be installed.
        store: Store = postgres().open_postgres(os.fspath(location), **options)
        return store
    from journal.stores.sqlite.opening import open_sqlite  # APSW is slow to import.

    return open_sqlite(os.fspath(location), **options)


def postgres() -> ModuleType:
    """Return the PostgreSQL store, whose driver is slow to import and may not be installed."""
    try:
        import journal.stores.postgres
    except ImportError as error:
        from journal.common.extras import needs_extra

        raise Unavailable(needs_extra("a journal at a URL", "postgres")) from error
    return journal.stores.postgres


def _lock_timeout(timeout: Duration) -> float:
    # To a lock, a negative timeout means for ever and an infinite one is an error.
    return min(length, _LONGEST_WAIT) if (length := seconds(timeout)) > 0 else 0.0


class _LastCommit(Struct):
    """The stream versions after our last commit. Until someone else appends, each saves a query."""

    continuity: int
    position: int
    versions: dict[str, int]


class _Thread(threading.local):
    # One flag for all journals: a thread that held two write locks could deadlock with another.
    writing = False


_thread = _Thread()


class Journal:
    """An open journal. Threads may share one, and any number of processes may open the same one.

    `mode` is `"create"` to make the journal if it is missing, `"write"` to require it, and `"read"`
    to leave it exactly as it is. With `durability="normal"` commits are faster, and a power cut may
    lose the last of them. A writer waits up to `timeout` for its turn, and anyone that long for a
    server that has gone away.
    """

    def __init__(
        self,
        location: Location | Store,
        *,
        projections: Iterable[Projector] = (),
        events: Iterable[type[Event]] = (),
        clock: Clock | None = None,
        mode: Mode = "create",
        durability: Literal["full", "normal"] = "full",
        timeout: Duration = 30,
    ) -> None:
        if mode not in ("create", "write", "read") or durability not in ("full", "normal"):
            raise ValueError("mode is 'create', 'write' or 'read', and durability is 'full' or 'normal'")
        self.clock = clock or Clock()
        self._read_only = mode == "read"
        self._timeout = _lock_timeout(timeout)
        self._types = EventTypes()
        self._projectors: Mapping[str, Projector] = {}
        self._comparison: Comparison | None = None
        self._last_commit: _LastCommit | None = None
        self._watches = Watches()
        self._groups: dict[AbstractEventLoop, GroupCommit] = {}
        self._closed = False
        self._store: Store = (
            open_store(location, mode=mode, durability=durability, timeout=self._timeout)
            if isinstance(location, str | os.PathLike)
            else location
        )
        try:
            self.attach(projections=projections, events=[Pruned, *events])
        except BaseException:
            self.close()
            raise

    @property
    def location(self) -> str:
        """Where the journal is, in a form that is safe to print."""
        return self._store.location

    @property
    def projections(self) -> tuple[Projector, ...]:
        """The projections whose code this process has."""
        return tuple(self._projectors.values())

    def attach(self, *, projections: Iterable[Projector] = (), events: Iterable[type[Event]] = ()) -> None:
        """Add projections and event classes to an open journal, and bring the projections up to date."""
        self._types.add(events)
        before = self._projectors
        self._projectors = catalog.add_projectors(before, projections, self._types)
        try:
            with self.read():
                pass
        except BaseException:
            self._projectors = before
            raise

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """Open a snapshot, in which every attached projection is up to date. It blocks nobody."""
        state = self._begin_read()
        try:
            yield Transaction(state, self._types, self.clock)
        finally:
            state.close()

    @contextmanager
    def write(self, *, timeout: Duration | None = None) -> Iterator[WriteTransaction]:
        """Become the only writer. The block commits durably when it ends, or rolls back if it raises."""
        wait = self._timeout if timeout is None else _lock_timeout(timeout)
        session = self._writable_store().begin_write(wait)
        state = self._start(WriteState, session)
        try:
            _thread.writing = True
            last, self._last_commit = self._last_commit, None
            if last and (last.continuity, last.position) == (session.continuity, state.head):
                state.versions = last.versions
            tx = WriteTransaction(state, self._types, self.clock)
            yield tx
            state.commit(tx.position)
            if len(state.versions) <= _REMEMBERED_STREAMS:
                self._last_commit = _LastCommit(session.continuity, tx.position, state.versions)
        finally:
            _thread.writing = False
            state.close()
        if len(state.comparison.projectors) > len(self._projectors):  # The transaction attached some.
            self._projectors = state.comparison.projectors
        self._watches.ring(state.topics)

    def awrite(self, work: Callable[[WriteTransaction], T]) -> Awaitable[T]:
        """Call `work` in a write transaction, and give its result once that has committed.

        Calls made in one turn of the event loop share a commit, and one that raises spares the
        others. `work` may run in another thread, so it should touch only its transaction. If a
        server's connection drops before the commit, it may be called again in a new transaction.
        """
        return self.group_commit().submit(work)

    def group_commit(self) -> "GroupCommit":
        """Return the running event loop's group commit, which `awrite` and the engine hand work to."""
        import asyncio  # Importing it takes longer than a short command's work.

        loop = asyncio.get_running_loop()
        if (group := self._groups.get(loop)) is None:
            from journal.core.group_commit import GroupCommit

            group = GroupCommit(loop, self.write, remote=self._store.remote)
            still_open = {other: its for other, its in self._groups.items() if not other.is_closed()}
            self._groups = {**still_open, loop: group}
        return group

    def events(
        self,
        *,
        after: int = 0,
        through: int | None = None,
        stream: str | None = None,
        stream_prefix: str | None = None,
        types: Iterable[type[Event] | str] | None = None,
    ) -> Iterator[Record]:
        """Yield the events that pass every filter given, oldest first, up to the last that exists now.

        No snapshot stays open between pages, so the caller may be slow, and may write.
        """
        if through is None:
            with self.read() as tx:
                through = tx.position
        query, more = checked_query(self._types, after, through, stream, stream_prefix, types), True
        while more:
            records, query, more = self._next_page(query)
            yield from records

    def follow(
        self,
        *,
        after: int = 0,
        stream: str | None = None,
        stream_prefix: str | None = None,
        types: Iterable[type[Event] | str] | None = None,
    ) -> Generator[Record]:
        """Like `events`, and then yield each new event as it commits, until the journal is closed."""
        query = checked_query(self._types, after, None, stream, stream_prefix, types)
        with self.watch(APPENDED) as watch, suppress(Closed):
            while not self._closed:
                records, query, more = self._next_page(query)
                yield from records
                if not more:
                    watch.sleep()

    async def afollow(
        self,
        *,
        after: int = 0,
        stream: str | None = None,
        stream_prefix: str | None = None,
        types: Iterable[type[Event] | str] | None = None,
    ) -> AsyncGenerator[Record]:
        """Like `follow`, without blocking the event loop."""
        query = checked_query(self._types, after, None, stream, stream_prefix, types)
        with self.watch(APPENDED) as watch, suppress(Closed):
            while not self._closed:
                records, query, more = self._next_page(query)
                for record in records:
                    yield record
                await watch.asleep(timeout=0 if more else None)

    def compact(self) -> None:
        """Give the space that a prune has freed back to the file system. Writers wait; readers go on."""
        self._writable_store().compact(self._timeout)

    def scrub(self) -> bool:
        """Like `compact`, and leave no byte of what has been pruned in the database's files.

        Return false if that could not be done, as when an older snapshot stayed open for the whole `timeout`.
        """
        return self._writable_store().scrub(self._timeout)

    def watch(self, *topics: str) -> Watch:
        """Start listening for writers, in any process, who `ring` one of these topics."""
        return Watch(topics, self._open_store().listen(topics), self.clock, self._watches)

    def liveness_lock(self) -> LivenessLock:
        """Take a lock by which other processes can tell, at once, that this one has died."""
        return self._open_store().liveness.take()

    def has_died(self, proof: str) -> bool:
        """Return true only if the liveness lock with this `proof` is certainly no longer held."""
        return self._open_store().liveness.has_died(proof)

    def is_running(self, proof: str) -> bool | None:
        """Return whether that lock's process is running and not stopped, if that can be seen from here."""
        return self._open_store().liveness.is_running(proof)

    def remove_stale(self, proof: str) -> None:
        """Remove a dead process's liveness lock, once nobody needs to prove its death."""
        self._open_store().liveness.remove_stale(proof)

    def close(self) -> None:
        """Release the journal, and end whatever follows it. Closing twice is harmless."""
        if not self._closed:
            self._closed = True
            self._watches.interrupt_all()
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Journal({self.location!r})"

    def _open_store(self) -> Store:
        if self._closed:
            raise Closed(f"{self.location} has been closed: open it again")
        return self._store

    def _begin_read(self) -> ReadState:
        """Open a snapshot. If an attached projection is behind, first bring it up to date as a writer."""
        state = self._start(ReadState, self._open_store().begin_read())
        while behind := state.comparison.behind:
            state.close()
            if self._read_only:
                raise ReadOnly(
                    f"projection {behind[0].name!r} of {self.location} is out of date: "
                    "open the journal once for writing"
                )
            writer = self._start(WriteState, self._writable_store().begin_write(self._timeout))
            try:
                _thread.writing = True
                writer.commit(WriteTransaction(writer, self._types, self.clock).position)
                # The snapshot opens before the next writer gets in, who might outdate it again.
                state = self._start(ReadState, self._store.begin_read())
            finally:
                _thread.writing = False
                writer.close()
        return state

    def _writable_store(self) -> Store:
        if self._read_only:
            raise ReadOnly(f"{self.location} was opened with mode='read': open it with mode='write'")
        if _thread.writing:
            raise NestedTransaction(
                "this thread is already in a write transaction: use that one, or end it first"
            )
        return self._open_store()

    def _start(self, kind: type[S], session: Session) -> S:
        """Read what a new transaction must know: the last position, and which projections are behind."""
        try:
            stored_format, position, version = self._read_head(session)
            if stored_format < FORMAT and kind is WriteState:
                session.raise_format()
            known = self._comparison
            if known is None or known.catalog_version != version or known.projectors is not self._projectors:
                known = catalog.compare(version, catalog.read_entries(session), self._projectors)
                # A read inside a write may see a version that is then rolled back and used again.
                if not _thread.writing:
                    self._comparison = known
            return kind(session, position, known)
        except BaseException:
            session.close()
            raise

    def _read_head(self, session: Session) -> tuple[int, int, int]:
        rows = session.head()
        stored_format, position, catalog_version = rows[0] if len(rows) == 1 else (None, None, None)
        if type(stored_format) is int:
            check_format(stored_format, self._store.location)
            if type(position) is int and type(catalog_version) is int:
                return stored_format, position, catalog_version
        raise Damaged.without_head(self.location)

    def _next_page(self, query: EventQuery) -> tuple[Iterator[Record], EventQuery, bool]:
        """Return a page, the query that continues after it, and whether more events exist already."""
        try:
            with self.read() as tx:
                page, rest = read_page(tx.session, query)
        except ConnectionLost:  # Each page has a snapshot of its own, so another serves as well.
            with self.read() as tx:
                page, rest = read_page(tx.session, query)
        at_head = query._replace(
            after=max(query.after, tx.position),
            last_seen=page[-1][0] if page else query.last_seen,
        )
        return decode_page(page, self._types), rest or at_head, rest is not None
