"""Keeping an action's code from new work until it has done again all that it did before."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from flowkit.engine.previews import describe_inputs
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.run import ActiveRun
from flowkit.plan.cells import Cell
from flowkit.runs.changes import some
from projections.flows import Labels, StepRecord
from projections.flows.events import TIMEOUT, ItemsListed
from projections.flows.history import owner_of

OTHER_TASK = "+"
"""Begins the cause of a call that the code's own task or thread did not make."""
_LONGEST_PAUSE_MS = 60_000
"""A longer pause between two steps is more likely a time without a worker than the code's own work."""


class Divergence(NamedTuple):
    """How code differs from its past: the steps that it has not asked for, and those that it may repeat."""

    detail: str
    unclaimed: tuple[str, ...]
    at_risk: tuple[str, ...]


class ReplayGate:
    """Belongs to one run of an action's code, so that changed code cannot act on half of its past."""

    def __init__(self, run: ActiveRun, address: str) -> None:
        history = run.history
        inner = history.enclosed_by(address)
        self.address = address
        self.has_past = bool(inner)
        self._run = run
        own = list(self._asked_within(address)) if inner else []
        self.keys_by_cause = {made.cause: each.rpartition("/")[2] for each, made in own if made.cause}
        self.left_over = {
            each: made for each, made in own if isinstance(made, StepRecord) and made.is_left_over
        }
        """The steps that adopted code need not ask for, and has not yet."""
        self.kept_keys: dict[str, list[str]] = {}
        for each, made in own:
            if isinstance(made, StepRecord) and made.is_kept:
                self.kept_keys.setdefault(made.name, []).append(each.rpartition("/")[2])
        self.held: list[Cell] = []
        """Steps that wait for the code to catch up."""
        self.live_steps = 0
        """How many of the code's steps have started and not ended."""
        self.is_concurrent = any(cause.startswith(OTHER_TASK) for cause in self.keys_by_cause)
        """Whether the code has other tasks, threads or timers than its own, or had them before."""
        self.is_in_order = address not in run.out_of_order
        """Whether it must ask in the order of the log."""
        owed = sorted((order, each) for each in inner if (order := self._asked_by(each)) is not None)
        self.unclaimed = OrderedDict((each, order) for order, each in owed)
        """The recorded steps that the code has not yet asked for again, and by when it had, in order."""
        self.last_seen = 0, ""
        """The order and the address of the latest outcome that the code has been given."""
        self.has_outcomes_waiting = False
        self.is_delivering = False
        self._began_at_order = history.order
        self.awaits_news = bool(self.unclaimed) and any(
            step.wait for each in self.unclaimed for step in history.subtree(each)
        )
        """Whether the code was parked, and has been given no outcome that it had not seen by then."""

    @property
    def is_replaying(self) -> bool:
        """Whether the code is doing again what it did before."""
        return bool(self.unclaimed) or self.awaits_news

    @property
    def has_caught_up(self) -> bool:
        return not (self.unclaimed or self.is_delivering)

    @property
    def is_stalled(self) -> bool:
        """Whether something waits for steps that the code has not asked for again."""
        return bool(self.unclaimed) and (self.has_outcomes_waiting or any(not c.settled for c in self.held))

    def holds(self, address: str, record: StepRecord | None) -> bool:
        """Return whether a step must wait. The outcomes that the code has yet to see may make it give up."""
        if record is None:
            is_to_be_rerun = address in self._run.history.generations  # Recorded steps may follow it.
            return (bool(self.unclaimed) or self.has_outcomes_waiting) and not is_to_be_rerun
        return record.was_given_up and not self.has_caught_up

    def has_asked_for_all_before(self, order: int) -> bool:
        return not self.is_in_order or next(iter(self.unclaimed.values()), order) >= order

    def note_given(self, cell: Cell) -> None:
        self.last_seen = max(self.last_seen, (cell.order, cell.last_step))
        self.awaits_news &= cell.order <= self._began_at_order

    def claim(self, address: str) -> None:
        self.unclaimed.pop(address, None)
        for step in self._run.history.subtree(address) if self.left_over else ():
            self.left_over.pop(step.address, None)

    def owe_again(self, address: str) -> None:
        self.unclaimed[address] = self._began_at_order

    def guard_against_repeat(self, name: str) -> None:
        """A new step must not take the place of one that was left over, if that may have done something."""
        for step in self.left_over.values():
            within = self._run.history.subtree(step.address)
            if (
                step.name == name
                and not step.is_repeatable
                and any(each.tier == "irreversible" or each.child for each in within)
            ):
                self.owe_again(step.address)

    def went_further_before(self, last_failure: int) -> bool:
        """Return whether the code had got past where it is: in this attempt, or as far as a wait."""
        steps = (step for each in self.unclaimed for step in self._run.history.subtree(each))
        return any(step.first_order > last_failure or (step.built_in and not step.is_timer) for step in steps)

    def milliseconds_it_took(self) -> int:
        """Return how long the code once took to give up a held step, or to ask for the next unclaimed."""
        history = self._run.history
        asked_at = min((step.started_at for step in history.subtree(next(iter(self.unclaimed)))), default=0)
        times = [time for step in history.subtree(self.address) for time in (step.started_at, step.ended_at)]
        before = max((time for time in times if time is not None and time < asked_at), default=asked_at)
        held = filter(None, (history.steps.get(cell.address) for cell in self.held if not cell.settled))
        pause = min(asked_at - before, _LONGEST_PAUSE_MS) if self.is_concurrent else 0
        return max([pause, *(step.given_up_after for step in held)])

    def divergence(self, error: BaseException | None) -> Divergence:
        """Say how the code differs from its past."""
        history, unclaimed = self._run.history, tuple(self.unclaimed)
        labels = Labels(history)
        held = [cell for cell in self.held if not cell.settled and cell.address not in history.steps]
        new = {cell.vertex.name: cell for cell in reversed(held)}
        records = (made for each in unclaimed for made in self._own_steps_at(each))
        at_risk = [record for record in records if record.name in new]
        detail = f"{labels[self.address]} no longer runs {some([labels[each] for each in unclaimed])}"
        given = StepCall(self._run, new[at_risk[0].name]).preview() if at_risk else ""
        if at_risk and (given != at_risk[0].preview or given.endswith("…")):
            detail += f" as it did: {describe_inputs(labels[at_risk[0].address], at_risk[0].preview, given)}"
        else:
            instead = f"raises {error!r}" if error else f"asks for {held[0].vertex.name}" if held else ""
            again = (
                f"may run {some([labels[each.address] for each in at_risk])} again, and " if at_risk else ""
            )
            detail += f", and {instead} instead" if instead else ""
            detail += (
                ": either its code has been edited, or it depends on something that no step recorded. "
                f"Adopting the run {again}keeps each step that it still asks for"
            )
        return Divergence(detail, unclaimed, tuple(record.address for record in at_risk))

    def _own_steps_at(self, address: str) -> list[StepRecord]:
        if step := self._run.history.steps.get(address):
            return [step]
        return [made for _, made in self._asked_within(address) if isinstance(made, StepRecord)]

    def _asked_within(self, address: str) -> Iterator[tuple[str, StepRecord | ItemsListed]]:
        """Yield the steps and fan-outs that the code itself has asked for, with those of their items."""
        history = self._run.history
        for each in history.enclosed_by(address):
            if made := history.steps.get(each) or history.listings.get(each):
                yield each, made
            if each not in history.steps:
                yield from self._asked_within(each)

    def _asked_by(self, address: str) -> int | None:
        """If the code must ask again for a step or a fan-out, return by when it had done so before."""
        history = self._run.history
        if (step := history.steps.get(address)) is not None:
            return step.asked_order if any(map(self._is_owed, history.subtree(address))) else None
        orders = map(self._asked_by, history.enclosed_by(address))
        return min((order for order in orders if order is not None), default=None)

    def _is_owed(self, step: StepRecord) -> bool:
        if step.was_given_up or step.status == "reopened" or step.excused:
            return False
        if step.is_timer:  # It has done nothing, and matters only to the order.
            return (
                self.is_in_order
                and step.name == TIMEOUT
                and step.settled
                and owner_of(step.address) == self.address
            )
        # A crash may have lost the news that its task was cancelled, which now may never get so far.
        return not (self.is_concurrent and step.status == "running" and step.tier == "sealed")
