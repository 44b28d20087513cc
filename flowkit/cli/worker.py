"""`worker`: take up runs until told to stop."""

import os
import threading
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

import click
import structlog

from flowkit.cli.invocation import Invocation, pool_option, subcommand
from flowkit.cli.live_output import log_to_stderr
from flowkit.cli.targets import engine_of, pools_of
from flowkit.engine.engine import Engine
from flowkit.errors import Refused
from flowkit.runs.changes import join_names
from journal import JournalError
from journal.common.durations import parse_duration
from projections.flows import events as e

_REPORT_SECONDS = 0.25
_COUNT = click.IntRange(1, 1_000_000)


def _duration(text: str) -> timedelta:
    """An option's type. Given the bare parser, click 8.2 would drop the text of its `ValueError`."""
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@subcommand("worker")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
@pool_option
@click.option("--threads", type=_COUNT, metavar="N", help="How many synchronous actions may work at once.")
@click.option("--max-runs", type=_COUNT, metavar="N", help="How many runs to drive at once.")
@click.option(
    "--lease", type=_duration, metavar="DURATION", help="How long a stalled worker keeps its runs, as in 30s."
)
@click.option(
    "--grace", type=_duration, metavar="DURATION", help="How long steps may go on after SIGTERM or Ctrl-C."
)
@click.option(
    "--on-plan-change",
    type=click.Choice(["decline", "adopt"]),
    help="With adopt, go on under changed code whenever that loses no step.",
)
@click.option(
    "--workspace", type=click.Path(exists=True, file_okay=False), help="The folder that steps work in."
)
@click.option("--quiet", "-q", is_flag=True, help="Do not log each run that ends or parks.")
def worker_command(invocation: Invocation, targets: tuple[str, ...], quiet: bool, **given: Any) -> None:
    """Work on runs until SIGTERM or Ctrl-C.

    A TARGET is a flow or an action, a whole file or module, or your own function that returns a
    configured Engine: `def make(journal, **options)`.
    """
    options = {name: value for name, value in given.items() if value is not None and value != ()}
    if "pools" in options:
        options["pools"] = pools_of(options["pools"])
    if "lease" in options and not options["lease"]:
        raise Refused("usage", "--lease must be longer than no time: try 30s")
    engine = engine_of(invocation, targets, options)
    log_to_stderr(as_json=invocation.as_json)
    with engine.journal.read() as tx:
        position = tx.position
    with closing(engine):  # `serve` opens it, so that no step starts before SIGTERM means a drain.
        log, stop = structlog.get_logger("flowkit"), threading.Event()
        reporter = threading.Thread(target=_log_runs, args=(engine, position, stop), daemon=True)
        known = sorted(each.name for each in engine.registry.runnable())
        log.info("working", journal=engine.journal.location, on=join_names(known, 20))
        if not quiet:
            reporter.start()
        try:
            engine.serve()
        finally:
            stop.set()
    log.info("stopped")


def _log_runs(engine: Engine, position: int, stop: threading.Event) -> None:
    """Log the endings and parks that the engine does not. It polls, as a follower would slow commits."""
    log = structlog.get_logger("flowkit")
    kinds = (e.RunClaimed, e.RunParked, e.RunCompleted, e.RunFailed, e.RunCancelled)
    this_process = f"{os.uname().nodename}:{os.getpid()}:"
    claimed_here: set[str] = set()
    while not stop.wait(_REPORT_SECONDS):
        with suppress(JournalError):  # The worker itself says what is wrong with the journal.
            with engine.journal.read() as tx:
                last = tx.position
            for record in engine.journal.events(after=position, through=last, types=kinds):
                id, event, position = e.run_of(record.stream), record.event, record.position
                if isinstance(event, e.RunClaimed):
                    if event.worker.startswith(this_process):
                        claimed_here.add(id)
                elif id in claimed_here:
                    claimed_here.remove(id)
                    if isinstance(event, e.RunCompleted | e.RunCancelled):
                        log.info(record.type.removeprefix("flow."), run=id)
                    elif isinstance(event, e.RunParked):
                        log.info("parked", run=id, reason=event.reason)
            position = last
