"""Holding back the new steps of an action's code until it has replayed all its recorded ones."""

from collections import OrderedDict
from typing import NamedTuple

from flowkit.definition.closures import ClosureCall
from flowkit.engine.previews import describe_inputs
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.failures import is_caused_by_step
from flowkit.engine.steps.kept_steps import KeptSteps
from flowkit.engine.steps.run import ActiveRun
from flowkit.plan.cells import Cell
from flowkit.plan.past import RecordedSteps, key_of
from flowkit.runs.changes import join_names
from projections.flows import Labels, StepRecord
from projections.flows.history import owner_of


class Divergence(NamedTuple):
    """How code differs from its past: the steps that it has not asked for, and those that it may repeat."""

    detail: str
    unclaimed: tuple[str, ...]
    at_risk: tuple[str, ...]


class ReplayGate:
    """Tracks one replay of an action's code, so that changed code starts nothing halfway through it."""

    live_steps = 0
    """How many of the code's steps have started and not ended."""
    may_be_replayed = False
    """Whether the code has asked for a node, now or before."""
    is_concurrent = False
    """Whether the code has other tasks, threads or timers than its own, or had them before."""
    last_seen = 0, ""
    """The order and the address of the latest outcome that the code has been given."""
    has_outcomes_waiting = False
    is_delivering = False
    kept: KeptSteps | None = None
    awaits_new_outcome = False
    """Whether the code was parked, and has been given no outcome that it had not seen by then."""

    def __init__(self, run: ActiveRun, address: str) -> None:
        history = run.history
        self.address = address
        self.past = RecordedSteps(history, address) if history.enclosed_by(address) else None
        self.is_in_order = address not in run.out_of_order
        """Whether it must ask in the order of the log."""
        self.unclaimed: OrderedDict[str, int] = OrderedDict()
        """The recorded steps that the code has not yet asked for again, and by when it had, in order."""
        self.left_over: dict[str, StepRecord] = {}
        """The steps that adopted code need not ask for, and has not yet."""
        self.held: list[Cell] = []
        """Steps that wait for the code to catch up."""
        self._run = run
        self._began_at_order = history.order
        if past := self.past:
            self.unclaimed.update(past.must_replay(with_timeouts=self.is_in_order))
            self.left_over = {step.address: step for step in past.steps if step.is_left_over}
            self.may_be_replayed = True
            self.kept = KeptSteps(run, past) if any(step.is_kept for step in past.steps) else None
            self.is_concurrent = past.was_concurrent
            self.awaits_new_outcome = any(
                step.wait for each in self.unclaimed for step in history.subtree(each)
            )

    @property
    def is_replaying(self) -> bool:
        """Whether the code is doing again what it did before."""
        return bool(self.unclaimed) or self.awaits_new_outcome

    @property
    def has_caught_up(self) -> bool:
        return not (self.unclaimed or self.is_delivering)

    @property
    def is_stalled(self) -> bool:
        """Whether something waits for steps that the code has not asked for again."""
        return bool(self.unclaimed) and (self.has_outcomes_waiting or any(not c.settled for c in self.held))

    def holds(self, cell: Cell, record: StepRecord | None) -> bool:
        """Return whether a step must wait. The outcomes that the code has yet to see may make it give up."""
        is_to_be_rerun = cell.address in self._run.history.generations  # Recorded steps may follow it.
        if record is None:
            return (bool(self.unclaimed) or self.has_outcomes_waiting) and not is_to_be_rerun
        if type(cell.vertex.node) is ClosureCall and record.status in ("running", "waiting"):
            return not (self.has_caught_up or is_to_be_rerun)
        return record.was_given_up and not self.has_caught_up

    def has_asked_for_all_before(self, order: int) -> bool:
        return not self.is_in_order or next(iter(self.unclaimed.values()), order) >= order

    def note_given(self, cell: Cell) -> None:
        self.last_seen = max(self.last_seen, (cell.order, cell.last_step))
        self.awaits_new_outcome &= cell.order <= self._began_at_order

    def claim(self, address: str) -> None:
        self.unclaimed.pop(address, None)
        self.left_over.pop(address, None)
        if self.kept:
            self.kept.note_claim(address)

    def owe_again(self, address: str) -> None:
        self.unclaimed[address] = self._began_at_order

    def might_repeat(self, new: StepCall) -> StepRecord | None:
        """Return a left-over step whose irreversible work a new step, here or further in, might do again."""
        frame, fan_out = new.cell.frame.prefix, owner_of(new.address)
        for step in self.left_over.values():
            is_other_item = owner_of(step.address) == fan_out and step.address != frame + key_of(step.address)
            for each in (
                () if step.is_repeatable or is_other_item else self._run.history.subtree(step.address)
            ):
                # What a child does cannot be seen from here.
                if each.child or (each.tier == "irreversible" and (new.is_child or each.name == new.name)):
                    return step
        return None

    def went_further_before(self, last_failure: int, error: BaseException) -> bool:
        """Return whether the code had got past where it is: in this attempt, or as far as a wait."""
        steps = (step for each in self.unclaimed for step in self._run.history.subtree(each))
        # Other tasks go on for a moment after one has raised a step's error, and may begin steps.
        may_be_overtaken = self.is_concurrent and is_caused_by_step(error)
        return any(
            (step.first_order > last_failure and not may_be_overtaken)
            or (step.built_in and not step.is_timer)
            for step in steps
        )

    def recorded_pause_ms(self) -> int:
        """Return how long the code once took to give up a held step, or to ask for the next unclaimed."""
        assert self.past is not None
        held = filter(None, (self._run.history.steps.get(c.address) for c in self.held if not c.settled))
        pause = self.past.pause_before(next(iter(self.unclaimed))) if self.is_concurrent else 0
        return max([pause, *(step.given_up_after for step in held)])

    def divergence(self, error: BaseException | None) -> Divergence:
        """Say how the code differs from its past."""
        history, unclaimed = self._run.history, tuple(self.unclaimed)
        labels = Labels(history)
        held = [cell for cell in self.held if not cell.settled and cell.address not in history.steps]
        new = {cell.vertex.name: cell for cell in reversed(held)}
        assert self.past is not None
        at_risk = [step for each in unclaimed for step in self.past.steps_at(each) if step.name in new]
        detail = f"{labels[self.address]} no longer runs {join_names([labels[each] for each in unclaimed])}"
        given = StepCall(self._run, new[at_risk[0].name]).preview() if at_risk else ""
        if at_risk and (given != at_risk[0].preview or given.endswith("…")):
            detail += f" as it did: {describe_inputs(labels[at_risk[0].address], at_risk[0].preview, given)}"
        else:
            instead = f"raises {error!r}" if error else f"asks for {held[0].vertex.name}" if held else ""
            again = (
                f"may run {join_names([labels[each.address] for each in at_risk])} again, and "
                if at_risk
                else ""
            )
            detail += f", and {instead} instead" if instead else ""
            detail += (
                ": either its code has been edited, or it depends on something that no step recorded. "
                f"Adopting the run {again}keeps each step that it still asks for"
            )
        return Divergence(detail, unclaimed, tuple(record.address for record in at_risk))
