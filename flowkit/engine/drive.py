"""Driving one walk of a plan: replay what is recorded, start what is not, and notice when to stop.

Recorded outcomes are fed to the walk in the order in which they first settled, and all of them before
any new step starts. So a replay makes the same choices that the first run did.

The walk is over when its root has settled, when it is told to stop, or when no step can get on by
itself. `Ownership` decides what that means for the run.
"""

import asyncio
import heapq
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec

from flowkit.definition.action import Action
from flowkit.definition.nodes import Call
from flowkit.engine.attempts import AttemptedStep
from flowkit.engine.ledger import Ledger
from flowkit.engine.nested import FAILED_STEP, Nest
from flowkit.engine.step import StepRun, is_child, result_codec
from flowkit.engine.transactional import ChildStep, TransactionalStep
from flowkit.errors import InvalidValue
from flowkit.plan.vertex import Vertex
from flowkit.plan.walk import Cell, Frame, Walk
from flowkit.runs.changes import some
from flowkit.runs.endings import cancel_unwanted
from flowkit.runs.inbox import message_topic
from flowkit.runs.waking import grant_slots, wake
from flowkit.values.failures import rebuild_error
from flowkit.values.masking import refuse_secret
from flowkit.values.recorded import recorded_values, store_derived
from journal import WriteTransaction
from projections.flows import History, Labels, StepRecord
from projections.flows import events as e

if TYPE_CHECKING:
    from flowkit.engine.ownership import Ownership

_CONCURRENT_CODE_SECONDS = 0.05
_UNCLAIMED_SECONDS = 5.0
_LINGER_SECONDS_PER_STEP = 0.0002
_LINGER_FROM_STEPS = 50
_LONGEST_LINGER_SECONDS = 5.0
_STARTS_PER_TURN = 32
_PRIORITY = attrgetter("vertex.priority")


class Drive:
    def __init__(self, ownership: "Ownership", *, dispatching: bool) -> None:
        self.id = ownership.id
        self.pool = ownership.claim.pool
        self.is_rerun = ownership.claim.is_rerun
        """Whether no step has settled since the last worker left the run in mid work."""
        self.worker = ownership.worker
        self.history: History = ownership.history
        self.ledger: Ledger = ownership.ledger
        self.is_being_cancelled = ownership.is_being_cancelled
        self.troubled = ownership.troubled
        self.walk = Walk(self)
        self.live: dict[str, StepRun] = {}
        self.dispatching = dispatching
        """Whether new steps may start."""
        self.parked_on: list[StepRecord] | None = None
        """If it stopped for want of anything to do, the steps that were waiting."""
        self.divergence: tuple[str, tuple[str, ...]] | None = None
        """If the code no longer fits the history: how, and which steps it does not ask for."""
        self._stopped = False
        self._over: asyncio.Future[None] = self.worker.loop.create_future()
        self._busy = 0
        self._idle_check: asyncio.Handle | None = None
        self._advancing = False

    @property
    def resting(self) -> bool:
        """Whether nothing will happen until a notice comes, or the clock moves."""
        return not (self._busy or self._stopped or self._idle_check) and self.ledger.clean

    def busy_steps(self) -> list[StepRun]:
        return [step for step in self.live.values() if step.busy]

    async def run(self, root: Vertex, frame: Frame) -> Cell:
        """Walk until it is over and every step has ended, and return the root's cell."""
        cell = self.walk.demand(root, frame, lambda _: self.stop())
        self.count_busy(1)
        self.advance()
        self.count_busy(-1)
        await self._over
        if self.live:
            await self.steps_ended("")
        self.walk.close(frame)
        return cell

    def stop(self) -> None:
        """Start nothing more, and interrupt every step."""
        self.dispatching, self._stopped = False, True
        if not self._over.done():
            self._over.set_result(None)
        for step in list(self.live.values()):
            step.interrupt()

    def drain(self, *, keeping_irreversible_only: bool) -> None:
        """Start nothing more, and let steps finish: all of them, or those that could not be rerun."""
        self.dispatching = False
        for step in list(self.live.values()):
            # One whose start is recorded goes on even if its code has not begun, or it would be in doubt.
            must_finish = step.is_irreversible and step.record is not None and step.record.unsettled
            if step.waiting or (keeping_irreversible_only and not must_finish):
                step.interrupt()
        self.count_busy(0)

    async def steps_ended(self, prefix: str) -> None:
        while tasks := [step.task for address, step in self.live.items() if address.startswith(prefix)]:
            await asyncio.wait(tasks)

    def advance(self) -> None:
        """Let the walk go as far as it can, and start the steps that it then wants."""
        if self._advancing:
            return
        self._advancing = True
        try:
            recorded: list[tuple[int, int, Cell, StepRecord]] = []
            new: list[Cell] = []
            while True:
                for cell in self.walk.take_steps():
                    record = self.history.steps.get(cell.address)
                    if record is not None and record.settled:
                        heapq.heappush(recorded, (record.settled_order, id(cell), cell, record))
                    else:
                        new.append(cell)
                if not recorded:
                    break
                self._settle(*heapq.heappop(recorded)[2:], None)
        finally:
            self._advancing = False
        if new:
            self.start_steps(new)

    def start_steps(self, cells: list[Cell]) -> None:
        """Start the steps of these cells, or hold them back, and empty the list."""
        ready, cells[:] = cells[:], []
        if len(ready) > 1:
            ready.sort(key=_PRIORITY, reverse=True)
        self._start_some(ready, 0)

    def _start_some(self, ready: list[Cell], first: int) -> None:
        """Start very many steps over several turns, so that quick ones end before all have a task."""
        if (rest := first + _STARTS_PER_TURN) < len(ready):
            self.count_busy(1)
            self.worker.loop.call_soon(self._start_more, ready, rest)
        for cell in ready[first:rest]:
            record, nest = self.history.steps.get(cell.address), cell.frame.owner
            # A child that has ended is heard even by a run that is ending, since it may have an undo.
            ended_child = (
                record is not None and record.child is not None and record.woken and not self._stopped
            )
            if cell.settled or not (self.dispatching or ended_child):
                continue
            if nest is not None and record is None and nest.unclaimed:
                nest.held.append(cell)
            else:
                self.live[cell.address] = self._kind_of(cell)(self, cell)
                if nest is not None:
                    nest.live_steps += 1

    def _start_more(self, ready: list[Cell], first: int) -> None:
        try:
            if not self._stopped:
                self._start_some(ready, first)
        except Exception as error:
            self.troubled(error)
        self.count_busy(-1)

    def step_ended(self, step: StepRun) -> None:
        del self.live[step.address]
        if (nest := step.cell.frame.owner) is not None:
            nest.live_steps -= 1
        record = step.record
        if record is not None and step.abandoned:
            self._abandon(record, unread=True)
        elif record is not None and record.settled and self.ledger.failure is None:
            self.is_rerun = False
            self._settle(step.cell, record, step)
            self.advance()
        self.ledger.flush()

    def count_busy(self, change: int) -> None:
        self._busy += change
        if self._idle_check is not None:
            self._idle_check.cancel()
            self._idle_check = None
        if not self._busy and not self._stopped:
            self._idle_check = self.worker.loop.call_soon(self._consider_parking, False)

    def diverge(self, nest: Nest) -> None:
        labels = Labels(self.history)
        unclaimed = sorted(
            nest.unclaimed, key=lambda address: min(s.first_order for s in self.history.subtree(address))
        )
        instead = f", and asks for {nest.held[0].vertex.name} instead" if nest.held else ""
        detail = (
            "the code has changed: "
            f"{labels[nest.step.address]} no longer runs {some([labels[a] for a in unclaimed])}{instead}"
        )
        self._diverge(detail, tuple(unclaimed))

    # The walk's memory

    def decision(self, address: str) -> tuple[int, ...] | None:
        record = self.history.steps.get(address)
        return record.members if record else None

    def decide(self, address: str, name: str, members: tuple[int, ...]) -> None:
        self.ledger.record(e.JoinDecided(address, name, members))

    def arm(self, cell: Cell, calls: list[tuple[Call[Any], dict[str, Any]]]) -> None:
        if cell.address not in self.history.undos:
            stored = []
            for call, arguments in calls:
                contract = call.target.contract
                data = contract.encode(store_derived(partial(contract.store, arguments), self.history))
                refuse_secret(data, f"the undo {call.name}", recorded=recorded_values(self.history))
                stored.append(e.StoredCall(call.name, msgspec.Raw(data), cell.ceiling.groups))
            covers = tuple(cell.frame.prefix + key for key in cell.vertex.covered_keys())
            self.ledger.record(e.UndoArmed(cell.address, tuple(stored), covers))

    def drop(self, address: str, *, unread: bool) -> None:
        if step := self.live.get(address):
            step.abandoned = True
            step.interrupt()
        for record in self.history.subtree(address):
            if inner := self.live.get(record.address):
                inner.abandoned = True
                inner.interrupt()
            else:
                self._abandon(record, unread=unread and record.address == address)

    def _abandon(self, record: StepRecord, *, unread: bool) -> None:
        if record.settled and unread and (message := record.message):
            self.ledger.record(e.MessageReturned(message.name, message.sent, record.address))
            self.ledger.post(partial(wake, topic=message_topic(self.id, message.name)))
        elif not record.settled:
            # A child is let go on each replay too, in case a crash came between the two writes.
            holds_something = record.registered or record.child is not None
            if record.status != "abandoned":
                self.ledger.record(e.StepAbandoned(record.address))
            if holds_something:
                self.ledger.post(partial(_let_go, record.child))

    def _kind_of(self, cell: Cell) -> type[StepRun]:
        call = cell.vertex.node
        assert isinstance(call, Call)
        if is_child(call, self.pool):
            return ChildStep
        return (
            TransactionalStep
            if isinstance(call.target, Action) and call.target.transactional
            else AttemptedStep
        )

    def _settle(self, cell: Cell, record: StepRecord, step: StepRun | None) -> None:
        if cell.settled:
            return
        if record.status == "failed" and record.failure:
            error = rebuild_error(record.failure.error, like=step.live_error if step else None)
            vars(error)[FAILED_STEP] = record.address
            self.walk.settle(cell, error=error)
        elif step is not None and step.value:
            self.walk.settle(cell, step.value[0])
        else:
            assert isinstance(cell.vertex.node, Call)
            assert record.completion is not None
            try:
                what = f"the recorded result of {record.name}"
                self.walk.settle(cell, result_codec(cell.vertex.node).decode(record.completion.value, what))
            except InvalidValue as error:
                self._diverge(f"the code has changed: {error}", (record.address,))

    def _diverge(self, detail: str, steps: tuple[str, ...]) -> None:
        self.divergence = self.divergence or (detail, steps)
        self.drain(keeping_irreversible_only=True)

    def _consider_parking(self, has_lingered: bool) -> None:
        self._idle_check = None
        if self.dispatching and not self.ledger.clean:
            # What is being written may wake a step, as when it frees a slot for the next in line.
            self.count_busy(1)
            self.ledger.post(None).add_done_callback(lambda _: self.count_busy(-1))
            return
        if self.dispatching:
            if any(self._is_short_pause(step, record) for step, record in self._waiting()):
                return
            nests = [
                step.nest for step in self.live.values() if isinstance(step, AttemptedStep) and step.nest
            ]
            linger = 0 if has_lingered else self._linger(nests)
            if linger:
                self._idle_check = self.worker.loop.call_later(linger, self._consider_parking, True)
                return
            waiting = list(self._waiting())
            # A step that is waiting may yet lead the code to the ones that it has not claimed.
            for nest in nests:
                if nest.held and not any(
                    step.cell.frame.owner is nest and nest.concurrent for step, _ in waiting
                ):
                    self.diverge(nest)
            self.parked_on = [record for _, record in waiting]
        self.stop()

    def _waiting(self) -> Iterator[tuple[StepRun, StepRecord]]:
        return ((step, record) for step in self.live.values() if step.waiting and (record := step.record))

    def _is_short_pause(self, step: StepRun, record: StepRecord) -> bool:
        """Whether waiting in memory is better than parking, which costs a replay and reruns plain code."""
        wait = record.wait
        if wait is None or wait.until is None or wait.topic is not None:
            return False
        soon = wait.until - self.worker.clock.now() <= self.worker.settings.park_after
        return soon and (wait.reason != "timer" or step.cell.frame.owner is not None)

    def _linger(self, nests: list[Nest]) -> float:
        """Return how long to stay idle before parking.

        Code that runs in several tasks may be about to ask for more. And a large run waits about as long
        as its replay would take, so that a trickle of wakes cannot cost a replay each.
        """
        if any(nest.held and nest.concurrent for nest in nests):
            return _UNCLAIMED_SECONDS
        size = len(self.history.steps)
        replay = (
            min(size * _LINGER_SECONDS_PER_STEP, _LONGEST_LINGER_SECONDS) if size >= _LINGER_FROM_STEPS else 0
        )
        return max(replay, _CONCURRENT_CODE_SECONDS if any(nest.concurrent for nest in nests) else 0)


def _let_go(child: str | None, tx: WriteTransaction) -> None:
    cancel_unwanted(tx, [child] if child else [])
    grant_slots(tx)
