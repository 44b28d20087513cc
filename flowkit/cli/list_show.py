"""`list` and `show`: print runs, and the steps of one run."""

import click

from flowkit.cli import display
from flowkit.cli.invocation import Invocation, limit_option, run_argument, subcommand
from flowkit.runs.lookup import existing
from flowkit.runs.views import StepView, steps_of, stuck_runs, why_waiting
from journal import Transaction
from journal.cli.commands import elapsed, say, say_json
from projections.flows import History, Run, Status, links, runs


@subcommand("list")
@click.option("--flow", metavar="NAME", help="Only runs of this flow.")
@click.option("--status", type=click.Choice([each.value for each in Status]), help="Only runs that stand so.")
@click.option("--before", metavar="RUN", help="Only runs that started before this one.")
@limit_option
def list_command(
    invocation: Invocation, flow: str | None, status: str | None, before: str | None, limit: int
) -> None:
    """List runs, newest first."""
    with invocation.read() as tx:
        position = None if before is None else existing(tx, before).position
        found = runs.page(tx, flow=flow, status=status, before=position, limit=limit + 1)
        found, more = found[:limit], len(found) > limit
        ways = {run.id: invocation.ways_out(tx, run) for run in found if any(stuck_runs(tx, run))}
    if invocation.as_json:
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
            (run.id, run.flow, run.status, *map(display.moment, (run.started_at, run.updated_at)), run.reason)
            for run in found
        ],
    )
    if more:
        given = {"flow": flow, "status": status, "limit": limit}
        filters = [f"--{name}={value}" for name, value in given.items() if value]
        display.show_ways(
            [invocation.suggest("for older runs", "list", [], *filters, f"--before={found[-1].id}")]
        )
    for id, commands in ways.items():
        click.echo()
        say(f"run {id!r} is stuck")
        display.show_ways(commands)


@subcommand("show")
@run_argument
def show_command(invocation: Invocation, id: str) -> None:
    """Show a run's steps, and why it waits."""
    with invocation.read() as tx:
        run = existing(tx, id)
        history = History.read(tx, run)
        if not invocation.as_json:
            _show_run(invocation, tx, run, history)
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


def _show_run(invocation: Invocation, tx: Transaction, run: Run, history: History) -> None:
    value, error = display.ending_of(tx, run)
    facts = {
        "run": run.id,
        "flow": run.flow + (f", round {run.round + 1}: {run.round_flow}" if run.round else ""),
        "status": run.status + (", being cancelled" if run.cancelling and not run.status.ended else ""),
        "input": display.brief(history.input),
        "parent": run.parent,
        "pool": run.pool,
        "worker": run.owner,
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
        for attempt in step.attempts[:-1]:
            took = "" if attempt.ended_at is None else elapsed(attempt.ended_at - attempt.started_at)
            status = "failed" if attempt.error else "interrupted"
            note = str(attempt.error)[: display.BRIEF] if attempt.error else ""
            began = display.moment(attempt.started_at)
            rows.append((f"  attempt {attempt.number}", status, "", began, took, note))
    if rows:
        click.echo()
        display.show_table(("STEP", "STATUS", "ATTEMPTS", "STARTED", "TOOK", ""), rows)
