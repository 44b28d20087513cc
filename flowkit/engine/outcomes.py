"""Those who wait, in this process, for runs to end."""

import asyncio
from collections.abc import Callable, Iterator

from flowkit.runs.stuck import culprit
from journal import Transaction
from projections.flows import Run, runs


class Outcomes:
    """A run whose plan has changed is not stuck while this worker `may_match` it."""

    def __init__(self, may_match: Callable[[Run], bool]) -> None:
        self._may_match = may_match
        self._waiters: dict[str, list[asyncio.Future[Run | None]]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._waiters))

    def expect(self, run: str) -> "asyncio.Future[Run | None]":
        """Return a future that gives the run once it has ended or is stuck, or nothing if it is gone."""
        future: asyncio.Future[Run | None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(run, []).append(future)
        future.add_done_callback(lambda _: self._forget(run, future))
        return future

    def look(self, tx: Transaction, id: str) -> None:
        if id in self._waiters and ((run := runs.find(tx, id)) is None or self.is_over(tx, run)):
            for future in self._waiters.pop(id):
                if not future.done():
                    future.set_result(run)

    def fail(self, run: str, error: Exception) -> None:
        for future in self._waiters.pop(run, ()):
            if not future.done():
                future.set_exception(error)

    def is_over(self, tx: Transaction, run: Run) -> bool:
        return run.status.ended or culprit(tx, run, self._may_match) is not None

    def _forget(self, run: str, future: "asyncio.Future[Run | None]") -> None:
        if future in (waiters := self._waiters.get(run, [])):
            waiters.remove(future)
            if not waiters:
                del self._waiters[run]
