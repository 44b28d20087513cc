"""Every change of a run's status. No other module appends an event that makes one.

| From                       | By                                 | To                              |
|----------------------------|------------------------------------|---------------------------------|
| nothing                    | `start`                            | pending, or running if claimed  |
| pending                    | `queue_run`, `claim`               | suspended, in line for a limit  |
| pending, or parked and due | `claim`                            | running                         |
| running                    | `next_round`, `unwind`             | running                         |
| running                    | `park`, `release`                  | parked, or pending              |
| running                    | `end`                              | completed, failed or cancelled  |
| suspended, in doubt        | `wake`, `grant_slots`, `resolve`   | pending                         |
| not running                | `resume`                           | pending                         |
| pending, parked            | `cancel`, `release_abandoned`      | cancelled, or pending for undos |

Parked means suspended, in doubt or plan changed. Each function also does all that must follow in the same
transaction: it wakes the steps that waited, hands on the slots that were freed, and rings the workers.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from flowkit.runs import limit_usage
from flowkit.runs.consent import may_have_committed
from flowkit.runs.lookup import existing
from flowkit.runs.topics import SETTLED, ending_topic, message_topic, pool_topic, worker_topic
from journal import Transaction, WriteTransaction
from projections.flows import ErrorRecord, History, Run, Status, StepRecord, inbox, links, runs, slots, waits
from projections.flows import events as e
from projections.flows.events import WHOLE_RUN, stream_of
from projections.flows.slots import Line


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


def claim(tx: WriteTransaction, run: Run, worker: str) -> bool:
    """Give a run to a worker, and say so, unless it is still in line for a limit of its flow."""
    asked = slots.asked_by(tx, run.id, WHOLE_RUN)
    if waiting := next((slot for slot in asked if not slot.is_held), None):
        if not (run.cancelling or runs.is_due(run.deadline, tx)):
            _park_in_line(tx, run, waiting.line)
            return False
        release_slot(tx, run.id, WHOLE_RUN)  # It is claimed only to be ended.
    elif asked:
        spend_rate(tx, run.id, WHOLE_RUN)
    tx.append(stream_of(run.id), e.RunClaimed(worker, run.epoch + 1))
    return True


def park(tx: WriteTransaction, run: str, pool: str, how: Park) -> None:
    tx.append(stream_of(run), e.RunParked(**asdict(how)))
    if how.error is None and how.status is not Status.PLAN_CHANGED:
        offer_messages(tx, run)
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
    release_abandoned(tx, children)


def unwind(tx: WriteTransaction, run: str, error: ErrorRecord | None, step: str) -> None:
    """Start on a run's undos, after a failure or, with no error, a cancel."""
    tx.append(stream_of(run), e.RunUnwinding(error, step))
    release_abandoned(tx, links.unfinished_children(tx, run))


def end(tx: WriteTransaction, run: str, ending: e.RunCompleted | e.RunFailed | e.RunCancelled) -> None:
    """Record how a run ended, cancel the children that it was awaiting, and wake its parents."""
    if not waits.has_dependents(tx, run, ending_topic(run)):
        tx.append(stream_of(run), ending)
    else:
        tx.append(stream_of(run), *map(e.StepReleased, slots.steps_of(tx, run)), ending)
        release_abandoned(tx, links.unfinished_children(tx, run))
        wake(tx, ending_topic(run))
    tx.ring(SETTLED, ending_topic(run))


def hand_over_undos(tx: WriteTransaction, child: str, undos: Collection[e.UndoArmed]) -> None:
    """As a child completes, arm its undos in the run that awaits it, which may yet fail."""
    for parent, step, _ in waits.waiting_on(tx, ending_topic(child)):
        if not step.startswith(e.UNDO_PREFIX):
            armed = (replace(undo, step=f"{step}/{undo.step}", covers=(step,)) for undo in undos)
            tx.append(stream_of(parent), *armed)


def resume(tx: WriteTransaction, run: str, resumed: e.RunResumed, forgotten: list[StepRecord]) -> None:
    """Have a run walked again, without the steps that it forgets."""
    # A message goes back to the queue with the step that took it, just as a signal stays.
    taken = [step.message for step in forgotten if step.message]
    tx.append(
        stream_of(run), *(e.MessageReturned(each.name, each.sent, each.step) for each in taken), resumed
    )
    for name in {each.name for each in taken}:
        wake(tx, message_topic(run, name))
    release_abandoned(tx, [step.child for step in forgotten if step.child and not step.settled])
    if resumed.how == "retry":
        queue_run(tx, run)
    _ring_worker(tx, run)


def resolve(tx: WriteTransaction, run: str, resolution: e.StepResolved) -> None:
    """Record how a person has settled a step, for its run to act on."""
    tx.append(stream_of(run), resolution)
    _ring_worker(tx, run)


def cancel(tx: WriteTransaction, run: str, *, by: str = "") -> bool:
    """Cancel a run and its descendants, detached or not. Return false if it had ended already.

    A child that runs share by its key goes on for as long as another run awaits it.
    """
    if existing(tx, run).status.ended:
        return False
    pending, seen = [run], {run}
    while pending:
        member = pending.pop()
        _cancel_one(tx, member, by)
        unseen = [
            child
            for child in links.cancellable_children(tx, member)
            if child not in seen and seen.issuperset(awaiting(tx, child))
        ]
        seen.update(unseen)
        pending += unseen
    grant_slots(tx)
    return True


def awaiting(tx: Transaction, child: str) -> set[str]:
    """Return the runs that wait for a run's result, and are not being cancelled."""
    waiting = {run for run, _, _ in waits.waiting_on(tx, ending_topic(child))}
    return {run for run in waiting if not existing(tx, run).cancelling}


def release_abandoned(tx: WriteTransaction, children: list[str]) -> None:
    """Cancel the children that no step awaits any more, and free the slots of steps that were given up."""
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


def wake_receiver(tx: WriteTransaction, run: str, name: str) -> None:
    """Wake one step for one message. To wake all would cost each of them a turn for every message."""
    if (step := waits.longest_waiting(tx, message_topic(run, name))) is not None:
        tx.append(stream_of(run), e.StepWoken(step))
        _ring_worker(tx, run)


def offer_messages(tx: WriteTransaction, run: str) -> None:
    """Wake the next step for each name that has messages, since one that was woken may never take them."""
    for name in inbox.queued_names(tx, run):
        wake_receiver(tx, run, name)


def queue(tx: WriteTransaction, run: str, step: str, quotas: Sequence[e.Quota], priority: int) -> Line | None:
    """Take a slot of each limit in turn. Return the line in which the step must wait, if there is one."""
    asked = slots.asked_by(tx, run, step) if quotas else []
    if waiting := next((slot for slot in asked if not slot.is_held), None):
        return waiting.line
    for quota in quotas:
        line = Line.of(quota)
        if not any(slot.line.is_rate == line.is_rate for slot in asked):
            requested = e.SlotRequested(step, quota.name, quota.capacity, quota.key, quota.period, priority)
            tx.append(stream_of(run), requested)
            if not _grant_free_slots(tx, line, (run, step)):
                return line
    return None


def queue_run(tx: WriteTransaction, id: str) -> None:
    """Have a run that no worker owns take the slots of its flow's limits, or else park it in their line."""
    if quotas := runs.admission(tx, id).limits:
        run = existing(tx, id)
        if not run.cancelling and (line := queue(tx, id, WHOLE_RUN, quotas, run.priority)):
            _park_in_line(tx, run, line)


def queue_only_step(tx: WriteTransaction, id: str, step: str, quota: e.Quota) -> None:
    """Put a new run of an action in line at once, so that no worker need take it up only to do that."""
    run = existing(tx, id)
    if line := queue(tx, id, step, [quota], run.priority):
        tx.append(stream_of(id), e.StepWaiting(step, line.name, line.reason, detail=line.key))
        _park_in_line(tx, run, line)


def spend_rate(tx: WriteTransaction, run: str, step: str) -> None:
    """As a step or a run starts, count that against the rate of which it holds a slot."""
    for slot in slots.asked_by(tx, run, step):
        if slot.line.is_rate:
            limit_usage.count_start(tx, slot.line, slot.period)
            tx.append(stream_of(run), e.SlotSpent(step))
            _grant_free_slots(tx, slot.line)


def release_slot(tx: WriteTransaction, run: str, step: str) -> None:
    tx.append(stream_of(run), e.StepReleased(step))
    grant_slots(tx)


def grant_slots(tx: WriteTransaction) -> None:
    """Give every free slot of a shared limit to whoever is first in its line."""
    for first in slots.due(tx):
        _grant_free_slots(tx, first.line)


def _grant_free_slots(tx: WriteTransaction, line: Line, asker: tuple[str, str] | None = None) -> bool:
    """Grant a line's free slots, and say whether one went to the run and step that is asking now."""
    is_served = False
    while front := slots.waiters(tx, line, 1):
        first = front[0]
        opens_at = limit_usage.opens_at(tx, line, first.capacity, first.period)
        if opens_at is None or opens_at > tx.now:
            if opens_at is not None and opens_at != first.not_before:
                tx.append(stream_of(first.run), e.SlotDelayed(first.step, opens_at))
                tx.ring(pool_topic(existing(tx, first.run).pool))  # Its own worker may be gone by then.
            break
        tx.append(stream_of(first.run), e.SlotGranted(first.step))
        if (first.run, first.step) == asker:
            is_served = True
            continue
        if first.step == WHOLE_RUN:
            queue_run(tx, first.run)
        _ring_worker(tx, first.run)
    return is_served


def _park_in_line(tx: WriteTransaction, run: Run, line: Line) -> None:
    tx.append(stream_of(run.id), e.RunParked(Status.SUSPENDED, line.reason, run.deadline, line.key))


def _cancel_one(tx: WriteTransaction, run: str, by: str) -> bool:
    """Ask one run to stop. Return whether that was enough to end it."""
    found = existing(tx, run)
    if found.status.ended or found.cancelling:
        return False
    tx.append(stream_of(run), e.CancelRequested(by))
    if found.owner is not None or found.undoes or _may_have_unarmed_undo(tx, found):
        _ring_worker(tx, run)
        return False
    tx.append(stream_of(run), *map(e.StepReleased, slots.steps_of(tx, run)), e.RunCancelled())
    wake(tx, ending_topic(run))
    tx.ring(SETTLED, ending_topic(run))
    return True


def _may_have_unarmed_undo(tx: Transaction, run: Run) -> bool:
    """Return whether plain code has a step whose outcome, and so whose undo, a worker has yet to record."""
    if not run.epoch:
        return False
    history = History.read(tx, run)
    doubts = (history.steps[address] for address in history.doubts)
    unrecorded = [step for step in doubts if step.commits_outside or step.resolution]
    unrecorded += filter(may_have_committed, history.steps.values())
    return any(history.is_in_code(step.address) for step in unrecorded)


def _ring_worker(tx: WriteTransaction, run: str) -> None:
    found = existing(tx, run)
    tx.ring(worker_topic(found.owner) if found.owner else pool_topic(found.pool))
