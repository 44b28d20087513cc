"""What goes over the wire, and what stays in memory, counted."""

import asyncio
import tracemalloc
from contextlib import closing

import psycopg
import pytest

from flowkit import Engine, action
from journal.stores.postgres.address import Address
from projections import verify
from tools.harness.bank import BALANCES, Deposited, Noted, balances, balances_projection, deposit
from tools.harness.processes import PATIENCE, eventually


@pytest.fixture
def journal(proxy, open_journal):
    open_journal(projections=[BALANCES])
    return open_journal(proxy.url, projections=[BALANCES], events=[Noted])


def round_trips(proxy, work):
    """Count the batches that are waited for. The last two tests show that the others are not."""
    before = len(proxy.batches)
    work()
    unawaited = ("ROLLBACK", "SELECT pg_notify", "DEALLOCATE")
    return sum(not all(sql.startswith(unawaited) for sql in batch) for batch in proxy.batches[before:])


@pytest.mark.parametrize("events", [1, 200])
def test_a_commit_costs_two_round_trips_and_a_stream_that_is_new_to_it_one_more(proxy, journal, events):
    assert round_trips(proxy, lambda: deposit(journal, "a", *[1] * events)) == 3
    assert round_trips(proxy, lambda: deposit(journal, "a", *[1] * events)) == 2


def test_a_group_of_appends_costs_what_one_does(proxy, journal):
    async def append_to_each():
        await asyncio.gather(
            *(journal.awrite(lambda tx, n=n: tx.append(str(n), Noted())) for n in range(100))
        )

    asyncio.run(append_to_each())
    assert round_trips(proxy, lambda: asyncio.run(append_to_each())) == 2


def test_a_snapshot_costs_one_round_trip_and_each_query_one(proxy, journal):
    assert round_trips(proxy, lambda: balances(journal)) == 2


def test_a_statement_is_prepared_once(proxy, journal):
    for _ in range(20):
        deposit(journal, "a", 1)
    assert sum(sql.startswith("INSERT INTO events") for sql in proxy.parsed) == 1


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SELECT length(?)", ["x" * (1 << 20)]),
        ("SELECT repeat('x', 1 << 20)", []),
    ],
    ids=["sent", "received"],
)
def test_a_long_transaction_does_not_keep_all_that_has_passed_through_it(open_journal, sql, parameters):
    with open_journal().write() as tx:
        tracemalloc.start()
        try:
            for _ in range(40):
                tx.execute(sql, parameters)
            assert tracemalloc.get_traced_memory()[1] < 20 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("small", [0, 10, 300], ids=["at once", "in the first page", "after small rows"])
def test_a_scan_holds_a_bounded_number_of_bytes(open_journal, small):
    journal = open_journal(events=[Noted])
    with journal.write() as tx:
        tx.append("s", *map(Noted, range(small)), *[Noted("x" * (2 << 20))] * 40)
    with journal.read() as tx:
        tracemalloc.start()
        try:
            with closing(tx.session.scan("SELECT position, data FROM events ORDER BY position")) as rows:
                found = [(position, len(data) > 2 << 20) for position, data in rows]
            assert tracemalloc.get_traced_memory()[1] < 24 << 20
        finally:
            tracemalloc.stop()
    assert found == [(position, position > small) for position in range(1, small + 41)]


def test_a_rebuild_does_not_pile_up_the_versions_of_a_busy_row(open_journal):
    """Each update passes over all of them, so the time would be quadratic."""
    sizes = []
    counter = balances_projection()

    @counter.on(Noted)
    def measure(tx, event):
        sizes.extend(tx.execute("SELECT pg_relation_size('balances')")[0])

    journal = open_journal()
    with journal.write() as tx:
        tx.append("s", *[Deposited("a", 1)] * 10_000, Noted())
    journal.attach(projections=[counter])
    assert verify(journal).clean
    assert (balances(journal), [size < 100_000 for size in sizes]) == ({"a": 10_000}, [True, True])


@action
async def add_one(n: int) -> int:
    return n + 1


@action
async def count_to(last: int) -> int:
    n = 0
    while n < last:
        n = await add_one(n)
    return n


def test_a_step_costs_one_commit_of_two_round_trips(proxy):
    with Engine(proxy.url) as engine:
        engine.run(count_to(1))
        # Starting and ending the run, and the worker's looks for other work, take the rest.
        assert 2 * 200 <= round_trips(proxy, lambda: engine.run(count_to(200))) < 3 * 200


def test_a_ring_that_nobody_listens_for_is_not_sent(server, location, open_journal):
    journal, address = open_journal(), Address.of(location)
    with psycopg.connect(server.url, autocommit=True) as spy, open_journal().watch("heard"):
        for topic in ("unheard", "heard"):
            spy.execute(f"LISTEN journal_{address.channel(topic)}")
        with journal.write() as tx:
            tx.ring("unheard")
        with journal.write() as tx:
            tx.ring("heard")
        with closing(spy.notifies(timeout=PATIENCE)) as rings:
            assert next(rings).channel == f"journal_{address.channel('heard')}"


def test_the_rings_of_a_write_that_changed_nothing_travel_together(proxy, journal):
    """A server that is answering a client who has left reads no further batch of theirs."""
    with journal.write() as tx:
        tx.ring("one", "two")
    last = eventually(lambda: [batch for batch in proxy.batches if "pg_notify" in "".join(batch)])[0]
    assert [sql.split("(")[0] for sql in last] == ["SELECT pg_notify", "SELECT pg_notify"]


def test_a_commit_does_not_wait_for_its_rings(proxy, journal, open_journal):
    proxy.cut("silently", "pg_notify")
    deposit(journal, "a", 1)
    assert balances(open_journal()) == {"a": 1}


def test_a_snapshot_does_not_wait_for_its_end(proxy, journal):
    with journal.read() as tx:
        assert tx.version("s") == 0
        proxy.cut("silently", "^ROLLBACK")
    eventually(lambda: proxy.faults_met)
