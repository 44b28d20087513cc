"""Workers that die, stall, drain, and share work out by pool."""

import asyncio
import itertools
import os
import signal
from pathlib import Path

import pytest

from flowkit import Engine, Node, Stuck, action, flow, gather, sleep, step, wait_for
from flowkit.workspace.errors import CapabilityDenied
from journal import Journal, LockTimeout, ManualClock
from tests.support.running import (
    appears,
    calls,
    events_of,
    lines_of,
    note,
    parked,
    worker_process,
    write_line,
)
from tools.harness.processes import PATIENCE, eventually


@action
async def mark(folder: str, line: str) -> str:
    write_line(f"{folder}/trace", line)
    return line


@action
async def held(folder: str) -> int:
    """Goes on once the test lets its process, or every process, do so."""
    write_line(f"{folder}/trace", "held")
    await appears(f"{folder}/go-{os.getpid()}", f"{folder}/go")
    step().emit("leaving")
    return os.getpid()


@flow
def three_steps(folder: str) -> Node[int]:
    middle = held(folder)
    return mark(folder, "first").then(middle).then(mark(folder, "last")).then(middle)


@action(concurrency=1)
async def exclusive(folder: str, run: str) -> str:
    write_line(f"{folder}/inside", os.getpid())
    await appears(f"{folder}/go")
    return run


@flow
def queued(folder: str, run: str) -> Node[str]:
    return mark(folder, run).then(exclusive(folder, run))


def test_a_killed_workers_run_and_slot_pass_to_another(location, tmp_path, open_engine):
    outside = open_engine(worker=False)
    with worker_process(location, queued) as one, worker_process(location, queued) as two:
        handles = [outside.start(queued(str(tmp_path), run)) for run in "abc"]
        [busy] = eventually(lambda: lines_of(tmp_path / "inside"))
        eventually(lambda: len(outside.runs(status="suspended")) == 2)
        killed, survivor = (one, two) if one.pid == int(busy) else (two, one)
        killed.kill()
        eventually(lambda: len(lines_of(tmp_path / "inside")) == 2)
        (tmp_path / "go").touch()
        assert [handle.result() for handle in handles] == list("abc")
    assert sorted(lines_of(tmp_path / "trace")) == list("abc")
    assert lines_of(tmp_path / "inside") == [busy, *[str(survivor.pid)] * 3]


def stop_between_writes(process, location):
    """Stop a process, and let it go on again if it turns out to keep other writers waiting."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        with Journal(location, timeout=0.5) as journal, journal.write():
            return True
    except LockTimeout:
        process.send_signal(signal.SIGCONT)
        return False


def test_a_worker_stopped_past_its_lease_writes_nothing_more_for_the_runs_it_lost(
    location, tmp_path, open_engine
):
    outside = open_engine(worker=False)
    with worker_process(location, three_steps, lease=1) as stalled:
        handles = [outside.start(three_steps(str(tmp_path)), id=id) for id in "ab"]
        eventually(lambda: lines_of(tmp_path / "trace").count("held") == 2)
        eventually(lambda: stop_between_writes(stalled, location))
        open_engine(flows=[three_steps])
        eventually(lambda: lines_of(tmp_path / "trace").count("held") == 4)
        before = list(outside.journal.events())

        (tmp_path / f"go-{stalled.pid}").touch()
        stalled.send_signal(signal.SIGCONT)
        stalled.terminate()  # It drains first, so its steps have had their chance once it has exited.
        assert stalled.wait() == 0
    assert list(outside.journal.events()) == before
    (tmp_path / "go").touch()
    assert [handle.result() for handle in handles] == [os.getpid()] * 2
    assert sorted(lines_of(tmp_path / "trace")) == ["first"] * 2 + ["held"] * 4 + ["last"] * 2
    assert [claim.epoch for claim in events_of(outside, "claimed", "a")] == [1, 2]


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_worker_that_was_given_up_stops_its_step_and_still_gives_the_result(open_engine, clock):
    @action
    async def slow() -> str:
        calls.append("begun")
        if len(calls) > 1:
            return "second"
        try:
            await asyncio.Event().wait()
        finally:
            calls.append("stopped")

    handle = open_engine(clock=clock, lease=30).start(slow())
    eventually(lambda: calls and handle.steps())
    rival = open_engine(flows=[slow], clock=ManualClock(clock.now() + 60_000))
    assert rival.handle(handle.id).result() == "second"
    clock.advance(60)
    assert (handle.result(), calls) == ("second", ["begun", "begun", "stopped"])


@pytest.mark.sqlite_only
def test_heartbeats_keep_a_long_step_and_append_nothing(open_engine, clock, tmp_path):
    engine = open_engine(clock=clock, lease=30)
    handle = engine.start(held(str(tmp_path)))
    eventually(lambda: lines_of(tmp_path / "trace") and handle.steps())
    open_engine(flows=[held], clock=clock)
    before = list(engine.journal.events())

    def renewed():
        with engine.journal.read() as tx:
            return tx.leases("worker").get(handle.info().owner).expires_at == clock.now() + 30_000

    for _ in range(5):
        clock.advance(20)
        eventually(renewed)
    assert (list(engine.journal.events()), lines_of(tmp_path / "trace")) == (before, ["held"])


@pytest.mark.parametrize("serving", ["engine.serve()", "asyncio.run(engine.aserve())"])
def test_sigterm_lets_steps_in_flight_finish_starts_no_more_and_releases_the_run(
    location, tmp_path, open_engine, serving
):
    outside = open_engine(worker=False)
    with worker_process(location, three_steps, serving) as worker:
        handle, paused = outside.start(three_steps(str(tmp_path))), outside.start(pausing())
        eventually(lambda: "held" in lines_of(tmp_path / "trace") and len(paused.steps()) == 2)
        worker.terminate()
        eventually(lambda: paused.info().reason == "released")  # The drain has begun.
        (tmp_path / "go").touch()
        assert worker.wait() == 0
    assert (handle.status(), lines_of(tmp_path / "trace")) == ("pending", ["first", "held"])
    assert open_engine(flows=[three_steps]).handle(handle.id).result() == worker.pid
    assert lines_of(tmp_path / "trace") == ["first", "held", "last"]


@action
async def pausing() -> None:
    await sleep(59)


def test_a_step_that_outlasts_the_grace_is_interrupted_and_runs_again_elsewhere(
    location, tmp_path, open_engine
):
    outside = open_engine(worker=False)
    with worker_process(location, three_steps, grace=0.05) as worker:
        handle = outside.start(three_steps(str(tmp_path)))
        eventually(lambda: "held" in lines_of(tmp_path / "trace"))
        worker.terminate()
        assert worker.wait() == 0
    (tmp_path / "go").touch()
    assert open_engine(flows=[three_steps]).handle(handle.id).result() == os.getpid()
    assert [attempt.number for attempt in handle.steps()[1].attempts] == [1, 1]


@action
async def resign() -> None:
    await asyncio.sleep(0.2)  # The fault shows only once the main thread is asleep.
    signal.raise_signal(signal.SIGTERM)


def test_sigterm_is_heard_whichever_thread_the_system_gives_it_to(location, open_engine):
    open_engine(worker=False).start(resign())
    with worker_process(location, resign) as worker:
        assert worker.wait(PATIENCE) == 0


@action
async def fatal(folder: str) -> str:
    if not Path(folder, "mended").exists():
        signal.raise_signal(signal.SIGKILL)
    return "survived"


def test_a_run_that_kills_each_worker_is_left_to_a_person(location, tmp_path, open_engine):
    handle = open_engine(worker=False).start(fatal(str(tmp_path)))
    for _ in range(2):
        with worker_process(location, fatal, max_crashes=2) as worker:
            assert worker.wait() == -signal.SIGKILL
    (tmp_path / "mended").touch()
    open_engine(flows=[fatal], max_crashes=2)
    with pytest.raises(
        Stuck, match=r"(?s)2 workers in a row died or stalled while fatal ran.*flowkit resume"
    ):
        handle.result()
    handle.resume()
    assert handle.result() == "survived"


@action(pool="gpu")
async def infer(model: str) -> str:
    step().require("model:call", model)
    return f"{model} on {step().resource(str)}"


@action
async def here() -> str:
    return step().resource(str)


@flow(capabilities=["model:call:small", "model:call:large"])
def pipeline(model: str) -> Node[tuple[str, str]]:
    return gather(here(), infer(model))


def test_a_step_with_a_pool_waits_for_a_worker_of_that_pool(open_engine):
    engine = open_engine(resources=["the laptop"])
    handle = parked(engine.start(pipeline("small")))
    assert [(run.status, run.pool) for run in engine.runs(flow=infer)] == [("pending", "gpu")]
    open_engine(flows=[infer], pools=["gpu"], resources=["the rack"])
    assert handle.result() == ("the laptop", "small on the rack")


@pytest.mark.parametrize(
    ("model", "caller", "server"),
    [("huge", None, None), ("large", ["model:call:small"], None), ("large", None, ["model:call:small"])],
    ids=["the flow's", "the caller's", "the server's"],
)
def test_each_ceiling_holds_in_the_other_pool(open_engine, model, caller, server):
    open_engine(flows=[infer], pools=["gpu"], resources=["the rack"], capabilities=server)
    engine = open_engine(resources=["the laptop"], capabilities=caller)
    assert engine.run(pipeline("small"))[1] == "small on the rack"
    with pytest.raises(CapabilityDenied, match=model):
        engine.run(pipeline(model))


def test_a_worker_takes_only_the_flows_that_it_knows(open_engine, tmp_path):
    outside = open_engine(worker=False)
    foreign, known = outside.start(mark(str(tmp_path), "x")), outside.start(note("known"))
    open_engine(flows=[note])
    assert (known.result(), foreign.status()) == ("known", "pending")


def test_pages_of_runs_are_in_order_and_whole_under_every_filter(virtual):
    @flow
    def waiting(number: int) -> Node[None]:
        return wait_for("go", None)

    for number in range(90):
        virtual.start(waiting(number) if number % 3 else note("x"), id=str(number))
        if number % 2 and number % 3:
            virtual.signal(str(number), "go")
    virtual.settle()
    everything = [virtual.handle(str(number)).info() for number in reversed(range(90))]
    for name, status in itertools.product((None, "waiting", "note"), (None, "completed", "suspended")):
        listed = []
        while page := virtual.runs(flow=name, status=status, before=listed[-1] if listed else None, limit=25):
            listed += page
        assert listed == [
            run for run in everything if name in (None, run.flow) and status in (None, run.status)
        ]


@pytest.mark.parametrize(
    "option",
    [
        {"threads": 0},
        {"max_runs": 1.5},
        {"max_crashes": 0},
        {"lease": 0},
        {"grace": -1},
        {"park_after": "60"},
    ],
    ids=str,
)
def test_a_setting_that_could_not_work_is_refused_by_name_before_a_file_is_made(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Engine(tmp_path / "new.journal", **option)
    assert list(tmp_path.iterdir()) == []
