"""Priority orders every line, and equals keep the order in which they came."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowkit import Files, Limit, Node, Queue, Refused, action, flow, gather, sleep, wait_for
from flowkit.testing import TestEngine
from tests.support.running import appears, calls, note, parked
from tools.harness.processes import eventually

LEVELS = {"low": -1, "a": 0, "b": 0, "urgent": 100, "c": 0, "soon": 1}
IN_ORDER = ["urgent", "soon", "a", "b", "c", "low"]


def start_all(engine, call):
    return [engine.start(call(name), priority=level) for name, level in LEVELS.items()]


def finish(handles):
    for handle in handles:
        handle.result()
    return [name for name in calls if name in LEVELS]


def test_pending_runs_of_several_flows(open_engine):
    @flow
    def other(name: str) -> Node[str]:
        return note(name)

    handles = start_all(open_engine(worker=False), lambda name: (other if name in "ac soon" else note)(name))
    open_engine(flows=[other, note], max_runs=1)
    assert finish(handles) == IN_ORDER


def test_runs_whose_timers_are_due_and_none_waits_for_a_sleeper_above_it(private_location, clock):
    @flow
    def later(name: str, seconds: int = 100) -> Node[str]:
        return sleep(seconds).then(note(name))

    with TestEngine(private_location, clock=clock, max_runs=1) as engine:
        for level in (0, 1, 500):
            engine.start(later("sleeper", 10_000), priority=level)
        handles = start_all(engine, later)
        engine.advance(100)
        assert calls == IN_ORDER
        assert [handle.info().priority for handle in handles] == list(LEVELS.values())


@pytest.mark.parametrize("key", [None, lambda name: "one"])
def test_the_slots_of_an_action(engine, tmp_path, key):
    @action(concurrency=Limit(1, key=key))
    async def turnstile(name: str) -> None:
        calls.append(name)
        await appears(tmp_path / "go")

    engine.start(turnstile("first"))
    eventually(lambda: calls)
    handles = [parked(handle) for handle in start_all(engine, turnstile)]
    (tmp_path / "go").touch()
    assert finish(handles) == IN_ORDER


@pytest.mark.parametrize(
    ("of_flow", "of_action"), [({"concurrency": 1}, {}), ({"rate": (1, 600)}, {}), ({}, {"rate": (1, 600)})]
)
def test_the_slots_of_a_flow_and_rates(virtual, of_flow, of_action):
    @action(**of_action)
    async def work(name: str) -> None:
        calls.append(name)

    @flow(**of_flow)
    def job(name: str) -> Node[None]:
        return work(name).then(sleep(10))

    virtual.start(job("first"))
    virtual.settle()
    assert finish(start_all(virtual, job)) == IN_ORDER


def test_threads(open_engine):
    go = threading.Event()

    @action
    def work(name: str) -> None:
        calls.append(name)
        go.wait()

    @flow
    def job(name: str) -> Node[object]:
        return gather(work(name), note(f"{name} has asked"))

    engine = open_engine(threads=1)
    engine.start(work("first"))
    eventually(lambda: calls)
    handles = start_all(engine, job)
    eventually(lambda: len(calls) == 1 + len(LEVELS))
    go.set()
    assert finish(handles) == IN_ORDER


@pytest.mark.parametrize("apart", ["not at all", "by their files", "by their workers"])
def test_turns_in_a_workspace(open_engine, tmp_path, apart):
    (root := tmp_path / "work").mkdir()

    def files(name):
        return Files(writes=["page", name]) if apart == "by their files" else Files(writes=["page"])

    @action(tier="compensable", files=files)
    async def edit(name: str) -> None:
        calls.append(name)
        for path in files(name).writes:
            (root / path).touch()
        await appears(tmp_path / "go")

    @flow
    def job(name: str) -> Node[object]:
        return gather(edit(name), note(f"{name} has asked"))

    def start(name, level):
        # A worker would leave a run that it starts to a peer, and takes one that it is to run.
        worker = open_engine(workspace=root) if apart == "by their workers" else engine
        running = callers.submit(worker.run, job(name), priority=level)
        eventually(lambda: f"{name} has asked" in calls)
        return running

    engine = open_engine(workspace=root)
    engine.start(edit("first"))
    eventually(lambda: calls)
    with ThreadPoolExecutor(len(LEVELS)) as callers:
        handles = [start(name, level) for name, level in LEVELS.items()]
        notices = 2 if apart == "not at all" else 1 + len(LEVELS)
        eventually(lambda: len(list(root.glob(".flowkit/turns/*"))) == notices)
        (tmp_path / "go").touch()
        assert finish(handles) == IN_ORDER


def test_the_items_of_a_queue(open_engine):
    jobs = Queue("jobs", str)

    @flow
    def offer(name: str) -> Node[None]:
        return jobs.process(name)

    handles = [parked(handle) for handle in start_all(open_engine(), offer)]
    open_engine(implementations=[jobs.worker(calls.append)])
    assert finish(handles) == IN_ORDER


def test_what_a_run_starts_has_its_priority_plus_the_nodes_in_every_round(engine):
    @flow
    def leaf(name: str) -> Node[str]:
        return note(name)

    @action
    async def in_code() -> None:
        await leaf.child("awaited")
        await engine.arun(leaf("run"))
        await engine.arun(leaf("told"), priority=0)

    @flow
    def parent(is_last: bool) -> Node[object]:
        if not is_last:
            return wait_for("go").then(parent.to(True))
        return gather(leaf.child("child"), leaf.child("capped").priority(10**9), in_code().priority(2))

    engine.signal(parked(engine.start(parent(False), priority=40)).id, "go")
    engine.handle(engine.runs(flow=parent)[0].id).result()
    found = {engine.handle(run.id).result(): run.priority for run in engine.runs(flow=leaf)}
    assert found == {"child": 40, "capped": 1000, "awaited": 42, "run": 42, "told": 0}


def test_every_way_to_start_takes_it_and_a_run_that_is_joined_keeps_its_own(engine):
    async def twins():
        await engine.arun(note("d"), priority=4)
        await engine.astart(note("e"), priority=5)
        await engine.aensure(note("f"), key="f", priority=6)

    engine.run(note("a"), priority=1)
    engine.start(note("b"), priority=2)
    engine.ensure(note("c"), key="c", priority=3)
    engine.ensure(note("c"), key="c", priority=9)
    asyncio.run(twins())
    assert [run.priority for run in engine.runs()] == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("priority", ["high", 1.5, True, 1001, -1001])
def test_a_bad_priority_starts_nothing(engine, priority):
    with pytest.raises(Refused, match="a priority is a whole number from -1,000 to 1,000"):
        engine.start(note("a"), priority=priority)
    assert engine.runs() == []
