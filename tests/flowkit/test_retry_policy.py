from datetime import timedelta

import pytest

from flowkit.errors import InfraInterruptRetriesExhausted
from flowkit.retry import TRANSIENT, GiveUp, RetryAfter, RetryPolicy


def test_durations_are_seconds_or_timedeltas_and_delays_are_milliseconds():
    policy = RetryPolicy(initial=timedelta(seconds=1), factor=2, max_delay=3, max_attempts=4)
    assert [policy.next_delay(attempt) for attempt in (1, 2, 3, 4)] == [1000, 2000, 3000, None]
    assert [TRANSIENT.next_delay(attempt) for attempt in (1, 2, 10**9)] == [5000, 10_000, 300_000]


def test_full_jitter_sampling_zero_retries_at_once():
    assert RetryPolicy(jitter=1).decide(1, OSError(), random=0) == 0


def test_a_delay_is_clipped_to_the_window_and_then_jittered():
    policy = RetryPolicy(initial=1, factor=10, expiration=10, jitter=0.5)
    assert policy.next_delay(2, elapsed_ms=6000, random=0) == 2000


def test_a_window_that_just_fits_the_first_delay_is_not_lost_to_rounding():
    assert RetryPolicy(initial=1.001, expiration=2.001).next_delay(1, elapsed_ms=1000) == 1001


@pytest.mark.parametrize("listed", [OSError, "OSError", "builtins.OSError"])
def test_a_non_retryable_class_brings_its_subclasses(listed):
    policy = RetryPolicy(non_retryable=[listed])
    assert policy.decide(1, FileNotFoundError()) == GiveUp("non_retryable")
    assert policy.decide(1, ValueError()) == 200


def test_retry_if_sees_the_live_error_but_cannot_revive_a_defect():
    policy = RetryPolicy(retry_if=lambda error: error.args != (404,))
    assert policy.decide(1, Exception(503)) == 200
    assert policy.decide(1, Exception(404)) == GiveUp("non_retryable")
    assert policy.decide(1, InfraInterruptRetriesExhausted("fetch", 3)) == GiveUp("non_retryable")


def test_retry_after_sets_the_delay_within_the_policys_bounds():
    policy, error = RetryPolicy(max_attempts=3, expiration=100, jitter=1), RetryAfter(60)
    assert policy.decide(1, error, elapsed_ms=40_000, random=0) == 60_000
    assert policy.decide(1, error, elapsed_ms=40_001) == GiveUp("expired")
    assert policy.decide(3, error, elapsed_ms=0) == GiveUp("exhausted")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("initial", "5"),
        ("max_attempts", True),
        ("non_retryable", "OSError"),
        ("non_retryable", [int]),
        ("retry_if", 1),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(ValueError, match=f"^{field} must be"):
        RetryPolicy(**{field: value})
