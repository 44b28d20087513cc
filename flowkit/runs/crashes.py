"""Freeing the runs of a worker that is gone, unless it looks as if they are what kills workers."""

from flowkit.errors import CrashLoop
from flowkit.runs.changes import some
from flowkit.runs.lookup import existing
from flowkit.runs.transitions import Park, park
from flowkit.values.failures import record_error
from journal import Transaction, WriteTransaction
from projections.flows import History, Labels, Run, Status
from projections.flows import events as e

_ORPHANED = "orphaned"
_PROGRESS = (e.StepCompleted, e.StepFailed, e.RoundStarted, e.RunResumed)


def orphan(tx: WriteTransaction, id: str, worker: str, max_crashes: int) -> None:
    """Offer a run to other workers, or park it if it has now lost `max_crashes` of them in a row."""
    run = existing(tx, id)
    if run.epoch < max_crashes or _crashes_since_progress(tx, id) + 1 < max_crashes:
        how = Park(Status.PENDING, _ORPHANED, detail=f"its worker, {worker}, is gone")
    else:
        why = f"{max_crashes} workers in a row died or stalled while {_in_flight(tx, run) or 'it'} ran"
        how = Park(Status.SUSPENDED, CrashLoop.code, detail=why, error=record_error(CrashLoop(why)))
    park(tx, id, run.pool, how)


def _crashes_since_progress(tx: Transaction, id: str) -> int:
    stream, crashes = e.stream_of(id), 0
    for version in range(tx.version(stream), 0, -1):
        record = tx.event(stream, version)
        if record is None or isinstance(record.event, _PROGRESS):
            break
        crashes += isinstance(record.event, e.RunParked) and record.event.reason == _ORPHANED
    return crashes


def _in_flight(tx: Transaction, run: Run) -> str:
    history = History.read(tx, run)
    labels = Labels(history)
    return some([labels[step.address] for step in history.steps.values() if step.status == "running"])
