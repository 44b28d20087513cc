"""Points in time, as people type them and as programs pass them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import TypeAlias

from journal.common.durations import LONGEST_SECONDS, milliseconds, parse_duration
from journal.common.terminal import one_line

Moment: TypeAlias = datetime | date | timedelta | str | int
"""A time, a day, how long ago, any of those as text, or milliseconds since 1970."""

_LEAST_MILLISECONDS = 10**11
"""In 1973. A smaller number is more likely seconds, since 1970 or ago."""

_EPOCH = datetime.fromtimestamp(0, UTC)
_DAYS_AGO = {"today": 0, "yesterday": 1}
_YEAR_FIRST = re.compile(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:(?:T| +)(\d\d?)(?=:)|$)")
_UNIT_WORD = re.compile(r"(?:(s)ec(?:ond)?|(m)in(?:ute)?|(h)(?:ou)?r|(d)ay|(w)eek)s?$")


def milliseconds_at(moment: Moment, now: int, zone: tzinfo | None = None, *, latest: bool = False) -> int:
    """Return a moment in milliseconds since 1970, or raise `ValueError`.

    What has no zone is in `zone`, or else the local one. A day, and a time that a clock change repeats,
    mean their first moment, or their `latest`.
    """
    with suppress(ValueError, OverflowError, OSError):
        match _parsed(moment.strip(), now, zone) if isinstance(moment, str) else moment:
            case datetime() as at:
                return _milliseconds(at, zone, latest)
            case date() as day:
                return _milliseconds(datetime.combine(day, time.max if latest else time.min), zone, latest)
            case timedelta() as age if age >= timedelta(0):
                return now - milliseconds(age)
            case int() as number if _LEAST_MILLISECONDS <= number < 1000 * LONGEST_SECONDS:
                return number
    raise ValueError(
        f"{one_line(repr(moment), 60)} is not a time: give one with the year first, as in 2026-03-01 or "
        "2026-03-01T14:30Z, an age such as 2h, or whole milliseconds since 1970"
    )


def _milliseconds(at: datetime, zone: tzinfo | None, latest: bool) -> int:
    if at.tzinfo is None:
        at = at.replace(tzinfo=zone, fold=at.fold or int(latest))
        # A time that a clock change skips means the change itself, which is when cron runs it.
        while at.astimezone(UTC).astimezone(zone).time() != at.time():
            at = (at + timedelta(minutes=1)).replace(second=0, microsecond=0)
    at.astimezone(zone) - timedelta(days=1)  # The calendar must have room on either side.
    return (at.astimezone(UTC) - _EPOCH) // timedelta(milliseconds=1)


def _parsed(text: str, now: int, zone: tzinfo | None) -> Moment:
    if (word := text.lower()) in _DAYS_AGO:
        return datetime.fromtimestamp(now / 1000, zone).date() - timedelta(_DAYS_AGO[word])
    if word == "now":
        return timedelta(0)
    if text.isdecimal() and len(text) > len("YYYYMMDD"):
        return int(text)
    with suppress(ValueError):
        return parse_duration(_UNIT_WORD.sub(r"\1\2\3\4\5", text.removesuffix(" ago")))
    text = _YEAR_FIRST.sub(_padded, re.sub(" ?UTC$", "Z", text.upper()))
    with suppress(ValueError):
        return date.fromisoformat(text)
    return datetime.fromisoformat(text)


def _padded(found: re.Match[str]) -> str:
    year, month, day, hour = found.groups()
    return f"{year}-{month:0>2}-{day:0>2}" + (f"T{hour:0>2}" if hour else "")
