"""Which step waits on which topic, and which holds or wants a slot of a shared limit.

Most steps do neither. So that their settlements touch no table, a step that has a row here gives
it up with an event of its own, `StepReleased`.
"""

from collections.abc import Iterator
from typing import Any

from journal import Tables, Transaction
from projections.flows import events as e
from projections.flows.events import run_of
from projections.flows.projection import PROJECTION

KEPT_SLOTS = "kept_slot"
"""The kind of lease by which a thread keeps a slot after its step has ended. Its note names the limit."""


def waiting_on(tx: Transaction, topic: str) -> list[tuple[str, str, bool]]:
    """Return the run and step of each wait on a topic, and whether it has been woken already."""
    rows = tx.execute("SELECT run, step, woken FROM flow_waits WHERE topic = ? ORDER BY run, step", (topic,))
    return [(run, step, bool(woken)) for run, step, woken in rows]


def topics_of(tx: Transaction, run: str) -> Iterator[str]:
    """Yield the topic of each of a run's waits."""
    sql = "SELECT step, topic FROM flow_waits WHERE run = ? AND step > ? ORDER BY step LIMIT 16"
    step = ""
    while rows := tx.execute(sql, (run, step)):
        yield from (topic for _, topic in rows)
        step = rows[-1][0]


def concerns_others(tx: Transaction, run: str, topic: str) -> bool:
    """Return whether a run has awaited children, a step waits on its topic, or any is in line for a slot.

    Most runs end with none of these, and so with this one query.
    """
    sql = (
        "SELECT 1 WHERE EXISTS (SELECT 1 FROM flow_links WHERE parent = ? AND awaited = 1) "
        "OR EXISTS (SELECT 1 FROM flow_waits WHERE topic = ?) "
        "OR EXISTS (SELECT 1 FROM flow_slots WHERE granted = 0)"
    )
    return bool(tx.execute(sql, (run, topic)))


def holds_slot(tx: Transaction, run: str, step: str) -> bool | None:
    """Return whether a step has been granted its slot, or nothing if it has not asked."""
    rows = tx.execute("SELECT granted FROM flow_slots WHERE run = ? AND step = ?", (run, step))
    return bool(rows[0][0]) if rows else None


def is_in_line(tx: Transaction, run: str) -> bool:
    """Return whether any step of a run waits for a slot."""
    return bool(tx.execute("SELECT 1 FROM flow_slots WHERE run = ? LIMIT 1", (run,)))


def unclaimed_holders(tx: Transaction, limit: str) -> list[tuple[str, str, str, str]]:
    """Return the run, step, pool and flow for each slot that is granted to a run with no worker."""
    return tx.execute(
        "SELECT run, step, pool, round_flow FROM flow_slots JOIN flow_runs ON flow_runs.id = run "
        "WHERE granted = 1 AND name = ? AND owner IS NULL",
        (limit,),
    )


def contended_limits(tx: Transaction) -> Iterator[str]:
    """Yield the name of each limit that has steps in line."""
    sql = "SELECT min(name) FROM flow_slots WHERE granted = 0 AND name > ?"
    name = ""
    while name := tx.execute(sql, (name,))[0][0]:
        yield name


def next_in_line(tx: Transaction, limit: str) -> tuple[str, str] | None:
    """Return the run and step whose turn it is, if the limit has room for it."""
    sql = (
        "SELECT run, step, capacity FROM flow_slots WHERE granted = 0 AND name = ? ORDER BY position LIMIT 1"
    )
    for run, step, capacity in tx.execute(sql, (limit,)):
        [(held,)] = tx.execute("SELECT count(*) FROM flow_slots WHERE granted = 1 AND name = ?", (limit,))
        if (
            held < capacity
            and held + sum(each.note == limit for each in tx.leases(KEPT_SLOTS).all()) < capacity
        ):
            return run, step
    return None


@PROJECTION.on(e.StepWaiting)
def _wait(tx: Tables, event: e.StepWaiting) -> None:
    if event.topic is not None:
        tx.execute(
            "INSERT INTO flow_waits VALUES (?, ?, ?, 0) "
            "ON CONFLICT (run, step) DO UPDATE SET topic = excluded.topic, woken = 0",
            (run_of(tx.record.stream), event.step, event.topic),
        )


@PROJECTION.on(e.StepWoken)
def _wake(tx: Tables, event: e.StepWoken) -> None:
    tx.execute(
        "UPDATE flow_waits SET woken = 1 WHERE run = ? AND step = ?", (run_of(tx.record.stream), event.step)
    )


@PROJECTION.on(e.SlotRequested)
def _request_slot(tx: Tables, event: e.SlotRequested) -> None:
    tx.execute(
        "INSERT INTO flow_slots VALUES (?, ?, ?, ?, 0, ?)",
        (run_of(tx.record.stream), event.step, event.limit, event.capacity, tx.record.position),
    )


@PROJECTION.on(e.SlotGranted)
def _grant_slot(tx: Tables, event: e.SlotGranted) -> None:
    tx.execute(
        "UPDATE flow_slots SET granted = 1 WHERE run = ? AND step = ?", (run_of(tx.record.stream), event.step)
    )


@PROJECTION.on(e.StepReleased, e.StepAbandoned)
def _release(tx: Tables, event: Any) -> None:
    _remove(tx, event.step)


@PROJECTION.on(e.RunResumed)
def _forget(tx: Tables, event: e.RunResumed) -> None:
    for step in event.forgotten:
        _remove(tx, step)


@PROJECTION.on(e.RunParked)
def _park(tx: Tables, event: e.RunParked) -> None:
    # Nothing of a parked run is running. A run that cannot go on also leaves the line.
    stays_in_line = "AND granted = 1" if event.status is not e.Status.PLAN_CHANGED and not event.error else ""
    tx.execute(f"DELETE FROM flow_slots WHERE run = ? {stays_in_line}", (run_of(tx.record.stream),))


@PROJECTION.on(e.RoundStarted, e.RunUnwinding, e.RunCompleted, e.RunFailed, e.RunCancelled)
def _end_round(tx: Tables, event: object) -> None:
    run = (run_of(tx.record.stream),)
    tx.execute("DELETE FROM flow_waits WHERE run = ?", run)
    tx.execute("DELETE FROM flow_slots WHERE run = ?", run)


def _remove(tx: Tables, step: str) -> None:
    address = (run_of(tx.record.stream), step)
    tx.execute("DELETE FROM flow_waits WHERE run = ? AND step = ?", address)
    tx.execute("DELETE FROM flow_slots WHERE run = ? AND step = ?", address)
