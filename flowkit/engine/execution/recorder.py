"""Recording the choices that a walk makes, so that a replay makes the same."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from flowkit.definition.nodes import Call
from flowkit.engine.recorded import stored_input
from flowkit.engine.steps.phases import StopReason
from flowkit.engine.steps.run import ActiveRun
from flowkit.engine.steps.task import StepTask
from flowkit.plan.walk import Cell
from flowkit.runs import transitions
from flowkit.runs.topics import message_topic
from projections.flows import StepRecord
from projections.flows import events as e


class WalkRecorder:
    """The walk's `Memory`: which members decided a join, which undos are armed, and what it gave up."""

    def __init__(self, run: ActiveRun, live: Mapping[str, StepTask]) -> None:
        self._run_id = run.id
        self._history = run.history
        self._writer = run.writer
        self._live = live

    def decision(self, address: str) -> tuple[int, ...] | None:
        record = self._history.steps.get(address)
        return record.members if record else None

    def decide(self, address: str, name: str, members: tuple[int, ...]) -> None:
        self._writer.record(e.JoinDecided(address, name, members))

    def arm(self, cell: Cell, calls: list[tuple[Call[Any], dict[str, Any]]]) -> None:
        if cell.address not in self._history.undos:
            stored = tuple(
                e.StoredCall(
                    call.name,
                    stored_input(call.target, arguments, self._history, f"the undo {call.name}"),
                    cell.ceiling.groups,
                )
                for call, arguments in calls
            )
            covers = tuple(cell.frame.prefix + key for key in cell.vertex.covered_keys())
            self._writer.record(e.UndoArmed(cell.address, stored, covers))

    def drop(self, address: str, *, unread: bool) -> None:
        if step := self._live.get(address):
            step.stop(StopReason.ABANDONED)
        for record in self._history.subtree(address):
            if inner := self._live.get(record.address):
                inner.stop(StopReason.ABANDONED)
            else:
                self.abandon(record, unread=unread and record.address == address)

    def abandon(self, record: StepRecord, *, unread: bool) -> None:
        """Give back what a step holds, now that nothing wants its result."""
        if record.settled and unread and (message := record.message):
            self._writer.record(e.MessageReturned(message.name, message.sent, record.address))
            self._writer.post(partial(transitions.wake, topic=message_topic(self._run_id, message.name)))
        elif not record.settled:
            # A child is let go on each replay too, in case a crash came between the two writes.
            holds_something = record.registered or record.child is not None
            if record.status != "abandoned":
                self._writer.record(e.StepAbandoned(record.address))
            if holds_something:
                self._writer.post(
                    partial(transitions.let_go, children=[record.child] if record.child else [])
                )
