"""A list that grows from call to call is stored piece by piece, and no step or replay can tell."""

import copy
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

import msgspec
import pydantic
import pytest

from flowkit import PlanError, Stuck, action, wait_for
from flowkit.testing import TestEngine
from tests.support.running import calls


class Role(enum.Enum):
    USER = "user"
    TOOL = "tool"


@dataclass
class Plain:
    text: Any
    role: Role = Role.USER
    parts: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    text: Any


class Packed(msgspec.Struct):
    text: Any


class Model(pydantic.BaseModel):
    text: Any
    role: str = "user"
    day: date = date(2026, 1, 1)


class Named(NamedTuple):
    text: list[Any]


def set_text(items, value):
    if isinstance(first := items[1], dict):
        first["text"] = value
    elif isinstance(first, Named):
        first.text[0] = value
    else:
        first.text = value


KINDS = {
    list[Plain]: Plain,
    list[Slotted] | None: Slotted,
    Sequence[Packed]: Packed,
    list[Model]: lambda text: Model(text=text),
    list[Named]: lambda text: Named([text]),
    list[dict[str, Any]]: lambda text: {"text": text, "role": "user"},
    Any: lambda text: {"text": text},
}
CHANGES = [
    lambda items: None,
    lambda items: set_text(items, True),  # It was 1.
    lambda items: set_text(items, 1.0),
    lambda items: set_text(items, 0.0),
    lambda items: set_text(items, -0.0),
    lambda items: set_text(items, [[1], []]),
    lambda items: set_text(items, [[], [1]]),
    lambda items: set_text(items, {"a": 1, "b": 1}),
    lambda items: set_text(items, {"b": 1, "a": 1}),
    lambda items: items.append(copy.deepcopy(items[0])),
    lambda items: set_text(items, "text"),
    lambda items: items.__setitem__(0, copy.deepcopy(items[0])),
    lambda items: items.pop(2),
    lambda items: items.reverse(),
]


def conversation(annotation, make, changes):
    @action(name="think")
    async def think(before: int, items: annotation, same: annotation) -> str:
        return repr(items)

    @action(name="talk")
    async def talk() -> None:
        items = [make(number) for number in range(10)]
        for turn, change in enumerate(changes):
            for _ in range(2):
                items.append(make(len(items)))
                assert await think(turn // 3, items, items) == repr(items)
            change(items)
            assert await think(turn // 3, items, items) == repr(items)
        await wait_for("go", None)

    return talk()


@pytest.mark.parametrize("annotation", KINDS, ids=str)
@pytest.mark.slow
def test_steps_get_the_same_values_keys_and_digests_either_way(monkeypatch, annotation):
    def play():
        with TestEngine() as engine:
            handle = engine.start(conversation(annotation, KINDS[annotation], CHANGES), id="run")
            engine.settle()
            engine.signal("run", "go")
            handle.result()
            return [record.event for record in engine.journal.events(types=["flow.step.started"])]

    in_pieces = play()
    monkeypatch.setattr("flowkit.definition.contract.FEWEST_ITEMS", 1000)
    assert in_pieces == play()


def test_a_replay_stops_if_an_early_item_has_changed():
    def change(items):
        calls.append("pass")
        set_text(items, len(calls))

    with TestEngine() as engine:
        handle = engine.start(conversation(list[Plain], Plain, [change]), id="run")
        engine.settle()
        engine.signal("run", "go")
        with pytest.raises(Stuck):
            handle.result()


@pytest.mark.parametrize("spoil", [lambda items: items[0].parts.append(items), lambda items: items.append(7)])
def test_a_list_that_no_longer_fits_is_refused(spoil):
    with TestEngine() as engine, pytest.raises(PlanError, match="cannot be stored"):
        engine.run(conversation(list[Plain], Plain, [spoil]))


def test_a_replay_reads_each_item_a_few_times_however_long_the_list():
    class Counted(msgspec.Struct):
        text: str

        def __post_init__(self):
            calls.append("made")

    @action
    async def think(items: list[Counted]) -> Counted:
        return Counted("more")

    @action
    async def talk() -> None:
        items = []
        for _ in range(100):
            items.append(await think(items))
        await wait_for("go", None)

    with TestEngine() as engine:
        handle = engine.start(talk(), id="run")
        engine.settle()
        calls.clear()
        engine.signal("run", "go")
        handle.result()
    assert 100 <= len(calls) <= 500


def test_items_that_need_their_exact_form_arrive_as_they_were():
    @action
    async def kinds(items: list[float]) -> list[str]:
        return list(map(repr, items))

    @action
    async def talk() -> None:
        items = [0.5] * 10
        for item in (1.5, float("inf"), 2.5, -0.0):
            items.append(item)
            assert await kinds(items) == list(map(repr, items))

    with TestEngine() as engine:
        engine.run(talk())
