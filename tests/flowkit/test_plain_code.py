"""Actions whose own code runs nodes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest

from flowkit import (
    Node,
    PlanError,
    RetryPolicy,
    StepTimeout,
    Stuck,
    action,
    confirm,
    each,
    flow,
    gather,
    race,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import ConcurrentKeylessDispatch
from flowkit.testing import TestEngine
from tests.support.running import calls, events_of, note, parked, statuses


@action
def shout(what: str) -> str:
    calls.append(what)
    return what.upper()


@action
async def async_errands() -> list[str]:
    first = await shout("a")
    return [first, *await each(["b", "c"], note), await wait_for("go", str), await note(first)]


@action
def sync_errands() -> list[str]:
    first = shout("a").run()
    return [first, *each(["b", "c"], note).run(), wait_for("go", str).run(), note(first).run()]


@pytest.mark.parametrize("errands", [async_errands, sync_errands])
def test_code_gives_one_result_wherever_its_worker_dies(errands):
    for engine in TestEngine.crashing_at_every_commit():
        handle = engine.start(errands())
        engine.settle()
        engine.signal(handle.id, "go", "went")
        assert handle.result() == ["A", "b", "c", "went", "A"]
        assert len(events_of(engine, "step.completed")) == 6


@pytest.mark.parametrize("errands", [async_errands, sync_errands])
def test_parked_code_starts_again_in_another_engine_and_its_steps_replay(open_engine, errands):
    first = open_engine()
    parked(first.start(errands(), id="run"))
    first.close()
    second = open_engine(flows=[errands])
    second.signal("run", "go", "went")
    assert second.handle("run").result()[-1] == "A"
    assert calls == ["a", "b", "c", "A"]
    assert f"{errands.name}/shout" in statuses(second.handle("run"))


def test_a_thread_that_waits_gives_up_its_slot():
    @action
    def descend(levels: int) -> int:
        return levels and descend(levels - 1).run() + 1

    with TestEngine(threads=1) as engine:
        assert engine.run(descend(20)) == 20


def test_each_of_a_loops_equal_calls_is_its_own_step(virtual):
    @action
    async def ticket() -> int:
        calls.append("ticket")
        return len(calls)

    @action
    async def thrice() -> list[int]:
        tickets = [await ticket() for _ in range(3)]
        await sleep(3600)
        return tickets

    assert virtual.run(thrice()) == [1, 2, 3]


def test_replay_in_the_other_order_gives_each_call_its_own_result(virtual):
    order = ["a", "b", "c"]

    @action
    async def both() -> dict[str, str]:
        results = await asyncio.gather(*map(shout, order))
        found = dict(zip(order, results, strict=True))
        await wait_for("go")
        return found

    handle = parked(virtual.start(both()))
    order.reverse()
    virtual.signal(handle.id, "go")
    assert handle.result() == {"a": "A", "b": "B", "c": "C"}
    assert len(calls) == 3


def test_threads_that_carry_the_context_may_run_nodes_at_once(virtual):
    @action
    def both() -> list[str]:
        with ThreadPoolExecutor() as pool:
            started = [pool.submit(copy_context().run, shout(what).run) for what in "ab"]
            return [future.result() for future in started]

    assert virtual.run(both()) == ["A", "B"]


def test_two_equal_keyless_calls_may_overlap_in_a_plan_but_not_in_code(virtual):
    @action(idempotency_key="one")
    async def keyed() -> int:
        return 1

    @action
    async def allowed() -> list[object]:
        return [*await gather(note("x"), note("x")), *await asyncio.gather(keyed(), keyed())]

    @action
    async def ambiguous() -> None:
        with suppress(Exception):
            await asyncio.gather(note("x"), note("x"))

    assert virtual.run(allowed()) == ["x", "x", 1, 1]
    with pytest.raises(ConcurrentKeylessDispatch, match="flowkit's `gather"):
        virtual.run(ambiguous())


def test_parking_runs_finally_and_cannot_be_swallowed(virtual):
    @action
    async def stubborn() -> str:
        try:
            return await wait_for("go", str)
        except BaseException:
            with suppress(BaseException):
                await note("while parking")
            return "swallowed"
        finally:
            calls.append("finally")

    @action
    def stubborn_thread() -> str:
        with suppress(BaseException):
            return wait_for("go", str).run()
        return "swallowed"

    for code in (stubborn, stubborn_thread):
        handle = parked(virtual.start(code()))
        virtual.signal(handle.id, "go", "went")
        assert handle.result() == "went"
    assert calls == ["finally", "finally"]


def test_a_step_in_flight_drains_before_the_code_parks(virtual):
    @action
    async def slow() -> None:
        for _ in range(200):
            await asyncio.sleep(0)
        calls.append("drained")

    @action
    async def both() -> None:
        await gather(slow(), wait_for("go"))

    handle = parked(virtual.start(both()))
    assert statuses(handle)["both/slow"] == "completed"


def test_a_retry_of_the_outer_action_keeps_its_successes_and_repeats_what_failed(virtual):
    @action
    async def flaky() -> str:
        calls.append("flaky")
        if calls.count("flaky") < 3:
            raise ConnectionError
        return "ok"

    @action(retry=RetryPolicy(max_attempts=3))
    async def outer() -> list[str]:
        return [await note("once"), await flaky()]

    assert virtual.run(outer()) == ["once", "ok"]
    assert calls == ["once", "flaky", "flaky", "flaky"]


def test_a_failure_that_the_code_got_past_is_not_repeated_by_its_retry(virtual):
    @action
    async def refuse() -> None:
        calls.append("refuse")
        raise PermissionError

    @action(retry=RetryPolicy(max_attempts=2))
    async def outer() -> None:
        with suppress(PermissionError):
            await refuse()
        await note("after")
        if step().attempt == 1:
            raise ConnectionError

    virtual.run(outer())
    assert calls == ["refuse", "after"]


def test_code_that_asks_for_other_steps_than_it_recorded_parks_and_starts_none(virtual):
    wanted = ["reserve"]

    @action
    async def order() -> str:
        result = await note(wanted[0])
        await wait_for("go")
        return result

    handle = parked(virtual.start(order()))
    wanted[0] = "charge"
    virtual.signal(handle.id, "go")
    with pytest.raises(Stuck, match="no longer runs order/note"):
        handle.result()
    assert (handle.status(), calls) == ("plan_changed", ["reserve"])


def test_code_can_use_outputs_flows_and_races(virtual):
    @flow
    def twice(what: str) -> Node[str]:
        return shout(note(what).output)

    @action
    async def mixed() -> list[str]:
        first = note("a")
        await first
        return [await twice(first.output), await twice.child("b"), await race(wait_for("no", str), note("c"))]

    assert virtual.run(mixed()) == ["A", "B", "c"]
    assert calls == ["a", "a", "a", "b", "b", "c"]


def test_a_timeout_ends_the_steps_that_the_code_was_waiting_for(virtual):
    @action(timeout=5)
    async def hasty() -> None:
        await sleep(30)

    with pytest.raises(StepTimeout):
        virtual.run(hasty(), id="run")
    assert statuses(virtual.handle("run")) == {"hasty": "failed", "hasty/sleep": "abandoned"}


def test_a_growing_conversation_grows_the_log_linearly(virtual):
    @action
    async def think(messages: list[str]) -> str:
        return "x" * 1000

    @action
    async def talk(turns: int) -> None:
        messages = []
        for _ in range(turns):
            messages.append(await think(messages))

    virtual.run(talk(50))
    assert sum(len(repr(record.event)) for record in virtual.journal.events()) < 50 * 1000


def test_a_transactional_action_is_told_that_it_runs_no_nodes(virtual):
    with pytest.raises(PlanError, match="a transactional action runs no nodes"):
        virtual.run(action(lambda: note("x").run(), name="locked", transactional=True)())


async def forgets_to_await():
    note("x")


async def drops_an_answer():
    await confirm("Go?")


async def drops_two_answers():
    await gather(confirm("Go?"), confirm("Really?"))


async def drops_many_answers():
    await each(["Go?"], confirm)


def drops_an_answer_in_a_thread():
    confirm("Go?").run()


async def blocks_the_loop():
    return note("x").run()


async def returns_a_node():
    return note("x")


async def takes_a_node_for_true():
    return 1 if confirm("Go?") else 0


async def hands_off():
    await flow(lambda: note("x"), name="next").to()


async def runs_a_node():
    await note("x")


@pytest.mark.parametrize(
    ("function", "tier", "code"),
    [
        (forgets_to_await, "sealed", "unused_node"),
        (drops_an_answer, "sealed", "discarded_answer"),
        (drops_two_answers, "sealed", "discarded_answer"),
        (drops_many_answers, "sealed", "discarded_answer"),
        (drops_an_answer_in_a_thread, "sealed", "discarded_answer"),
        (blocks_the_loop, "sealed", "invalid_continuation"),
        (returns_a_node, "sealed", "unused_node"),
        (takes_a_node_for_true, "sealed", "node_as_value"),
        (hands_off, "sealed", "misplaced_handoff"),
        (runs_a_node, "irreversible", "nested_in_unsealed"),
    ],
)
def test_a_mistake_in_code_is_refused_with_its_line_and_never_retried(engine, function, tier, code):
    with pytest.raises(PlanError) as raised:
        engine.run(action(function, tier=tier, retry=RetryPolicy())())
    assert (raised.value.code, raised.value.site) == (
        code,
        f"{__file__}:{function.__code__.co_firstlineno + 1}",
    )
    assert calls == []
