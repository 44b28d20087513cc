"""`schedules`: list them, and pause, resume, trigger or backfill one."""

from collections.abc import Iterator

import click

from flowkit.cli import display
from flowkit.cli.invocation import Invocation, by_option, shared_options, subcommand
from flowkit.runs import schedules
from flowkit.runs.lookup import existing
from flowkit.runs.schedules import ScheduleView
from flowkit.runs.views import why_waiting
from flowkit.values.numbers import MAX_SAFE_INTEGER
from journal import Transaction
from journal.cli.commands import say, say_json
from journal.common.terminal import counted

_OVERDUE_MS = 60_000
_BY_A_WORKER = "a worker that has the schedule starts"

name_argument = click.argument("name")


@click.group("schedules", invoke_without_command=True, params=shared_options())
@click.pass_context
def schedules_command(context: click.Context) -> None:
    """List the schedules, or pause, resume, trigger or backfill one."""
    if context.invoked_subcommand is None:
        context.invoke(list_command)


@subcommand("list")
def list_command(invocation: Invocation) -> None:
    """List the schedules, with what each waits for and has skipped."""
    with invocation.read() as tx:
        found = schedules.listed(tx)
        notes = [f"{each.name}: {note}" for each in found for note in _notes(tx, each)]
    if invocation.as_json:
        say_json(found)
    elif found:
        display.show_table(("NAME", "FLOW", "CRON", "ZONE", "OVERLAP", "NEXT", "LAST RUN"), map(_row, found))
        for note in notes:
            say(note)
    else:
        say("no schedules")


@subcommand("pause")
@name_argument
@by_option
def pause_command(invocation: Invocation, name: str, by: str) -> None:
    """Give a schedule's times no runs until it is resumed."""
    with invocation.open_engine() as engine:
        changed = engine.schedule_handle(name).pause(by=by)
    line = f"paused {name!r}" if changed else f"{name!r} was paused already"
    _report(invocation, name, line, changed=changed)


@subcommand("resume")
@name_argument
@by_option
def resume_command(invocation: Invocation, name: str, by: str) -> None:
    """Go on from now, without the times that have passed."""
    with invocation.open_engine() as engine:
        changed = engine.schedule_handle(name).resume(by=by)
    _report(invocation, name, f"resumed {name!r}" if changed else f"{name!r} was not paused", changed=changed)


@subcommand("trigger")
@name_argument
@by_option
def trigger_command(invocation: Invocation, name: str, by: str) -> None:
    """Ask for one more run, for the present time."""
    with invocation.open_engine() as engine:
        id = engine.schedule_handle(name).trigger(by=by)
    _report(invocation, name, f"queued run {id!r}: {_BY_A_WORKER} it", run=id)


@subcommand("backfill")
@name_argument
@click.argument("start")
@click.argument("end")
@click.option(
    "--concurrency",
    type=click.IntRange(1, MAX_SAFE_INTEGER),
    default=1,
    metavar="N",
    help="How many of its runs may be open at once. The default is 1.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be queued, and change nothing.")
def backfill_command(
    invocation: Invocation, name: str, start: str, end: str, concurrency: int, dry_run: bool
) -> None:
    """Give a run to each past time that has had none.

    START and END are both included. Each is a day, as in 2026-03-01 or yesterday, or a time, as in
    '2026-03-01 14:30' or now. Without a zone, it is in the schedule's.
    """
    with invocation.open_engine() as engine:
        found = engine.backfill(name, start, end, concurrency=concurrency, dry_run=dry_run)
    line = f"{'would queue' if dry_run else 'queued'} {counted(len(found.queued), 'run')}"
    if found.queued:
        line += f", from {found.queued[0]} to {found.queued[-1]}: {_BY_A_WORKER} {concurrency:,} at a time"
    if found.existing:
        line += f"; left out {counted(len(found.existing), 'time')} that had a run, or waited for one"
    _report(invocation, name, line, queued=found.queued, existing=found.existing)


@subcommand("cancel-backfill")
@name_argument
@by_option
def cancel_backfill_command(invocation: Invocation, name: str, by: str) -> None:
    """Drop the times of backfills that have yet to start."""
    with invocation.open_engine() as engine:
        dropped = engine.schedule_handle(name).cancel_backfill(by=by)
    _report(invocation, name, f"dropped {counted(dropped, 'time')} of {name!r}", dropped=dropped)


for _command in (
    list_command,
    pause_command,
    resume_command,
    trigger_command,
    backfill_command,
    cancel_backfill_command,
):
    schedules_command.add_command(_command)


def _report(invocation: Invocation, name: str, line: str, **facts: object) -> None:
    if invocation.as_json:
        say_json({"schedule": name, **facts})
    else:
        say(line)


def _row(schedule: ScheduleView) -> list[str]:
    idle = "paused" if schedule.paused else "never"
    upcoming = idle if schedule.next_at is None else display.moment(schedule.next_at)
    last = schedule.last_run or ""
    return [schedule.name, schedule.flow, schedule.cron, schedule.tz, schedule.overlap, upcoming, last]


def _notes(tx: Transaction, schedule: ScheduleView) -> Iterator[str]:
    if schedule.next_at is not None and schedule.next_at < tx.now - _OVERDUE_MS:
        yield "its next time has passed, so no running worker has it"
    if waiting := schedule.waiting + schedule.backfilling:
        of_backfills = f", {schedule.backfilling:,} of them for a backfill" if schedule.backfilling else ""
        yield f"{counted(waiting, 'time')} yet to start{of_backfills}"
    for id in schedule.open_runs[:1]:
        run = existing(tx, id)
        yield ": ".join(filter(None, (f"run {id!r} is {run.status}", why_waiting(tx, run))))
    if skip := schedule.last_skip:
        yield f"skipped {counted(schedule.skipped, 'time')}, last {display.moment(skip.last)}: {skip.detail}"
