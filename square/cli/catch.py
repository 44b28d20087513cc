"""`square catch`."""

import sys
from collections.abc import Iterator

import click
import msgspec

from journal import JournalError, Transaction
from projections.square.model import name_key
from square.application import Application
from square.catch import CatchEnding, Outcome, Take, Wanted
from square.cli import show
from square.cli.arguments import comma_list, duration_ms
from square.cli.call import REFUSED, Call, command
from square.errors import SquareError, invalid
from square.results import Caught
from square.writing.handover import Handover

_NEARBY_MS = 8 * 3_600_000
_NEARBY_SHOWN = 5
_ENDINGS: dict[Outcome, str] = {
    "empty-now": "○ nothing for you",
    "stale": "○ it has been quiet for a while",
    "replaced": "○ this catch took nothing: it was replaced, lost its lease, or ran in the background",
    "capped": "✕ you have used all your says",
    "quorum": "✓ everyone else has left",
}


@command("catch")
@click.option("--now", is_flag=True, help="Take what is there, without waiting.")
@click.option("--idle", metavar="DUR", help="Wait until something comes, or it is quiet for this long: 30m.")
@click.option("--id", metavar="ID", help="Take this one say, even a second time.")
@click.option("--from", "senders", multiple=True, metavar="A,B", help="Only what these names said.")
@click.option("--mention", is_flag=True, help="Only mentions, replies and bells.")
@click.option("--limit", type=int, help="At most so many: 10 by default, up to 100.")
@click.option("--replace", is_flag=True, help="With --idle, end another catch that waits for this name.")
def catch_command(
    call: Call,
    now: bool,
    idle: str | None,
    id: str | None,
    senders: tuple[str, ...],
    mention: bool,
    limit: int | None,
    replace: bool,
) -> int | None:
    """Take what was said to you, and mark it as seen."""
    if id is None and now == (idle is not None):
        raise invalid("say how long to wait: give either --now or --idle DUR, such as --idle 30m")
    if id is not None and idle is not None:
        raise invalid("--id takes one say that is already there: leave out --idle")
    if replace and idle is None:
        raise invalid("--replace is for a catch that waits: add --idle DUR, or leave it out")
    wanted = Wanted(id=id, from_=comma_list(senders, "--from"), mention=mention or None, limit=limit)
    filters = ["--from", ",".join(wanted.from_)] if wanted.from_ else []
    if mention:
        filters.append("--mention")
    if limit is not None:
        filters += ["--limit", str(limit)]

    idle_ms = None if idle is None else duration_ms(idle)
    app = call.application()
    handover = Handover(app.square.journal)
    try:
        if idle_ms is None:
            outcome, caught = app.catch_now(wanted, handover.take)
        else:
            outcome, caught = _wait(app, wanted, idle_ms, replace, handover.take)
    except SquareError as refusal:
        if refusal.code != "conflict":
            raise
        again = call.command("catch", "--idle", idle, *filters, "--replace")
        return call.refuse(refusal, commands=[again], exit_code=REFUSED)
    result = {"outcome": outcome, **msgspec.to_builtins(caught)}
    try:
        call.answer(result, lambda: _describe(call, app, outcome, caught, filters))
    except BaseException:
        handover.release()
        raise
    try:
        handover.confirm()
    except JournalError as error:  # The answer is out, so a refusal must not follow it there.
        call.print([f"✕ this could not be marked as seen, and will be shown again: {error}"], to_stderr=True)
    return REFUSED if outcome == "capped" else None


def _wait(app: Application, wanted: Wanted, idle_ms: int, replace: bool, take: Take) -> CatchEnding:
    import signal  # Only a wait needs it.

    # A host that times a command out sends these. Unwinding gives the lease back for the next catch.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    return app.catch_idle(wanted, idle_ms, replace=replace, take=take)


def _describe(
    call: Call, app: Application, outcome: Outcome, caught: Caught, filters: list[str]
) -> Iterator[str]:
    with app.square.journal.read() as tx:
        yield from show.header(app.square, tx)
        for say in caught.activities:
            yield from show.activity(say, tx.now)
        if caught.activities and caught.remaining:
            yield from ("", f"{caught.remaining} more for you:", call.command("catch", "--now", *filters))
        if outcome in _ENDINGS:
            yield _ENDINGS[outcome]
        if outcome in ("capped", "quorum"):
            yield call.command("done")
        elif outcome in ("empty-now", "stale"):
            yield from _nearby(app, tx)


def _nearby(app: Application, tx: Transaction) -> Iterator[str]:
    others = [
        one
        for one in app.square.participants()
        if one.state == "active"
        and name_key(one.name) != name_key(app.name)
        and (one.presence == "watching" or tx.now - one.last_active_at <= _NEARBY_MS)
    ]
    for one in others[:_NEARBY_SHOWN]:
        yield show.participant(one, tx.now)
