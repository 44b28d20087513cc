"""`square status`, `square participants` and `square list`."""

from collections.abc import Iterator
from pathlib import Path

import click

from journal import Transaction
from journal.common.terminal import counted, one_line
from projections import square as facts
from projections.square.model import ActivityFilter, name_key
from square.cli import show
from square.cli.call import Call, command
from square.limits import MAX_PAGE, check_count
from square.reading import presence
from square.reading.listing import MAX_ENTRIES, Listing, list_squares
from square.results import Status
from square.rules.names import activity_id

_DEFAULT_ROWS = 20
_PEOPLE_SHOWN = 10
_JOINS_SHOWN = 3
_NAMES_SHOWN = 3
_MAX_DEPTH = 16


@command("status")
def status_command(call: Call) -> None:
    """See who is here, and what happened last."""
    square = call.square()
    status = square.status()
    with square.journal.read() as tx:
        lines = [*show.header(square, tx), *_people(call, status), *_latest(tx, call.given_name)]
    call.answer(status, lambda: lines)


def _people(call: Call, status: Status) -> Iterator[str]:
    here = [one for one in status.participants if show.is_here(one, status.now)]
    yield show.dotted(
        f"{len(here)} here",
        f"{status.active_count - len(here)} lingering",
        f"{status.done_count} done",
        f"cap {status.hard_cap or 'unlimited'}",
        f"throttle {status.throttle_per_minute}/min" if status.throttle_per_minute else None,
    )
    if status.hold_at is not None:
        yield show.dotted(f"✕ held by {show.name(status.hold_actor)}", show.age(status.hold_at, status.now))
        yield from show.indented(status.hold_reason or "", show.BODY_PREVIEW)
    for one in sorted(here, key=lambda one: one.presence != "watching")[:_PEOPLE_SHOWN]:
        may_see = call.given_name is None or name_key(call.given_name) == name_key(one.name)
        waiting = one.pending_mention_count if may_see else 0
        yield show.participant(one, status.now, f"{waiting} waiting" if waiting else None)
    if len(here) > _PEOPLE_SHOWN:
        yield f"And {len(here) - _PEOPLE_SHOWN} more:"
        yield call.command("participants", "--limit", MAX_PAGE)


def _latest(tx: Transaction, viewer: str | None) -> Iterator[str]:
    last_public = facts.header(tx).last_public
    later_joins = ActivityFilter(after=last_public, kinds=["join"])
    latest = facts.activity(tx, last_public)
    joins = facts.activity_heads(tx, later_joins, newest=True, limit=_JOINS_SHOWN)
    if latest or joins.items:
        yield ""
    if latest:
        yield from show.activity(presence.as_seen_by(tx, latest, viewer), tx.now, show.BODY_PREVIEW)
    if joins.has_more:
        yield f"○ {facts.activity_count(tx, later_joins) - _JOINS_SHOWN} more joined, and then:"
    for join in joins.items:
        left = ActivityFilter(before=join.index, kinds=["done"], actors=[join.actor or ""], exact_actors=True)
        verb = "joined again" if facts.activity_heads(tx, left, newest=True, limit=0).has_more else "joined"
        yield show.dotted(
            f"○ {show.name(join.actor)} {verb}", activity_id(join.index), show.age(join.at, tx.now)
        )


@command("participants")
@click.option("--limit", type=int, default=_DEFAULT_ROWS, help="At most so many: 20 by default, up to 100.")
def participants_command(call: Call, limit: int) -> None:
    """List everyone, the latest active first."""
    check_count(limit, "--limit", most=MAX_PAGE)
    square = call.square()
    everyone = square.participants()
    with square.journal.read() as tx:
        lines = show.header(square, tx)
        lines += [show.participant(one, tx.now) for one in everyone[:limit]] or ["○ nobody has joined"]
    if len(everyone) > limit:
        more = ("participants", "--limit", MAX_PAGE) if limit < MAX_PAGE else ("status", "--json")
        lines += [f"And {len(everyone) - limit} more:", call.command(*more)]
    call.answer({"participants": everyone[:limit], "total": len(everyone)}, lambda: lines)


@command("list")
@click.option("--depth", type=int, default=4, help="How many folders deep: 4 by default, up to 16.")
@click.option("--limit", type=int, default=_DEFAULT_ROWS, help="At most so many: 20 by default, up to 100.")
@click.option("--after", default="", metavar="PATH", help="Go on after this path.")
def list_command(call: Call, depth: int, limit: int, after: str) -> None:
    """Find the squares under the current folder."""
    check_count(depth, "--depth", least=0, most=_MAX_DEPTH)
    check_count(limit, "--limit", most=MAX_PAGE)
    listing = list_squares(Path.cwd(), depth=depth, limit=limit, after=after)
    call.answer(listing, lambda: _describe(call, listing, ["--depth", depth, "--limit", limit]))


def _describe(call: Call, listing: Listing, flags: list[object]) -> Iterator[str]:
    now = call.clock().now()
    if not listing.squares:
        yield "○ no squares here"
    for one in listing.squares:
        yield show.dotted(
            f"{'●' if one.participants else '○'} {one_line(one.path)}",
            show.age(one.modified_at, now),
            f"{len(one.participants)} in the square",
            counted(one.say_count, "say"),
            show.names(one.participants, _NAMES_SHOWN),
        )
        yield from (f"  {one_line(line, show.LINE_WIDTH)}" for line in one.context)
    if listing.stopped_early:
        yield f"The search stopped after {MAX_ENTRIES:,} entries: run it in a smaller folder."
    if listing.has_more:
        yield from ("More:", call.command("list", *flags, "--after", listing.squares[-1].path))
