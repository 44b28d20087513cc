"""A round's steps as rows on one time axis. A fan-out is one row, which opens into its items."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from projections.flows import History, StepRecord

STATES = ("in_doubt", "failed", "running", "waiting", "abandoned", "completed", "unreached")
"""What a step can be shown as. Of several, the first stands for them all."""

_LEAST_WIDTH = 0.8


class Row(NamedTuple):
    """One `step`, or one fan-out with the `counts` of its items' states."""

    address: str
    state: str
    started_at: int
    ended_at: int | None
    step: StepRecord | None = None
    counts: Counter[str] | None = None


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


def fan_out_of(address: str) -> str:
    """Return the address of the nearest fan-out around a step or another fan-out, or nothing."""
    return address.rpartition(":")[0]


def rows_of(history: History) -> dict[str, list[Row]]:
    """Return the rows within each fan-out, and under "" the round's own, in the order in which they began."""
    members: dict[str, list[StepRecord]] = defaultdict(list)
    for address, step in history.steps.items():
        members[address].append(step)
        while address := fan_out_of(address):
            members[address].append(step)
    rows: dict[str, list[Row]] = {"": []}
    for address, steps in members.items():
        rows.setdefault(fan_out_of(address), []).append(_row(history, address, steps))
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
