"""Holding a square to one of the original's recorded traces."""

from journal import ManualClock
from square import Square
from tests.support.square_states import in_order, state_of
from tests.support.square_steps import take_step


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
