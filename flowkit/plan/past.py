"""The steps that an action's code asked for before this replay, read from the run's history."""

from collections.abc import Iterator

from projections.flows import History, StepRecord
from projections.flows.events import TIMEOUT, ItemsListed
from projections.flows.history import owner_of

OTHER_TASK = "+"
"""Begins the cause of a call that the code's own task or thread did not make."""
_LONGEST_PAUSE_MS = 60_000
"""A longer pause between two steps is more likely a time without a worker than the code's own work."""


class RecordedSteps:
    """The steps directly within one action, and within the items of its fan-outs."""

    def __init__(self, history: History, address: str) -> None:
        self._history = history
        self._address = address
        made = dict(self._made_within(address))
        self.steps = [each for each in made.values() if isinstance(each, StepRecord)]
        self.keys_by_cause = {each.cause: key_of(at) for at, each in made.items() if each.cause}
        self.was_concurrent = any(cause.startswith(OTHER_TASK) for cause in self.keys_by_cause)

    def must_replay(self, *, with_timeouts: bool) -> list[tuple[str, int]]:
        """Return the addresses that a replay must ask for again, each with its `asked_order`, sorted."""
        orders = (
            (each, self._asked_by(each, with_timeouts)) for each in self._history.enclosed_by(self._address)
        )
        return sorted(
            ((each, order) for each, order in orders if order is not None), key=lambda pair: pair[1]
        )

    def steps_at(self, address: str) -> list[StepRecord]:
        """Return the step at an address, or those of the fan-out there."""
        if step := self._history.steps.get(address):
            return [step]
        return [each for _, each in self._made_within(address) if isinstance(each, StepRecord)]

    def pause_before(self, address: str) -> int:
        """Return for how many milliseconds nothing had happened in the code before it asked for a step."""
        history = self._history
        asked_at = min((step.started_at for step in history.subtree(address)), default=0)
        times = [time for step in history.subtree(self._address) for time in (step.started_at, step.ended_at)]
        before = max((time for time in times if time is not None and time < asked_at), default=asked_at)
        return min(asked_at - before, _LONGEST_PAUSE_MS)

    def _made_within(self, address: str) -> Iterator[tuple[str, StepRecord | ItemsListed]]:
        history = self._history
        for each in history.enclosed_by(address):
            if made := history.steps.get(each) or history.listings.get(each):
                yield each, made
            if each not in history.steps:
                yield from self._made_within(each)

    def _asked_by(self, address: str, with_timeouts: bool) -> int | None:
        history = self._history
        if (step := history.steps.get(address)) is not None:
            is_owed = any(self._is_owed(each, with_timeouts) for each in history.subtree(address))
            return step.asked_order if is_owed else None
        orders = (self._asked_by(each, with_timeouts) for each in history.enclosed_by(address))
        return min((order for order in orders if order is not None), default=None)

    def _is_owed(self, step: StepRecord, with_timeouts: bool) -> bool:
        if step.was_given_up or step.status == "reopened" or step.excused:
            return False
        if step.is_timer:  # It has done nothing, and matters only to the order.
            is_own_timeout = step.name == TIMEOUT and owner_of(step.address) == self._address
            return with_timeouts and is_own_timeout and step.settled
        # A crash may have lost the news that its task was cancelled, which now may never get so far.
        return not (self.was_concurrent and step.status == "running" and step.tier == "sealed")


def key_of(address: str) -> str:
    return address.rpartition("/")[2]
