"""Runs that lean on what 0.1.0 did not record or refuse. It wrote the pinned file, by running this module.

So this uses only what 0.1.0 had. Under any later version, `write` would not give the same file.
"""

import asyncio
import os
import sys
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

from flowkit import Engine, Node, action, done, each, flow, wait_for
from journal import Journal
from journal.transfer import export_log

NAMES = ["ada", "bo", "cy", "di", "ed", "flo", "gus", "hal"]
IDS = [uuid.UUID(int=number * 7919) for number in range(8)]
ran = []
_tickets = count()


@action
async def work(name: str, seconds: float = 0) -> str:
    ran.append(name)
    await asyncio.sleep(seconds)
    return name


@action
async def ticket() -> int:
    ran.append("ticket")
    return next(_tickets)


@action
async def names() -> set[str]:
    return set(NAMES)


@action
async def ids() -> set[uuid.UUID]:
    return set(IDS)


@action
async def size_of(members: list[str]) -> int:
    ran.append("size")
    return len(members)


@flow
def over_a_set() -> Node[list[str]]:
    return each(names().map(list).output, lambda name: work(name).then(wait_for("go")).then(done(name)))


@flow
def over_a_set_of_ids() -> Node[list[str]]:
    texts = each(ids().map(list).output, lambda id: work(done(id).map(str).output))
    return texts.then(wait_for("go")).then(texts)


@flow
def over_part_of_each_member() -> Node[int]:
    shouted = each(names().map(list).output, lambda name: work(done(name).map(str.upper).output))
    return shouted.then(wait_for("go")).then(shouted.map(len))


@flow
def given_a_set_as_a_list() -> Node[int]:
    size = size_of(names().map(list).output)
    return size.then(wait_for("go")).then(size)


@flow
def tests_a_reference() -> Node[str]:
    name = work("tested")
    return name.then(wait_for("go")).then(done("nobody" if name.output is None else "somebody"))


@action
async def loops_over_a_set() -> list[str]:
    greeted = [await work(f"hello {name}") for name in await names()]
    await wait_for("go")
    return sorted(greeted)


@action
async def in_its_order() -> list[str]:
    order = []

    async def one(name, seconds):
        order.append(f"{await work(name, seconds)} {await ticket()}")

    await asyncio.gather(one("slow", 0.2), one("quick", 0))
    await wait_for("go")
    return order


@action
async def gives_up() -> str:
    with suppress(TimeoutError):
        return await asyncio.wait_for(work("endless", 60), 0.05)
    await asyncio.wait_for(wait_for("go"), 3600)
    return "gave up"


@action
async def equal_calls_afterwards() -> int:
    async def one(seconds):
        await asyncio.sleep(seconds)
        return await work("equal")

    await wait_for("go")
    return len(await asyncio.gather(one(0), one(0.02)))


PROGRAMS = [
    *(over_a_set, over_a_set_of_ids, over_part_of_each_member, given_a_set_as_a_list, tests_a_reference),
    *(loops_over_a_set, in_its_order, gives_up, equal_calls_afterwards),
]


def write(path):
    system = os.uname()
    with (
        patch("os.uname", lambda: os.uname_result((system[0], "fixture", *system[2:]))),
        Journal(":memory:") as journal,
    ):
        with Engine(journal) as engine:
            for program in PROGRAMS:
                handle = engine.start(program(), id=program.name)
                while handle.status() != "suspended":
                    time.sleep(0.01)
        with Path(path).open("wb") as file:
            export_log(journal, file)


if __name__ == "__main__":
    write(sys.argv[1])
