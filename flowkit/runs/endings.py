"""Ending a run, and cancelling a tree of them."""

from flowkit.runs.waking import SETTLED, ending_topic, existing, grant_slots, nudge, wake
from journal import WriteTransaction
from projections.flows import links, waits
from projections.flows.events import CancelRequested, RunCancelled, RunCompleted, RunFailed, stream_of


def end(tx: WriteTransaction, run: str, ending: RunCompleted | RunFailed | RunCancelled) -> None:
    """Record how a run ended, cancel the children that it was awaiting, and wake its parents."""
    tx.append(stream_of(run), ending)
    if waits.concerns_others(tx, run, ending_topic(run)):
        cancel_awaited_children(tx, run)
        wake(tx, ending_topic(run))
        grant_slots(tx)
    tx.ring(SETTLED)


def cancel(tx: WriteTransaction, run: str, *, by: str = "") -> bool:
    """Cancel a run and all of its descendants, detached or not. Return false if it had ended already."""
    if existing(tx, run).status.ended:
        return False
    pending, seen = [run], {run}
    while pending:
        member = pending.pop()
        _request(tx, member, by)
        unseen = [child for child in links.cancellable_children(tx, member) if child not in seen]
        seen.update(unseen)
        pending += unseen
    grant_slots(tx)
    return True


def cancel_awaited_children(tx: WriteTransaction, run: str) -> None:
    """Cancel the children of a run that has stopped waiting, unless another parent still does."""
    cancel_unwanted(tx, links.unfinished_children(tx, run))


def cancel_unwanted(tx: WriteTransaction, children: list[str]) -> None:
    """Cancel the children that no step awaits any more, and so on down. Detached runs are spared."""
    while children:
        child = children.pop()
        if not waits.waiting_on(tx, ending_topic(child)) and _request(tx, child, ""):
            children += links.unfinished_children(tx, child)


def _request(tx: WriteTransaction, run: str, by: str) -> bool:
    """Ask one run to stop. Return whether that was enough to end it."""
    found = existing(tx, run)
    if found.status.ended or found.cancelling:
        return False
    tx.append(stream_of(run), CancelRequested(by))
    if found.owner is not None or found.undoes:
        nudge(tx, run)
        return False
    tx.append(stream_of(run), RunCancelled())
    wake(tx, ending_topic(run))
    tx.ring(SETTLED)
    return True
