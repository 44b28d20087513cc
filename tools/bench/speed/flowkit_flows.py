"""The workflow trials, on flowkit. `dbos_flows` has their twins."""

import asyncio
import statistics
import time

from flowkit import Engine, Node, action, each, flow, receive, wait_for
from tools.bench.speed import subject
from tools.bench.speed.subject import CHAIN_STEPS, CONCURRENT_FLOWS, FATAL_STEP, PARALLEL_STEPS, arate, rate


@action
async def add_one(n: int) -> int:
    return n + 1


@action
def add_one_in_thread(n: int) -> int:
    return n + 1


@flow
def planned_chain(steps: int, sync: bool = False) -> Node[int]:
    step = add_one_in_thread if sync else add_one
    node = step(0)
    for _ in range(steps - 1):
        node = step(node.output)
    return node


@action
async def coded_chain(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = await add_one(n)
    return n


@action
def coded_chain_in_thread(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = add_one_in_thread(n).run()
    return n


@flow
def three_steps(n: int) -> Node[int]:
    return add_one(add_one(add_one(n).output).output)


@flow
def fan_out(steps: int) -> Node[list[int]]:
    return each(list(range(steps)), add_one)


@action
async def delay_since(sent: float) -> float:
    return time.monotonic() - sent


@flow
def signalled() -> Node[float]:
    return delay_since(wait_for("go", float).output)


@action
async def delay_on_loop(sent: float) -> float:
    return subject.delay_of_turn(sent)


@action
async def conversation() -> list[float]:
    return [await delay_on_loop(await receive("go", float)) for _ in range(subject.SIGNALS)]


@action
def delay_in_thread(sent: float) -> float:
    return subject.delay_of_turn(sent)


@action
def conversation_in_thread() -> list[float]:
    return [delay_in_thread(receive("go", float).run()).run() for _ in range(subject.SIGNALS)]


@action
async def announce_and_hang(n: int) -> int:
    print(n, flush=True)
    await asyncio.Event().wait()
    return n


@flow
def interrupted() -> Node[int]:
    return announce_and_hang(planned_chain(FATAL_STEP).output)


async def timed(location, count, call, expected):
    async with Engine(location) as engine:
        await engine.arun(call(3))
        return await arate(count, lambda: engine.arun(call(count)), expected)


def async_plan(location, steps=CHAIN_STEPS):
    return timed(location, int(steps), planned_chain, int(steps))


def async_code(location, steps=CHAIN_STEPS):
    return timed(location, int(steps), coded_chain, int(steps))


def sync_plan(location):
    with Engine(location) as engine:
        engine.run(planned_chain(3, sync=True))
        return rate(CHAIN_STEPS, lambda: engine.run(planned_chain(CHAIN_STEPS, sync=True)), CHAIN_STEPS)


def sync_code(location):
    with Engine(location) as engine:
        engine.run(coded_chain_in_thread(3))
        return rate(CHAIN_STEPS, lambda: engine.run(coded_chain_in_thread(CHAIN_STEPS)), CHAIN_STEPS)


async def concurrent(location):
    async with Engine(location) as engine:
        await engine.arun(three_steps(0))
        return await arate(
            CONCURRENT_FLOWS,
            lambda: asyncio.gather(*(engine.arun(three_steps(n)) for n in range(CONCURRENT_FLOWS))),
            [n + 3 for n in range(CONCURRENT_FLOWS)],
        )


def parallel(location, steps=PARALLEL_STEPS):
    return timed(location, int(steps), fan_out, [n + 1 for n in range(int(steps))])


def signal(location):
    with Engine(location) as engine:

        def run_once(id, started):
            handle = engine.start(signalled(), id=id)
            started()
            return handle.result()

        return subject.signal_delay(__spec__.name, location, run_once)


def send_signals(location):
    with Engine(location, worker=False) as engine:
        for id in subject.each_waiting_run():
            engine.signal(id, "go", time.monotonic())


def message(location, loop=conversation):
    with Engine(location) as engine:
        handle = engine.start(loop(), id="conversation")
        delays = subject.while_sending(__spec__.name, location, handle.result)
    return statistics.median(delays) * 1000


def message_in_thread(location):
    return message(location, conversation_in_thread)


def send_messages(location):
    with Engine(location, worker=False) as engine:
        for _ in subject.each_turn():
            # A run that had stayed with its worker would be quicker to wake.
            while engine.handle("conversation").status() != "suspended":
                time.sleep(subject.PAUSE_SECONDS)
            engine.send("conversation", "go", time.monotonic())


def first_result(location):
    with Engine(location) as engine:
        print(engine.run(planned_chain(1)), flush=True)


def reach_fatal_step(location):
    with Engine(location) as engine:
        engine.run(interrupted(), id="interrupted")


if __name__ == "__main__":
    subject.main(globals())
