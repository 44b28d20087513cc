"""What the PostgreSQL store would cost with psycopg's pipeline, with psycopg_pool, or without its session.

pip install psycopg-pool
python -m tools.bench.postgres_driver

Each round times every variant briefly, in a shuffled order. The control is the store as it is.
"""

import random
import statistics
import time
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from unittest.mock import patch

import psycopg
from psycopg_pool import ConnectionPool

from journal import Journal
from journal.stores.postgres import dialect, notifications, pool, session, store
from journal.stores.postgres.connection import Connection
from tools.harness.bank import BALANCES, Noted, balances, deposit
from tools.harness.postgres import Server, own_schema

ROUNDS = 100


@cache
def numbered(sql, types):
    return dialect.translate(dialect.Statement(sql, types))[0]


def unconverted(sql, parameters=(), *, recurs=True):
    """Leave the parameters for psycopg's cursor to convert, so that it is done only once."""
    return dialect.Statement(sql, (1,) * len(parameters), parameters, recurs)


class LibraryPipeline:
    """psycopg's pipeline and cursors at their best: statements stay prepared, and sends need not wait."""

    usable = can_listen = True
    has_dropped = is_shared_with_child = is_pooled = False
    execute = Connection.execute

    def __init__(self, address):
        self._stack = ExitStack()
        options = {"autocommit": True, "cursor_factory": psycopg.RawCursor, "prepare_threshold": 0}
        self._connection = self._stack.enter_context(psycopg.connect(address.conninfo, **options))
        self._pipeline = self._stack.enter_context(self._connection.pipeline())

    def results(self, statements, timeout=None):
        cursors = [self._send(statement) for statement in statements]
        self._pipeline.sync()
        return [cursor.pgresult for cursor in cursors]

    def send(self, *statements):
        for statement in statements:  # psycopg would forget its prepared statements at each ROLLBACK.
            self._send(pool.COMMIT if statement is pool.ROLLBACK else statement)
        self._pipeline._enqueue_sync()
        self._connection.wait(self._pipeline._communicate_gen())

    def probe(self, timeout):
        pass

    def drop_stale_statements(self, catalog):
        pass

    def close(self):
        self._stack.close()

    def _send(self, statement):
        return self._connection.execute(numbered(*statement[:2]), statement.values, prepare=statement.recurs)


class LibraryPool(pool.Pool):
    """psycopg_pool takes back only an idle connection, so the end of a transaction must be waited for."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._library = ConnectionPool(connection_class=self._maker(), min_size=1, max_size=100, open=True)

    def _maker(self):
        def connect(*_, **__):
            connection = self.connect()
            connection.pgconn = connection._pgconn
            return connection

        return type("Maker", (), {"connect": connect})

    def borrow(self, begin, deadline):
        return self._begin_on(self._library.getconn(), begin)

    def release(self, connection):
        if not hasattr(connection, "pgconn"):
            connection.close()
            return
        while connection._unanswered:
            connection._receive()
        self._library.putconn(connection)

    def close(self, cleanup=None):
        self._library.close()


def settings_each_time(self, connection, begin, *locks):
    return [begin, self._lock_timeout, *locks, self._for_transaction]


def size(statement):
    return sum(len(value) for value in statement.values if isinstance(value, str))


VARIANTS = {
    "The store": [],
    "The store again, as a control": [],
    "psycopg's pipeline and cursors": [
        (pool, "Connection", LibraryPipeline),
        (dialect.Statement, "size", size),
        *((module, "bind", unconverted) for module in (notifications, dialect, session, store)),
    ],
    "`psycopg_pool`": [(store, "Pool", LibraryPool)],
    "Settings in each transaction": [(pool.Pool, "configured", settings_each_time)],
    "No session state, as through a pooler": [(Connection, "probe", lambda *_: None)],
}


def append_many(journal):
    with journal.write() as tx:
        tx.append("many", *[Noted(1)] * 100)


WORK = {
    "A commit": (20, lambda journal: deposit(journal, "a", 1)),
    "A commit of 100 events": (3, append_many),
    "A snapshot with a query": (40, balances),
}


@contextmanager
def using(variant):
    with ExitStack() as stack:
        for change in VARIANTS[variant]:
            stack.enter_context(patch.object(*change))
        yield


def timed(variant, journal, times, work):
    """Return the time that has passed, and the time for which this process has used a processor."""
    with using(variant):
        wall, processor = time.perf_counter(), time.process_time()
        for _ in range(times):
            work(journal)
        return time.perf_counter() - wall, time.process_time() - processor


def main():
    with closing(Server()) as server, own_schema(server.url) as location:
        journals = {}
        for number, variant in enumerate(VARIANTS):
            Journal(f"{location}_{number}", projections=[BALANCES]).close()
            with using(variant):
                journals[variant] = Journal(f"{location}_{number}", projections=[BALANCES])
        cells = {variant: [] for variant in VARIANTS}
        for times, work in WORK.values():
            rounds = [
                {
                    name: timed(name, journals[name], times, work)
                    for name in random.sample([*cells], len(cells))
                }
                for _ in range(ROUNDS)
            ]
            for variant, row in cells.items():
                wall, processor = (
                    statistics.median(found[variant][kind] / found["The store"][kind] for found in rounds)
                    for kind in (0, 1)
                )
                row.append(f"{wall:.2f} ({processor:.2f})")
        for variant, journal in journals.items():
            with using(variant):
                journal.close()
    print(f"Time, and the client's processor time, over the store's own: medians of {ROUNDS} pairs.\n")
    print("| With |", " | ".join(WORK), "|\n|---" + "|---:" * len(WORK) + "|")
    for variant, row in list(cells.items())[1:]:
        print(f"| {variant} |", " | ".join(row), "|")


if __name__ == "__main__":
    main()
