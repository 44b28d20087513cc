"""Checking a wait's arguments as it is planned, so that a mistake is refused with its line."""

from flowkit.definition.references import Reference
from flowkit.errors import PlanError, Refused
from flowkit.runs.inbox import checked_label
from flowkit.sites import caller_site
from journal import Duration
from journal.common.durations import LONGEST_SECONDS, checked_seconds


def planned_duration(duration: Duration | None, what: str) -> Duration | None:
    """Return a duration as seconds, which are the same key however it was written. A reference passes."""
    if duration is None or isinstance(duration, Reference):
        return duration
    return seconds_to_wait(duration, what)


def planned_label(text: str, what: str) -> str:
    """Return a name, or refuse it with the line that gave it. A reference is checked when it is read."""
    try:
        return text if isinstance(text, Reference) else checked_label(text, what)
    except Refused as refusal:
        raise PlanError(refusal.code, str(refusal), caller_site()) from None


def seconds_to_wait(duration: Duration, what: str) -> float:
    """Return a wait's length, or refuse it with the line that gave it."""
    try:
        return checked_seconds(duration, what, zero=True, below=LONGEST_SECONDS / 2)  # It is added to a time.
    except ValueError as error:
        raise PlanError("invalid_deadline", str(error), caller_site()) from None
