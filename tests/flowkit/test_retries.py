"""Retry in the engine, and what becomes of a step that a crash cut short."""

import threading
from datetime import timedelta
from itertools import pairwise

import pytest

from flowkit import (
    Defect,
    InfraInterrupt,
    Node,
    RetryAfter,
    RetryPolicy,
    StepTimeout,
    Stuck,
    action,
    flow,
    step,
    wait_for,
)
from flowkit.errors import InfraInterruptRetriesExhausted, IrreversibleRetryRequiresIdempotencyKey
from flowkit.testing import TestEngine, hang
from tests.support.running import calls, events_of, note, parked
from tools.harness.processes import eventually


def failing(error=ConnectionError, *, times=1000, **options):
    """Return an action that notes each attempt, and fails in the first few."""

    @action(**options)
    async def flaky() -> str:
        calls.append(step().attempt)
        if len(calls) <= times:
            raise error(len(calls))
        return "done"

    return flaky


def seconds_between_starts(handle):
    starts = [attempt.started_at for attempt in handle.steps()[0].attempts]
    return [(later - earlier) / 1000 for earlier, later in pairwise(starts)]


def test_exhaustion_raises_the_last_failure_after_the_policys_delays(virtual):
    handle = virtual.start(failing(retry=RetryPolicy(max_attempts=4, initial=1, factor=3, max_delay=5))())
    with pytest.raises(ConnectionError, match="4"):
        handle.result()
    assert calls == [1, 2, 3, 4]
    assert seconds_between_starts(handle) == [1, 3, 5]


@pytest.mark.parametrize(
    ("error", "retry"),
    [
        (ConnectionError, None),
        (Defect, RetryPolicy()),
        (ConnectionError, RetryPolicy(non_retryable=[OSError])),
        (InfraInterrupt, None),
    ],
)
def test_some_failures_are_final_at_once(virtual, error, retry):
    with pytest.raises(error):
        virtual.run(failing(error, retry=retry)())
    assert calls == [1]


def test_retry_if_sees_what_could_never_be_recorded(virtual):
    def refused(number):
        error = ConnectionError()
        error.is_transient = lambda: number < 3
        return error

    with pytest.raises(ConnectionError):
        virtual.run(failing(refused, retry=RetryPolicy(retry_if=lambda error: error.is_transient()))())
    assert calls == [1, 2, 3]


def test_a_retry_if_that_raises_ends_the_step_and_keeps_the_first_error_as_its_cause(virtual):
    with pytest.raises(AttributeError) as raised:
        virtual.run(failing(retry=RetryPolicy(retry_if=lambda error: error.status == 503))())
    assert isinstance(raised.value.__cause__, ConnectionError)


def test_retry_after_sets_the_delay_even_with_no_policy(virtual):
    handle = virtual.start(failing(lambda number: RetryAfter(number * 100), times=2)())
    assert handle.result() == "done"
    assert seconds_between_starts(handle) == [100, 200]


@pytest.mark.parametrize("limit", [{"max_attempts": 3}, {"expiration": timedelta(minutes=150)}])
def test_a_long_backoff_parks_and_a_restart_keeps_the_count_and_the_origin(open_engine, clock, limit):
    flaky = failing(retry=RetryPolicy(initial=3600, factor=1, max_delay=3600, **limit))
    for attempt in (1, 2):
        engine = open_engine(clock=clock)
        handle = engine.start(flaky(), id="run")
        eventually(lambda: len(calls) == attempt)  # noqa: B023 (it is called at once)
        assert parked(handle).poll().reason == "backoff"
        engine.close()
        clock.advance(timedelta(hours=1))
    with pytest.raises(ConnectionError, match="3"):
        open_engine(clock=clock).run(flaky(), id="run")
    assert calls == [1, 2, 3]


def test_a_crash_costs_no_attempt_and_gives_none():
    flaky = failing(retry=RetryPolicy(max_attempts=3))
    for engine in TestEngine.crashing_at_every_commit():
        calls.clear()
        with pytest.raises(ConnectionError):
            engine.run(flaky())
        assert sorted(set(calls)) == [1, 2, 3]
        assert len(events_of(engine, "step.failed")) == 3


@pytest.mark.parametrize("error", [ConnectionError, Defect])
def test_a_recorded_failure_or_defect_replays_without_running_the_code(open_engine, error):
    flaky = failing(error)
    for _ in range(2):
        with pytest.raises(error):
            open_engine().run(flaky(), id="run")
    assert calls == [1]


def test_a_caught_failure_replays_without_running_the_code(virtual):
    flaky = failing()

    @flow
    def careful() -> Node[str]:
        return flaky().catch(OSError, wait_for("go", str))

    handle = parked(virtual.start(careful()))
    virtual.signal(handle.id, "go", "recovered")
    assert (handle.result(), calls) == ("recovered", [1])


def test_interruptions_are_retried_within_one_attempt(virtual):
    assert (
        virtual.run(failing(InfraInterrupt, times=2, interrupt_retry=RetryPolicy(max_attempts=3))()) == "done"
    )
    assert calls == [1, 1, 1]


@pytest.mark.parametrize("pause", [1, 3600])
def test_too_many_interruptions_are_a_defect_that_no_policy_retries(virtual, pause):
    patience = RetryPolicy(max_attempts=3, initial=pause, max_delay=pause)
    with pytest.raises(InfraInterruptRetriesExhausted) as raised:
        virtual.run(failing(InfraInterrupt, interrupt_retry=patience, retry=RetryPolicy())())
    assert (raised.value.attempts, type(raised.value.__cause__), calls) == (3, InfraInterrupt, [1, 1, 1])


def test_a_timeout_is_a_failure_that_a_policy_may_retry(virtual):
    @action(timeout=30, retry=RetryPolicy(max_attempts=2))
    async def hangs() -> None:
        calls.append(step().attempt)
        await hang()

    with pytest.raises(StepTimeout, match="30 s"):
        virtual.run(hangs())
    assert calls == [1, 2]


def test_a_thread_that_outlives_its_timeout_is_told_and_loses_its_services(open_engine, clock):
    released = threading.Event()

    @action(timeout=30)
    def hangs() -> None:
        calls.append("started")
        released.wait()
        try:
            step().fs.exists(".")
        except Defect:
            calls.append(step().interrupted)

    handle = open_engine(clock=clock).start(hangs())
    eventually(lambda: calls)
    clock.advance(timedelta(seconds=31))
    try:
        with pytest.raises(StepTimeout):
            handle.result()
    finally:
        released.set()
    eventually(lambda: calls == ["started", True])


def test_an_irreversible_step_is_retried_only_under_a_key(engine):
    policy = RetryPolicy(initial=0.001)
    with pytest.raises(IrreversibleRetryRequiresIdempotencyKey) as raised:
        engine.run(failing(tier="irreversible", retry=policy)())
    assert (type(raised.value.__cause__), calls) == (ConnectionError, [1])
    assert engine.run(failing(tier="irreversible", retry=policy, idempotency_key="k", times=2)()) == "done"


def test_retrying_code_does_not_repeat_an_irreversible_step_within_it(engine):
    pay = failing(tier="irreversible")

    @action(retry=RetryPolicy(initial=0.001))
    async def checkout() -> str:
        return await pay()

    with pytest.raises(IrreversibleRetryRequiresIdempotencyKey, match="give flaky an"):
        engine.run(checkout())
    assert calls == [1]


@pytest.mark.parametrize("key", [None, "order-7"])
def test_after_a_crash_an_irreversible_step_is_rerun_with_a_key_and_in_doubt_without(key):
    @action(tier="irreversible", idempotency_key=key)
    async def pay() -> str:
        calls.append(step().idempotency_key)
        return "paid"

    @flow
    def checkout() -> Node[str]:
        return pay().then(note)

    seen = set()
    for engine in TestEngine.crashing_at_every_commit(fakes={pay: pay.fn}):
        calls.clear()
        handle = engine.start(checkout())
        try:
            handle.result()
        except Stuck:
            seen.add(handle.status())
            handle.settle("pay", "paid")
        assert handle.result() == "paid"
        seen.add(len([call for call in calls if call != "paid"]))
    assert seen == ({1, 2} if key else {1, "in_doubt"})
