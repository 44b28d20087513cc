"""Finding the recorded steps that a replay has passed by.

Tests and callbacks are not recorded, so one may now choose another arm, or raise. Then the steps that
it had led to are left unreached, and going on would do a second thing in place of the first.
"""

from collections.abc import Iterable

from flowkit.plan.vertex import Vertex
from flowkit.runs.changes import join_names
from projections.flows import History, Labels, StepRecord
from projections.flows.labels import without_items


class ReachedSteps:
    """The steps that one part of a replay has reached."""

    def __init__(self, history: History) -> None:
        self.addresses: set[str] = set()
        self.dropped: set[str] = set()
        """What it has given up, which it may do sooner than the first run could."""
        self.losers: list[Vertex] = []
        """The members of joins that a replay has no need to look at."""
        self._history = history

    def unreached(self, addresses: Iterable[str]) -> list[StepRecord]:
        """Return the steps at these addresses, or in their fan-outs, that should have been reached."""
        history = self._history
        if not self.addresses.isdisjoint(history.generations):  # What follows a rerun comes after it.
            return []
        pending, missed = list(addresses), []
        while pending:
            if (address := pending.pop()) in self.dropped:
                continue
            if (step := history.steps.get(address)) is None:
                pending += history.enclosed_by(address)
            elif address not in self.addresses and _was_wanted(step):
                missed.append(step)
        lost = {each.key for loser in self.losers if missed for each in loser.upstream(lambda _: True)}
        missed = [step for step in missed if lost.isdisjoint(without_items(step.address).split("/"))]
        return sorted(missed, key=lambda step: step.first_order)

    def describe(self, missed: list[StepRecord], error: Exception | None) -> str:
        labels = Labels(self._history)
        why = "gives another result, or raises" if error is None else f"raises {error!r}"
        return (
            f"the run no longer comes to {join_names([labels[step.address] for step in missed])}: "
            f"a test or a callback on the way now {why}. "
            "Bring back whatever it depends on, or adopt the run to go the new way"
        )


def _was_wanted(step: StepRecord) -> bool:
    return not (step.was_given_up or step.status == "reopened" or step.excused or step.members is not None)
