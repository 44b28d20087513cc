"""How long each kind of filter takes among 200 runs and among many, and how long one erasure takes.

python -m tools.bench.finding_runs LOCATION [RUNS]

LOCATION must not hold a journal yet. The runs are made up, and have no steps.
"""

import sys
import time
from statistics import median

from flowkit import Engine
from tools.harness.made_up_runs import add_run

START = 1_700_000_000_000
FILTERS = {
    "no filter": {},
    "a rare label": {"labels": {"customer": "rare"}},
    "a common label": {"labels": {"env": "prod"}},
    "both": {"labels": {"env": "prod", "customer": "rare"}},
    "two common labels": {"labels": {"env": "prod", "half": "1"}},
    "a common label and a common status, never together": {"labels": {"half": "1"}, "status": "failed"},
    "a label, two statuses, an old time": {
        "labels": {"env": "prod"},
        "status": ["failed", "suspended"],
        "until": START + 100,
    },
    "a rare id prefix": {"id_prefix": "run-00001"},
    "a common id prefix": {"id_prefix": "run-"},
    "two common labels, never together": {"labels": {"half": "1", "other half": "1"}},
    "two labels and a status, together only in old runs": {
        "labels": {"half": "0", "age": "old"},
        "status": "failed",
    },
    "a label and a recent time, never together": {"labels": {"age": "old"}, "since": START + 100_000},
    "a label and a flow, never together": {"labels": {"third": "0"}, "flow": "flow-1"},
    "five statuses, of which two are in use": {
        "status": ["failed", "completed", "pending", "running", "cancelled"]
    },
    "an id prefix of 10,000 old runs": {"id_prefix": "run-00"},
    "an id prefix of 100,000 old runs": {"id_prefix": "run-0"},
    "an id prefix and a label of 100,000 each, never together": {
        "id_prefix": "run-1",
        "labels": {"age": "old"},
    },
    "three labels, of which each two are common, never together": {
        "labels": {"half": "0", "fifth": "0", "tenth": "False"}
    },
}


def fill(engine, numbers):
    for first in range(0, len(numbers), 2000):
        with engine.journal.write() as tx:
            for n in numbers[first : first + 2000]:
                customer = "rare" if n < 3 else str(n % 5000)
                labels = {
                    "env": "prod",
                    "customer": customer,
                    "half": str(n % 2),
                    "other half": str(1 - n % 2),
                    "third": str(n % 3),
                    "age": "old" if n < 100_000 else "new",
                    "tenth": str(n % 10 == 0),
                    "fifth": str(n % 5),
                }
                tx.now = START + n
                add_run(tx, f"run-{n:06}", f"flow-{n % 3}", "failed" if n % 4 == 0 else "completed", labels)


def milliseconds(work, times=9):
    def once():
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    return median(once() for _ in range(times))


def pages(engine):
    return [milliseconds(lambda each=each: engine.runs(limit=20, **each)) for each in FILTERS.values()]


def main(location, count="200000"):
    with Engine(location, worker=False) as engine:
        fill(engine, range(200))
        few = pages(engine)
        fill(engine, range(200, int(count)))
        for name, among_few, among_many in zip(FILTERS, few, pages(engine), strict=True):
            print(f"{among_few:8.2f} ms {among_many:8.2f} ms  {name}")
        print(f"count all: {milliseconds(engine.select(labels={'env': 'prod'}).count):.0f} ms")
        print(f"erase 3 runs: {milliseconds(engine.select(labels={'customer': 'rare'}).erase, 1):.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
