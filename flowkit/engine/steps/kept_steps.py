"""Finding the call in an action's code that a step named in `adopt(keep=...)` stands for.

It is given to the first call of its name that has no record. That call may instead be one that was inserted
ahead of it. So no new step starts until the code has come straight back to a later step of its past, which
shows that there was no other call to choose, or until somebody has seen the call and kept the step again.
"""

from collections.abc import Container

from flowkit.definition.nodes import Call
from flowkit.engine.previews import preview_of
from flowkit.engine.steps.run import ActiveRun
from flowkit.plan.past import RecordedSteps, key_of
from flowkit.plan.vertex import Vertex
from projections.flows import Labels
from projections.flows.events import StepKept


class KeptSteps:
    """Belongs to one run of an action's code."""

    def __init__(self, run: ActiveRun, past: RecordedSteps) -> None:
        self._run = run
        self._was_concurrent = past.was_concurrent
        self._recorded = {key_of(step.address) for step in past.steps}
        by_key = {
            key_of(step.address): step for step in reversed(past.steps) if step.is_kept or step.is_repeatable
        }
        self._waiting = sorted(by_key.values(), key=lambda step: step.first_order)
        """Those that a new call may take the place of, whether or not they are kept."""
        self._unproved: dict[str, tuple[StepKept, str]] = {}
        self._can_be_proved = True

    def key_for(self, vertex: Vertex, own: str, taken: Container[str]) -> str | None:
        """Return the key of the kept step that a call stands for, if it has no record at its `own`."""
        steps = [s for s in self._waiting if s.name == vertex.name and key_of(s.address) not in taken]
        if not steps or (own in self._recorded and own not in taken):
            return None
        self._waiting.remove(step := steps[0])
        if not step.is_kept:
            return None
        kept = StepKept(step.address, vertex.cause, vertex.input_digest)
        if step.is_confirmed:
            self._record(kept)
        else:
            self._unproved[step.address] = kept, _describe(vertex)
            self._can_be_proved &= not self._was_concurrent  # Tasks may come in any order.
        return key_of(step.address)

    def note_claim(self, address: str) -> None:
        """Note that the code has asked for a step again."""
        steps = self._run.history.steps
        if not self._unproved or (claimed := steps.get(address)) is None or claimed.is_kept:
            return
        self._can_be_proved &= all(steps[each].first_order < claimed.first_order for each in self._unproved)
        if self._can_be_proved:
            for kept, _ in self._unproved.values():
                self._record(kept)
            self._unproved.clear()

    def doubt(self, new: str) -> tuple[str, tuple[str, ...]] | None:
        """If a new step must not start, say why, and give the addresses of the kept steps in question."""
        if not self._unproved:
            return None
        labels = Labels(self._run.history)
        pairs = ", ".join(f"{labels[address]} for {call}" for address, (_, call) in self._unproved.items())
        detail = (
            f"it is not clear which call a kept step stands for, since the code also asks for a new {new}. "
            f"To take {pairs}, adopt the run again with the same `keep`. "
            "Otherwise deploy and adopt one of the edits at a time"
        )
        return detail, tuple(self._unproved)

    def _record(self, kept: StepKept) -> None:
        """From now on the step is that call's own, unless its input has yet to be worked out."""
        if kept.input_digest:
            self._run.writer.record(kept)


def _describe(vertex: Vertex) -> str:
    call = vertex.node
    assert isinstance(call, Call)
    given = "" if call.reads else f" with the input {preview_of(call.target.contract.encode(call.arguments))}"
    return f"the call at {call.site}{given}"
