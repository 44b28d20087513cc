"""`journal ui`. The web libraries are imported only when it runs."""

from importlib.util import find_spec

import click

from journal import Journal
from journal.cli.commands import say
from journal.common.extras import needs_extra
from journal.errors import Unavailable
from journal_tools.loading import projections_option
from projections import Projection


@click.command()
@click.argument("file")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="PORT",
    help="Listen here, not on a free port.",
)
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
@projections_option
def ui(file: str, port: int, read_only: bool, given: list[Projection]) -> None:
    """Show runs, questions and the square in a browser on this machine."""
    if not all(map(find_spec, ("jinja2", "starlette", "uvicorn"))):
        raise Unavailable(needs_extra("the console", "ui"))
    from journal_tools.ui.console import Console
    from journal_tools.ui.server import serve

    def announce(address: str) -> None:
        say(address)
        say("Whoever has this address can use the console. Ctrl-C stops it.", err=True)

    with (
        Journal(file, mode="read" if read_only else "write") as journal,
        Console(journal, read_only=read_only, projections=given) as console,
    ):
        serve(console, port, announce)
