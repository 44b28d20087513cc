"""Limits that all runs and workers share: how many steps of an action run at once, and how often."""

from typing import Any

import msgspec

from flowkit.definition.action import Action
from flowkit.runs import transitions
from journal import Lease, WriteTransaction
from projections.flows import StepRecord, waits
from projections.flows.events import SlotRequested, StepWaiting, stream_of


class _Window(msgspec.Struct, array_like=True):
    starts: list[int] = []
    next_turn: int = 0


def admit_step(
    tx: WriteTransaction, run: str, step: str, action: Action[..., Any], record: StepRecord | None
) -> bool:
    """Return whether a step may start under its action's limits. If not, record what it waits for."""
    waited_for = record.wait.reason if record and record.wait else None
    if action.concurrency:
        if waited_for != "concurrency" or (record and record.woken):
            tx.append(stream_of(run), StepWaiting(step, action.name, "concurrency"))
        if waits.holds_slot(tx, run, step) is None:
            tx.append(stream_of(run), SlotRequested(step, action.name, action.concurrency))
            transitions.grant_slots(tx)
        if not waits.holds_slot(tx, run, step):
            return False
    if action.rate and (
        turn := _reserve_start(tx, action.name, *action.rate, has_waited=waited_for == "rate")
    ):
        if action.concurrency:
            transitions.release_slot(tx, run, step)
        tx.append(stream_of(run), StepWaiting(step, action.name, "rate", until=turn))
        return False
    return True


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
