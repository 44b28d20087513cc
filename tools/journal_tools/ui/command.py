"""`journal ui`. The web libraries are imported only when it runs."""

from importlib.util import find_spec

import click

from journal import Journal
from journal.commands import say
from journal.errors import Unavailable
from journal_tools.loading import projections_in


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
@click.option(
    "--projections",
    "modules",
    metavar="MODULE",
    multiple=True,
    help="Projections of your own, for the doctor to check. May be repeated.",
)
def ui(file: str, port: int, read_only: bool, modules: tuple[str, ...]) -> None:
    """Serve a web console to this machine: see runs, answer questions, and read the square."""
    if not all(map(find_spec, ("jinja2", "starlette", "uvicorn"))):
        raise Unavailable(
            "the console needs the extra `ui`: in a clone of flowsquare, run pip install '.[ui]'"
        )
    from journal_tools.ui.console import Console
    from journal_tools.ui.server import serve

    def announce(address: str) -> None:
        say(address)
        say("Whoever has this address can use the console. Ctrl-C stops it.", err=True)

    given = [projection for module in modules for projection in projections_in(module)]
    with (
        Journal(file, mode="read" if read_only else "write") as journal,
        Console(journal, read_only=read_only, projections=given) as console,
    ):
        serve(console, port, announce)
