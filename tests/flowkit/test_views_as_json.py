"""Whatever the engine shows can be returned from a FastAPI route, however that is annotated."""

import math
from datetime import date
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from flowkit import Node, Observer, Outcome, action, confirm, flow, gather, prune, step, wait_for
from flowkit.testing import START
from tools.harness.processes import eventually


class Point(msgspec.Struct):
    x: int


class Invoice(pydantic.BaseModel):
    due: date
    note: str = ""


@action
async def draw() -> Point:
    step().stream("points", Point).write(Point(1))
    return Point(2)


@action
async def refuse() -> None:
    raise ValueError("no stock", b"\xff")


@flow
def order() -> Node[object]:
    return draw().then(gather(confirm("Ship it?"), wait_for("paid", None)))


def served(view, annotation=None):
    """Return the JSON of a view, once routes of each kind have agreed on it."""
    app, kind = FastAPI(), annotation or type(view)

    @app.get("/bare")
    def bare():
        return [view]

    @app.get("/typed")
    async def typed() -> list[kind]:
        return [view]

    @app.get("/any")
    def anything() -> Any:
        return [view]

    @app.get("/dict")
    def in_a_dict() -> dict:
        return {"view": view}

    with TestClient(app) as web:
        [[first], *others] = [web.get(path).json() for path in ("/bare", "/typed", "/any")]
        assert others == [[first], [first]]
        assert web.get("/dict").json() == {"view": first}
        assert web.get("/openapi.json").status_code == 200
    return first


@pytest.mark.slow
def test_runs_steps_questions_and_items(virtual):
    handle = virtual.start(order(), id="o-1", labels={"customer": "acme"})
    virtual.settle()
    assert served(handle.info()) == {
        "id": "o-1",
        "flow": "order",
        "status": "suspended",
        "reason": handle.info().reason,
        "priority": 0,
        "labels": {"customer": "acme"},
        "parent": None,
        "pool": "",
        "round": 0,
        "owner": None,
        "due_at": None,
        "deadline": None,
        "started_at": START,
        "updated_at": START,
        "failed_items": 0,
    }
    drawn, asking, _ = map(served, handle.steps())
    assert drawn == {
        "name": "draw",
        "action": "draw",
        "status": "completed",
        "started_at": START,
        "ended_at": START,
        "attempts": [{"number": 1, "started_at": START, "ended_at": START, "error": None}],
        "value": {"x": 2},
        "cached": False,
        "error": None,
        "wait": None,
        "progress": None,
    }
    assert (asking["wait"]["reason"], asking["wait"]["detail"]) == ("question", "Ship it?")
    [question] = virtual.questions()
    assert served(question).items() >= {"token": question.token, "prompt": "Ship it?", "run": "o-1"}.items()
    [item] = handle.stream("points", Point, wait=False)
    assert served(item).items() >= {"value": {"x": 1}, "offset": 1, "attempt": 1}.items()
    assert served(handle.poll())["status"] == "suspended"
    assert served(handle.adopt(dry_run=True))["repeats"] == []


def test_errors_and_reports(virtual):
    handle = virtual.start(refuse(), id="r")
    virtual.advance(1)
    error = {"name": "ValueError", "message": str(ValueError("no stock", b"\xff"))}
    assert served(handle.poll())["error"] == error
    assert served(handle.steps()[0])["error"].items() >= error.items()
    report = served(virtual.select(id="r").cancel())
    assert (report["reasons"], report["refusals"][0]["run"]) == ({"ended": 1}, "r")
    assert served(prune(virtual.journal, before=0, dry_run=True))["runs"] == 1
    assert served(virtual.select(id="r").erase())["erased"] == ["r"]


def test_stats_and_what_observers_hear(open_engine):
    class Listener(Observer):
        def run_ended(self, run):
            heard["run"] = run

        def attempt_ended(self, attempt):
            heard["attempt"] = attempt

    heard = {}
    open_engine(worker=False).start(order(), id="waits")
    engine = open_engine(observers=[Listener()])
    engine.start(refuse(), labels={"customer": "acme"})
    eventually(lambda: len(heard) == 2)
    assert served(heard["run"])["labels"] == {"customer": "acme"}
    assert served(heard["attempt"])["error"]["name"] == "ValueError"
    stats = served(engine.stats())
    assert (stats["runs"]["failed"], stats["oldest_pending"]["id"], len(stats["workers"])) == (1, "waits", 1)


@pytest.mark.parametrize(
    ("kind", "value", "shown"),
    [
        (Invoice, Invoice(due=date(2026, 3, 1)), {"due": "2026-03-01", "note": ""}),
        (dict[int, Point], {1: Point(2)}, {"1": {"x": 2}}),
        (float, math.nan, None),
        (bytes, b"\xff", "/w=="),
        (np.ndarray, np.array([1.5, math.inf]), [1.5, None]),
        (pd.DataFrame, pd.DataFrame({"at": pd.to_datetime(["2026-03-01"])}), [{"at": "2026-03-01T00:00:00"}]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_an_outcome_shows_any_result(virtual, kind, value, shown):
    @action(name="give")
    async def give() -> kind:
        return value

    virtual.run(give(), id="g")
    assert served(virtual.handle("g").poll(), Outcome[kind])["value"] == shown
