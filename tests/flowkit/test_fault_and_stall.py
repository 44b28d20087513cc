import msgspec
import pytest

from flowkit.fault import Fault
from flowkit.stall import Stall, Stalled, StallState


class Quota(Exception):
    fault = "wait"


def wrapped(error, times, wrapper=RuntimeError):
    for _ in range(times):
        error, error.__cause__ = wrapper(), error
    return error


def test_a_fault_is_found_fifteen_causes_down_and_no_further():
    assert Fault.of(wrapped(Quota(), 15)) == Fault("wait", "Quota")
    assert Fault.of(wrapped(Quota(), 16)) == Fault("bug", "unregistered")


def test_the_innermost_fault_wins_even_in_a_cycle():
    inner = ConnectionResetError()
    inner.__cause__ = outer = wrapped(inner, 1, Quota)
    assert Fault.of(outer, {OSError: "infra"}) == Fault("infra", "ConnectionResetError")


def test_a_kind_may_depend_on_the_code_or_the_instance():
    error = Quota()
    error.code = 429
    assert Fault.of(error, {Quota: {"429": "dependency"}}) == Fault("dependency", "Quota/429")
    assert Fault.of(error, {Quota: {"500": "infra"}}).kind == "bug"
    error.fault = "policy"
    assert Fault.of(error).kind == "policy"


def test_a_streak_survives_being_stored_and_a_null_output_counts():
    stall = Stall(2, on="park")
    state, _ = stall.observe(output=None)
    state = msgspec.json.decode(msgspec.json.encode(state), type=StallState)
    assert stall.observe(state, output=None)[1] == Stalled("output", 2, "park")
    assert stall.observe(state) == (StallState(), None)


def test_one_round_cannot_be_a_stall():
    with pytest.raises(ValueError, match="rounds"):
        Stall(1)
