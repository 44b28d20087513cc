"""Telling steps that what they wait for may have happened, and telling workers where to look."""

from flowkit.errors import RunNotFound
from flowkit.runs.graves import refuse_if_pruned
from journal import Transaction, WriteTransaction
from journal.common.terminal import one_line
from projections.flows import Run, runs, waits
from projections.flows.events import SlotGranted, StepWoken, stream_of

SETTLED = "flows/settled"
"""Rung when any run ends or gets stuck."""

_ENDED = "ended/"


def pool_topic(pool: str) -> str:
    """Rung when a run of this pool needs a worker."""
    return f"flows/pool/{pool}"


def worker_topic(worker: str) -> str:
    """Rung when something happens to a run that this worker owns."""
    return f"flows/worker/{worker}"


def ending_topic(run: str) -> str:
    """Woken when this run ends."""
    return _ENDED + run


def awaited_on(topic: str) -> str | None:
    """Return the run whose ending wakes a topic, if it is such a topic."""
    return topic.removeprefix(_ENDED) if topic.startswith(_ENDED) else None


def resume_topic(run: str) -> str:
    """Woken when someone resumes this run."""
    return f"resumed/{run}"


def existing(tx: Transaction, run: str) -> Run:
    """Return a run, or raise `RunNotFound`."""
    if isinstance(run, str) and run.isprintable():
        if found := runs.find(tx, run):
            return found
        refuse_if_pruned(tx, run)
    shown = one_line(repr(run), 300)
    raise RunNotFound(f"there is no run with the id {shown}: `flowkit list` shows the ids")


def nudge(tx: WriteTransaction, run: str) -> None:
    """Ring whoever should look at a run that has just changed."""
    found = existing(tx, run)
    tx.ring(worker_topic(found.owner) if found.owner else pool_topic(found.pool))


def wake(tx: WriteTransaction, topic: str) -> None:
    """Have every step that raised `Suspend` on a topic called again, whether or not a worker runs now."""
    for run, step, woken in waits.waiting_on(tx, topic):
        if not woken:
            tx.append(stream_of(run), StepWoken(step))
            nudge(tx, run)


def slots_to_grant(tx: Transaction) -> bool:
    """Return whether `grant_slots` has anything to do."""
    return any(waits.next_in_line(tx, limit) for limit in waits.contended_limits(tx))


def grant_slots(tx: WriteTransaction) -> None:
    """Give every free slot of a shared limit to the step that has waited longest for it."""
    for limit in waits.contended_limits(tx):
        while turn := waits.next_in_line(tx, limit):
            run, step = turn
            tx.append(stream_of(run), SlotGranted(step))
            nudge(tx, run)
