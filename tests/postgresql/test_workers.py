"""Workers that share nothing but the server."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack

from flowkit import Engine, Node, action, flow
from journal import Lease
from projections import verify
from projections.flows import PROJECTION
from tools.harness.processes import PATIENCE, eventually, python

RUNS_EACH = 3
RUNS = 3 * RUNS_EACH
SHORT_LEASES = {"doomed": 2, "holder": 3}
"""Only these need run out, and a loaded machine must not make the others' do so."""

gates = {"kill": asyncio.Event(), "restart": asyncio.Event()}


@action
async def stage(run: int, name: str, total: int) -> int:
    print(run, name)
    if name in gates:
        await gates[name].wait()
    return total + 1


@action(pool="gpu")
async def render(run: int, total: int) -> int:
    print(run, "render")
    return total * 10


@flow
def job(run: int) -> Node[int]:
    node = stage(run, "first", run)
    for name in ("kill", "between", "restart", "last"):
        node = stage(run, name, node.output)
    return render(run, node.output)


async def work(location, name):
    """Open each gate that standard input names, until it ends."""
    pools = ["gpu"] if name == "gpu" else []
    lease = SHORT_LEASES.get(name, 60)
    async with Engine(location, flows=[job], pools=pools, max_runs=RUNS_EACH, lease=lease):
        while gate := await asyncio.to_thread(sys.stdin.readline):
            gates[gate.strip()].set()


class Worker:
    def __init__(self, stack, location, name, folder):
        folder.mkdir()
        source = f"import asyncio, sys, {__name__} as tests; asyncio.run(tests.work(*sys.argv[1:]))"
        environment = {**os.environ, "HOME": str(folder), "TMPDIR": str(folder)}
        self.process = stack.enter_context(python(source, location, name, cwd=folder, env=environment))
        self.did = []

    def reach(self, gate, runs=RUNS_EACH):
        while sum(name == gate for _, name in self.did) < runs:
            run, name = self.process.stdout.readline().split()
            self.did.append((run, name))

    def open(self, gate):
        print(gate, file=self.process.stdin, flush=True)

    def finish(self):
        self.process.stdin.close()
        self.did += [tuple(line.split()) for line in self.process.stdout]
        return self.process.wait()


def test_a_kill_and_a_restart_lose_nothing_and_repeat_no_settled_step(server, location, tmp_path):
    with ExitStack() as stack:
        outside = stack.enter_context(Engine(location, worker=False))
        handles = [outside.start(job(run)) for run in range(RUNS)]
        doomed = Worker(stack, location, "doomed", tmp_path / "doomed")
        doomed.reach("kill")
        plain, gpu = (Worker(stack, location, name, tmp_path / name) for name in ("plain", "gpu"))
        for worker in (plain, gpu):
            worker.reach("kill")
        doomed.process.kill()
        for worker in (plain, gpu):
            worker.open("kill")
            worker.reach("restart")
        server.stop("immediate")
        try:
            for worker in (plain, gpu):
                worker.open("restart")  # These steps end while there is nowhere to record it.
        finally:
            server.start()

        assert [handle.result() for handle in handles] == [(run + 5) * 10 for run in range(RUNS)]
        assert (plain.finish(), gpu.finish()) == (0, 0)
        assert verify(outside.journal, projections=[PROJECTION]).clean

    names = ("first", "kill", "between", "restart", "last", "render")
    once = Counter((str(run), name) for run in range(RUNS) for name in names)
    unsettled = Counter(step for step in doomed.did if step[1] == "kill")
    assert Counter(doomed.did + plain.did + gpu.did) == once + unsettled
    assert sum(name == "render" for _, name in gpu.did) == RUNS


def test_an_outage_longer_than_the_lease_costs_a_worker_no_run(server, location, tmp_path):
    with ExitStack() as stack:
        outside = stack.enter_context(Engine(location, worker=False))

        def overdue_leases():
            with outside.journal.read() as tx:
                leases = tx.leases("worker")
                return [lease for lease in leases.all() if lease.expires_at <= leases.now]

        handles = [outside.start(job(run)) for run in range(RUNS_EACH)]
        holder = Worker(stack, location, "holder", tmp_path / "holder")
        holder.reach("kill")
        other = Worker(stack, location, "gpu", tmp_path / "other")
        handles.append(outside.start(job(len(handles))))  # The holder has no room for it.
        other.reach("kill", runs=1)

        server.stop()
        try:
            runs_out = time.monotonic() + SHORT_LEASES["holder"]
            eventually(lambda: time.monotonic() > runs_out)
            holder.process.send_signal(signal.SIGSTOP)  # Or it might win the race to reconnect.
        finally:
            server.start()
        handles.append(outside.start(job(len(handles))))
        other.reach("kill", runs=2)  # So it has looked for work, and has written.
        assert overdue_leases(), "the holder was given up as soon as the server was back"
        holder.process.send_signal(signal.SIGCONT)
        eventually(lambda: not overdue_leases())

        for worker in (holder, other):
            worker.open("kill")
            worker.open("restart")
        results = [handle.result(timeout=PATIENCE) for handle in handles]
        assert results == [(run + 5) * 10 for run in range(len(handles))]
        assert (holder.finish(), other.finish()) == (0, 0)

    assert set(Counter(holder.did + other.did).values()) == {1}
    assert sorted(int(run) for run, name in holder.did if name == "last") == list(range(RUNS_EACH))


def test_a_child_forked_while_its_parent_connected_does_not_keep_the_lock_alive(location, open_journal):
    source = """
    import os, sys, psycopg
    from journal import Journal

    def connect_and_fork(cls, *arguments):
        connection = connect.__func__(cls, *arguments)
        psycopg.Connection.connect = connect
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        return connection

    connect = vars(psycopg.Connection)["connect"]
    psycopg.Connection.connect = classmethod(connect_and_fork)
    with Journal(sys.argv[1]).write():
        print(psycopg.Connection.connect.__name__)
        sys.stdin.read()
    """
    with python(source, location) as parent:
        assert parent.stdout.readline() == "connect\n"
        parent.kill()
        with open_journal().write(timeout=10) as tx:
            assert tx.position == 0


def test_leases_follow_the_servers_clock_and_not_a_machines(open_journal, monkeypatch):
    journal, real = open_journal(), time.time_ns
    with journal.write() as tx:
        leases = tx.leases("worker")
        leases.put(Lease("w", "w", leases.now, leases.now + 3_600_000))
    monkeypatch.setattr(time, "time_ns", lambda: real() + 86_400 * 10**9)

    def times():
        with journal.read() as tx:
            return tx.leases("worker").now, tx.leases("worker").get("w"), tx.now

    now, lease, local = times()
    assert lease.renewed_at <= now < lease.expires_at < local
    eventually(lambda: times()[0] > now)
