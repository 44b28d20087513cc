"""What is known of a session between one event of its host and the next.

It is kept as a lease and not as events, since it changes at every step of a turn and is safe to lose.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from journal import Lease, Transaction
from projections.host.model import RETENTION_MS, Seat
from projections.square.text import escape, unescape
from square.delivery.ledger import SESSION, Ledger, session_topic
from square.results import Availability

Phase: TypeAlias = Literal["working", "idle", "interrupted", "ended", "cleared", "dead"]

SILENT_TURN_MS = 600_000
"""With no watcher to know better, a turn that has been silent for this long is taken to be over."""


class Offered(Struct, frozen=True):
    """A say that a hook gave to its host. It gets its receipt on evidence that the model has it."""

    seat: Seat
    index: int
    is_whole: bool


class SessionState(Struct, frozen=True, omit_defaults=True):
    """A session whose host has hooks or a plugin."""

    channel: str
    started_at: int
    at: int
    """When its host last reported anything."""
    phase: Phase = "idle"
    turn: str | None = None
    """The host's id for the latest turn: empty if it gave none, and None before the first."""

    offered: tuple[Offered, ...] = ()
    stage: Literal["before_prompt", "given", "sent"] = "given"
    """Where the offered says are: waiting for a prompt, with the host, or in a request to the model."""
    reports_requests: bool = False
    """Whether its host reports each request to the model, which is better evidence than a tool's end."""

    wakes: int = 0
    """How often in a row agents' says have started or prolonged a turn, with no person or work between."""
    has_background_catch: bool = False

    outer: tuple[str, ...] = ()
    """The sessions from whose shell its host was started."""
    inherited_name: str | None = None
    """The value of SQUARE_PARTICIPANT_NAME, if that was meant for another session."""
    subagent_names: tuple[str, ...] = ()
    """The keys of the names that its subagents use. Their mail is not its own."""
    terminal: str = ""
    """Tells its host's process from others, so that the session that follows a clearing can find it."""
    successor: str | None = None

    @property
    def is_over(self) -> bool:
        return self.phase in ("ended", "cleared")


def state_of(tx: Transaction, session_id: str) -> SessionState | None:
    """Return a session's state, unless its host has never reported any."""
    lease = tx.leases(SESSION).get(escape(session_id))
    return None if lease is None or lease.expires_at <= tx.now else _decode(lease)


def all_states(tx: Transaction) -> dict[str, SessionState]:
    """Return the state of every session of the last week, by its id."""
    return {unescape(lease.name): _decode(lease) for lease in tx.leases(SESSION).all()}


def read_state(ledger: Ledger, session_id: str) -> SessionState | None:
    """Like `state_of`, in a transaction of its own."""
    with ledger.journal.read() as tx:
        return state_of(tx, session_id)


def update_state(
    ledger: Ledger,
    session_id: str,
    change: Callable[[SessionState], SessionState],
    *,
    first: SessionState | None = None,
) -> None:
    """Change a session's state. If it has none, change `first`, or do nothing without that."""
    with ledger.journal.write() as tx:
        old = state_of(tx, session_id)
        if (current := old or first) is not None and (new := change(current)) != old:
            note = msgspec.json.encode(escape(new)).decode()
            tx.leases(SESSION).put(Lease(escape(session_id), "", tx.now, tx.now + RETENTION_MS, note))
            tx.ring(session_topic(session_id))


def availability(ledger: Ledger, tx: Transaction, session_id: str) -> Availability | None:
    """Return what a session is doing, if its host reports that."""
    state, watcher = state_of(tx, session_id), ledger.watcher_of(tx, session_id)
    if state is None:
        return None
    if state.is_over:
        return "away"
    if watcher == "dead" or (state.phase == "dead" and watcher is None):
        return "dead"
    if state.phase == "working" and (watcher == "alive" or tx.now < state.at + SILENT_TURN_MS):
        return "working"
    return "paused" if state.wakes >= ledger.timings.wake_limit else "idle"


def _decode(lease: Lease) -> SessionState:
    return unescape(msgspec.json.decode(lease.note, type=SessionState))
