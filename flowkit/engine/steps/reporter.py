"""Telling observers of one step's attempts."""

import asyncio
import time
from contextvars import Context, copy_context
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from flowkit.engine.observing.reports import AttemptReport, AttemptStatus
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.run import ActiveRun
from projections.flows import StepRecord


class _Entered(NamedTuple):
    attempt: AttemptReport
    context: Context
    since: float


class AttemptReporter:
    """Reports each outcome that the step's record gains, once it is durable. A replayed step has none."""

    def __init__(self, call: StepCall) -> None:
        self._call = call
        self._observers = call.run.services.observers
        self._reported_order = call.record.settled_order if call.record else 0
        self._entered: _Entered | None = None

    def enter(self, number: int, *, resumed: bool) -> None:
        """In the context that an action's code is about to run in."""
        attempt = replace(self._report(number, "running"), resumed=resumed)
        self._observers.enter_attempt(attempt)
        self._entered = _Entered(attempt, copy_context(), time.monotonic())

    def turn_ended(self) -> None:
        entered, self._entered = self._entered, None
        record, writer = self._call.record, self._call.run.writer
        seconds = time.monotonic() - entered.since if entered else 0
        interrupted = entered and replace(entered.attempt, status="interrupted", seconds=seconds)
        context = entered.context if entered else self._call.cell.new_context()
        if record is None or record.settled_order == self._reported_order or record.is_timer:
            self._tell(interrupted, context)
            return
        self._reported_order = record.settled_order
        ended = replace(
            self._outcome(record), resumed=bool(entered and entered.attempt.resumed), seconds=seconds
        )
        if writer.is_clean and writer.failure is None:
            self._tell(ended, context)
        else:
            writer.commit().add_done_callback(partial(self._committed, ended, interrupted, context))

    def _committed(
        self,
        ended: AttemptReport,
        interrupted: AttemptReport | None,
        context: Context,
        commit: "asyncio.Future[None]",
    ) -> None:
        self._tell(interrupted if commit.exception() else ended, context)

    def _tell(self, attempt: AttemptReport | None, context: Context) -> None:
        if attempt is not None:
            self._observers.tell_of_attempt(attempt, context)

    def _outcome(self, record: StepRecord) -> AttemptReport:
        last = record.attempts[-1]
        if record.status == "completed" and record.completion:
            report = self._report(last.number, "completed")
            return replace(report, ended_at=last.ended_at, cached=record.completion.cached)
        report = self._report(last.number, "failed" if record.status == "failed" else "retrying")
        return replace(report, ended_at=last.ended_at, error=last.error)

    def _report(self, number: int, status: AttemptStatus) -> AttemptReport:
        return _report_of(self._call.run, self._call.name, self._call.address, number, status)


def report_late_result(run: ActiveRun, record: StepRecord) -> None:
    """Report a result that has been recorded while no task carried its step, once that is durable."""
    observers, variables = run.services.observers, run.services.registry.variables
    if not observers.follow_attempts:
        return
    report = _report_of(run, record.name, record.address, record.attempt, "completed")
    report, context = (
        replace(report, ended_at=record.ended_at),
        variables.restore_known(run.history.variables),
    )

    def committed(commit: "asyncio.Future[None]") -> None:
        if not commit.exception():
            observers.tell_of_attempt(report, context)

    run.writer.commit().add_done_callback(committed)


def _report_of(run: ActiveRun, name: str, address: str, number: int, status: AttemptStatus) -> AttemptReport:
    record, started_at = run.history.steps.get(address), run.services.clock.now()
    # It began with the first of the starts that a park or a crash has cut short.
    for age, start in enumerate(reversed(record.attempts if record else [])):
        if start.ended_at is not None and (age or status == "running"):
            break
        started_at = start.started_at
    return AttemptReport(
        run=run.id,
        flow=run.history.flow,
        action=name,
        address=address,
        number=number,
        status=status,
        started_at=started_at,
    )
