"""Many parked runs, a long loop and a wide fan-out. Each checks its own results.

python tools/bench/flow_scenarios.py [--scale 0.1] [parked] [rounds] [fan_out]
"""

import argparse
import asyncio
import multiprocessing
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial, reduce
from pathlib import Path
from typing import TypeVar

from flowkit import Engine, Node, action, compute, done, each, flow, receive, wait_for
from projections.flows.events import RoundStarted

T = TypeVar("T")
Rows = Iterator[tuple[str, str]]

BATCH = 500
FRESH = multiprocessing.get_context("forkserver")  # A spawned process inherits its parent's peak memory.

calls: list[object] = []
bugs: set[int] = set()


@action
async def double(number: int) -> int:
    calls.append(number)
    if number in bugs:
        raise ArithmeticError(number)
    return 2 * number


@flow
def planned_wait(number: int) -> Node[int]:
    return double(number).then(wait_for("go", int))


@action
def threaded_wait(number: int) -> int:
    double(number).run()
    return wait_for("go", int).run()


WAITERS = [planned_wait, threaded_wait]


def fold(checksum: int, message: int) -> int:
    """Change with any message that is lost, repeated or out of order."""
    return (checksum * 31 + message) % 1_000_000_007


@flow(version="1")
def tally(checksum: int, left: int) -> Node[int]:
    calls.append(left)
    folded = compute(fold, checksum, receive("numbers", int).output).output
    return done(folded) if left == 1 else tally.to(folded, left - 1)


@action
async def add_up(results: list[int | Exception]) -> int:
    calls.append("add_up")
    return sum(result for result in results if isinstance(result, int))


@flow
def doubled(count: int) -> Node[int]:
    return add_up(each(range(count), double, errors="collect", concurrency=BATCH).output)


def check(seen: object, expected: object) -> None:
    if seen != expected:
        sys.exit(f"wrong result: {seen!r:.300}, and not {expected!r:.300}")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def in_new_process(work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, FRESH) as process:
        return process.submit(work, *arguments).result()


def park_runs(path: Path, count: int) -> None:
    """Add runs that wait, half of them in threads."""

    async def add() -> None:
        async with Engine(path) as engine:
            for first in range(0, count, BATCH):
                numbers = range(first, min(count, first + BATCH))
                nodes = ((threaded_wait if n % 2 else planned_wait)(n) for n in numbers)
                await asyncio.gather(
                    *(engine.astart(node, id=f"parked-{n}") for n, node in enumerate(nodes, first))
                )
                while engine.runs(status="running", limit=1) or engine.runs(status="pending", limit=1):
                    await asyncio.sleep(0.01)

    asyncio.run(add())


def restart(path: Path) -> tuple[float, float, int]:
    """Return the seconds until a new run has finished, the peak memory in MB, and the number of threads."""
    began = time.perf_counter()
    with Engine(path, flows=WAITERS, threads=4) as engine:
        engine.signal((handle := engine.start(threaded_wait(-1))).id, "go", 1)
        check((handle.result(), calls), (1, [-1]))
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), threading.active_count()


def parked(folder: Path, scale: float) -> Rows:
    count, path, empty = round(10_000 * scale), folder / "parked", folder / "empty"
    seconds, _ = timed(partial(in_new_process, park_runs, path, count))
    yield f"Park {count:,} runs, half of them in synchronous actions", f"{count / seconds:,.0f} runs/s"
    Engine(empty).close()
    pairs = [[in_new_process(restart, each) for each in (empty, path)] for _ in range(3)]
    bare, full = (sorted(restarts)[1] for restarts in zip(*pairs, strict=True))
    yield "Restart with 4 threads and finish a new run", against(full[0] * 1000, bare[0] * 1000, "ms")
    yield "Peak memory of that process", against(full[1], bare[1], "MB")
    yield "Its threads", f"{full[2]}, against {bare[2]}"
    with Engine(path, flows=WAITERS, threads=4) as engine:
        check(len(engine.runs(status="suspended", limit=count + 1)), count)

        async def wake_all() -> None:
            for first in range(0, count, BATCH):
                numbers = range(first, min(count, first + BATCH))
                await asyncio.gather(*(engine.asignal(f"parked-{n}", "go", n) for n in numbers))
            check([await engine.handle(f"parked-{n}") for n in range(count)], list(range(count)))

        seconds, _ = timed(lambda: asyncio.run(wake_all()))
    check(calls, [])
    yield "Signal and finish them all, repeating no step", f"{count / seconds:,.0f} runs/s"


def serve_tally(path: Path) -> None:
    Engine(path, flows=[tally]).serve()


def rounds(folder: Path, scale: float) -> Rows:
    count, path = round(100_000 * scale), folder / "rounds"
    batch = max(1, min(BATCH, count // 100))
    with Engine(path, worker=False) as outside:
        handle = outside.start(tally(0, count), id="tally")
        worker = FRESH.Process(target=serve_tally, args=(path,), daemon=True)
        worker.start()

        async def send(numbers: range) -> None:
            await asyncio.gather(*(outside.asend("tally", "numbers", n, key=str(n)) for n in numbers))

        for first in range(0, count - batch, batch):
            asyncio.run(send(range(first, first + batch)))
            while handle.info().round < first:  # Messages keep just ahead of the loop.
                check(worker.is_alive(), True)
                time.sleep(0.005)
        worker.kill()
        worker.join()
        killed_in = handle.info().round
        asyncio.run(send(range(first, count)))  # The keys make it safe to send the last batch again.
    calls.clear()
    with Engine(path, flows=[tally]) as engine:
        resumed_at = engine.journal.clock.now()
        check(engine.handle("tally").result(), reduce(fold, range(count), 0))
        times = [record.at for record in engine.journal.events(types=[RoundStarted])]
    check(list(dict.fromkeys(calls)), list(range(count - killed_in, 0, -1)))
    tenth = killed_in // 10
    early, late = ((times[end] - times[end - tenth]) / tenth for end in (tenth, killed_in - 1))
    yield (
        f"A round of {count:,}, each taking a message: the last tenth",
        against(late, early, "ms", "in the first"),
    )
    yield (
        f"Resume after a kill in round {killed_in:,}, planning no earlier one and losing no message",
        f"{times[killed_in] - resumed_at} ms",
    )


def fan_out(folder: Path, scale: float) -> Rows:
    count = round(50_000 * scale)
    failing = [0, count // 2, count - 1]
    bugs.update(failing)
    with Engine(folder / "fan_out") as engine:
        seconds, total = timed(lambda: engine.run(doubled(count), id="wide"))
        check(total, 2 * (sum(range(count)) - sum(failing)))
        yield f"Fan out over {count:,} items, 3 of which fail", f"{seconds:.1f} s"
        bugs.clear()
        calls.clear()
        handle = engine.handle("wide")
        seconds = timed(handle.retry)[0] + timed(handle.result)[0]
        check((handle.result(), calls), (2 * sum(range(count)), [*failing, "add_up"]))
        yield "Retry it, which runs those 3 and the sum", f"{seconds:.1f} s"


def against(figure: float, baseline: float, unit: str, where: str = "on an empty file") -> str:
    return f"{figure:.2f} {unit}, against {baseline:.2f} {where} (ratio {figure / baseline:.2f})"


def main() -> None:
    scenarios = {each.__name__: each for each in (parked, rounds, fan_out)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(scenarios)}; all unless named")
    parser.add_argument("--scale", type=float, default=1, help="the share of the full size, from 0.002")
    options = parser.parse_args()
    if options.scale < 0.002 or set(options.names) - scenarios.keys():
        parser.error(f"name any of {', '.join(scenarios)}, at a scale from 0.002")
    print("| Scenario | Measured |\n|---|---|")
    for name in options.names or scenarios:
        calls.clear()
        with tempfile.TemporaryDirectory() as folder:
            for what, figure in scenarios[name](Path(folder), options.scale):
                print(f"| {what} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
