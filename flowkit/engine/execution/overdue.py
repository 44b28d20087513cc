"""Waits that ended while no worker had the run. They must go on in the order in which they ended."""

from collections import deque
from collections.abc import Iterable
from itertools import groupby

from projections.flows import StepRecord

LONGEST_HOLD_SECONDS = 0.5
"""What follows one wait may be a long step, which must not keep the next wait's timer from cutting it."""


class OverdueWaits:
    """Lets them go in groups: a run of timers, or a run of waits that something woke.

    Each group should get as far as it can before the next is let go. So a signal that came in time beats
    a timer, however deep in an action's code it is awaited.
    """

    def __init__(self, steps: Iterable[StepRecord], now: int) -> None:
        ended: list[tuple[int, bool, str]] = []
        for step in steps:
            if step.wait is not None:
                times = [(step.woken_at, False)] if step.woken else []
                if step.wait.until is not None and step.wait.until <= now:
                    times.append((step.wait.until, True))
                if times:
                    ended.append((*min(times), step.address))
        ended = sorted(ended, key=lambda each: each[:2]) if len(ended) > 1 else []
        self.held = {address for _, _, address in ended}
        self._groups = deque([each[2] for each in group] for _, group in groupby(ended, lambda each: each[1]))

    def release_next(self) -> list[str]:
        """Return the addresses of the next group, in order."""
        group = self._groups.popleft()
        self.held.difference_update(group)
        return group

    def keep_behind(self, address: str) -> None:
        """Have a wait that has ended just now go on after those that are still held."""
        if self._groups and address not in self.held:
            self.held.add(address)
            self._groups[-1].append(address)
