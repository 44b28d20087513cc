"""Parked runs that stay warm: unowned in the journal, with their plain code still suspended here.

The journal knows nothing of this, and any worker may claim such a run and replay it. If this worker claims
it first, and all that has happened meanwhile is news that it would have taken in had it never parked, the
run goes on where it stood. Otherwise it is evicted, and resumed like any other.

To evict a run is to interrupt its code, as parking does when a run cannot stay. That writes nothing, so it is
safe at any time. Until a warm run's claim is committed, it writes nothing and starts no step.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from flowkit.engine.execution.execution import RunExecution
from flowkit.engine.runtime.services import Services
from journal import JournalError, Record, Transaction
from projections.flows import events as e
from projections.flows import runs

MOST_BYTES = 256 << 20
"""By an estimate. The run that parked last stays whatever its size, since it was in memory just now."""
_SWEEP_SECONDS = 1.0
_NEWS = (
    *(e.StepWoken, e.Signalled, e.MessageSent, e.QuestionAnswered, e.AnswerRejected),
    *(e.SlotGranted, e.SlotDelayed, e.UndoArmed, e.RunLabelled),
)
"""What others may append to a run that stays warm. Any other event, such as a repair, makes it void."""


def is_only_news(records: Iterable[Record]) -> bool:
    return all(isinstance(record.event, _NEWS) for record in records)


class _WarmRun(NamedTuple):
    execution: RunExecution
    parked: Record
    since: float
    bytes: int
    threads: int


class WarmRuns:
    """Keeps the runs that parked last, within `warm_runs`, `warm_for`, `threads` and `MOST_BYTES`."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._runs: dict[str, _WarmRun] = {}
        """Oldest first."""
        self._bytes = 0
        self._threads = 0
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._swept_through = 0

    def __contains__(self, id: str) -> bool:
        return id in self._runs

    def __len__(self) -> int:
        return len(self._runs)

    def keep(self, execution: RunExecution, parked: Record) -> None:
        """Take a run that this event has just parked."""
        services, settings = self._services, self._services.settings
        size, threads = execution.footprint()
        self._runs[execution.claim.id] = _WarmRun(execution, parked, services.loop.time(), size, threads)
        self._bytes += size
        self._threads += threads
        while self._threads > settings.threads:
            self.evict(next(id for id, each in self._runs.items() if each.threads))
        while len(self._runs) > settings.warm_runs or (self._bytes > MOST_BYTES and len(self._runs) > 1):
            self.evict(next(iter(self._runs)))
        self._sweep_later()

    def take(self, tx: Transaction, id: str) -> tuple[RunExecution, list[Record]] | None:
        """Hand back a run, with the events since it parked, if it may go on from where it stands."""
        warm = self._runs[id]
        if warm.execution.has_stale_code or not warm.execution.may_wake:
            return None
        # The event that parked it is read too, since a journal that was restored may have lost it.
        records = runs.events_after(tx, id, warm.parked.version - 1)
        if next(records, None) == warm.parked and is_only_news(news := list(records)):
            return self._remove(id), news
        return None

    def evict(self, id: str) -> None:
        if id in self._runs:
            self._remove(id).evict()

    def evict_all(self) -> None:
        for id in list(self._runs):
            self.evict(id)
        if self._sweep_timer is not None:
            self._sweep_timer.cancel()
            self._sweep_timer = None

    def _remove(self, id: str) -> RunExecution:
        warm = self._runs.pop(id)
        self._bytes -= warm.bytes
        self._threads -= warm.threads
        return warm.execution

    def _sweep_later(self) -> None:
        if self._runs and self._sweep_timer is None:
            self._sweep_timer = self._services.loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        """Evict the runs that have stayed too long, and those that have gone on or ended elsewhere."""
        services, self._sweep_timer = self._services, None
        oldest = services.loop.time() - services.settings.warm_for / 1000
        stale = [id for id, warm in self._runs.items() if warm.since < oldest]
        with suppress(JournalError), services.journal.read() as tx:  # The worker's own look reports that.
            if tx.position != self._swept_through:
                parked_at = {id: warm.parked.version for id, warm in self._runs.items()}
                stale += runs.no_longer_parked(tx, parked_at)
                self._swept_through = tx.position
        for id in stale:
            self.evict(id)
        self._sweep_later()
