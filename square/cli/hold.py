"""`square hold` and `square resume`."""

import click

from square.cli import show
from square.cli.arguments import read_stdin
from square.cli.call import Call, command


@command("hold")
@click.argument("reason", default="")
def hold_command(call: Call, reason: str) -> None:
    """Stop everyone from speaking until someone resumes.

    REASON is read from standard input if it is a dash.
    """
    reason = read_stdin("the reason") if reason == "-" else reason
    app = call.application()
    show.confirm(call, app, app.hold(reason), "holds the square. To let it go on:", call.command("resume"))


@command("resume")
def resume_command(call: Call) -> None:
    """End a hold, whoever began it."""
    app = call.application()
    show.confirm(call, app, app.resume(), "resumed the square")
