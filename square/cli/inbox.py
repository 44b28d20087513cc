"""`square inbox` and `square wake`, which deal with says that have not been seen yet."""

import os
from collections.abc import Iterator

import click

from journal.common.terminal import one_line
from square.cli import show
from square.cli.call import REFUSED, Call, command
from square.delivery import brake, wake
from square.delivery.inbox import mail_of
from square.delivery.ledger import ACCESS_ERRORS, canonical
from square.delivery.ownership import is_in_force
from square.environment import sessions_in
from square.limits import MAX_PAGE, check_count

_ROWS = 20


@command("inbox")
@click.option(
    "--for-session", "session_id", required=True, metavar="ID", help="The host's id for the session."
)
@click.option("--limit", type=int, default=_ROWS, help="At most so many names: 20, up to 100.")
def inbox_command(call: Call, session_id: str, limit: int) -> None:
    """Count what waits for each name that a session has. Nothing is marked as seen."""
    check_count(limit, "--limit", most=MAX_PAGE)
    ledger, found = call.ledger(), []
    for binding in ledger.bindings(session_id):
        try:
            with ledger.square_journal(binding.seat.location).read() as tx:
                if is_in_force(tx, binding):
                    found.append((binding.seat, len(mail_of(ledger, tx, binding))))
        except ACCESS_ERRORS as error:
            call.print([f"✕ {one_line(str(error))}"], to_stderr=True)

    def describe() -> Iterator[str]:
        for seat, pending in found[:limit]:
            who = f"{'●' if pending else '○'} {show.name(seat.participant)}"
            yield show.dotted(who, show.path(seat.location), f"{pending} waiting")
        if not 0 < len(found) <= limit:
            yield f"{limit} of {len(found)} shown" if found else "○ this session has no name in any square"

    rows = [
        {
            "namePreview": one_line(seat.participant, show.LINE_WIDTH),
            "squarePathPreview": one_line(seat.location, show.LINE_WIDTH),
            "pending": pending,
        }
        for seat, pending in found[:limit]
    ]
    call.answer({"rows": rows, "total": len(found)}, describe)


@command("wake")
def wake_command(call: Call) -> int | None:
    """Send the wakes that failed, and lift the brake."""
    journal, ledger = call.square(read_only=False).journal, call.ledger()
    # An agent that could lift the brake would only go round again.
    released = [] if sessions_in(os.environ) else brake.release(ledger, canonical(journal.location))
    delivery = wake.sweep(ledger, journal, limit=None, back_off=False)
    lines = [f"✓ {show.names(released)} can be woken again"] if released else []
    lines = [*lines, *show.wakes(delivery, call.command)] or ["○ nobody is waiting to be woken"]
    call.answer(delivery, lambda: lines)
    return REFUSED if delivery.failed or delivery.unknown else None
