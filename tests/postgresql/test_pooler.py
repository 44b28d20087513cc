"""Through PgBouncer in transaction mode, where each transaction may get another client's server process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from flowkit import Engine, Node, flow
from journal import Lease, LockTimeout
from journal.errors import StorageFailed
from journal.maintenance.copying import new_journal
from projections import rebuild, replay, verify
from square import Square
from tests.support import running
from tests.support.proxy import Proxy
from tools.harness.bank import BALANCES, Noted, balances, deposit, positions
from tools.harness.processes import PATIENCE, eventually

SESSION_STATE = """
SELECT name, setting FROM pg_settings WHERE source = 'session'
    AND name NOT IN ('application_name', 'client_encoding')
UNION ALL SELECT 'prepared', statement FROM pg_prepared_statements
UNION ALL SELECT 'listening', pg_listening_channels()
UNION ALL SELECT 'cursor', name FROM pg_cursors
UNION ALL SELECT 'temporary', relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
UNION ALL SELECT 'lock', objid::text FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@pytest.fixture
def pooler(start_pooler):
    return start_pooler(size=3)


@pytest.fixture
def pooled(server, pooler, location):
    return location.replace(server.url, pooler.url)


def on_each_server_connection(pooler, sql):
    """Run a statement on all three, as other clients of the pooler, and return all the rows."""
    with ExitStack() as stack:
        cursors = [stack.enter_context(psycopg.connect(pooler.url)).execute(sql) for _ in range(3)]
        return [row for cursor in cursors if cursor.description for row in cursor]


def test_each_tenants_commits_land_in_its_own_schema(pooled, location, open_journal):
    tenants = [open_journal(f"{pooled}_{number}", projections=[BALANCES]) for number in range(5)]

    def work(number):
        for count in range(1, 31):
            deposit(tenants[number], str(number), *[1] * 50)
            assert balances(tenants[number]) == {str(number): count * 50}

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))
    for number in range(5):
        assert balances(open_journal(f"{location}_{number}")) == {str(number): 1500}


def test_nothing_is_left_for_other_clients_to_find(pooler, pooled, open_journal):
    journal = open_journal(pooled, projections=[BALANCES], durability="normal")
    with journal.watch("topic"):
        deposit(journal, "a", *[1] * 2000)
        deposit(journal, "b", 1)
        assert len(positions(journal)) == 2001
        rebuild(journal)
        with new_journal(f"{pooled}_copy") as copy:
            replay(journal, copy)
        with journal.write() as tx:
            tx.prune(["account/a"])
        journal.compact()
        assert (verify(journal).checked, verify(journal).problems) == (["balances"], [])
        assert on_each_server_connection(pooler, SESSION_STATE) == []


def test_what_other_clients_leave_changes_nothing(pooler, pooled, open_journal):
    journal = open_journal(pooled, projections=[BALANCES])
    on_each_server_connection(
        pooler,
        "CREATE TEMPORARY TABLE events (theirs TEXT); PREPARE s0 AS SELECT 7; SET search_path = public; "
        "SET extra_float_digits = -10; SET synchronous_commit = off; SET default_transaction_read_only = on",
    )
    deposit(journal, "a", 1)
    with journal.write() as tx:
        assert tx.execute("SELECT ?, current_setting('synchronous_commit')", [1 / 3]) == [(1 / 3, "on")]
    assert (positions(journal), balances(open_journal())) == ([1], {"a": 1})
    assert on_each_server_connection(pooler, "EXECUTE s0") == [(7,)] * 3


def test_one_server_connection_is_enough_to_write_rebuild_compact_and_check(
    server, start_pooler, location, open_journal
):
    journal = open_journal(location.replace(server.url, start_pooler(size=1).url), projections=[BALANCES])
    with journal.watch("topic"):
        deposit(journal, "a", 1)
        rebuild(journal)
        journal.compact()
        assert (balances(journal), verify(journal).checked) == ({"a": 1}, ["balances"])


def test_a_pooler_with_no_free_connection_is_named(server, start_pooler, location, open_journal):
    pooler = start_pooler(size=1)
    journal = open_journal(location.replace(server.url, pooler.url), timeout=0.1)
    with psycopg.connect(pooler.url) as other:
        other.execute("SELECT 1")
        with pytest.raises(StorageFailed, match="a pooler may have no free connection"):
            deposit(journal, "a", 1)
    assert deposit(journal, "a", 1) == 1


def test_a_compaction_waits_no_longer_than_the_timeout(pooled, open_journal):
    journal = open_journal(pooled, timeout=0.1)
    with open_journal().read(), pytest.raises(LockTimeout):
        journal.compact()
    assert deposit(open_journal(timeout=10), "a", 1) == 1


@pytest.mark.parametrize("through_the_pooler", ["watcher", "writer", "both"])
@pytest.mark.parametrize(
    "change",
    [
        lambda tx: tx.append("s", Noted()),
        lambda tx: tx.leases("kind").put(Lease("name", "holder", 1, 2)),
        lambda tx: None,
    ],
    ids=["an event", "a lease", "nothing"],
)
def test_a_ring_wakes_a_watch(pooled, location, open_journal, no_rechecks, through_the_pooler, change):
    watcher = open_journal(location if through_the_pooler == "writer" else pooled)
    with watcher.watch("topic") as watch:
        for _ in range(3):
            writer = open_journal(location if through_the_pooler == "watcher" else pooled)
            with writer, writer.write() as tx:
                change(tx)
                tx.ring("topic")
            watch.sleep()


@flow
def two_notes() -> Node[str]:
    return running.note("one").then(running.note("two"))


def test_a_worker_takes_up_runs_and_their_caller_hears_of_the_end(pooled, no_rechecks):
    with Engine(pooled, flows=[two_notes]), Engine(pooled, worker=False) as outside:
        for _ in range(3):
            assert outside.start(two_notes()).result() == "two"


def test_a_wait_in_a_square_ends_when_someone_speaks(pooled, admin, no_rechecks):
    with Square.build(pooled, "A project.") as one, Square.open(pooled) as other:
        rei, aoi = one.join("rei"), other.join("aoi")
        aoi.catch()
        with ThreadPoolExecutor(1) as pool:
            catching = pool.submit(aoi.catch, idle=PATIENCE)
            polling = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'SELECT xmin%'"
            eventually(lambda: admin.execute(polling).fetchall())
            rei.express("@aoi hello")
            caught = catching.result()
    assert [activity.body for activity in caught.activities] == ["@aoi hello"]


@pytest.mark.parametrize("how", ["before", "after", "unnoticed"])
def test_a_commit_that_is_cut_on_its_way_to_the_pooler_happens_once(pooler, pooled, open_journal, how):
    with closing(Proxy(pooled, pooler.port)) as proxy:
        journal = open_journal(proxy.url, projections=[BALANCES], timeout=10)
        proxy.cut(how, "^COMMIT")
        assert deposit(journal, "a", 1) == 1
        assert (proxy.faults_met, balances(open_journal())) == (1, {"a": 1})


def test_a_writer_trusts_nothing_it_knew_once_the_server_behind_has_restarted(
    server, pooled, admin, open_journal
):
    journal = open_journal(pooled)
    deposit(journal, "a", 1)
    admin.execute("DELETE FROM events; UPDATE journal_head SET position = 0")  # As a crash may lose it.
    server.restart()
    deposit(open_journal(), "b", 1)
    assert deposit(journal, "a", 1) == 1
