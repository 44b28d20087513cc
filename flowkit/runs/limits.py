"""Limits that all runs and workers share: how many steps of an action run at once, and how often."""

import msgspec

from flowkit.runs.waking import grant_slots
from journal import Lease, WriteTransaction
from projections.flows import waits
from projections.flows.events import SlotRequested, stream_of


class _Window(msgspec.Struct, array_like=True):
    starts: list[int] = []
    next_turn: int = 0


def take_slot(tx: WriteTransaction, run: str, step: str, limit: str, capacity: int) -> bool:
    """Join the line for a slot, unless the step is in it, and return whether the slot is now its own."""
    if waits.holds_slot(tx, run, step) is None:
        tx.append(stream_of(run), SlotRequested(step, limit, capacity))
        grant_slots(tx)
    return bool(waits.holds_slot(tx, run, step))


def reserve_start(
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
