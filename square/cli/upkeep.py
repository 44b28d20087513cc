"""The commands about a square's file, and about the command itself."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from journal.common.locations import shown
from journal.common.terminal import counted
from projections import square as facts
from square.cli import show
from square.cli.arguments import read_stdin, stdin_is_piped
from square.cli.call import MISUSED, Call, command
from square.errors import invalid, quoted
from square.guides import TEMPLATES
from square.legacy import Counts, export, migrate
from square.reading.doctor import doctor
from square.reading.opening import is_file
from square.square import Square

_PROBLEMS_SHOWN = 20


@command("build")
@click.option(
    "--cap", default="unlimited", metavar="N", help="Says for each participant. Default: unlimited."
)
@click.option("--throttle", "--throttle-per-minute", type=int, metavar="N", help="Says a minute, for all.")
@click.option("--template", metavar="NAME", help=f"A further guide: {' or '.join(TEMPLATES)}.")
@click.option("-f", "--force", is_flag=True, help="Start afresh where there is a square already.")
def build_command(call: Call, cap: str, throttle: int | None, template: str | None, force: bool) -> None:
    """Start a square. Pipe in Markdown that says what it is for."""
    location = call.location
    if not re.fullmatch("[0-9]{1,16}|unlimited", cap):
        raise invalid(f"--cap is a whole number or 'unlimited', not {quoted(cap)}")
    if not stdin_is_piped():
        raise invalid(
            f"build reads what the square is for from a pipe:\necho 'Ship 2.0' | {call.command('build')}"
        )
    context, most = read_stdin("the context"), None if cap == "unlimited" else int(cap)
    if is_file(location):
        with suppress(OSError):  # Building then says what is wrong with the path.
            Path(location).parent.mkdir(parents=True, exist_ok=True)
    with Square.build(
        location, context, cap=most, throttle=throttle, template=template, force=force, clock=call.clock()
    ) as square:
        where = square.journal.location
    pace = f"throttle {throttle}/min" if throttle else None
    call.answer(
        {"location": where, "hardCap": most, "throttlePerMinute": throttle},
        lambda: [
            show.dotted(f"✓ built {show.path(where)}", f"cap {cap}", pace),
            call.command("join") if call.given_name else call.command("--as", "NAME", "join"),
        ],
    )


@command("doctor")
def doctor_command(call: Call) -> int | None:
    """Check every row of the square against its log. Nothing is changed."""
    report = doctor(call.location)
    obstacle = report.unchecked.get(facts.PROJECTION.name)
    is_clean = report.clean and obstacle is None
    if is_clean:
        square = call.square()
        with square.journal.read() as tx:
            count = counted(facts.header(tx).activity_count, "activity", "activities")
            lines = [*show.header(square, tx), f"✓ clean: {count}, and every row follows from the log"]
    else:
        lines = [f"✕ {problem}" for problem in report.problems[:_PROBLEMS_SHOWN]]
        if obstacle is not None:
            lines.append(f"✕ the square's tables were not checked: {obstacle}")
        lines += [
            "For the whole report, and how to mend it:",
            shlex.join(["journal", "doctor", shown(call.location)]),
        ]
    call.answer({"clean": is_clean, **msgspec.structs.asdict(report)}, lambda: lines)
    return None if is_clean else MISUSED


@command("migrate")
def migrate_command(call: Call) -> None:
    """Convert an older file in place, with nothing lost."""
    counts, where = migrate(call.location), show.path(call.location)
    line = f"✓ {where} is current already" if counts is None else f"✓ migrated {where}: {_carried(counts)}"
    call.answer({"migrated": counts is not None, **(msgspec.to_builtins(counts) or {})}, lambda: [line])


@command("export")
@click.argument("path")
def export_command(call: Call, path: str) -> None:
    """Write a copy in the older version 2 format."""
    counts = export(call.square(), path)
    line = f"✓ exported to {show.path(path)}: {_carried(counts)}"
    call.answer({"path": path, **msgspec.to_builtins(counts)}, lambda: [line])


def _carried(counts: Counts) -> str:
    activities = counted(counts.activities, "activity", "activities")
    rest = ((counts.receipts, "receipt"), (counts.leases, "lease"), (counts.routes, "route"))
    return ", ".join([activities, *(counted(number, noun) for number, noun in rest)])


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
