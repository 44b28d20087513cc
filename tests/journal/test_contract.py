"""What every store must do. Each test runs on each, through `open_any`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import islice

import pytest

from journal import Journal, Lease, LockTimeout, ManualClock, UnknownEvent, Unstorable, VersionConflict
from journal.errors import BadDefinition, BadStatement, Closed, Damaged, NestedTransaction, ReadOnly, TooNew
from tools.harness.bank import (
    BALANCES,
    Deposited,
    Noted,
    balances,
    balances_projection,
    deposit,
    envelopes,
    positions,
)
from tools.harness.processes import PATIENCE


@pytest.fixture
def journal(open_any):
    return open_any(projections=[BALANCES], events=[Noted])


def behind_its_back(journal, sql):
    with journal.write() as tx:
        tx.session.execute(sql)


class TestAppending:
    def test_an_event_has_a_position_a_transaction_a_version_and_a_time(self, open_any):
        clock = ManualClock(1000)
        journal = open_any(clock=clock)
        deposit(journal, "a", 1, 2)
        clock.advance(timedelta(seconds=1))
        deposit(journal, "b", 3)
        assert deposit(journal, "a", 4) == 3
        assert [
            (r.position, r.transaction, r.stream, r.version, r.at, r.event) for r in journal.events()
        ] == [
            (1, 1, "account/a", 1, 1000, Deposited("a", 1)),
            (2, 1, "account/a", 2, 1000, Deposited("a", 2)),
            (3, 3, "account/b", 1, 2000, Deposited("b", 3)),
            (4, 4, "account/a", 3, 2000, Deposited("a", 4)),
        ]

    def test_a_block_that_raises_leaves_no_event_no_row_and_no_gap(self, journal):
        def fail():
            with journal.write() as tx:
                tx.append("account/a", Deposited("a", 1))
                assert len(list(tx.events())) == 1
                raise KeyError

        with pytest.raises(KeyError):
            fail()
        deposit(journal, "b", 2)
        assert (positions(journal), balances(journal)) == ([1], {"b": 2})

    def test_a_version_conflict_changes_nothing_and_may_be_caught(self, journal):
        deposit(journal, "a", 1)
        with journal.write() as tx:
            with pytest.raises(VersionConflict, match="'account/a' is at version 1, not 0"):
                tx.append("account/a", Deposited("a", 10), expected_version=0)
            assert tx.append("account/a", Deposited("a", 100), expected_version=1) == 2
        assert balances(journal) == {"a": 101}

    def test_one_unstorable_event_refuses_its_whole_call(self, journal):
        with journal.write() as tx:
            with pytest.raises(Unstorable):
                tx.append("s", Deposited("a", 1), Noted(float("nan")))
            tx.append("s", Noted(1), expected_version=0)
        assert (positions(journal), balances(journal)) == ([1], {})

    @pytest.mark.parametrize("stream", ["", "x" * 601, "a\0b", "\ud800", 7])
    def test_a_bad_stream_name_is_refused(self, journal, stream):
        with journal.write() as tx, pytest.raises(Unstorable, match="stream's name"):
            tx.append(stream, Noted())

    def test_an_event_past_the_size_limit_is_refused(self, journal, monkeypatch):
        monkeypatch.setattr("journal.core.transaction.MAX_EVENT_BYTES", 100)
        with journal.write() as tx, pytest.raises(Unstorable, match="the limit is 100"):
            tx.append("s", Noted("x" * 100))

    def test_a_writer_sees_its_own_events(self, journal):
        with journal.write() as tx:
            tx.append("account/a", Deposited("a", 1), Deposited("a", 2))
            assert tx.execute("SELECT count(*) FROM events") == [(2,)]
            assert tx.execute("SELECT cents FROM balances") == [(3,)]
            assert (tx.position, tx.version("account/a")) == (2, 2)
            assert tx.event("account/a", 2).event == Deposited("a", 2)
            assert tx.event("account/a", 3) is None

    def test_threads_that_share_a_journal_lose_nothing(self, journal):
        with ThreadPoolExecutor(4) as pool:
            versions = list(pool.map(lambda _: deposit(journal, "a", 1), range(80)))
        assert sorted(versions) == list(range(1, 81))
        assert balances(journal) == {"a": 80}

    def test_a_clock_that_jumps_both_ways_changes_no_order(self, open_any):
        clock = ManualClock()
        journal = open_any(clock=clock)
        times = [5000, -1, 2**53, 0, 5000]
        for cents, at in enumerate(times):
            clock.set(at)
            deposit(journal, "a", cents)
        assert [(r.event.cents, r.at) for r in journal.events()] == list(enumerate(times))


class TestTransactions:
    @pytest.mark.parametrize("kind", ["read", "write"])
    def test_a_transaction_is_dead_after_its_block(self, journal, kind):
        with getattr(journal, kind)() as tx:
            leases = tx.leases("kind")
        for use in (
            lambda: tx.execute("SELECT 1"),
            lambda: tx.version("s"),
            lambda: list(tx.events()),
            leases.all,
        ):
            with pytest.raises(Closed):
                use()

    def test_nesting_raises_at_once_even_across_journals(self, journal):
        with Journal(":memory:") as other, journal.write() as tx:
            for inner in (journal, other):
                with pytest.raises(NestedTransaction), inner.write():
                    pass
            tx.append("s", Noted())
        assert positions(journal) == [1]

    @pytest.mark.parametrize(
        "sql",
        [
            "COMMIT",
            " /* why not */ rollback",
            "SAVEPOINT s",
            "SELECT 1; COMMIT",
            "PRAGMA synchronous = OFF",
            "DROP TABLE balances",
            "DELETE FROM events",
            "UPDATE [balances] SET cents = 0",
            "WITH one AS (SELECT 1) INSERT INTO balances VALUES ('a', 1)",
        ],
    )
    def test_execute_refuses_transaction_control_and_writes(self, journal, sql):
        with journal.write() as tx:
            with pytest.raises(BadStatement):
                tx.execute(sql)
            assert tx.execute("SELECT 'commit; delete from events'") == [("commit; delete from events",)]

    def test_a_failed_statement_cannot_be_caught_into_a_commit(self, journal):
        def swallow():
            with journal.write() as tx:
                tx.append("s", Noted())
                with pytest.raises(BadStatement):
                    tx.execute("SELECT * FROM nowhere")

        with pytest.raises(BadStatement, match="nowhere"):
            swallow()
        assert positions(journal) == []

    def test_isolated_work_is_undone_alone(self, journal):
        def fail(tx):
            tx.append("account/a", Deposited("a", 10))
            tx.execute("SELECT * FROM nowhere")

        with journal.write() as tx:
            tx.append("account/a", Deposited("a", 1))
            with pytest.raises(BadStatement):
                tx.isolated(fail)
            assert tx.isolated(lambda tx: tx.append("account/a", Deposited("a", 100))) == 2
        assert (positions(journal), balances(journal)) == ([1, 2], {"a": 101})

    @pytest.mark.parametrize("timeout", [-1, 0, 0.02])
    def test_a_writer_waits_no_longer_than_its_timeout(self, journal, timeout):
        with ThreadPoolExecutor(1) as pool, journal.write():
            waiting = pool.submit(lambda: journal.write(timeout=timeout).__enter__())
            assert isinstance(waiting.exception(), LockTimeout)

    def test_a_timeout_may_be_infinite(self, open_any):
        assert deposit(open_any(timeout=float("inf")), "a", 1) == 1

    def test_a_reading_handle_refuses_to_write(self, journal, open_any):
        with pytest.raises(ReadOnly, match="mode='read'"):
            deposit(open_any(mode="read"), "a", 1)

    def test_a_closed_journal_says_so(self, journal):
        journal.close()
        journal.close()
        with pytest.raises(Closed):
            positions(journal)

    def test_two_journals_share_nothing(self, journal):
        with Journal(":memory:") as other:
            deposit(other, "a", 1)
        assert positions(journal) == []

    def test_an_older_format_is_raised_by_the_next_commit(self, journal):
        behind_its_back(journal, "UPDATE journal_head SET format = 1")
        with journal.read() as tx:
            assert tx.session.head()[0][0] == 1
        deposit(journal, "a", 1)
        with journal.read() as tx:
            assert tx.session.head()[0][0] == 2

    def test_a_format_that_becomes_newer_stops_an_open_journal(self, journal):
        behind_its_back(journal, "UPDATE journal_head SET format = 3")
        with pytest.raises(TooNew, match="upgrade flowsquare"):
            positions(journal)


class TestAttachingInATransaction:
    def test_a_projection_catches_up_at_once_and_stays_attached(self, open_any):
        journal = open_any()
        deposit(journal, "a", 1)
        with journal.write() as tx:
            tx.append("account/a", Deposited("a", 10))
            tx.attach(projections=[BALANCES], events=[Noted])
            tx.attach(projections=[BALANCES])
            tx.append("account/a", Deposited("a", 100), Noted(7))
            assert tx.execute("SELECT cents FROM balances") == [(111,)]
        deposit(journal, "a", 1000)
        assert (journal.projections, balances(journal)) == ((BALANCES,), {"a": 1111})
        assert [record.event for record in journal.events(after=3, through=4)] == [Noted(7)]

    def test_events_that_it_missed_are_applied_once(self, journal, open_any):
        stranger = open_any()
        deposit(stranger, "a", 1)
        with stranger.write() as tx:
            tx.append("account/a", Deposited("a", 10))
            tx.attach(projections=[BALANCES])
            tx.append("account/a", Deposited("a", 100))
        assert balances(journal) == {"a": 111}

    @pytest.mark.parametrize("isolated", [False, True])
    def test_it_is_undone_with_the_work_that_asked_for_it(self, open_any, isolated):
        def fail(tx):
            tx.attach(projections=[BALANCES])
            tx.append("account/a", Deposited("a", 1))
            raise KeyError

        journal = open_any()
        if isolated:
            with journal.write() as tx:
                with pytest.raises(KeyError):
                    tx.isolated(fail)
                tx.append("account/a", Deposited("a", 10))
        else:
            with pytest.raises(KeyError), journal.write() as tx:
                fail(tx)
            deposit(journal, "a", 10)
        with journal.read() as tx:
            assert (journal.projections, tx.catalog()) == ((), {})
        assert balances(open_any(projections=[BALANCES])) == {"a": 10}

    def test_another_projection_of_the_same_name_is_refused(self, journal):
        with journal.write() as tx, pytest.raises(BadDefinition, match="two projections are named"):
            tx.attach(projections=[balances_projection()])


class TestReading:
    def test_filters_combine(self, journal):
        with journal.write() as tx:
            for stream in ("a/1", "a/2", "A/1", "a%", "é/1"):
                tx.append(stream, Deposited("x", 1), Noted())
        assert positions(journal, after=2, through=4) == [3, 4]
        assert positions(journal, stream="a/2") == [3, 4]
        assert positions(journal, stream="a/2", after=3) == [4]
        assert positions(journal, stream_prefix="a/", types=[Noted]) == [2, 4]
        assert positions(journal, stream_prefix="a%", types="bank.deposited") == [7]
        assert positions(journal, stream_prefix="é") == [9, 10]
        assert positions(journal, types=[]) == []

    @pytest.mark.parametrize("filters", [{}, {"stream": "s"}])
    def test_an_iterator_pages_so_its_reader_may_write(self, journal, filters):
        with journal.write() as tx:
            tx.append("s", *map(Noted, range(2500)))
        seen = []
        with ThreadPoolExecutor(1) as pool:
            for record in journal.events(**filters):
                seen.append(record.event.value)
                if record.position % 1000 == 1:
                    pool.submit(deposit, journal, "a", 1).result()
        assert seen == list(range(2500))

    def test_an_unknown_type_is_kept_and_given_as_data(self, journal, open_any):
        deposit(journal, "a", 1)
        stranger = open_any()
        assert [r.event for r in stranger.events()] == [UnknownEvent(1, {"account": "a", "cents": 1})]
        assert [r.event for r in stranger.events(types=[Deposited])] == [Deposited("a", 1)]

    @pytest.mark.parametrize(
        "change",
        [
            "txn = 1",
            "stream = 'x'",
            "version = 9",
            "type = 'x'",
            "shape = 2",
            "at = 0",
            "data = '{}'",
            "position = 9",
        ],
    )
    def test_the_checksum_covers_every_field(self, journal, change):
        deposit(journal, "a", 1)
        deposit(journal, "a", 2)
        behind_its_back(journal, f"UPDATE events SET {change} WHERE position = 2")
        assert [envelope.intact for envelope in envelopes(journal)] == [True, False]
        records = journal.events(through=9)
        assert next(records).position == 1
        with pytest.raises(Damaged, match="was changed"):
            next(records)


class TestWaiting:
    @pytest.fixture(autouse=True)
    def no_rechecks(self, monkeypatch):
        """A lost ring then hangs its test."""
        monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 3600)

    def test_follow_yields_old_events_then_new_ones_until_closed(self, journal):
        deposit(journal, "a", 1)
        records = journal.follow(stream="account/a")
        assert next(records).position == 1
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(next, records)
            deposit(journal, "b", 1)
            deposit(journal, "a", 1)
            assert waiting.result().position == 3
            waiting = pool.submit(list, records)
            journal.close()
            assert waiting.result() == []

    def test_follow_sees_a_stream_that_starts_again_after_a_prune(self, journal):
        deposit(journal, "a", 1, 2)
        records = journal.follow(stream="account/a")
        assert len(list(islice(records, 2))) == 2
        with journal.write() as tx:
            tx.prune(["account/a"])
        deposit(journal, "a", 3)
        assert next(records).event == Deposited("a", 3)
        records.close()

    def test_afollow_leaves_the_loop_free(self, journal):
        async def scenario():
            records = journal.afollow()
            first = asyncio.ensure_future(anext(records))
            await asyncio.sleep(0)
            await journal.awrite(lambda tx: tx.append("s", Noted(7)))
            assert (await first).event == Noted(7)
            await records.aclose()

        asyncio.run(scenario())

    def test_a_ring_before_the_sleep_is_not_missed(self, journal):
        with journal.watch("topic") as watch:
            with journal.write() as tx:
                tx.ring("topic")
            watch.sleep()
        assert positions(journal) == []

    def test_only_a_committed_ring_of_its_topic_wakes_a_watch(self, journal):
        def ring_and_fail(tx):
            tx.ring("topic")
            raise KeyError

        async def scenario():
            with journal.watch("topic") as watch:
                sleeping = asyncio.ensure_future(watch.asleep())
                with pytest.raises(KeyError):
                    await journal.awrite(ring_and_fail)
                for _ in range(5):
                    await journal.awrite(lambda tx: tx.ring("another"))
                assert not sleeping.done()
                await journal.awrite(lambda tx: tx.ring("topic"))
                await sleeping

        asyncio.run(scenario())

    def test_a_manual_clock_wakes_whoever_waits_for_a_time(self, open_any):
        clock = ManualClock(1000)
        with open_any(clock=clock).watch() as watch, ThreadPoolExecutor(1) as pool:
            sleeping = pool.submit(watch.sleep, until=61_000)
            clock.advance(60)
            sleeping.result()
        assert clock.now() == 61_000


class TestGroupCommit:
    def gather(self, journal, *works):
        async def scenario():
            return await asyncio.gather(*map(journal.awrite, works), return_exceptions=True)

        return asyncio.run(scenario())

    def test_one_turn_shares_a_commit_and_an_error_spares_the_others(self, journal):
        def fail(tx):
            tx.append("account/a", Deposited("a", 10))
            raise KeyError

        def succeed(tx):
            return tx.append("account/a", Deposited("a", 1))

        first, error, second = self.gather(journal, succeed, fail, succeed)
        assert (first, type(error), second) == (1, KeyError, 2)
        assert [record.transaction for record in journal.events()] == [1, 1]
        assert balances(journal) == {"a": 2}

    @pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError])
    def test_an_awkward_exception_does_not_stop_later_commits(self, journal, error):
        def fail(tx):
            raise error

        async def scenario():
            [outcome] = await asyncio.gather(journal.awrite(fail), return_exceptions=True)
            assert isinstance(outcome, BaseException)
            return await journal.awrite(lambda tx: tx.append("s", Noted()))

        assert asyncio.run(scenario()) == 1

    def test_a_member_cancelled_in_time_writes_nothing(self, journal):
        async def scenario():
            journal.awrite(lambda tx: tx.append("s", Noted("cancelled"))).cancel()
            await asyncio.sleep(0)
            await journal.awrite(lambda tx: tx.append("s", Noted("kept")))

        asyncio.run(scenario())
        assert [record.event.value for record in journal.events()] == ["kept"]

    def test_the_loop_runs_while_the_lock_is_busy(self, journal):
        held, release = threading.Event(), threading.Event()

        def hold():
            with journal.write():
                held.set()
                release.wait()

        async def scenario():
            writing = journal.awrite(lambda tx: tx.append("s", Noted()))
            for _ in range(5):
                await asyncio.sleep(0)
            assert not writing.done()
            release.set()
            return await writing

        with ThreadPoolExecutor(1) as pool:
            pool.submit(hold)
            held.wait()
            try:
                assert asyncio.run(scenario()) == 1
            finally:
                release.set()


def test_leases_are_kept_by_kind_and_append_nothing(journal):
    with journal.write() as tx:
        tx.leases("worker").put(Lease("w", "first", 1, 2))
        tx.leases("worker").put(Lease("w", "second", 3, 4, "note"))
        tx.leases("other").put(Lease("w", "first", 1, 2))
        assert not tx.leases("worker").remove("w", "first")
        assert tx.leases("other").remove("w", "first")
    with journal.read() as tx:
        assert (
            tx.leases("worker").all()
            == [tx.leases("worker").get("w")]
            == [Lease("w", "second", 3, 4, "note")]
        )
        assert (tx.leases("other").get("w"), tx.position) == (None, 0)


def test_a_living_or_unknown_holder_is_never_proved_dead(journal):
    lock = journal.liveness_lock()
    assert [journal.has_died(proof) for proof in (lock.proof, "", "../x")] == [False] * 3
    lock.close()


def test_a_stream_is_read_after_a_version_across_pages(open_any):
    with open_any().write() as tx:
        for cents in range(1205):
            tx.append("wanted", Deposited("a", cents))
            tx.append("other", Deposited("b", cents))
        assert [record.version for record in tx.stream("wanted", 3)] == list(range(4, 1206))
        assert {record.stream for record in tx.stream("wanted")} == {"wanted"}
        assert list(tx.stream("wanted", 1205)) == list(tx.stream("absent")) == []


def test_scrubbing_keeps_all_that_was_not_pruned(journal):
    deposit(journal, "kept", 1)
    with journal.write() as tx:
        tx.append("private", Noted("an address"))
    with journal.write() as tx:
        tx.prune(["private"])
    before = envelopes(journal)
    assert journal.scrub()
    assert envelopes(journal) == before
    assert deposit(journal, "kept", 1) == 2


def test_an_interrupted_watch_does_not_sleep(journal, monkeypatch):
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 3600)  # So only the interruption can end it.
    with journal.watch("quiet") as watch, ThreadPoolExecutor(1) as pool:
        sleeping = pool.submit(watch.sleep)
        watch.interrupt()
        assert sleeping.result(PATIENCE) is None
