"""A round's steps as rows on one time axis. A fan-out is one row, which opens into its items."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from projections.flows import History, StepRecord
from projections.flows.history import Attempt

STATES = ("in_doubt", "failed", "running", "waiting", "abandoned", "completed", "unreached")
"""What a step can be shown as. A group of steps is shown in the first of these that any of them is in."""

_MIN_WIDTH = 0.8
_MOST_ATTEMPTS = 20
_LONG_GAP_FACTOR = 3
_LONG_GAP_MS = 10_000


class Bar(NamedTuple):
    """A span of time in a row: the whole step, or one attempt."""

    start: int
    end: int
    attempt: Attempt | None = None


class Row(NamedTuple):
    """One `step`, or one fan-out with the `counts` of its items' states."""

    address: str
    state: str
    started_at: int
    ended_at: int | None
    step: StepRecord | None = None
    counts: Counter[str] | None = None

    def bars(self, now: int) -> list[Bar]:
        """Return its whole length, and then its last attempts. One with no known end is an instant."""
        end = self.ended_at or now
        attempts = self.step.attempts[-_MOST_ATTEMPTS:] if self.step else []
        running = attempts[-1] if attempts and self.state == "running" else None
        return [Bar(self.started_at, end)] + [
            Bar(each.started_at, each.ended_at or (end if each is running else each.started_at), each)
            for each in attempts
        ]


class Axis:
    """The time that some bars cover. An idle gap that would leave little room for the rest is shortened."""

    def __init__(self, bars: Iterable[Bar]) -> None:
        moments = sorted({moment for bar in bars for moment in (bar.start, bar.end)}) or [0]
        gaps = [later - earlier for earlier, later in pairwise(moments)]
        widths = _widths(gaps)
        scale = 100 / (sum(widths) or 1)
        self._percent = {
            at: offset * scale for at, offset in zip(moments, accumulate(widths, initial=0), strict=True)
        }
        self.length = moments[-1] - moments[0]
        self.breaks = [
            round(self._percent[at] + width * scale / 2, 2)
            for at, gap, width in zip(moments, gaps, widths, strict=False)
            if width < gap
        ]
        """Where it has been shortened, in percent."""

    def place(self, bar: Bar) -> tuple[float, float]:
        """Return a bar's left edge and width in percent. Even an instant gets a bar that can be seen."""
        left = self._percent[bar.start]
        width = max(self._percent[bar.end] - left, _MIN_WIDTH)
        return round(min(left, 100 - width), 2), round(width, 2)


def _widths(gaps: list[int]) -> list[float]:
    """Return how wide to draw each gap: as long as it is, unless it dwarfs all the shorter ones together."""
    rest = 0
    for longest in sorted(gaps):
        if rest and longest > max(_LONG_GAP_FACTOR * rest, _LONG_GAP_MS):
            return [gap if gap < longest else rest / _LONG_GAP_FACTOR for gap in gaps]
        rest += longest
    return list(gaps)


def state_of(step: StepRecord) -> str:
    """Return which of `STATES` a step is in."""
    if step.is_in_doubt:
        return "in_doubt"
    return "waiting" if step.status == "reopened" else step.status


def overall(states: Collection[str]) -> str:
    """Return the one state in which to show a group of steps."""
    return next((state for state in STATES if state in states), "unreached")


def _fan_out_of(address: str) -> str:
    """Return the address of the nearest fan-out around a step or another fan-out, or nothing."""
    return address.rpartition(":")[0]


def rows_of(history: History) -> dict[str, list[Row]]:
    """Return the rows within each fan-out, and under "" the round's own, in the order in which they began."""
    members: dict[str, list[StepRecord]] = defaultdict(list)
    for address, step in history.steps.items():
        members[address].append(step)
        while address := _fan_out_of(address):
            members[address].append(step)
    rows: dict[str, list[Row]] = {"": []}
    for address, steps in members.items():
        rows.setdefault(_fan_out_of(address), []).append(_row(history, address, steps))
    return rows


def _row(history: History, address: str, steps: list[StepRecord]) -> Row:
    if step := history.steps.get(address):
        return Row(address, state_of(step), step.started_at, step.ended_at, step)
    counts, ends = _count_items(history, address, steps), [step.ended_at or 0 for step in steps]
    started_at = min(step.started_at for step in steps)
    return Row(address, overall(counts), started_at, max(ends) if all(ends) else None, counts=counts)


def _count_items(history: History, fan_out: str, steps: Iterable[StepRecord]) -> Counter[str]:
    states: dict[str, str] = {}
    for step in steps:
        # What an action's own code ran counts through that action, which may have got past a failure.
        if step.address.rpartition("/")[0] not in history.steps:
            item, state = step.address[len(fan_out) :].partition("/")[0], state_of(step)
            states[item] = overall((states[item], state)) if item in states else state
    return Counter(states.values())
