"""The table of subcommands, and how their errors are shown. A subcommand is imported only when it runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from flowkit.cli.invocation import Invocation, shared_options
from flowkit.errors import FlowError
from journal.cli.commands import say_json
from journal.cli.programs import SETTINGS, LazyGroup, Program

COMMANDS = {
    "run": "run",
    "plan": "plan",
    "flows": "flows",
    "worker": "worker",
    "list": "list_show",
    "show": "list_show",
    "stream": "stream",
    "stats": "stats",
    "questions": "questions_answer",
    "answer": "questions_answer",
    "signal": "signal_send",
    "send": "signal_send",
    "cancel": "cancel_resume",
    "resume": "cancel_resume",
    "retry": "retry_settle",
    "settle": "retry_settle",
    "erase": "erase",
    "schedules": "schedules",
    "check": "check_adopt",
    "adopt": "check_adopt",
}
"""Each subcommand's module."""


class _Flowkit(LazyGroup, Program):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = args[: args.index("--")] if "--" in args else args
        ctx.ensure_object(Invocation).as_json = "--json" in options  # Even if the rest cannot be parsed.
        return super().parse_args(ctx, args)

    @contextmanager
    def reporting(self, ctx: click.Context) -> Iterator[None]:
        with super().reporting(ctx):
            try:
                yield
            except FlowError as error:
                self.refuse(ctx, error.code, _with_options(str(error)))

    def show_error(self, ctx: click.Context, code: str, line: str) -> None:
        if ctx.obj.as_json:
            say_json({"error": {"code": code, "message": line}})
        else:
            super().show_error(ctx, code, line)


@click.group(
    cls=_Flowkit,
    package=__package__,
    modules=COMMANDS,
    commands=[click.Command(name) for name in COMMANDS],  # From these click suggests a name for a typo.
    params=shared_options(),
    context_settings=SETTINGS,
)
@click.version_option(package_name="flowsquare")
def main() -> None:
    """Run durable workflows, look at them, and answer them.

    A TARGET is your code, as in app.py:digest or shop.flows:refund. Only run, plan, flows, worker,
    check and adopt need it.

    The exit status is 0 for success, 1 for a failure, 2 for a request that was refused and changed
    nothing, and 3 for a run that is left waiting.
    """


def _with_options(message: str) -> str:
    return message.replace("in `repeat`", "with --repeat").replace("in `keep`", "with --keep")
