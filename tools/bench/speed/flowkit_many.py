"""Many short flows at once, on flowkit. `dbos_many` has their twins."""

import asyncio

from flowkit import Engine, Node, action, flow
from tools.bench.speed import subject
from tools.bench.speed.subject import CONCURRENT_FLOWS, arate, rate

INPUTS = range(CONCURRENT_FLOWS)
RESULTS = [n + 3 for n in INPUTS]


@action
async def add_one(n: int) -> int:
    return n + 1


@action
def add_one_in_thread(n: int) -> int:
    return n + 1


@flow
def async_plan(n: int) -> Node[int]:
    return add_one(add_one(add_one(n).output).output)


@flow
def sync_plan(n: int) -> Node[int]:
    return add_one_in_thread(add_one_in_thread(add_one_in_thread(n).output).output)


@action
async def async_code(n: int) -> int:
    for _ in range(3):
        n = await add_one(n)
    return n


@action
def sync_code(n: int) -> int:
    for _ in range(3):
        n = add_one_in_thread(n).run()
    return n


def from_a_script(location, form, start_all):
    call = globals()[form]
    with Engine(location) as engine:
        engine.run(call(0))
        return rate(len(INPUTS), lambda: [handle.result() for handle in start_all(engine, call)], RESULTS)


def in_a_loop(location, form):
    return from_a_script(location, form, lambda engine, call: [engine.start(call(n)) for n in INPUTS])


def at_once(location, form):
    return from_a_script(location, form, lambda engine, call: engine.start_many(map(call, INPUTS)))


async def gathered(location, form):
    call = globals()[form]
    async with Engine(location) as engine:
        await engine.arun(call(0))
        return await arate(
            len(INPUTS), lambda: asyncio.gather(*(engine.arun(call(n)) for n in INPUTS)), RESULTS
        )


if __name__ == "__main__":
    subject.main(globals())
