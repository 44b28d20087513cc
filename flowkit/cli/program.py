"""The index of subcommands, and what becomes of their errors. A module is loaded only when it is run."""

import errno
from importlib import import_module
from typing import Any, NoReturn

import click

from flowkit.cli.call import FAILED, INTERRUPTED, MISUSED, Call, shared_options
from flowkit.errors import FlowError
from journal import JournalError
from journal.commands import error_line, say, say_json
from journal.errors import Unavailable, Unstorable

COMMANDS = {
    "run": "running",
    "plan": "planning",
    "worker": "serving",
    "list": "reading",
    "show": "reading",
    "questions": "asking",
    "answer": "asking",
    "signal": "steering",
    "send": "steering",
    "cancel": "steering",
    "resume": "steering",
    "retry": "steering",
    "settle": "steering",
    "check": "changing",
    "adopt": "changing",
}
"""Each command's module, in the order of the index. The module has it under the name `<name>_command`."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"flowkit.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        call = ctx.ensure_object(Call)
        call.as_json |= "--json" in ctx.args  # Even if the rest of the line cannot be parsed.
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            _refuse(ctx, "usage", f"{error.format_message()} (put -- before a value that starts with a dash)")
        except click.UsageError as error:
            _refuse(ctx, "usage", error.format_message())
        except FlowError as error:
            _refuse(ctx, error.code, str(error).replace("in `repeat`", "with --repeat"))
        except (JournalError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Whoever read the output has had enough, and click ends quietly.
            _refuse(
                ctx, "journal", str(error), MISUSED if isinstance(error, Unavailable | Unstorable) else FAILED
            )
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


def _refuse(ctx: click.Context, code: str, message: str, status: int = MISUSED) -> NoReturn:
    message = error_line(message)
    if ctx.ensure_object(Call).as_json:
        say_json({"error": {"code": code, "message": message}})
    else:
        say(f"Error: {message}", err=True)
    ctx.exit(status)


@click.group(
    cls=_Commands,
    params=shared_options(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="flowsquare")
def main() -> None:
    """Run durable workflows, look at them, and answer them.

    A TARGET is your code, as in app.py:digest or shop.flows:refund. Only run, plan, worker, check and
    adopt need it.

    The exit status is 0 for success, 1 for a failure, 2 for a request that was refused and changed
    nothing, and 3 for a run that is left waiting.
    """
