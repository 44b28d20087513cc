"""`signal` and `send`: give a run a value that it waits for."""

import click

from flowkit.cli.arguments import value_of
from flowkit.cli.invocation import Invocation, run_argument, subcommand


@subcommand("signal")
@run_argument
@click.argument("name")
@click.argument("given", metavar="[VALUE]", default="null")
def signal_command(invocation: Invocation, id: str, name: str, given: str) -> None:
    """Complete a run's wait_for(NAME), once.

    VALUE is JSON: inline, @FILE, or - for standard input.
    """
    value = value_of(given, "the value")
    with invocation.open_engine() as engine:
        changed = engine.signal(id, name, value)
        done, too_late = f"signalled {name!r} to run {id!r}", f"run {id!r} has had {name!r} already"
        invocation.report(engine, id, done if changed else f"{too_late}: that one stands", changed=changed)


@subcommand("send")
@run_argument
@click.argument("name")
@click.argument("given", metavar="VALUE")
@click.option("--key", metavar="KEY", help="Send nothing if a message with this key was sent before.")
def send_command(invocation: Invocation, id: str, name: str, given: str, key: str | None) -> None:
    """Queue a message for a run's receive(NAME).

    VALUE is JSON: inline, @FILE, or - for standard input.
    """
    value = value_of(given, "the value")
    with invocation.open_engine() as engine:
        changed = engine.send(id, name, value, key=key)
        done, repeated = f"sent {name!r} to run {id!r}", f"run {id!r} has had a message with that key already"
        invocation.report(engine, id, done if changed else repeated, changed=changed)
