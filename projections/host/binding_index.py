"""The latest binding of each name in each square. One that was not renewed for a week is not read."""

from collections.abc import Sequence

from msgspec.structs import astuple

from journal import Tables, Transaction
from projections.host.events import Bound, Cancelled, Unbound
from projections.host.model import RETENTION_MS, Binding, Seat
from projections.square.queries import stored_key
from projections.square.text import escape, unescape

SCHEMA = """
CREATE TABLE host_bindings (
    location TEXT NOT NULL,
    name_key TEXT NOT NULL,
    stay TEXT NOT NULL,
    participant TEXT NOT NULL,
    session_id TEXT NOT NULL,
    channel TEXT NOT NULL,
    epoch BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    after_index BIGINT NOT NULL,
    cancelled_through BIGINT NOT NULL,
    ended TEXT,
    PRIMARY KEY (location, name_key));
CREATE INDEX host_bindings_by_session ON host_bindings (session_id);
"""

AT_SEAT = "location = ? AND name_key = ? AND stay = ?"


def binding(tx: Transaction, location: str, name: str) -> Binding | None:
    """Return a name's latest binding, which may have ended."""
    found = _select(tx, "location = ? AND name_key = ?", [escape(location), stored_key(name)])
    return found[0] if found else None


def bindings_of(tx: Transaction, session_id: str) -> list[Binding]:
    """Return a session's bindings, ended or not, by location and name."""
    return _select(tx, "session_id = ?", [escape(session_id)])


def bindings_in(tx: Transaction, location: str) -> list[Binding]:
    """Return the bindings in one square, ended or not, by name."""
    return _select(tx, "location = ?", [escape(location)])


def key_of(seat: Seat) -> tuple[str, str, str]:
    """Return the parameters of `AT_SEAT`."""
    return escape(seat.location), stored_key(seat.participant), seat.stay


def put(tx: Tables, event: Bound) -> None:
    """Replace a name's binding."""
    key = key_of(unescape(event.binding.seat))
    tx.execute("DELETE FROM host_bindings WHERE location = ? AND name_key = ?", key[:2])
    tx.execute(
        "INSERT INTO host_bindings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*key, event.binding.seat.participant, *astuple(event.binding)[1:]),
    )


def cancel(tx: Tables, event: Cancelled) -> None:
    """Raise a binding's `cancelled_through`, which never falls."""
    tx.execute(
        f"UPDATE host_bindings SET cancelled_through = ? WHERE {AT_SEAT} AND cancelled_through < ?",
        (event.through, *key_of(unescape(event.seat)), event.through),
    )


def end(tx: Tables, event: Unbound) -> None:
    """End a binding. Its row stays, for its epoch and so that a retired name can return."""
    tx.execute(
        f"UPDATE host_bindings SET ended = ? WHERE {AT_SEAT}", (event.ending, *key_of(unescape(event.seat)))
    )


def _select(tx: Transaction, where: str, parameters: Sequence[object]) -> list[Binding]:
    rows = tx.execute(
        "SELECT location, participant, stay, session_id, channel, epoch, updated_at, after_index, "
        f"cancelled_through, ended FROM host_bindings WHERE {where} AND updated_at > ? "
        "ORDER BY location, name_key",
        [*parameters, tx.now - RETENTION_MS],
    )
    return [Binding(Seat(*row[:3]), *row[3:]) for row in unescape(rows)]
