"""Observers hear what their own engine has committed, once, and can harm no run."""

import asyncio
import threading
from contextvars import Context, ContextVar

import pytest

from flowkit import (
    DeclarationError,
    Engine,
    Node,
    Observer,
    RetryPolicy,
    Secret,
    Stuck,
    action,
    fail,
    flow,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import DeadlineExceeded
from flowkit.extending import Instrumentation
from flowkit.testing import TestEngine
from tests.support.running import events_of, note, parked
from tools.harness.processes import PATIENCE, eventually

tenant = ContextVar("tenant", default="nobody")


class Recorder(Observer):
    def __init__(self):
        self.heard = []
        self.reports = []

    def _note(self, report, *line):
        self.reports.append(report)
        self.heard.append(line)

    def run_started(self, run):
        self._note(run, "started", run.flow)

    def run_parked(self, run):
        self._note(run, "parked", run.flow, run.reason)

    def run_stuck(self, run):
        self._note(run, "stuck", run.flow, run.reason)

    def run_ended(self, run):
        self._note(run, run.status, run.flow)

    def attempt_ended(self, attempt):
        self._note(attempt, attempt.status, attempt.action, attempt.number)


@pytest.fixture
def recorder():
    return Recorder()


@action(retry=RetryPolicy(initial=1, max_attempts=2))
def flaky() -> str:
    if step().attempt == 1:
        raise ConnectionError("refused")
    return "up"


@flow
def errand() -> Node[str]:
    return note("errand")


@action
async def journey() -> str:
    await flaky()
    await sleep(86_400)
    return await errand.child()


def test_a_run_is_heard_in_order_and_its_replays_repeat_nothing(recorder, private_location):
    with TestEngine(private_location, observers=[recorder]) as engine:
        engine.run(journey(), id="one")
        engine.run(journey(), id="one")
    heard = [line for line in recorder.heard if line != ("parked", "journey", "child")]
    assert heard == [
        ("started", "journey"),
        ("retrying", "flaky", 1),
        ("completed", "flaky", 2),
        ("parked", "journey", "timer"),
        ("completed", "sleep", 1),
        ("started", "errand"),
        ("completed", "note", 1),
        ("completed", "errand"),
        ("completed", "errand", 1),
        ("completed", "journey", 1),
        ("completed", "journey"),
    ]
    retrying, *_, whole, ended = recorder.reports[1:]
    assert str(retrying.error) == "ConnectionError: refused"
    assert whole.resumed
    assert whole.ended_at - whole.started_at == ended.at - ended.started_at > 86_400_000


def test_whichever_commit_is_lost_only_what_the_journal_holds_is_heard_and_once(recorder):
    for engine in TestEngine.crashing_at_every_commit(observers=[recorder]):
        recorder.heard.clear()
        engine.run(journey())
        engine.settle()
        facts = [line for line in recorder.heard if line[0] != "parked"]
        assert len(facts) == len(set(facts))
        kinds = ("started", "completed", "step.completed", "step.failed")
        assert len(facts) == sum(len(events_of(engine, kind)) for kind in kinds)


def test_a_result_that_cannot_be_stored_is_heard_as_a_failure(recorder):
    @action
    def wrong() -> int:
        return "one"

    with TestEngine(observers=[recorder]) as engine, pytest.raises(Exception, match="cannot be stored"):
        engine.run(wrong())
    assert recorder.heard[1:] == [("failed", "wrong", 1), ("failed", "wrong")]


@flow
def waits() -> Node[str]:
    return wait_for("go", str)


@flow
def waits_with_an_undo() -> Node[str]:
    return note("do").undo(note("undo")).then(wait_for("go", str))


def test_a_cancel_of_a_parked_run_is_heard_by_whoever_ends_it(open_engine):
    at_worker, at_client = Recorder(), Recorder()
    worker = open_engine(observers=[at_worker])
    client = open_engine(observers=[at_client], worker=False)
    plain, other, undone = (parked(worker.start(each())) for each in (waits, waits, waits_with_an_undo))
    client.handle(plain.id).cancel()
    asyncio.run(client.handle(other.id).acancel())
    client.handle(undone.id).cancel()
    parked(undone, "cancelled")
    worker.close()
    client.close()
    assert at_client.heard == [("cancelled", "waits")] * 2
    assert [line for line in at_worker.heard if line[0] == "cancelled"] == [
        ("cancelled", "waits_with_an_undo")
    ]


def test_the_deadline_of_a_parked_run_is_heard_by_a_worker(recorder):
    with TestEngine(observers=[recorder]) as engine, pytest.raises(DeadlineExceeded):
        engine.run(waits(), deadline=3600)
    assert recorder.heard[1:] == [("parked", "waits", "signal"), ("failed", "waits")]
    assert recorder.reports[-1].error.name == "DeadlineExceeded"


@pytest.mark.slow
def test_a_step_in_doubt_is_heard_as_stuck(recorder):
    @action(tier="irreversible", timeout=1)
    def charge() -> None:
        released.wait(PATIENCE)

    released = threading.Event()
    with TestEngine(observers=[recorder], fakes={charge: charge.fn}) as engine:
        with pytest.raises(Stuck):
            engine.run(charge())
        released.set()
    [stuck] = [each for each in recorder.reports if each.status == "in_doubt"]
    assert ("stuck", "charge", "in_doubt") in recorder.heard
    assert "charge is irreversible, and in doubt" in stuck.detail


def test_a_failure_that_parks_a_run_is_heard_as_stuck(recorder):
    @flow(suspend_on_failure=True)
    def careful() -> Node[None]:
        return fail(ValueError("no stock"))

    with TestEngine(observers=[recorder]) as engine, pytest.raises(Stuck):
        engine.run(careful())
    assert recorder.heard[-1] == ("stuck", "careful", "failure")
    assert recorder.reports[-1].error.message == "no stock"


def test_a_changed_plan_is_heard_once_however_many_workers_try_it(open_engine, recorder):
    @flow(name="waits")
    def changed() -> Node[str]:
        return note("new").then(wait_for("go", str))

    @flow(name="waits")
    def original() -> Node[str]:
        return wait_for("go", str)

    first = open_engine()
    id = parked(first.start(original())).id
    first.close()
    for parks in (2, 3):
        engine = open_engine(flows=[changed], observers=[recorder])
        engine.signal(id, "go", "yes")
        eventually(lambda: len(events_of(engine, "parked")) == parks)  # noqa: B023
        engine.close()
    assert recorder.heard == [("stuck", "waits", "plan_changed")]


class Broken(Instrumentation):
    def _raise(self, *_):
        raise SystemExit(f"cannot reach {Secret.env('PAGER_KEY').reveal()}")

    run_started = run_ended = attempt_ended = save_context = restore_context = enter_attempt = _raise


def test_an_observer_that_raises_harms_no_run_and_no_other_observer(recorder, caplog, monkeypatch):
    monkeypatch.setenv("PAGER_KEY", "pk-51c0de77a9b3e402")
    with Engine(":memory:", observers=[Broken(), recorder]) as engine:
        assert engine.run(errand()) == "errand"
    assert recorder.heard[-1] == ("completed", "errand")
    assert caplog.text.count("an observer failed") == 6
    assert "<secret PAGER_KEY>" in caplog.text
    assert "pk-51c0" not in caplog.text


class Hanging(Recorder):
    def __init__(self):
        super().__init__()
        self.released = threading.Event()

    def run_started(self, run):
        self.released.wait(PATIENCE)


def test_a_slow_observer_holds_up_no_run_and_no_other_observer(open_engine, recorder):
    slow = Hanging()
    engine = open_engine(observers=[slow, recorder])
    assert [engine.run(errand()) for _ in range(3)] == ["errand"] * 3
    eventually(lambda: len(recorder.heard) == 9)
    assert slow.heard == []
    slow.released.set()
    engine.close()
    assert slow.heard == [("completed", "note", 1), ("completed", "errand")] * 3


def test_an_observer_that_hangs_has_a_bounded_backlog_and_does_not_hold_up_closing(caplog, monkeypatch):
    monkeypatch.setattr("flowkit.engine.observing.thread.MAX_BACKLOG", 4)
    slow = Hanging()
    with Engine(":memory:", observers=[slow], grace=0) as engine:
        for _ in range(5):
            engine.run(errand())
    slow.released.set()
    assert caplog.text.count("misses reports") == 1
    assert "had heard every report observer='Hanging' reports=4" in caplog.text


def test_an_async_observer_sees_the_run_s_variables_and_may_start_a_run_while_the_engine_closes(location):
    class Alerts(Observer):
        async def run_ended(self, run):
            if run.flow == "errand":
                await engine.astart(note(tenant.get()), id="alert")
                started.append(engine.handle("alert").info().flow)

    async def main():
        tenant.set("acme")
        async with engine:
            await engine.arun(errand())

    started = []
    engine = Engine(location, observers=[Alerts()], propagate=[tenant])
    Context().run(asyncio.run, main())
    assert started == ["note"]


@pytest.mark.parametrize("headers", [{"n": 1}, {"long": "x" * 9000}, {"bad": "\ud800"}, None])
def test_headers_that_cannot_be_stored_are_left_out(headers, caplog):
    class Careless(Instrumentation):
        def save_context(self, run, flow):
            return headers

    with Engine(":memory:", observers=[Careless()]) as engine:
        assert engine.run(errand()) == "errand"
        assert events_of(engine, "started")[0].headers == {}
    assert "Careless.save_context" in caplog.text


def test_a_mistaken_observer_is_refused():
    class Misspelt(Observer):
        def on_run_ended(self, run):
            pass

    class Awaiting(Instrumentation):
        async def enter_attempt(self, attempt):
            pass

    for observers, message in (
        ([Recorder], "instances of Observer"),
        ([print], "instances of Observer"),
        (Recorder(), r"write \[...\] around"),
        ([Misspelt()], "Misspelt would hear nothing: give it one of run_started"),
        ([Awaiting()], "drop its `async`"),
    ):
        with pytest.raises(DeclarationError, match=message):
            Engine(":memory:", observers=observers)


def test_runs_that_a_selection_cancels_are_heard_of(open_engine, recorder):
    @action
    async def waits() -> None:
        await wait_for("go")

    engine = open_engine(observers=[recorder])
    for _ in range(2):
        parked(engine.start(waits()))
    engine.select(status="suspended").cancel(dry_run=True)
    engine.select(status="suspended").cancel()
    engine.close()
    assert [line for line in recorder.heard if line[0] == "cancelled"] == [("cancelled", "waits")] * 2
