"""Waiting for a time, or for someone to resume the run."""

from datetime import datetime, timedelta

from flowkit.definition.built_in import wait_action
from flowkit.definition.nodes import Node
from flowkit.definition.references import Reference
from flowkit.definition.runtime import Suspend, step
from flowkit.errors import PlanError
from flowkit.runs.stuck import ENGINE_REASONS
from flowkit.runs.topics import resume_topic
from flowkit.sites import caller_site
from flowkit.waits.arguments import planned_duration, planned_label, seconds_to_wait
from journal import Duration
from journal.common.durations import milliseconds


def sleep(duration: Duration | None = None, *, until: datetime | None = None) -> Node[None]:
    """Wait for a length of time, counted from when this is first reached, or until a moment."""
    if (duration is None) == (until is None):
        code = "missing_deadline" if duration is None else "ambiguous_deadline"
        raise PlanError(code, "sleep takes either a duration or until=", caller_site())
    if until is not None and not isinstance(until, Reference):
        _epoch_milliseconds(until)
    return wait_action("sleep", _sleep)(planned_duration(duration, "a sleep"), until)


def park(reason: str) -> Node[None]:
    """Wait until someone resumes the run. `reason` is what they are shown."""
    if not isinstance(reason, Reference):
        _checked_reason(reason)
    return wait_action("park", _park)(reason)


def _sleep(_: object, duration: timedelta | float | None, until: datetime | None) -> None:
    attempt = step()
    if until:
        due = _epoch_milliseconds(until)
    else:
        due = attempt.started_at + milliseconds(seconds_to_wait(duration or 0, "a sleep"))
    if attempt.tx.now < due and not attempt.waited:  # Under a key, `until` may have moved since.
        raise Suspend("timer", until=due)


def _park(_: object, reason: str) -> None:
    if not step().woken:
        raise Suspend(_checked_reason(reason), topic=resume_topic(step().run_id))


def _checked_reason(reason: str) -> str:
    if planned_label(reason, "a reason") in ENGINE_REASONS:
        message = f"{reason!r} is a reason that the engine gives and acts on: park for another, in your words"
        raise PlanError("invalid_reason", message, caller_site())
    return reason


def _epoch_milliseconds(until: datetime) -> int:
    if not isinstance(until, datetime) or until.tzinfo is None:
        message = f"until= takes a datetime with a time zone, on which all workers agree, not {until!r}"
        raise PlanError("invalid_deadline", message, caller_site())
    return round(until.timestamp() * 1000)
