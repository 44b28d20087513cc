"""Runs and steps as text and as JSON. Whatever came from a journal is escaped on its way out."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

from flowkit.runs.views import StepView, WayOut, describe_wait
from journal import Transaction
from journal.cli.commands import elapsed, say
from journal.common.terminal import one_line, printable, timestamp
from projections.flows import ErrorRecord, Run, runs
from projections.flows import events as e

BRIEF = 100
"""How many characters of a value are shown to a person."""

_COLORS = {
    "completed": "green",
    "failed": "red",
    "plan_changed": "red",
    "in_doubt": "red",
    "suspended": "yellow",
    "waiting": "yellow",
    "running": "cyan",
}


def moment(at: int) -> str:
    """Return a time in the local zone, to the second."""
    return timestamp(at).partition(".")[0]


def brief(data: bytes | msgspec.Raw) -> str:
    """Return the start of some JSON."""
    return one_line(bytes(memoryview(data)[: 4 * BRIEF + 4]).decode(errors="ignore"), BRIEF)


def colored(status: str, text: str) -> str:
    """Color a text for a status. Click takes the color out again for a pipe."""
    return click.style(text, fg=_COLORS[status]) if status in _COLORS else text


def show_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print columns, of which the one headed STATUS is colored."""
    lines = [list(heads), *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [
            colored(cell if head == "STATUS" else "", cell.ljust(width))
            for head, cell, width in zip(heads, line, widths, strict=True)
        ]
        click.echo("  ".join(cells).rstrip())


def show_block(text: str, *, err: bool = False) -> None:
    """Print a text of several lines, marked so that none can pass for the command's own output."""
    click.echo(textwrap.indent(printable(text).rstrip(), "    | ", lambda _: True), err=err)


def show_ways(ways: Iterable[WayOut], *, err: bool = False) -> None:
    """Print commands, each on a line of its own, ready to copy."""
    for way in ways:
        say(f"  {way.purpose}:", err=err)
        say(f"    {way.command}", err=err)


def step_note(step: StepView) -> str:
    """Say what a step gave, raised or waits for."""
    record = step.record
    if step.wait:
        return describe_wait(step.wait)
    if record.completion:
        return brief(record.completion.value) + (" (cached)" if step.cached else "")
    if step.error and (step.status == "failed" or not record.unsettled):
        return one_line(str(step.error), 2 * BRIEF)
    return "" if step.progress is None else brief(record.progress)


def step_time(step: StepView, now: int) -> str:
    """Say how long a step took, or has taken so far."""
    record = step.record
    if record.ended_at is None and step.status not in ("running", "waiting"):
        return ""
    return elapsed((now if record.ended_at is None else record.ended_at) - record.started_at)


def ending_of(tx: Transaction, run: Run) -> tuple[msgspec.Raw | None, ErrorRecord | None]:
    """Return a run's result, and the error that ended or parked it."""
    ending = runs.outcome(tx, run)
    value = ending.value if isinstance(ending, e.RunCompleted) else None
    return value, ending.error if isinstance(ending, e.RunFailed | e.RunParked) else None


def run_json(run: Run) -> dict[str, Any]:
    """Return what `--json` says of every run."""
    return dict(run)


def ways_json(ways: Iterable[WayOut]) -> list[dict[str, object]]:
    """Return commands for `--json`, each both quoted for a shell and as words."""
    return [{"purpose": way.purpose, "command": way.command, "argv": way.argv} for way in ways]


def error_json(error: ErrorRecord | None) -> dict[str, str] | None:
    """Return a recorded error for `--json`."""
    if error is None:
        return None
    return {"type": error.name, "message": error.message, "fault": error.fault, "traceback": error.traceback}


def step_json(step: StepView) -> dict[str, object]:
    """Return a step with all its attempts for `--json`."""
    record, wait = step.record, step.wait
    return {
        "name": step.name,
        "action": step.action,
        "status": step.status,
        "tier": record.tier,
        "started_at": record.started_at,
        "ended_at": record.ended_at,
        "attempts": [dict(each) | {"error": error_json(each.error)} for each in step.attempts],
        "value": record.completion.value if record.completion else None,
        "cached": step.cached,
        "error": error_json(step.error),
        "progress": record.progress,
        "wait": wait and {"reason": wait.reason, "until": wait.until, "detail": wait.detail},
        "child": record.child,
    }
