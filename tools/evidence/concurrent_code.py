"""Concurrent plain code made up at random, as data, and the action that runs it and notes what it sees.

Each run of the code has delays of its own, and starts its tasks in an order of its own, as it would over a
set under another hash seed.
"""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from itertools import count

from flowkit import action, gather, step, wait_for

_STEPS = ("work", "work", "ticket", "ticket", "fail", "signal", "both", "over_a_set")
_JOINS = ("sequence", "gather", "task_group", "first_completed", "as_completed", "nested")
_TIMED = ("wait_for", "timeout", "wait_a_while")
_WITHOUT_CANCELLING = ("sequence", "gather", "as_completed")
_LONGEST_SECONDS = 0.004
SIGNALS = ("a", "b")


class Seen:
    """What the present program has noticed."""

    def __init__(self):
        self.runs = []
        """For each run of the code, what it observed, in order."""
        self.starts = Counter()
        self.tickets = count()


seen = Seen()


def make_up(chance):
    numbers = count()

    def part(depth, may_be_cancelled):
        number = next(numbers)
        if depth == 0 or (depth < 3 and chance.random() < 0.3):
            # A thread cannot be cancelled, so whether it ever asks for its step would be left to chance.
            return [chance.choice(_STEPS if may_be_cancelled else (*_STEPS, "thread")), number]
        kind = chance.choice(_JOINS + _TIMED)
        may_be_cancelled |= kind not in _WITHOUT_CANCELLING
        return [kind, number, *(part(depth - 1, may_be_cancelled) for _ in range(chance.randint(2, 3)))]

    return part(3, False)


def a_moment():
    return random.random() * _LONGEST_SECONDS


async def _be_at_work():
    seen.starts[step().idempotency_key] += 1
    await asyncio.sleep(a_moment())


@action
async def work(name: str) -> str:
    await _be_at_work()
    return name


@action
def work_in_thread(name: str) -> str:
    time.sleep(a_moment())
    return name


@action
async def next_ticket() -> int:
    await _be_at_work()
    return next(seen.tickets)


@action
async def names(number: int) -> set[str]:
    return {f"{number}{letter}" for letter in "xyz"}


@action
async def fail(number: int) -> None:
    await _be_at_work()
    raise LookupError(number)


@action
async def observer(part: list) -> int:
    seen.runs.append(observed := [])
    with suppress(LookupError):
        await _Code(observed).run(part[1], part)
    await wait_for("end")
    observed.append("end")
    return len(observed)


@action
async def inner(number: int, parts: list) -> list[int]:
    return await _Code([]).gather(number, *parts)


class _Code:
    def __init__(self, observed):
        self._observed = observed

    async def run(self, number, part):
        kind, _, *parts = part
        try:
            outcome = await getattr(self, kind)(number, *parts)
        except LookupError as error:
            self._observe(number, "raised", *error.args)
            raise
        self._observe(number, outcome)
        return number

    def _observe(self, *what):
        # What is left of the code after a park, a crash or its end can start nothing, and does not count.
        if not (step().interrupted or "end" in self._observed[-1:]):
            self._observed.append(what)

    async def _after_a_delay(self, make_node):
        """The engine can see some delays and not others."""
        delay = random.choice([asyncio.sleep, lambda seconds: asyncio.to_thread(time.sleep, seconds)])
        await delay(a_moment())
        return await make_node()

    def _start(self, parts, start=asyncio.create_task):
        tasks = [start(self.run(part[1], part)) for part in random.sample(parts, len(parts))]
        for task in tasks:
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return tasks

    async def work(self, number):
        return await self._after_a_delay(lambda: work(str(number)))

    async def ticket(self, number):
        await self.work(number)
        return await self._after_a_delay(next_ticket)

    async def fail(self, number):
        return await self._after_a_delay(lambda: fail(number))

    async def signal(self, number):
        return await self._after_a_delay(lambda: wait_for(SIGNALS[number % 2]).key(str(number)))

    async def both(self, number):
        return await self._after_a_delay(lambda: gather(work(f"{number}a"), work_in_thread(f"{number}b")))

    async def over_a_set(self, number):
        return [await work(name) for name in await names(number)]

    async def thread(self, number):
        return await asyncio.to_thread(lambda: time.sleep(a_moment()) or work(str(number)).run())

    async def nested(self, number, *parts):
        return await self._after_a_delay(lambda: inner(number, list(parts)))

    async def sequence(self, _, *parts):
        return [await self.run(part[1], part) for part in parts]

    async def gather(self, _, *parts):
        return sorted(await asyncio.gather(*self._start(parts)))

    async def task_group(self, _, *parts):
        # Before Python 3.13, a group that fails leaves its task marked as cancelled, which breaks timeouts.
        return await asyncio.create_task(self._in_group(parts))

    async def _in_group(self, parts):
        try:
            async with asyncio.TaskGroup() as group:
                self._start(parts, group.create_task)
        except ExceptionGroup as errors:
            return [str(error) for error in errors.exceptions]

    async def first_completed(self, _, *parts):
        done, pending = await asyncio.wait(self._start(parts), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return [task.result() for task in done]

    async def as_completed(self, _, *parts):
        return [await each for each in asyncio.as_completed(self._start(parts))]

    async def wait_for(self, number, *parts):
        await self.work(number)
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.gather(number, *parts), 3 * _LONGEST_SECONDS)

    async def timeout(self, number, *parts):
        await self.work(number)
        with suppress(TimeoutError):
            async with asyncio.timeout(4 * _LONGEST_SECONDS):
                return await self.sequence(number, *parts)

    async def wait_a_while(self, number, *parts):
        await self.work(number)
        done, _ = await asyncio.wait(self._start(parts), timeout=2 * _LONGEST_SECONDS)
        return len(done)
