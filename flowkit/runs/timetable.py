"""The times of a cron expression in a zone, and the ids of their runs."""

from collections.abc import Iterator
from datetime import UTC, datetime

from flowkit.errors import DeclarationError
from projections.flows.schedules import Time


class Timetable:
    """Clock changes follow Debian's cron: a fixed time that is skipped or repeated comes once."""

    def __init__(self, name: str, cron: str, tz: str) -> None:
        # Both are slow to import, and most programs have no schedule.
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        from cronsim import CronSim, CronSimError

        try:
            self.zone = ZoneInfo(tz)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise DeclarationError(f"{tz!r} is not a time zone: name one like 'America/New_York'") from None
        try:
            CronSim(cron, datetime.now(UTC))
        except CronSimError as error:
            raise DeclarationError(
                f"{cron!r} is not a cron expression ({error}): write it like '30 2 * * *'"
            ) from None
        self.name, self.cron, self.tz = name, " ".join(cron.split()), tz
        self._moments_after = CronSim

    def after(self, through: int) -> Iterator[int]:
        """Yield the times that follow one, in order."""
        for moment in self._moments_after(self.cron, self.moment(through)):
            if (at := round(moment.timestamp() * 1000)) > through:
                yield (through := at)

    def moment(self, at: int) -> datetime:
        return datetime.fromtimestamp(at / 1000, self.zone)

    def time(self, at: int) -> Time:
        precision = "milliseconds" if at % 1000 else "seconds"
        return Time(at, f"{self.name}@{self.moment(at).isoformat(timespec=precision)}")
