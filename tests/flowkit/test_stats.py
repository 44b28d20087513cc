"""`engine.stats()`: the runs by status, the oldest pending one, the lines for slots and the live workers."""

from dataclasses import astuple

import pytest

from flowkit import Limit, Node, Status, action, fail, flow, wait_for
from tests.support.running import appears, note, parked, worker_process
from tools.harness.processes import command, eventually


@flow
def waits() -> Node[str]:
    return wait_for("go", str)


@flow
def fails() -> Node[None]:
    return fail(ValueError("no"))


@action(pool="absent")
def unserved() -> None:
    pass


@action(pool="absent")
def also_unserved() -> None:
    pass


@action(concurrency=2)
async def limited(until: str) -> None:
    await appears(until)


def test_an_empty_journal_has_nothing_but_zeros(engine):
    stats = engine.stats()
    assert stats.runs == dict.fromkeys(Status, 0)
    assert (stats.oldest_pending, stats.lines, stats.workers) == (None, (), ())


def test_runs_are_counted_and_the_oldest_pending_one_is_named(engine):
    engine.run(note("a"))
    engine.run(note("b"))
    with pytest.raises(ValueError, match="no"):
        engine.run(fails())
    parked(engine.start(waits()))
    engine.start(also_unserved()).cancel()
    oldest = engine.start(unserved())
    engine.start(also_unserved())
    engine.start(unserved())
    stats = engine.stats()
    counted = {status: count for status, count in stats.runs.items() if count}
    assert counted == {"completed": 2, "failed": 1, "suspended": 1, "cancelled": 1, "pending": 3}
    assert stats.oldest_pending == oldest.info()


def test_a_line_for_slots_and_the_worker_that_holds_them(engine, location, tmp_path):
    handles = [engine.start(limited(str(tmp_path / "go"))) for _ in range(5)]
    eventually(lambda: engine.stats().runs[Status.SUSPENDED] == 3)
    stats = engine.stats()
    assert [(each.limit, each.capacity, each.held, each.waiting) for each in stats.lines] == [
        ("limited", 2, 2, 3)
    ]
    assert [(each.id, each.runs) for each in stats.workers] == [(handles[0].info().owner, 2)]
    printed = [
        line.split() for line in command("flowkit", "stats", "--journal", location).stdout.splitlines()
    ]
    assert ["limited", "2", "of", "2", "3"] in printed
    assert printed[-1][:2] == [stats.workers[0].id, "2"]
    (tmp_path / "go").touch()
    for handle in handles:
        handle.result()
    assert engine.stats().lines == ()


def test_an_idle_worker_is_alive_until_it_is_killed(open_engine, location):
    client = open_engine(worker=False)
    with worker_process(location, waits) as process:
        [worker] = eventually(lambda: client.stats().workers)
        assert (worker.id.split(":")[1], worker.runs) == (str(process.pid), 0)
        process.kill()
        process.wait()
        assert client.stats().workers == ()


def test_an_idle_worker_renews_its_lease_with_no_event_and_leaves_when_it_closes(open_engine, clock):
    client = open_engine(worker=False, clock=clock)
    engine = open_engine(flows=[waits], clock=clock, lease=0.6)
    eventually(lambda: client.stats().workers)
    clock.advance(3600)
    assert eventually(lambda: client.stats().workers)[0].heartbeat_at == clock.now()
    engine.close()
    assert client.stats().workers == ()
    assert list(client.journal.events()) == []


def test_lines_by_key_for_runs_and_for_a_rate(virtual):
    @flow(concurrency=Limit(1, key=lambda customer: customer), rate=(2, 60))
    def job(customer: str) -> Node[None]:
        return wait_for("never", None)

    for customer in "aaabbc":
        virtual.start(job(customer))
    virtual.settle()
    assert [astuple(line) for line in virtual.stats().lines] == [
        ("job", "", 60_000, 2, 2, 1),
        ("job", "a", None, 1, 1, 2),
        ("job", "b", None, 1, 1, 1),
    ]
