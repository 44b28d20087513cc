"""What a person sees while code runs: a run's steps as they settle, and the engine's log."""

import shutil
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, Self, TextIO

import click
import structlog

from flowkit.cli import display
from flowkit.runs.views import StepView
from journal import Transaction
from journal.common.terminal import one_line
from projections.flows import History, Labels, Run, runs
from projections.flows import events as e

_CLEAR_LINE = "\r\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_SELF_ENDING_WAITS = ("backoff", "child", "concurrency", "rate")
"""A step in one of these waits counts as under way, since nobody has to act for it to go on."""


class LiveSteps(ExitStack):
    """A line for each step that settles, and beneath them one that changes, for the steps under way.

    Within its block, whatever else is printed on the terminal takes the place of that last line.
    """

    def __init__(self) -> None:
        super().__init__()
        self._history = History()
        self._version = 0
        self._terminal = sys.stderr
        self._lock = threading.RLock()
        self._is_drawn = self._is_mid_line = False

    def __enter__(self) -> Self:
        self.enter_context(redirect_stderr(_RedirectedStream(sys.stderr, self._print)))
        if sys.stdout.isatty():
            self.enter_context(redirect_stdout(_RedirectedStream(sys.stdout, self._print)))
        self.callback(self._draw, "")
        return self

    def update(self, tx: Transaction, run: Run) -> None:
        """Show what has happened to a run since the last call."""
        history = self._history
        settled: dict[str, None] = {}
        for record in runs.events_after(tx, run.id, self._version or run.round_version - 1):
            if isinstance(record.event, e.RoundStarted):
                self._show_settled(settled, tx.now)
            history.apply(record.event, record.at)
            self._version = record.version
            if isinstance(record.event, e.StepCompleted | e.StepFailed):
                settled[record.event.step] = None
        self._show_settled(settled, tx.now)
        labels = Labels(history)
        busy = [
            step
            for step in history.steps.values()
            if step.status == "running" or (step.wait and step.wait.reason in _SELF_ENDING_WAITS)
        ]
        steps = (StepView(labels[step.address], step) for step in busy[:5])
        shown = (f"{step.name} {display.step_time(step, tx.now)} {display.step_note(step)}" for step in steps)
        self._draw(f"{len(busy):,} under way: {', '.join(map(str.rstrip, shown))}" if busy else "")

    def _draw(self, line: str) -> None:
        with self._lock:
            if not self._is_mid_line and (line or self._is_drawn):
                # Wrapping is off meanwhile, since a character may be two columns wide.
                fitted = one_line(line)[: shutil.get_terminal_size().columns - 1]
                self._terminal.write(f"{_CLEAR_LINE}{_NO_WRAP}{fitted}{_WRAP}")
                self._terminal.flush()
                self._is_drawn = bool(line)

    def _print(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self._draw("")
            written = stream.write(text)
            stream.flush()
            self._is_mid_line = not text.endswith("\n") if text else self._is_mid_line
            return written

    def _show_settled(self, addresses: dict[str, None], now: int) -> None:
        labels = Labels(self._history)
        for record in filter(None, map(self._history.steps.get, addresses)):
            step = StepView(labels[record.address], record)
            mark = display.colored("completed", "✓") if record.completion else display.colored("failed", "✗")
            line = one_line(f"{step.name}  {display.step_time(step, now)}  {display.step_note(step)}")
            click.echo(f"{mark} {line}", err=True)
        addresses.clear()


class _RedirectedStream:
    """Passes what is written to a function, and everything else to the stream that it wraps."""

    def __init__(self, stream: TextIO, write: Callable[[TextIO, str], int]) -> None:
        self._stream = stream
        self.write = partial(write, stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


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
            logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
        )


def _as_line(logger: object, method: str, entry: Mapping[str, Any]) -> str:
    heads = ("timestamp", "level", "event")
    facts = (f"{name}={value!r}" for name, value in entry.items() if name not in heads)
    return one_line("  ".join([*(str(entry.get(head, "")) for head in heads), *facts]))
