"""What observers are told. A report holds no input and no result."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from flowkit.definition.variables import StoredVariables
from flowkit.runs.lookup import existing
from flowkit.runs.views import why_waiting
from journal import Record, Transaction
from projections.flows import ErrorRecord, Status, runs
from projections.flows import events as e

AttemptStatus: TypeAlias = Literal["running", "completed", "retrying", "failed", "interrupted"]

REPORTED = (e.RunStarted, e.RunParked, *e.ENDINGS)
_STUCK = (Status.PLAN_CHANGED, Status.IN_DOUBT)


@dataclass(frozen=True, kw_only=True)
class RunReport:
    """A run, as one commit has left it. Times are milliseconds on the journal's clock."""

    id: str
    flow: str
    status: Status
    parent: str | None
    pool: str
    labels: Mapping[str, str]
    headers: Mapping[str, str]
    """What `Instrumentation.save_context` gave when it was started."""
    started_at: int
    at: int
    reason: str = ""
    """Why it is parked or stuck, in a word."""
    detail: str = ""
    """Why it is stuck or has failed, for a person."""
    error: ErrorRecord | None = None


@dataclass(frozen=True, kw_only=True)
class AttemptReport:
    """One attempt of a step. A wait and a child are steps too. Times are as in `RunReport`."""

    run: str
    flow: str
    action: str
    address: str
    number: int
    status: AttemptStatus
    started_at: int
    ended_at: int | None = None
    error: ErrorRecord | None = None
    cached: bool = False
    resumed: bool = False
    """Whether its code was run again from the top, to go on after a wait or a crash."""
    seconds: float = 0
    """For how long its code ran this time, in real time."""


class RunNews(NamedTuple):
    """A report, the observers' method that is to hear it, and the variables that it is heard with."""

    method: str
    report: RunReport
    variables: StoredVariables


def news_of(tx: Transaction, record: Record) -> RunNews | None:
    """Describe one of the `REPORTED` events, in the transaction that has appended it."""
    id, event = e.run_of(record.stream), record.event
    if isinstance(event, e.RunStarted):
        return RunNews(
            "run_started", _report(id, event, record.at, record.at, Status.PENDING), event.variables
        )
    if _repeats_last_park(tx, record):
        return None
    run, started = existing(tx, id), runs.admission(tx, id)
    report = partial(_report, id, replace(started, labels=run.labels), run.started_at, record.at)
    match event:
        case e.RunParked():
            status, reason, error = event.status, event.reason, event.error
            detail = why_waiting(tx, run) if status is Status.IN_DOUBT else event.detail
            method = "run_stuck" if error or status in _STUCK else "run_parked"
            return RunNews(method, report(status, reason, detail, error), started.variables)
        case e.RunFailed(error):
            return RunNews("run_ended", report(Status.FAILED, "", str(error), error), started.variables)
    status = Status.COMPLETED if isinstance(event, e.RunCompleted) else Status.CANCELLED
    return RunNews("run_ended", report(status), started.variables)


def report_of_claim(tx: Transaction, id: str) -> RunReport:
    """Describe a run that a worker has just taken up."""
    run = existing(tx, id)
    started = replace(runs.admission(tx, id), labels=run.labels)
    return _report(id, started, run.started_at, tx.now, Status.RUNNING)


def _repeats_last_park(tx: Transaction, record: Record) -> bool:
    """Each new worker tries a run whose plan has changed. That it only parks the run again is no news."""
    if not (isinstance(record.event, e.RunParked) and record.event.status is Status.PLAN_CHANGED):
        return False
    for version in range(record.version - 1, 0, -1):
        earlier = tx.event(record.stream, version)
        if earlier is None or isinstance(earlier.event, e.RunResumed | e.StepCompleted | e.RoundStarted):
            return False
        if isinstance(earlier.event, e.RunParked):
            return earlier.event.status is Status.PLAN_CHANGED
    return False


def _report(
    id: str, started: e.RunStarted, started_at: int, at: int, status: Status,
    reason: str = "", detail: str = "", error: ErrorRecord | None = None,
) -> RunReport:  # fmt: skip
    return RunReport(
        id=id,
        flow=started.flow,
        status=status,
        parent=started.parent,
        pool=started.pool,
        labels=started.labels,
        headers=started.headers,
        started_at=started_at,
        at=at,
        reason=reason,
        detail=detail,
        error=error,
    )
