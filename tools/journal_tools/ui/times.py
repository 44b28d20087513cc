"""Times as one reader sees them."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from journal.cli.commands import elapsed
from journal.common.terminal import timestamp


def zone_named(name: str) -> ZoneInfo:
    """Return the zone that a browser has named. Until one has, it is UTC."""
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    return ZoneInfo("UTC")


class Now(NamedTuple):
    """When a page is made, and the zone of its reader."""

    at: int
    zone: ZoneInfo

    def stamp(self, at: int) -> str:
        """Return a time to the second, with its zone."""
        with suppress(OverflowError, OSError, ValueError):
            return f"{datetime.fromtimestamp(at / 1000, self.zone):%Y-%m-%d %H:%M:%S %Z}"
        return timestamp(at)

    def distance(self, at: float) -> str:
        """Return a time relative to now, such as "3 min ago"."""
        if abs(at - self.at) < 60_000:
            return "just now" if at <= self.at + 1000 else f"in {(at - self.at) / 1000:.0f} s"
        return f"{elapsed(self.at - at, 0)} ago" if at < self.at else f"in {elapsed(at - self.at, 0)}"
