"""`FakeRuntime`: a bare function meets signals, questions and timers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from datetime import timedelta

import pytest

from flowkit import (
    DeclarationError,
    Deferred,
    Node,
    PlanError,
    RetryPolicy,
    Stuck,
    WaitTimeout,
    action,
    confirm,
    flow,
    patched,
    race,
    receive,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import Refused
from flowkit.testing import FakeRuntime, FakeStep
from tests.support.running import calls, note

HOUR = timedelta(hours=1)


@action(tier="irreversible")
def ship(address: str) -> str:
    raise NotImplementedError


@action
async def order() -> str:
    calls.append("began")
    try:
        address = await wait_for("address", str, timeout=24 * HOUR)
    except WaitTimeout:
        return "expired"
    await sleep(HOUR)
    return await ship(address) if await confirm(f"Ship to {address}?") else "held"


FAKES = {ship: lambda address: f"sent to {address}", confirm: lambda question: "Oslo" in question.prompt}


@pytest.mark.parametrize(
    ("address", "after", "result", "hours"),
    [("Oslo", 0, "sent to Oslo", 1), ("Bergen", 3 * HOUR, "held", 4), ("Oslo", 25 * HOUR, "expired", 24)],
)
def test_a_bare_function_runs_once_through_its_waits(address, after, result, hours):
    with FakeRuntime(fakes=FAKES) as runtime:
        runtime.signal("address", address, after=after)
        assert asyncio.run(order.fn()) == result
        assert runtime.elapsed == hours * HOUR
    assert calls == ["began"]


def test_messages_are_taken_once_each_and_a_signal_stays():
    with FakeRuntime() as runtime:
        runtime.send("mail", 3, after=60)
        runtime.send("mail", 1)
        runtime.send("mail", "not a number")
        runtime.send("mail", 2)
        runtime.signal("go", True)
        assert [receive("mail", int, timeout=0).run() for _ in range(2)] == [1, 2]
        with pytest.raises(WaitTimeout):
            receive("mail", int, timeout=0).run()
        assert receive("mail", int).run() == 3
        assert [wait_for("go", bool).run() for _ in range(2)] == [True, True]


def test_tasks_wait_side_by_side_and_a_cancelled_one_takes_nothing():
    async def nap(hours):
        await sleep(hours * HOUR)
        await asyncio.sleep(0)
        await sleep(hours * HOUR)
        calls.append(hours)

    async def main():
        listener = asyncio.create_task(receive("mail", str))
        await asyncio.gather(nap(3), nap(1), nap(1))
        listener.cancel()
        await asyncio.wait([listener])
        runtime.send("mail", "hello", after=1)
        return await receive("mail", str)

    with FakeRuntime() as runtime:
        assert asyncio.run(main()) == "hello"
        assert runtime.elapsed == 6 * HOUR + timedelta(seconds=1)
    assert calls == [1, 1, 3]


def test_threads_share_it():
    with FakeRuntime(), ThreadPoolExecutor(4) as pool:
        work = [pool.submit(copy_context().run, note(str(number)).run) for number in range(8)]
        assert [each.result() for each in work] == [str(number) for number in range(8)]


@pytest.mark.parametrize("warm_runs", [0, 1])
def test_plans_children_retries_and_deferreds_are_the_engines_own(warm_runs):
    @dataclass(frozen=True)
    class Broken(Exception):
        attempt: int

    @action(retry=RetryPolicy(max_attempts=2, initial=10), raises=Broken)
    def flaky() -> None:
        raise Broken(step().attempt)

    @flow
    def errand() -> Node[str]:
        return race(wait_for("never", str), sleep(5).then(note("late")))

    reply = Deferred("reply", int)
    with pytest.raises(Broken) as raised, FakeRuntime(warm_runs=warm_runs) as runtime, FakeStep(attempt=7):  # noqa: PT012
        assert (errand().run(), errand.child().run(), patched("new").run()) == ("late", "late", True)
        reply.succeed(runtime.engine, reply.token().run(), 4)
        assert (reply.wait().run(), step().attempt) == (4, 7)
        flaky().run()
    assert (raised.value, runtime.elapsed, calls) == (Broken(2), timedelta(seconds=20), ["late", "late"])


def test_a_wait_that_nothing_will_end_says_what_it_needs_and_the_test_can_go_on():
    with FakeRuntime() as runtime:
        with pytest.raises(Stuck, match=r"settle wait_for \(waits for the signal go\): .*`signal`"):
            wait_for("go").run()
        with pytest.raises(Stuck, match=r"settle confirm \(waits for an answer to: Sure\?\)"):
            assert confirm("Sure?").run()
        runtime.signal("go", 1)
        assert wait_for("go").run() == 1


def test_mistakes_are_refused():
    runtime = FakeRuntime()
    with pytest.raises(DeclarationError, match="with FakeRuntime"):
        runtime.signal("go")
    with runtime:
        with pytest.raises(Refused, match="cannot be stored"):
            runtime.send("mail", object(), after=5)
        with pytest.raises(ValueError, match="after"):
            runtime.signal("go", after=-1)
        with pytest.raises(PlanError, match="ship is irreversible"):
            ship("Oslo").run()
        assert note("still works").run() == "still works"
    with pytest.raises(PlanError, match="only inside an action"):
        note("outside").run()
