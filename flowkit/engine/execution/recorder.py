"""Recording the choices that a walk makes, so that a replay makes the same."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from flowkit.engine.derived_values import stored_input, stored_variables
from flowkit.engine.execution.earlier_undos import EarlierUndos
from flowkit.engine.execution.item_numbers import digest_of_item, numbers_for, recorded_items
from flowkit.engine.execution.late_undos import LateUndos
from flowkit.engine.execution.recorded_choices import RecordedChoices
from flowkit.engine.execution.unreached import ReachedSteps
from flowkit.engine.steps.doubts import doubt_if_unverified, verdict_on_given_up
from flowkit.engine.steps.failures import FAILED_STEP
from flowkit.engine.steps.phases import StopReason
from flowkit.engine.steps.run import ActiveRun
from flowkit.engine.steps.task import StepTask
from flowkit.plan.cells import Cell
from flowkit.plan.vertex import Vertex
from flowkit.plan.walk import UndoCalls
from flowkit.runs import transitions
from flowkit.values.failures import record_error
from projections.flows import Labels, StepRecord
from projections.flows import events as e
from projections.flows.history import owner_of

_FIRST_ORDER = attrgetter("first_order")


class WalkRecorder(RecordedChoices):
    """Records who decided a join, the items of a fan-out, the undos, and what the walk gave up."""

    def __init__(
        self, run: ActiveRun, live: Mapping[str, StepTask], diverge: Callable[[str, tuple[str, ...]], None]
    ) -> None:
        super().__init__(run.history)
        self.reached: ReachedSteps | None = None
        """Set while a replay is being checked."""
        self._run = run
        self._dry_replay = run.dry_replay
        self._earlier_undos = EarlierUndos(run.history)
        self._diverge = diverge
        self._writer = run.writer
        self._live = live
        self._registry = run.services.registry
        self._late_undos: LateUndos | None = None

    def close(self) -> None:
        """Cut the cycle with the scheduler, so that a finished run is freed at once."""
        del self._diverge

    def decide(self, address: str, name: str, members: tuple[int, ...]) -> None:
        self._writer.record(e.JoinDecided(address, name, members))

    def note_losers(self, losers: list[Vertex]) -> None:
        if self.reached is not None:
            self.reached.losers += losers

    def number_items(self, address: str, each: Cell, items: list[Any]) -> Sequence[int] | None:
        history, digests = self._history, tuple(map(digest_of_item, items))
        listing = history.listings.get(address)
        numbers = numbers_for(digests, recorded_items(history, address, each, items))
        if listing and (before := sum(map(bool, listing.items))) != len(items):
            kept = {f"{address}:{number}" for number in numbers}
            lost = tuple(step for step in history.enclosed_by(address) if step.rpartition("/")[0] not in kept)
            if lost or (len(items) > before and address not in history.adopted_listings):
                label = Labels(history)[address]
                self._diverge(
                    f"the input of {label} has changed: it had {before} items, and now {len(items)}", lost
                )
                return None
        by_number = dict(zip(numbers, digests, strict=True))
        listed = tuple(by_number.get(number, "") for number in range(max(numbers, default=-1) + 1))
        item, body = each.vertex.parts
        last = body.key if body.is_step else ""
        if listing is None or (listing.items, listing.last) != (listed, last):
            self._writer.record(e.ItemsListed(address, listed, item.cause, last))
        return numbers

    def end_item(self, member: Cell) -> None:
        item, error = member.frame.prefix[:-1], member.error
        if error is None:
            if not self._history.has_succeeded(item):
                self._writer.record(e.ItemEnded(item))
        elif not member.was_interrupted:
            step, known = vars(error).get(FAILED_STEP, ""), self._history.item_ends.get(item)
            if not (known and known.has_failed and known.failed_step == step):
                self._writer.record(e.ItemEnded(item, step, None if step else record_error(error)))

    def arm(self, cell: Cell, calls: UndoCalls) -> None:
        covers = tuple(cell.frame.prefix + key for key in cell.vertex.covered_keys())
        if self._dry_replay:
            self._dry_replay.undos |= {(address, *(call.name for call, _ in calls)) for address in covers}
        if cell.address not in self._history.undos:
            stored = tuple(
                e.StoredCall(
                    call.name,
                    stored_input(call.target, arguments, self._history, f"the undo {call.name}"),
                    cell.ceiling.groups,
                    call.target.origin,
                )
                for call, arguments in calls
            )
            variables = stored_variables(self._registry.variables, cell.new_context(), self._history)
            armed = e.UndoArmed(cell.address, stored, covers, variables)
            if not self._earlier_undos.has(armed):
                self._writer.record(armed)

    def drop(self, address: str, *, unread: bool) -> bool:
        if self.reached is not None:
            self.reached.dropped.add(address)
        if step := self._live.get(address):
            step.stop(StopReason.ABANDONED)
        for record in self._history.subtree(address):
            if inner := self._live.get(record.address):
                inner.stop(StopReason.ABANDONED)
            else:
                self._abandon(record)
        return unread and self._return_messages(address)

    def drop_undo(self, cell: Cell) -> None:
        self._late_undos = self._late_undos or LateUndos(self._history, self._live, self.arm)
        self._late_undos.watch(cell)

    def doubts_with_undos(self, prefix: str) -> tuple[e.StepWaiting, ...]:
        """Arm the undos of the given-up steps within some code that have a verdict. Return the others."""
        if (late := self._late_undos) is None:
            return ()
        doubts = self._history.doubts
        addresses = [each for each in doubts if each.startswith(prefix) and late.waits_for(each)]
        for address in addresses:
            if verdict := verdict_on_given_up(self._run, address):
                self._writer.record(verdict)
                late.step_ended(address)
        return tuple(doubts[each] for each in addresses if each in doubts)

    def was_returned(self, address: str) -> bool:
        record = self._history.steps.get(address)
        return record is not None and record.status == "abandoned" and record.completion is not None

    def dropped_step_ended(self, record: StepRecord) -> None:
        """Account for whatever a step did after the walk had given it up."""
        self._abandon(record)
        if self._late_undos is not None:
            self._late_undos.step_ended(record.address)
        self._return_messages(record.address)

    def note_unwanted(self, cell: Cell) -> None:
        """If a step has settled for code that has given it up, see that a replay does not hand it over."""
        record = self._history.steps.get(cell.address) if cell.frame.owner and cell.vertex.is_step else None
        if record and record.settled and not record.was_given_up:
            self._writer.record(e.StepAbandoned(record.address))

    def _abandon(self, record: StepRecord) -> None:
        """Give back what a step holds, now that nothing wants its result."""
        if not record.settled:
            # A child is let go on each replay too, in case a crash came between the two writes.
            holds_something = record.registered or record.child is not None
            was_receiving = record.wait is not None and record.wait.reason == "message"
            doubt_if_unverified(self._run, record.address)
            if record.status != "abandoned":
                self._writer.record(e.StepAbandoned(record.address))
            if was_receiving:
                self._writer.post(partial(transitions.offer_messages, run=self._run.id))
            if holds_something:
                self._writer.post(
                    partial(transitions.release_abandoned, children=[record.child] if record.child else [])
                )

    def _return_messages(self, address: str) -> bool:
        """Put back each message within an address that no completed action followed. Say if any went."""
        records = list(self._history.subtree(address))
        if not any(record.message or self.was_returned(record.address) for record in records):
            return False
        actions = [each for each in records if each.status == "completed" and self._is_action(each)]
        latest = {owner_of(each.address): each.first_order for each in sorted(actions, key=_FIRST_ORDER)}
        has_returned = False
        for record in records:
            around = [record.address]
            while around[-1] != address:
                around.append(owner_of(around[-1]))
            is_used = any(latest.get(each, 0) > record.settled_order for each in around[1:])
            if (message := record.message) and not is_used:
                self._writer.record(e.MessageReturned(message.name, message.sent, record.address))
                self._writer.post(partial(transitions.wake_receiver, run=self._run.id, name=message.name))
                has_returned = True
            elif not self.was_returned(record.address):
                continue
            for each in filter(None, map(self._history.steps.get, around)):
                self._take_back_result(each)
        return has_returned

    def _is_action(self, record: StepRecord) -> bool:
        if record.input_digest:
            return not record.built_in
        return self._registry.get(record.name) is not None  # The first release did not say.

    def _take_back_result(self, record: StepRecord) -> None:
        """Make a step unfinished again, or a replay would see a message that is also in the queue."""
        if record.status == "completed":
            again = e.StepStarted(
                record.address,
                record.name,
                preview=record.preview,
                attempt=record.attempt,
                cause=record.cause,
            )
            self._writer.record(again, e.StepAbandoned(record.address))
