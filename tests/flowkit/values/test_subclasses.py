"""A value that only equals plain data, as a `Counter` or a `StrEnum` does, arrives as what it is."""

import enum
import re
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from flowkit import Action, Node, PlanError, action, done, flow, gather, receive, select, step, wait_for
from flowkit.testing import TestEngine
from tests.support.round_trips import as_seen
from tests.support.running import parked


class Status(str, enum.Enum):  # noqa: UP042 - its text is not its value.
    OK = "ok"


class Point(NamedTuple):
    x: int
    y: int


class Page(list):
    def __init__(self, items, *, cursor):
        super().__init__(items)
        self.cursor = cursor

    def __repr__(self):
        return f"Page({list(self)}, {self.cursor})"


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self

    def __repr__(self):
        return f"Attributes({self.a})"


@dataclass
class Tally:
    counts: dict[str, int]


class Reply(msgspec.Struct):
    status: str


class Row(TypedDict):
    a: int
    b: int


class Report(BaseModel, use_enum_values=True):
    status: Status = Status.OK
    rows: list[Row] = []
    notes: dict[str, Any] = {}
    rule: re.Pattern | None = None
    totals: defaultdict[str, int] | None = None


def report(**fields):
    return Report().model_copy(update=fields)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((kind, Counter("aab")) for kind in (dict, dict[str, int], Mapping[str, int], Any, Any | None)),
        (dict[int, list[Path]], defaultdict(list, {1: [Path("a")]})),
        (dict[str, Any], OrderedDict(b=1, a=Counter("a"))),
        (Row, OrderedDict(b=1, a=2)),
        (Tally, Tally(Counter("a"))),
        (dict, Attributes(a=1)),
        *((kind, Page([1], cursor="next")) for kind in (list[int], Sequence[int], Any)),
        *((kind, Point(1, 2)) for kind in (tuple[int, int], tuple[int, ...], Sequence[int], Point)),
        *((kind, Status.OK) for kind in (str, str | None, Literal["ok"], Status, Any)),
        *((kind, {Status.OK: [Status.OK, "ok"]}) for kind in (dict[str, list[str]], dict[str, Any], Any)),
        *((kind, HTTPStatus.OK) for kind in (int, float, Any)),
        (tuple[Status, str], (Status.OK, Status.OK)),
        (Reply, Reply(Status.OK)),
        (Report, Report()),
        (Report, Report(status="ok", notes={"status": Status.OK, "words": Counter("a")})),
        (Report, Report(status="ok", rule=re.compile("a", re.IGNORECASE))),
        (
            Report,
            Report(status="ok", rows=[], notes={}, rule=None, totals=None).model_copy(
                update={"rows": [{"b": 1, "a": 2}]}
            ),
        ),
        *((kind, {"$exact": 1, "$any": True}) for kind in (Any, dict[str, Any], dict[str, Any] | Path)),
        (Any, ["$exact", 1]),
    ],
)
def test_it_arrives_as_it_was(kind, value):
    assert [(type(seen), repr(seen)) for seen in as_seen(kind, value)] == [(type(value), repr(value))] * 3


@pytest.mark.parametrize(
    "factory", [None, int, lambda: 5, lambda: {"seen": []}, lambda: defaultdict(set), lambda: float("inf")]
)
def test_a_defaultdict_keeps_its_factory(factory):
    for seen in as_seen(dict[str, Any], defaultdict(factory, a=1)):
        assert repr(seen.default_factory and seen["b"]) == repr(factory and factory())


def test_each_default_is_a_new_one():
    for seen in as_seen(dict[str, list[int]], defaultdict(lambda: [0])):
        seen["a"].append(1)
        assert seen["b"] == [0]


def test_so_does_one_in_a_model():
    for seen in as_seen(Report, report(totals=defaultdict(lambda: 5))):
        assert seen.totals["a"] == 5


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (dict, defaultdict(iter(range(9)).__next__), r"defaultdict at `\$`.*pass dict\(value\)"),
        (Any, {"a": defaultdict(lambda: threading.get_ident() + 1)}, r"pass dict\(value\)"),
        (list[int], Page([], cursor=threading.Lock()), r"pass list\(value\)"),
        (dict[str, str], Counter("a"), "Expected `str`"),
        (Literal["failed"], Status.OK, "Invalid enum value"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_a_fix(kind, value, said):
    with pytest.raises(PlanError, match=said):
        Action.declare("take", payload={"value": kind})(value)


@pytest.mark.parametrize(("kind", "made"), [(Any, list), (list[float], list), (tuple[float, float], tuple)])
def test_what_gather_gives_is_whichever_is_declared(virtual, kind, made):
    @flow
    def both() -> Node[kind]:
        return gather(done(1.5), done(float("inf")))

    assert repr(virtual.run(both())) == repr(made([1.5, float("inf")]))


@pytest.mark.parametrize(
    ("kind", "value", "plain"),
    [(str, Status.OK, "ok"), (Any, [HTTPStatus.OK], [200]), (tuple[int, int], Point(1, 2), (1, 2))],
)
def test_a_step_has_the_key_that_it_had_when_the_value_became_plain(kind, value, plain):
    @action(name="own_key")
    def own_key(given: kind) -> str:
        return step().idempotency_key

    def key_with(given):
        with TestEngine() as engine:
            return engine.run(flow(lambda: done(0).then(own_key(given)), name="job")(), id="run")

    assert key_with(value) == key_with(plain)


def test_a_wait_takes_an_enum_for_its_text(virtual):
    @action
    async def listen() -> list[object]:
        return [await wait_for(Status.OK), await receive(Status.OK), await select(Status.OK, [Status.OK])]

    handle = parked(virtual.start(listen()))
    virtual.signal(handle.id, "ok", 1)
    virtual.send(parked(handle).id, "ok", 2)
    virtual.answer(virtual.questions(run=parked(handle).id)[0].token, "ok")
    assert repr(handle.result()) == "[1, 2, 'ok']"
