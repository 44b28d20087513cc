"""Counting faults, and the promises that they broke."""

from collections import Counter
from dataclasses import dataclass, field

from flowkit import FlowError
from journal import JournalError
from square import SquareError


@dataclass
class Tally:
    faults: int = 0
    seen: Counter[str] = field(default_factory=Counter)
    """What else happened, to show that the faults fell where they matter."""
    broken: list[str] = field(default_factory=list)
    """The first broken promise of each fault that broke any."""

    def judge(self, check):
        """Count one fault. `check` yields the promises that it broke."""
        self.faults += 1
        try:
            found = list(check)
        except (FlowError, JournalError, SquareError) as error:
            found = [repr(error)]
        if found:
            self.broken.append(f"fault {self.faults}: {found[0]}")
