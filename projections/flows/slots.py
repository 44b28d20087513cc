"""The lines for shared limits: who holds a slot, and who waits for one.

A line has a row for each holder and each waiter, which is a step or a whole run. Its first waiter has a
`due_at` whenever the holders leave room. So finding the lines to serve costs nothing for those that are full.
Where a query adds zero to a column, as in `granted + 0`, that keeps the planner off the wrong index.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from journal import Tables, Transaction
from journal.core.store import Row
from projections.flows import events as e
from projections.flows.events import WHOLE_RUN, run_of
from projections.flows.projection import PROJECTION

_LINE = "name, limit_key, is_rate"
_IN_LINE = "name = ? AND limit_key = ? AND is_rate = ?"
_SELECT = f"SELECT {_LINE}, run, step, granted, capacity, period, not_before, due_at FROM flow_slots"


class Line(NamedTuple):
    """One limit of an action or a flow, for one key."""

    name: str
    key: str
    is_rate: bool

    @classmethod
    def of(cls, quota: e.Quota) -> "Line":
        return cls(quota.name, quota.key, quota.period > 0)

    @property
    def reason(self) -> str:
        """What a step or a run that is in this line waits for."""
        return "rate" if self.is_rate else "concurrency"

    def __str__(self) -> str:
        return f"the {self.reason} limit of {self.name}" + (f" for {self.key!r}" if self.key else "")


class Slot(NamedTuple):
    """A place in a line. That of a rate is held from its grant until the start that it allows."""

    line: Line
    run: str
    step: str
    is_held: bool
    capacity: int
    period: int
    not_before: int
    due_at: int | None


def asked_by(tx: Transaction, run: str, step: str) -> list[Slot]:
    """Return the slots that a step, or a whole run, holds or waits for."""
    return _slots(tx.execute(f"{_SELECT} WHERE run = ? AND step = ?", (run, step)))


def steps_of(tx: Transaction, run: str) -> list[str]:
    """Return whatever of a run holds a slot or waits for one."""
    return [step for (step,) in tx.execute("SELECT DISTINCT step FROM flow_slots WHERE run = ?", (run,))]


def has_steps_in_line(tx: Transaction, run: str) -> bool:
    return bool(tx.execute("SELECT 1 FROM flow_slots WHERE run = ? AND step > ? LIMIT 1", (run, WHOLE_RUN)))


def waiters(tx: Transaction | Tables, line: Line, most: int) -> list[Slot]:
    """Return the front of a line: the highest priority first, and among equals whoever asked first."""
    sql = f"{_SELECT} WHERE granted = 0 AND {_IN_LINE} ORDER BY priority DESC, position LIMIT ?"
    return _slots(tx.execute(sql, (*_values(line), most)))


def holders(tx: Transaction, line: Line, most: int) -> list[str]:
    """Return the runs that hold a line's slots."""
    sql = f"SELECT run FROM flow_slots WHERE granted = 1 AND {_IN_LINE} ORDER BY priority DESC, position"
    return [run for (run,) in tx.execute(f"{sql} LIMIT ?", (*_values(line), most))]


def count_held(tx: Transaction | Tables, line: Line) -> int:
    sql = f"SELECT count(*) FROM flow_slots WHERE granted = 1 AND {_IN_LINE}"
    return int(tx.execute(sql, _values(line))[0][0])


def count_waiting(tx: Transaction) -> dict[Line, int]:
    """Return the length of each line that has waiters."""
    sql = f"SELECT {_LINE}, count(*) FROM flow_slots WHERE granted = 0 GROUP BY {_LINE} ORDER BY {_LINE}"
    return {_line(row): row[3] for row in tx.execute(sql)}


def due(tx: Transaction) -> list[Slot]:
    """Return the first waiter of each line that may have room by now."""
    return _slots(tx.execute(f"{_SELECT} WHERE due_at <= ? ORDER BY due_at", (max(tx.now, 0),)))


def next_due(tx: Transaction) -> int | None:
    """Return when a rate that is used up next has room for a waiter."""
    at: int | None = tx.execute("SELECT min(due_at) FROM flow_slots WHERE due_at > ?", (tx.now,))[0][0]
    return at


def unclaimed_holders(tx: Transaction) -> list[tuple[str, str, str, str]]:
    """Return the run, step, pool and flow of each step that holds a wanted slot, and waits for a worker."""
    return tx.execute(
        "SELECT DISTINCT run, step, pool, round_flow FROM flow_slots AS held CROSS JOIN flow_runs "
        "WHERE granted = 1 AND step <> '' AND id = run AND status || '' = 'pending' AND EXISTS ("
        "SELECT 1 FROM flow_slots WHERE granted = 0 "
        "AND name = held.name AND limit_key = held.limit_key AND is_rate = held.is_rate)"
    )


def _line(row: Row) -> Line:
    return Line(row[0], row[1], bool(row[2]))


def _values(line: Line) -> tuple[str, str, int]:
    return line.name, line.key, int(line.is_rate)


def _slots(rows: Iterable[Row]) -> list[Slot]:
    return [Slot(_line(row), row[3], row[4], bool(row[5]), *row[6:]) for row in rows]


def _mark_first(tx: Tables, line: Line) -> None:
    """Give the first waiter its `due_at`. The second loses its own, if it has just been overtaken."""
    for place, slot in enumerate(waiters(tx, line, 2)):
        due_at = slot.not_before if place == 0 and count_held(tx, line) < slot.capacity else None
        if due_at != slot.due_at:
            sql = "UPDATE flow_slots SET due_at = ? WHERE run = ? AND step = ? AND is_rate = ?"
            tx.execute(sql, (due_at, slot.run, slot.step, int(line.is_rate)))


def _change(tx: Tables, sql: str, *values: object) -> None:
    """Run a statement on this run's rows, by adding `AND run = ?`, and update the lines that it changes."""
    rows = tx.execute(f"{sql} AND run = ? RETURNING {_LINE}", (*values, run_of(tx.record.stream)))
    for line in set(map(_line, rows)):
        _mark_first(tx, line)


@PROJECTION.on(e.SlotRequested)
def _request(tx: Tables, event: e.SlotRequested) -> None:
    line, record = Line(event.limit, event.key, event.period > 0), tx.record
    place = (event.capacity, event.period, event.priority, record.position)
    tx.execute(
        "INSERT INTO flow_slots VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0, 0, NULL)",
        (run_of(record.stream), event.step, *_values(line), *place),
    )
    _mark_first(tx, line)


@PROJECTION.on(e.SlotGranted)
def _grant(tx: Tables, event: e.SlotGranted) -> None:
    _change(
        tx, "UPDATE flow_slots SET granted = 1, due_at = NULL WHERE step = ? AND granted + 0 = 0", event.step
    )


@PROJECTION.on(e.SlotDelayed)
def _delay(tx: Tables, event: e.SlotDelayed) -> None:
    _change(
        tx, "UPDATE flow_slots SET not_before = ? WHERE step = ? AND is_rate = 1", event.until, event.step
    )


@PROJECTION.on(e.SlotSpent)
def _spend(tx: Tables, event: e.SlotSpent) -> None:
    _change(tx, "DELETE FROM flow_slots WHERE step = ? AND is_rate = 1", event.step)


@PROJECTION.on(e.StepReleased, e.StepAbandoned, e.RunResumed)
def _release(tx: Tables, event: Any) -> None:
    for step in event.forgotten if isinstance(event, e.RunResumed) else [event.step]:
        _change(tx, "DELETE FROM flow_slots WHERE step = ?", step)


@PROJECTION.on(e.RunParked)
def _park(tx: Tables, event: e.RunParked) -> None:
    # No step of a parked run is running, so only those that are in line keep anything.
    if event.status is e.Status.PLAN_CHANGED or event.error:
        _end_round(tx, event)  # It cannot go on, so they leave too.
        return
    in_line = "SELECT 1 FROM flow_slots AS own WHERE run = flow_slots.run AND step = flow_slots.step"
    sql = f"DELETE FROM flow_slots WHERE step > ? AND NOT EXISTS ({in_line} AND granted + 0 = 0)"
    _change(tx, sql, WHOLE_RUN)


@PROJECTION.on(e.RoundStarted, e.RunUnwinding)
def _end_round(tx: Tables, event: object) -> None:
    _change(tx, "DELETE FROM flow_slots WHERE step > ?", WHOLE_RUN)


@PROJECTION.on(*e.ENDINGS)
def _end(tx: Tables, event: object) -> None:
    # Only 0.1.0 has left anything by now. A run releases its slots first, so that most endings read nothing.
    tx.execute("DELETE FROM flow_slots WHERE run = ?", (run_of(tx.record.stream),))
