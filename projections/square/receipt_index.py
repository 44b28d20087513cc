"""Who has seen what. Receipts are sparse: seeing one say implies nothing about earlier ones.

An owner is an exact spelling, and need not be on the roster; an index need not hold an activity. A
migrated square has such receipts, and they take effect if that spelling ever joins.
"""

from collections.abc import Iterable, Mapping

from journal import Tables
from projections.square.model import Receipt, ReceiptFacts, as_time
from projections.square.participant_index import owner_of
from projections.square.queries import Reader
from projections.square.text import escape, unescape

SCHEMA = """
CREATE TABLE square_receipts (
    owner TEXT NOT NULL,
    idx BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (owner, idx));
CREATE TABLE square_readers (
    owner TEXT PRIMARY KEY,
    latest_at DOUBLE PRECISION NOT NULL,
    latest_index BIGINT NOT NULL);
"""


def receipt(tx: Reader, name: str, index: int) -> Receipt | None:
    """Return a participant's receipt for one activity."""
    return receipt_of(tx, owner_of(tx, name), index)


def receipt_of(tx: Reader, owner: str, index: int) -> Receipt | None:
    """Like `receipt`, under exactly this spelling."""
    rows = tx.execute("SELECT at FROM square_receipts WHERE owner = ? AND idx = ?", (escape(owner), index))
    return Receipt(owner, index, as_time(rows[0][0])) if rows else None


def receipt_facts(tx: Reader, name: str) -> ReceiptFacts:
    """Return when a participant last saw something new, and the furthest that they have seen."""
    return facts_of(tx, owner_of(tx, name))


def receipts(tx: Reader) -> list[Receipt]:
    """Return every receipt. This grows with history, so it is for snapshots and exports only."""
    rows = tx.execute("SELECT owner, idx, at FROM square_receipts ORDER BY owner, idx")
    return [Receipt(unescape(owner), index, as_time(at)) for owner, index, at in rows]


def insert_all(tx: Tables, new: Iterable[Receipt], readers: Mapping[str, ReceiptFacts]) -> None:
    """Record receipts, and what their owners have seen with them."""
    tx.execute_many(
        "INSERT INTO square_receipts VALUES (?, ?, ?)",
        ((escape(each.owner), each.index, each.at) for each in new),
    )
    tx.execute_many(
        "INSERT INTO square_readers VALUES (?, ?, ?) ON CONFLICT (owner) "
        "DO UPDATE SET latest_at = excluded.latest_at, latest_index = excluded.latest_index",
        ((escape(owner), facts.latest_at, facts.latest_index) for owner, facts in readers.items()),
    )


def facts_of(tx: Reader, owner: str) -> ReceiptFacts:
    """Like `receipt_facts`, under exactly this spelling."""
    rows = tx.execute("SELECT latest_at, latest_index FROM square_readers WHERE owner = ?", (escape(owner),))
    return ReceiptFacts(as_time(rows[0][0]), rows[0][1]) if rows else ReceiptFacts()
