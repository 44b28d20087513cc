"""Schedules, and those of their times that wait for a run or have an open one.

A schedule's runs are known by their ids, `NAME@TIME`. So one that is retried counts as open again, and no
other run costs these tables a statement.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from journal import Event, Tables, Transaction
from projections.flows import events as e
from projections.flows.events import Missed, Overlap, QueuedBy, run_of
from projections.flows.projection import PROJECTION

_PREFIX = "schedule/"
_RUN_ID = re.compile(r"(.+)@\d{4}-\d\d-\d\dT[-+:.\d]+")


class StoredSchedule(NamedTuple):
    """A schedule, without its code."""

    name: str
    cron: str
    tz: str
    through: int
    flow: str
    overlap: Overlap
    missed: Missed
    paused_at: int | None
    concurrency: int
    """How many runs of its backfills may be open at once."""
    last_run: str | None
    skipped: int
    skip_version: int | None


class Time(NamedTuple):
    """One time of a schedule, and the id of its run."""

    at: int
    run: str


_SELECT = f"SELECT {', '.join(StoredSchedule._fields)} FROM flow_schedules"
_IN_LINE = "FROM flow_schedule_times WHERE name = ? AND started = ? AND queued_by = ?"


def stream_of(name: str) -> str:
    """Return the name of a schedule's stream."""
    return _PREFIX + name


def find(tx: Transaction, name: str) -> StoredSchedule | None:
    """Return a schedule, if any worker has ever had it."""
    rows = tx.execute(f"{_SELECT} WHERE name = ?", (name,))
    return StoredSchedule(*rows[0]) if rows else None


def every(tx: Transaction) -> list[StoredSchedule]:
    """Return all schedules, by name."""
    return [StoredSchedule(*row) for row in tx.execute(f"{_SELECT} ORDER BY name")]


def changed_after(tx: Transaction, position: int) -> list[str]:
    """Return the names of the schedules whose streams have grown since a position."""
    return [name for (name,) in tx.execute("SELECT name FROM flow_schedules WHERE position > ?", (position,))]


def waiting(tx: Transaction, name: str, kinds: Iterable[QueuedBy], limit: int) -> list[Time]:
    """Return the earliest times that wait for their runs."""
    return _times(tx, name, 0, kinds, limit)


def open_runs(tx: Transaction, name: str, kinds: Iterable[QueuedBy], limit: int) -> list[str]:
    """Return the ids of runs that have started and not ended."""
    return [time.run for time in _times(tx, name, 1, kinds, limit)]


def count_waiting(tx: Transaction, name: str, kinds: Iterable[QueuedBy]) -> int:
    """Return how many times wait for their runs."""
    return sum(tx.execute(f"SELECT count(*) {_IN_LINE}", (name, 0, kind))[0][0] for kind in kinds)


def is_waiting(tx: Transaction, run: str) -> bool:
    """Return whether a schedule has queued a run with this id, and has yet to start it."""
    return bool(tx.execute("SELECT 1 FROM flow_schedule_times WHERE run = ? AND started = 0", (run,)))


def is_taken(tx: Transaction, run: str) -> bool:
    """Return whether the time with this id waits, or has had its run, even one that was pruned since."""
    sql = (
        "SELECT 1 WHERE EXISTS (SELECT 1 FROM flow_schedule_times WHERE run = ?) "
        "OR EXISTS (SELECT 1 FROM flow_runs WHERE id = ?) "
        "OR EXISTS (SELECT 1 FROM flow_tombstones WHERE id = ?)"
    )
    return bool(tx.execute(sql, (run, run, run)))


def last_skip(tx: Transaction, schedule: StoredSchedule) -> e.ScheduleSkipped | None:
    """Return the latest record of times that got no run."""
    record = tx.event(stream_of(schedule.name), schedule.skip_version or 0)
    return record.event if record and isinstance(record.event, e.ScheduleSkipped) else None


def _times(tx: Transaction, name: str, started: int, kinds: Iterable[QueuedBy], limit: int) -> list[Time]:
    sql = f"SELECT due_at, run {_IN_LINE} ORDER BY due_at LIMIT ?"
    rows = (row for kind in kinds for row in tx.execute(sql, (name, started, kind, limit)))
    return sorted(Time(*row) for row in rows)[:limit]


def _name(tx: Tables) -> str:
    return tx.record.stream.removeprefix(_PREFIX)


def _update(tx: Tables, changes: str, values: Sequence[object] = ()) -> None:
    sql = f"UPDATE flow_schedules SET {changes}, position = ? WHERE name = ?"
    tx.execute(sql, (*values, tx.record.position, _name(tx)))


@PROJECTION.on(e.ScheduleAdvanced)
def _advance(tx: Tables, event: e.ScheduleAdvanced) -> None:
    tx.execute(
        "INSERT INTO flow_schedules VALUES (?, ?, ?, ?, '', 'allow', 'latest', NULL, 1, NULL, 0, NULL, ?) "
        "ON CONFLICT (name) DO UPDATE SET cron = excluded.cron, tz = excluded.tz, "
        "through = excluded.through, position = excluded.position",
        (_name(tx), event.cron, event.tz, event.through, tx.record.position),
    )


@PROJECTION.on(e.ScheduleDeclared)
def _declare(tx: Tables, event: e.ScheduleDeclared) -> None:
    _update(tx, "flow = ?, overlap = ?, missed = ?", (event.flow, event.overlap, event.missed))


@PROJECTION.on(e.SchedulePaused, e.ScheduleResumed)
def _pause_or_resume(tx: Tables, event: Event) -> None:
    _update(tx, "paused_at = ?", (tx.record.at if isinstance(event, e.SchedulePaused) else None,))


@PROJECTION.on(e.ScheduleQueued)
def _queue(tx: Tables, event: e.ScheduleQueued) -> None:
    _update(tx, "concurrency = coalesce(?, concurrency)", (event.concurrency,))
    for run, at in event.times.items():
        tx.execute(
            "INSERT INTO flow_schedule_times VALUES (?, ?, 0, ?, ?) ON CONFLICT (run) DO NOTHING",
            (run, _name(tx), event.by, at),
        )


@PROJECTION.on(e.ScheduleFired)
def _fire(tx: Tables, event: e.ScheduleFired) -> None:
    _update(tx, "last_run = ?", (event.run,))


@PROJECTION.on(e.ScheduleSkipped)
def _skip(tx: Tables, event: e.ScheduleSkipped) -> None:
    _update(tx, "skipped = skipped + ?, skip_version = ?", (event.count, tx.record.version))
    for run in event.queued:
        tx.execute("DELETE FROM flow_schedule_times WHERE run = ?", (run,))


@PROJECTION.on(e.BackfillCancelled)
def _cancel_backfill(tx: Tables, event: e.BackfillCancelled) -> None:
    tx.execute(f"DELETE {_IN_LINE}", (_name(tx), 0, "backfill"))


@PROJECTION.on(e.RunStarted, e.RunResumed)
def _open(tx: Tables, event: Event) -> None:
    if "@" in tx.record.stream and (id := _RUN_ID.fullmatch(run_of(tx.record.stream))):
        tx.execute(
            "INSERT INTO flow_schedule_times VALUES (?, ?, 1, 'clock', ?) "
            "ON CONFLICT (run) DO UPDATE SET started = 1",
            (id[0], id[1], tx.record.at),
        )


@PROJECTION.on(*e.ENDINGS)
def _end(tx: Tables, event: Event) -> None:
    if "@" in tx.record.stream:
        tx.execute("DELETE FROM flow_schedule_times WHERE run = ?", (run_of(tx.record.stream),))
