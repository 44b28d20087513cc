"""The roster: a row for everyone who has ever acted."""

from collections.abc import Collection, Iterable

from msgspec.structs import astuple

from journal import Tables
from journal.core.store import Row
from projections.square.model import Headcount, ParticipantFact, as_time
from projections.square.queries import Reader, one_of, stored_key
from projections.square.text import escape, unescape

SCHEMA = """
CREATE TABLE square_participants (
    name_key TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    first_index BIGINT NOT NULL,
    last_index BIGINT NOT NULL,
    last_active_at DOUBLE PRECISION NOT NULL,
    joined BIGINT NOT NULL,
    done BIGINT NOT NULL,
    say_count BIGINT NOT NULL,
    join_count BIGINT NOT NULL,
    last_join_index BIGINT NOT NULL,
    last_bell_at DOUBLE PRECISION,
    directed_count BIGINT NOT NULL,
    unseen_count BIGINT NOT NULL,
    pending_count BIGINT NOT NULL);
"""

_FIELDS = ParticipantFact.__struct_fields__
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM square_participants"
_PUT = (
    f"INSERT INTO square_participants VALUES (?{', ?' * len(_FIELDS)}) ON CONFLICT (name_key) DO UPDATE SET "
    + ", ".join(f"{field} = excluded.{field}" for field in _FIELDS)
)
_FEW = 32


def participant(tx: Reader, name: str) -> ParticipantFact | None:
    """Return whoever has this name, in any case. The name is not checked."""
    rows = tx.execute(f"{_SELECT} WHERE name_key = ?", (stored_key(name),))
    return _fact(rows[0]) if rows else None


def roster(tx: Reader) -> list[ParticipantFact]:
    """Return everyone, in the order in which they first acted."""
    return [_fact(row) for row in tx.execute(f"{_SELECT} ORDER BY first_index")]


def standing_names(tx: Reader) -> list[str]:
    """Return the names of those who have joined and not left, in roster order."""
    rows = tx.execute("SELECT name FROM square_participants WHERE joined = 1 ORDER BY first_index")
    return [unescape(name) for (name,) in rows]


def standing(tx: Reader, among: Collection[str] = ()) -> list[ParticipantFact]:
    """Return those who are standing: all of them, or at least those with these names."""
    keys = [stored_key(name) for name in among] if len(among) <= _FEW else []
    condition = f"{one_of('name_key', keys)} AND joined = 1" if keys else "joined = 1"
    return [_fact(row) for row in tx.execute(f"{_SELECT} WHERE {condition}", keys)]


def headcount(tx: Reader) -> Headcount:
    """Count the roster."""
    [row] = tx.execute(
        "SELECT count(*), count(nullif(joined, 0)), count(nullif(done, 0)) FROM square_participants"
    )
    return Headcount(*row)


def owner_of(tx: Reader, name: str) -> str:
    """Return the spelling under which a name's receipts and lease are kept: the roster's, or its own."""
    known = participant(tx, name)
    return name if known is None else known.name


def put_all(tx: Tables, facts: Iterable[ParticipantFact]) -> None:
    tx.execute_many(_PUT, map(_row, facts))


def _row(fact: ParticipantFact) -> Row:
    name, first, last, active_at, joined, done, *rest = astuple(fact)
    return (stored_key(name), escape(name), first, last, active_at, int(joined), int(done), *rest)


def _fact(row: Row) -> ParticipantFact:
    name, first, last, active_at, joined, done, says, joins, last_join, bell_at, *mail = row
    return ParticipantFact(
        unescape(name),
        first,
        last,
        as_time(active_at),
        bool(joined),
        bool(done),
        says,
        joins,
        last_join,
        None if bell_at is None else as_time(bell_at),
        *mail,
    )
