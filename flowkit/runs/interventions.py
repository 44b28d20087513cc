"""A round's history for display: also who cancelled, retried or settled, and the steps that they reran."""

from typing import NamedTuple

from flowkit.runs.changes import join_names
from journal import Event
from journal.common.terminal import one_line
from projections.flows import History, Labels, StepRecord
from projections.flows import events as e

_SHOWN_CHARACTERS = 200


class Intervention(NamedTuple):
    """Something that was done to a run from outside. `by` is empty if no name was given."""

    at: int
    by: str
    description: str
    """What they did, as in "cancelled the run"."""
    event: Event


class AuditedHistory(History):
    """A `History` that also lists what people did to the run, and keeps the steps that a retry forgot."""

    def __init__(self) -> None:
        super().__init__()
        self.interventions: list[Intervention] = []
        self.set_aside: dict[str, list[StepRecord]] = {}
        """By address, oldest first, the records that were forgotten so that their steps could run anew."""

    def apply(self, event: Event, at: int) -> None:
        if type(event) in _INTERVENTIONS:
            self._note_intervention(event, at)
        super().apply(event, at)

    def _note_intervention(self, event: Event, at: int) -> None:
        match event:
            case e.CancelRequested(by):
                self.interventions.append(Intervention(at, by, "cancelled the run", event))
            case e.StepResolved(step=address, by=by):
                description = f"settled {Labels(self)[address]}: {_verdict(event)}"
                self.interventions.append(Intervention(at, by, description, event))
            case e.RunResumed(how=how, by=by) if how != "check":
                description = f"ran it again from {event.from_step}" if event.from_step else _RESUMED[how]
                repeats = f", repeating the irreversible {join_names(event.repeats)}" if event.repeats else ""
                self.interventions.append(Intervention(at, by, description + repeats, event))
                for step in filter(None, map(self.steps.get, event.forgotten)):
                    self.set_aside.setdefault(step.address, []).append(step)


_INTERVENTIONS = frozenset((e.CancelRequested, e.StepResolved, e.RunResumed))
_RESUMED = {"resume": "resumed the run", "retry": "retried the run", "adopt": "adopted new code"}


def _verdict(resolution: e.StepResolved) -> str:
    if resolution.error:
        return f"it failed with {one_line(resolution.error.message, _SHOWN_CHARACTERS)}"
    if resolution.value:
        return f"it succeeded with {one_line(bytes(resolution.value.data).decode(), _SHOWN_CHARACTERS)}"
    return "it had no effect, and runs again"
