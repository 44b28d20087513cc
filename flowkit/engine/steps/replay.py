"""Keeping an action's code from new work until it has asked again for all that it did before."""

from flowkit.plan.cells import Cell
from flowkit.runs.changes import some
from projections.flows import History, Labels, StepRecord


class ReplayGate:
    """Belongs to one run of an action's code, so that changed code cannot act on half of its past."""

    def __init__(self, history: History, address: str) -> None:
        self.unclaimed = history.owed_by(address)
        """The recorded steps that the code has not yet asked for again."""
        self.held: list[Cell] = []
        """New steps that wait for those to be claimed."""
        self.live_steps = 0
        """How many of the code's steps have started and not ended."""
        self.is_concurrent = False
        """Whether the code has awaited nodes from several tasks or threads."""
        self.awaits_news = bool(self.unclaimed) and any(
            step.wait for inner in self.unclaimed for step in history.subtree(inner)
        )
        """Whether the code was parked, and has been given no outcome that it had not seen by then."""
        self._history = history
        self._address = address

    @property
    def is_replaying(self) -> bool:
        """Whether the code is doing again what it did before."""
        return bool(self.unclaimed) or self.awaits_news

    def went_on_without(self, step: StepRecord) -> bool:
        """Whether the code gave a step up and went on. The step must not end differently in the replay."""
        later = (each for inner in self.unclaimed for each in self._history.subtree(inner))
        return step.status == "abandoned" and any(
            0 < step.given_up_order < each.first_order for each in later
        )

    def divergence(self) -> tuple[str, tuple[str, ...]]:
        """Say how the code differs from its past, and give the steps that it no longer asks for."""
        history, labels = self._history, Labels(self._history)
        unclaimed = sorted(
            self.unclaimed, key=lambda inner: min(step.first_order for step in history.subtree(inner))
        )
        dropped = some([labels[address] for address in unclaimed])
        instead = f", and asks for {self.held[0].vertex.name} instead" if self.held else ""
        return f"the code has changed: {labels[self._address]} no longer runs {dropped}{instead}", tuple(
            unclaimed
        )
