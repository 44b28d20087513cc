"""Reading a thread: a say, the replies to it, and the replies to those."""

from journal import Transaction
from projections import square as facts
from projections.square.activity_index import replies_after
from square.errors import invalid
from square.limits import check_count
from square.reading.history import HistoryPage
from square.results import activity_of
from square.rules.names import parse_id


def thread_indexes(tx: Transaction, id: str) -> list[int]:
    """Return the whole thread that an activity is part of, oldest first. No body is read."""
    first = facts.activity_head(tx, parse_id(id))
    if first is None:
        raise invalid(f"there is no {id} in this square: check the id")
    while first.reply is not None and (earlier := facts.activity_head(tx, first.reply)):
        first = earlier
    members = {first.index}
    for index, reply in replies_after(tx, first.index):
        if reply in members:
            members.add(index)
    return sorted(members)


def thread(tx: Transaction, id: str, *, after: str | None = None, limit: int | None = None) -> HistoryPage:
    """Return the first `limit` activities of a thread, or the first ones `after` an id."""
    if limit is not None:
        check_count(limit, "limit")
    start = -1 if after is None else parse_id(after)
    indexes = [index for index in thread_indexes(tx, id) if index > start]
    page = [activity_of(act) for act in facts.activities(tx, indexes[:limit])]
    return HistoryPage(page, len(page) < len(indexes), None)
