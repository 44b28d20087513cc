import asyncio
from datetime import timedelta

import pytest

from flowkit import Node, PlanError, RetryPolicy, StepTimeout, Stuck, action, confirm, flow, sleep, step
from flowkit.engine.runtime.loop import EngineLoop
from flowkit.testing import START, TestEngine
from journal import Journal, ManualClock
from tools.harness.processes import PATIENCE, eventually


@action
async def build(version: str) -> str:
    return f"build {version}"


@action(tier="irreversible", idempotency_key=lambda artifact: artifact)
def deploy(artifact: str) -> str:
    raise AssertionError("the real thing ran")


@flow
def release(version: str) -> Node[str]:
    built = build(version)
    return built.then(sleep(timedelta(days=7))).then(deploy(built.output))


def test_an_irreversible_action_without_a_fake_is_refused_before_anything_runs():
    with TestEngine() as engine:
        with pytest.raises(PlanError, match=r"fakes=\{deploy"):
            engine.run(release("1"))
        assert engine.runs() == []


def test_waiting_for_a_result_skips_to_each_timer():
    with TestEngine(fakes={deploy: str.upper}) as engine:
        assert engine.run(release("1")) == "BUILD 1"
        assert engine.clock.now() == START + 7 * 86_400_000


def test_advance_stops_at_each_backoff_on_the_way():
    times = []

    @action(retry=RetryPolicy(initial=10, factor=10, max_delay=10_000))
    async def flaky() -> None:
        times.append((engine.clock.now() - START) // 1000)
        raise OSError(step().attempt)

    with TestEngine() as engine:
        engine.start(flaky())
        engine.advance(1109)
        assert times == [0, 10, 110]
        engine.advance(1)
        assert times == [0, 10, 110, 1110]


def test_a_hung_step_meets_its_timeout_in_virtual_time():
    @action(timeout=3600)
    async def hang() -> None:
        await asyncio.Event().wait()

    with TestEngine(hang_after=0.01) as engine, pytest.raises(StepTimeout):
        engine.run(hang())


def test_a_run_that_needs_the_test_to_act_says_so_and_does_not_hang():
    @flow
    def asking() -> Node[bool]:
        return confirm("Go?")

    with TestEngine() as engine, pytest.raises(Stuck, match="question"):
        engine.run(asking())


def test_a_crash_after_a_named_step_does_not_repeat_it():
    builds = []
    with TestEngine(
        fakes={build: lambda v: builds.append(v) or v, deploy: str}, crash_after="build"
    ) as engine:
        handle = engine.start(release("1"))
        assert (handle.result(), engine.crashed, builds) == ("1", True, ["1"])
        assert len({r.event.worker for r in engine.journal.events(types=["flow.claimed"])}) == 2


def test_a_worker_that_crashes_before_its_opener_has_woken_is_replaced(monkeypatch):
    real_call = EngineLoop.call

    def wakes_late(loop, work):
        result = real_call(loop, work)
        eventually(lambda: engine.crashed)
        return result

    with Journal(":memory:", clock=ManualClock(START)) as journal:
        with TestEngine(journal, worker=False) as web:
            web.start(build("1"), id="r")
        engine = TestEngine(journal, flows=[build], crash_at=2)
        monkeypatch.setattr(EngineLoop, "call", wakes_late)
        with engine:
            assert engine.handle("r").result(PATIENCE) == "build 1"


def test_crashing_at_every_commit_reaches_the_same_result():
    crashes = []
    for engine in TestEngine.crashing_at_every_commit(fakes={deploy: str.upper}):
        assert engine.run(release("1")) == "BUILD 1"
        crashes.append(engine.crashed)
    assert crashes == [True] * (len(crashes) - 1) + [False]
    assert len(crashes) > 5
