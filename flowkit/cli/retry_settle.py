"""`retry` and `settle`: repair a run whose step has failed or is in doubt."""

import click

from flowkit.cli.arguments import SOURCES, value_of
from flowkit.cli.bulk import change_all, check_choice, run_or_filters
from flowkit.cli.filters import OptionValues
from flowkit.cli.invocation import Invocation, by_option, repeat_option, run_argument, subcommand
from flowkit.errors import InvalidFilter, Refused


@subcommand("retry")
@run_or_filters
@click.option("--from", "from_step", metavar="STEP", help="Run this step again, and all that depends on it.")
@repeat_option
@by_option
def retry_command(
    invocation: Invocation,
    id: str | None,
    dry_run: bool,
    from_step: str | None,
    repeat: tuple[str, ...],
    by: str,
    **typed: OptionValues,
) -> None:
    """Run again what failed, or from a step, in a run or in all that match."""
    check_choice(id, typed, dry_run)
    if id is None:
        if from_step is not None:
            raise InvalidFilter("--from is for one run: give its id, and no filter")
        change_all(invocation, typed, dry_run, lambda runs: runs.retry, "retried", repeat=repeat, by=by)
        return
    with invocation.open_engine() as engine:
        engine.handle(id).retry(from_step=from_step, repeat=repeat, by=by)
        invocation.report(engine, id, f"reopened run {id!r}", changed=True)


@subcommand("settle")
@run_argument
@click.argument("step")
@click.option("--value", metavar="JSON", help=f"It succeeded, with this result: {SOURCES}.")
@click.option("--error", metavar="MESSAGE", help="It failed, for this reason.")
@click.option("--rerun", is_flag=True, help="It had no effect, and may run again.")
@by_option
def settle_command(
    invocation: Invocation, id: str, step: str, value: str | None, error: str | None, rerun: bool, by: str
) -> None:
    """Say how a step in doubt ended."""
    if (value is not None) + (error is not None) + rerun != 1:
        raise Refused("invalid_settlement", "give just one of --value, --error and --rerun")
    result = [] if value is None else [value_of(value, "--value")]
    with invocation.open_engine() as engine:
        failure = None if error is None else RuntimeError(error)
        engine.handle(id).settle(step, *result, error=failure, rerun=rerun, by=by)
        invocation.report(engine, id, f"settled {step} of run {id!r}", changed=True)
