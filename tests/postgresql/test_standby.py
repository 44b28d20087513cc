"""A streaming standby, before and after it is promoted."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from flowkit import Engine, action
from journal.errors import StorageFailed
from projections import verify
from tools.harness.bank import BALANCES, balances, deposit, positions
from tools.harness.postgres import Server
from tools.harness.processes import eventually

REFUSAL = "cannot set transaction read-write mode during recovery"


@pytest.fixture
def standby(server, open_journal):
    deposit(open_journal(projections=[BALANCES]), "a", 1)
    with closing(Server(standby_of=server)) as standby:
        yield standby


@pytest.fixture
def on_standby(server, standby, location):
    return location.replace(server.url, standby.url)


def catch_up(server, standby):
    with psycopg.connect(server.url) as primary, psycopg.connect(standby.url, autocommit=True) as copy:
        [written] = primary.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
        eventually(lambda: copy.execute("SELECT pg_last_wal_replay_lsn() >= %s", [written]).fetchone()[0])


def test_a_write_names_the_standby_and_works_once_it_is_promoted(standby, on_standby, open_journal):
    journal = open_journal(on_standby, projections=[BALANCES], timeout=0.2)
    for write in (lambda: deposit(journal, "a", 1), lambda: open_journal(f"{on_standby}_new", timeout=0.2)):
        with pytest.raises(StorageFailed, match="on a standby server: connect to the primary"):
            write()
    assert balances(journal) == {"a": 1}
    standby.promote()
    assert deposit(journal, "a", 1) == 2


@pytest.mark.parametrize("pooled", [False, True])
def test_a_write_waits_for_the_promotion(standby, on_standby, start_pooler, open_journal, pooled):
    url = on_standby.replace(standby.url, start_pooler(standby).url) if pooled else on_standby
    journal = open_journal(url, projections=[BALANCES])
    with ThreadPoolExecutor(1) as pool:
        depositing = pool.submit(deposit, journal, "a", 10)
        eventually(lambda: REFUSAL in standby.log())
        standby.promote()
        assert depositing.result() == 2
    assert balances(journal) == {"a": 11}


def test_a_reader_follows_on_a_standby(on_standby, open_journal, no_rechecks):
    with closing(open_journal(on_standby, mode="read").follow()) as records, ThreadPoolExecutor(1) as pool:
        assert next(records).position == 1
        for position in (2, 3):
            following = pool.submit(next, records)
            deposit(open_journal(), "a", 1)
            assert following.result().position == position


def test_the_doctor_on_a_standby_says_what_it_cannot_be_sure_of(
    server, standby, on_standby, admin, open_journal
):
    journal = open_journal(on_standby, mode="read", projections=[BALANCES])
    assert verify(journal).checked == ["balances"]
    admin.execute("UPDATE balances SET cents = 9")
    catch_up(server, standby)
    assert "must be checked on the primary server" in verify(journal).unchecked["balances"]


def test_of_several_hosts_a_writer_takes_the_primary(server, standby, location, open_journal):
    both = location.replace("@", f"@127.0.0.1:{standby.port},")
    assert deposit(open_journal(both, timeout=0.2), "a", 1) == 2


def test_a_writer_never_reads_from_a_standby_that_may_lack_its_commits(standby, proxy, open_journal):
    journal = open_journal(proxy.url, timeout=0.2)
    deposit(journal, "a", 1)
    proxy.fail_over(standby.port)
    with pytest.raises(StorageFailed, match="on a standby server"):
        positions(journal)


@pytest.mark.parametrize("timeout", [30, 0.2], ids=["in time", "after the timeout"])
def test_a_run_outlasts_a_failover_that_comes_before_the_promotion(
    server, standby, proxy, open_journal, timeout
):
    calls = []

    @action
    def fail_over() -> str:
        calls.append("called")
        catch_up(server, standby)
        proxy.fail_over(standby.port)
        return "done"

    with Engine(open_journal(proxy.url, timeout=timeout), flows=[fail_over]) as engine:
        handle = engine.start(fail_over())
        eventually(lambda: standby.log().count(REFUSAL) > 7)
        standby.promote()
        eventually(lambda: handle.status() not in ("pending", "running"))
        assert (handle.status(), handle.result(), calls) == ("completed", "done", ["called"])
