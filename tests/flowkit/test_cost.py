"""What a step, a run and a page cost, counted in statements and in SQLite's own instructions."""

import asyncio
import gc

import pytest

from flowkit import Engine, Node, Status, action, each, flow, wait_for
from flowkit.testing import TestEngine
from tests.support.counting import counted_sql
from tools.harness.processes import eventually

pytestmark = pytest.mark.sqlite_only


@action
async def add_one(n: int) -> int:
    return n + 1


@flow
def chain(steps: int) -> Node[int]:
    node = add_one(0)
    for _ in range(steps - 1):
        node = add_one(node.output)
    return node


@action
async def coded_chain(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = await add_one(n)
    return n


@flow
def fan_out(steps: int) -> Node[list[int]]:
    return each(list(range(steps)), add_one)


@flow
def waiting() -> Node[None]:
    return wait_for("never", None)


async def writes_of(engine, sql, node):
    """Count the statements of the write transactions that a run takes."""
    with sql.counting() as counted:
        await engine.arun(node)
    return sum(len(each) for each in counted.transactions() if each[0] == "BEGIN IMMEDIATE")


def test_a_step_costs_its_two_events_and_a_share_of_one_commit(location):
    async def main():
        with counted_sql() as sql:
            async with Engine(location) as engine:
                return [
                    await writes_of(engine, sql, plan(steps))
                    for plan in (chain, fan_out)
                    for steps in (50, 250)
                ]

    short, long, narrow, wide = asyncio.run(main())
    # In a chain: BEGIN, read the head, two inserts, move the head, COMMIT. A heartbeat may add a little.
    assert (long - short) / 200 == pytest.approx(6, abs=0.1)
    assert 0 < (wide - narrow) / 200 <= 2.5


def test_a_step_of_plain_code_costs_one_commit(location, monkeypatch):
    # On a slow machine, a start that has waited for some milliseconds would get a commit of its own.
    monkeypatch.setattr("flowkit.engine.execution.writer._LAZY_SECONDS", 3600)

    async def main():
        with counted_sql() as sql:
            async with Engine(location) as engine:
                return [await writes_of(engine, sql, coded_chain(steps)) for steps in (50, 250)]

    short, long = asyncio.run(main())
    assert (long - short) / 200 == pytest.approx(6, abs=0.1)


@pytest.mark.slow
def test_looking_for_work_and_listing_read_the_same_among_few_runs_and_many(location):
    async def add_runs(count):
        async with Engine(location) as engine:
            await asyncio.gather(*(engine.astart(waiting()) for _ in range(count)))
            await asyncio.gather(*(engine.arun(chain(1)) for _ in range(count)))
            while engine.runs(status=Status.RUNNING):
                await asyncio.sleep(0)

    async def measure(sql):
        async with Engine(location, flows=[chain, waiting]) as engine:
            with sql.counting() as opening:
                await asyncio.sleep(0)  # The worker takes its first look.
            with sql.counting() as listing:
                assert len(engine.runs(limit=20)) == len(engine.runs(flow=waiting, limit=20)) == 20
            with sql.counting() as control, engine.journal.read() as tx:
                tx.execute("SELECT max(updated_at) FROM flow_runs")
        return opening.instructions, listing.instructions, control.instructions

    with counted_sql() as sql:
        asyncio.run(add_runs(50))
        *few, control_among_few = asyncio.run(measure(sql))
        asyncio.run(add_runs(950))
        *many, control_among_many = asyncio.run(measure(sql))
    assert control_among_many > 10 * control_among_few
    assert min(few) > 0
    assert many == few


def test_a_fan_out_with_no_limit_has_every_item_in_flight_at_once(location):
    async def main():
        barrier = asyncio.Barrier(700)

        @action
        async def meet(n: int) -> int:
            await barrier.wait()
            return n

        @flow
        def crowd() -> Node[list[int]]:
            return each(list(range(700)), meet)

        async with Engine(location) as engine:
            return await engine.arun(crowd())

    assert asyncio.run(main()) == list(range(700))


def test_a_wide_fan_out_of_quick_steps_never_holds_many_and_survives_any_crash():
    most, ran = [], []

    @action
    async def count_tasks(n: int) -> int:
        most.append(len(asyncio.all_tasks()) if n % 50 == 0 else 0)
        ran.append(n)
        return n

    @flow
    def crowd(size: int) -> Node[list[int]]:
        return each(list(range(size)), count_tasks)

    with TestEngine() as engine:
        assert engine.run(crowd(3000)) == list(range(3000))
    assert max(most) < 500
    for engine in TestEngine.crashing_at_every_commit():
        ran.clear()
        assert engine.run(crowd(400)) == list(range(400))
        assert len(ran) - 400 <= 400 // 2  # Only what was in flight ran twice.


@pytest.mark.slow
def test_an_ending_costs_the_same_however_many_runs_are_waited_for(location, monkeypatch):
    monkeypatch.setattr("flowkit.engine.worker.waiters._SECONDS_BETWEEN_LOOKS_AT_ALL", 3600)

    @flow(concurrency=1)
    def in_turn(n: int) -> Node[int]:
        return add_one(n)

    async def statements_for_each(sql, count):
        async with Engine(location) as engine:
            with sql.counting() as counted:
                await asyncio.gather(*(engine.arun(in_turn(n)) for n in range(count)))
        return len(counted) / count

    with counted_sql() as sql:
        few, many = (asyncio.run(statements_for_each(sql, count)) for count in (30, 300))
    assert many < 1.2 * few


def test_a_worker_does_not_look_for_work_each_time_that_a_run_of_its_own_ends(location):
    async def main():
        with counted_sql() as sql:
            async with Engine(location) as engine:
                with sql.counting() as counted:
                    for n in range(100):
                        await engine.arun(add_one(n))
        return sum(each[0] == "BEGIN" for each in counted.transactions())

    assert asyncio.run(main()) < 20


def test_the_steps_of_a_burst_of_starts_share_their_commits(location, monkeypatch):
    monkeypatch.setattr("flowkit.engine.worker.bursts._GAP_SECONDS", 3600)  # However slow the machine is.
    with Engine(location) as engine:
        handles = [engine.start(chain(3)) for _ in range(100)]
        assert [handle.result() for handle in handles] == [3] * 100
        assert len({record.transaction for record in engine.journal.events()}) < 115


def test_the_runs_of_a_burst_end_although_nobody_asks_for_their_results(engine):
    engine.start_many(chain(3) for _ in range(5))
    for _ in range(20):
        engine.start(chain(3))
    eventually(lambda: engine.select(status="completed").count() == 25)


def test_a_finished_plan_leaves_nothing_to_the_garbage_collector(location):
    async def main():
        async with Engine(location) as engine:
            await engine.arun(chain(3))
            gc.collect()
            gc.disable()
            try:
                await asyncio.gather(*(engine.arun(chain(3)) for _ in range(50)))
                return gc.collect()
            finally:
                gc.enable()

    assert asyncio.run(main()) < 50 * 10
