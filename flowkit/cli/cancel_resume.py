"""`cancel` and `resume`: stop runs, or let parked ones go on."""

from flowkit.cli.bulk import change_all, check_choice, run_or_filters
from flowkit.cli.filters import OptionValues
from flowkit.cli.invocation import Invocation, by_option, subcommand
from flowkit.errors import Refused
from flowkit.runs.lookup import existing
from flowkit.runs.views import why_waiting
from projections.flows import Status


@subcommand("cancel")
@run_or_filters
@by_option
def cancel_command(
    invocation: Invocation, id: str | None, dry_run: bool, by: str, **typed: OptionValues
) -> None:
    """Cancel a run, or all that match, with their descendants. Undos still run."""
    check_choice(id, typed, dry_run)
    if id is None:
        change_all(invocation, typed, dry_run, lambda runs: runs.cancel, "cancelled", by=by)
        return
    with invocation.open_engine() as engine:
        handle = engine.handle(id)
        changed, status = handle.cancel(by=by), handle.status()
        if not changed:
            line = f"run {id!r} had ended already: it is {status}"
        elif status.ended:
            line = f"cancelled run {id!r}"
        else:
            line = f"run {id!r} will end once a worker has stopped its steps and run its undos"
        invocation.report(engine, id, line, changed=changed)


@subcommand("resume")
@run_or_filters
@by_option
def resume_command(
    invocation: Invocation, id: str | None, dry_run: bool, by: str, **typed: OptionValues
) -> None:
    """Lift a park, or rerun the failure that parked a run, or all that match."""
    check_choice(id, typed, dry_run)
    if id is None:
        change_all(invocation, typed, dry_run, lambda runs: runs.resume, "resumed", by=by)
        return
    with invocation.open_engine() as engine:
        with engine.journal.read() as tx:
            run = existing(tx, id)
            ways = invocation.ways_out(tx, run)
            resumes = invocation.suggest("", "resume", [id]).argv
            if run.status.ended or (
                run.status is not Status.RUNNING and all(way.argv != resumes for way in ways)
            ):
                why = why_waiting(tx, run) or f"it is {run.status}"
                instead = "".join(f"; {way.purpose}: {way.command}" for way in ways[:3])
                raise Refused("nothing_to_resume", f"resuming would not help run {id!r}: {why}{instead}")
        invocation.report(engine, id, f"resumed run {id!r}", changed=engine.handle(id).resume(by=by))
