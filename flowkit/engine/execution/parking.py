"""When an idle run should stay in memory. Parking costs a replay, and runs plain code again from the top."""

from collections.abc import Mapping

from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.replay import ReplayGate
from projections.flows import StepRecord

_CONCURRENT_CODE_SECONDS = 0.05
_UNCLAIMED_SECONDS = 5.0
_LONGEST_TIMER_SECONDS = 600.0
_LINGER_SECONDS_PER_STEP = 0.0002
_LINGER_FROM_STEPS = 50
_LONGEST_LINGER_SECONDS = 5.0


def is_short_pause(call: StepCall) -> bool:
    """Return whether a step waits only for a backoff, or a sleep in plain code, that is soon over."""
    wait, services = call.record.wait if call.record else None, call.run.services
    if wait is None or wait.until is None or wait.topic is not None:
        return False
    is_soon = wait.until - services.clock.now() <= services.settings.park_after
    return is_soon and (wait.reason != "timer" or call.cell.frame.owner is not None)


def seconds_to_linger(gates: list[ReplayGate], records: Mapping[str, StepRecord]) -> float:
    """Return how long to stay idle before parking, given the plain code under way and the run's size.

    Code that runs in several tasks may be about to ask for more. And a large run waits about as long
    as its replay would take, so that a trickle of wakes cannot cost a replay each.
    """
    held = [records.get(cell.address) for gate in gates for cell in gate.held if not cell.settled]
    if given_up := [record.given_up_after for record in held if record]:
        # A timer of the code's own may give it up again.
        return min(max(given_up) / 1000, _LONGEST_TIMER_SECONDS) + _UNCLAIMED_SECONDS
    steps = len(records)
    if any(gate.held and gate.is_concurrent for gate in gates):
        return _UNCLAIMED_SECONDS
    replay = (
        min(steps * _LINGER_SECONDS_PER_STEP, _LONGEST_LINGER_SECONDS) if steps >= _LINGER_FROM_STEPS else 0
    )
    return max(replay, _CONCURRENT_CODE_SECONDS if any(gate.is_concurrent for gate in gates) else 0)
