"""When an idle run should keep its worker. Parking may cost a replay, which runs plain code from the top."""

from typing import NamedTuple

from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.nested import NestedRuntime
from flowkit.engine.steps.run import ActiveRun
from flowkit.engine.steps.task import StepTask

_OWN_WORK_POLL_SECONDS = 0.01
_CONCURRENT_CODE_SECONDS = 0.05
_UNCLAIMED_SECONDS = 5.0
_LONGEST_TIMER_SECONDS = 600.0
_LINGER_SECONDS_PER_STEP = 0.0002
_LINGER_FROM_STEPS = 50
_LONGEST_LINGER_SECONDS = 5.0


class LookAgain(NamedTuple):
    seconds: float
    counts_as_lingering: bool


class RecordTimers(NamedTuple):
    """This code has timers that parking would lose."""

    codes: list[NestedRuntime]


class ParkNow:
    """Park now."""


def when_idle(
    run: ActiveRun, waiting: list[StepTask], codes: list[NestedRuntime], *, has_lingered: bool
) -> LookAgain | RecordTimers | ParkNow | None:
    """Say what to do when no step can get on by itself. Nothing means to wait in memory."""
    # What a task does after waiting for a thread or a socket may be what the others are waiting for.
    if any(
        code.gate.is_concurrent and code.is_busy(run.services.settings.park_after / 1000) for code in codes
    ):
        return LookAgain(_OWN_WORK_POLL_SECONDS, counts_as_lingering=False)
    caught_up = [] if run.dry_replay else [code for code in codes if not code.gate.unclaimed]
    timed = [code for code in caught_up if code.timers.in_memory()]
    if not timed and any(_is_short_pause(step.call) for step in waiting):
        return None
    # A run that this worker has kept warm is likely to be again, and then a wake looks only at its waits.
    steps = len(waiting if run.has_woken_warm else run.history.steps)
    if not has_lingered and (seconds := _seconds_to_linger(codes, steps)):
        return LookAgain(seconds, counts_as_lingering=True)
    return RecordTimers(timed) if timed else ParkNow()


def _is_short_pause(call: StepCall) -> bool:
    """Return whether a step waits only for a backoff, or a sleep in plain code, that is soon over."""
    wait, services = call.record.wait if call.record else None, call.run.services
    if wait and wait.reason == "rate" and wait.until is None:
        return _is_worth_staying_for_rate(call)
    if wait is None or wait.until is None or wait.topic is not None:
        return False
    is_soon = wait.until - services.clock.now() <= services.settings.park_after
    return is_soon and (wait.reason != "timer" or call.cell.frame.owner is not None)


def _is_worth_staying_for_rate(call: StepCall) -> bool:
    """A run with steps to replay stays for a rate of a short period, while its place is not needed."""
    run, settings = call.run, call.run.services.settings
    is_short = any(0 < quota.period <= settings.park_after for quota in call.quotas)
    has_room = len(run.services.tasks) <= settings.max_runs // 2 and run.pool not in settings.pool_limits
    return is_short and has_room and len(run.history.steps) > 1


def _seconds_to_linger(codes: list[NestedRuntime], steps: int) -> float:
    """Return how long to stay idle before parking, given the plain code under way and the run's size.

    Code that runs in several tasks may be about to ask for more. And a large run waits about as long
    as its replay would take, so that a trickle of wakes cannot cost a replay each.
    """
    if stalled := [_seconds_to_catch_up(code) for code in codes if code.gate.is_stalled]:
        return max(stalled)
    replay = (
        min(steps * _LINGER_SECONDS_PER_STEP, _LONGEST_LINGER_SECONDS) if steps >= _LINGER_FROM_STEPS else 0
    )
    return max(replay, _CONCURRENT_CODE_SECONDS if any(code.gate.is_concurrent for code in codes) else 0)


def _seconds_to_catch_up(code: NestedRuntime) -> float:
    """A timer or a task of the code's own may take as long as it did before."""
    took = min(code.gate.recorded_pause_ms() / 1000, _LONGEST_TIMER_SECONDS)
    return took + _UNCLAIMED_SECONDS if took or code.gate.is_concurrent else 0
