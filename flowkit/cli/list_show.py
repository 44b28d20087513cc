"""`list` and `show`: print runs, and the steps of one run."""

from itertools import groupby

import click

from flowkit.cli import display
from flowkit.cli.filters import OptionValues, as_options, filter_options, filters_of
from flowkit.cli.invocation import Invocation, limit_option, run_argument, subcommand
from flowkit.runs.filters import filter_of
from flowkit.runs.interventions import AuditedHistory
from flowkit.runs.lookup import existing
from flowkit.runs.stats import live_workers
from flowkit.runs.views import StepView, steps_of, stuck_runs, why_waiting
from journal import Journal, Transaction
from journal.cli.commands import elapsed, say, say_json
from journal.common.terminal import counted
from projections.flows import Run, links, search


@subcommand("list")
@filter_options
@click.option("--before", metavar="RUN", help="Only runs that started before this one.")
@limit_option
def list_command(invocation: Invocation, before: str | None, limit: int, **typed: OptionValues) -> None:
    """List runs, newest first."""
    with invocation.read() as tx:
        place = None if before is None else search.place_of(existing(tx, before))
        found = search.page(tx, filter_of(tx.now, **filters_of(typed)), before=place, limit=limit + 1)
        found, more = found[:limit], len(found) > limit
        ways = {run.id: invocation.ways_out(tx, run) for run in found if any(stuck_runs(tx, run))}
    options = [*as_options(typed), f"--limit={limit}"]
    older = (
        [invocation.suggest("for older runs", "list", [], *options, f"--before={found[-1].id}")]
        if more
        else []
    )
    if invocation.as_json:
        display.show_ways(older, err=True)
        say_json(
            [display.run_json(run) | {"ways_out": display.ways_json(ways.get(run.id, ()))} for run in found]
        )
        return
    if not found:
        say("no runs")
        return
    display.show_table(
        ("RUN", "FLOW", "STATUS", "STARTED", "UPDATED", "WAITS ON"),
        [
            (
                run.id,
                run.flow,
                _status(run),
                *map(display.moment, (run.started_at, run.updated_at)),
                run.reason,
            )
            for run in found
        ],
    )
    display.show_ways(older)
    for id, commands in ways.items():
        click.echo()
        say(f"run {id!r} is stuck")
        display.show_ways(commands)


@subcommand("show")
@run_argument
def show_command(invocation: Invocation, id: str) -> None:
    """Show a run's steps, and why it waits."""
    with invocation.open_to_read() as journal, journal.read() as tx:
        run = existing(tx, id)
        history = AuditedHistory.read(tx, run)
        if not invocation.as_json:
            _show_run(invocation, tx, run, history, _worker(journal, tx, run))
            return
        value, error = display.ending_of(tx, run)
        details = {
            "input": history.input,
            "value": value,
            "error": display.error_json(error),
            "steps": [display.step_json(step) for step in steps_of(history)],
            "children": links.children(tx, run.id),
            "why_waiting": why_waiting(tx, run),
            "ways_out": display.ways_json(invocation.ways_out(tx, run)),
        }
    say_json(display.run_json(run) | details)


def _status(run: Run) -> str:
    return f"{run.status}, {counted(run.failed_items, 'item')} failed" if run.failed_items else run.status


def _worker(journal: Journal, tx: Transaction, run: Run) -> str:
    if not run.owner or any(worker.id == run.owner for worker in live_workers(journal, tx)):
        return run.owner or ""
    return f"{run.owner}, which has died or stalled: the next worker will take the run over"


def _show_run(
    invocation: Invocation, tx: Transaction, run: Run, history: AuditedHistory, worker: str
) -> None:
    value, error = display.ending_of(tx, run)
    facts = {
        "run": run.id,
        "flow": run.flow + (f", round {run.round + 1}: {run.round_flow}" if run.round else ""),
        "status": _status(run) + (", being cancelled" if run.cancelling and not run.status.ended else ""),
        "input": display.brief(history.input),
        "labels": ", ".join(f"{name}={value}" for name, value in run.labels.items()),
        "parent": run.parent,
        "pool": run.pool,
        "worker": worker,
        "started": display.moment(run.started_at),
        "took": run.status.ended and elapsed(run.updated_at - run.started_at),
        "deadline": run.deadline and display.moment(run.deadline),
        "result": value and display.brief(value),
        "error": error and str(error)[: 5 * display.BRIEF],
    }
    for name, fact in facts.items():
        if fact:
            say(f"{name:<9}{fact}")
    _show_steps(steps_of(history), tx.now)
    if history.interventions:
        click.echo()
        rows = [(display.moment(each.at), each.by, each.description) for each in history.interventions]
        display.show_table(("WHEN", "WHO", "DID"), rows)
    if children := [existing(tx, child) for child in links.children(tx, run.id)]:
        click.echo()
        display.show_table(
            ("CHILD", "FLOW", "STATUS"), [(each.id, each.flow, each.status) for each in children]
        )
    if error and error.traceback:
        click.echo()
        display.show_block(error.traceback)
    why, ways = why_waiting(tx, run), invocation.ways_out(tx, run)
    if why or ways:
        click.echo()
        say(why or f"it has {run.status}")
        display.show_ways(ways)


def _show_steps(steps: list[StepView], now: int) -> None:
    rows: list[tuple[str, ...]] = []
    for step in steps:
        began, took = display.moment(step.record.started_at), display.step_time(step, now)
        rows.append(
            (step.name, step.status, str(len(step.attempts) or ""), began, took, display.step_note(step))
        )
        # A start after a crash repeats the number of the attempt that it interrupted.
        for _, starts in groupby(step.attempts[:-1], lambda each: (each.number, each.ended_at, each.error)):
            attempt, *again = starts
            took = "" if attempt.ended_at is None else elapsed(attempt.ended_at - attempt.started_at)
            status = "failed" if attempt.error else "interrupted"
            times = f"{1 + len(again)} times" if again else ""
            note = str(attempt.error)[: display.BRIEF] if attempt.error else times
            began = display.moment(attempt.started_at)
            rows.append((f"  attempt {attempt.number}", status, "", began, took, note))
    if rows:
        click.echo()
        display.show_table(("STEP", "STATUS", "ATTEMPTS", "STARTED", "TOOK", ""), rows)
