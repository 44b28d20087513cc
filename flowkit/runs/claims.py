"""How a run comes to a worker, and how one that has broken down there leaves it."""

from typing import Self

from msgspec import Struct

from flowkit.errors import Refused
from flowkit.runs import transitions
from flowkit.runs.admission import Request, first_events, joined, link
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
    cancelling: bool = False
    resumed: int = 0
    is_rerun: bool = False
    """Whether its last worker left it in the middle of its work."""
    crashes: int = 0
    """How many workers it has lost since a step last settled."""

    @classmethod
    def read(cls, tx: Transaction, run: Run, *, is_rerun: bool = False, crashes: int = 0) -> Self:
        history, version = History.read(tx, run), tx.version(e.stream_of(run.id))
        return cls(
            run.id, run.pool, run.deadline, history, version, run.cancelling, run.resumed, is_rerun, crashes
        )


def admit(tx: WriteTransaction, request: Request, worker: str, *, claim: bool) -> Claim | None:
    """Start or join a run that was asked of a worker. Return it if it is new and has been claimed."""
    known, claimed = joined(tx, request), None
    if known is None:
        events = first_events(request, tx.now)
        version = transitions.start(tx, request.id, *events, worker=worker if claim else "")
        if claim:
            history = History()
            for event in events:
                history.apply(event, 0)
            claimed = Claim(request.id, request.target.pool, events[0].deadline, history, version)
    elif claim and request.planned and _is_parked_under_another_plan(known, request.planned):
        transitions.resume(tx, known.id, e.RunResumed("check"), [])  # Or it would not learn so until woken.
    if request.parent is not None:
        _link_to_parent(tx, existing(tx, request.parent), request, worker)
        claimed = claimed and Claim.read(tx, existing(tx, request.id))  # It may be cancelled already.
    return claimed


def find_if_due(tx: Transaction, id: str) -> Run | None:
    """Return a run if it may be claimed."""
    run = runs.find(tx, id)
    if run and run.owner is None and (runs.has_come(run.due_at, tx) or run.status is Status.PLAN_CHANGED):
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
    if parent.cancelling and not request.step.startswith(e.UNDO_PREFIX):
        transitions.cancel(tx, request.id)


def _is_parked_under_another_plan(run: Run, plan: e.RunPlanned) -> bool:
    return run.status is Status.SUSPENDED and run.round == 0 and run.plan not in (None, plan.digest)
