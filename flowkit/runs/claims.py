"""Claiming a run for a worker, and releasing or parking one that the worker could not drive."""

from typing import Self

from msgspec import Struct

from flowkit.errors import Refused
from flowkit.runs import transitions
from flowkit.runs.admission import Request, first_events, joined, link, start_unclaimed
from flowkit.runs.deadlocks import refuse_deadlock
from flowkit.runs.labelling import add_labels
from flowkit.runs.lookup import existing
from flowkit.runs.transitions import Park
from flowkit.values.failures import record_error
from journal import LockTimeout, Transaction, WriteTransaction
from journal.errors import OutcomeUnknown, StorageFailed
from projections.flows import History, Run, Status, runs
from projections.flows import events as e


class Fenced(Exception):
    """The run is no longer this worker's."""


class Claim(Struct, frozen=True):
    """A run as its new owner found it."""

    id: str
    pool: str
    deadline: int | None
    history: History
    version: int
    priority: int
    cancelling: bool = False
    resumed: int = 0
    is_rerun: bool = False
    """Whether its last worker left it in the middle of its work."""
    crashes: int = 0
    """How many workers it has lost since a step last settled."""

    @classmethod
    def read(cls, tx: Transaction, run: Run, *, is_rerun: bool = False, crashes: int = 0) -> Self:
        history, version = History.read(tx, run), tx.version(e.stream_of(run.id))
        found = run.id, run.pool, run.deadline, history, version, run.priority, run.cancelling, run.resumed
        return cls(*found, is_rerun, crashes)


def admit(tx: WriteTransaction, request: Request, worker: str, *, claim: bool) -> Claim | None:
    """Start or join a run that was asked of a worker. Return it if it is new and has been claimed."""
    known, claimed = joined(tx, request), None
    if known and request.labels:
        add_labels(tx, known, request.labels)
    if known is None and claim and not request.target.limits:
        events = first_events(tx, request)
        version = transitions.start(tx, request.id, *events, worker=worker)
        history, started = History(), events[0]
        for event in events:
            history.apply(event, 0)
        claimed = Claim(request.id, started.pool, started.deadline, history, version, started.priority)
    elif known is None:
        start_unclaimed(tx, request)
        if claim and (run := find_if_due(tx, request.id)) and transitions.claim(tx, run, worker):
            claimed = Claim.read(tx, existing(tx, request.id))
    elif claim and request.planned and _is_parked_under_another_plan(known, request.planned):
        transitions.resume(tx, known.id, e.RunResumed("check"), [])  # Or it would not learn so until woken.
    if request.parent is not None:
        _link_to_parent(tx, existing(tx, request.parent), request, worker)
        claimed = claimed and Claim.read(tx, existing(tx, request.id))  # It may be cancelled already.
    return claimed


def find_if_due(tx: Transaction, id: str) -> Run | None:
    """Return a run if it may be claimed."""
    run = runs.find(tx, id)
    if run and run.owner is None and (runs.is_due(run.due_at, tx) or run.status is Status.PLAN_CHANGED):
        return run
    return None


def give_up(tx: WriteTransaction, id: str, worker: str, error: Exception) -> None:
    """Give up a run that broke down: for another try if the store was at fault, else for a person."""
    if (run := runs.find(tx, id)) is None or run.owner != worker:
        return
    if isinstance(error, Fenced | StorageFailed | LockTimeout | OutcomeUnknown):
        transitions.release(tx, run, str(error))
    else:
        recorded = record_error(error)
        transitions.park(
            tx,
            id,
            run.pool,
            Park(Status.SUSPENDED, "engine_error", detail=str(recorded)[:500], error=recorded),
        )


def _link_to_parent(tx: WriteTransaction, parent: Run, request: Request, worker: str) -> None:
    # This write goes round the parent's writer, so it must do its own fencing.
    if parent.owner != worker:
        raise Refused(
            "not_owned", f"run {parent.id!r} has left this worker, so its code here may start nothing more"
        )
    link(tx, parent.id, request.id, awaited=False, step=request.step)
    if request.lent is not None:  # The step waits for its result.
        refuse_deadlock(tx, parent.id, request.id)
    if parent.cancelling and not request.step.startswith(e.UNDO_PREFIX):
        transitions.cancel(tx, request.id)


def _is_parked_under_another_plan(run: Run, plan: e.RunPlanned) -> bool:
    return run.status is Status.SUSPENDED and run.round == 0 and run.plan not in (None, plan.digest)
