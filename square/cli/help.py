"""`square help` and `square version`."""

import click

from square.cli.call import Call, command


@command("help")
@click.argument("name", required=False)
def help_command(call: Call, name: str | None) -> None:
    """Show the commands, or the options of one."""
    context = click.get_current_context().find_root()
    if name is not None:
        assert isinstance(context.command, click.Group)
        _, found, _ = context.command.resolve_command(context, [name])
        assert found is not None
        context = click.Context(found, context, name)
    text = context.get_help()
    call.answer({"help": text}, lambda: [text])


@command("version")
def version_command(call: Call) -> None:
    """Show the version."""
    from importlib.metadata import version  # Slow to import.

    number = version("flowsquare")
    call.answer({"version": number}, lambda: [number])
