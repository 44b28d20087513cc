"""The one row that holds the square's limits and totals, so that no read has to count the history."""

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

_FIELDS = Header.__struct_fields__
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM square_head"
_SELECT_ALL = f"SELECT txn, {', '.join(_FIELDS)} FROM square_head"
_UPDATE = f"UPDATE square_head SET txn = ?, {', '.join(f'{field} = ?' for field in _FIELDS)}"
_NO_SQUARE = "this journal holds no square: build one first"


class NoSquare(LookupError):
    """The journal holds no square."""


def is_built(tx: Transaction) -> bool:
    """Return whether the journal holds a square. This works before the projection is attached."""
    return tx.version(STREAM) > 0


def header(tx: Reader) -> Header:
    """Return the square's limits and totals."""
    if rows := tx.execute(_SELECT):
        return Header(*rows[0])
    raise NoSquare(_NO_SQUARE)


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


class Head:
    """The row, read once, changed by the events of a batch, and written once."""

    def __init__(self, tx: Tables) -> None:
        self._tx = tx
        rows = tx.execute(_SELECT_ALL)
        if not rows:
            raise NoSquare(_NO_SQUARE)
        self._transaction: int = rows[0][0]
        self._totals = Header(*rows[0][1:])

    def revise(self) -> None:
        """Raise the revision, unless this transaction has done so."""
        self._totals = replace(self._totals, revision=self._revision())

    def advance(self, act: Act) -> Header:
        """Add an activity to the totals, raise the revision as `revise` does, and return the new totals."""
        old, index, kind = self._totals, act.index, act.kind
        self._totals = replace(
            old,
            revision=self._revision(),
            next_index=index + 1 if index >= old.next_index else old.next_index,
            last_index=index,
            last_public=index if kind in PUBLIC_KINDS else old.last_public,
            last_hold_change=index if kind in ("hold", "resume") else old.last_hold_change,
            activity_count=old.activity_count + (kind != "read"),
            say_count=old.say_count + (kind == "say"),
            peak_at=act.at if old.peak_at is None or act.at > old.peak_at else old.peak_at,
        )
        return self._totals

    def write(self) -> None:
        self._tx.execute(_UPDATE, (self._transaction, *astuple(self._totals)))

    def _revision(self) -> int:
        before, self._transaction = self._transaction, self._tx.record.transaction
        return self._totals.revision + (before != self._transaction)
