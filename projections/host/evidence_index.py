"""The latest attempt to deliver each say, for each seat and each means (a wake or a presentation)."""

import msgspec

from journal import Tables, Transaction
from projections.host.binding_index import AT_SEAT, key_of
from projections.host.events import Attempted
from projections.host.model import Evidence, Means, Seat
from projections.square.text import escape, unescape

SCHEMA = """
CREATE TABLE host_evidence (
    location TEXT NOT NULL,
    name_key TEXT NOT NULL,
    stay TEXT NOT NULL,
    idx BIGINT NOT NULL,
    means TEXT NOT NULL,
    outcome TEXT NOT NULL,
    at BIGINT NOT NULL,
    evidence TEXT NOT NULL,
    PRIMARY KEY (location, name_key, stay, idx, means));
"""


def evidence(tx: Transaction, seat: Seat, first: int = 0) -> dict[tuple[int, Means], Evidence]:
    """Return the latest attempts for a seat's says from index `first` on, by index and means."""
    rows = tx.execute(
        f"SELECT idx, means, evidence FROM host_evidence WHERE {AT_SEAT} AND idx >= ?", (*key_of(seat), first)
    )
    return {(index, means): _decode(text) for index, means, text in rows}


def releases(tx: Transaction, location: str, limit: int) -> list[tuple[str, int, Evidence]]:
    """Return the latest attempts in a square that were given up before sending: name, index and why."""
    rows = tx.execute(
        "SELECT name_key, idx, evidence FROM host_evidence WHERE location = ? AND outcome = 'released' "
        "ORDER BY at DESC, idx DESC LIMIT ?",
        (escape(location), limit),
    )
    return [(unescape(name), index, _decode(text)) for name, index, text in rows]


def put(tx: Tables, event: Attempted) -> None:
    """Record an attempt in place of the one before it."""
    key, found = key_of(unescape(event.seat)), event.evidence
    for index in event.indexes:
        tx.execute(
            "INSERT INTO host_evidence VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (location, name_key, stay, idx, means) "
            "DO UPDATE SET outcome = excluded.outcome, at = excluded.at, evidence = excluded.evidence",
            (*key, index, found.means, found.outcome, found.at, msgspec.json.encode(found).decode()),
        )


def _decode(text: str) -> Evidence:
    return unescape(msgspec.json.decode(text, type=Evidence))
