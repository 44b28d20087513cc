"""Connections that drop, and a server that goes away."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import psycopg
import pytest

from flowkit import Engine, Node, action, flow
from journal import Journal
from journal.errors import ConnectionLost, JournalError, OutcomeUnknown, StorageFailed
from journal.maintenance.copying import new_journal
from projections import verify
from tests.support import running
from tools.harness.bank import BALANCES, Deposited, Noted, balances, deposit, positions
from tools.harness.processes import eventually

COMMIT = "^COMMIT"


@pytest.fixture
def direct(open_journal):
    return open_journal(projections=[BALANCES])


@pytest.fixture
def journal(proxy, direct, open_journal):
    return open_journal(proxy.url, projections=[BALANCES], events=[Noted])


class TestCommitting:
    @pytest.mark.parametrize("how", ["before", "after", "unnoticed"])
    def test_a_commit_that_is_cut_happens_exactly_once(self, proxy, journal, direct, how):
        deposit(journal, "a", 1)
        proxy.cut(how, COMMIT)
        assert deposit(journal, "a", 10) == 2
        assert deposit(journal, "a", 100) == 3
        assert (proxy.faults_met, positions(direct), balances(direct)) == (1, [1, 2, 3], {"a": 111})

    def test_a_commit_is_found_behind_those_of_others(self, proxy, journal, direct):
        proxy.cut("after", COMMIT, meanwhile=lambda: deposit(direct, "a", 10))
        assert deposit(journal, "a", 1) == 1
        assert deposit(journal, "a", 100) == 3
        assert balances(direct) == {"a": 111}

    def test_an_equal_commit_by_another_is_not_taken_for_ours(self, proxy, journal, direct):
        proxy.cut("before", COMMIT, meanwhile=lambda: deposit(direct, "a", 1))
        with pytest.raises(ConnectionLost, match="nothing changed: try again"):
            deposit(journal, "a", 1)
        assert balances(direct) == {"a": 1}

    @pytest.mark.parametrize(("how", "calls"), [("before", 2), ("after", 1)])
    def test_awrite_decides_again_only_if_its_commit_was_lost(self, proxy, journal, direct, how, calls):
        seen = []

        def work(tx):
            seen.append(tx.position)
            tx.append("account/a", Deposited("a", 1))

        async def write():
            await journal.awrite(work)

        proxy.cut(how, COMMIT, meanwhile=lambda: deposit(direct, "a", 10))
        asyncio.run(write())
        assert (seen, balances(direct)) == ([0, 1][:calls], {"a": 11})

    def test_a_transaction_too_large_to_repeat_is_found_or_lost_whole(self, proxy, journal, direct):
        def write():
            with journal.write() as tx:
                tx.append("account/a", Noted("x" * (5 << 20)), Deposited("a", 1))

        proxy.cut("before", COMMIT)
        with pytest.raises(ConnectionLost):
            write()
        proxy.cut("after", COMMIT)
        write()
        assert (proxy.faults_met, positions(direct), balances(direct)) == (2, [1, 2], {"a": 1})

    def test_a_commit_that_is_found_still_rings(self, proxy, journal, direct, no_rechecks):
        with direct.watch("topic") as watch:
            proxy.cut("after", COMMIT)
            with journal.write() as tx:
                tx.append("s", Noted())
                tx.ring("topic")
            watch.sleep()
        assert proxy.faults_met == 1

    @pytest.mark.parametrize(("how", "kept"), [("before", []), ("after", [1])])
    def test_an_outcome_that_cannot_be_read_is_never_guessed(self, proxy, direct, open_journal, how, kept):
        journal = open_journal(proxy.url, projections=[BALANCES], timeout=0.2)
        proxy.cut(how, COMMIT, meanwhile=proxy.vanish)
        with pytest.raises(OutcomeUnknown, match="Read the journal to learn"):
            deposit(journal, "a", 1)
        proxy.reachable = True
        assert positions(journal) == kept
        with journal.write(timeout=60) as tx:
            assert tx.append("account/a", Deposited("a", 1)) == len(kept) + 1

    @pytest.mark.parametrize("how", ["before", "after"])
    def test_a_transaction_survives_a_cut_at_each_of_its_statements(self, proxy, journal, direct, how):
        for skip in count():
            proxy.cut(how, "", skip=skip)
            with journal.write() as tx:
                tx.isolated(lambda tx: tx.append("account/a", Deposited("a", 1)))
                assert tx.execute("SELECT cents FROM balances") == [(skip + 1,)]
            if proxy.faults_met == skip:
                break
            assert balances(direct) == {"a": skip + 1}
        assert skip >= 8
        assert verify(direct).clean

    @pytest.mark.parametrize("how", ["before", "after"])
    def test_a_copy_gets_its_name_though_that_statement_is_cut(self, proxy, open_journal, how):
        proxy.cut(how, "^ALTER SCHEMA")
        with new_journal(proxy.url) as copy:
            deposit(copy, "a", 1)
        assert (proxy.faults_met, positions(open_journal())) == (1, [1])

    def test_a_finished_copy_waits_for_a_server_that_has_gone_away(self, proxy, open_journal):
        proxy.cut("before", "^ALTER SCHEMA", meanwhile=lambda: proxy.turn_away(2))
        with new_journal(proxy.url) as copy:
            deposit(copy, "a", 1)
        assert (proxy.faults_met, positions(open_journal())) == (1, [1])

    def test_a_server_that_stays_away_is_not_blamed_on_another_member_of_the_group(self, proxy, open_journal):
        journal = open_journal(proxy.url, projections=[BALANCES], timeout=0.1)

        def succeed(tx):
            tx.append("account/a", Deposited("a", 1))

        def fail(tx):
            succeed(tx)
            raise KeyError

        async def write():
            return await asyncio.gather(
                *map(journal.awrite, [succeed, fail, succeed]), return_exceptions=True
            )

        proxy.cut("before", "^ROLLBACK TO", meanwhile=proxy.vanish)
        assert [type(outcome) for outcome in asyncio.run(write())] == [StorageFailed] * 3

    def test_a_lost_transaction_is_not_blamed_on_the_work_that_was_being_undone(self, proxy, open_journal):
        journal = open_journal(proxy.url, projections=[BALANCES], timeout=0)

        def fail(tx):
            tx.append("account/a", Deposited("a", 1))
            raise KeyError

        def write():
            with journal.write(timeout=60) as tx, pytest.raises(KeyError):
                tx.isolated(fail)

        proxy.cut("after", "^ROLLBACK TO")
        with pytest.raises(ConnectionLost):
            write()

    @pytest.mark.parametrize("how", ["before", "after"])
    def test_a_journal_is_made_once_though_that_commit_is_cut(self, proxy, open_journal, how):
        proxy.cut(how, COMMIT)
        assert deposit(open_journal(proxy.url), "a", 1) == 1
        assert proxy.faults_met == 1


class TestALockThatTheServerKeepsForALostConnection:
    """Here it would keep it for ever, so a writer that merely waited would time out."""

    @pytest.fixture
    def journal(self, proxy, direct, open_journal):
        return open_journal(proxy.url, projections=[BALANCES], events=[Noted], timeout=10)

    @pytest.fixture
    def waiting(self, server):
        def waiting(event):
            """Return the server's processes that hold or want a write lock, and wait for this."""
            sql = "SELECT pid FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE locktype = 'advisory'"
            return set(spy.execute(f"{sql} AND wait_event = %s", [event]))

        with psycopg.connect(server.url, autocommit=True) as spy:
            yield waiting

    def test_as_the_transaction_began(self, proxy, journal, waiting):
        proxy.cut(
            "unnoticed", "FROM journal_head", meanwhile=lambda: eventually(lambda: waiting("ClientRead"))
        )
        assert (deposit(journal, "a", 1), proxy.faults_met) == (1, 1)

    def test_while_it_waited_for_its_turn(self, proxy, journal, direct, waiting):
        lost = []
        with ThreadPoolExecutor(1) as pool:
            with direct.write():
                proxy.cut(
                    "unnoticed",
                    "FROM journal_head",
                    meanwhile=lambda: lost.extend(eventually(lambda: waiting("advisory"))),
                )
                depositing = pool.submit(deposit, journal, "a", 1)
                eventually(lambda: depositing.done() or (lost and lost[0] not in waiting("advisory")))
            assert depositing.result() == 1

    def test_as_it_was_rolled_back(self, proxy, journal):
        with journal.write():
            proxy.cut("unnoticed", "^ROLLBACK")
        assert (deposit(journal, "a", 1), proxy.faults_met) == (1, 1)

    def test_when_it_was_too_large_to_repeat(self, proxy, journal, waiting):
        def write():
            with journal.write() as tx:
                tx.append("s", Noted("x" * (5 << 20)))

        proxy.cut(
            "unnoticed", "^INSERT INTO events", meanwhile=lambda: eventually(lambda: waiting("ClientRead"))
        )
        with pytest.raises(ConnectionLost):
            write()
        write()
        assert positions(journal) == [1]


class TestReading:
    def test_a_snapshot_goes_on_if_nothing_has_changed(self, proxy, journal):
        deposit(journal, "a", 1)
        with journal.read() as tx:
            proxy.cut("before", "FROM balances")
            assert tx.execute("SELECT cents FROM balances") == [(1,)]
        assert proxy.faults_met == 1

    def test_a_snapshot_never_goes_on_in_a_later_state(self, proxy, journal, direct):
        with journal.read() as tx:
            proxy.cut("before", "FROM balances", meanwhile=lambda: deposit(direct, "a", 1))
            with pytest.raises(ConnectionLost):
                tx.execute("SELECT cents FROM balances")
        assert balances(journal) == {"a": 1}

    def test_an_iterator_goes_on_where_it_was(self, proxy, journal, direct):
        deposit(journal, "a", *[1] * 100)
        proxy.cut("before", "FETCH", meanwhile=lambda: deposit(direct, "a", 1))
        assert (positions(journal), proxy.faults_met) == (list(range(1, 101)), 1)

    def test_a_ring_made_while_a_watch_was_cut_off_wakes_it(self, proxy, journal, direct, no_rechecks):
        with journal.watch("topic") as watch:
            proxy.vanish()
            with direct.write() as tx:
                tx.ring("topic")
            proxy.reachable = True
            watch.sleep()
            with direct.write() as tx:
                tx.ring("topic")
            watch.sleep()
        assert sum("LISTEN" in sql for sql in proxy.parsed) == 2


class TestTheServer:
    @pytest.mark.parametrize("mode", ["fast", "immediate"])
    def test_a_writer_and_a_follower_outlast_a_restart(self, server, direct, open_journal, no_rechecks, mode):
        with closing(open_journal().follow()) as records, ThreadPoolExecutor(2) as pool:
            deposit(direct, "a", 1)
            assert next(records).position == 1
            with direct.write() as tx:
                tx.append("account/a", Deposited("a", 10))
                assert tx.execute("SELECT cents FROM balances") == [(11,)]
                server.stop(mode)
                following, starting = pool.submit(next, records), pool.submit(server.start)
            starting.result()
            assert following.result().position == 2
            following = pool.submit(next, records)
            deposit(direct, "a", 100)
            assert following.result().position == 3
        assert balances(direct) == {"a": 111}

    def test_a_writer_that_it_ends_for_idling_commits_nothing(self, location, direct, open_journal):
        frozen = open_journal(f"{location}&options=-c%20idle_in_transaction_session_timeout%3D300")

        def freeze():
            with ThreadPoolExecutor(1) as pool, frozen.write() as tx:
                tx.append("account/a", Deposited("a", 1))
                pool.submit(deposit, direct, "a", 10).result()

        with pytest.raises(ConnectionLost):
            freeze()
        assert balances(direct) == {"a": 10}

    def test_one_that_stays_away_is_reported_and_used_again_later(self, proxy, direct, open_journal):
        journal = open_journal(proxy.url, timeout=0.1)
        proxy.vanish()
        for use in (lambda: positions(journal), lambda: deposit(journal, "a", 1)):
            with pytest.raises(StorageFailed, match=r"cannot be reached .* check the server"):
                use()
        proxy.reachable = True
        assert positions(journal) == []


@flow
def two_notes() -> Node[str]:
    return running.note("one").then(running.note("two"))


class TestAnEngine:
    @pytest.fixture(autouse=True)
    def nothing_noted_yet(self):
        running.calls.clear()

    @pytest.mark.parametrize("how", ["before", "after"])
    def test_a_run_repeats_no_step_whichever_commit_is_cut(self, proxy, how):
        with Engine(proxy.url) as engine:
            for commit in count():
                proxy.cut(how, COMMIT, skip=commit)
                assert engine.run(two_notes()) == "two"
                if proxy.faults_met == commit:
                    break
        assert commit >= 3
        assert running.calls == ["one", "two"] * (commit + 1)

    def test_a_caller_who_awaits_a_run_outlasts_a_restart(self, server, location):
        @action
        def restart() -> str:
            server.restart("immediate")
            return "back"

        with Engine(location) as engine:
            assert engine.run(restart()) == "back"

    @pytest.mark.parametrize("commit", [0, 2], ids=["its claim", "a settlement"])
    def test_a_run_goes_on_after_a_commit_of_unknown_outcome(self, proxy, direct, commit):
        with Journal(proxy.url, timeout=0.3) as journal, Engine(journal, flows=[two_notes]) as engine:
            eventually(lambda: engine.stats().workers)  # Its first heartbeat is a commit too.
            proxy.cut("after", COMMIT, skip=commit, meanwhile=proxy.vanish)
            with pytest.raises(JournalError):
                engine.run(two_notes(), id="r")
            proxy.reachable = True
            eventually(lambda: engine.handle("r").status() == "completed")
        assert running.calls == ["one", "two"]
