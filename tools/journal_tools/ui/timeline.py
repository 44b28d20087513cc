"""A round's steps as rows on one time axis. A fan-out is one row, which opens into its items."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from projections.flows import History, StepRecord

STATES = ("in_doubt", "failed", "running", "waiting", "abandoned", "completed", "unreached")
"""What a step can be shown as. Of several, the first stands for them all."""

_LEAST_WIDTH = 0.8


class Row(NamedTuple):
    """One step or, if it has `counts` of its items' states, one fan-out."""

    address: str
    state: str
    steps: list[StepRecord]
    counts: Counter[str] | None = None

    @property
    def started_at(self) -> int:
        return min(step.started_at for step in self.steps)

    def ended_at(self, now: int) -> int:
        """Return when it ended, or `now`."""
        return max(step.ended_at or now for step in self.steps)


class Axis(NamedTuple):
    """The stretch of time that the rows are drawn on."""

    start: int
    end: int

    def place(self, start: int, end: int) -> tuple[float, float]:
        """Return a bar's left edge and width in percent. Even an instant gets a bar that can be seen."""
        scale = 100 / max(self.end - self.start, 1)
        width = min(max((end - start) * scale, _LEAST_WIDTH), 100)
        return round(max(min((start - self.start) * scale, 100 - width), 0), 2), round(width, 2)


def state_of(step: StepRecord) -> str:
    """Return which of `STATES` a step is in."""
    if step.wait is not None and step.wait.reason == "in_doubt" and step.resolution is None:
        return "in_doubt"
    return "waiting" if step.status == "reopened" else step.status


def overall(states: Collection[str]) -> str:
    """Return the state that stands for several."""
    return next((state for state in STATES if state in states), "unreached")


def rows_of(history: History, within: str = "") -> list[Row]:
    """Return the rows of a round, or of the items of one fan-out, in the order in which they began."""
    prefix = f"{within}:" if within else ""
    members: dict[str, list[StepRecord]] = defaultdict(list)
    for address, step in history.steps.items():
        if address.startswith(prefix):
            colon = address.find(":", len(prefix))
            members[address if colon < 0 else address[:colon]].append(step)
    rows = []
    for address, steps in members.items():
        if address in history.steps:
            rows.append(Row(address, state_of(steps[0]), steps))
        else:
            counts = _count_items(history, address, steps)
            rows.append(Row(address, overall(counts), steps, counts))
    return rows


def _count_items(history: History, fan_out: str, steps: Iterable[StepRecord]) -> Counter[str]:
    states: dict[str, str] = {}
    for step in steps:
        # What an action's own code ran counts through that action, which may have got past a failure.
        if step.address.rpartition("/")[0] not in history.steps:
            item, state = step.address[len(fan_out) :].partition("/")[0], state_of(step)
            states[item] = overall((states[item], state)) if item in states else state
    return Counter(states.values())
