"""A replay makes the choices that the first run made, and a run parks when it has nothing to do."""

import asyncio
import threading

import pytest

from flowkit import Node, action, compute, done, each, flow, step, wait_for
from tests.support.running import calls, note, parked
from tools.harness.processes import eventually


class First(Exception):
    pass


class Second(Exception):
    pass


@action(tier="irreversible")
async def send(number: int) -> int:
    calls.append(number)
    if number == 0:
        raise First
    return number


def refuse_last(number: int) -> int:
    if number == 299:
        raise Second
    return number


def handled(node):
    """Note which error came first, and wait, so that the rest is a replay."""
    waiting = wait_for("go", None)
    return node.catch(First, note("first").then(waiting)).catch(Second, note("second").then(waiting))


def resumed(engine, handle):
    """Return what had run when the run parked, and what ran after that."""
    parked(handle)
    before = list(calls)
    engine.signal(handle.id, "go")
    handle.result()
    return before, calls[len(before) :]


def test_a_wide_fan_out_whose_failure_is_caught_leaves_no_item_for_the_replay(engine):
    @flow
    def wide() -> Node[object]:
        return handled(each(list(range(300)), send))

    before, after = resumed(engine, engine.start(wide()))
    assert (len(before), after) == (301, [])


def test_an_item_that_fails_before_any_step_does_so_first_both_times(engine):
    @flow
    def wide() -> Node[object]:
        return handled(each(list(range(300)), lambda number: send(compute(refuse_last, number).output)))

    before, after = resumed(engine, engine.start(wide()))
    assert ("second" in before, "first" in before, after) == (True, False, [])


def test_what_follows_a_commit_does_not_hold_back_its_steps_outcome(engine):
    finish = threading.Event()

    @action(transactional=True)
    def slow_to_nudge() -> int:
        step().after_commit(lambda journal: finish.wait())
        return 1

    @flow
    def nudging() -> Node[str]:
        return slow_to_nudge().then(done("went on"))

    try:
        assert engine.run(nudging()) == "went on"
    finally:
        finish.set()


@pytest.mark.parametrize("turns", range(12))
def test_a_task_that_outlives_its_action_does_not_keep_the_run_from_parking(engine, turns):
    @action
    async def failing() -> None:
        raise First

    @action
    async def slower() -> None:
        for _ in range(turns):
            await asyncio.sleep(0)

    @action
    async def careless() -> None:
        with pytest.raises(First):
            await asyncio.gather(failing(), slower())

    @flow
    def waiting() -> Node[None]:
        return careless().then(wait_for("go", None))

    handle = engine.start(waiting())
    eventually(lambda: handle.status() == "suspended")
    assert handle.info().owner is None
