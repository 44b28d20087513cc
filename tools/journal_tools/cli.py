"""The `journal` command: read, check, copy and mend a journal, or open its console."""

import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from importlib.util import find_spec
from typing import IO, Any

import click

import projections
from journal import Journal
from journal.cli.commands import say, say_json
from journal.cli.programs import FAILED, SETTINGS, Program
from journal.cli.progress_bars import ProgressBars
from journal.common.durations import parse_duration
from journal.common.extras import needs_extra
from journal.common.locations import shown
from journal.common.terminal import counted
from journal.core.envelope import MAX_INTEGER
from journal.errors import BadDefinition, Unavailable
from journal.maintenance.copying import Copied, new_file, new_journal
from journal.salvage import salvage
from journal.stats import stats
from journal.transfer import export_log, import_log
from journal_tools import display
from journal_tools.loading import projections_option, with_built_in
from journal_tools.sentences import EventDescriber
from projections import Projection


def _time_or(parse: Callable[[str], object], what: str) -> Callable[[str], object]:
    """Return the type of an option that takes what `parse` does, or else a time."""

    def convert(text: str) -> object:
        with suppress(ValueError):
            return parse(text)
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text.strip()).astimezone()
        raise click.BadParameter(f"{text!r} is neither {what} nor a time such as 2026-03-01T14:30")

    return convert


_POSITION = click.IntRange(0, MAX_INTEGER)
_PORT = click.IntRange(0, 65535)

_file = click.argument("file")
_into = click.option("--into", metavar="NEW", required=True, help="The journal to make. It must not exist.")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(cls=Program, context_settings=SETTINGS)
@click.version_option(package_name="flowsquare")
def main() -> None:
    """Read, check, copy and mend a journal.

    FILE and NEW are paths, or URLs such as postgresql://user@host/database?schema=name.

    The exit status is 0 for success, 1 for damage or a failure, and 2 for misuse.
    """


@main.command("events")
@_file
@click.option("--after", type=_POSITION, default=0, metavar="POSITION", help="Start after this position.")
@click.option("--through", type=_POSITION, metavar="POSITION", help="Stop at this position.")
@click.option("--stream", metavar="NAME", help="Only this stream.")
@click.option("--prefix", metavar="TEXT", help="Only streams whose name starts so.")
@click.option("--type", "tags", metavar="TAG", multiple=True, help="Only this type. May be repeated.")
@click.option("--follow", "-f", is_flag=True, help="Go on to print new events as they commit.")
@_as_json
def _events(
    file: str,
    after: int,
    through: int | None,
    stream: str | None,
    prefix: str | None,
    tags: tuple[str, ...],
    follow: bool,
    as_json: bool,
) -> None:
    """Print events, oldest first, one a line. Long data is cut short unless you ask for JSON."""
    if follow and through is not None:
        raise click.UsageError("--follow never stops, and --through does: give one of them")
    filters: dict[str, Any] = {
        "after": after,
        "stream": stream,
        "stream_prefix": prefix,
        "types": tags or None,
    }
    describer = EventDescriber()
    with Journal(file, mode="read") as journal:
        try:
            for record in journal.follow(**filters) if follow else journal.events(through=through, **filters):
                display.show_event(record, describer, as_json=as_json)
        except KeyboardInterrupt:
            if not follow:
                raise


@main.command("doctor")
@_file
@projections_option
@_as_json
def _doctor(file: str, given: list[Projection], as_json: bool) -> None:
    """Check every event, and every table against a replay. The file is only read."""
    with Journal(file, mode="read") as journal, ProgressBars() as bars:
        found = with_built_in(_projection_names(journal), given)
        report = projections.verify(journal, projections=found, progress=bars)
    if as_json:
        say_json(report)
    else:
        display.show_report(report, shown(file))
    sys.exit(0 if report.clean else FAILED)


@main.command("rebuild")
@_file
@projections_option
def _rebuild(file: str, given: list[Projection]) -> None:
    """Drop the projections' tables and fill them again from the log."""
    with Journal(file, mode="write") as journal, ProgressBars() as bars:
        held = _projection_names(journal)
        found = with_built_in(held, given)
        if held and not found:
            raise BadDefinition(f"there is no code for {', '.join(held)}: name its module with --projections")
        projections.rebuild(journal, projections=found, progress=bars)
    rebuilt = [projection.name for projection in found]
    say(f"rebuilt {', '.join(rebuilt)}" if rebuilt else f"{shown(file)} holds no projections")
    for name in held:
        if name not in rebuilt:
            say(f"not rebuilt: projection {name} (its code was not given)")


@main.command("replay")
@_file
@_into
@click.option(
    "--to",
    type=_time_or(int, "a position"),
    metavar="POSITION|TIME",
    help="Stop after the commit that holds this position, or at this ISO 8601 time (local unless it says).",
)
@projections_option
def _replay(file: str, into: str, to: int | datetime | None, given: list[Projection]) -> None:
    """Make a new journal from the log, as it stands or as it once stood."""
    with Journal(file, mode="read") as source:
        _make_copy(into, given, lambda target, bars: projections.replay(source, target, to=to, progress=bars))


@main.command("stats")
@_file
@_as_json
def _stats(file: str, as_json: bool) -> None:
    """Show what takes the space."""
    with Journal(file, mode="read") as journal, ProgressBars() as bars:
        measured = stats(journal, progress=bars)
    (say_json if as_json else display.show_stats)(measured)


@main.command("prune")
@_file
@click.option(
    "--before",
    type=_time_or(parse_duration, "an age such as 30d (ms, s, m, h, d or w)"),
    metavar="AGE",
    required=True,
    help="Take the runs that ended at least this long ago, as in 30d, or by this ISO 8601 time.",
)
@click.option("--archive", metavar="NEW", help="First copy them to a new journal file.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("--no-compact", is_flag=True, help="Keep the space for new events, and never hold writers up.")
@projections_option
@_as_json
def _prune(
    file: str, before: timedelta | datetime, archive: str | None, dry_run: bool, no_compact: bool,
    given: list[Projection], as_json: bool,
) -> None:  # fmt: skip
    """Remove finished runs, and give their space back. A family goes whole, and its ids stay reserved."""
    from flowkit.errors import Refused  # No other command needs flowkit, which is slow to import.
    from flowkit.runs.pruning import prune
    from projections.flows.tombstones import RunsPruned

    # A projection that ignores `RunsPruned` would be rebuilt in every commit. Left out, it is rebuilt once.
    tidy = [projection for projection in given if RunsPruned in projection.handlers and not dry_run]
    with Journal(file, mode="read" if dry_run else "write", projections=tidy) as journal:
        try:
            with ProgressBars() as bars:
                report = prune(
                    journal, before=before, archive=archive, dry_run=dry_run, compact=False, progress=bars
                )
        except Refused as refusal:
            raise Unavailable(str(refusal)) from None
        # Said first: if there is no room to compact in, the prune still stands.
        if as_json:
            say_json(report)
        else:
            display.show_pruned(report, archive, dry_run=dry_run)
        if report.runs and not dry_run and not no_compact:
            say(_compacted(journal), err=as_json)


@main.command("compact")
@_file
def _compact(file: str) -> None:
    """Give free space back to the file system. Writers wait meanwhile."""
    with Journal(file, mode="write") as journal:
        say(_compacted(journal))


@main.command("backup")
@_file
@_into
@projections_option
def _backup(file: str, into: str, given: list[Projection]) -> None:
    """Copy a journal while it is in use, and check the copy."""
    with Journal(file, mode="read") as journal, ProgressBars() as bars:
        found = with_built_in(_projection_names(journal), given)
        report = projections.backup(journal, into, projections=found, progress=bars)
    display.show_unchecked(report)
    say(f"wrote {shown(into)}: checked, to position {report.position}")


@main.command("export")
@_file
@click.option("--into", metavar="NEW", help="The file to make, in place of standard output.")
def _export(file: str, into: str | None) -> None:
    """Write the whole log as JSON Lines, for `journal import`."""
    if into is None and sys.stdout.isatty():
        raise click.UsageError("an export is not for a terminal: give --into, or read with `journal events`")
    with Journal(file, mode="read") as journal, ProgressBars() as bars:
        if into is None:
            export_log(journal, sys.stdout.buffer, progress=bars)
            sys.stdout.buffer.flush()
            return
        with new_file(into) as draft, draft.open("wb") as output:
            count = export_log(journal, output, progress=bars)
    say(f"wrote {shown(into)}: {counted(count, 'event')}")


@main.command("import")
@click.argument("lines", type=click.File("rb"))
@_into
@projections_option
def _import(lines: IO[bytes], into: str, given: list[Projection]) -> None:
    """Make a journal from an export. LINES is a file, or - for standard input."""
    _make_copy(into, given, lambda target, bars: import_log(lines, target, progress=bars))


@main.command("salvage")
@_file
@_into
@click.option(
    "--trust-gaps", is_flag=True, help="Take missing events for pruned, if the record of a prune is lost."
)
@projections_option
def _salvage(file: str, into: str, trust_gaps: bool, given: list[Projection]) -> None:
    """Save each whole commit before the damage, and say what was lost."""
    with new_journal(into) as target, ProgressBars() as bars:
        salvaged = salvage(file, target, trust_gaps=trust_gaps, progress=bars)
        built = _build_tables(target, salvaged.copied, given, bars)
    display.show_copy(salvaged.copied, shown(into), built)
    display.show_loss(salvaged)


@main.command("ui")
@_file
@click.option("--port", type=_PORT, default=0, metavar="PORT", help="Listen here, not on a free port.")
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
@projections_option
def _ui(file: str, port: int, read_only: bool, given: list[Projection]) -> None:
    """Show runs, questions and the square in a browser on this machine."""
    if not all(map(find_spec, ("jinja2", "markdown_it", "starlette", "uvicorn"))):
        raise Unavailable(needs_extra("the console", "ui"))
    from journal_tools.ui.console import Console  # No other command needs the web libraries.
    from journal_tools.ui.server import serve

    def announce(address: str) -> None:
        say(address)
        say("Whoever has this address can use the console. Ctrl-C stops it.", err=True)

    with (
        Journal(file, mode="read" if read_only else "write") as journal,
        Console(journal, read_only=read_only, projections=given) as console,
    ):
        serve(console, port, announce)


def _make_copy(into: str, given: list[Projection], copy: Callable[[Journal, ProgressBars], Copied]) -> None:
    with new_journal(into) as target, ProgressBars() as bars:
        copied = copy(target, bars)
        built = _build_tables(target, copied, given, bars)
    display.show_copy(copied, shown(into), built)


def _build_tables(target: Journal, copied: Copied, given: list[Projection], bars: ProgressBars) -> list[str]:
    found = with_built_in(copied.projections, given)
    if found:
        projections.rebuild(target, projections=found, progress=bars)
    return [projection.name for projection in found]


def _projection_names(journal: Journal) -> list[str]:
    with journal.read() as tx:
        return list(tx.catalog())


def _compacted(journal: Journal) -> str:
    before = _size_of(journal)
    journal.compact()
    return f"compacted {journal.location} from {before:,} to {_size_of(journal):,} bytes"


def _size_of(journal: Journal) -> int:
    with journal.read() as tx:
        return tx.session.space().total
