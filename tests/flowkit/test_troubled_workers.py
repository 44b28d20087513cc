"""Workers that are busy, that one run keeps killing, that are signalled, or whose triggers raise."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from flowkit import Engine, action
from flowkit.testing import TestEngine
from journal import Journal
from tests.support.running import appears, calls, events_of, lines_of, note, worker_process, write_line
from tools.harness.processes import PATIENCE, eventually, python


@action
async def block_the_loop(trace: str) -> str:
    write_line(trace, "began")
    time.sleep(1)
    return "done"


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a process be seen to be at work")
@pytest.mark.slow
def test_a_busy_worker_keeps_its_run(location, tmp_path):
    with Engine(location, worker=False) as client, ExitStack() as workers:
        for _ in range(2):
            workers.enter_context(
                worker_process(location, block_the_loop, "print(); engine.serve()", lease=0.2)
            ).stdout.readline()
        assert client.start(block_the_loop(str(tmp_path / "trace"))).result(timeout=PATIENCE) == "done"
        assert lines_of(tmp_path / "trace") == ["began"]


@pytest.mark.slow
def test_a_step_that_blocks_unseen_workers_gets_a_longer_lease_until_it_is_done(postgres_location, tmp_path):
    source = f"""
        import sys
        from flowkit import Engine
        from {__name__} import block_the_loop
        engine = Engine(sys.argv[1], flows=[block_the_loop], lease=0.15)
        print()
        engine.serve()
    """
    trace = tmp_path / "trace"
    with Engine(postgres_location, worker=False) as client, ExitStack() as workers:
        for name in "abc":  # So that one is always free to take the run from one that is blocked.
            # Workers see each other through files in their temporary folder, which machines do not share.
            (tmp_path / name).mkdir()
            machine = {**os.environ, "TMPDIR": str(tmp_path / name)}
            workers.enter_context(python(source, postgres_location, env=machine)).stdout.readline()
        assert client.start(block_the_loop(str(trace))).result(timeout=PATIENCE) == "done"
    assert len(lines_of(trace)) > 1, "the run never lost a worker"


@action
async def neighbour(number: int, deadly: int) -> int:
    if number == deadly:
        await asyncio.sleep(0)
        os._exit(137)
    for _ in range(50):  # The deadly one needs fewer turns of the loop.
        await asyncio.sleep(0)
    return number


@pytest.mark.parametrize("deadly", [0, 5])
@pytest.mark.slow
def test_the_run_that_kills_its_worker_is_parked_alone(location, deadly):
    until_quiet = """from tools.harness.processes import eventually
        with engine:
            eventually(lambda: all(run.status not in ("pending", "running") for run in engine.runs()))"""
    with Engine(location, worker=False) as client:
        handles = [client.start(neighbour(number, deadly)) for number in range(6)]
        for _ in range(8):
            with worker_process(location, neighbour, until_quiet, max_crashes=2) as worker:
                if worker.wait(PATIENCE) == 0:
                    break
        assert handles.pop(deadly).info().reason == "crash_loop"
        assert [handle.status() for handle in handles] == ["completed"] * 5


@action
def encode(folder: str) -> str:
    if not Path(folder, "began").exists():
        subprocess.run(["sh", "-c", f"touch {folder}/began; exec sleep {PATIENCE}"], check=True)
    return "encoded"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_to_the_process_group_is_no_failure_of_a_step(location, tmp_path, number):
    source = f"""
        import sys
        from flowkit import Engine
        from {__name__} import encode
        Engine(sys.argv[1], flows=[encode]).serve()
    """
    with Engine(location, worker=False) as client:
        client.start(encode(str(tmp_path)), id="job")
    with python(source, location, start_new_session=True) as worker:
        eventually((tmp_path / "began").exists)
        os.killpg(worker.pid, number)
        assert worker.wait(PATIENCE) == 0
    with Engine(location, flows=[encode]) as engine:
        assert engine.handle("job").result(timeout=PATIENCE) == "encoded"
        assert events_of(engine, "step.failed") == []


@action
async def until_told(path: str) -> None:
    calls.append("began")
    await appears(path)


def test_a_worker_gets_time_to_renew_a_lease_that_ran_out_while_nobody_could_write(
    open_engine, location, tmp_path
):
    handle = open_engine(lease=1).start(until_told(str(tmp_path / "go")))
    eventually(lambda: calls)
    with Journal(location) as journal:
        with journal.write() as tx:  # The outage, after which a new worker is the first to write.
            [lease] = tx.leases("worker").all()
            tx.leases("worker").put(lease._replace(renewed_at=0, expires_at=30_000))
        open_engine(flows=[until_told])

        def is_renewed():
            with journal.read() as tx:
                return any(each.renewed_at for each in tx.leases("worker").all())

        eventually(is_renewed)
    (tmp_path / "go").touch()
    handle.result(timeout=PATIENCE)
    assert calls == ["began"]


def test_an_error_in_a_scan_loses_no_cancel(engine, tmp_path, monkeypatch):
    handle = engine.start(until_told(str(tmp_path / "never")))
    eventually(lambda: calls)
    monkeypatch.setattr("projections.flows.runs.owners", lambda tx: 1 // 0)
    handle.cancel()
    eventually(lambda: handle.status() == "cancelled")


@pytest.fixture
def logged():
    with capture_logs() as entries:
        yield entries


class BrokenTrigger:
    flows = topics = ()

    def __init__(self, where):
        self.where = where

    def prepare(self, journal):
        pass

    def due_at(self, tx):
        return 1 // (self.where != "due_at")

    def fire(self, tx, start):
        sys.exit("broken")


@pytest.mark.parametrize("where", ["due_at", "fire"])
def test_a_trigger_that_raises_is_logged_and_holds_back_no_run(open_engine, location, logged, where):
    with Engine(location, worker=False) as client:
        client.start(note("a"), id="run")
    engine = open_engine(flows=[note], triggers=[BrokenTrigger(where)])
    assert engine.handle("run").result(timeout=PATIENCE) == "a"
    eventually(lambda: "a trigger failed" in str(logged))


def test_a_schedule_goes_on_after_a_time_for_which_its_function_raises(logged):
    failing = []

    def node_for(moment):
        return note(f"{1 // (moment.minute not in failing) * moment.minute}")

    with TestEngine() as engine:
        engine.schedule("minutely", node_for, cron="* * * * *")
        failing.append(2)
        engine.advance(180)
        eventually(lambda: "ZeroDivisionError" in str(logged))
    assert calls == ["1", "3"]
