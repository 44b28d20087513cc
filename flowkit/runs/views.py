"""A run as it is shown to people. None of this needs the run's code."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from journal import Transaction
from projections.flows import ErrorRecord, History, Labels, Run, Status, StepRecord
from projections.flows.events import StepWaiting
from projections.flows.history import Attempt, StepStatus

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """How a run has ended, or why it is parked."""

    status: Status
    value: T | None = None
    error: Exception | None = None
    reason: str = ""
    detail: str = ""
    until: int | None = None


@dataclass(frozen=True)
class StepView:
    """One step of a run."""

    name: str
    """Its label, such as `fetch#2` or `agent/think`, by which `retry` and `settle` take it."""
    record: StepRecord

    @property
    def action(self) -> str:
        return self.record.name

    @property
    def status(self) -> StepStatus:
        return self.record.status

    @property
    def attempts(self) -> list[Attempt]:
        return self.record.attempts

    @property
    def value(self) -> Any:
        """Its result, as plain JSON data."""
        return msgspec.json.decode(self.record.completion.value) if self.record.completion else None

    @property
    def cached(self) -> bool:
        return self.record.completion is not None and self.record.completion.cached

    @property
    def error(self) -> ErrorRecord | None:
        """Its latest failure, unless it has succeeded since."""
        return self.record.failure.error if self.record.failure and self.status != "completed" else None

    @property
    def wait(self) -> StepWaiting | None:
        return self.record.wait

    @property
    def progress(self) -> Any:
        return msgspec.json.decode(self.record.progress)

    def __repr__(self) -> str:
        return f"<step {self.name}: {self.status}>"


def steps_of(history: History) -> list[StepView]:
    labels = Labels(history)
    return [StepView(labels[address], record) for address, record in history.steps.items()]


def way_out(tx: Transaction, run: Run) -> list[str]:
    """Return the command that gets a stuck run going again."""
    if run.status is Status.PLAN_CHANGED:
        return ["flowkit", "adopt", "TARGET", run.id]
    if run.status is Status.IN_DOUBT:
        step = next(
            step for step in steps_of(History.read(tx, run)) if step.wait and step.wait.reason == "in_doubt"
        )
        return ["flowkit", "settle", run.id, step.name, "--rerun"]
    return ["flowkit", "resume", run.id]
