"""Steps under the limits that all runs and workers share. `transitions` serves the lines."""

from collections.abc import Callable, Sequence

from flowkit.runs import limit_usage, transitions
from flowkit.runs.lookup import existing
from journal import Lease, Transaction, WriteTransaction
from projections.flows import StepRecord, runs, slots
from projections.flows.events import Quota, StepWaiting, stream_of
from projections.flows.slots import Line

_UNSERVED_MS = 3000
"""A flow whose next run has been ready for this long has no worker, or none with room."""


def admit_step(
    tx: WriteTransaction,
    run: str,
    step: str,
    quotas: Sequence[Quota],
    priority: int,
    record: StepRecord | None,
) -> bool:
    """Return whether a step may start under its action's limits. If not, record what it waits for."""
    # Most starts find room in their rate, and need no place in its line.
    last = quotas[-1]
    is_free = last.period > 0 and _has_room_and_no_line(tx, run, step, last)
    line = transitions.queue(tx, run, step, quotas[:-1] if is_free else quotas, priority)
    if line is None:
        if is_free:
            limit_usage.count_start(tx, Line.of(last), last.period)
        elif any(quota.period for quota in quotas):
            transitions.spend_rate(tx, run, step)
        return True
    wait = StepWaiting(step, line.name, line.reason, detail=line.key)
    if not record or record.woken or record.wait != wait:
        tx.append(stream_of(run), wait)
    return False


def _has_room_and_no_line(tx: WriteTransaction, run: str, step: str, rate: Quota) -> bool:
    line = Line.of(rate)
    if slots.waiters(tx, line, 1) or any(slot.line.is_rate for slot in slots.asked_by(tx, run, step)):
        return False
    return limit_usage.opens_at(tx, line, rate.capacity, rate.period) == tx.now


def keep_slot(tx: WriteTransaction, name: str, line: Line, worker: str) -> None:
    """Count a thread against a limit until `free_slots`, whatever becomes of its run."""
    leases = tx.leases(limit_usage.KEPT_SLOTS)
    leases.put(Lease(name, worker, leases.now, leases.now, limit_usage.lease_name(line)))


def free_slots(tx: WriteTransaction, worker: str, only: str | None = None) -> None:
    """Hand on the slots that a worker's threads have kept."""
    leases = tx.leases(limit_usage.KEPT_SLOTS)
    if [each for each in leases.all() if only in (None, each.name) and leases.remove(each.name, worker)]:
        transitions.grant_slots(tx)


def has_slots_to_hand_on(tx: Transaction, serves: Callable[[str, str], bool]) -> bool:
    """Return whether `grant_slots` or `take_back_unserved` would do anything."""
    has_room = (limit_usage.count_taken(tx, first.line) < first.capacity for first in slots.due(tx))
    return any(has_room) or bool(_unserved_holders(tx, serves))


def take_back_unserved(tx: WriteTransaction, serves: Callable[[str, str], bool]) -> None:
    """Hand on the slots that no worker is coming to use. Their steps ask again when one takes them up.

    `serves` says whether this worker will come to the runs of a pool and a flow, however busy it is.
    """
    while unserved := _unserved_holders(tx, serves):
        for run, step in unserved:
            transitions.release_slot(tx, run, step)


def _unserved_holders(tx: Transaction, serves: Callable[[str, str], bool]) -> list[tuple[str, str]]:
    holders = slots.unclaimed_holders(tx)
    unserved = {
        (pool, flow)
        for pool, flow in {(pool, flow) for _, _, pool, flow in holders}
        if not serves(pool, flow)
        for first in runs.next_up(tx, pool, flow, 1).ready
        if existing(tx, first.id).updated_at <= tx.now - _UNSERVED_MS
    }
    return [(run, step) for run, step, pool, flow in holders if (pool, flow) in unserved]
