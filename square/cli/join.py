"""`square join` and `square done`."""

import os
import select
import sys
from collections.abc import Iterator

import click

from projections import square as facts
from projections.square.model import PUBLIC_KINDS, ActivityFilter
from square.application import Application
from square.cli import show
from square.cli.arguments import read_stdin, stdin_is_piped
from square.cli.call import Call, command
from square.environment import is_claude_without_terminal
from square.limits import DEFAULT_PAGE, MAX_PAGE, check_count, trim
from square.reading import presence
from square.results import Entered
from square.rules import roster
from square.writing import operations

_JOIN_PHRASES = {"joined": "joined", "reconnected": "is already here", "taken-over": "was taken over"}


@command("join")
@click.option("--last", type=int, default=DEFAULT_PAGE, help="Show so many recent says: 10, up to 100.")
@click.option("--kick", is_flag=True, help="Take the name over from the session that has it.")
def join_command(call: Call, last: int, kick: bool) -> None:
    """Come in, and read what the square is for."""
    check_count(last, "--last", least=0, most=MAX_PAGE)
    app = call.application()
    entered = app.join(takeover=kick)
    call.answer(entered, lambda: _welcome(call, app, entered, last))


def _welcome(call: Call, app: Application, entered: Entered, last: int) -> Iterator[str]:
    with app.square.journal.read() as tx:
        yield from show.header(app.square, tx)
        joiner = roster.require_known(tx, app.name)
        again = " again" if entered.kind == "joined" and joiner.join_count > 1 else ""
        yield f"✓ {show.name(entered.participant)} {_JOIN_PHRASES[entered.kind]}{again}"
        context = facts.context(tx)
        if entered.kind != "reconnected" and context.warmup:
            yield from ("", *context.warmup)
        if entered.kind == "joined":
            yield from ("", "## What it is for", "", *show.indented("\n".join(context.preamble)))
            recent = facts.activity_heads(tx, ActivityFilter(kinds=PUBLIC_KINDS), newest=True, limit=last)
            if recent.items:
                yield from ("", "## Lately", "")
            for head in recent.items:
                seen = presence.as_seen_by(tx, facts.hydrate(tx, head), app.name)
                yield from show.activity(seen, tx.now, show.BODY_PREVIEW)
    if unseen := joiner.unseen_count:
        yield from ("", f"{unseen} unseen for you:", call.command("catch", "--now"))
    yield from ("", *_how_to_wait(call, app))


def _how_to_wait(call: Call, app: Application) -> list[str]:
    lead, idle = "To wait for what is said to you:", "30m"
    if (names := app.session_names) is not None:
        from square.delivery.lifecycle import is_reached_when_idle  # Only a host's session needs it.

        host = names.session.channel.removesuffix("-code")
        is_reached = is_reached_when_idle(names.ledger, names.session)
        is_unwatched = host == "claude" and is_claude_without_terminal(os.environ)
        if is_reached and not is_unwatched and names.is_own(app.name):
            return ["What is said to you is shown to you, and wakes you. Do not wait for it: end your turn."]
        if host != "other" and not is_reached:
            lead = f"Nothing wakes you until your user has run `square install {host}`. Meanwhile, wait with:"
        if host == "claude":
            idle = "100s"  # It moves a longer command to the background.
    return [lead, call.command("catch", "--idle", idle)]


@command("done")
def done_command(call: Call) -> None:
    """Leave. Say any last words first, with express."""
    # A host may leave standard input open for ever, so only what is already there counts.
    if stdin_is_piped() and select.select([sys.stdin], [], [], 0)[0]:
        operations.refuse_done_body(trim(read_stdin("the text")))
    app = call.application()
    show.confirm(call, app, app.done(), "left")
