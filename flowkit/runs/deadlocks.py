"""A run keeps its slot while it awaits a child. So no child may need a slot that only its end frees."""

from collections.abc import Iterator

from flowkit.errors import Defect
from flowkit.runs.topics import ending_topic
from journal import Transaction
from projections.flows import links, runs, slots, waits
from projections.flows.events import WHOLE_RUN, Quota
from projections.flows.slots import Line


def refuse_deadlock(tx: Transaction, parent: str, child: str) -> None:
    """Raise `Defect` if a run may not await a child that has just been linked to it.

    A child in the same line as a run that awaits it is refused even while there is room, since otherwise
    the program would work until the day that it is busy.
    """
    held = {slot.line: run for run in _awaiting(tx, parent) for slot in slots.asked_by(tx, run, WHOLE_RUN)}
    if not held:
        return
    for quota in {*_concurrency_of(tx, child), *_slots_needed(tx, child)}:
        line = Line.of(quota)
        if line in held:
            raise Defect(
                f"run {held[line]!r} holds a slot of {line}, and would await a run that needs one too, "
                "which could wait for ever: use `.detached(...)` or `.to(...)`, or give the child another key"
            )
        if not _can_free_a_slot(tx, quota, frozenset()):
            raise Defect(
                f"run {parent!r} would wait for ever for a slot of {line}, whose holders all wait for it in "
                "turn: await limited flows in one order everywhere, or use `.detached(...)`"
            )


def _awaiting(tx: Transaction, run: str) -> list[str]:
    """Return a run, and all that cannot end before it does."""
    found = [run]
    for each in found:
        found += {parent for parent, _, _ in waits.waiting_on(tx, ending_topic(each))}.difference(found)
    return found


def _concurrency_of(tx: Transaction, run: str) -> Iterator[Quota]:
    if slots.asked_by(tx, run, WHOLE_RUN):
        yield from (quota for quota in runs.admission(tx, run).limits if not quota.period)


def _slots_needed(tx: Transaction, run: str) -> Iterator[Quota]:
    """Yield the slots that must yet be granted before a run can end: its own, and its awaited children's."""
    pending, seen = [run], {run}
    while pending:
        member = pending.pop()
        asked = slots.asked_by(tx, member, WHOLE_RUN)
        if not all(slot.is_held and not slot.line.is_rate for slot in asked):
            held = {slot.line for slot in asked if slot.is_held}
            yield from (quota for quota in _concurrency_of(tx, member) if Line.of(quota) not in held)
        pending += (unseen := set(links.unfinished_children(tx, member)) - seen)
        seen |= unseen


def _can_free_a_slot(tx: Transaction, quota: Quota, waiting: frozenset[Line]) -> bool:
    """Return whether a line has room, or a holder that can end without a slot of the `waiting` lines."""
    line = Line.of(quota)
    if line in waiting:
        return False
    holders = slots.holders(tx, line, quota.capacity)
    return len(holders) < quota.capacity or any(
        all(_can_free_a_slot(tx, needed, waiting | {line}) for needed in set(_slots_needed(tx, holder)))
        for holder in holders
    )
