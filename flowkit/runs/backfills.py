"""Backfills: runs for a schedule's past times. They are queued in one commit, and workers do the rest."""

from dataclasses import dataclass
from itertools import islice, takewhile

from flowkit.errors import Refused
from flowkit.runs.schedules import existing, timetable_of
from flowkit.runs.timetable import Timetable
from flowkit.runs.topics import SCHEDULES, SETTLED
from flowkit.values.numbers import checked_count
from journal import Journal, WriteTransaction
from journal.common.times import Moment, milliseconds_at
from projections.flows import schedules
from projections.flows.events import BackfillCancelled, ScheduleQueued
from projections.flows.schedules import Time, stream_of

MAX_BACKFILL_TIMES = 10_000


@dataclass(frozen=True)
class Backfill:
    """The ids of the runs for a range's times, each list in order."""

    queued: list[str]
    existing: list[str]
    """Those that were waiting already, or have had their run, however it ended."""


def backfill(
    journal: Journal, name: str, start: Moment, end: Moment, *, concurrency: int, dry_run: bool
) -> Backfill:
    """Queue the times of a range that have had no run."""
    concurrency = checked_count(concurrency, "concurrency")
    with journal.read() as tx:
        timetable, now = timetable_of(existing(tx, name)), tx.now
    times = _times_between(timetable, start, end, now)
    with journal.read() if dry_run else journal.write() as tx:
        new = {each.run: each.at for each in times if not schedules.is_taken(tx, each.run)}
        if isinstance(tx, WriteTransaction) and (new or existing(tx, name).concurrency != concurrency):
            tx.append(stream_of(name), ScheduleQueued(new, "backfill", concurrency))
            tx.ring(SCHEDULES)
    return Backfill(list(new), [each.run for each in times if each.run not in new])


def cancel(tx: WriteTransaction, name: str, by: str) -> int:
    """Drop the times of backfills that have yet to start, and count them."""
    if count := schedules.count_waiting(tx, existing(tx, name).name, ("backfill",)):
        tx.append(stream_of(name), BackfillCancelled(by))
        tx.ring(SETTLED)
    return count


def _times_between(timetable: Timetable, start: Moment, end: Moment, now: int) -> list[Time]:
    first, last = _instant(start, timetable, now, is_end=False), _instant(end, timetable, now, is_end=True)
    shown = " to ".join(timetable.moment(at).isoformat(" ", "seconds") for at in (first, last))
    if first > last:
        raise _invalid(f"the range {shown} ends before it starts: give the earlier time first")
    if first > now:
        raise _invalid(f"the range {shown} is in the future: a backfill is for times that have passed")
    passed = takewhile(lambda at: at <= min(last, now), timetable.after(first - 1))
    times = list(islice(passed, MAX_BACKFILL_TIMES + 1))
    if not times:
        raise _invalid(f"no time of {timetable.cron!r} has passed in the range {shown}: widen it")
    if len(times) > MAX_BACKFILL_TIMES:
        fits = timetable.moment(times[-2]).isoformat()
        raise _invalid(
            f"the range {shown} holds more than {MAX_BACKFILL_TIMES:,} times: "
            f"backfill it in parts, the first up to {fits}"
        )
    return list(map(timetable.time, times))


def _instant(moment: Moment, timetable: Timetable, now: int, *, is_end: bool) -> int:
    try:
        return milliseconds_at(moment, now, timetable.zone, latest=is_end)
    except ValueError as error:
        raise _invalid(f"{'end' if is_end else 'start'}: {error}") from None


def _invalid(message: str) -> Refused:
    return Refused("invalid_range", message)
