"""How long `engine.stats()` takes among many runs, of which half have completed and half are pending.

python tools/bench/run_stats.py [RUNS] [LOCATION]
"""

import statistics
import sys
import tempfile
import timeit

from flowkit import Engine, action

RUNS_PER_COMMIT = 1000


@action
def nothing() -> None:
    pass


def fill(journal, runs):
    """Store one real run again and again, every other time without all that followed its start."""
    with Engine(":memory:") as engine:
        engine.run(nothing())
        events = [record.event for record in engine.journal.events()]
    for first in range(0, runs, RUNS_PER_COMMIT):
        with journal.write() as tx:
            for number in range(first, min(runs, first + RUNS_PER_COMMIT)):
                tx.append(f"run/{number}", *(events if number % 2 else events[:1]))


def main(runs="200000", location=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(location or f"{folder}/runs", worker=False) as engine,
    ):
        fill(engine.journal, int(runs))
        assert sum(engine.stats().runs.values()) == int(runs)
        seconds = statistics.median(timeit.repeat(engine.stats, number=1, repeat=21))
        print(f"stats() among {int(runs):,} runs: {seconds * 1000:.1f} ms, the median of 21")


if __name__ == "__main__":
    main(*sys.argv[1:])
