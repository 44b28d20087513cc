"""`stream`: print what a run's steps have written to a stream."""

import click

from flowkit.cli.invocation import Invocation, run_argument, subcommand
from flowkit.engine.engine import Engine
from flowkit.runs.changes import join_names
from journal.cli.commands import say, say_json
from journal.common.terminal import printable
from projections.flows import streams


@subcommand("stream")
@run_argument
@click.argument("name")
@click.option("--after", metavar="OFFSET", type=int, default=0, help="Begin after the item with this offset.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run has ended.")
def stream_command(invocation: Invocation, id: str, name: str, after: int, follow: bool) -> None:
    """Print the items of a run's stream NAME.

    Text is joined, and any other value is a line of JSON. With --json, each item is a line of JSON.
    """
    is_mid_line = False
    with invocation.open_journal("read") as journal, Engine(journal, worker=False) as engine:
        for item in engine.handle(id).stream(name, after=after, wait=follow):
            if invocation.as_json:
                say_json(item)
                continue
            is_text = isinstance(item.value, str)
            if is_mid_line and (item.restarts or not is_text):
                click.echo()
                is_mid_line = False
            if item.restarts:
                say(f"(a step starts over, as attempt {item.attempt})", err=True)
            if not is_text:
                say_json(item.value)
            elif item.value:
                click.echo(printable(item.value), nl=False)
                is_mid_line = not item.value.endswith("\n")
        with journal.read() as tx:
            if (known := list(streams.names(tx, id))) and name not in known:
                say(
                    f"nothing has been written to {name!r}: this run's streams are {join_names(known)}",
                    err=True,
                )
    if is_mid_line:
        click.echo()
