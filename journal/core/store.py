"""The interface between the journal and a database, and the tables that every store holds.

A store gives transactions, a way to be woken and a way to prove that a process died. Everything
else is SQL that SQLite and PostgreSQL share, with `?` for parameters, and is written once, above.
"""

from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from journal.core.liveness import LivenessLocks
from journal.errors import TooNew

Row: TypeAlias = tuple[Any, ...]

FORMAT = 2
"""It rises when an earlier release would misread what is written. The tables are those of format 1."""

RAISE_FORMAT = f"UPDATE journal_head SET format = {FORMAT}"

SCHEMA = (
    """CREATE TABLE events (
        position {position_type} PRIMARY KEY,
        txn BIGINT NOT NULL,
        stream TEXT NOT NULL,
        version BIGINT NOT NULL,
        type TEXT NOT NULL,
        shape BIGINT NOT NULL,
        at BIGINT NOT NULL,
        data TEXT NOT NULL,
        checksum BIGINT NOT NULL,
        UNIQUE (stream, version))""",
    # `position` is the last one given out, so a lost tail shows. `catalog` rises whenever
    # journal_projections changes, so a transaction learns all it needs from this one row.
    "CREATE TABLE journal_head (format BIGINT NOT NULL, position BIGINT NOT NULL, catalog BIGINT NOT NULL)",
    f"INSERT INTO journal_head VALUES ({FORMAT}, 0, 0)",
    """CREATE TABLE journal_projections (
        name TEXT PRIMARY KEY,
        version BIGINT NOT NULL,
        definition TEXT NOT NULL,
        missed_from BIGINT)""",
    """CREATE TABLE journal_leases (
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        holder TEXT NOT NULL,
        renewed_at BIGINT NOT NULL,
        expires_at BIGINT NOT NULL,
        note TEXT NOT NULL,
        PRIMARY KEY (kind, name))""",
)


def check_format(found: int, where: str) -> None:
    if found > FORMAT:
        raise TooNew(
            f"{where} has journal format {found}, and this version of flowsquare "
            f"reads up to {FORMAT}: upgrade flowsquare"
        )


class Space(NamedTuple):
    """The bytes that a database takes: in all, unused, and for each table with its indexes."""

    total: int
    free: int
    tables: dict[str, int]


class Executor(Protocol):
    """Something that runs SQL in a transaction."""

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run one statement and return all of its rows.

        A write that returns no rows may be sent later. Its error then comes from a later call, at the
        latest the next `savepoint`, `release` or `commit`.
        """

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one statement for each row of parameters."""


class Session(Executor, Protocol):
    """One open database transaction. Its methods raise only `JournalError`."""

    continuity: int
    """A number that changes whenever commits may have been lost, as after a server's failover."""

    def head(self) -> list[Row]:
        """Return the format, position and catalog of each row of `journal_head`, as the transaction began."""

    def raise_format(self) -> None:
        """Mark the journal as being of this version's format, so that earlier releases refuse it."""

    def scan(self, sql: str, parameters: Sequence[object] = ()) -> Generator[Row]:
        """Yield a query's rows without holding them all."""

    def savepoint(self, name: str) -> None:
        """Mark a point to which `undo` can return."""

    def release(self, name: str) -> None:
        """Keep what was done since a savepoint, and forget it."""

    def undo(self, name: str) -> None:
        """Undo what was done since a savepoint, failures included, and forget it."""

    def create(self, statement: str) -> None:
        """Run a CREATE TABLE or CREATE INDEX statement."""

    def replacing(self, old_schema: str, statements: Sequence[str]) -> "AbstractContextManager[Session]":
        """Give a session in which to fill new tables. After the block they replace those of `old_schema`.

        What was added to the old tables, such as an index or a trigger, is added to the new ones.
        """

    def columns(self, table: str) -> tuple[list[str], list[str]]:
        """Return a table's columns and those of its primary key; both empty if it does not exist."""

    def lease_time(self, local: int) -> int:
        """Return the time that all holders of leases share, given the time on the journal's clock."""

    def faults(self) -> list[str]:
        """Check the database's own structures, and describe what is wrong with them."""

    def space(self) -> Space:
        """Measure the database."""

    def commit(self, topics: Collection[str]) -> None:
        """Make the writes durable. Those who listen for `topics` hear of it by the end of `close`."""

    def close(self) -> None:
        """Roll back unless committed, and let the next writer in."""


@runtime_checkable
class ServerSession(Protocol):
    """A session on a server, where the same SQL may give other rows than it does in SQLite."""

    def scratch(self) -> Session | None:
        """Begin a transaction whose tables are private and temporary, if the server allows one now."""


class Listener(Protocol):
    """Hears other processes ring its topics. A ring may be lost or spurious: it is only a hint."""

    def arm(self) -> Sequence[int]:
        """Forget earlier rings, and return descriptors that become readable at the next."""

    def close(self) -> None: ...


class Store(Protocol):
    """A database that holds one journal. It may be used from many threads."""

    location: str
    """Where the journal is, safe to print."""
    remote: bool
    """Whether statements cross a network, and so may be too slow for an event loop."""
    liveness: LivenessLocks

    def begin_read(self) -> Session:
        """Open a snapshot."""

    def begin_write(self, timeout: float) -> Session:
        """Become the only writer, or raise `LockTimeout` after `timeout` seconds."""

    def compact(self, timeout: float) -> None:
        """Give unused space back to the file system, taking a writer's turn to do it."""

    def scrub(self, timeout: float) -> bool:
        """Like `compact`, and leave no byte of deleted rows. Return false if old snapshots prevent that."""

    def listen(self, topics: Collection[str]) -> Listener: ...

    def close(self) -> None: ...
