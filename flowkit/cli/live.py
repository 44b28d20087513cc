"""What a person sees while code runs: a run's steps as they settle, and the engine's log."""

import shutil
import sys
from collections.abc import Mapping
from typing import Any

import click
import structlog

from flowkit.cli import display
from flowkit.runs.views import StepView
from journal import Transaction
from journal.terminal import one_line
from projections.flows import History, Labels, Run, runs
from projections.flows import events as e

_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """A line for each step that settles, and beneath them one that changes, for the steps under way."""

    def __init__(self, run: Run) -> None:
        self._id = run.id
        self._version = run.round_version - 1
        self._history = History()

    def update(self, tx: Transaction) -> None:
        history = self._history
        settled: dict[str, None] = {}
        for record in runs.events_after(tx, self._id, self._version):
            if isinstance(record.event, e.RoundStarted):
                self._show_settled(settled, tx.now)
            history.apply(record.event, record.at)
            self._version = record.version
            if isinstance(record.event, e.StepCompleted | e.StepFailed):
                settled[record.event.step] = None
        self._show_settled(settled, tx.now)
        labels = Labels(history)
        running = [
            StepView(labels[step.address], step)
            for step in history.steps.values()
            if step.status == "running"
        ]
        shown = (
            f"{step.name} {display.step_time(step, tx.now)} {display.step_note(step)}" for step in running[:5]
        )
        line = f"{len(running):,} running: {', '.join(map(str.rstrip, shown))}" if running else ""
        # The cursor goes back to the margin, so that whatever is printed next starts there.
        click.echo(
            _CLEAR_LINE + one_line(line, shutil.get_terminal_size().columns - 1) + "\r", nl=False, err=True
        )

    def clear(self) -> None:
        click.echo(_CLEAR_LINE, nl=False, err=True)

    def _show_settled(self, addresses: dict[str, None], now: int) -> None:
        labels = Labels(self._history)
        for record in filter(None, map(self._history.steps.get, addresses)):
            step = StepView(labels[record.address], record)
            mark = display.colored("completed", "✓") if record.completion else display.colored("failed", "✗")
            line = one_line(f"{step.name}  {display.step_time(step, now)}  {display.step_note(step)}")
            click.echo(f"{_CLEAR_LINE}{mark} {line}", err=True)
        addresses.clear()


def log_to_stderr(*, as_json: bool) -> None:
    """Show the log of the engine and of steps, unless the user's code has sent it somewhere."""
    if not structlog.is_configured():
        structlog.configure(
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False),
                structlog.processors.JSONRenderer() if as_json else _as_line,
            ],
            wrapper_class=structlog.make_filtering_bound_logger("info"),
            logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        )


def _as_line(logger: object, method: str, entry: Mapping[str, Any]) -> str:
    heads = ("timestamp", "level", "event")
    facts = (f"{name}={value!r}" for name, value in entry.items() if name not in heads)
    return one_line("  ".join([*(str(entry.get(head, "")) for head in heads), *facts]))
