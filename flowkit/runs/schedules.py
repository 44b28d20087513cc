"""Listing, pausing, resuming and triggering schedules. None of this needs their code, or a worker."""

from dataclasses import dataclass

from flowkit.errors import Refused
from flowkit.runs.changes import join_names
from flowkit.runs.timetable import Timetable
from flowkit.runs.topics import SCHEDULES
from journal import Transaction, WriteTransaction
from journal.common.terminal import one_line
from projections.flows import events as e
from projections.flows import schedules
from projections.flows.schedules import StoredSchedule, stream_of

_OPEN_RUNS_SHOWN = 100


@dataclass(frozen=True)
class SkippedTimes:
    """Times of a schedule, from `first` to `last`, that got no run."""

    first: int
    last: int
    reason: e.SkipReason
    detail: str


@dataclass(frozen=True)
class ScheduleView:
    """Where a schedule stands."""

    name: str
    flow: str
    cron: str
    tz: str
    overlap: e.Overlap
    missed: e.Missed
    paused: bool
    next_at: int | None
    """Its next time, unless it is paused. One in the past means that no worker has the schedule."""
    last_run: str | None
    open_runs: list[str]
    """The ids of the first hundred of its runs that have not ended."""
    waiting: int
    """How many times have come or were triggered, and have yet to start."""
    backfilling: int
    """How many times of backfills have yet to start."""
    skipped: int
    """How many times have got no run, not counting those of pauses."""
    last_skip: SkippedTimes | None


def existing(tx: Transaction, name: str) -> StoredSchedule:
    """Return a schedule, or refuse its name."""
    if isinstance(name, str) and name.isprintable() and (found := schedules.find(tx, name)):
        return found
    known = join_names([repr(each.name) for each in schedules.every(tx)])
    hint = f"there is {known}" if known else "a worker that calls `engine.schedule(...)` makes one"
    raise Refused("unknown_schedule", f"there is no schedule named {one_line(repr(name), 80)}: {hint}")


def timetable_of(schedule: StoredSchedule) -> Timetable:
    return Timetable(schedule.name, schedule.cron, schedule.tz)


def listed(tx: Transaction) -> list[ScheduleView]:
    return [describe(tx, schedule) for schedule in schedules.every(tx)]


def describe(tx: Transaction, schedule: StoredSchedule) -> ScheduleView:
    name, is_paused, skip = schedule.name, schedule.paused_at is not None, schedules.last_skip(tx, schedule)
    return ScheduleView(
        name=name,
        flow=schedule.flow,
        cron=schedule.cron,
        tz=schedule.tz,
        overlap=schedule.overlap,
        missed=schedule.missed,
        paused=is_paused,
        next_at=None
        if is_paused
        else next(timetable_of(schedule).after(min(schedule.through, tx.now)), None),
        last_run=schedule.last_run,
        open_runs=schedules.open_runs(tx, name, ("clock", "trigger", "backfill"), _OPEN_RUNS_SHOWN),
        waiting=schedules.count_waiting(tx, name, ("clock", "trigger")),
        backfilling=schedules.count_waiting(tx, name, ("backfill",)),
        skipped=schedule.skipped,
        last_skip=None if skip is None else SkippedTimes(skip.first, skip.last, skip.reason, skip.detail),
    )


def pause(tx: WriteTransaction, name: str, by: str) -> bool:
    """Stop a schedule's clock. Return false if it was paused already."""
    if existing(tx, name).paused_at is not None:
        return False
    tx.append(stream_of(name), e.SchedulePaused(by))
    return True


def resume(tx: WriteTransaction, name: str, by: str) -> bool:
    """Have a schedule count from now. Return false if it was not paused."""
    if (schedule := existing(tx, name)).paused_at is None:
        return False
    tx.append(stream_of(name), e.ScheduleResumed(by), e.ScheduleAdvanced(schedule.cron, schedule.tz, tx.now))
    tx.ring(SCHEDULES)
    return True


def trigger(tx: WriteTransaction, name: str, by: str) -> str:
    """Queue one more run, for the present time, and return its id."""
    timetable, at = timetable_of(existing(tx, name)), tx.now
    # A whole second may be one of the schedule's own times, whose id this must not use up.
    while at % 1000 == 0 or schedules.is_taken(tx, timetable.time(at).run):
        at += 1
    id = timetable.time(at).run
    tx.append(stream_of(name), e.ScheduleQueued({id: at}, "trigger", asked_by=by))
    tx.ring(SCHEDULES)
    return id
