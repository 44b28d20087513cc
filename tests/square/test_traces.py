"""The original's own answers, step by step."""

import json

import pytest

from journal import ManualClock
from square import Square
from tests.square.states import in_order, state_of
from tests.square.steps import take_step


def check_trace(trace, location):
    clock, config = ManualClock(), trace["config"]
    limits = {"cap": config["hard_cap"], "throttle": config["throttle_per_minute"]}
    with Square.build(location, "A trace.", clock=clock, **limits) as square:
        for number, step in enumerate(trace["steps"]):
            clock.set(step["at"])
            found = take_step(square, step["op"], step["as"], step["args"])
            assert found == step["expect"], (trace["name"], number, step)
        final = trace["final"]
        clock.set(final["at"])
        assert state_of(square) == {**final, "receipts": in_order(final["receipts"])}, trace["name"]


@pytest.mark.reference
def test_every_recorded_trace_matches_at_each_step_and_at_its_end(reference_data):
    lines = (reference_data / "square-traces.jsonl").read_bytes().splitlines()
    assert lines
    for trace in map(json.loads, lines):
        check_trace(trace, ":memory:")
