"""Eight CPU-bound steps in threads and in processes, and what an empty step costs in each.

python tools/bench/process_steps.py [ROUNDS]

Each timing of the eight has a new engine, so it includes starting the processes. The cores must be idle.
The standard library's pool does the same work with no journal, and shows what the machine allows.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from flowkit import Engine, Node, action, each, flow

WORK = [15_000_000 + number for number in range(8)]
EMPTY_STEPS = 300


def count(loops: int) -> int:
    return sum(number * number % 7 for number in range(loops))


in_thread = action(count, name="in_thread")
in_process = action(count, name="in_process", process=True)


@flow
def eight(process: bool) -> Node[list[int]]:
    return each(WORK, in_process if process else in_thread)


def seconds_for(engine, *nodes):
    began = time.perf_counter()
    for node in nodes:
        engine.run(node)
    return time.perf_counter() - began


def seconds_in_pool():
    began = time.perf_counter()
    with ProcessPoolExecutor() as pool:
        list(pool.map(count, WORK))
    return time.perf_counter() - began


def main(journal, rounds):
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f}")
    ratios = []
    for _ in range(rounds):
        with Engine(journal) as engine:
            threads, processes = (seconds_for(engine, eight(process)) for process in (False, True))
        ratios.append(processes / threads)
        print(f"threads {threads:.2f} s, processes {processes:.2f} s, ratio {ratios[-1]:.2f}", end="; ")
        print(f"ProcessPoolExecutor's ratio {seconds_in_pool() / threads:.2f}")
    print(f"median ratio {statistics.median(ratios):.2f}")
    with Engine(journal) as engine:
        print(f"the first step of a process: {seconds_for(engine, in_process(0)):.2f} s")
        for declared in (in_thread, in_process):
            seconds = seconds_for(engine, *(declared(0) for _ in range(EMPTY_STEPS)))
            print(f"a run of one empty step, {declared.name}: {seconds / EMPTY_STEPS * 1000:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "bench.journal"), int(sys.argv[1]) if len(sys.argv) > 1 else 3)
