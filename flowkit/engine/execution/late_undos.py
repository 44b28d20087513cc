"""Arming the undo of a node that the walk has given up, but whose steps complete all the same.

A thread that has lost a race, or has outlived its caller, cannot be stopped. So the node is walked again
on the side, with what the history holds. That walk starts no step, and records nothing but undos.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import suppress

from flowkit.definition.nodes import Call
from flowkit.engine.execution.recorded_choices import RecordedChoices
from flowkit.engine.steps.call import result_codec
from flowkit.errors import InvalidValue
from flowkit.plan.cells import Cell
from flowkit.plan.walk import UndoCalls, Walk
from projections.flows import History


class LateUndos(RecordedChoices):
    """The choices of those side walks. `live` holds the addresses of the steps under way."""

    def __init__(
        self, history: History, live: Container[str], arm: Callable[[Cell, UndoCalls], None]
    ) -> None:
        super().__init__(history)
        self._live = live
        self._arm = arm
        self._waiting: dict[str, set[Cell]] = defaultdict(set)

    def watch(self, undo: Cell) -> None:
        """Arm an undo if its node has succeeded by now, or else look again when a step of it ends."""
        walk = Walk(self)
        walk.demand(undo.vertex, undo.frame.copy_for(undo.vertex), lambda _: None)
        while steps := walk.take_steps():
            for step in steps:
                record, call = self._history.steps.get(step.address), step.vertex.node
                if record and record.status == "completed" and record.completion and isinstance(call, Call):
                    with suppress(InvalidValue):
                        walk.settle(step, result_codec(call).recall(record.completion.value, call.name))
                elif step.address in self._live or step.address in self._history.doubts:
                    self._waiting[step.address].add(undo)

    def waits_for(self, address: str) -> bool:
        return address in self._waiting

    def step_ended(self, address: str) -> None:
        for undo in self._waiting.pop(address, ()):
            self.watch(undo)

    def arm(self, cell: Cell, calls: UndoCalls) -> None:
        self._arm(cell, calls)
