"""Reading the history. Filters apply before the limit, and the page is chosen before it is sorted."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from journal import Transaction
from projections import square as facts
from projections.square.model import (
    PUBLIC_KINDS,
    VISIBLE_KINDS,
    ActivityFilter,
    ActivityHead,
    DirectedFilter,
    Time,
)
from square.errors import invalid
from square.limits import MAX_PAGE, check_count
from square.reading.search import Search
from square.results import Activity, activity_of
from square.rules import roster
from square.rules.names import parse_id


class Query(Struct, frozen=True):
    """Which activities to read. With `after` the page is the first that match; otherwise the last."""

    limit: int | None = None
    order: Literal["asc", "desc"] = "asc"
    before: str | None = None
    after: str | None = None
    from_: tuple[str, ...] | None = None
    mention: str | None = None
    """Only says that reached this participant, by any route."""
    grep: str | None = None
    fixed: str | None = None
    since: Time | None = None
    at: tuple[str, ...] | None = None
    """Only these activities, each with `context_before` and `context_after` neighbours."""
    context_before: int = 0
    context_after: int = 0


class HistoryPage(Struct, frozen=True):
    """A page of history."""

    activities: list[Activity]
    has_more: bool
    """Whether more match in the direction of paging."""
    matches: int | None
    """How many match in all, if a search was asked to count."""


def history(tx: Transaction, query: Query, *, count_matches: bool = False) -> HistoryPage:
    """Return the page that a query asks for. Only a search reads bodies that it does not return."""
    search = Search.of(query.grep, query.fixed)
    newest = query.after is None
    heads = _candidates(tx, query, _filter(tx, query, searching=search is not None), newest)
    if search is not None:
        heads = (head for head in heads if search.matches(facts.hydrate(tx, head)))
    page = list(islice(heads, query.limit))
    beyond = sum(1 for _ in (heads if search and count_matches else islice(heads, 1)))
    page.sort(key=lambda head: head.index, reverse=query.order == "desc")
    matches = len(page) + beyond if search and count_matches else None
    return HistoryPage([activity_of(facts.hydrate(tx, head)) for head in page], beyond > 0, matches)


def _filter(tx: Transaction, query: Query, *, searching: bool) -> ActivityFilter:
    if query.limit is not None:
        check_count(query.limit, "limit")
    if query.order not in ("asc", "desc"):
        raise invalid(f"order is 'asc' or 'desc', not {query.order!r}")
    if query.before is not None and query.after is not None:
        raise invalid("before and after page in opposite directions: give one of them")
    window = None
    if query.at is not None:
        check_count(len(query.at), "the number of ids", most=MAX_PAGE)
        for neighbours in (query.context_before, query.context_after):
            check_count(neighbours, "the context", least=0, most=MAX_PAGE)
        centres = [parse_id(id) for id in query.at]
        window = facts.context_indexes(tx, centres, query.context_before, query.context_after)
    # A window of positions or of time is shown as it is, with any `read` marks of a migrated square.
    is_raw = window is not None or query.since is not None
    return ActivityFilter(
        after=-1 if query.after is None else parse_id(query.after),
        before=None if query.before is None else parse_id(query.before),
        indexes=window,
        kinds=PUBLIC_KINDS if searching else (*VISIBLE_KINDS, "read") if is_raw else VISIBLE_KINDS,
        actors=None if query.from_ is None else [roster.require_known(tx, name).name for name in query.from_],
        after_at=query.since,
    )


def _candidates(tx: Transaction, query: Query, which: ActivityFilter, newest: bool) -> Iterator[ActivityHead]:
    expected = (query.limit or MAX_PAGE) + 1
    if query.mention is None:
        yield from facts.walk_activities(tx, which, newest=newest, expected=expected)
        return
    recipient = roster.require_known(tx, query.mention).name
    window = None if which.indexes is None else set(which.indexes)
    reached = DirectedFilter(which.after, which.before, senders=which.actors)
    for page in facts.walk_directed(tx, recipient, reached, newest=newest, expected=expected):
        indexes = [say.index for say in page if window is None or say.index in window]
        yield from facts.walk_activities(tx, replace(which, indexes=indexes, actors=None), newest=newest)
