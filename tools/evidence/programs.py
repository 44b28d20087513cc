"""Programs made up at random, as data, and the flows and actions that run them.

Every part gives the list of the messages that have reached it.
"""

import asyncio
import time
from contextlib import suppress
from itertools import count

from flowkit import (
    Node,
    NodeTimeout,
    WaitTimeout,
    action,
    done,
    each,
    flow,
    gather,
    race,
    receive,
    sleep,
    step,
    wait_for,
)

SLOTS = 2
_MOST_STARTS = 3000
_WAITS = ("sleep", "signal", "receive", "receive")
_STEPS = ("work", "thread", "fail", "book", "book", "book_in_thread", "limited", "task_group", "exit")
_RARE_STEPS = ("book_without_key",) * 4 + ("book_past_timeout",)
_JOINS = ("then", "gather", "race", "beside_failure", "bounded")
_CODE = ("async_code", "sync_code", "limited_code", "impatient_code")


class Seen:
    """What the actions of the present program have noticed."""

    inside = most_inside = starts = 0


def make_up(chance, *, only_waits):
    """With `only_waits`, no action runs on a message, so each must end in the result or in the queue."""
    numbers = count()

    def part(depth, in_code):
        number = next(numbers)
        if depth == 0 or chance.random() < 0.2:
            steps = _RARE_STEPS if chance.random() < 0.1 else _WAITS + _STEPS
            return [chance.choice(_WAITS if only_waits else steps), number, chance.randint(1, 100)]
        kinds = _JOINS + (() if only_waits and in_code else _CODE)
        kind = chance.choice(kinds if only_waits else (*kinds, "catch", "each", "child", "timed_code"))
        return [kind, number, *(part(depth - 1, in_code or kind in _CODE) for _ in range(2))]

    return part(3, False)


def flatten(lists):
    return [message for messages in lists for message in messages]


def as_list(message):
    return [message]


def nothing(_):
    return []


def node_of(part):
    kind, number, *rest = part
    match kind:
        case "sleep":
            return sleep(rest[0]).map(nothing)
        case "signal":
            return wait_for(f"s{number % 3}", timeout=rest[0]).map(nothing).catch(WaitTimeout, done([]))
        case "receive":
            return receive("m", int, timeout=rest[0]).map(as_list).catch(WaitTimeout, done([]))
        case "book" | "book_in_thread" | "book_without_key" | "book_past_timeout":
            return ACTIONS[kind](number).undo(unbook).map(nothing)
        case "then":
            first = node_of(rest[0])
            return gather(first, first.then(node_of(rest[1]))).map(flatten)
        case "gather":
            return gather([node_of(each) for each in rest]).map(flatten)
        case "race":
            return race(*map(node_of, rest))
        case "beside_failure":
            return gather(node_of(rest[0]), fail(number)).map(nothing).catch(LookupError, node_of(rest[1]))
        case "bounded":
            return node_of(rest[0]).timeout(30).catch(NodeTimeout, node_of(rest[1]))
        case "catch":
            return node_of(rest[0]).catch(Exception, node_of(rest[1]))
        case "each":
            return each([[one] for one in rest], async_code).map(flatten)
        case "child":
            return program.child(["then", number, *rest])
        case _:
            return ACTIONS[kind](number if kind in _STEPS else rest)


@flow
def program(part: list) -> Node[list[int]]:
    return node_of(part)


@flow
def program_and_leftovers(part: list) -> Node[list[int]]:
    body = node_of(part)
    return gather(body, body.then(sleep(10_000)).then(leftovers())).map(flatten)


@action
async def leftovers() -> list[int]:
    messages = []
    with suppress(WaitTimeout):
        while True:
            messages.append(await receive("m", int, timeout=1))
    return messages


@action
async def work(number: int) -> list[int]:
    await asyncio.sleep(0)
    return []


@action
def thread(number: int) -> list[int]:
    return []


@action
async def fail(number: int) -> list[int]:
    raise LookupError(number)


@action
async def exit(number: int) -> list[int]:
    async def tool():
        raise SystemExit(2)

    return await asyncio.create_task(tool())


@action
async def task_group(number: int) -> list[int]:
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail.fn(number))
    return []


@action(tier="irreversible", idempotency_key=lambda number: f"book-{number}")
async def book(number: int) -> str:
    await asyncio.sleep(0)
    return f"booked {number}"


@action(tier="irreversible", idempotency_key=lambda number: f"book-{number}")
def book_in_thread(number: int) -> str:
    time.sleep(0.003)  # It outlives most of what runs beside it.
    return f"booked {number}"


@action(tier="irreversible")
async def book_without_key(number: int) -> str:
    return await book.fn(number)


@action(tier="irreversible", timeout=5)
def book_past_timeout(number: int) -> str:
    while not step().interrupted:
        time.sleep(0.001)
    return f"booked {number}"


@action
async def unbook(booking: str) -> str:
    return f"un{booking}"


@action(concurrency=SLOTS)
async def limited(number: int) -> list[int]:
    Seen.inside += 1
    Seen.most_inside = max(Seen.most_inside, Seen.inside)
    try:
        await asyncio.sleep(0.001)
    finally:
        Seen.inside -= 1
    return []


@action
async def async_code(parts: list) -> list[int]:
    Seen.starts += 1
    return flatten([await node_of(part) for part in parts]) if Seen.starts < _MOST_STARTS else []


@action
def sync_code(parts: list) -> list[int]:
    return flatten([node_of(part).run() for part in parts])


@action(concurrency=SLOTS + 1)
async def limited_code(parts: list) -> list[int]:
    return await async_code.fn(parts)


@action(timeout=30)
async def timed_code(parts: list) -> list[int]:
    return await async_code.fn(parts)


@action
async def impatient_code(parts: list) -> list[int]:
    try:
        return await asyncio.wait_for(node_of(parts[0]), 25)
    except TimeoutError:
        return await node_of(parts[1])


def has_spun():
    return Seen.starts >= _MOST_STARTS


BOOKINGS = (book, book_in_thread, book_without_key, book_past_timeout)
_ALL = (work, thread, fail, exit, task_group, *BOOKINGS, limited)
_ALL_CODE = (async_code, sync_code, limited_code, timed_code, impatient_code)
ACTIONS = {each.fn.__name__: each for each in (*_ALL, *_ALL_CODE)}
