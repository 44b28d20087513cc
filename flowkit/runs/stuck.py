"""Telling a run that waits from one that is stuck: nothing but a repair will move it."""

from collections.abc import Callable

from flowkit.runs.lookup import existing
from flowkit.runs.topics import awaited_on
from journal import Transaction
from projections.flows import Run, Status, slots, waits

STUCK_REASONS = ("failure", "undo_failed", "engine_error", "crash_loop")
"""Why a suspended run may be stuck."""

ENGINE_REASONS = (*STUCK_REASONS, "backoff", "child", "concurrency", "in_doubt", "plan_changed", "rate")
"""The reasons for waiting that the engine acts on, and which `park` may not give."""


def find_stuck_run(
    tx: Transaction, run: Run, may_match: Callable[[Run], bool] = lambda run: False
) -> Run | None:
    """If a run is stuck, return the one to repair: itself, or a descendant if all that it waits for is stuck.

    `may_match` says whether a run whose plan has changed is about to be tried with other code.
    """
    if _is_stuck(run, may_match):
        return run
    found = None
    pending, seen = [run], {run.id}
    while pending:
        parent = pending.pop()
        if (parent.status, parent.reason) != (Status.SUSPENDED, "child") or parent.due_at != parent.deadline:
            return None
        if slots.has_steps_in_line(tx, parent.id):
            return None
        for topic in waits.topics_of(tx, parent.id):
            if (id := awaited_on(topic)) is None:
                return None
            child = existing(tx, id)
            if _is_stuck(child, may_match):
                found = found or child
            elif child.reason != "child":
                return None
            elif id not in seen:
                seen.add(id)
                pending.append(child)
    return found


def is_stuck(run: Run) -> bool:
    """Return whether a run itself needs a repair."""
    if run.status is Status.SUSPENDED:
        return run.reason in STUCK_REASONS
    return run.status in (Status.PLAN_CHANGED, Status.IN_DOUBT)


def _is_stuck(run: Run, may_match: Callable[[Run], bool]) -> bool:
    return is_stuck(run) and not (run.status is Status.PLAN_CHANGED and may_match(run))
