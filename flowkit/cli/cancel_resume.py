"""`cancel` and `resume`: stop a run, or let a parked one go on."""

from flowkit.cli.invocation import Invocation, by_option, run_argument, subcommand
from flowkit.errors import Refused
from flowkit.runs.lookup import existing
from flowkit.runs.views import why_waiting
from projections.flows import Status


@subcommand("cancel")
@run_argument
@by_option
def cancel_command(invocation: Invocation, id: str, by: str) -> None:
    """Cancel a run and its descendants. Undos still run."""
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
@run_argument
def resume_command(invocation: Invocation, id: str) -> None:
    """Lift a park, or rerun the failure that parked a run."""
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
        invocation.report(engine, id, f"resumed run {id!r}", changed=engine.handle(id).resume())
