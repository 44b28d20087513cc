"""The one row that holds the square's limits and totals, so that nobody counts history."""

from msgspec.structs import astuple, replace

from journal import Tables, Transaction
from projections.square.events import STREAM, Built
from projections.square.model import PUBLIC_KINDS, Act, Context, Header
from projections.square.queries import Reader
from projections.square.text import unescape

SCHEMA = """
CREATE TABLE square_head (
    id BIGINT PRIMARY KEY,
    txn BIGINT NOT NULL,
    built BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    next_index BIGINT NOT NULL,
    hard_cap BIGINT,
    throttle BIGINT,
    last_index BIGINT NOT NULL,
    last_public BIGINT NOT NULL,
    last_hold_change BIGINT NOT NULL,
    activity_count BIGINT NOT NULL,
    say_count BIGINT NOT NULL,
    peak_at DOUBLE PRECISION);
"""

_SELECT = f"SELECT {', '.join(Header.__struct_fields__)} FROM square_head"
_REVISE = "UPDATE square_head SET revision = revision + CASE WHEN txn = ? THEN 0 ELSE 1 END, txn = ?"
_ADVANCE = (
    f"{_REVISE}, next_index = ?, last_index = ?, last_public = ?, last_hold_change = ?, "
    "activity_count = ?, say_count = ?, peak_at = ?"
)


class NoSquare(LookupError):
    """The journal holds no square."""


def is_built(tx: Transaction) -> bool:
    """Return whether the journal holds a square. This works before the projection is attached."""
    return tx.version(STREAM) > 0


def header(tx: Reader) -> Header:
    """Return the square's limits and totals."""
    for row in tx.execute(_SELECT):
        return Header(*row)
    raise NoSquare("this journal holds no square: build one first")


def context(tx: Transaction) -> Context:
    """Return the text that the square was built with."""
    record = tx.event(STREAM, header(tx).built)
    assert record is not None
    assert isinstance(record.event, Built)
    return unescape(Context(record.event.preamble, record.event.warmup))


def start(tx: Tables, event: Built) -> None:
    """Write the row of a new square."""
    first = Header(tx.record.version, event.revision, event.next_index, event.hard_cap, event.throttle)
    tx.execute(
        "INSERT INTO square_head VALUES (1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (tx.record.transaction, *astuple(first)),
    )


def revise(tx: Tables) -> None:
    """Raise the revision, unless this transaction has done so."""
    tx.execute(_REVISE, (tx.record.transaction, tx.record.transaction))


def advance(tx: Tables, act: Act) -> Header:
    """Count an activity in, raise the revision as `revise` does, and return the new totals."""
    old = header(tx)
    new = replace(
        old,
        next_index=max(old.next_index, act.index + 1),
        last_index=act.index,
        last_public=act.index if act.kind in PUBLIC_KINDS else old.last_public,
        last_hold_change=act.index if act.kind in ("hold", "resume") else old.last_hold_change,
        activity_count=old.activity_count + (act.kind != "read"),
        say_count=old.say_count + (act.kind == "say"),
        peak_at=act.at if old.peak_at is None else max(old.peak_at, act.at),
    )
    marks = (new.next_index, new.last_index, new.last_public, new.last_hold_change)
    totals = (new.activity_count, new.say_count, new.peak_at)
    tx.execute(_ADVANCE, (tx.record.transaction, tx.record.transaction, *marks, *totals))
    return new
