"""Irreversible steps that may have taken effect, though the journal has no outcome for them.

A walk that comes to such a step learns its outcome, or puts it in doubt. But a run that is cancelled, past
its deadline or failing does not come to it, nor does one in which it has lost a race, and its undo would
never run. So these steps are dealt with around each walk:

- One that commits in another database is looked up there first, which also shuts out a stalled worker.
- If that fails, the walk may still try it again. If the walk gives it up instead, it is in doubt.
- One that has no key, and may have an undo, is in doubt at once.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from flowkit.definition.action import is_async
from flowkit.engine.execution.late_results import UNREACHED, LateResults, Planner
from flowkit.engine.logs import log
from flowkit.engine.steps.doubts import (
    WORKER_STOPPED,
    codec_of,
    doubt_if_unverified,
    in_doubt,
    verdict_on_given_up,
)
from flowkit.engine.steps.run import ActiveRun
from flowkit.runs.consent import may_have_committed
from flowkit.values.failures import record_error
from journal import Event
from projections.flows import StepRecord
from projections.flows import events as e

_LOOKUP_SECONDS = 10
_NO_CODE = (
    "this worker has no code that can look up its commit: give its action to the engine in `flows=[...]`"
)


class LostCommits:
    """Those of one run. `steps.outside` says how a step is looked up."""

    def __init__(self, run: ActiveRun, results: LateResults) -> None:
        self._run = run
        self._history = history = run.history
        self._results = results
        irreversible = [step for step in history.steps.values() if step.tier == "irreversible"]
        self._open = {step.address: step for step in irreversible if may_have_committed(step)}
        self._keyless = [
            step
            for step in irreversible
            if step.unsettled and step.status == "running" and step.idempotency_key is None
        ]
        self._asked: dict[tuple[str, bool], e.StepResolved | None] = {}
        """By a step's address and whether the run was halted, its verdict when it was last looked up."""
        self._unaccounted: set[str] = set()

    @property
    def are_in_doubt(self) -> bool:
        """Whether a step could not be looked up or reached, so that even a cancel must wait."""
        return not self._unaccounted.isdisjoint(self._history.doubts)

    def are_due(self, *, is_halted: bool) -> bool:
        return bool(self._to_ask(is_halted=is_halted))

    def doubt_those_without_keys(self) -> None:
        steps, self._keyless = self._keyless, []
        for step in steps:
            if self._results.may_have_undo(step.address):
                self._run.writer.record(self._doubt(step, WORKER_STOPPED))

    async def look_up(self, plan: Planner, *, is_halted: bool) -> None:
        """Record the result of each step that has committed."""
        if not (steps := self._to_ask(is_halted=is_halted)):
            return
        for step in steps:
            self._open[step.address], self._asked[step.address, is_halted] = step, step.resolution
            self._unaccounted.discard(step.address)
            self._run.unverified.pop(step.address, None)
        found = list(filter(None, await asyncio.gather(*map(self._find, steps))))
        unreached = await self._results.record(found, plan)
        for step in (self._open[result.step] for result in found):
            if step.address in unreached:
                self._leave_unverified(step, UNREACHED)
            else:
                self._run.services.spawn(self._forget(step, self._run.writer.commit()))

    async def account_for_given_up(self, plan: Planner) -> bool:
        """Show the doubts that the walk has left behind, or record their verdicts. Say if there was any."""
        run, history = self._run, self._history
        for address in list(run.unverified):
            doubt_if_unverified(run, address)
        verdicts = list(filter(None, [verdict_on_given_up(run, each) for each in list(history.doubts)]))
        run.writer.record(*(each for each in verdicts if not isinstance(each, e.StepCompleted)))
        results = [each for each in verdicts if isinstance(each, e.StepCompleted)]
        for address in await self._results.record(results, plan):
            self._unaccounted.add(address)
            run.writer.record(self._doubt(history.steps[address], UNREACHED))
        return bool(verdicts)

    def _to_ask(self, *, is_halted: bool) -> list[StepRecord]:
        history = self._history
        of_this_round = (each for each, step in self._open.items() if history.steps.get(each) is step)
        steps = filter(None, map(history.steps.get, {*of_this_round, *history.doubts, *self._run.unverified}))
        due = (step for step in steps if step.commits_outside and self._is_due(step, is_halted))
        return sorted(due, key=lambda step: step.first_order)

    def _is_due(self, step: StepRecord, is_halted: bool) -> bool:
        """To settle a step with a rerun is to have it looked up again. Any other verdict stands."""
        if step.settled or (self._history.unwinding and not step.address.startswith(e.UNDO_PREFIX)):
            return False
        asked = step.address, is_halted
        if step.resolution is None:
            return asked not in self._asked and (is_halted or step.address in self._open)
        return step.resolution.verdict == "rerun" and self._asked.get(asked) is not step.resolution

    async def _find(self, step: StepRecord) -> e.StepCompleted | None:
        if (records := self._records_of(step)) is None:
            if self._results.may_have_undo(step.address):
                self._leave_unverified(step, _NO_CODE)
            return None
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                now = self._run.services.clock.now()
                result = await self._call(records.find, step.idempotency_key, len(step.attempts), now)
        except Exception as error:
            self._leave_unverified(
                step, f"its commit could not be looked up: {str(record_error(error))[:400]}"
            )
            return None
        return None if result is None else e.StepCompleted(step.address, msgspec.Raw(result))

    def _leave_unverified(self, step: StepRecord, why: str) -> None:
        self._unaccounted.add(step.address)
        if (shown := self._history.doubts.get(step.address)) is None:
            self._run.unverified[step.address] = self._doubt(step, why)
        elif shown.detail != why and not step.resolution:
            self._run.writer.record(self._doubt(step, why))

    def _doubt(self, step: StepRecord, why: str) -> Event:
        return in_doubt(step.address, step.name, codec_of(self._run, step), why)

    def _records_of(self, step: StepRecord) -> Any:
        registry = self._run.services.registry
        return registry.commit_records_of(registry.get(step.name, step.origin))

    async def _forget(self, step: StepRecord, recorded: "asyncio.Future[None]") -> None:
        try:
            await recorded
            await self._call(self._records_of(step).forget, step.idempotency_key)
        except Exception as error:
            log(
                "warning",
                "a step was not tidied up",
                run=self._run.id,
                step=step.name,
                error=repr(error),
            )

    async def _call(self, function: Callable[..., Any], *given: object) -> Any:
        threads = self._run.services.threads
        return await (function(*given) if is_async(function) else threads.call(function, *given))
