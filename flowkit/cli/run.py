"""`run`: start a run or join it, work on it, and report its result or why it waits."""

import signal
import sys
import time
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import click
import msgspec

from flowkit.cli import display
from flowkit.cli.filters import labels_of
from flowkit.cli.invocation import Invocation, input_option, pool_option, subcommand
from flowkit.cli.live_output import LiveSteps, log_to_stderr
from flowkit.cli.targets import call_of, engine_of, pools_of, refusing_user_errors
from flowkit.engine.engine import Engine
from flowkit.engine.handle import Handle
from flowkit.engine.plans import build
from flowkit.errors import Stuck
from flowkit.runs.admission import checked_id, checked_priority, declared_id
from flowkit.runs.labelling import checked_new_labels
from flowkit.runs.lookup import existing, refuse_if_pruned
from flowkit.runs.views import stuck_runs, why_waiting
from journal import Transaction
from journal.cli.commands import say, say_json
from journal.cli.programs import FAILED, INTERRUPTED
from journal.common.terminal import printable, printable_json
from journal.errors import Unavailable
from projections.flows import Run, Status, links, runs
from projections.flows.events import RunStarted

_Pools: TypeAlias = tuple[str, ...] | None
"""The pools that this worker serves, or None if the user's own function made the engine."""

_POLL_SECONDS = 0.1
_EXIT_WAITING = 3
_EXIT_STATUS = {Status.COMPLETED: 0, Status.FAILED: FAILED, Status.CANCELLED: FAILED}


@subcommand("run")
@click.argument("target")
@input_option
@click.option(
    "--id",
    metavar="RUN",
    help="The run's id. With the same id it goes on where it was, and needs no --input.",
)
@click.option(
    "--engine", "maker", metavar="TARGET", help="Your own function that returns a configured Engine."
)
@click.option("--label", multiple=True, metavar="NAME=VALUE", help="A label to find it by. May be repeated.")
@pool_option
@click.option(
    "--priority", default=0, metavar="N", help="A new run with a higher one goes first in every line."
)
@click.option("--no-wait", is_flag=True, help="Leave when the run parks, with exit status 3.")
@click.option("--detach", is_flag=True, help="Only start it, for a worker to take up, and print its id.")
def run_command(
    invocation: Invocation, target: str, given: str | None, id: str | None, maker: str | None,
    label: tuple[str, ...], pools: tuple[str, ...], priority: int, no_wait: bool, detach: bool,
) -> None:  # fmt: skip
    """Run a flow or an action, and print its result."""
    with invocation.redirect_user_output():
        # Every check that can refuse the request comes first, so that a refusal creates no journal.
        labels = checked_new_labels(labels_of(label))
        started = _recorded_start(invocation, checked_id(id)) if id is not None and given is None else None
        with refusing_user_errors(f"{target} cannot be planned"):
            node = call_of(target, given, started)
            build(node.target, node.arguments)
            checked_priority(priority)
            if node.target.limits:
                node.target.limits.quotas(node.arguments)
            id = declared_id(node.target, node.arguments) if id is None else checked_id(id)
        options: dict[str, Any] = {"worker": False} if detach else {"pools": pools_of(pools)} if pools else {}
        engine = engine_of(invocation, [maker] if maker else [], options, [node.target])
        log_to_stderr(as_json=invocation.as_json)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_watched = sys.stderr.isatty() and not invocation.as_json and not detach
    with invocation.redirect_user_output(), LiveSteps() if is_watched else nullcontext() as progress, engine:
        handle = engine.start(node, id=id, labels=labels, priority=priority)
        served = None if maker else ("", *pools_of(pools))
        interrupted = not detach and not _follow(
            invocation, engine, handle, target, served, progress, no_wait=no_wait
        )
        with engine.journal.read() as tx:
            run = existing(tx, handle.id)
            value, error = display.ending_of(tx, run)
            why, ways = why_waiting(tx, run), invocation.ways_out(tx, run, target)
    if interrupted and not run.status.ended:
        same = [f"--id={run.id}", *([f"--engine={maker}"] if maker else []), *(f"--pool={p}" for p in pools)]
        ways = [invocation.suggest("to go on", "run", [target], *same)]
        why = "it was interrupted, and keeps every step that has finished"
    if invocation.as_json:
        facts = {"value": value, "error": display.error_json(error), "why_waiting": why}
        say_json(display.run_json(run) | facts | {"ways_out": display.ways_json(ways)})
    elif detach:
        say(run.id)
    elif value is not None:
        result = msgspec.json.decode(value)
        click.echo(printable(result) if isinstance(result, str) else printable_json(bytes(value)))
    else:
        if error and error.traceback:
            display.show_block(error.traceback, err=True)
        say(
            f"run {run.id!r} {'has not ended' if why else run.status}: {why or error or 'it has no result'}",
            err=True,
        )
        display.show_ways(ways, err=True)
    sys.exit(0 if detach else _EXIT_STATUS.get(run.status, INTERRUPTED if interrupted else _EXIT_WAITING))


def _recorded_start(invocation: Invocation, id: str) -> RunStarted | None:
    """Return how a run was started, if there is a journal yet and it holds that run."""
    if not invocation.names_journal:
        return None
    # Whatever is wrong with the journal is said when the engine opens it.
    with suppress(Unavailable), invocation.open_journal("write") as journal, journal.read() as tx:
        refuse_if_pruned(tx, id)
        return runs.admission(tx, id) if runs.find(tx, id) else None
    return None


def _follow(
    invocation: Invocation, engine: Engine, handle: Handle[Any], target: str, served: _Pools,
    progress: LiveSteps | None, *, no_wait: bool,
) -> bool:  # fmt: skip
    """Wait until a run has ended, is stuck, or parks under --no-wait. Return false if interrupted."""
    if progress:
        say(f"run {handle.id!r}", err=True)
    pause, reported = _POLL_SECONDS, -1
    try:
        while True:
            is_over = _is_over(handle, pause)
            began = time.monotonic()
            with engine.journal.read() as tx:
                run = existing(tx, handle.id)
                if progress:
                    progress.update(tx, run)
                if is_over:
                    return True
                stuck = next(stuck_runs(tx, run), None)
                if not stuck and run.nudged != reported and _is_idle(tx, run, served):
                    if no_wait:
                        return True
                    reported = run.nudged
                    say(f"run {run.id!r}: {why_waiting(tx, run)}", err=True)
                    display.show_ways(invocation.ways_out(tx, run, target), err=True)
            # Looking at a large run is slow, and may take only a tenth of the time.
            pause = max(_POLL_SECONDS, 10 * (time.monotonic() - began))
            if stuck and _stays_stuck(engine.handle(stuck.id), served):
                return True
    except KeyboardInterrupt:
        return False


def _is_over(handle: Handle[Any], timeout: float) -> bool:
    try:
        handle.result(timeout)
    except Exception as error:  # The run's own error is reported from the journal.
        if isinstance(error, Stuck) or handle.status().ended:
            return True
        if isinstance(error, TimeoutError):
            return False
        raise
    return True


def _stays_stuck(handle: Handle[Any], served: _Pools) -> bool:
    """Whether this worker cannot help either. It may have the code that another worker lacked."""
    if served is not None and handle.info().pool not in served:
        return True
    return _is_over(handle, _POLL_SECONDS) and not handle.status().ended


def _is_idle(tx: Transaction, run: Run, served: _Pools) -> bool:
    """Whether nobody works on a run or on any that it awaits, and this worker is not about to."""
    pending = [run]
    while pending:
        member = pending.pop()
        is_due = member.due_at is not None and member.due_at <= tx.now
        is_ours = served is None or member.pool in served
        if member.status is Status.RUNNING or member.status.ended or (is_due and is_ours):
            return False
        pending += (existing(tx, child) for child in links.unfinished_children(tx, member.id))
    return True
