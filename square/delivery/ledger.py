"""The open host ledger: its journal, its claims, and the squares that its bindings point to.

A claim keeps two processes from doing the same thing at once. It is a lease that also names its
holder's liveness lock, so it ends as soon as the holder dies, and at its expiry if the holder hangs.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, TypeAlias

from journal import Clock, Journal, JournalError, Transaction, WriteTransaction
from journal.lease_holder import LeaseHolder
from projections import host
from projections.host.model import Binding
from projections.square.text import escape
from square.errors import SquareError
from square.limits import DEFAULT_TIMINGS, Timings
from square.reading.opening import as_square_errors, attach_square, is_file, with_password

ClaimKind: TypeAlias = Literal["host.presentation", "host.wake", "host.watcher"]

ACCESS_ERRORS = (JournalError, SquareError)
"""The errors of one square or ledger that cannot be used, which must not block work on the others."""

SESSION, TICKET = "host.session", "host.ticket"
"""The kinds of lease that only store data: a session's state, and a ticket from an MCP join."""


def ledger_path(environment: Mapping[str, str]) -> Path:
    """Return where this user's ledger is."""
    root = environment.get("SQUARE_HOST_LEDGER_ROOT", "").strip()
    registry = environment.get("SQUARE_REGISTRY", "").strip()
    folder = Path(root) if root else Path(registry).parent if registry else Path("~/.square/host-ledger")
    return folder.expanduser() / "host.journal"


def canonical(location: str) -> str:
    """Return the one spelling of a square's location that the ledger uses."""
    return os.path.realpath(location) if is_file(location) and "\0" not in location else location


def session_topic(session_id: str) -> str:
    """Return the ledger's topic that rings when a session's bindings change."""
    return f"host/session/{session_id}"


def open_bindings(tx: Transaction, session_id: str) -> list[Binding]:
    """Return those of a session's bindings that have not ended."""
    return [binding for binding in host.bindings_of(tx, session_id) if binding.ended is None]


class Ledger(ExitStack):
    """An open ledger. `timeout` is how many seconds a write to it, or to one of its squares, may wait."""

    def __init__(
        self,
        path: Path,
        *,
        clock: Clock | None = None,
        timings: Timings = DEFAULT_TIMINGS,
        timeout: float = 30,
    ) -> None:
        super().__init__()
        self.timings = timings
        self._timeout = timeout
        self._squares: dict[str, Journal] = {}
        self._open_squares = ExitStack()
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # A power cut ends the sessions that the last commits were about, so none waits for the disk.
            self.journal = Journal(
                path, projections=[host.PROJECTION], clock=clock, durability="normal", timeout=timeout
            )
        except (OSError, JournalError) as error:
            raise SquareError(
                "unavailable",
                f"the host ledger cannot be opened ({error}): let this program write to {path.parent}, "
                "or set SQUARE_HOST_LEDGER_ROOT to another folder for all your agents",
            ) from error
        self._leases = LeaseHolder(self.enter_context(self.journal))
        self.callback(self._leases.close)
        self.callback(self.close_squares)

    def bindings(self, session_id: str) -> list[Binding]:
        """Return the names that a session has, as far as the ledger knows."""
        with self.journal.read() as tx:
            return open_bindings(tx, session_id)

    def square_journal(self, location: str) -> Journal:
        """Return the journal of the square at a location, and keep it open."""
        if location not in self._squares:
            with ExitStack() as cleanup, as_square_errors(location):
                journal = Journal(
                    with_password(location), mode="write", clock=self.journal.clock, timeout=self._timeout
                )
                self._squares[location] = attach_square(cleanup.enter_context(journal))
                self._open_squares.push(cleanup.pop_all())
        return self._squares[location]

    def close_squares(self) -> None:
        """Close the squares, so that one whose file was replaced is opened afresh."""
        self._squares.clear()
        self._open_squares.close()

    def claim(self, tx: WriteTransaction, kind: ClaimKind, name: str, holder: str, lease_ms: int) -> bool:
        """Take or renew a claim, unless another has it. A dead holder's lock is removed on the way."""
        leases = tx.leases(kind)
        held = leases.get(escape(name))
        if held is not None and held.holder != holder:
            if self.is_claimed(tx, kind, name):
                return False
            has_died = self.journal.has_died(held.note)
            self._leases.remove_stale(held)
            # Without that lock, the holder's death could not be proved for its other claim on this name.
            for others in map(tx.leases, ("host.presentation", "host.watcher")):
                if (other := others.get(held.name)) and other.note == held.note and has_died:
                    others.remove(other.name, other.holder)
        self._leases.take(leases, escape(name), holder, lease_ms)
        return True

    def is_claimed(self, tx: Transaction, kind: ClaimKind, name: str) -> bool:
        """Return whether a claim is held by someone who may still act on it."""
        leases = tx.leases(kind)
        return self._leases.is_held(leases.get(escape(name)), leases.now)

    def release(self, tx: WriteTransaction, kind: ClaimKind, name: str, holder: str) -> bool:
        """Give up a claim, and say whether it was still this holder's."""
        return tx.leases(kind).remove(escape(name), holder)

    def watcher_of(self, tx: Transaction, session_id: str) -> Literal["alive", "dead"] | None:
        """Return the state of the process that waits for a session's mail, and lives as long as its host."""
        lease = tx.leases("host.watcher").get(escape(session_id))
        if lease is None or lease.expires_at <= tx.now:
            return None
        return "dead" if self.journal.has_died(lease.note) else "alive"

    def forget_dead_watcher(self, session_id: str) -> None:
        """Remove a dead watcher's claim, or a session whose host is alive would be taken for dead."""
        with self.journal.read() as tx:
            is_dead = self.watcher_of(tx, session_id) == "dead"
        if is_dead:
            with self.journal.write() as tx:
                if self.claim(tx, "host.watcher", session_id, "", 0):
                    self.release(tx, "host.watcher", session_id, "")

    def clear_expired(self, tx: WriteTransaction) -> None:
        """Remove the leases that have expired, and the locks of their dead holders."""
        # A watcher's lock is the only proof of its death.
        proofs = {lease.note for lease in tx.leases("host.watcher").all() if lease.expires_at > tx.now}
        for leases in map(tx.leases, ("host.presentation", "host.wake", "host.watcher")):
            for lease in leases.all():
                if lease.expires_at <= leases.now and lease.note not in proofs:
                    leases.remove(lease.name, lease.holder)
                    self._leases.remove_stale(lease)
        for kind in (SESSION, TICKET):
            tx.leases(kind).remove_expired()
