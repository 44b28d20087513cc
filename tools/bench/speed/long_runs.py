"""What a wake costs as a run grows, in milliseconds of the process's CPU, and what parked runs hold."""

import asyncio
import time
from dataclasses import dataclass

from flowkit import Engine, action, receive, wait_for
from tools.bench.speed import subject


@dataclass
class Message:
    role: str
    text: str


@action
async def think(messages: list[Message]) -> Message:
    return Message("assistant", f"{len(messages):>1000}")


@action
async def chat(turns: int) -> int:
    messages = []
    for _ in range(turns):
        messages.append(await think(messages))
    await wait_for("go", bool)
    return len(messages)


@action
async def tick(turn: int) -> int:
    return turn


@action
async def listen(turns: int) -> int:
    return len([await tick(await receive("turn", int)) for _ in range(turns)])


def wait_until_parked(handle):
    while handle.status() != "suspended":
        time.sleep(0.005)


def cpu_of(work, expected):
    began = time.process_time()
    if (result := work()) != expected:
        raise SystemExit(f"wrong result: {result}")
    return (time.process_time() - began) * 1000


def warm_wake(location, turns, **options):
    with Engine(location, **options) as engine:
        wait_until_parked(handle := engine.start(chat(int(turns))))
        return cpu_of(lambda: engine.signal(handle.id, "go", True) and handle.result(), int(turns))


def cold_wake(location, turns):
    return warm_wake(location, turns, warm_runs=0)


def parking_loop(location, turns):
    def converse():
        handle = engine.start(listen(int(turns)))
        for turn in range(int(turns)):
            wait_until_parked(handle)
            engine.send(handle.id, "turn", turn)
        return handle.result()

    with Engine(location) as engine:
        return cpu_of(converse, int(turns))


async def park_many(location, count, warm_runs):
    async with Engine(location, warm_runs=int(warm_runs)) as engine:
        for _ in range(int(count) // 100):
            for handle in await asyncio.gather(*(engine.astart(chat(1)) for _ in range(100))):
                while handle.status() != "suspended":
                    await asyncio.sleep(0.001)
    return count


if __name__ == "__main__":
    subject.main(globals())
