"""The base of a command with subcommands: how they are found, and how their errors are reported."""

import errno
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

import click

from journal.common.locations import without_passwords
from journal.common.terminal import one_line
from journal.errors import BadDefinition, JournalError, Unavailable, Unstorable

FAILED = 1
MISUSED = 2
"""The exit status when the request was at fault, and nothing changed."""
INTERRUPTED = 130

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
"""The `context_settings` of every command."""

_LONGEST_ERROR = 2000


class LazyGroup(click.Group):
    """Imports a subcommand only when it is run.

    `modules` gives each one's module within `package`, in the order of the help. The module has it
    under the name `<name>_command`.
    """

    def __init__(self, *, package: str, modules: Mapping[str, str], **settings: Any) -> None:
        super().__init__(**settings)
        self._package, self._modules = package, modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        module = import_module(f"{self._package}.{self._modules[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name.replace('-', '_')}_command")
        return command


class Program(click.Group):
    """Reports each error in one line, and exits with a status that says whose fault it was."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with self.reporting(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with self.reporting(ctx):
            return super().invoke(ctx)

    @contextmanager
    def reporting(self, ctx: click.Context) -> Iterator[None]:
        """Report an error that the block raises, and exit."""
        try:
            yield
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            hint = f"see `{(error.ctx or ctx).command_path} --help`"
            if isinstance(error, click.NoSuchOption) and not error.option_name.startswith("--"):
                hint += ", and put -- before a value that starts with a dash"
            self.refuse(ctx, "usage", f"{error.format_message()} ({hint})")
        except (Unavailable, BadDefinition, Unstorable) as error:
            self.refuse(ctx, "journal", str(error))
        except (JournalError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # The output's reader has closed the pipe, and click exits quietly.
            self.refuse(ctx, "journal", str(error), FAILED)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)

    def refuse(self, ctx: click.Context, code: str, message: str, status: int = MISUSED) -> NoReturn:
        """Report an error and exit."""
        # A location typed in the wrong place comes back in a message that the journal did not write.
        self.show_error(ctx, code, one_line(without_passwords(message), _LONGEST_ERROR))
        sys.exit(status)

    def show_error(self, ctx: click.Context, code: str, line: str) -> None:
        """Print an error, which is safe for a terminal."""
        click.echo(f"Error: {line}", err=True)


def shared_option(*names: str, **settings: Any) -> click.Option:
    """Return an option that may stand on either side of a subcommand.

    Its value, if given, becomes an attribute of the context's object under the last of the `names`.
    """

    def keep(ctx: click.Context, option: click.Parameter, value: object) -> None:
        if value is not None and value is not False:
            setattr(ctx.obj, names[-1], value)

    return click.Option(names, expose_value=False, callback=keep, **settings)
