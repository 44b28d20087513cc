"""A line of the published tables."""

from collections.abc import Sequence
from statistics import median, quantiles
from typing import NamedTuple


class Row(NamedTuple):
    """Our figure in each round. The target is for its ratio to `theirs`, or for itself if there are none."""

    work: str
    unit: str
    ours: Sequence[float]
    whose: str = ""
    theirs: Sequence[float] = ()
    at_least: float | None = None
    at_most: float | None = None

    @property
    def scores(self):
        """Each round's own ratio, since the machine's speed changes less within a round than between them."""
        theirs = self.theirs or [1] * len(self.ours)
        return [our / their for our, their in zip(self.ours, theirs, strict=True)]

    @property
    def met(self):
        score = median(self.scores)
        return (self.at_least or 0) <= score <= (self.at_most or score)

    def __str__(self):
        compared = f"{self.whose}: {_short(self.theirs)} | {self._ratio()}" if self.theirs else " | "
        target = f"≥ {self.at_least:,}" if self.at_least else f"≤ {self.at_most:,}" if self.at_most else ""
        verdict = "" if self.met else ", **missed**"
        return f"| {self.work} | {_short(self.ours)} {self.unit} | {compared} | {target}{verdict} |"

    def _ratio(self):
        """Return the median, and the range of the middle half."""
        scores = self.scores if len(self.scores) > 1 else self.scores * 2
        lower, middle, upper = (f"{each:.2f}" for each in quantiles(scores, method="inclusive"))
        return middle if lower == upper else f"{middle} ({lower} to {upper})"


def _short(numbers):
    rounded = float(f"{median(numbers):.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"
