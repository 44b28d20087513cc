"""`retry` and `settle`: repair a run whose step has failed or is in doubt."""

import click

from flowkit.cli.arguments import SOURCES, value_of
from flowkit.cli.invocation import Invocation, by_option, repeat_option, run_argument, subcommand
from flowkit.errors import Refused


@subcommand("retry")
@run_argument
@click.option("--from", "from_step", metavar="STEP", help="Run this step again, and all that depends on it.")
@repeat_option
def retry_command(invocation: Invocation, id: str, from_step: str | None, repeat: tuple[str, ...]) -> None:
    """Run again what failed, or from a step."""
    with invocation.open_engine() as engine:
        engine.handle(id).retry(from_step=from_step, repeat=repeat)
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
