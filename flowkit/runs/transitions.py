"""Every change of a run's status. No other module appends an event that makes one.

| From                       | By                                 | To                              |
|----------------------------|------------------------------------|---------------------------------|
| nothing                    | `start`                            | pending, or running if claimed  |
| pending, or parked and due | `claim`                            | running                         |
| running                    | `next_round`, `unwind`             | running                         |
| running                    | `park`, `release`                  | parked, or pending              |
| running                    | `end`                              | completed, failed or cancelled  |
| suspended, in doubt        | `wake`, `grant_slots`, `resolve`   | pending                         |
| not running                | `resume`                           | pending                         |
| pending, parked            | `cancel`, `let_go`                 | cancelled, or pending for undos |

Parked means suspended, in doubt or plan changed. Each function also does all that must follow in the same
transaction: it wakes the steps that waited, hands on the slots that were freed, and rings the workers.
"""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import asdict

from flowkit.runs.lookup import existing
from flowkit.runs.topics import SETTLED, ending_topic, message_topic, pool_topic, worker_topic
from journal import WriteTransaction
from projections.flows import ErrorRecord, Run, Status, StepRecord, links, waits
from projections.flows import events as e
from projections.flows.events import stream_of


class Park(Struct, frozen=True):
    """How a run leaves its worker without ending. `until` is when it is due again by itself."""

    status: Status
    reason: str
    until: int | None = None
    detail: str = ""
    steps: tuple[str, ...] = ()
    error: ErrorRecord | None = None
    source: str = ""
    unclaimed: tuple[str, ...] = ()
    at_risk: tuple[str, ...] = ()

    @property
    def needs_repair(self) -> bool:
        return self.error is not None or self.status in (Status.PLAN_CHANGED, Status.IN_DOUBT)


def start(
    tx: WriteTransaction, run: str, started: e.RunStarted, *plan: e.RunPlanned, worker: str = ""
) -> int:
    """Start a run for one worker, or else for any of its pool. Return its stream's version."""
    if worker:
        return tx.append(stream_of(run), started, *plan, e.RunClaimed(worker, 1))
    tx.ring(pool_topic(started.pool))
    return tx.append(stream_of(run), started, *plan)


def claim(tx: WriteTransaction, run: Run, worker: str) -> None:
    tx.append(stream_of(run.id), e.RunClaimed(worker, run.epoch + 1))


def park(tx: WriteTransaction, run: str, pool: str, how: Park) -> None:
    tx.append(stream_of(run), e.RunParked(**asdict(how)))
    grant_slots(tx)
    if how.status in (Status.PENDING, Status.PLAN_CHANGED) or how.until is not None:
        tx.ring(pool_topic(pool))
    if how.needs_repair:
        tx.ring(SETTLED)


def release(tx: WriteTransaction, run: Run, why: str) -> None:
    """Offer a run to any worker."""
    park(tx, run.id, run.pool, Park(Status.PENDING, "released", detail=why))


def next_round(tx: WriteTransaction, run: str, started: e.RoundStarted) -> None:
    children = links.unfinished_children(tx, run)
    tx.append(stream_of(run), started)
    let_go(tx, children)


def unwind(tx: WriteTransaction, run: str, error: ErrorRecord | None, step: str) -> None:
    """Start on a run's undos, after a failure or, with no error, a cancel."""
    tx.append(stream_of(run), e.RunUnwinding(error, step))
    let_go(tx, links.unfinished_children(tx, run))


def end(tx: WriteTransaction, run: str, ending: e.RunCompleted | e.RunFailed | e.RunCancelled) -> None:
    """Record how a run ended, cancel the children that it was awaiting, and wake its parents."""
    tx.append(stream_of(run), ending)
    if waits.concerns_others(tx, run, ending_topic(run)):
        let_go(tx, links.unfinished_children(tx, run))
        wake(tx, ending_topic(run))
    tx.ring(SETTLED)


def hand_over_undos(tx: WriteTransaction, child: str, undos: Collection[e.UndoArmed]) -> None:
    """As a child completes, arm its undos in the run that awaits it, which may yet fail."""
    for parent, step, _ in waits.waiting_on(tx, ending_topic(child)):
        if not step.startswith(e.UNDO_PREFIX):
            tx.append(stream_of(parent), *(e.UndoArmed(f"{step}/{u.step}", u.calls, (step,)) for u in undos))


def resume(tx: WriteTransaction, run: str, resumed: e.RunResumed, forgotten: list[StepRecord]) -> None:
    """Have a run walked again, without the steps that it forgets."""
    # A message goes back to the queue with the step that took it, just as a signal stays.
    taken = [step.message for step in forgotten if step.message]
    tx.append(
        stream_of(run), *(e.MessageReturned(each.name, each.sent, each.step) for each in taken), resumed
    )
    for name in {each.name for each in taken}:
        wake(tx, message_topic(run, name))
    let_go(tx, [step.child for step in forgotten if step.child and not step.settled])
    _ring_worker(tx, run)


def resolve(tx: WriteTransaction, run: str, resolution: e.StepResolved) -> None:
    """Record a person's word on a step, for its run to act on."""
    tx.append(stream_of(run), resolution)
    _ring_worker(tx, run)


def cancel(tx: WriteTransaction, run: str, *, by: str = "") -> bool:
    """Cancel a run and all of its descendants, detached or not. Return false if it had ended already."""
    if existing(tx, run).status.ended:
        return False
    pending, seen = [run], {run}
    while pending:
        member = pending.pop()
        _cancel_one(tx, member, by)
        unseen = [child for child in links.cancellable_children(tx, member) if child not in seen]
        seen.update(unseen)
        pending += unseen
    grant_slots(tx)
    return True


def let_go(tx: WriteTransaction, children: list[str]) -> None:
    """After steps have been given up: cancel those children that no step awaits, and hand on any slots."""
    pending = list(children)
    while pending:
        child = pending.pop()
        if not waits.waiting_on(tx, ending_topic(child)) and _cancel_one(tx, child, ""):
            pending += links.unfinished_children(tx, child)
    grant_slots(tx)


def wake(tx: WriteTransaction, topic: str) -> None:
    """Have every step that raised `Suspend` on a topic called again, whether or not a worker runs now."""
    for run, step, woken in waits.waiting_on(tx, topic):
        if not woken:
            tx.append(stream_of(run), e.StepWoken(step))
            _ring_worker(tx, run)


def release_slot(tx: WriteTransaction, run: str, step: str) -> None:
    tx.append(stream_of(run), e.StepReleased(step))
    grant_slots(tx)


def grant_slots(tx: WriteTransaction) -> None:
    """Give every free slot of a shared limit to the step that has waited longest for it."""
    for limit in waits.contended_limits(tx):
        while turn := waits.next_in_line(tx, limit):
            run, step = turn
            tx.append(stream_of(run), e.SlotGranted(step))
            _ring_worker(tx, run)


def _cancel_one(tx: WriteTransaction, run: str, by: str) -> bool:
    """Ask one run to stop. Return whether that was enough to end it."""
    found = existing(tx, run)
    if found.status.ended or found.cancelling:
        return False
    tx.append(stream_of(run), e.CancelRequested(by))
    if found.owner is not None or found.undoes:
        _ring_worker(tx, run)
        return False
    tx.append(stream_of(run), e.RunCancelled())
    wake(tx, ending_topic(run))
    tx.ring(SETTLED)
    return True


def _ring_worker(tx: WriteTransaction, run: str) -> None:
    found = existing(tx, run)
    tx.ring(worker_topic(found.owner) if found.owner else pool_topic(found.pool))
