"""A connection that sends any number of statements in one round trip.

It stays in libpq's pipeline mode. Statements go out in batches, and the server answers each in order.
After an error it skips the rest of that batch. A batch may also be sent without waiting, and its answers
are then discarded when the next ones are read. psycopg's own pipeline and cursors are not used, because
they double the time of a small transaction.

A pooler may run each transaction in another server process, which it shares with other clients. So
through a pooler no statement is prepared under a name, and only one batch is in flight at a time.
"""

import os
import select
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import TypeAlias

import psycopg
from psycopg import OperationalError, pq
from psycopg.pq.abc import PGresult

from journal.core.store import Row
from journal.errors import (
    BadStatement,
    Damaged,
    JournalError,
    LockTimeout,
    ReadOnly,
    StorageFailed,
    Unavailable,
    Unstorable,
)
from journal.stores.postgres.address import Address
from journal.stores.postgres.dialect import Statement, rows_of, translate

_PREPARED_LIMIT = 400
_GRACE_SECONDS = 3.0
_LONGEST_POLL_MS = 2**31 - 1

_FAILED, _SKIPPED = int(pq.ExecStatus.FATAL_ERROR), int(pq.ExecStatus.PIPELINE_ABORTED)
_BROKEN = int(pq.ConnStatus.BAD)


class Dropped(Exception):
    """The connection could not be made, or has ended. This error never leaves the store."""


class Standby(Dropped):
    """The server is a standby. The next connection may reach the primary, or find this server promoted."""


class NoAnswer(Dropped):
    """The server or the pooler did not answer in time."""


class NotInSchema(BadStatement):
    """A statement names a schema, a table or a column that does not exist."""


_Request: TypeAlias = tuple[Statement, bool]
"""A statement that was sent, and whether the request was to prepare it or to run it."""


class _Connector(psycopg.Connection[Row]):
    """Connects without blocking other threads, unlike `PGconn.connect`. Its `pgconn` outlives it."""

    def __del__(self, *_: object) -> None:
        pass


class Connection:
    """A connection whose methods raise `Dropped`, or a `JournalError` if the server refuses a statement."""

    def __init__(self, address: Address) -> None:
        self._location = address.location
        try:
            self._pgconn = _Connector.connect(address.conninfo).pgconn
        except (psycopg.Error, UnicodeError) as error:
            raise self._dropped(str(error).removeprefix("connection failed: ")) from None
        self._pgconn.nonblocking = 1
        self._pgconn.enter_pipeline_mode()
        self.socket = self._pgconn.socket
        self.is_pooled = True
        """Whether the server process may change between transactions. Assumed until `probe` has run."""
        self.can_listen = False
        self.usable = True
        self.has_dropped = False
        self.is_shared_with_child = False
        """Whether a child process was forked while this connected, and so has a copy of the socket."""
        self._inherited = False
        self._poll = select.poll()
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        self._names = count()
        self._catalog: int | None = None
        self._unanswered: deque[list[_Request]] = deque()
        self._deadline: float | None = None

    def probe(self, timeout: float) -> None:
        """Find out what is at the other end. A pooler makes up the process id that it gives a client."""
        query = Statement("SELECT pg_backend_pid(), pg_is_in_recovery()")
        [(backend, is_standby)] = self.execute([query], timeout)
        self.is_pooled = backend != self._pgconn.backend_pid
        self.can_listen = not self.is_pooled and not is_standby

    def execute(self, statements: Iterable[Statement], timeout: float | None = None) -> list[Row]:
        """Run statements and return the last one's rows."""
        return rows_of(self.results(statements, timeout)[-1])

    def results(self, statements: Iterable[Statement], timeout: float | None = None) -> list[PGresult]:
        """Run statements and return each one's result. Give up soon after `timeout` seconds, if given."""
        self._check()
        self.usable = False  # If we are interrupted, the next caller must not read these answers.
        self._deadline = None if timeout is None else time.monotonic() + timeout + _GRACE_SECONDS
        try:
            self._write_batch(statements)
            while self._unanswered:
                answer = self._receive()
        except OperationalError as error:
            raise self._dropped(str(error)) from None
        self.usable = True
        if isinstance(answer, JournalError):
            raise answer
        return answer

    def send(self, *statements: Statement) -> None:
        """Send a batch without waiting for it. Its results and its errors are discarded."""
        if self.usable:
            self.usable, self._deadline = False, time.monotonic() + _GRACE_SECONDS
            try:
                self._write_batch(statements)
                self.usable = True
            except (OperationalError, Dropped):
                self.has_dropped = True

    def notifications(self) -> Iterator[tuple[str, str]]:
        """Yield the channel and payload of each notification that has arrived."""
        try:
            self._pgconn.consume_input()
            while found := self._pgconn.notifies():
                yield found.relname.decode(), found.extra.decode(errors="replace")
        except OperationalError as error:
            raise self._dropped(str(error)) from None

    def drop_stale_statements(self, catalog: int | None) -> None:
        """Drop the prepared statements if the catalog has changed since they were made, or is `None`."""
        is_stale = catalog is None or catalog != self._catalog or len(self._prepared) >= _PREPARED_LIMIT
        if is_stale and not self.is_pooled:
            self._catalog = catalog
            self._prepared.clear()
            self.send(Statement("DEALLOCATE ALL", recurs=False))

    def close(self) -> None:
        if self.usable and self.is_pooled and self._unanswered:
            self._deadline = time.monotonic() + _GRACE_SECONDS
            with suppress(OperationalError, Dropped):
                self._receive()  # A pooler abandons the last batch of a client who has left.
        self.usable = False
        if not self._inherited:
            self._pgconn.finish()

    def close_in_child(self) -> None:
        """Close a forked child's copy of the socket, which would keep a dead parent's locks held."""
        self.usable, self._inherited = False, True
        with suppress(OperationalError):
            os.close(self._pgconn.socket)

    def _check(self) -> None:
        if self._inherited:
            raise Unavailable(
                f"this process was forked during a transaction on {self._location}, which stays its "
                "parent's: fork outside the `with` block, or use multiprocessing's 'spawn'"
            )
        if not self.usable:
            raise self._dropped("an earlier exchange was cut short")

    def _write_batch(self, statements: Iterable[Statement]) -> None:
        pgconn, batch = self._pgconn, []
        while self.is_pooled and self._unanswered:
            self._receive()
        for statement in statements:
            name = self._prepared.get(statement[:2])
            if name is None:
                name = b""
                if statement.recurs and not self.is_pooled and len(self._prepared) < _PREPARED_LIMIT:
                    name = self._prepared[statement[:2]] = b"s%d" % next(self._names)
                pgconn.send_prepare(name, *translate(statement))
                batch.append((statement, True))
            pgconn.send_query_prepared(name, statement.values)
            batch.append((statement, False))
        pgconn.pipeline_sync()
        self._unanswered.append(batch)
        while pgconn.flush():
            self._wait(select.POLLIN | select.POLLOUT)  # The server may be stuck until we read.

    def _receive(self) -> list[PGresult] | JournalError:
        """Read the answers to the oldest batch, and return its results or the server's error."""
        results, failure = [], None
        for statement, prepares in self._unanswered.popleft():
            result = self._next_result()
            status = result.status
            if status == _FAILED:
                failure = self._explain(result, statement)
            if not prepares:
                results.append(result)
            elif status in (_FAILED, _SKIPPED):
                self._prepared.pop(statement[:2], None)
        if (end := self._next_result()).status == _FAILED:
            raise self._dropped(end.get_error_message())
        return failure or results

    def _next_result(self) -> PGresult:
        pgconn = self._pgconn
        while True:
            while pgconn.is_busy():
                self._wait(select.POLLIN)
            if (result := pgconn.get_result()) is not None:
                return result
            if pgconn.status == _BROKEN:
                raise self._dropped("the server closed the connection")

    def _wait(self, events: int) -> None:
        self._poll.register(self.socket, events)
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0) * 1000
        if not self._poll.poll(left and min(left, _LONGEST_POLL_MS)):
            raise self._dropped("no answer came in time; a pooler may have no free connection", NoAnswer)
        self._pgconn.consume_input()

    def _dropped(self, why: str, kind: type[Dropped] = Dropped) -> Dropped:
        self.usable, self.has_dropped = False, True
        return kind(" ".join(why.partition("\n")[0].split()))

    def _explain(self, result: PGresult, statement: Statement) -> JournalError:
        def field(name: pq.DiagnosticField) -> str:
            return (result.error_field(name) or b"").decode(errors="replace")

        state, why = field(pq.DiagnosticField.SQLSTATE), field(pq.DiagnosticField.MESSAGE_PRIMARY)
        if not state or field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
            raise self._dropped(why or result.get_error_message())
        where = self._location
        match state[:2], state:
            case (_, "0A000") if statement.sql.startswith("BEGIN"):
                raise self._dropped(why, Standby)
            case (_, "55000") if field(pq.DiagnosticField.SOURCE_FUNCTION) == "CheckCmdReplicaIdentity":
                return StorageFailed(f"{where} refuses writes ({why}): open it once as the tables' owner")
            case (_, "55P03" | "40P01"):
                return LockTimeout(
                    f"another transaction has locked the tables of {where} for too long, "
                    "as a rebuild or a long read does: try again when it has ended"
                )
            case (_, "25006"):
                return ReadOnly(f"{where} is read-only ({why}): connect to the primary server")
            case (_, "42501"):
                return Unavailable(f"{where} cannot be used ({why}): grant the role that right")
            case ("08" | "40" | "53" | "57" | "58", _):
                return StorageFailed(f"the server of {where} failed ({why}): check it and try again")
            case ("XX", _):
                return Damaged(f"{where} is damaged ({why}): restore a backup, or run `journal salvage`")
            case ("54", _) | (_, "22003"):
                return Unstorable(f"a value cannot be stored: {why}")
            case _:
                # The statement may have been sent long after its caller returned, so say which it was.
                kind = NotInSchema if state in ("3F000", "42P01", "42703") else BadStatement
                return kind(f"{why}, in: {' '.join(statement.sql.split())[:120]}")
