"""What every store that processes can share must do."""

import signal
import textwrap
from contextlib import closing
from itertools import islice

import pytest

from journal import LockTimeout
from projections import verify
from tools.harness.bank import BALANCES, Noted, balances, balances_projection, deposit, positions
from tools.harness.processes import eventually, python

PRELUDE = """
import sys
from journal import Journal
from tools.harness.bank import *
location, *arguments = sys.argv[1:]
"""


def script(body, *arguments):
    return python(PRELUDE + body.replace("\n    ", "\n"), *arguments)


def together(body, location, count):
    """Run a body in several processes at once. They fork before anything is open, to import only once."""
    launcher = f"""
    import multiprocessing
    if "://" in location:
        import journal.stores.postgres
    forking = multiprocessing.get_context("fork")
    start = forking.Barrier({count})
    def main(name):
        start.wait()
        {textwrap.indent(body, "    ")}
    processes = [forking.Process(target=main, args=[str(number)]) for number in range({count})]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
    """
    return script(launcher, location)


@pytest.mark.slow
def test_sixteen_processes_make_one_journal_together(location, open_journal):
    body = """
    with Journal(location, projections=[BALANCES], durability="normal", timeout=120) as journal:
        for _ in range(500):
            deposit(journal, name, 1)
    """
    with together(body, location, 16) as writers:
        assert writers.wait() == 0
    journal = open_journal(projections=[BALANCES])
    assert positions(journal) == list(range(1, 8001))
    assert balances(journal) == {str(number): 500 for number in range(16)}
    assert verify(journal).clean


def test_a_stuck_writer_causes_a_timeout_that_explains_itself_and_blocks_no_reader(location, open_journal):
    journal = open_journal(timeout=0.2)
    body = """
    with Journal(location) as journal, journal.write() as tx:
        tx.append("s", Noted())
        print(tx.execute("SELECT count(*) FROM events")); input()
    """
    with script(body, location) as holder:
        assert holder.stdout.readline() == "[(1,)]\n"
        with pytest.raises(LockTimeout, match=r"held the write lock .* 0\.2 s: look for a stopped process"):
            deposit(journal, "a", 1)
        assert positions(journal) == []
    with journal.write(timeout=30) as tx:
        assert tx.position == 0


@pytest.mark.slow
def test_a_follower_that_restarts_sees_each_committed_event_once_in_order(location, open_journal):
    body = """
    from contextlib import suppress
    with Journal(location) as journal:
        for number in range(100):
            with suppress(KeyError), journal.write() as tx:
                tx.append(name, Noted(number), Noted(number))
                tx.execute("SELECT count(*) FROM events")
                if number % 10 == 3:
                    raise KeyError
    """
    committed = [number for number in range(100) if number % 10 != 3 for _ in range(2)]
    total, seen = 8 * len(committed), []
    with together(body, location, 8) as writers:
        while len(seen) < total:
            after = seen[-1].position if seen else 0
            with open_journal(events=[Noted]) as journal, closing(journal.follow(after=after)) as records:
                seen += islice(records, min(97, total - len(seen)))
        assert writers.wait() == 0
    assert [record.position for record in seen] == positions(open_journal()) == list(range(1, total + 1))
    for writer in range(8):
        assert [record.event.value for record in seen if record.stream == str(writer)] == committed


@pytest.mark.slow
def test_a_rebuild_killed_halfway_shows_the_old_state_or_the_new(location, open_journal):
    old = open_journal(projections=[BALANCES])
    for account in "ab":
        deposit(old, account, *[1] * 10_000)
    body = """
    doubled = balances_projection(version=2, factor=2)
    @doubled.on(Deposited)
    def pause(tx, event):
        if tx.record.position == 15_000:
            print("halfway"); input()
    Journal(location, projections=[doubled])
    """
    with script(body, location) as rebuilding:
        assert rebuilding.stdout.readline() == "halfway\n"
        assert balances(old) == {"a": 10_000, "b": 10_000}
    assert balances(old) == {"a": 10_000, "b": 10_000}
    new = open_journal(projections=[balances_projection(version=2, factor=2)])
    assert balances(new) == {"a": 20_000, "b": 20_000}
    assert verify(new).clean


def test_a_writer_killed_at_any_moment_loses_nothing_acknowledged(location, open_journal):
    body = """
    with Journal(location, projections=[BALANCES]) as journal:
        while True:
            print(deposit(journal, "a", 1, 1, 1))
    """
    for commits in (1, 7, 30):
        with script(body, location) as writer:
            heard = [writer.stdout.readline() for _ in range(commits)]
            writer.send_signal(signal.SIGKILL)
            acknowledged = int([*heard, *writer.stdout.read().split()][-1])
        journal = open_journal(projections=[BALANCES])
        assert balances(journal)["a"] in (acknowledged, acknowledged + 3)
        assert verify(journal).clean


def test_a_snapshot_does_not_change_under_its_reader(open_journal):
    journal = open_journal(projections=[BALANCES])
    deposit(journal, "a", 1)
    with journal.read() as tx:
        deposit(open_journal(projections=[BALANCES]), "a", 1)
        assert (tx.execute("SELECT cents FROM balances"), len(list(tx.events()))) == ([(1,)], 1)


def test_one_ring_wakes_waiters_in_other_processes(location, open_journal):
    journal = open_journal()
    body = """
    import journal.core.watch
    journal.core.watch.RECHECK_SECONDS = 3600
    with Journal(location) as opened, opened.watch("any / text") as watch:
        for _ in range(2):
            print("listening")
            watch.sleep()
    """
    with script(body, location) as one, script(body, location) as two:
        for _ in range(2):
            assert one.stdout.readline() == two.stdout.readline() == "listening\n"
            with journal.write() as tx:
                tx.ring("any / text")
        assert one.wait() == two.wait() == 0


def test_a_liveness_lock_proves_a_death_even_if_a_forked_child_lives_on(location, open_journal):
    journal = open_journal()
    body = """
    import os
    lock = Journal(location).liveness_lock()
    if os.fork() == 0:
        print(lock.proof)
    sys.stdin.read()
    """
    with script(body, location) as worker:
        proof = worker.stdout.readline().strip()
        assert not journal.has_died(proof)
        worker.kill()
        eventually(lambda: journal.has_died(proof))
        journal.remove_stale(proof)
        assert not journal.has_died(proof)


def test_forked_children_write_beside_their_parent(location, open_journal):
    body = """
    import os
    journal = Journal(location, projections=[BALANCES])
    deposit(journal, "parent", 1)
    children = []
    for _ in range(3):
        if (child := os.fork()) == 0:
            for _ in range(20):
                deposit(journal, "child", 1)
            journal.close()
            sys.exit()
        children.append(child)
    deposit(journal, "parent", 1)
    journal.close()
    assert all(os.waitpid(child, 0)[1] == 0 for child in children)
    """
    with script(body, location) as parent:
        assert parent.wait() == 0
    assert balances(open_journal()) == {"parent": 2, "child": 60}


def test_a_child_forked_inside_a_transaction_cannot_touch_it(location, open_journal):
    body = """
    import os
    from journal import JournalError
    journal = Journal(location, projections=[BALANCES])
    try:
        with journal.write() as tx:
            tx.append("s", Deposited("a", 1))
            if child := os.fork():
                os.waitpid(child, 0)
                tx.append("s", Deposited("a", 2))
    except JournalError as error:
        print(error)
    """
    with script(body, location) as parent:
        assert "forked during a transaction" in parent.stdout.read()
        assert parent.wait() == 0
    assert (positions(open_journal()), balances(open_journal())) == ([1, 2], {"a": 3})
