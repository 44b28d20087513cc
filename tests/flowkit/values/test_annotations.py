"""Typed dicts, aliases and deferred annotations, as each version of Python writes them."""

import math
import re
import sys
import typing
from datetime import datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Generic, NotRequired, Required, TypeVar
from zoneinfo import ZoneInfo

import pydantic
import pytest
from typing_extensions import ReadOnly, TypeAliasType, TypedDict

from flowkit import Action, DeclarationError, PlanError, action, wait_for
from tests.support.round_trips import as_seen
from tests.support.running import parked
from tools.harness.processes import output_of

T = TypeVar("T")


class Note(typing.TypedDict):
    text: str
    author: NotRequired[str]


class Entry(TypedDict, Generic[T], total=False):
    key: "Required[ReadOnly[T]]"
    size: Annotated[NotRequired[float], "bytes"]
    within: "list[Entry[T]]"


Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))
Json = TypeAliasType("Json", "float | str | list[Json] | dict[str, Json]")
Nested = TypeAliasType("Nested", "T | list[Nested[T]]", type_params=(T,))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Note, {"text": "a"}),
        (list[Note | Entry[int]], [{"key": 1}, {"text": "a", "author": "rei"}]),
        (Entry[str], {"key": "a", "size": math.inf, "undeclared": [1]}),
        (Entry[Path], {"key": Path("a"), "within": [{"key": Path("b")}]}),
        (Pair[int], (1, 2)),
        (list[Pair[Path]], [(Path("a"), Path("b"))]),
        (Json, {"a": [1.5, {"b": "c"}]}),
        (Json, [[math.inf]]),
        (Nested[Path], [Path("a"), [[Path("b")]]]),
    ],
)
def test_a_value_of_the_type_is_stored(kind, value):
    assert as_seen(kind, value) == [value] * 3


@pytest.mark.parametrize(
    ("kind", "value"), [(Entry[Path], {}), (Pair[int], (1, "2")), (Nested[int], [["a"]])]
)
def test_a_value_of_another_type_is_refused(kind, value):
    with pytest.raises(PlanError, match="cannot be stored"):
        Action.declare("take", payload={"value": kind})(value)


# These are syntax errors or name errors in an older Python, so they are defined only where they can run.
if sys.version_info >= (3, 12):

    def test_the_type_statement():
        source = """
            from pathlib import Path
            from tests.support.round_trips import as_seen

            type Json = None | float | str | list[Json] | dict[str, Json]
            type Tree[T] = T | list[Tree[T]]
            type Swapped[K, V] = dict[V, K]

            cases = [
                (Json, {"a": [1.5, None]}), (Json, [float("inf")]), (Tree[int], [1, [2]]),
                (Tree[Path], [[Path("a")]]), (Swapped[Path, int], {1: Path("a")}),
            ]
            print(all(as_seen(kind, value) == [value] * 3 for kind, value in cases))
        """
        assert output_of(source) == "True"


if sys.version_info >= (3, 14):

    def test_an_annotation_may_name_a_class_that_is_defined_later():
        source = """
            from dataclasses import dataclass
            from flowkit import Engine, Node, action, flow

            def main():
                @action(idempotency_key=lambda tree: "one")
                def grow(tree: Tree) -> Tree | None:
                    return Tree([tree], Leaf(2))

                @flow
                def garden(tree: Tree) -> Node[Tree | None]:
                    return grow(tree)

                class Gardener:
                    @action
                    def count(self, tree: Tree) -> int:
                        return len(tree.branches)

                @dataclass
                class Tree:
                    branches: list[Tree]
                    leaf: Leaf | None = None

                @dataclass
                class Leaf:
                    size: int

                with Engine(":memory:") as engine:
                    grown = engine.run(garden(Tree([])))
                    print(grown.leaf.size, engine.run(Gardener().count(grown)))

            main()
        """
        assert output_of(source) == "2 1"


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pydantic.HttpUrl, pydantic.HttpUrl("https://a.example/")),
        (pydantic.HttpUrl, "https://a.example"),
        (dict[pydantic.AnyUrl, pydantic.AnyUrl | None], {pydantic.AnyUrl("s3://a/b"): None}),
        (list[pydantic.HttpUrl | int], [pydantic.HttpUrl("https://a.example/"), 1]),
        (pydantic.AwareDatetime, datetime(2026, 3, 28, 9, tzinfo=ZoneInfo("Europe/Paris"))),
        (pydantic.NaiveDatetime, datetime(2026, 3, 28, 9)),
        (pydantic.IPvAnyAddress, ip_address("192.0.2.1")),
        (pydantic.ByteSize, pydantic.ByteSize(7)),
        (re.Pattern[str], re.compile("a", re.IGNORECASE)),
    ],
)
def test_pydantics_types_and_patterns_need_no_model_around_them(kind, value):
    assert list(map(repr, as_seen(kind, value))) == [repr(value)] * 3


@pytest.mark.parametrize(
    ("kind", "value"),
    [(pydantic.HttpUrl, 7), (pydantic.HttpUrl, "a"), (pydantic.AwareDatetime, datetime(2026, 1, 1))],
)
def test_a_value_that_such_a_type_does_not_allow_is_refused(kind, value):
    with pytest.raises(PlanError, match="cannot be stored"):
        Action.declare("take", payload={"value": kind})(value)


def test_a_bare_secret_is_refused_where_it_is_declared():
    with pytest.raises(DeclarationError, match=r"SecretStr.*Secret\.env"):

        @action
        def log_in(password: pydantic.SecretStr) -> None: ...


def test_a_url_may_be_sent_to_a_run(virtual):
    @action
    async def listen() -> pydantic.HttpUrl:
        return await wait_for("go", pydantic.HttpUrl)

    handle = parked(virtual.start(listen()))
    virtual.signal(handle.id, "go", url := pydantic.HttpUrl("https://a.example/"))
    assert handle.result() == url
