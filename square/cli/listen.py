"""`square listen`, `square ignore` and `square listening`."""

import click

from square.cli import show
from square.cli.call import Call, command


@command("listen")
@click.argument("name")
def listen_command(call: Call, name: str) -> None:
    """Get all that NAME says from now on."""
    app = call.application()
    show.confirm(call, app, app.set_attention("listen", name), f"listens to {show.name(name)}")


@command("ignore")
@click.argument("name")
def ignore_command(call: Call, name: str) -> None:
    """Get nothing but bells from NAME from now on."""
    app = call.application()
    show.confirm(call, app, app.set_attention("ignore", name), f"ignores {show.name(name)}")


@command("listening")
def listening_command(call: Call) -> None:
    """Show whom you listen to."""
    square = call.square()
    targets = square.participant(call.name).listening()
    line = f"{show.name(call.name)} listens to {show.names(targets, len(targets)) or 'nobody'}"
    call.answer({"listening": targets}, lambda: show.under_header(square, line))
