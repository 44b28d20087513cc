"""A handle on one schedule: look at it, pause it, and trigger it."""

from functools import partial

from flowkit.engine.embedded import EmbeddedWorker
from flowkit.runs import backfills, schedules
from flowkit.runs.schedules import ScheduleView


class ScheduleHandle:
    """A schedule, by its name. Nothing here needs its code, or a worker that is running."""

    def __init__(self, worker: EmbeddedWorker, name: str) -> None:
        self.name = name
        self._worker = worker

    def info(self) -> ScheduleView:
        """Return where the schedule stands."""
        with self._worker.journal.read() as tx:
            return schedules.describe(tx, schedules.existing(tx, self.name))

    def pause(self, *, by: str = "") -> bool:
        """Give its times no runs until it is resumed, and say whether it was running. Open runs go on."""
        return self._worker.write(partial(schedules.pause, name=self.name, by=by))

    async def apause(self, *, by: str = "") -> bool:
        """Like `pause`, without blocking the event loop."""
        return await self._worker.awrite(partial(schedules.pause, name=self.name, by=by))

    def resume(self, *, by: str = "") -> bool:
        """Go on from now, without the times that have passed, and say whether it was paused."""
        return self._worker.write(partial(schedules.resume, name=self.name, by=by))

    async def aresume(self, *, by: str = "") -> bool:
        """Like `resume`, without blocking the event loop."""
        return await self._worker.awrite(partial(schedules.resume, name=self.name, by=by))

    def trigger(self, *, by: str = "") -> str:
        """Ask for a run for the present time, even in a pause, and return the id that it will have.

        A worker that has the schedule starts it, once the overlap policy lets it.
        """
        return self._worker.write(partial(schedules.trigger, name=self.name, by=by))

    async def atrigger(self, *, by: str = "") -> str:
        """Like `trigger`, without blocking the event loop."""
        return await self._worker.awrite(partial(schedules.trigger, name=self.name, by=by))

    def cancel_backfill(self, *, by: str = "") -> int:
        """Drop the times of backfills that have yet to start, and count them. Open runs go on."""
        return self._worker.write(partial(backfills.cancel, name=self.name, by=by))

    async def acancel_backfill(self, *, by: str = "") -> int:
        """Like `cancel_backfill`, without blocking the event loop."""
        return await self._worker.awrite(partial(backfills.cancel, name=self.name, by=by))

    def __repr__(self) -> str:
        return f"ScheduleHandle({self.name!r})"
