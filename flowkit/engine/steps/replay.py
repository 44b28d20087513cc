"""Keeping an action's code from new work until it has done again all that it did before."""

from collections import OrderedDict

from flowkit.engine.previews import describe_inputs
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.run import ActiveRun
from flowkit.plan.cells import Cell
from flowkit.runs.changes import some
from projections.flows import Labels, StepRecord
from projections.flows.events import TIMEOUT
from projections.flows.history import owner_of

OTHER_TASK = "+"
"""Begins the cause of a call that the code's own task or thread did not make."""
_LONGEST_PAUSE_MS = 60_000
"""A longer pause between two steps is more likely a time without a worker than the code's own work."""


class ReplayGate:
    """Belongs to one run of an action's code, so that changed code cannot act on half of its past."""

    def __init__(self, run: ActiveRun, address: str) -> None:
        history = run.history
        inner = history.enclosed_by(address)
        self.address = address
        self.has_past = bool(inner)
        self.keys_by_cause = {
            made.cause: each.rpartition("/")[2]
            for each in inner
            if (made := history.steps.get(each) or history.listings.get(each)) and made.cause
        }
        self.held: list[Cell] = []
        """Steps that wait for the code to catch up."""
        self.live_steps = 0
        """How many of the code's steps have started and not ended."""
        self.is_concurrent = any(cause.startswith(OTHER_TASK) for cause in self.keys_by_cause)
        """Whether the code has other tasks, threads or timers than its own, or had them before."""
        self.is_in_order = address not in run.out_of_order
        """Whether it must ask in the order of the log."""
        self._run = run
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

    def owe_again(self, key: str) -> None:
        self.unclaimed[f"{self.address}/{key}"] = self._began_at_order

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

    def divergence(self, error: BaseException | None) -> tuple[str, tuple[str, ...]]:
        """Say how the code differs from its past, and give the steps that it no longer asks for."""
        history, unclaimed = self._run.history, tuple(self.unclaimed)
        labels = Labels(history)
        dropped = some([labels[address] for address in unclaimed])
        held = [cell for cell in self.held if not cell.settled and cell.address not in history.steps]
        for record in filter(None, map(history.steps.get, unclaimed)):
            if twin := next((cell for cell in held if cell.vertex.name == record.name), None):
                if (given := StepCall(self._run, twin).preview()) != record.preview or given.endswith("…"):
                    inputs = describe_inputs(labels[record.address], record.preview, given)
                    return f"{labels[self.address]} no longer runs {dropped} as it did: {inputs}", unclaimed
                break
        instead = f", and asks for {held[0].vertex.name} instead" if held else ""
        instead = instead if error is None else f", and raises {error!r} instead"
        why = "its code has been edited, or it depends on something that no step recorded"
        return f"{labels[self.address]} no longer runs {dropped}{instead}: either {why}", unclaimed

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
