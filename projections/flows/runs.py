"""The index of runs: one row for each, holding no payloads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from journal import Event, Record, Tables, Transaction
from journal.core.store import Row
from projections.flows import events as e
from projections.flows.events import Status, run_of, stream_of
from projections.flows.json_view import JsonView
from projections.flows.projection import PROJECTION

NOW = 0
"""The `due_at` of a run that is ready, whichever way the clock jumps."""

STATUS_CHANGES = (
    *(e.RunClaimed, e.RunParked, e.StepWoken, e.SlotGranted, e.StepResolved, e.CancelRequested, e.RunResumed),
    *e.ENDINGS,
)
"""The events whose handlers may change the status of a run."""

MAX_PRIORITY = 1000
"""The most that a run's priority may be from 0. A worker looks in the index once for each that is in use."""

_FIRST_BATCH = 8
_IDS_PER_QUERY = 500


class Run(JsonView, Struct, frozen=True):
    """A run, without its input and its result."""

    json_fields = (
        *("id", "flow", "status", "reason", "labels", "parent", "pool", "round", "owner"),
        *("priority", "due_at", "deadline", "started_at", "updated_at", "failed_items"),
    )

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
    """Whether it may have undos, so that only a worker with its code can end it."""
    position: int
    nudged: int
    """The position of the last event that a worker should look at."""
    resumed: int
    """The position at which it was last resumed, retried or adopted."""
    outcome_version: int | None
    """The stream version of the event that ended or parked it."""
    started_at: int
    updated_at: int
    priority: int
    failed_items: int
    """If it has completed, how many items of its fan-outs had failed."""
    labels: dict[str, str]

    def __hash__(self) -> int:
        return hash(self.id)


class Ready(NamedTuple):
    """A run that needs a worker. These sort in the order in which they should get one."""

    minus_priority: int
    due_at: int
    place: int
    id: str
    pool: str
    flow: str


class NextUp(NamedTuple):
    ready: list[Ready]
    next_due: int | None
    """When another run is next due. It may be left out if as many are ready as were asked for."""


_SELECT = f"SELECT {', '.join(Run.__struct_fields__)} FROM flow_runs"
_FLAGS = Run.__struct_fields__.index("cancelling")


def _run(row: Row) -> Run:
    flags = bool(row[_FLAGS]), bool(row[_FLAGS + 1])
    labels = msgspec.json.decode(row[-1]) if row[-1] else {}
    fields: Row = (*row[:2], Status(row[2]), *row[3:_FLAGS], *flags, *row[_FLAGS + 2 : -1], labels)
    return Run(*fields)


def find(tx: Transaction, run: str) -> Run | None:
    """Return a run, if the journal holds it."""
    rows = tx.execute(f"{_SELECT} WHERE id = ?", (run,))
    return _run(rows[0]) if rows else None


def read(tx: Transaction, condition: str, *values: object) -> list[Run]:
    """Return the runs that meet a condition in SQL."""
    return [_run(row) for row in tx.execute(f"{_SELECT} WHERE {condition}", values)]


def count_by_status(tx: Transaction) -> dict[Status, int]:
    """Return how many runs have each status."""
    sql = "SELECT count(*) FROM flow_runs WHERE status = ?"
    return {status: tx.execute(sql, (status.value,))[0][0] for status in Status}


def count_by_owner(tx: Transaction) -> dict[str, int]:
    """Return how many runs each worker owns."""
    return dict(tx.execute("SELECT owner, count(*) FROM flow_runs WHERE owner IS NOT NULL GROUP BY owner"))


def first_started(tx: Transaction, status: Status) -> str | None:
    """Return the id of the oldest run with a status."""
    sql = (
        "SELECT started_at, position, id FROM flow_runs WHERE status = ? AND flow = ? "
        "ORDER BY started_at, position LIMIT 1"
    )
    firsts = [tx.execute(sql, (status.value, flow))[0] for flow in flows_in(tx, status.value)]
    return str(min(firsts)[2]) if firsts else None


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


def only_pending(tx: Transaction) -> str | None:
    """Return the id of the run that waits for a worker, if there is just one."""
    rows = tx.execute("SELECT id FROM flow_runs WHERE status = 'pending' ORDER BY flow LIMIT 2")
    return str(rows[0][0]) if len(rows) == 1 else None


def no_longer_parked(tx: Transaction, parked_at: Mapping[str, int]) -> set[str]:
    """Of runs that parked at these stream versions, return those that have been claimed, ended or removed."""
    moved, ids = set(parked_at), list(parked_at)
    for start in range(0, len(ids), _IDS_PER_QUERY):
        some = ids[start : start + _IDS_PER_QUERY]
        sql = f"SELECT id, outcome_version, owner FROM flow_runs WHERE id IN ({', '.join('?' * len(some))})"
        # A run that has been woken has neither.
        moved -= {id for id, at, owner in tx.execute(sql, some) if at in (parked_at[id], None) and not owner}
    return moved


def due_flows(tx: Transaction, pool: str) -> Iterator[str]:
    """Yield the flows of a pool that have runs which are due, or will be."""
    return _distinct(tx, "round_flow", "pool = ? AND due_at IS NOT NULL", pool)


def next_up(tx: Transaction, pool: str, flow: str, limit: int) -> NextUp:
    """Return the runs of a flow that are first to need a worker."""
    sql = (
        "SELECT -priority, due_at, place, id FROM flow_runs WHERE pool = ? AND round_flow = ? "
        "AND due_at IS NOT NULL AND priority <= ? ORDER BY priority DESC, due_at, place LIMIT ?"
    )
    ready: list[Ready] = []
    later: list[int] = []
    highest = MAX_PRIORITY
    while (wanted := limit - len(ready)) > 0:
        rows = [Ready._make((*row, pool, flow)) for row in tx.execute(sql, (pool, flow, highest, wanted))]
        ready += (row for row in rows if is_due(row.due_at, tx))
        later += (row.due_at for row in rows if not is_due(row.due_at, tx))
        if len(rows) < wanted:
            break
        if is_due(rows[-1].due_at, tx):  # Others of its priority may be ready too, so read that one again.
            highest = -rows[-1].minus_priority
            if len(ready) < limit:
                ready = [row for row in ready if row.minus_priority < -highest]
        else:
            highest = -rows[-1].minus_priority - 1
    return NextUp(ready, min(later, default=None))


def last_place_of(tx: Transaction, fair_key: str) -> int | None:
    """Return the place in line of the last run of a key that has yet to have a worker."""
    sql = "SELECT place FROM flow_runs WHERE fair_key = ? ORDER BY place DESC LIMIT 1"
    return next((place for (place,) in tx.execute(sql, (fair_key,))), None)


def is_due(due_at: int | None, tx: Transaction) -> bool:
    """Return whether a run that is due at this time is ready."""
    return due_at is not None and due_at <= max(tx.now, NOW)


def plan_changed_after(tx: Transaction, position: int) -> Iterator[Run]:
    """Yield the runs that a worker has found changed, or that were woken since, after a position."""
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
    """Yield a column's distinct values in order, with one index lookup for each."""
    sql = f"SELECT min({column}) FROM flow_runs WHERE {condition} AND {column} > ?"
    value = ""
    while value := tx.execute(sql, (*values, value))[0][0]:
        yield value


def _update(tx: Tables, changes: str, values: Sequence[object] = (), *, where: str = "") -> None:
    sql = f"UPDATE flow_runs SET {changes}, updated_at = ? WHERE id = ? {where}"
    tx.execute(sql, (*values, tx.record.at, run_of(tx.record.stream)))


_READY = f"status = 'pending', reason = '', due_at = {NOW}, outcome_version = NULL"
_OUT_OF_LINE = "due_at = NULL, fair_key = NULL, place = position"


@PROJECTION.on(e.RunStarted)
def _start(tx: Tables, event: e.RunStarted) -> None:
    record = tx.record
    tx.execute(
        f"INSERT INTO flow_runs VALUES (?, ?, 'pending', '', ?, ?, 0, ?, 1, NULL, ?, NULL, 0, {NOW}, ?, "
        "0, 0, ?, 0, 0, NULL, ?, ?, ?, 0, ?, ?, ?)",
        (
            *(run_of(record.stream), event.flow, event.parent, event.pool, event.flow),
            *(event.input_digest, event.deadline, record.position, record.at, record.at, event.priority),
            msgspec.json.encode(event.labels).decode() if event.labels else None,
            *(event.fair_key or None, event.place or record.position),
        ),
    )


@PROJECTION.on(e.RunLabelled)
def _label(tx: Tables, event: e.RunLabelled) -> None:
    run = run_of(tx.record.stream)
    for (had,) in tx.execute("SELECT labels FROM flow_runs WHERE id = ?", (run,)):
        labels = msgspec.json.encode(msgspec.json.decode(had or "{}") | event.labels).decode()
        tx.execute("UPDATE flow_runs SET labels = ? WHERE id = ?", (labels, run))


@PROJECTION.on(e.RunPlanned)
def _plan(tx: Tables, event: e.RunPlanned) -> None:
    _update(tx, "plan = ?", (event.digest,))
    if any(node.kind == "undo" for node in event.outline):
        _update(tx, "undoes = 1")


@PROJECTION.on(e.UndoArmed, e.ChildLinked)
def _arm(tx: Tables, event: Any) -> None:
    if isinstance(event, e.UndoArmed) or event.has_undo:
        _update(tx, "undoes = 1", where="AND undoes = 0")


@PROJECTION.on(e.RoundStarted)
def _next_round(tx: Tables, event: e.RoundStarted) -> None:
    changes = "round = ?, round_flow = ?, round_version = ?, plan = NULL"
    _update(tx, changes, (event.round, event.flow, tx.record.version))


@PROJECTION.on(e.RunClaimed)
def _claim(tx: Tables, event: e.RunClaimed) -> None:
    changes = f"status = 'running', reason = '', owner = ?, epoch = ?, {_OUT_OF_LINE}, outcome_version = NULL"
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
        _update(tx, "cancelling = 0, failed_items = 0, deadline = ?", (event.deadline,))
    _update(tx, f"{_READY}, resumed = ?", (tx.record.position,), where="AND owner IS NULL")


_ENDINGS: dict[type[Event], str] = {
    e.RunCompleted: "completed",
    e.RunFailed: "failed",
    e.RunCancelled: "cancelled",
}


@PROJECTION.on(e.RunCompleted, e.RunFailed, e.RunCancelled)
def _end(tx: Tables, event: Event) -> None:
    changes = f"status = ?, reason = '', owner = NULL, {_OUT_OF_LINE}, outcome_version = ?"
    _update(tx, changes, (_ENDINGS[type(event)], tx.record.version))
    if isinstance(event, e.RunCompleted) and event.failed_items:
        _update(tx, "failed_items = ?", (event.failed_items,))
