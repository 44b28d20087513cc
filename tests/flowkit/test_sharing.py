"""A burst of runs is shared among the workers that could take it."""

import os
import signal
from collections import Counter
from contextlib import ExitStack

import pytest

from flowkit import Node, action, each, flow
from flowkit.engine.worker.peers import OFFERS
from tests.support.running import appears, note, worker_process
from tools.harness.processes import eventually


@action
async def hold(path: str) -> int:
    await appears(path)
    return os.getpid()


@flow
def held(path: str, number: int) -> Node[int]:
    return hold(path)


@flow
def burst(path: str) -> Node[list[int]]:
    return each(range(12), lambda number: held.child(path, number))


def offers(engine):
    with engine.journal.read() as tx:
        return tx.leases(OFFERS).all()


def owners(engine, count):
    """Wait until this many runs are running, and return how many each worker has."""
    eventually(lambda: len(engine.runs(status="running")) == count)
    return sorted(Counter(run.owner for run in engine.runs(status="running")).values())


@pytest.fixture
def patient(monkeypatch):
    """However slow the machine, this process waits for its peers."""
    monkeypatch.setattr("flowkit.engine.worker.peers.PATIENCE_SECONDS", 3600)


PATIENT = "import flowkit.engine.worker.peers as peers; peers.PATIENCE_SECONDS = 3600; engine.serve()"


def test_runs_that_become_ready_in_one_commit_spread_over_idle_processes(open_engine, location, tmp_path):
    client = open_engine(worker=False)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(worker_process(location, hold, PATIENT))
        eventually(lambda: len(offers(client)) == 3)
        client.start(burst(str(tmp_path / "go")))
        eventually(lambda: len(client.runs(flow=held, status="running")) == 12)
        found = Counter(run.owner for run in client.runs(flow=held))
        assert (len(found), min(found.values()) >= 3) == (3, True)


def test_a_worker_shares_what_it_starts_and_keeps_what_it_runs(open_engine, location, tmp_path, patient):
    engine = open_engine(flows=[hold])
    with worker_process(location, hold, PATIENT):
        eventually(lambda: len(offers(engine)) == 2)
        for _ in range(9):
            engine.start(hold(str(tmp_path / "go")))
        assert owners(engine, 9) in ([4, 5], [3, 6])
        assert engine.run(hold(str(tmp_path))) == os.getpid()


@pytest.mark.parametrize("other", [{"flows": [note]}, {"flows": [hold], "max_runs": 1}])
def test_nothing_is_left_to_a_worker_that_lacks_the_flow_or_the_room(open_engine, tmp_path, patient, other):
    engine, _ = open_engine(flows=[hold]), open_engine(**other)
    eventually(lambda: len(offers(engine)) == 2)
    for _ in range(6):
        engine.start(hold(str(tmp_path / "go")))
    assert owners(engine, 6) in ([6], [1, 5])


@pytest.mark.slow
def test_a_peer_that_does_not_come_is_not_waited_for(open_engine, location, tmp_path):
    engine = open_engine(flows=[hold], lease=3600)
    with worker_process(location, hold, lease=3600) as peer:
        eventually(lambda: len(offers(engine)) == 2)
        with engine.journal.write():  # So that it is not stopped with the lock in hand.
            peer.send_signal(signal.SIGSTOP)
        for _ in range(6):
            engine.start(hold(str(tmp_path / "go")))
        assert owners(engine, 6) == [6]
    eventually(lambda: len(offers(engine)) == 1)


def test_a_lone_worker_writes_nothing_for_it(engine):
    engine.start(note("a")).result()
    assert offers(engine) == []
