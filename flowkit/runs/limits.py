"""Limits that all runs and workers share: how many steps of an action run at once, and how often."""

from typing import Any

import msgspec

from flowkit.definition.action import Action
from flowkit.runs import transitions
from flowkit.runs.lookup import existing
from journal import Lease, Transaction, WriteTransaction
from projections.flows import StepRecord, runs, waits
from projections.flows.events import SlotRequested, StepWaiting, stream_of

_UNSERVED_MS = 3000
"""A flow whose next run has been ready for this long has no worker, or none with room."""


class _Window(msgspec.Struct, array_like=True):
    starts: list[int] = []
    next_turn: int = 0


def admit_step(
    tx: WriteTransaction,
    run: str,
    step: str,
    action: Action[..., Any],
    record: StepRecord | None,
    *,
    is_resuming: bool,
) -> bool:
    """Return whether a step may start under its action's limits. If not, record what it waits for.

    An attempt that `is_resuming` after a wait has been counted against the rate already.
    """
    waited_for = record.wait.reason if record and record.wait else None
    if action.concurrency:
        if waited_for != "concurrency" or (record and record.woken):
            tx.append(stream_of(run), StepWaiting(step, action.name, "concurrency"))
        if waits.holds_slot(tx, run, step) is None:
            tx.append(stream_of(run), SlotRequested(step, action.name, action.concurrency))
            transitions.grant_slots(tx)
        if not waits.holds_slot(tx, run, step):
            return False
    if (
        action.rate
        and not is_resuming
        and (turn := _reserve_start(tx, action.name, *action.rate, has_waited=waited_for == "rate"))
    ):
        if action.concurrency:
            transitions.release_slot(tx, run, step)
        tx.append(stream_of(run), StepWaiting(step, action.name, "rate", until=turn))
        return False
    return True


def keep_slot(tx: WriteTransaction, name: str, limit: str, worker: str) -> None:
    """Count a thread against a limit until `free_slots`, whatever becomes of its run."""
    leases = tx.leases(waits.KEPT_SLOTS)
    leases.put(Lease(name, worker, leases.now, leases.now, limit))


def free_slots(tx: WriteTransaction, worker: str, only: str | None = None) -> None:
    """Hand on the slots that a worker's threads have kept."""
    leases = tx.leases(waits.KEPT_SLOTS)
    if [each for each in leases.all() if only in (None, each.name) and leases.remove(each.name, worker)]:
        transitions.grant_slots(tx)


def has_slots_to_hand_on(tx: Transaction) -> bool:
    """Return whether `grant_slots` or `take_back_unserved` would do anything."""
    contended = list(waits.contended_limits(tx))
    return any(waits.next_in_line(tx, limit) for limit in contended) or bool(
        contended and _unserved_holders(tx)
    )


def _unserved_holders(tx: Transaction) -> list[tuple[str, str]]:
    """Return the run and step of each slot that others wait for, and that no worker is coming to use."""
    return [
        (run, step)
        for limit in waits.contended_limits(tx)
        for run, step, pool, flow in waits.unclaimed_holders(tx, limit)
        for _, _, first in runs.soonest(tx, pool, flow, 1)
        if existing(tx, first).updated_at <= tx.now - _UNSERVED_MS
    ]


def take_back_unserved(tx: WriteTransaction) -> None:
    """Hand those slots on. Their steps ask again when a worker takes them up."""
    while unserved := _unserved_holders(tx):
        for run, step in unserved:
            transitions.release_slot(tx, run, step)


def _reserve_start(
    tx: WriteTransaction, limit: str, starts: int, period: int, *, has_waited: bool
) -> int | None:
    """Count one start against a rate and return nothing, or return the time at which to ask again.

    The recent starts are liveness, not history: losing them allows one early burst.
    """
    leases = tx.leases("rate")
    lease = leases.get(limit)
    window = msgspec.json.decode(lease.note, type=_Window) if lease else _Window()
    window.starts = [min(start, tx.now) for start in window.starts if start > tx.now - period][-starts:]
    window.next_turn -= max(0, lease.renewed_at - leases.now) if lease else 0  # The clock has gone back.
    turn = None
    if len(window.starts) < starts:
        window.starts.append(tx.now)
    elif has_waited:
        turn = window.starts[0] + period
    else:
        # Newcomers get turns spread over the coming periods, so that they do not all wake for each one.
        turn = max(window.starts[0] + period, window.next_turn)
        window.next_turn = turn + period // starts
    leases.put(Lease(limit, "", leases.now, leases.now + period, msgspec.json.encode(window).decode()))
    return turn
