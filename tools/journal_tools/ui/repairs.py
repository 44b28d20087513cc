"""What a person can do to a run. A worker, now or later, carries it out.

Only a ticked box allows an irreversible step to repeat, even where a call of `retry` would imply it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from flowkit import Refused
from flowkit.runs import inbox, repair
from flowkit.runs.lookup import existing
from flowkit.values.answers import mismatch
from flowkit.values.failures import record_error
from journal import WriteTransaction
from journal_tools.ui import consent
from journal_tools.ui.scalars import parse_json
from journal_tools.ui.visits import BadRequest, Done, Visit, link
from projections.flows import History, StepRecord
from projections.flows.events import ResultType, StepResolved, Typed


def result_type_of(step: StepRecord) -> ResultType | None:
    """Return what a step in doubt, or an undo that has failed, should have returned."""
    event = step.wait or step.failure
    return event.returns if event else None


def cancel(visit: Visit) -> Done:
    """Cancel a run and its descendants."""
    run, by = visit.engine.handle(visit.text("id")), visit.signature()
    if not run.cancel(by=by):
        raise BadRequest("this run has ended already", 409)
    notice = "Cancelled." if run.status().ended else "Cancelling: a worker will stop it and run its undos."
    return Done(notice, link("run", id=run.id), {"by": by})


def resume(visit: Visit) -> Done:
    """Resume a parked run, or run again the step whose failure parked it."""
    id, by = visit.text("id"), visit.signature(is_required=False)
    with _repairing(visit) as tx:
        run = existing(tx, id)
        if run.status.ended:
            raise BadRequest("this run has ended already", 409)
        needed = consent.to_resume(tx, run, History.read(tx, run))
        consent.require_unchanged(run, visit.text("seen"), needed.seen)
        repair.resume(tx, id, repeat=visit.fields.getlist("repeat"), by=by, strict=True)
    return Done("Resumed.", link("run", id=id), {"by": by})


def retry(visit: Visit) -> Done:
    """Run again what failed, or one step and all that follows from it."""
    id, step, by = visit.text("id"), visit.text("step") or None, visit.signature(is_required=False)
    with _repairing(visit) as tx:
        run = repair.require_unowned(tx, id)
        needed = consent.to_retry(tx, run, History.read(tx, run), step)
        consent.require_unchanged(run, visit.text("seen"), needed.seen)
        repair.retry(tx, id, from_step=step, repeat=visit.fields.getlist("repeat"), by=by, strict=True)
    return Done("Retrying.", link("run", id=id), {"by": by})


def settle(visit: Visit) -> Done:
    """Say how a step in doubt ended."""
    id, by = visit.text("id"), visit.signature()
    with _repairing(visit) as tx:
        run, step = existing(tx, id), repair.step_in_doubt(tx, id, visit.text("step"))
        consent.require_unchanged(run, visit.text("seen"), consent.doubt_seen(run, step))
        resolution = _resolution(visit, step, by)
        repair.settle(tx, id, resolution)
    notice = f"Sent as {by}. A worker checks the result, and goes on." if resolution.value else "Settled."
    return Done(notice, link("run", id=id), {"by": by})


@contextmanager
def _repairing(visit: Visit) -> Iterator[WriteTransaction]:
    """Open a repair's transaction. A refusal that speaks of `repeat` is put in the words of the page."""
    try:
        with visit.engine.journal.write() as tx:
            yield tx
    except Refused as refusal:
        if refusal.code != "would_repeat":
            raise
        raise BadRequest(f"{str(refusal).rpartition(': ')[0]}: tick each one to allow that") from None


def _resolution(visit: Visit, step: StepRecord, by: str) -> StepResolved:
    verdict, value, error = (visit.text(name).strip() for name in ("verdict", "value", "error"))
    if value and verdict != "completed":
        raise BadRequest("you have given a result: choose that it succeeded, or clear the result")
    if error and verdict != "failed":
        raise BadRequest("you have said what went wrong: choose that it failed, or clear that field")
    match verdict:
        case "rerun":
            return StepResolved(step.address, "rerun", by=by)
        case "completed":
            return StepResolved(step.address, "completed", _result(value, result_type_of(step)), by=by)
        case "failed" if error:
            return StepResolved(step.address, "failed", error=record_error(RuntimeError(error)), by=by)
        case "failed":
            raise BadRequest("say what went wrong, for the record")
        case _:
            raise BadRequest("choose how the step ended")


def _result(text: str, expected: ResultType | None) -> Typed:
    value = parse_json(text or "null", "the result", expected.form if expected else {})
    if expected and (fault := mismatch(value, expected.form, "result")):
        raise BadRequest(f"this step returns {expected.name}, and its {fault}")
    return inbox.stored(value, "the result")
