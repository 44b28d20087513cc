"""Trials on journals that hold a great deal already, and on workers that have nothing to do."""

import asyncio
import statistics
import time

from flowkit import Engine, Status
from journal import Journal
from projections import flows, rebuild, verify
from projections import square as facts
from projections.square.events import STREAM, Said, Seen
from square import Square
from tools.bench.speed.flowkit_flows import signalled, three_steps
from tools.bench.speed.subject import main

IDLE_SECONDS = 20
_AT_ONCE = 500
_REPEATS = 200


async def fill_with_runs(location, count):
    """Add that many finished runs, and as many that are parked."""
    async with Engine(location) as engine:
        for start in range(0, int(count), _AT_ONCE):
            batch = range(start, min(start + _AT_ONCE, int(count)))
            await asyncio.gather(*(engine.astart(signalled()) for _ in batch))
            await asyncio.gather(*(engine.arun(three_steps(n)) for n in batch))
        while engine.runs(status=Status.RUNNING, limit=1) or engine.runs(status=Status.PENDING, limit=1):
            await asyncio.sleep(0.01)
    return count


def fill_with_talk(location, count):
    """Add that many says between two others, of which one in ten is a mention."""
    return _fill_square(
        location, count, lambda i, at: [Said(i, at, "x", "chatter", () if i % 10 else ("y",))]
    )


def fill_with_exchanges(location, count):
    """Add that many mentions, to and fro, each of which is then seen."""

    def exchange(index, at):
        speaker, hearer = ("x", "y") if index % 2 else ("y", "x")
        return [Said(index, at, speaker, "chatter", (hearer,)), Seen(hearer, (index,), at)]

    return _fill_square(location, count, exchange)


def _fill_square(location, count, events_at):
    with Square.build(location, "A busy square.") as square:
        for name in ("rei", "aoi", "x", "y"):
            square.join(name)
        first = square.history(limit=1)[0].index + 1
        for start in range(first, first + int(count), 1000):
            with square.journal.write() as tx:
                tx.append(
                    STREAM, *(each for i in range(start, start + 1000) for each in events_at(i, tx.now))
                )
    return count


def _milliseconds(work):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(_REPEATS)) * 1000


def open_engine(location):
    async def open_and_look_for_work():
        async with Engine(location, flows=[three_steps, signalled]) as engine:
            await engine.embedded.worker.scan()

    return _milliseconds(lambda: asyncio.run(open_and_look_for_work()))


def run_flow(location):
    with Engine(location, flows=[three_steps, signalled]) as engine:
        return _milliseconds(lambda: engine.run(three_steps(0)))


def list_page(location):
    with Engine(location, worker=False) as engine:
        if len(engine.runs(limit=100)) != 100:
            raise SystemExit("the page is not full")
        return _milliseconds(lambda: engine.runs(limit=100))


def rebuild_flows(location):
    return _rebuild(location, flows.PROJECTION)


def rebuild_square(location):
    return _rebuild(location, facts.PROJECTION)


def _rebuild(location, projection):
    with Journal(location, projections=[projection]) as journal:
        with journal.read() as tx:
            count = tx.position
        began = time.perf_counter()
        rebuild(journal)
        elapsed = time.perf_counter() - began
        if not verify(journal).clean:
            raise SystemExit("the rebuilt tables are wrong")
        return count / elapsed


def idle(location):
    """Return the percentage of a core that a worker uses while it waits."""
    with Engine(location, flows=[three_steps, signalled]):
        time.sleep(5)  # Until the other workers have started too.
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        return (time.process_time() - began) / IDLE_SECONDS * 100


if __name__ == "__main__":
    main(globals())
