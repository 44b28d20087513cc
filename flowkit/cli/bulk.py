"""What `retry`, `cancel`, `resume` and `erase` share when they take filters in place of a run."""

import sys
from collections.abc import Callable

import click

from flowkit.cli.filters import OptionValues, filter_options, filters_of
from flowkit.cli.invocation import Invocation
from flowkit.engine.selection import Selection
from flowkit.errors import InvalidFilter
from flowkit.runs.bulk import BulkReport
from journal.cli.commands import say, say_json
from journal.cli.programs import FAILED
from journal.cli.progress_bars import ProgressBars
from journal.common.terminal import counted

_HARMLESS_REFUSALS = ("cancelling", "ended", "not_failed", "nothing_to_resume", "nothing_to_retry")


def run_or_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an optional `id`, `dry_run`, and the filters."""
    dry_run = click.option("--dry-run", is_flag=True, help="Only say what would happen.")
    return click.argument("id", metavar="[RUN]", required=False)(filter_options(dry_run(command)))


def check_choice(id: str | None, typed: dict[str, OptionValues], needs_filters: bool = False) -> None:
    """Refuse both a run and filters, or neither."""
    if (id is not None) == any(typed.values()):
        raise InvalidFilter("give either a RUN, or filters such as --status failed or --label customer=acme")
    if id is not None and needs_filters:
        raise InvalidFilter("--dry-run goes with filters here, and not with a RUN: try --id-prefix")


def change_all(
    invocation: Invocation, typed: dict[str, OptionValues], dry_run: bool,
    change: Callable[[Selection], Callable[..., BulkReport]], done: str, **options: object,
) -> None:  # fmt: skip
    """Change the runs that match, and report. The exit status is 1 if one that needed it was refused."""
    with invocation.open_engine() as engine, ProgressBars() as bars:
        method = change(engine.select(**filters_of(typed)))
        report = method(dry_run=dry_run, progress=bars, **options)
    if invocation.as_json:
        say_json(dict(report))
    else:
        _show(report, f"would be {done}" if dry_run else done)
    if report.reasons.keys() - _HARMLESS_REFUSALS:
        sys.exit(FAILED)


def _show(report: BulkReport, done: str) -> None:
    say(f"{report.done:,} of {counted(report.matched, 'run')} {done}, {report.refused:,} refused")
    if report.left_to_parents:
        say(f"  {counted(report.left_to_parents, 'child', 'children')} left to a parent that is retried")
    for code, count in report.reasons.items():
        first = next(each for each in report.refusals if each.code == code)
        example = first.message.replace("in `repeat`", "with --repeat")
        say(f"  {count:,} {code}, such as {first.run!r}: {example}")
