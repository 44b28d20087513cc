"""A round's steps as rows on one time axis. A fan-out is one row, which opens into its items."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from flowkit.runs.interventions import AuditedHistory
from flowkit.runs.rewinding import undo_address, undo_prefix
from flowkit.runs.views import attempts_of
from projections.flows import StepRecord
from projections.flows.history import Attempt

STATES = (
    *("in_doubt", "failed", "interrupted", "running", "waiting", "abandoned"),
    *("partly_failed", "undone", "completed", "unreached"),
)
"""What a step can be shown as. A group of steps is shown in the first of these that any of them is in."""

_FAILED = {"failed", "partly_failed"}
_SETTLED = {*_FAILED, "undone", "completed", "unreached"}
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
    """One `step`, or one fan-out with the `counts` of its items' states, or one item."""

    address: str
    state: str
    started_at: int | None
    ended_at: int | None
    step: StepRecord | None = None
    counts: Counter[str] | None = None
    is_item: bool = False
    earlier: Sequence[StepRecord] = ()
    """What the step had done before it was run anew."""

    def bars(self, now: int) -> list[Bar]:
        """Return its whole length, and then its last attempts. One with no known end is an instant."""
        if self.started_at is None:
            return []
        end, records = self.ended_at or now, (*self.earlier, self.step) if self.step else ()
        attempts = [attempt for record in records for attempt in attempts_of(record)][-_MOST_ATTEMPTS:]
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


def overall(states: Collection[str], has_ended: bool) -> str:
    """Return the one state in which to show a group of steps, in a round that may have ended."""
    state = next((state for state in STATES if state in states), "unreached")
    if state in ("completed", "partly_failed") and "unreached" in states:
        return "abandoned" if has_ended else "waiting"
    return state


class Rows:
    """A round's rows, in the order in which they began.

    `within` has the round's own under "", the items of each fan-out, and the rows of each item.
    """

    def __init__(self, history: AuditedHistory, *, has_ended: bool, has_lost_worker: bool) -> None:
        self.within: dict[str, list[Row]] = {}
        self.counts: dict[str, Counter[str]] = {}
        """For each fan-out, how many of its items are in each state."""
        self._history = history
        self._has_ended = has_ended
        self._has_lost_worker = has_lost_worker
        self._undone = set(_undone_steps(history))
        self._members: dict[str, dict[str, None]] = defaultdict(dict)
        for address in history.steps:
            self._add(address)
        for address in history.listings:
            self._add(address)
        self._rows_in("")

    def state_of(self, step: StepRecord) -> str:
        """Return which of `STATES` a step is in."""
        if step.is_in_doubt:
            return "in_doubt"
        status = self._history.status_of(step)
        if status == "completed" and step.address in self._undone:
            return "undone"
        if status == "running" and self._has_lost_worker:
            return "interrupted"
        return "waiting" if status == "reopened" else status

    def _add(self, address: str) -> None:
        """Put a step or a fan-out in its item, that in its own fan-out, and so on outwards."""
        fan_out, colon, rest = address.rpartition(":")
        item = fan_out + colon + rest.partition("/")[0] if colon else ""
        is_new = item not in self._members
        self._members[item][address] = None
        if item and is_new:
            if fan_out not in self._members:
                self._add(fan_out)
            self._members[fan_out][item] = None

    def _rows_in(self, item: str) -> list[Row]:
        rows = self.within[item] = [self._row(address) for address in self._members.get(item, ())]
        return rows

    def _row(self, address: str) -> Row:
        if step := self._history.steps.get(address):
            earlier = self._history.set_aside.get(address, ())
            return Row(address, self.state_of(step), step.started_at, step.ended_at, step, earlier=earlier)
        listing = self._history.listings.get(address)
        listed = (f"{address}:{n}" for n, digest in enumerate(listing.items) if digest) if listing else ()
        items = listed if listing else self._members[address]
        rows = self.within[address] = [self._item(item, is_listed=listing is not None) for item in items]
        counts = self.counts[address] = Counter(row.state for row in rows)
        state = overall(counts, self._has_ended) if rows else "completed"
        return Row(address, state, *_span(rows), counts=counts)

    def _item(self, address: str, *, is_listed: bool) -> Row:
        """Return an item's row. If it has only one of its own, and that ended as it did, it is that."""
        rows = self._rows_in(address)
        state = self._state_of_item(address, rows, is_listed)
        if len(rows) == 1 and rows[0].state == state:
            return rows[0]
        return Row(address, state, *_span(rows), is_item=True)

    def _state_of_item(self, address: str, rows: list[Row], is_listed: bool) -> str:
        if (has_succeeded := self._history.has_succeeded(address)) is not None:
            return _state_of_success(rows) if has_succeeded else "failed"
        if not is_listed:  # Only its steps can tell. An action may have got past a failure of its own.
            outermost = (row for row in rows if row.address.rpartition("/")[0] == address)
            return overall({row.state for row in outermost}, self._has_ended)
        unsettled = {state for row in rows for state in row.counts or (row.state,)} - _SETTLED
        if unsettled or not rows:
            return overall(unsettled, self._has_ended)
        return "abandoned" if self._has_ended else "waiting"


def _state_of_success(rows: list[Row]) -> str:
    """Return the state of an item that has succeeded. A fan-out within it may have collected failures."""
    if any(not _FAILED.isdisjoint(row.counts or ()) for row in rows):
        return "partly_failed"
    return "undone" if any(row.state == "undone" for row in rows) else "completed"


def _undone_steps(history: AuditedHistory) -> Iterator[str]:
    for armed in history.undos.values():
        calls = list(history.subtree(undo_address(armed.step)))
        has_begun_last = any(
            each.address.startswith(undo_prefix(armed, len(armed.calls) - 1)) for each in calls
        )
        if has_begun_last and all(each.status == "completed" for each in calls):
            yield from (step.address for address in armed.covers for step in history.subtree(address))


def _span(rows: list[Row]) -> tuple[int | None, int | None]:
    begun = [row for row in rows if row.started_at is not None]
    ends = [row.ended_at or 0 for row in begun]
    started_at = min((row.started_at or 0 for row in begun), default=None)
    return started_at, max(ends) if ends and all(ends) else None
