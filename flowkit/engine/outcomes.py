"""Those who wait, in this process, for runs to end."""

import asyncio
from collections.abc import Iterator

from journal import Transaction
from projections.flows import Run, Status, runs

STUCK_REASONS = ("failure", "undo_failed", "engine_error")


class Outcomes:
    """`declined` maps the runs that this worker has declined to when they were last resumed."""

    def __init__(self, declined: dict[str, int]) -> None:
        self._declined = declined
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
        if id in self._waiters and ((run := runs.find(tx, id)) is None or self.is_over(run)):
            for future in self._waiters.pop(id):
                if not future.done():
                    future.set_result(run)

    def wants(self, run: str) -> bool:
        return run in self._waiters

    def fail(self, run: str, error: Exception) -> None:
        for future in self._waiters.pop(run, ()):
            if not future.done():
                future.set_exception(error)

    def is_over(self, run: Run) -> bool:
        # Until this worker has found the plan changed too, it may be the one that matches.
        if run.status is Status.PLAN_CHANGED:
            return self._declined.get(run.id) == run.resumed
        is_stuck = run.status is Status.SUSPENDED and run.reason in STUCK_REASONS
        return run.status.ended or run.status is Status.IN_DOUBT or is_stuck

    def _forget(self, run: str, future: "asyncio.Future[Run | None]") -> None:
        if future in (waiters := self._waiters.get(run, [])):
            waiters.remove(future)
            if not waiters:
                del self._waiters[run]
