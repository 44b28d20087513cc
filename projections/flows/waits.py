"""Which step waits on which topic.

Most steps wait on none. So that their settlements touch no table, a step that has a row here gives
it up with an event of its own, `StepReleased`.
"""

from collections.abc import Iterator
from typing import Any

from journal import Tables, Transaction
from projections.flows import events as e
from projections.flows.events import run_of
from projections.flows.projection import PROJECTION


def waiting_on(tx: Transaction, topic: str) -> list[tuple[str, str, bool]]:
    """Return the run and step of each wait on a topic, and whether it has been woken already."""
    rows = tx.execute("SELECT run, step, woken FROM flow_waits WHERE topic = ? ORDER BY run, step", (topic,))
    return [(run, step, bool(woken)) for run, step, woken in rows]


def longest_waiting(tx: Transaction, topic: str) -> str | None:
    """Return the step that first waited on a topic, of those that have not been woken."""
    sql = "SELECT step FROM flow_waits WHERE topic = ? AND woken = 0 ORDER BY position LIMIT 1"
    return next((step for (step,) in tx.execute(sql, (topic,))), None)


def topics_of(tx: Transaction, run: str) -> Iterator[str]:
    """Yield the topic of each of a run's waits."""
    sql = "SELECT step, topic FROM flow_waits WHERE run = ? AND step > ? ORDER BY step LIMIT 16"
    step = ""
    while rows := tx.execute(sql, (run, step)):
        yield from (topic for _, topic in rows)
        step = rows[-1][0]


def has_dependents(tx: Transaction, run: str, topic: str) -> bool:
    """Return whether a run has awaited children, a step waits on its topic, or it has to do with a limit.

    Most runs end with none of these, and so with this one query.
    """
    sql = (
        "SELECT 1 WHERE EXISTS (SELECT 1 FROM flow_links WHERE parent = ? AND awaited = 1) "
        "OR EXISTS (SELECT 1 FROM flow_waits WHERE topic = ?) "
        "OR EXISTS (SELECT 1 FROM flow_slots WHERE run = ?)"
    )
    return bool(tx.execute(sql, (run, topic, run)))


@PROJECTION.on(e.StepWaiting)
def _wait(tx: Tables, event: e.StepWaiting) -> None:
    if event.topic is not None:
        tx.execute(
            "INSERT INTO flow_waits VALUES (?, ?, ?, 0, ?) "
            "ON CONFLICT (run, step) DO UPDATE SET topic = excluded.topic, woken = 0",
            (run_of(tx.record.stream), event.step, event.topic, tx.record.position),
        )


@PROJECTION.on(e.StepWoken)
def _wake(tx: Tables, event: e.StepWoken) -> None:
    tx.execute(
        "UPDATE flow_waits SET woken = 1 WHERE run = ? AND step = ?", (run_of(tx.record.stream), event.step)
    )


@PROJECTION.on(e.StepReleased, e.StepAbandoned)
def _release(tx: Tables, event: Any) -> None:
    _remove(tx, event.step)


@PROJECTION.on(e.RunResumed)
def _forget(tx: Tables, event: e.RunResumed) -> None:
    for step in event.forgotten:
        _remove(tx, step)


@PROJECTION.on(e.RoundStarted, e.RunUnwinding, e.RunCompleted, e.RunFailed, e.RunCancelled)
def _end_round(tx: Tables, event: object) -> None:
    tx.execute("DELETE FROM flow_waits WHERE run = ?", (run_of(tx.record.stream),))


def _remove(tx: Tables, step: str) -> None:
    tx.execute("DELETE FROM flow_waits WHERE run = ? AND step = ?", (run_of(tx.record.stream), step))
