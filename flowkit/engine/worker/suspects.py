"""Finding the one run that kills workers, among the many that die with it."""

import time
from collections.abc import Mapping

from flowkit.engine.execution.execution import RunExecution

_SUSPECT_FROM_CRASHES = 2


class Suspects:
    """Finds the run that kills workers by bisection, and lets other runs be claimed freely.

    Of the runs with the most crashes it claims half, and the rest once those have made progress. So each
    crash halves the runs that have the most, until one is left.
    """

    def __init__(self, executions: Mapping[str, RunExecution], lease_ms: int) -> None:
        self.has_blamed_a_run = False
        """Whether the latest death was blamed on one run, which clears the rest."""
        self._executions = executions
        self._lease_seconds = lease_ms / 1000
        self._batch: list[str] = []
        self._held: set[str] = set()
        self._halved_at = 0
        self._hold_until = 0.0

    def held(self) -> set[str]:
        """Return the runs that must wait for the batch that is being tried."""
        if not self._is_trying_batch():
            self._held.clear()
        return self._held

    def choose(self, crashes: Mapping[str, int]) -> list[str]:
        """Return which runs to claim now, given how many workers in a row each has lost."""
        suspects = [id for id, count in crashes.items() if count >= _SUSPECT_FROM_CRASHES]
        if suspects and not self.has_blamed_a_run:
            if not self._is_trying_batch():
                most = max(crashes.values())
                leaders = [id for id in suspects if crashes[id] == most]
                self._batch = leaders if most == self._halved_at else leaders[: (len(leaders) + 1) // 2]
                self._halved_at = most
                # An innocent step may take hours, and a deadly one may take longer than the last hold.
                self._hold_until = time.monotonic() + self._lease_seconds * 2 ** (
                    most - _SUSPECT_FROM_CRASHES
                )
            self._held |= set(suspects) - set(self._batch)
            return [id for id in crashes if id not in self._held]
        return list(crashes)

    def _is_trying_batch(self) -> bool:
        owned = filter(None, map(self._executions.get, self._batch))
        return time.monotonic() < self._hold_until and any(each.crashes for each in owned)
