"""The parts of a time that ISO 8601 leaves out: the name of its zone, and its fold."""

from datetime import datetime, time
from typing import TypeVar
from zoneinfo import ZoneInfo

Moment = TypeVar("Moment", datetime, time)


def zone_and_fold(moment: datetime | time) -> tuple[str | None, int]:
    """Return what a time means beyond its ISO 8601 text. That is `(None, 0)` at a fixed offset."""
    zone = moment.tzinfo
    # The second is dateutil's. A zone of pytz acts as a fixed offset, so its name adds nothing.
    name = getattr(zone, "key", None) or getattr(zone, "_filename", "").partition("zoneinfo/")[2]
    if name and name not in ("UTC", "Etc/UTC"):
        return name, moment.fold
    return None, moment.fold if zone is None else 0


def in_zone(moment: Moment, zone: str | None, fold: int) -> Moment:
    """Give a time its zone again. If the zone's rules have changed since, it keeps its recorded offset."""
    zoned = moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)
    return zoned if zoned.utcoffset() == moment.utcoffset() else moment
