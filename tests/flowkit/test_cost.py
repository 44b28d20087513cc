"""What a step, a run and a page cost, counted in statements and in SQLite's own instructions."""

import asyncio

import pytest

from flowkit import Engine, Node, Status, action, each, flow, wait_for
from tests.counting import counted_sql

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
    assert (wide - narrow) / 200 == pytest.approx(2, abs=0.1)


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
