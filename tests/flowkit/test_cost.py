"""What a step, a run and a page cost, counted in statements and in SQLite's own instructions."""

import asyncio

import pytest

from flowkit import Engine, Node, Status, action, each, flow, wait_for
from flowkit.testing import TestEngine
from tests.support.counting import counted_sql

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
