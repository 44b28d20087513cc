"""What the `journal` command prints. Whatever came from a journal is escaped on its way out."""

import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click
import msgspec

from journal import Record, UnknownEvent
from journal.cli.commands import say, say_json
from journal.common.terminal import counted, one_line, timestamp
from journal.maintenance.copying import Copied
from journal.salvage import Salvaged
from journal.stats import Stats, Usage
from journal_tools.sentences import EventDescriber
from projections import Report

if TYPE_CHECKING:
    from flowkit.runs.pruning import PruneReport

_DATA_WIDTH = 160


def show_event(record: Record, describer: EventDescriber, *, as_json: bool) -> None:
    """Print an event as it is stored, whatever code there may be for it."""
    event = record.event
    shape, data = (event.shape, event.data) if isinstance(event, UnknownEvent) else (event.__shape__, event)
    if as_json:
        fields = {name: getattr(record, name) for name in record.__struct_fields__ if name != "event"}
        say_json({**fields, "shape": shape, "data": data})
    elif sentence := describer.describe(record.stream, record.type, data):
        subject = record.stream if record.type.startswith("flow.") else "square"
        say(f"{record.position:>6}  {timestamp(record.at)}  {subject}  {one_line(sentence, _DATA_WIDTH)}")
    else:
        brief = one_line(msgspec.json.encode(data).decode(), _DATA_WIDTH)
        place = f"{record.stream}@{record.version}"
        say(f"{record.position:>6}  {timestamp(record.at)}  {place}  {record.type}  {brief}")


def show_report(report: Report, file: str) -> None:
    """Print the doctor's findings, and last its verdict."""
    for problem in report.problems:
        say(str(problem))
    show_unchecked(report)
    if report.clean:
        checked = ", ".join([f"the log to position {report.position}", *report.checked])
        say(f"{file} is clean: checked {checked}")
    elif all(problem.table for problem in report.problems):
        say(f"{file} is damaged, and its log is sound: `journal rebuild` mends the tables")
    elif any(problem.position for problem in report.problems):
        say(f"{file} is damaged: restore a backup, or run `journal salvage`")
    else:
        say(f"{file} is damaged: `journal replay` makes a new journal from its log")


def show_unchecked(report: Report) -> None:
    """Print the projections that the doctor had to pass over."""
    for name, reason in report.unchecked.items():
        say(f"unchecked: projection {name} ({reason})")


def show_copy(copied: Copied, file: str, built: Iterable[str]) -> None:
    """Print what a new journal holds."""
    say(f"wrote {file}: {counted(copied.events, 'event')}, to position {copied.position}")
    if copied.pruned_later:
        say(f"it lacks {counted(copied.pruned_later, 'event')} that a later prune removed")
    for name in sorted(set(copied.projections).difference(built)):
        say(f"projection {name} will be built when its code first opens the copy")


def show_loss(salvaged: Salvaged) -> None:
    """Print what a salvage could not save."""
    if salvaged.cause is None:
        say("no event was lost")
        return
    end = "the end" if salvaged.head is None else max(salvaged.head, salvaged.cause.position)
    say(f"lost positions {salvaged.copied.position + 1} to {end}, because {salvaged.cause}")
    for tag, count in sorted(salvaged.left_behind.items()):
        say(f"  left behind, though intact: {count:,} of {tag}")


def show_pruned(report: "PruneReport", archive: str | None, *, dry_run: bool) -> None:
    """Print what a prune removed, or would."""
    what = f"{counted(report.runs, 'run')}: {counted(report.events, 'event')}, {report.bytes:,} bytes of data"
    say(f"would prune {what}" if dry_run else f"pruned {what}")
    if report.kept:
        say(f"{counted(report.kept, 'run')} of that age must stay with a relative that is open or younger")
    if archive and report.runs and not dry_run:
        say(f"to see them: {shlex.join(['flowkit', 'list', '--journal', archive])}")


def show_stats(stats: Stats) -> None:
    """Print sizes as three tables."""
    say(
        f"{counted(stats.events, 'event')} to position {stats.position}, "
        f"in {stats.bytes:,} bytes, of which {stats.free_bytes:,} are free"
    )
    _show_usage(stats.tables, "table", "rows")
    _show_usage(stats.types, "type", "events")
    _show_usage(stats.largest_streams, "largest streams", "events")


def _show_usage(rows: list[Usage], name: str, count: str) -> None:
    if rows:
        click.echo(f"\n{'bytes':>15}  {count:>11}  {name}")
    for row in rows:
        say(f"{row.bytes:>15,}  {row.count:>11,}  {row.name}")
