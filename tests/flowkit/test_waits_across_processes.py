"""Each kind of wait parks in one process, which is then killed, and finishes in another."""

import signal
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import pytest

from flowkit import Engine, Node, action, ask, ask_json, confirm, flow, park, receive, select, sleep, wait_for
from journal import ManualClock
from tests.flowkit.running import lines_of, parked, write_line
from tests.processes import python

START = 1_800_000_000_000
WEEK = timedelta(days=7)


class Address(msgspec.Struct):
    city: str


@flow
def approval() -> Node[str]:
    return wait_for("approved", str)


WAITS = {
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
    with Engine(location, clock=ManualClock(START)) as engine:
        for kind in WAITS:
            parked(engine.start(globals()[where](f"{folder}/{kind}", kind), id=kind))
        parked(engine.handle(engine.runs(flow=approval)[0].id))
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("where", [in_a_plan, in_async_code, in_sync_code], ids=lambda where: where.name)
def test_every_wait_outlives_the_process_that_began_it(where, location, tmp_path, open_engine):
    source = f"import sys, {__name__} as tests; tests.park_them_all(*sys.argv[1:])"
    with python(source, location, tmp_path, where.name) as first:
        assert first.wait() == -signal.SIGKILL
    clock = ManualClock(START)
    outside = open_engine(worker=False, clock=clock)
    assert {run.status for run in outside.runs()} == {"suspended"}

    clock.advance(WEEK)
    outside.signal("wait_for", "paid", 500)
    outside.send("receive", "inbox", "hello")
    outside.handle("park").resume()
    outside.signal(outside.runs(flow="approval")[0].id, "approved", "by ops")
    answers = {"ask": "Rei", "confirm": False, "select": "blue", "ask_json": {"city": "Oslo"}}
    for question in outside.questions():
        outside.answer(question.token, answers[question.run])

    worker = open_engine(flows=[where, approval], clock=clock)
    assert {kind: worker.handle(kind).result() for kind in WAITS} == {
        **{"sleep": None, "sleep_until": None, "wait_for": 500, "receive": "hello", "park": None},
        **{"ask": "Rei", "confirm": False, "select": "blue", "ask_json": "Oslo", "child": "by ops"},
    }
    assert all(lines_of(tmp_path / kind) == ["before", "after"] for kind in WAITS)
