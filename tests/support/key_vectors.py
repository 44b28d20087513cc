"""Plans whose keys are pinned. Run this file to print them: no release may change what it prints."""

import datetime
import enum
import functools
import json
import math
import operator
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Generic, Literal, NamedTuple, Optional, TypedDict, TypeVar

import msgspec

from flowkit import (
    Effects,
    Files,
    Graph,
    Node,
    Secret,
    action,
    capture,
    compute,
    confirm,
    done,
    each,
    fail,
    first_success,
    flow,
    gather,
    quorum,
    race,
    sleep,
    step,
)
from flowkit.testing import TestEngine
from flowkit.workspace import CacheEnvironment

T = TypeVar("T")

STOP_WORDS = frozenset({"a", "an", "the", "of", "and"})
WORD = re.compile(r"\w+", re.IGNORECASE)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Point(NamedTuple):
    x: float
    y: float


class Options(TypedDict, total=False):
    depth: int


class Page(msgspec.Struct):
    url: str
    links: "list[Page]" = []


@dataclass
class Box(Generic[T]):
    content: T
    size: Size | None = None


@action
async def echo(text: str) -> str:
    return text


@action(
    version=3,
    tier="irreversible",
    capabilities=["net:get:**", "fs:read:**"],
    effects=Effects(reads=["b", "a"]),
)
async def typed(
    tags: set[str],
    when: datetime.datetime,
    span: datetime.timedelta,
    id: uuid.UUID,
    price: Decimal,
    path: PurePosixPath,
    box: Box[Point],
    options: Options,
    mode: Literal["b", "a"],
    data: Annotated[bytes, "raw"],
    token: Secret,
    table: dict[str, Optional[int]],  # noqa: UP045 (it must give the key of `int | None`)
) -> Sequence[Page | Box[int]]: ...


@action(cache=True, files=Files(reads=["src/**"]))
async def reads_files() -> None: ...


@action(cache=True)
async def own_key(tags: set[str]) -> str:
    return step().idempotency_key


@action(cache=True, idempotency_key=lambda order: {"order": order, "é": [1.0, None]})
async def object_key(order: int) -> str:
    return step().idempotency_key


@flow(version="2")
def inner(text: str) -> Node[str]:
    return echo(text)


@flow(idempotency_key=lambda text: f"key {text}")
def keyed(text: str) -> Node[str]:
    return inner.detached(text)


def much_syntax(text: str, *rest: str, width: int = 8, **named: object) -> object:
    """Neither this nor the annotations count."""
    words = [word for word in WORD.findall(text) if word not in STOP_WORDS]
    try:
        match words:
            case [first, *others] if (count := len(others)) > 1:
                return f"{first!r:>{width}} and {count=} more, {{é}}\n" f"{math.pi:.2f}"  # fmt: skip
            case {"key": None, **more} | Point(x=more):
                return lambda: more
    except ValueError as error:
        raise KeyError from error
    with open(text) as file:  # noqa: PTH123
        return {**named, "all": (b"\x00", 1e-7, 2j, ..., -(1 << 70), file, rest[1:-1:2], {*words})}


def scaled(factor):
    return lambda text: [letter * factor for letter in text]


def plans():
    text = echo("x")
    return {
        "step": text,
        "text": echo("é \U0001f600 \n"),
        "types": typed(
            {"c", "a", "b", "e", "d"},
            datetime.datetime(2026, 1, 2, 3, 4, 5, 6, tzinfo=datetime.UTC),
            datetime.timedelta(days=1, microseconds=5),
            uuid.UUID(int=7),
            Decimal("1.10"),
            PurePosixPath("a/b"),
            Box(Point(0.1, -2.0), Size.LARGE),
            {"depth": 2},
            "a",
            b"\xff",
            Secret.env("TOKEN"),
            {"z": None, "a": 1 << 60},
        ),
        "files": reads_files(),
        "reference": echo(text.output[0].field),
        "twins": gather(echo("x"), echo("x")),
        "then": text.then(sleep(5)).then(echo("y")),
        "branch": confirm("Go?").branch(bool, then=echo("y"), otherwise=fail(KeyError("no"))),
        "catch": text.catch((OSError, KeyError), lambda error: echo(error.args[0])),
        "joins": race(text, first_success(echo("y"), quorum(1, a=echo("z")))),
        "each": each(["a", "b"], echo, errors="collect"),
        "flows": gather(inner("x"), inner.child("x")).then(inner.to("x")),
        "undo": text.undo(echo),
        "syntax": text.map(much_syntax),
        "closure": text.map(scaled(2.5)),
        "classes": text.map(lambda url: Box(Page(url), Size.SMALL)),
        "library": gather([text.map(each) for each in (len, str.upper, json.dumps, "-".join, math.sqrt)]),
        "partial": text.map(functools.partial(much_syntax, width=2)).map(operator.itemgetter("all")),
        "arguments": compute(sorted, done(STOP_WORDS).output, key=lambda word: word[::-1]),
        "captured": text.map(capture({"model": "v2"}, lambda text: text)),
    }


def vectors():
    graphs = {name: Graph.build(node) for name, node in plans().items()}
    found = {
        name: [graph.digest, *(vertex.key for vertex in graph.nodes if vertex.is_recorded)]
        for name, graph in graphs.items()
    }
    with TestEngine(
        ids="derived", cache_environment=CacheEnvironment(layers=["a"], capabilities={"b": ["c"]})
    ) as engine:
        found["a step's own key"] = [engine.run(own_key({"c", "a", "b"}))]
        found["an object key"] = [engine.run(object_key(7), id="named")]
        found["a child's id"] = [engine.run(keyed("é"))]
        engine.ensure(inner("x"), key="é").result()
        found["run ids"] = sorted(run.id for run in engine.runs())
        found["cache entries"] = [record.stream for record in engine.journal.events(stream_prefix="cache/")]
    return found


if __name__ == "__main__":
    print(json.dumps(vectors(), indent=2))
