"""Which of a schedule's waiting times may start, given the runs that it has open.

Under every policy but `allow`, a time starts only when the schedule has no open run, be that parked, stuck
or unwinding. A backfill's runs overlap only one another, and let the schedule's own times go first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from flowkit.runs.lookup import existing
from flowkit.runs.views import stuck_runs
from journal import Transaction
from projections.flows import Run, Status, links, runs, schedules
from projections.flows.events import QueuedBy
from projections.flows.schedules import StoredSchedule, Time

TIMES_PER_COMMIT = 500

_OWN: tuple[QueuedBy, ...] = ("clock", "trigger")
_BACKFILL: tuple[QueuedBy, ...] = ("backfill",)


class OverlapDecision(NamedTuple):
    """What to do about a schedule's waiting times now."""

    start: Sequence[Time] = ()
    drop: Sequence[Time] = ()
    """Times whose place a later one has taken."""
    cancel: Sequence[str] = ()


def decide_overlap(tx: Transaction, schedule: StoredSchedule) -> OverlapDecision | None:
    """Return what may be done now, which may be nothing yet. Return None if no time waits."""
    name = schedule.name
    own = schedules.waiting(tx, name, _OWN if schedule.paused_at is None else ("trigger",), TIMES_PER_COMMIT)
    past = schedules.waiting(tx, name, _BACKFILL, min(schedule.concurrency, TIMES_PER_COMMIT))
    if not (own or past):
        return None
    backfilling = len(schedules.open_runs(tx, name, _BACKFILL, schedule.concurrency))
    past = past[: schedule.concurrency - backfilling]
    if schedule.overlap == "allow":
        return OverlapDecision(start=own + past)
    if schedule.overlap == "cancel" and own:
        earlier = (existing(tx, id) for id in schedules.open_runs(tx, name, _OWN, TIMES_PER_COMMIT))
        decision = OverlapDecision(drop=own[:-1], cancel=[run.id for run in earlier if _may_cancel(tx, run)])
        if any(decision):
            return decision
    ready = ([] if backfilling else own[:1]) if own else past
    return OverlapDecision(start=ready if ready and not blocking_run(tx, schedule) else ())


def blocking_run(tx: Transaction, schedule: StoredSchedule) -> str | None:
    """Return an open run that is no backfill's, or a child that has yet to stop after the last one ended."""
    for id in schedules.open_runs(tx, schedule.name, _OWN, 1):
        return id
    pending = [schedule.last_run] if schedule.last_run else []
    while pending:
        run = runs.find(tx, pending.pop())
        if run and run.status in (Status.CANCELLED, Status.FAILED):
            pending += links.children(tx, run.id)
        elif run and run.cancelling and not run.status.ended:
            return run.id
    return None


def earlier_run(tx: Transaction, schedule: StoredSchedule) -> str | None:
    """Return the run, open or yet to start, for which `skip` would pass over a time that came now."""
    first = schedules.waiting(tx, schedule.name, _OWN, 1)
    return blocking_run(tx, schedule) or (first[0].run if first else None)


def _may_cancel(tx: Transaction, run: Run) -> bool:
    """Return whether `overlap="cancel"` may cancel a run.

    One that is in doubt is left for a person to settle.
    """
    return not run.cancelling and all(stuck.status is not Status.IN_DOUBT for stuck in stuck_runs(tx, run))
