"""`erase`: remove finished runs, and every byte of what they were given or made."""

import sys
from contextlib import suppress

import click

from flowkit.cli.bulk import check_choice, run_or_filters
from flowkit.cli.filters import OptionValues, filters_of
from flowkit.cli.invocation import Invocation, subcommand
from flowkit.engine.engine import Engine
from flowkit.errors import Refused, RunPruned
from flowkit.runs.changes import join_names
from flowkit.runs.erasing import EraseReport
from journal.cli.commands import say, say_json
from journal.cli.programs import FAILED
from journal.cli.progress_bars import ProgressBars
from journal.common.terminal import counted


@subcommand("erase")
@run_or_filters
@click.option("--yes", is_flag=True, help="Do not ask first.")
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False),
    help="Also remove their cached files from this workspace's store.",
)
def erase_command(
    invocation: Invocation,
    id: str | None,
    dry_run: bool,
    yes: bool,
    workspace: str | None,
    **typed: OptionValues,
) -> None:
    """Erase finished runs for good, and say what had to stay."""
    check_choice(id, typed)
    with (
        invocation.open_journal("write") as journal,
        Engine(journal, worker=False, workspace=workspace) as engine,
    ):
        if id is not None:
            with suppress(RunPruned):  # A second erasure finishes one that was cut short.
                engine.handle(id)
        selection = engine.select(**filters_of(typed) | {"id": id})
        if not (dry_run or yes):
            _ask(selection.erase(dry_run=True))
        with ProgressBars() as bars:
            report = selection.erase(dry_run=dry_run, progress=bars)
    if invocation.as_json:
        say_json(dict(report))
    else:
        _show(report)
    if report.open or report.held or not (report.scrubbed or dry_run):
        sys.exit(FAILED)


def _ask(planned: EraseReport) -> None:
    what = f"this would erase {counted(len(planned.erased), 'run')} for good"
    if not (sys.stdin.isatty() and click.confirm(f"{what}. Go on?", err=True)):
        raise Refused("not_confirmed", f"{what}: see what with --dry-run, and say so with --yes")


def _show(report: EraseReport) -> None:
    entries = counted(report.cache_entries, "cache entry", "cache entries")
    say(f"{'would erase' if report.dry_run else 'erased'} {counted(len(report.erased), 'run')} and {entries}")
    for what, names in {
        "the ids themselves, which are reserved": report.erased,
        "open runs, to cancel and then erase": report.open,
        "finished runs that an open run still needs": report.held,
        "parents and children that do not match, and may hold copies": report.relatives,
        "what the runs said in the square": report.says,
        "archives, each to erase as a journal of its own": report.archives,
        "snapshots in the workspace, until a sweep": report.snapshots,
    }.items():
        if names:
            say(f"  not taken: {what}: {join_names(list(names))}")
    for note in report.notes:
        say(f"  {note}")
