"""What a person can do to a run. A worker, now or later, carries it out."""

from flowkit import Refused
from journal_tools.ui.forms import parse_json
from journal_tools.ui.visits import BadRequest, Done, Visit, link


def cancel(visit: Visit) -> Done:
    """Cancel a run and its descendants."""
    run, by = visit.engine.handle(visit.text("id")), visit.signature()
    if not run.cancel(by=by):
        raise BadRequest("this run has ended already", 409)
    notice = "Cancelled." if run.status().ended else "Cancelling: a worker will stop it and run its undos."
    return Done(notice, link("run", id=run.id), {"by": by})


def resume(visit: Visit) -> Done:
    """Resume a parked run, or run again the step whose failure parked it."""
    run = visit.engine.handle(visit.text("id"))
    if not run.resume():
        raise BadRequest("this run has ended already", 409)
    return Done("Resumed.", link("run", id=run.id))


def retry(visit: Visit) -> Done:
    """Run again what failed, or one step and all that follows from it."""
    run = visit.engine.handle(visit.text("id"))
    try:
        run.retry(from_step=visit.text("step") or None, repeat=visit.fields.getlist("repeat"))
    except Refused as refusal:
        if refusal.code != "would_repeat":
            raise
        raise BadRequest(f"{str(refusal).rpartition(': ')[0]}: tick each one to allow that") from None
    return Done("Retrying.", link("run", id=run.id))


def settle(visit: Visit) -> Done:
    """Say how a step in doubt ended."""
    run, step, by = visit.engine.handle(visit.text("id")), visit.text("step"), visit.signature()
    match visit.text("verdict"):
        case "rerun":
            run.settle(step, rerun=True, by=by)
        case "completed":
            run.settle(step, parse_json(visit.text("value").strip() or "null", "the result"), by=by)
        case "failed" if message := visit.text("error").strip():
            run.settle(step, error=RuntimeError(message), by=by)
        case "failed":
            raise BadRequest("say what went wrong, for the record")
        case _:
            raise BadRequest("choose how the step ended")
    return Done("Settled.", link("run", id=run.id), {"by": by})
