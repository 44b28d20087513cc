"""Freeing the runs of a worker that is gone, unless it looks as if they are what kills workers."""

from flowkit.errors import CrashLoop
from flowkit.runs.changes import join_names
from flowkit.runs.lookup import existing
from flowkit.runs.transitions import Park, park
from flowkit.values.failures import record_error
from journal import Transaction, WriteTransaction
from projections.flows import History, Labels, Run, Status, runs
from projections.flows import events as e

ORPHANED = "orphaned"
_PROGRESS = (e.StepCompleted, e.StepFailed, e.RoundStarted, e.RunResumed)


def release_runs_of(tx: WriteTransaction, worker: str, max_crashes: int) -> str | None:
    """Offer a worker's runs to others. Return the one that is parked instead, if any is.

    That is a run which has now lost `max_crashes` workers in a row, and more than any beside it.
    """
    owned = [existing(tx, id) for id in runs.owned_by(tx, worker)]
    crashes = {run.id: 1 + (crashes_since_progress(tx, run.id) if run.epoch > 1 else 0) for run in owned}
    most = max(crashes.values(), default=0)
    leaders = [id for id, count in crashes.items() if count == most]
    blamed_run = leaders[0] if len(leaders) == 1 and most >= max_crashes else None
    for run in owned:
        if run.id == blamed_run:
            why = f"{most} workers in a row died or stalled while {_in_flight(tx, run) or 'it'} ran"
            how = Park(Status.SUSPENDED, CrashLoop.code, detail=why, error=record_error(CrashLoop(why)))
        else:
            how = Park(Status.PENDING, ORPHANED, detail=f"its worker, {worker}, is gone")
        park(tx, run.id, run.pool, how)
    return blamed_run


def crashes_since_progress(tx: Transaction, id: str) -> int:
    """Count the workers that a run has lost since a step of it last settled."""
    stream, crashes = e.stream_of(id), 0
    for version in range(tx.version(stream), 0, -1):
        record = tx.event(stream, version)
        if record is None or isinstance(record.event, _PROGRESS):
            break
        crashes += isinstance(record.event, e.RunParked) and record.event.reason == ORPHANED
    return crashes


def _in_flight(tx: Transaction, run: Run) -> str:
    history = History.read(tx, run)
    labels = Labels(history)
    return join_names([labels[step.address] for step in history.steps.values() if step.status == "running"])
