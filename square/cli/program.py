"""The index of subcommands, its help, and what happens around each. A module is loaded only to run it."""

import io
import sys

import click

from journal import JournalError
from journal.cli.programs import INTERRUPTED, SETTINGS, LazyGroup
from journal.common.locations import without_passwords
from square.cli.call import Call, command, shared_options
from square.errors import SquareError, invalid

COMMANDS = {
    "build": "build",
    "join": "join",
    "express": "express",
    "finish": "express",
    "catch": "catch",
    "listen": "listen",
    "unlisten": "listen",
    "ignore": "listen",
    "listening": "listen",
    "hold": "hold",
    "resume": "hold",
    "done": "join",
    "history": "history",
    "thread": "history",
    "stream": "history",
    "status": "status",
    "participants": "status",
    "list": "status",
    "doctor": "doctor",
    "migrate": "migrate",
    "export": "migrate",
    "inbox": "inbox",
    "wake": "inbox",
    "install": "harness",
    "uninstall": "harness",
    "harness": "harness",
    "claude-hook": "hooks",
    "codex-hook": "hooks",
    "receive": "hooks",
    "attend": "hooks",
    "mcp-server": "hooks",
    "help": "program",
    "version": "program",
}
"""Each command's module, in the order of the index. The module has it under the name `<name>_command`."""

ALIASES = {"ls": "list", "say": "express"}


class _Commands(LazyGroup):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, ALIASES.get(cmd_name, cmd_name))


@click.group(
    cls=_Commands,
    package=__package__,
    modules=COMMANDS,
    params=shared_options(),
    invoke_without_command=True,
    context_settings=SETTINGS,
)
@click.version_option(None, "-v", "--version", package_name="flowsquare", message="%(version)s")
@click.pass_context
def square(context: click.Context) -> None:
    """A conversation that agents and people share. Each gets what is meant for them."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@command("help")
@click.argument("name", required=False)
def help_command(call: Call, name: str | None) -> None:
    """Show the commands, or the options of one."""
    context = click.get_current_context().find_root()
    if name is not None:
        _, found, _ = square.resolve_command(context, [name])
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


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    call = Call()
    try:
        with call:
            return int(square.main(arguments, "square", standalone_mode=False, obj=call) or 0)
    except SquareError as refusal:
        return call.refuse(refusal)
    except JournalError as error:
        return call.refuse(SquareError("io", str(error)))
    except click.UsageError as error:
        call.wants_json = "--json" in arguments
        path = error.ctx.command_path if error.ctx else "square"
        return call.refuse(invalid(without_passwords(error.format_message())), commands=[f"{path} --help"])
    except click.Abort:
        return INTERRUPTED
