"""Those who wait, in this process, for runs to end."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from msgspec import Struct

from flowkit.runs.stuck import find_stuck_run
from journal import JournalError, Transaction
from journal.errors import ConnectionLost
from projections.flows import Run, runs
from projections.flows.events import RunCancelled, RunCompleted, RunFailed, RunParked


class Stop(Struct, frozen=True):
    """The event that ended or parked a run, and the flow of its last round."""

    flow: str
    event: RunCompleted | RunFailed | RunCancelled | RunParked


_Waiter: TypeAlias = "asyncio.Future[Stop | None]"


class ResultWaiters:
    """Tells each waiter once. A run whose plan has changed is not stuck while this worker `may_match` it."""

    def __init__(self, may_match: Callable[[Run], bool]) -> None:
        self._may_match = may_match
        self._waiters: dict[str, list[_Waiter]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._waiters))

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

    def look(self, tx: Transaction, id: str) -> None:
        if id not in self._waiters:
            return
        if (run := runs.find(tx, id)) is None:
            self.tell(id, None)
        elif stop := self.stop_of(tx, run):
            self.tell(id, stop)

    def tell(self, run: str, stop: Stop | None) -> None:
        for future in self._waiters.pop(run, ()):
            if not future.done():
                future.set_result(stop)

    def fail(self, run: str, error: Exception) -> None:
        for future in self._waiters.pop(run, ()):
            if not future.done():
                future.set_exception(error)

    def report(self, run: str, trouble: JournalError) -> None:
        """Tell a run's waiters that the journal is in trouble, unless that is already over."""
        if not isinstance(trouble, ConnectionLost):
            self.fail(run, trouble)

    def stop_of(self, tx: Transaction, run: Run) -> Stop | None:
        """Return where a run has stopped, if it has ended or is stuck."""
        is_over = run.status.ended or find_stuck_run(tx, run, self._may_match) is not None
        event = runs.outcome(tx, run) if is_over else None
        return None if event is None else Stop(run.round_flow, event)
