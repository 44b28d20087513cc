"""`square listen`, `square unlisten`, `square ignore` and `square listening`."""

import click

from square.cli import show
from square.cli.call import Call, command


@command("listen")
@click.argument("name")
def listen_command(call: Call, name: str) -> None:
    """Get all that NAME says from now on."""
    app = call.application()
    show.confirm(call, app, app.set_attention("listen", name), f"listens to {show.name(name)}")


@command("unlisten")
@click.argument("name")
def unlisten_command(call: Call, name: str) -> None:
    """Stop listening to NAME. Their mentions and replies still reach you."""
    app = call.application()
    stopped = app.unlisten(name)
    what = "no longer listens" if stopped else "was not listening"
    line = f"✓ {show.name(app.name)} {what} to {show.name(name)}"
    call.answer({"stopped": stopped}, lambda: show.under_header(app.square, line))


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
