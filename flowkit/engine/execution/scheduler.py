"""Driving one walk of a plan: replay what is recorded, start what is not, and notice when to stop.

Recorded outcomes are fed to the walk in the order in which they first settled, and all of them before
any new step starts. So a replay makes the same choices that the first run did.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextvars import Context
from enum import StrEnum
from operator import attrgetter

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.action import Action
from flowkit.definition.nodes import Call
from flowkit.engine.execution.decision import Blocked, Diverged, Stopped
from flowkit.engine.execution.overdue import LONGEST_HOLD_SECONDS, OverdueWaits
from flowkit.engine.execution.parking import LookAgain, ParkNow, RecordTimers, when_idle
from flowkit.engine.execution.recorder import WalkRecorder
from flowkit.engine.execution.unreached import ReachedSteps
from flowkit.engine.logs import log
from flowkit.engine.new_fields import RecordedValueReader
from flowkit.engine.previews import describe_inputs
from flowkit.engine.steps.attempts import AttemptedStep
from flowkit.engine.steps.call import StepCall, result_codec
from flowkit.engine.steps.failures import FAILED_STEP
from flowkit.engine.steps.nested import NestedRuntime
from flowkit.engine.steps.phases import StepPhase, StepState, StopReason
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.run import ActiveRun
from flowkit.engine.steps.task import StepTask
from flowkit.engine.steps.transactional import ChildStep, TransactionalStep
from flowkit.errors import InvalidValue
from flowkit.plan.cells import Cell, Frame
from flowkit.plan.vertex import Vertex
from flowkit.plan.walk import Walk
from flowkit.values.error_classes import preferring
from flowkit.values.failures import rebuild_error
from projections.flows import Labels, StepRecord
from projections.flows.events import UNDO_PREFIX, Groups, StepWaiting, StepWanted
from projections.flows.history import owner_of

_STARTS_PER_TURN = 32
"""Very many steps start over several turns of the loop, so that quick ones end before all have a task."""
_OUT_OF_ORDER = (
    "plain code cannot follow the order of its first run, and gets its steps' results as it asks: "
    "start its tasks in a fixed order, and keep other work in steps"
)
_PRIORITY = attrgetter("vertex.priority")


class _Mode(StrEnum):
    STARTING = "starting"
    DRAINING = "draining"
    """Steps under way may finish, and no other starts."""
    STOPPED = "stopped"


class StepScheduler:
    """Gives each step that the walk wants a task, and the walk each step's outcome, in the log's order.

    It is over when the root has settled, when it is told to stop, or when no step can get on by itself.
    In that last case it first offers `park_warm` the waits, and only pauses if that returns true.
    """

    def __init__(
        self,
        run: ActiveRun,
        break_down: Callable[[Exception], None],
        *,
        starts_steps: bool,
        park_warm: Callable[[Blocked], bool] | None = None,
    ) -> None:
        self.live: dict[str, StepTask] = {}
        self.break_down = break_down
        self._run = run
        self._loop = run.services.loop
        self._recorder = WalkRecorder(run, self.live, self.diverge)
        self._values = RecordedValueReader(run.history, run.writer.record)
        self._walk = Walk(self._recorder)
        self._mode = _Mode.STARTING if starts_steps else _Mode.DRAINING
        self._park_warm = park_warm
        self._on_activity: Callable[[], None] | None = None
        self._overdue: OverdueWaits
        self._overdue_timer: asyncio.TimerHandle | None = None
        self._hold_overdue(run.history.steps.values())
        self._busy: set[StepState] = set()
        self._backlog: deque[Cell] = deque()
        self._end: Blocked | Diverged | Stopped = Stopped()
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._idle_check: asyncio.Handle | asyncio.Future[None] | None = None
        self._is_advancing = False

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing will happen until someone else appends an event, or the clock moves."""
        is_active = self._busy or self._backlog or self._idle_check or self._mode is _Mode.STOPPED
        return not is_active and self._run.writer.is_clean

    async def run(
        self, root: Vertex, prefix: str, ceiling: Groups, context: Context
    ) -> Cell | Blocked | Diverged | Stopped:
        """Walk until it is over and every step has ended. Return the root's cell, or why it is unsettled."""
        frame = Frame(prefix, Ceiling(ceiling).intersect(self._run.services.settings.ceiling))
        frame.context = context
        history = self._run.history
        planned = () if prefix else (each for each in history.steps if not each.startswith(UNDO_PREFIX))
        outermost = {address.partition("/")[0].partition(":")[0] for address in planned}
        cell = self.demand(root, frame, lambda _: self.stop(), outermost)
        self._watch_for_idleness()
        await self._over
        self._park_warm = self._on_activity = None
        if self._overdue_timer is not None:
            self._overdue_timer.cancel()
        if self.live:
            await self._steps_ended("")
        self._walk.close(frame)
        self._recorder.close()
        return cell if cell.settled and not isinstance(self._end, Diverged) else self._end

    def stop(self) -> None:
        """Start nothing more, and interrupt every step."""
        self._mode = _Mode.STOPPED
        if not self._over.done():
            self._over.set_result(None)
        for step in list(self.live.values()):
            step.stop(StopReason.RUN_STOPPING)

    def drain(self, *, keeping_irreversible_only: bool) -> None:
        """Start nothing more, and let steps finish: all of them, or those that could not be rerun."""
        if self._mode is _Mode.STARTING:
            self._mode = _Mode.DRAINING
        for step in list(self.live.values()):
            # One whose start is recorded goes on even if its code has not begun, or it would be in doubt.
            must_finish = step.call.is_irreversible and step.call.record and step.call.record.unsettled
            if step.state.phase is StepPhase.WAITING or (keeping_irreversible_only and not must_finish):
                step.stop(StopReason.RUN_STOPPING)
        self._watch_for_idleness()

    def on_step_woken(self, address: str) -> None:
        """Wake a step. A `receive` waits behind those woken earlier, or it would take their messages."""
        record = self._run.history.steps.get(address)
        if record and record.wait and record.wait.reason == "message":
            self._overdue.keep_behind(address)
        self.wake(address)

    def wake(self, address: str) -> None:
        """Have a step look again, or else the action around it whose code has not been resumed."""
        while address and address not in self.live:
            address = owner_of(address)
        if address:
            self.live[address].wake()

    @property
    def is_paused(self) -> bool:
        """Whether it has paused, and no step has changed phase since."""
        return self._on_activity is not None and self._mode is _Mode.STARTING

    def pause(self, on_activity: Callable[[], None]) -> None:
        """Leave every step as it stands. `on_activity` is called if a step's phase changes anyway."""
        self._on_activity = on_activity
        for step in self.live.values():
            step.pause()

    def resume(self) -> None:
        """Go on after `pause`, with what the history has taken in since."""
        self._on_activity = None
        if self._mode is _Mode.STARTING:
            records = filter(None, (step.call.record for step in self.live.values()))
            self._hold_overdue(sorted(records, key=attrgetter("first_order")))  # As the history has them.
        for step in self.live.values():
            step.resume()
        self._watch_for_idleness()

    def codes(self) -> list[NestedRuntime]:
        """Return the runs of actions' code that are under way."""
        attempts = (step for step in self.live.values() if isinstance(step, AttemptedStep))
        return [step.code_run.nested for step in attempts if step.code_run]

    # For an action's code

    def demand(
        self, vertex: Vertex, frame: Frame, reader: Callable[[Cell], None], expected: Collection[str] = ()
    ) -> Cell:
        """Ask for a node. It must reach those of the `expected` steps and fan-outs that had begun."""
        history = self._run.history
        is_checked = expected and not history.is_of_first_release
        reached = self._recorder.reached = ReachedSteps(history) if is_checked else None
        cell = self._walk.demand(vertex, frame, reader)
        self._advance()
        self._recorder.reached = None
        if reached is None or isinstance(self._end, Diverged):
            return cell
        # Code may await an arm by itself later, so there it counts only if something else happens now.
        matters = not frame.owner or cell.error or not history.steps.keys() >= reached.addresses
        if matters and (missed := reached.unreached(expected)):
            self.diverge(reached.describe(missed, cell.error), tuple(step.address for step in missed))
        return cell

    def release_held(self, frame: Frame) -> None:
        held, frame.owner.held = frame.owner.held, []
        self._start(held)

    def give_up_replay(self, frame: Frame, error: BaseException | None = None) -> None:
        """Stop a replay that missed recorded steps. Concurrent code gets another try, in any order."""
        gate: ReplayGate = frame.owner
        if gate.is_concurrent and gate.is_in_order:
            self._run.out_of_order.add(gate.address)
            name = self._run.history.steps[gate.address].name
            log("warning", _OUT_OF_ORDER, run=self._run.id, step=name)
        detail, unclaimed, at_risk = gate.divergence(error)
        self.diverge(detail, (), unclaimed, at_risk)

    def drop(self, *cells: Cell) -> None:
        for cell in cells:
            self._walk.drop(cell)
            self._recorder.note_unwanted(cell)
        self._advance()

    def continue_after_failure(self, failed: Cell) -> None:
        if self._mode is _Mode.STARTING:
            self._walk.continue_after_failure(failed)
            self._advance()

    async def end_frame(self, frame: Frame, unread: Iterable[Cell]) -> None:
        owner = self.live[frame.prefix.removesuffix("/")]
        if self._mode is _Mode.STARTING or owner.state.stop_reason is StopReason.ABANDONED:
            cells = [cell for each in self._live_frames(frame) for cell in each.cells.values()]
            self.drop(*unread, *(cell for cell in cells if not cell.settled))
        if frame.owner.live_steps:  # Looking for them costs as much as the whole run has in flight.
            await self._steps_ended(frame.prefix)

    def doubts_with_undos(self, address: str) -> tuple[StepWaiting, ...]:
        return self._recorder.doubts_with_undos(f"{address}/")

    def diverge(
        self,
        detail: str,
        steps: tuple[str, ...],
        unclaimed: tuple[str, ...] = (),
        at_risk: tuple[str, ...] = (),
    ) -> None:
        first = self._end if isinstance(self._end, Diverged) else Diverged(detail)
        self._end = Diverged(
            first.detail, first.steps + steps, "", first.unclaimed + unclaimed, first.at_risk + at_risk
        )
        self.drain(keeping_irreversible_only=True)

    # For the steps

    def is_held_back(self, address: str) -> bool:
        return address in self._overdue.held and self._mode is _Mode.STARTING

    def has_busy_steps(self) -> bool:
        return bool(self._busy)

    def is_alone(self, address: str) -> bool:
        return all(other == address or address.startswith(f"{other}/") for other in self.live)

    def busy_changed(self, state: StepState) -> None:
        if state in self._busy:
            self._busy.remove(state)
        else:
            self._busy.add(state)
        if self._on_activity is not None:
            self._loop.call_soon(self._on_activity)
            self._on_activity = None
        if len(self._busy) <= 1:
            self._watch_for_idleness()

    def step_ended(self, step: StepTask) -> None:
        call, record = step.call, step.call.record
        del self.live[call.address]
        if (gate := call.cell.frame.owner) is not None:
            gate.live_steps -= 1
        try:
            if record is not None and step.state.stop_reason is StopReason.ABANDONED:
                self._recorder.dropped_step_ended(record)
                self._recorder.note_unwanted(call.cell)
                if not call.cell.settled:  # It was given up with the action or the item around it.
                    self.drop(*[cell for cell in call.cell.frame.cells.values() if not cell.settled])
            elif record is not None and record.settled and self._run.writer.failure is None:
                self._run.is_rerun = False
                self._settle(call.cell, record, call)
                self._advance()
            self._run.writer.flush()
        except Exception as error:
            self.break_down(error)

    def _advance(self) -> None:
        """Let the walk go as far as it can, and start the steps that it then wants."""
        if self._is_advancing:
            return
        self._is_advancing = True
        try:
            recorded: list[tuple[int, int, Cell, StepRecord]] = []
            new: list[Cell] = []
            while True:
                for cell in self._walk.take_steps():
                    if (record := self._reach(cell)) is None:
                        new.append(cell)
                    elif not self._is_same_call(cell, record):
                        continue
                    elif record.settled and not (record.was_given_up and cell.frame.owner):
                        heapq.heappush(recorded, (record.settled_order, id(cell), cell, record))
                    else:
                        new.append(cell)
                if not recorded:
                    break
                self._settle(*heapq.heappop(recorded)[2:], None)
        finally:
            self._is_advancing = False
        if new:
            self._start(new)

    def _reach(self, cell: Cell) -> StepRecord | None:
        """Note that the walk wants a step, and return its record."""
        if self._recorder.reached is not None:
            self._recorder.reached.addresses.add(cell.address)
        if (gate := cell.frame.owner) is not None and gate.left_over:
            gate.claim(cell.address)
        return self._run.history.steps.get(cell.address)

    def _is_same_call(self, cell: Cell, record: StepRecord) -> bool:
        if describe := StepCall(self._run, cell).difference_from(record):
            is_first = not isinstance(self._end, Diverged)  # Labels cost as much as the whole history.
            self.diverge(
                describe(Labels(self._run.history)[record.address]) if is_first else "", (record.address,)
            )
        return describe is None

    def _settle(self, cell: Cell, record: StepRecord, call: StepCall | None) -> None:
        if replay := self._run.dry_replay:
            replay.steps.add(record.address)
            if record.address in replay.goals and replay.goals <= replay.steps:
                self._loop.call_soon(self.stop)
        if cell.settled:
            return
        cell.order, cell.last_step = record.settled_order, record.address
        if record.status == "failed" and record.failure:
            assert isinstance(cell.vertex.node, Call)
            classes, like = cell.vertex.node.target.error_classes, call.error if call else None
            error = preferring(classes, rebuild_error, record.failure.error, like=like)
            vars(error)[FAILED_STEP] = record.address
            self._walk.settle(cell, error=error)
        elif call is not None and call.result:
            self._walk.settle(cell, call.result[0])
        else:
            assert isinstance(cell.vertex.node, Call)
            assert record.completion is not None
            try:
                what = f"the recorded result of {record.name}"
                codec, data = result_codec(cell.vertex.node), record.completion.value
                self._walk.settle(cell, self._values.result(codec, data, record.address, what))
            except InvalidValue as error:
                self.diverge(f"the code has changed: {error}", (record.address,))

    def _start(self, cells: list[Cell]) -> None:
        cells.sort(key=_PRIORITY, reverse=True)
        for cell in cells[:_STARTS_PER_TURN]:
            self._start_one(cell)
        if len(cells) > _STARTS_PER_TURN:
            if not self._backlog:
                self._loop.call_soon(self._start_backlog)
            self._backlog += cells[_STARTS_PER_TURN:]

    def _start_backlog(self) -> None:
        try:
            for _ in range(min(_STARTS_PER_TURN, len(self._backlog))):
                self._start_one(self._backlog.popleft())
        except Exception as error:
            self.break_down(error)
        if self._backlog and self._mode is not _Mode.STOPPED:
            self._loop.call_soon(self._start_backlog)
        self._watch_for_idleness()

    def _may_arm_undo(self, record: StepRecord | None) -> bool:
        """Return whether even a run that is ending starts a step: that of a child which has ended."""
        return (
            self._mode is _Mode.DRAINING and record is not None and record.child is not None and record.woken
        )

    def _start_one(self, cell: Cell) -> None:
        record, gate = self._run.history.steps.get(cell.address), cell.frame.owner
        if cell.settled or not (self._mode is _Mode.STARTING or self._may_arm_undo(record)):
            return
        if gate is not None and gate.holds(cell, record):
            gate.held.append(cell)
            return
        if record is not None and record.settled:
            # The code once gave it up, and now wants it. A replay must find it at this place in the log.
            self._run.writer.record(StepWanted(record.address))
            self._settle(cell, record, None)
            self._advance()
            return
        call = StepCall(self._run, cell)
        if gate is not None and record is None and self._stops_for_consent(call):
            return
        replay = self._run.dry_replay
        if replay and not (
            record and self._run.history.is_midway(record) and replay.runs_code_at(cell.address)
        ):
            return
        if call.is_child:
            self.live[cell.address] = ChildStep(call, self)
        elif isinstance(call.target, Action) and call.target.transactional:
            self.live[cell.address] = TransactionalStep(call, self)
        else:
            self.live[cell.address] = AttemptedStep(call, self, self)
        if gate is not None:
            gate.live_steps += 1

    def _stops_for_consent(self, new: StepCall) -> bool:
        """Adopted code must not do again, in another shape, the irreversible work that it has left over."""
        gate: ReplayGate = new.cell.frame.owner
        if gate.kept and (doubt := gate.kept.doubt(new.name)):
            detail, kept = doubt
            self.diverge(detail, (), kept, kept)
            return True
        address = new.address if new.is_irreversible or new.is_child else ""
        while address := owner_of(address):
            around = self.live.get(address)
            code = around.code_run if isinstance(around, AttemptedStep) else None
            if code and (old := code.nested.gate.might_repeat(new)):
                inputs = describe_inputs(Labels(self._run.history)[old.address], old.preview, new.preview())
                detail = f"{new.name} may repeat a step that the code has not asked for: {inputs}"
                self.diverge(detail, (), (old.address,), (old.address,))
                return True
        return False

    def _live_frames(self, frame: Frame) -> Iterable[Frame]:
        """Return an action's frame, and its items' that have steps left, though their `each` has ended."""
        frames = {frame: None}
        if not any(cell.items is not None for cell in frame.cells.values()):
            return frames
        for cell in (*(step.call.cell for step in self.live.values()), *self._backlog):
            inner: Frame | None = cell.frame
            while inner is not None and inner.owner is frame.owner and inner not in frames:
                frames[inner] = None
                inner = inner.parent
        return frames

    async def _steps_ended(self, prefix: str) -> None:
        while tasks := [step.task for address, step in self.live.items() if address.startswith(prefix)]:
            await asyncio.wait(tasks)

    # Parking

    def _watch_for_idleness(self) -> None:
        if self._idle_check is not None:
            self._idle_check.cancel()
            self._idle_check = None
        if not (self._busy or self._backlog or self._mode is _Mode.STOPPED):
            self._idle_check = self._loop.call_soon(self._consider_parking, False)

    def _after_write(self, written: "asyncio.Future[None]") -> None:
        if not written.cancelled():
            written.exception()  # The writer has reported any.
            self._watch_for_idleness()

    def _consider_parking(self, has_lingered: bool) -> None:
        self._idle_check = None
        if self._mode is not _Mode.STARTING:
            self.stop()
        elif not self._run.writer.is_clean:
            # What is being written may wake a step, as when it frees a slot for the next in line.
            self._idle_check = self._run.writer.commit()
            self._idle_check.add_done_callback(self._after_write)
        elif self._overdue.held:
            self._release_next()
            self._watch_for_idleness()
        else:
            self._park_if_worthwhile(has_lingered)

    def _hold_overdue(self, steps: Iterable[StepRecord]) -> None:
        self._overdue = OverdueWaits(steps, self._run.services.clock.now())
        if self._overdue_timer is not None:
            self._overdue_timer.cancel()
        if self._overdue.held:
            self._overdue_timer = self._loop.call_later(LONGEST_HOLD_SECONDS, self._release_all)

    def _release_next(self) -> None:
        for address in self._overdue.release_next():
            self.wake(address)

    def _release_all(self) -> None:
        while self._overdue.held:
            self._release_next()

    def _park_if_worthwhile(self, has_lingered: bool) -> None:
        waiting = [step for step in self.live.values() if step.state.phase is StepPhase.WAITING]
        codes = self.codes()
        match when_idle(self._run, waiting, codes, has_lingered=has_lingered):
            case LookAgain(seconds, counts_as_lingering):
                self._idle_check = self._loop.call_later(seconds, self._consider_parking, counts_as_lingering)
            case RecordTimers(timed):
                for code in timed:
                    code.timers.make_durable()
            case ParkNow():
                self._park(waiting, codes)

    def _park(self, waiting: list[StepTask], codes: list[NestedRuntime]) -> None:
        blocked = Blocked(tuple(wait for step in waiting for wait in step.waits))
        if self._park_warm and blocked.waits and all(step.may_stay_warm() for step in self.live.values()):
            for code in codes:
                code.flush()
            if not self._run.writer.is_clean:
                self._watch_for_idleness()
                return
            if self._park_warm(blocked):
                return
        if not isinstance(self._end, Diverged):
            self._end = blocked
        for code in codes:
            gate = code.gate
            # Out of order, a step that is waiting may yet lead to the ones that are unclaimed.
            may_catch_up = not gate.is_in_order and any(
                step.call.cell.frame.owner is gate for step in waiting
            )
            if gate.is_stalled and not may_catch_up:
                self.give_up_replay(code.frame)
        self.stop()
