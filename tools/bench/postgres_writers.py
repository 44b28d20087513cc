"""What one journal's single write order allows on PostgreSQL, and what a journal for each writer adds.

python -m tools.bench.postgres_writers [URL]

Without a URL it starts a server of its own, which syncs to the temporary folder's disk.
"""

import asyncio
import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import psycopg

from journal import Event, Journal
from tools.harness.postgres import Server, own_schema

SECONDS = 1.0
ROUNDS = 3
WRITERS = (1, 2, 4, 8)
GROUP = 100


class Counted(Event, tag="bench.counted"):
    number: int


@contextmanager
def bare_rows(location, name):
    """The floor: a row of a plain table, in a commit of its own."""
    url, schema = location.rsplit("schema=", 1)
    with psycopg.connect(url[:-1], autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.rows (number BIGINT)")
        yield lambda: connection.execute(f"INSERT INTO {schema}.rows VALUES (1)").rowcount


@contextmanager
def single_events(location, name):
    def commit():
        with journal.write() as tx:
            tx.append(name, Counted(1))
        return 1

    with Journal(location, events=[Counted]) as journal:
        yield commit


@contextmanager
def grouped_events(location, name):
    async def commit():
        writes = [journal.awrite(lambda tx: tx.append(name, Counted(1))) for _ in range(GROUP)]
        return len(await asyncio.gather(*writes))

    with Journal(location, events=[Counted]) as journal, asyncio.Runner() as runner:
        yield lambda: runner.run(commit())


def write(kind, location, name, start, rates):
    with kind(location, name) as commit:
        commit()
        start.wait(timeout=60)
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SECONDS:
            count += commit()
        rates.put(count / elapsed)


def rate(url, kind, writers, *, shared):
    """Return the writes a second of all the writers together, each a process."""
    forking = multiprocessing.get_context("fork")
    start, rates = forking.Barrier(writers), forking.Queue()
    with own_schema(url) as location:
        processes = [
            forking.Process(
                target=write, args=[kind, location if shared else f"{location}_{n}", str(n), start, rates]
            )
            for n in range(writers)
        ]
        for process in processes:
            process.start()
        total = sum(rates.get(timeout=120) for _ in processes)
        for process in processes:
            process.join()
    return total


COLUMNS = {
    "Bare rows": (bare_rows, False),
    "One journal": (single_events, True),
    "A journal each": (single_events, False),
    f"One journal, {GROUP} to a commit": (grouped_events, True),
}


def main(url=None):
    with ExitStack() as stack:
        url = url or stack.enter_context(closing(Server(durable=True))).url
        print(f"Writes a second, and as a share of the bare rows: medians of {ROUNDS} rounds.\n")
        print("| Writers |", " | ".join(COLUMNS), "|\n" + "|---:" * (len(COLUMNS) + 1) + "|")
        for writers in WRITERS:
            rounds = [
                [rate(url, kind, writers, shared=shared) for kind, shared in COLUMNS.values()]
                for _ in range(ROUNDS)
            ]
            bare, *others = map(statistics.median, zip(*rounds, strict=True))
            cells = [f"{bare:,.0f}", *(f"{found:,.0f} ({found / bare:.2f})" for found in others)]
            print(f"| {writers} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
