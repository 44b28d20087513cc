"""Each kind of wait parks in one process, which is then killed, and finishes in another."""

import signal
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import pytest

from flowkit import (
    Checked,
    Deferred,
    Engine,
    ExternalJob,
    Node,
    Poll,
    Queue,
    RetryPolicy,
    action,
    ask,
    ask_json,
    confirm,
    flow,
    park,
    receive,
    select,
    sleep,
    step,
    wait_for,
)
from flowkit.waits.external_job import Exited, Running
from journal import ManualClock
from tests.support.running import lines_of, parked, write_line
from tools.harness.processes import eventually, python

START = 1_800_000_000_000
WEEK = timedelta(days=7)


class Address(msgspec.Struct):
    city: str


@flow
def approval() -> Node[str]:
    return wait_for("approved", str)


@action(retry=RetryPolicy(initial=WEEK, max_delay=WEEK))
def flaky() -> int:
    if step().attempt == 1:
        raise ConnectionError
    return step().attempt


@action
def is_second(attempt: int) -> Checked[int]:
    return Checked(attempt == 2, attempt)


shipped = Deferred("shipped", str)
labels = Queue("labels", str, str)
second_look = Poll("second_look", is_second, interval=WEEK, max_attempts=2)
render = ExternalJob(
    "render", payload=str, handle=str, success=str, probe_every=WEEK, probe_max=WEEK, timeout=2 * WEEK
)


def renderer(status):
    return render.implement(
        start=lambda scene, key: f"{scene} by {type(status).__name__}",
        status=lambda handle, key: status,
        collect=lambda handle, key, exited: handle,
        cancel=lambda handle, key: None,
    )


WAITS = {
    "backoff": flaky,
    "deferred": shipped.wait,
    "queue": lambda: labels.process("parcel"),
    "poll": second_look,
    "job": lambda: render("scene"),
    "sleep": lambda: sleep(WEEK),
    "sleep_until": lambda: sleep(until=datetime.fromtimestamp(START / 1000, UTC) + WEEK),
    "wait_for": lambda: wait_for("paid", int),
    "receive": lambda: receive("inbox", str),
    "park": lambda: park("needs a look"),
    "ask": lambda: ask("Name?"),
    "confirm": lambda: confirm("Go?"),
    "select": lambda: select("Colour?", ["red", "blue"]),
    "ask_json": lambda: ask_json("Where?", Address).map(lambda address: address.city),
    "child": lambda: approval.child(),
}


@action
def mark(trace: str, line: str, value: Any = None) -> Any:
    write_line(trace, line)
    return value


@flow
def in_a_plan(trace: str, kind: str) -> Node[Any]:
    return mark(trace, "before").then(mark(trace, "after", WAITS[kind]().output))


@action
async def in_async_code(trace: str, kind: str) -> Any:
    await mark(trace, "before")
    return await mark(trace, "after", await WAITS[kind]())


@action
def in_sync_code(trace: str, kind: str) -> Any:
    mark(trace, "before").run()
    return mark(trace, "after", WAITS[kind]().run()).run()


def park_them_all(location, folder, where):
    with Engine(location, clock=ManualClock(START), implementations=renderer(Running())) as engine:
        for kind in WAITS:
            parked(engine.start(globals()[where](f"{folder}/{kind}", kind), id=kind))
        eventually(lambda: all(run.status == "suspended" or run.pool for run in engine.runs()))
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("where", [in_a_plan, in_async_code, in_sync_code], ids=lambda where: where.name)
@pytest.mark.slow
def test_every_wait_outlives_the_process_that_began_it(where, location, tmp_path, open_engine):
    source = f"import sys, {__name__} as tests; tests.park_them_all(*sys.argv[1:])"
    with python(source, location, tmp_path, where.name) as first:
        assert first.wait() == -signal.SIGKILL
    clock = ManualClock(START)
    outside = open_engine(worker=False, clock=clock)
    assert {run.status for run in outside.runs() if not run.pool} == {"suspended"}

    clock.advance(WEEK)
    outside.signal("wait_for", "paid", 500)
    outside.send("receive", "inbox", "hello")
    outside.handle("park").resume()
    outside.signal(outside.runs(flow="approval")[0].id, "approved", "by ops")
    shipped.succeed(outside, shipped.token_for(where.name, "deferred"), "by sea")
    answers = {"ask": "Rei", "confirm": False, "select": "blue", "ask_json": {"city": "Oslo"}}
    for question in outside.questions():
        outside.answer(question.token, answers[question.run])

    code = [labels.worker(lambda text: text.upper()), *renderer(Exited(0))]
    worker = open_engine(flows=[where, approval, second_look, render], implementations=code, clock=clock)
    assert {kind: worker.handle(kind).result() for kind in WAITS} == {
        "sleep": None,
        "sleep_until": None,
        "wait_for": 500,
        "receive": "hello",
        "park": None,
        "backoff": 2,
        "deferred": "by sea",
        "queue": "PARCEL",
        "poll": 2,
        "job": "scene by Running",
        "ask": "Rei",
        "confirm": False,
        "select": "blue",
        "ask_json": "Oslo",
        "child": "by ops",
    }
    assert all(lines_of(tmp_path / kind) == ["before", "after"] for kind in WAITS)
