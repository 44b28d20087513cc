"""Deciding what follows a failed attempt."""

import itertools
from collections.abc import Iterator
from random import random

from flowkit.definition.action import Action
from flowkit.definition.entry_forms import result_type
from flowkit.engine.logs import log
from flowkit.engine.steps.call import StepCall, result_codec
from flowkit.errors import Defect, IrreversibleRetryRequiresIdempotencyKey
from flowkit.retry import GiveUp, RetryAfter, RetryPolicy
from flowkit.values.failures import record_error
from journal import Event
from projections.flows import History, StepRecord
from projections.flows import events as e
from projections.flows.history import owner_of

FAILED_STEP = "__flowkit_step__"
"""The key, in a rebuilt exception's `__dict__`, of the address of the step that failed with it."""

_SIGNALLED_CODES = (-1, -2, -15, 129, 130, 143, 255)
"""The exit codes of a command that was signalled, as the system, a shell, ffmpeg and ssh give them."""


def failure_events(
    call: StepCall,
    error: BaseException,
    attempt: int,
    started_at: int,
    now: int,
    causes: tuple[str, ...] = (),
) -> list[Event]:
    """Decide on the live exception whether to try again, and return the events that say so."""
    try:
        delay = _retry_delay(call, error, attempt, now - started_at)
        if delay is not None:
            check_repeatable(call, attempt, causes)
    except Exception as refusal:
        refusal.__cause__ = refusal.__cause__ or error
        error, delay = refusal, None
    call.error = error
    recorded = record_error(error, faults=call.run.services.settings.faults, raises=call.target.raises)
    log("warning", "step failed", run=call.run.id, step=call.name, attempt=attempt, error=str(recorded))
    if delay is None:
        collected = call.cell.frame.collects and not isinstance(error, Defect)
        is_undo = call.address.startswith(e.UNDO_PREFIX)
        returns = result_type(result_codec(call.node).annotation) if is_undo else None
        return [e.StepFailed(call.address, recorded, collected=collected, causes=causes, returns=returns)]
    return [
        e.StepFailed(call.address, recorded, final=False, causes=causes),
        e.StepWaiting(
            call.address, call.name, "backoff", until=now + round(delay), detail=str(recorded)[:200]
        ),
    ]


def check_repeatable(call: StepCall, attempt: int, causes: tuple[str, ...] = ()) -> None:
    """Refuse another try if it would repeat an irreversible step that has no key: this, or a nested one."""
    repeated = [call.target] if call.is_irreversible and call.declared_key is None else []
    for cause in filter(None, map(call.run.history.steps.get, causes)):
        if cause.tier == "irreversible" and cause.idempotency_key is None:
            repeated += filter(None, [call.run.services.registry.get(cause.name)])
    for action in repeated:
        if isinstance(action, Action) and not action.transactional:
            raise IrreversibleRetryRequiresIdempotencyKey(
                f"{action.name} is irreversible, so attempt {attempt} of {call.name} cannot be repeated: "
                f"give {action.name} an `idempotency_key`"
            )


def nested_causes(history: History, address: str, error: BaseException) -> tuple[str, ...]:
    """Return the failed steps and the timers that ended an action's code, or after which it ran nothing."""
    steps = [step for inner in history.enclosed_by(address) for step in history.subtree(inner)]
    last_start = max(
        (step.first_order for step in steps if step.members is None and not step.is_timer), default=0
    )
    raised = {vars(link).get(FAILED_STEP) for link in _chain_of(error)}
    failed = {
        step.address: step
        for step in steps
        if step.status == "failed" and (step.address in raised or step.settled_order > last_start)
    }
    within = {cause: None for step in failed.values() if step.failure for cause in step.failure.causes}
    joins = [step.address for step in steps if failed and step.members and step.first_order > last_start]
    fired = [step for step in steps if step.is_timer and step.settled and owner_of(step.address) == address]
    fired.sort(key=lambda step: step.settled_order)
    timed_out = any(
        isinstance(link, TimeoutError) and FAILED_STEP not in vars(link) for link in _chain_of(error)
    )
    timers = [
        step.address for step in fired if step.settled_order > last_start or (timed_out and step is fired[-1])
    ]
    return (*failed, *within, *joins, *timers)


def is_caused_by_step(error: BaseException) -> bool:
    return any(FAILED_STEP in vars(link) for link in _chain_of(error))


def unfinished_starts(record: StepRecord) -> int:
    """Count how often the present attempt has been started."""
    return len(list(itertools.takewhile(lambda start: start.ended_at is None, reversed(record.attempts))))


def was_killed_by_stop_signal(error: BaseException) -> bool:
    """Return whether an error comes of a command that ended as SIGHUP, SIGINT or SIGTERM makes one end."""
    return any(getattr(link, "returncode", None) in _SIGNALLED_CODES for link in _chain_of(error))


def _chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield an error, its causes and its members."""
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += filter(None, (link.__cause__, link.__context__))
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()


def _retry_delay(call: StepCall, error: BaseException, attempt: int, elapsed: int) -> float | None:
    if not isinstance(call.target, Action) or call.is_child:
        return None
    # A nested step's `RetryAfter` was a request to its own policy, which has turned it down.
    asked = isinstance(error, RetryAfter) and FAILED_STEP not in vars(error)
    policy = call.target.retry or (RetryPolicy() if asked else None)
    if policy is None:
        return None
    delay = policy.decide(attempt, error, elapsed_ms=max(0, elapsed), random=random())
    return None if isinstance(delay, GiveUp) else delay
