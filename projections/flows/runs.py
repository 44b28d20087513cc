"""The index of runs: one row for each, holding no payloads."""

from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import islice

from msgspec import Struct

from journal import Event, Record, Tables, Transaction
from journal.core.store import Row
from projections.flows import events as e
from projections.flows.events import Status, run_of, stream_of
from projections.flows.projection import PROJECTION

NOW = 0
"""The `due_at` of a run that is ready, whichever way the clock jumps."""

_FIRST_BATCH = 8


class Run(Struct, frozen=True):
    """A run, without its input and its result."""

    id: str
    flow: str
    status: Status
    reason: str
    """Why it is parked, if it is."""
    parent: str | None
    pool: str
    round: int
    round_flow: str
    round_version: int
    """The stream version at which the current round began."""
    plan: str | None
    input_digest: str
    owner: str | None
    epoch: int
    due_at: int | None
    deadline: int | None
    cancelling: bool
    undoes: bool
    """Whether ending it may take code."""
    position: int
    nudged: int
    """The position of the last event that a worker should look at."""
    resumed: int
    """The position at which it was last resumed, retried or adopted."""
    outcome_version: int | None
    """The stream version of the event that ended or parked it."""
    started_at: int
    updated_at: int


_SELECT = f"SELECT {', '.join(Run.__struct_fields__)} FROM flow_runs"
_FLAGS = Run.__struct_fields__.index("cancelling")


def _run(row: Row) -> Run:
    flags = bool(row[_FLAGS]), bool(row[_FLAGS + 1])
    fields: Row = (*row[:2], Status(row[2]), *row[3:_FLAGS], *flags, *row[_FLAGS + 2 :])
    return Run(*fields)


def find(tx: Transaction, run: str) -> Run | None:
    """Return a run, if the journal holds it."""
    rows = tx.execute(f"{_SELECT} WHERE id = ?", (run,))
    return _run(rows[0]) if rows else None


def page(
    tx: Transaction,
    *,
    flow: str | None = None,
    status: str | None = None,
    before: int | None = None,
    limit: int,
) -> list[Run]:
    """Return the newest runs that started before a position, newest first."""

    def newest(status: str, flow: str) -> Iterator[Run]:
        sql = f"{_SELECT} WHERE status = ? AND flow = ? AND position < ? ORDER BY position DESC LIMIT ?"
        position, count = before or tx.position + 1, min(limit, _FIRST_BATCH)
        while True:
            batch = [_run(row) for row in tx.execute(sql, (status, flow, position, count))]
            yield from batch
            if len(batch) < count:
                return
            position, count = batch[-1].position, min(limit, count * 4)

    # One index serves every filter, and so spares each run writes to others: its parts are merged here.
    statuses = [each.value for each in (Status if status is None else [Status(status)])]
    parts = (newest(each, name) for each in statuses for name in ([flow] if flow else flows_in(tx, each)))
    return list(islice(merge(*parts, key=lambda run: -run.position), limit))


def flow_names(tx: Transaction) -> list[str]:
    """Return the name of every flow that has a run, in order."""
    return sorted({flow for status in Status for flow in flows_in(tx, status.value)})


def flows_in(tx: Transaction, status: str) -> Iterator[str]:
    """Yield the name of every flow that has a run with a status, in order."""
    return _distinct(tx, "flow", "status = ?", status)


def owners(tx: Transaction) -> Iterator[str]:
    """Yield every worker that owns a run."""
    return _distinct(tx, "owner", "owner IS NOT NULL")


def owned_by(tx: Transaction, worker: str, *, changed_after: int = -1) -> list[str]:
    """Return the ids of a worker's runs."""
    sql = "SELECT id FROM flow_runs WHERE owner = ? AND nudged > ?"
    return [run for (run,) in tx.execute(sql, (worker, changed_after))]


def due_flows(tx: Transaction, pool: str) -> Iterator[str]:
    """Yield the flows of a pool that have runs which are due, or will be."""
    return _distinct(tx, "round_flow", "pool = ? AND due_at IS NOT NULL", pool)


def soonest(tx: Transaction, pool: str, flow: str, limit: int) -> list[tuple[int, int, str]]:
    """Return the due time, position and id of the runs of a flow that are next to need a worker."""
    return tx.execute(
        "SELECT due_at, position, id FROM flow_runs WHERE pool = ? AND round_flow = ? "
        "AND due_at IS NOT NULL ORDER BY due_at, position LIMIT ?",
        (pool, flow, limit),
    )


def has_come(due_at: int | None, tx: Transaction) -> bool:
    """Return whether a run that is due at this time is ready."""
    return due_at is not None and due_at <= max(tx.now, NOW)


def declined_after(tx: Transaction, position: int) -> Iterator[Run]:
    """Yield the runs that a worker has found changed, or that have had news since, after a position."""
    sql = f"{_SELECT} WHERE status = 'plan_changed' AND nudged > ? ORDER BY nudged LIMIT 256"
    while batch := [_run(row) for row in tx.execute(sql, (position,))]:
        yield from batch
        position = batch[-1].nudged


def events_after(tx: Transaction, run: str, version: int) -> Iterator[Record]:
    """Yield a run's events that follow a stream version."""
    return tx.stream(stream_of(run), version)


def admission(tx: Transaction, run: str) -> e.RunStarted:
    """Return the event that started a run."""
    record = tx.event(stream_of(run), 1)
    assert record is not None
    assert isinstance(record.event, e.RunStarted)
    return record.event


def outcome(tx: Transaction, run: Run) -> e.RunCompleted | e.RunFailed | e.RunCancelled | e.RunParked | None:
    """Return the event that ended or parked a run, unless it has moved on since."""
    record = tx.event(stream_of(run.id), run.outcome_version) if run.outcome_version else None
    if record and isinstance(record.event, e.RunCompleted | e.RunFailed | e.RunCancelled | e.RunParked):
        return record.event
    return None


def _distinct(tx: Transaction, column: str, condition: str, *values: str) -> Iterator[str]:
    """Yield a column's values in order, at one look in its index for each."""
    sql = f"SELECT min({column}) FROM flow_runs WHERE {condition} AND {column} > ?"
    value = ""
    while value := tx.execute(sql, (*values, value))[0][0]:
        yield value


def _update(tx: Tables, changes: str, values: Sequence[object] = (), *, where: str = "") -> None:
    sql = f"UPDATE flow_runs SET {changes}, updated_at = ? WHERE id = ? {where}"
    tx.execute(sql, (*values, tx.record.at, run_of(tx.record.stream)))


_READY = f"status = 'pending', reason = '', due_at = {NOW}, outcome_version = NULL"


@PROJECTION.on(e.RunStarted)
def _start(tx: Tables, event: e.RunStarted) -> None:
    record = tx.record
    tx.execute(
        f"INSERT INTO flow_runs VALUES (?, ?, 'pending', '', ?, ?, 0, ?, 1, NULL, ?, NULL, 0, {NOW}, ?, "
        "0, 0, ?, 0, 0, NULL, ?, ?)",
        (
            *(run_of(record.stream), event.flow, event.parent, event.pool, event.flow),
            *(event.input_digest, event.deadline, record.position, record.at, record.at),
        ),
    )


@PROJECTION.on(e.RunPlanned)
def _plan(tx: Tables, event: e.RunPlanned) -> None:
    _update(tx, "plan = ?", (event.digest,))
    if any(node.kind == "undo" for node in event.outline):
        _update(tx, "undoes = 1")


@PROJECTION.on(e.UndoArmed)
def _arm(tx: Tables, event: e.UndoArmed) -> None:
    _update(tx, "undoes = 1", where="AND undoes = 0")


@PROJECTION.on(e.RoundStarted)
def _next_round(tx: Tables, event: e.RoundStarted) -> None:
    changes = "round = ?, round_flow = ?, round_version = ?, plan = NULL"
    _update(tx, changes, (event.round, event.flow, tx.record.version))


@PROJECTION.on(e.RunClaimed)
def _claim(tx: Tables, event: e.RunClaimed) -> None:
    changes = "status = 'running', reason = '', owner = ?, epoch = ?, due_at = NULL, outcome_version = NULL"
    _update(tx, changes, (event.worker, event.epoch))


@PROJECTION.on(e.RunParked)
def _park(tx: Tables, event: e.RunParked) -> None:
    due_at = NOW if event.status is Status.PENDING else event.until
    changes = "status = ?, reason = ?, owner = NULL, due_at = ?, nudged = ?, outcome_version = ?"
    _update(tx, changes, (event.status.value, event.reason, due_at, tx.record.position, tx.record.version))


@PROJECTION.on(e.StepWoken, e.SlotGranted, e.StepResolved)
def _wake(tx: Tables, event: Event) -> None:
    _update(tx, "nudged = ?", (tx.record.position,))
    _update(tx, _READY, where="AND status IN ('suspended', 'in_doubt')")


@PROJECTION.on(e.CancelRequested)
def _request_cancel(tx: Tables, event: e.CancelRequested) -> None:
    _update(tx, "cancelling = 1, nudged = ?, resumed = ?", (tx.record.position, tx.record.position))
    _update(tx, _READY, where="AND owner IS NULL")


@PROJECTION.on(e.RunResumed)
def _resume(tx: Tables, event: e.RunResumed) -> None:
    if event.how == "retry":
        _update(tx, "cancelling = 0, deadline = ?", (event.deadline,))
    _update(tx, f"{_READY}, resumed = ?", (tx.record.position,), where="AND owner IS NULL")


_ENDINGS: dict[type[Event], str] = {
    e.RunCompleted: "completed",
    e.RunFailed: "failed",
    e.RunCancelled: "cancelled",
}


@PROJECTION.on(e.RunCompleted, e.RunFailed, e.RunCancelled)
def _end(tx: Tables, event: Event) -> None:
    changes = "status = ?, reason = '', owner = NULL, due_at = NULL, outcome_version = ?"
    _update(tx, changes, (_ENDINGS[type(event)], tx.record.version))
