"""The open host ledger: its journal, its claims, and the squares that its bindings point to.

A claim keeps two processes from doing the same thing at once. It is a lease that also names its
holder's liveness lock, so it ends as soon as the holder dies, and at its expiry if the holder hangs.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, TypeAlias

from journal import Clock, Journal, JournalError, Lease, Transaction, WriteTransaction
from journal.lease_holder import LeaseHolder
from projections import host
from projections.host.model import Binding
from projections.square.text import escape
from square.errors import SquareError
from square.limits import DEFAULT_TIMINGS, Timings
from square.reading.opening import as_square_errors, attach_square, is_file, with_password

ClaimKind: TypeAlias = Literal["host.presentation", "host.wake"]

ACCESS_ERRORS = (JournalError, SquareError)
"""The errors of one square or ledger that cannot be used, which must not block work on the others."""

_TURN = "host.turn"
_TURN_MS = 600_000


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
            self._leases.remove_stale(held)
        self._leases.take(leases, escape(name), holder, lease_ms)
        return True

    def is_claimed(self, tx: Transaction, kind: ClaimKind, name: str) -> bool:
        """Return whether a claim is held by someone who may still act on it."""
        leases = tx.leases(kind)
        return self._leases.is_held(leases.get(escape(name)), leases.now)

    def release(self, tx: WriteTransaction, kind: ClaimKind, name: str, holder: str) -> bool:
        """Give up a claim, and say whether it was still this holder's."""
        return tx.leases(kind).remove(escape(name), holder)

    def is_in_turn(self, tx: Transaction, session_id: str) -> bool:
        """Return whether a session is in the middle of a turn, and so will run a hook without being woken."""
        turns = tx.leases(_TURN)
        turn = turns.get(escape(session_id))
        return turn is not None and turn.expires_at > turns.now

    def mark_turn(self, session_id: str, *, in_turn: bool) -> None:
        """Record whether a session is in a turn. The record expires, since a host may die during one."""
        name = escape(session_id)
        with self.journal.read() as tx:
            turn = tx.leases(_TURN).get(name)
            is_recent = turn is not None and tx.now < turn.renewed_at + _TURN_MS // 2
        if in_turn and not is_recent:
            with self.journal.write() as tx:
                tx.leases(_TURN).put(Lease(name, "", tx.now, tx.now + _TURN_MS))
        elif turn and not in_turn:
            with self.journal.write() as tx:
                tx.leases(_TURN).remove(name, "")

    def clear_expired(self, tx: WriteTransaction) -> None:
        """Remove the claims and turn records that have expired."""
        for leases in map(tx.leases, ("host.presentation", "host.wake", _TURN)):
            for lease in leases.all():
                if lease.expires_at <= leases.now:
                    leases.remove(lease.name, lease.holder)
                    self._leases.remove_stale(lease)
