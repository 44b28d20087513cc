"""Those who wait, in this process, for runs to end."""

import asyncio
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from msgspec import Struct

from flowkit.runs.stuck import find_stuck_run
from journal import JournalError, Transaction
from journal.errors import ConnectionLost
from projections.flows import Run, runs, schedules
from projections.flows.events import ENDINGS, RunCancelled, RunCompleted, RunFailed, RunParked, run_of


class RunStop(Struct, frozen=True):
    """The event that ended or parked a run, and the flow of its last round."""

    flow: str
    event: RunCompleted | RunFailed | RunCancelled | RunParked


_Waiter: TypeAlias = "asyncio.Future[RunStop | None]"

_EVENTS_PER_LOOK = 4
"""To look at one run costs about as much as to read this many events."""
_SECONDS_BETWEEN_LOOKS_AT_ALL = 1.0
_FEW_WAITERS = 16


class ResultWaiters:
    """Tells each waiter once. A run whose plan has changed is not stuck while this worker `may_match` it."""

    def __init__(self, may_match: Callable[[Run], bool]) -> None:
        self._may_match = may_match
        self._waiters: dict[str, list[_Waiter]] = {}
        self._position = 0
        self._looked_at_all = time.monotonic()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._waiters))

    def waits_for_any_but(self, ids: Container[str]) -> bool:
        return any(id not in ids for id in self._waiters)

    @contextmanager
    def expecting(self, run: str) -> Iterator[_Waiter]:
        """Give a future that is set once a run has ended or is stuck, or to nothing if it is gone."""
        future: _Waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(run, []).append(future)
        try:
            yield future
        finally:
            if future in (waiters := self._waiters.get(run, [])):
                waiters.remove(future)
                if not waiters:
                    del self._waiters[run]

    def look_for_news(self, tx: Transaction, driven_here: Container[str]) -> None:
        """Look at the runs that may have stopped since the last call.

        Of many, only those that have ended are looked at each time. The rarer ways to stop, such as behind
        a stuck child or by a prune, are not in a run's own stream, and show at the next look at all.
        """
        after, self._position, now = self._position, tx.position, time.monotonic()
        is_many = len(self._waiters) > max(_FEW_WAITERS, (tx.position - after) / _EVENTS_PER_LOOK)
        if is_many and now - self._looked_at_all < _SECONDS_BETWEEN_LOOKS_AT_ALL:
            ids = [run_of(record.stream) for record in tx.events(after=after, types=ENDINGS)]
        else:
            ids, self._looked_at_all = list(self._waiters), now
        for id in ids:
            if id not in driven_here:
                self.look(tx, id)

    def look(self, tx: Transaction, id: str) -> None:
        if id not in self._waiters:
            return
        if (run := runs.find(tx, id)) is None:
            if not schedules.is_waiting(tx, id):
                self.tell(id, None)
        elif stop := self.stop_of(tx, run):
            self.tell(id, stop)

    def tell(self, run: str, stop: RunStop | None) -> None:
        for future in self._waiters.pop(run, ()):
            if not future.done():
                future.set_result(stop)

    def fail(self, run: str, error: Exception) -> None:
        for future in self._waiters.pop(run, ()):
            if not future.done():
                future.set_exception(error)

    def report(self, run: str, journal_error: JournalError) -> None:
        """Fail a run's waiters with a journal's error, unless it is a lost connection, which is remade."""
        if not isinstance(journal_error, ConnectionLost):
            self.fail(run, journal_error)

    def stop_of(self, tx: Transaction, run: Run) -> RunStop | None:
        """Return where a run has stopped, if it has ended or is stuck."""
        is_over = run.status.ended or find_stuck_run(tx, run, self._may_match) is not None
        event = runs.outcome(tx, run) if is_over else None
        return None if event is None else RunStop(run.round_flow, event)
