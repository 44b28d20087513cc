"""`square build`."""

import re
from contextlib import suppress
from pathlib import Path

import click

from square.cli import show
from square.cli.arguments import read_stdin, stdin_is_piped
from square.cli.call import Call, command
from square.errors import invalid, quoted
from square.guides import TEMPLATES
from square.reading.opening import is_file
from square.square import Square


@command("build")
@click.option(
    "--cap", default="unlimited", metavar="N", help="Says for each participant. Default: unlimited."
)
@click.option("--throttle", "--throttle-per-minute", type=int, metavar="N", help="Says a minute, for all.")
@click.option("--template", metavar="NAME", help=f"A further guide: {' or '.join(TEMPLATES)}.")
@click.option("-f", "--force", is_flag=True, help="Start afresh where there is a square already.")
def build_command(call: Call, cap: str, throttle: int | None, template: str | None, force: bool) -> None:
    """Start a square. Pipe in Markdown that says what it is for."""
    location = call.location
    if not re.fullmatch("[0-9]{1,16}|unlimited", cap):
        raise invalid(f"--cap is a whole number or 'unlimited', not {quoted(cap)}")
    if not stdin_is_piped():
        raise invalid(
            f"build reads what the square is for from a pipe:\necho 'Ship 2.0' | {call.command('build')}"
        )
    context, most = read_stdin("the context"), None if cap == "unlimited" else int(cap)
    if is_file(location):
        with suppress(OSError):  # Building then says what is wrong with the path.
            Path(location).parent.mkdir(parents=True, exist_ok=True)
    with Square.build(
        location, context, cap=most, throttle=throttle, template=template, force=force, clock=call.clock()
    ) as square:
        where = square.journal.location
    pace = f"throttle {throttle}/min" if throttle else None
    built = show.dotted(f"✓ built {show.path(where)}", f"cap {cap}", pace)
    join = call.command("join") if call.given_name else call.command("--as", "NAME", "join")
    call.answer({"location": where, "hardCap": most, "throttlePerMinute": throttle}, lambda: [built, join])
