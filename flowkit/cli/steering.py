"""The commands that act on one run, and need none of its code."""

import click

from flowkit.cli.arguments import SOURCES, value_of
from flowkit.cli.call import Call, subcommand
from flowkit.cli.options import by_option, repeat_option, run_argument
from flowkit.errors import Refused
from flowkit.runs.lookup import existing
from flowkit.runs.views import why_waiting
from projections.flows import Status


@subcommand("signal")
@run_argument
@click.argument("name")
@click.argument("given", metavar="[VALUE]", default="null")
def signal_command(call: Call, id: str, name: str, given: str) -> None:
    """Complete a run's wait_for(NAME), once.

    VALUE is JSON: inline, @FILE, or - for standard input.
    """
    value = value_of(given, "the value")
    with call.steering() as engine:
        changed = engine.signal(id, name, value)
        done, too_late = f"signalled {name!r} to run {id!r}", f"run {id!r} has had {name!r} already"
        call.report(engine, id, done if changed else f"{too_late}: that one stands", changed=changed)


@subcommand("send")
@run_argument
@click.argument("name")
@click.argument("given", metavar="VALUE")
@click.option("--key", metavar="KEY", help="Send nothing if a message with this key was sent before.")
def send_command(call: Call, id: str, name: str, given: str, key: str | None) -> None:
    """Queue a message for a run's receive(NAME).

    VALUE is JSON: inline, @FILE, or - for standard input.
    """
    value = value_of(given, "the value")
    with call.steering() as engine:
        changed = engine.send(id, name, value, key=key)
        done, repeated = f"sent {name!r} to run {id!r}", f"run {id!r} has had a message with that key already"
        call.report(engine, id, done if changed else repeated, changed=changed)


@subcommand("cancel")
@run_argument
@by_option
def cancel_command(call: Call, id: str, by: str) -> None:
    """Cancel a run and its descendants. Undos still run."""
    with call.steering() as engine:
        handle = engine.handle(id)
        changed, status = handle.cancel(by=by), handle.status()
        if not changed:
            line = f"run {id!r} had ended already: it is {status}"
        elif status.ended:
            line = f"cancelled run {id!r}"
        else:
            line = f"run {id!r} will end once a worker has stopped its steps and run its undos"
        call.report(engine, id, line, changed=changed)


@subcommand("resume")
@run_argument
def resume_command(call: Call, id: str) -> None:
    """Lift a park, or rerun the failure that parked a run."""
    with call.steering() as engine:
        with engine.journal.read() as tx:
            run = existing(tx, id)
            ways = call.ways_out(tx, run)
            resumes = call.suggest("", "resume", [id]).argv
            if run.status.ended or (
                run.status is not Status.RUNNING and all(way.argv != resumes for way in ways)
            ):
                why = why_waiting(tx, run) or f"it is {run.status}"
                instead = "".join(f"; {way.purpose}: {way.command}" for way in ways[:3])
                raise Refused("nothing_to_resume", f"resuming would not help run {id!r}: {why}{instead}")
        call.report(engine, id, f"resumed run {id!r}", changed=engine.handle(id).resume())


@subcommand("retry")
@run_argument
@click.option("--from", "from_step", metavar="STEP", help="Run this step again, and all that depends on it.")
@repeat_option
def retry_command(call: Call, id: str, from_step: str | None, repeat: tuple[str, ...]) -> None:
    """Run again what failed, or from a step."""
    with call.steering() as engine:
        engine.handle(id).retry(from_step=from_step, repeat=repeat)
        call.report(engine, id, f"reopened run {id!r}", changed=True)


@subcommand("settle")
@run_argument
@click.argument("step")
@click.option("--value", metavar="JSON", help=f"It succeeded, with this result: {SOURCES}.")
@click.option("--error", metavar="MESSAGE", help="It failed, for this reason.")
@click.option("--rerun", is_flag=True, help="It had no effect, and may run again.")
@by_option
def settle_command(
    call: Call, id: str, step: str, value: str | None, error: str | None, rerun: bool, by: str
) -> None:
    """Say how a step in doubt ended."""
    if (value is not None) + (error is not None) + rerun != 1:
        raise Refused("invalid_settlement", "give just one of --value, --error and --rerun")
    result = [] if value is None else [value_of(value, "--value")]
    with call.steering() as engine:
        failure = None if error is None else RuntimeError(error)
        engine.handle(id).settle(step, *result, error=failure, rerun=rerun, by=by)
        call.report(engine, id, f"settled {step} of run {id!r}", changed=True)
