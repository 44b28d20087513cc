"""`stats`: print how many runs there are, what waits, and which workers are alive."""

from dataclasses import asdict

import click

from flowkit.cli import display
from flowkit.cli.invocation import Invocation, subcommand
from flowkit.runs.stats import SlotLine, Stats, stats_of
from journal.cli.commands import elapsed, say, say_json

_MOST_LINES = 20


@subcommand("stats")
def stats_command(invocation: Invocation) -> None:
    """Count the runs, and show what waits and which workers are alive."""
    with invocation.open_journal("read") as journal:
        stats = stats_of(journal)
    if not invocation.as_json:
        _show(stats)
        return
    say_json(
        {
            "at": stats.at,
            "runs": {status.value: count for status, count in stats.runs.items()},
            "oldest_pending": stats.oldest_pending and display.run_json(stats.oldest_pending),
            "lines": [asdict(line) for line in stats.lines],
            "workers": [asdict(worker) for worker in stats.workers],
        }
    )


def _cells_of(line: SlotLine) -> tuple[str, ...]:
    period = f" per {elapsed(line.period)}" if line.period else ""
    return line.limit, line.key, f"{line.held:,} of {line.capacity:,}{period}", f"{line.waiting:,}"


def _show(stats: Stats) -> None:
    display.show_table(("STATUS", "RUNS"), [(status, f"{count:,}") for status, count in stats.runs.items()])
    if run := stats.oldest_pending:
        click.echo()
        waited = elapsed(max(0, stats.at - run.updated_at))
        say(f"the oldest pending run is {run.id!r} of {run.flow}, which has waited {waited} for a worker")
    if stats.lines:
        click.echo()
        longest = sorted(stats.lines, key=lambda line: -line.waiting)[:_MOST_LINES]
        display.show_table(("LIMIT", "KEY", "SLOTS HELD", "WAITING"), list(map(_cells_of, longest)))
        if more := len(stats.lines) - len(longest):
            say(f"and {more:,} lines that are no longer, which --json lists")
    click.echo()
    if stats.workers:
        display.show_table(
            ("WORKER", "RUNS", "LAST HEARTBEAT"),
            [(each.id, f"{each.runs:,}", display.moment(each.heartbeat_at)) for each in stats.workers],
        )
    else:
        say("no worker is alive")
