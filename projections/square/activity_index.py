"""A row for each activity. Its text stays in its event, which the row points to.

Times may run backwards, so they cannot be searched in index order. `peak_at`, the greatest time so
far, can: a read of what is later than some time walks back to the last row whose peak is not, and
stops. That saves every say a write to an index of times.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from journal import Tables, Transaction
from journal.core.store import Row
from journal.errors import Damaged
from projections.square.events import STREAM, act_of
from projections.square.head import header
from projections.square.model import Act, ActivityFilter, ActivityHead, Header, Page, Time, as_time
from projections.square.queries import PAGE_SIZE, Reader, one_of, page_of, page_sizes, stored_key, upper_bound
from projections.square.text import escape, unescape

SCHEMA = """
CREATE TABLE square_activities (
    idx BIGINT PRIMARY KEY,
    at DOUBLE PRECISION NOT NULL,
    kind TEXT NOT NULL,
    actor TEXT,
    reach TEXT,
    reply BIGINT,
    ordinal BIGINT,
    last_public BIGINT NOT NULL,
    version BIGINT NOT NULL,
    actor_key TEXT,
    peak_at DOUBLE PRECISION NOT NULL);
CREATE INDEX square_activities_by_actor ON square_activities (actor_key, idx);
CREATE INDEX square_joins ON square_activities (kind, idx) WHERE kind = 'join';
"""

_SELECT = "SELECT idx, at, kind, actor, reach, reply, ordinal, last_public, version FROM square_activities"
_LAST_NOT_AFTER = "SELECT idx FROM square_activities WHERE peak_at <= ? ORDER BY idx DESC LIMIT 1"


def activity_head(tx: Reader, index: int) -> ActivityHead | None:
    """Return one activity without its text."""
    return next(iter(_heads(tx, "idx = ?", [index])), None)


def activity_heads(
    tx: Reader, which: ActivityFilter, *, newest: bool = False, limit: int = PAGE_SIZE
) -> Page[ActivityHead]:
    """Return the oldest or the newest activities that match, without their text."""
    where, parameters = _conditions(tx, which)
    order = "DESC" if newest else "ASC"
    found = _heads(tx, f"{where} ORDER BY idx {order} LIMIT ?", [*parameters, limit + 1])
    return page_of(found, limit, newest)


def walk_activities(
    tx: Reader, which: ActivityFilter, *, newest: bool = False, expected: int = PAGE_SIZE
) -> Iterator[ActivityHead]:
    """Yield all that match, oldest or newest first. The first query reads `expected` of them."""
    for limit in page_sizes(expected):
        page = activity_heads(tx, which, newest=newest, limit=limit)
        yield from reversed(page.items) if newest else page.items
        if not page.has_more:
            return
        first, last = page.items[0].index, page.items[-1].index
        which = replace(which, before=first) if newest else replace(which, after=last)


def activity_count(tx: Reader, which: ActivityFilter) -> int:
    """Count the activities that match. This visits each; `header` has the totals."""
    where, parameters = _conditions(tx, which)
    count: int = tx.execute(f"SELECT count(*) FROM square_activities WHERE {where}", parameters)[0][0]
    return count


def hydrate(tx: Transaction, head: ActivityHead) -> Act:
    """Return an activity with its text, which is read from its event."""
    record = tx.event(STREAM, head.version)
    if record is None or getattr(record.event, "index", None) != head.index:
        raise Damaged(f"the event that holds act/{head.index} is missing: run `square doctor`")
    return act_of(record.event, head.ordinal)


def activity(tx: Transaction, index: int) -> Act | None:
    """Return one activity. A migrated square may have gaps."""
    head = activity_head(tx, index)
    return None if head is None else hydrate(tx, head)


def activities(tx: Transaction, indexes: Iterable[int]) -> list[Act]:
    """Return those of these activities that exist, in order."""
    return [act for index in sorted(set(indexes)) if (act := activity(tx, index))]


def say_ordinals(tx: Reader, indexes: Iterable[int]) -> dict[int, int]:
    """Return, for each of these that is a say, which of its speaker's says it is."""
    heads = (activity_head(tx, index) for index in indexes)
    return {head.index: head.ordinal for head in heads if head and head.kind == "say" and head.ordinal}


def context_indexes(tx: Reader, centres: Iterable[int], before: int, after: int) -> list[int]:
    """Return those of `centres` that exist, each with its neighbours. Gaps in the indexes are skipped."""
    found: set[int] = set()
    for centre in centres:
        if activity_head(tx, centre):
            earlier = activity_heads(tx, ActivityFilter(before=centre), newest=True, limit=before)
            later = activity_heads(tx, ActivityFilter(after=centre), limit=after)
            found.update([centre], [head.index for head in earlier.items + later.items])
    return sorted(found)


def replies_after(tx: Reader, index: int) -> Iterator[tuple[int, int]]:
    """Yield the index of each later reply, in order, with the index that it replies to."""
    sql = "SELECT idx, reply FROM square_activities WHERE idx > ? AND reply IS NOT NULL ORDER BY idx LIMIT ?"
    while rows := tx.execute(sql, (index, PAGE_SIZE)):
        yield from ((later, reply) for later, reply in rows)
        index = rows[-1][0]


def recent_say_times(
    tx: Reader, after_at: Time, latest: int, *, actor: str | None = None, bell_only: bool = False
) -> list[Time]:
    """Return the greatest times of says after a time, ascending. Those in the future count."""
    which = ActivityFilter(kinds=["say"], actors=None if actor is None else [actor], after_at=after_at)
    where, parameters = _conditions(tx, which)
    bells = " AND reach = 'bell'" if bell_only else ""
    rows = tx.execute(
        f"SELECT at FROM square_activities WHERE {where}{bells} ORDER BY at DESC LIMIT ?",
        [*parameters, latest],
    )
    return [as_time(at) for (at,) in reversed(rows)]


def hold(tx: Transaction) -> Act | None:
    """Return the hold that is in force."""
    latest = activity(tx, header(tx).last_hold_change)
    return latest if latest and latest.kind == "hold" else None


def row_of(act: Act, ordinal: int | None, totals: Header, version: int) -> Row:
    """Return an activity's row, given the totals that count it, and its event's version."""
    key = None if act.actor is None else stored_key(act.actor)
    own = (act.index, act.at, act.kind, escape(act.actor), act.reach, act.reply)
    return (*own, ordinal, totals.last_public, version, key, totals.peak_at)


def insert_all(tx: Tables, rows: Iterable[Row]) -> None:
    tx.execute_many("INSERT INTO square_activities VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _heads(tx: Reader, where: str, parameters: list[object]) -> list[ActivityHead]:
    return [
        ActivityHead(index, as_time(at), kind, unescape(actor), *rest)
        for index, at, kind, actor, *rest in tx.execute(f"{_SELECT} WHERE {where}", parameters)
    ]


def _conditions(tx: Reader, which: ActivityFilter) -> tuple[str, list[object]]:
    after = which.after
    conditions = ["idx > ? AND idx < ?"]
    parameters: list[object] = []

    def restrict(column: str, values: Iterable[object]) -> None:
        distinct = set(values)
        conditions.append(one_of(column, distinct))
        parameters.extend(distinct)

    if which.after_at is not None:
        if rows := tx.execute(_LAST_NOT_AFTER, (which.after_at,)):
            after = max(after, rows[0][0])
        conditions.append("at > ?")
        parameters.append(which.after_at)
    if which.indexes is not None:
        restrict("idx", which.indexes)
    if which.kinds is not None and set(which.kinds) == {"join"}:
        conditions.append("kind = 'join'")  # A partial index is chosen only for a literal.
    elif which.kinds is not None:
        restrict("kind", which.kinds)
    if which.actors is not None:
        restrict("actor_key", map(stored_key, which.actors))
        if which.exact_actors:
            restrict("actor", map(escape, which.actors))
    if which.has_actor:
        conditions.append("actor IS NOT NULL")
    return " AND ".join(conditions), [after, upper_bound(which.before), *parameters]
