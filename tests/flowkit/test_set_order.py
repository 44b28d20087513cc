"""A set that comes from a step iterates in the same order in every process."""

import copy
import datetime
import enum
import operator
import os
import pickle
import time
import uuid
from collections import defaultdict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowkit import Action, Engine, Node, action, each, flow, wait_for
from flowkit.errors import InvalidValue, PlanError
from flowkit.values.codec import ValueCodec
from tests.support.running import calls, lines_of, note, write_line
from tools.harness.processes import PATIENCE, output_of, python

NAMES = ["ada", "bo", "cy", "di", "ed", "flo", "gus", "hal", "ivy", "jo"]


def with_seed(seed):
    return {**os.environ, "PYTHONHASHSEED": str(seed)}


def read_back(value, annotation=set[Any]):
    return ValueCodec(annotation).round_trip(value, "it")[1]


@action
def names() -> set[str]:
    return set(NAMES)


@action
def mail(trace: str, name: str) -> str:
    if len(lines_of(trace)) == 4 and os.environ["PYTHONHASHSEED"] == "1":
        os._exit(9)
    write_line(trace, name)
    return name


@flow
def over_the_set(trace: str) -> Node[list[str]]:
    return each(names().output, lambda name: mail(trace, name), concurrency=1)


@flow
def over_a_list_of_it(trace: str) -> Node[list[str]]:
    return each(names().map(list).output, lambda name: mail(trace, name), concurrency=1)


@action
async def in_plain_code(trace: str) -> list[str]:
    left = await names() - {"nobody"}
    return [await mail(trace, left.pop()) for _ in NAMES]


@pytest.mark.parametrize("name", ["over_the_set", "over_a_list_of_it", "in_plain_code"])
@pytest.mark.slow
def test_a_run_that_is_killed_halfway_through_a_set_does_each_member_once(location, tmp_path, name):
    source = f"""
        import sys
        from flowkit import Engine
        from {__name__} import {name}
        with Engine(sys.argv[1], lease=1) as engine:
            print(*engine.run({name}(sys.argv[2]), id="one"))
    """
    trace = tmp_path / "trace"
    with python(source, location, trace, env=with_seed(1)) as first:
        assert first.wait(PATIENCE) == 9
    assert output_of(source, location, trace, env=with_seed(2)).split() == NAMES
    assert lines_of(trace) == NAMES


@dataclass(frozen=True, slots=True)
class Team:
    members: frozenset[str]


class Tagged(msgspec.Struct, frozen=True, rename="camel"):
    all_tags: set[str]


class Pair(NamedTuple):
    count: int
    names: set[str]


class Entry(TypedDict):
    names: set[str]


@dataclass
class Tree:
    children: list["Tree"]
    names: set[str]


class Model(pydantic.BaseModel, frozen=True):
    names: set[str] = pydantic.Field(alias="Names")
    teams: list[Team]


class Index(pydantic.BaseModel):
    by_letter: defaultdict[str, set[str]]
    recent: deque[frozenset[str]]


class Colour(enum.Enum):
    RED, GREEN, BLUE, GREY, PINK = "red", "green", "blue", "grey", "pink"


def places():
    """Return types with a set somewhere in them, each with a value and the way to its set."""
    loose, frozen = set(NAMES), frozenset(NAMES)
    index = Index(by_letter={"a": loose}, recent=[frozen])
    return [
        (set[str], loose, lambda value: value),
        (frozenset, frozen, lambda value: value),
        (list[set[str]], [loose], lambda value: value[0]),
        (tuple[int, set[str]], (1, loose), lambda value: value[1]),
        (dict[str, set[str]], {"a": loose}, lambda value: value["a"]),
        (dict[frozenset[str], int], {frozen: 1}, lambda value: next(iter(value))),
        (set[frozenset[str]], {frozen}, lambda value: next(iter(value))),
        (set[Team], {Team(frozen)}, lambda value: next(iter(value)).members),
        (Tagged, Tagged(loose), lambda value: value.all_tags),
        (Pair, Pair(1, loose), lambda value: value.names),
        (Entry, {"names": loose}, lambda value: value["names"]),
        (Tree, Tree([Tree([], loose)], set()), lambda value: value.children[0].names),
        (set[str] | None, loose, lambda value: value),
        (list[str] | Path | set[str], loose, lambda value: value),
        (Model, Model(Names=loose, teams=[]), lambda value: value.names),
        (Model, Model(Names=set(), teams=[Team(frozen)]), lambda value: value.teams[0].members),
        (Index, index, lambda value: value.by_letter["a"]),
        (Index, index, lambda value: value.recent[0]),
    ]


def members_of_every_kind():
    """Return the types of members, each with some in the order that they must have."""
    noon = datetime.datetime(2030, 1, 1, 12)
    return [
        (tuple[str, int], [("a", 2), ("a", 10), ("b", -1), ("b", 0), ("c", 0)]),
        (Any, [-1, 0.5, 2, 10, None, "10", "2", "a"]),
        (bytes, [name.encode() for name in NAMES]),
        (datetime.date, [datetime.date(2030, month, 1) for month in range(1, 13)]),
        (datetime.datetime, [noon, noon.replace(hour=13), noon.replace(tzinfo=datetime.UTC)]),
        (Path, [Path("a"), Path("a/b"), Path("a-b"), Path("b")]),
        (Colour, [Colour.BLUE, Colour.GREEN, Colour.GREY, Colour.PINK, Colour.RED]),
        (frozenset[str], [frozenset(), frozenset("ab"), frozenset("abc"), frozenset("ac"), frozenset("b")]),
        (Team, [Team(frozenset([name])) for name in NAMES]),
    ]


@pytest.mark.parametrize(("annotation", "value", "find"), places())
def test_a_set_is_in_order_wherever_it_lies(annotation, value, find):
    echo = Action.declare("echo", payload={"value": annotation}, success=annotation)
    codec = ValueCodec(annotation)
    data, first = codec.round_trip(value, "it")
    with Engine(":memory:", implementations=[echo.implement(lambda value: value)]) as engine:
        returned = engine.run(echo(first))
    for seen in (first, codec.decode(data, "it"), returned):
        assert seen == value
        assert isinstance(seen, type(value))
        assert list(find(seen)) == NAMES
    assert type(find(value)) in (set, frozenset)  # The caller's own value is left as it was.


@pytest.mark.parametrize(("kind", "members"), members_of_every_kind())
def test_members_of_every_kind_have_an_order(kind, members):
    assert list(read_back(set(members), set[kind])) == members


def test_errors_have_an_order_though_they_hash_by_address():
    errors = read_back({LookupError(name) for name in NAMES}, set[Exception])
    assert [str(error) for error in errors] == NAMES


def print_stored():
    values = [(annotation, value) for annotation, value, _ in places()]
    values += [(set[kind], set(members)) for kind, members in members_of_every_kind()]
    for annotation, value in values:
        print(ValueCodec(annotation).round_trip(value, "it")[0])


@pytest.mark.slow
def test_the_json_is_the_same_in_every_process():
    source = f"import {__name__} as tests; tests.print_stored()"
    assert output_of(source, env=with_seed(1)) == output_of(source, env=with_seed(2))


def test_json_in_any_order_is_read():
    assert list(ValueCodec(set[str]).decode(msgspec.json.encode(NAMES[::-1]), "it")) == NAMES


def test_a_union_tells_a_set_from_a_frozenset_when_it_is_passed_on():
    either = frozenset[str] | set[str]
    assert isinstance(read_back(read_back({"a"}, either), either), set)
    either = set[str] | frozenset[str]
    assert isinstance(read_back(read_back(frozenset("a"), either), either), frozenset)


def test_a_dict_that_cannot_be_changed_may_hold_a_set():
    class Fixed(dict):
        clear = __setitem__ = None

    assert list(read_back(Fixed(a=set(NAMES)), dict[str, set[str]])["a"]) == NAMES


def test_a_refusal_calls_it_a_set():
    with pytest.raises(InvalidValue, match=r"set \{'a'\} at `\$` would come back as list"):
        read_back(read_back({"a"}), Any)


@flow
def listen() -> Node[Any]:
    return wait_for("names", Any)


def test_a_set_in_a_signal_becomes_a_list_in_order(engine):
    handle = engine.start(listen())
    engine.signal(handle.id, "names", {"plain": [set(NAMES)], "model": Model(Names=NAMES, teams=[])})
    assert handle.result(timeout=PATIENCE) == {"plain": [NAMES], "model": {"Names": NAMES, "teams": []}}


class Missing(Exception):
    def __init__(self, names):
        super().__init__("some are missing")
        self.names = names


@action
async def complain() -> None:
    raise Missing(await names())


def test_an_error_keeps_a_set_that_came_from_a_step(engine):
    with pytest.raises(Missing) as caught:
        engine.run(complain())
    assert caught.value.names == set(NAMES)
    assert list(caught.value.names) == NAMES


def one_by_one(target, method, members):
    for member in members:
        getattr(target, method)(member)
    return target


COMBINATIONS = [
    *(operator.or_, operator.and_, operator.sub, operator.xor),
    *(lambda a, b: b | a, lambda a, b: b & a, lambda a, b: b - a, lambda a, b: b ^ a),
    lambda a, b: a.union(b, iter(list(b))),
    lambda a, b: a.intersection(b),
    lambda a, b: a.difference(list(b)),
    lambda a, b: a.symmetric_difference(b),
    lambda a, _: a.copy(),
    lambda a, _: copy.copy(a),
    lambda a, _: copy.deepcopy(a),
    lambda a, _: pickle.loads(pickle.dumps(a)),
]
CHANGES = [
    *(operator.ior, operator.iand, operator.isub, operator.ixor),
    lambda a, b: a.update(iter(list(b)), b) or a,
    lambda a, b: a.intersection_update(list(b)) or a,
    lambda a, b: a.difference_update(iter(list(b))) or a,
    lambda a, b: a.symmetric_difference_update(iter(list(b))) or a,
    lambda a, b: one_by_one(a, "add", b),
    lambda a, b: one_by_one(a, "discard", b),
    lambda a, b: one_by_one(a, "remove", [member for member in b if member in a]),
    lambda a, _: a.clear() or a,
]
WORDS = st.text("abcd", max_size=3)
NUMBERS = st.integers(-8, 40).map(lambda number: number * 8) | st.sampled_from([0.5, 2.25, True])


def programs(members):
    return st.lists(st.tuples(st.sampled_from(COMBINATIONS + CHANGES), st.sets(members)), max_size=8)


@given(st.sets(WORDS, min_size=20), programs(WORDS))
@pytest.mark.slow
def test_it_does_what_a_plain_set_does_and_stays_in_order(plain, program):
    ordered = read_back(plain)
    for operation, other in program:
        plain, ordered = operation(plain, other), operation(ordered, other)
        assert ordered == plain
        assert list(ordered) == sorted(plain)
    assert [ordered.pop() for _ in plain] == sorted(plain)
    assert not ordered


@pytest.mark.parametrize("combine", COMBINATIONS)
def test_what_is_made_from_a_frozenset_is_frozen_and_in_order(combine):
    plain, other = frozenset(NAMES[:7]), frozenset(NAMES[3:])
    made = combine(read_back(plain, frozenset[str]), other)
    assert list(made) == sorted(combine(plain, other))
    assert made in {combine(plain, other)}


@given(st.lists(NUMBERS), programs(NUMBERS))
def test_numbers_keep_the_order_that_stored_runs_have_seen(members, program):
    stored = msgspec.json.encode(members)
    plain, ordered = msgspec.json.decode(stored, type=set), ValueCodec(set).decode(stored, "it")
    assert list(ordered) == list(plain)
    for operation, other in program:
        plain, ordered = operation(plain, other), operation(ordered, other)
        assert list(ordered) == list(plain)
        data, passed_on = ValueCodec(set).round_trip(ordered, "it")
        assert data == msgspec.json.encode(plain)
        assert list(passed_on) == list(msgspec.json.decode(data, type=set))
    assert [ordered.pop() for _ in plain] == [plain.pop() for _ in range(len(plain))]


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        (tuple[int, ...], [(), (1,), (1, 2), (2,), (10,)]),
        (Decimal, [Decimal("-1"), Decimal("2.5"), Decimal("10"), Decimal("16")]),
        (uuid.UUID, [uuid.UUID(int=number * 7) for number in range(6)]),
    ],
)
def test_so_does_whatever_is_hashed_as_numbers(kind, members):
    stored = msgspec.json.encode(members)
    plain = msgspec.json.decode(stored, type=set[kind])
    assert list(ValueCodec(set[kind]).decode(stored, "it")) == list(plain) != members


def test_numbers_that_have_met_text_are_sorted():
    numbers = read_back({16, 8, 0})
    assert list(numbers & {0, 8, "a"}) == [0, 8]
    assert list(read_back({16, 8, 0, "a"}) - {"a"} | numbers) == [0, 8, 16]
    numbers.update(NAMES)
    assert list(numbers) == [0, 8, 16, *NAMES]


@pytest.mark.parametrize("members", [{"a", "b"}, {1, 2}])
def test_it_fails_as_a_plain_set_does(members):
    ordered = read_back(members)
    with pytest.raises(RuntimeError, match="Set changed size during iteration"):
        [ordered.add(member * 3) for member in ordered]
    with pytest.raises(KeyError):
        ordered.remove("absent")
    with pytest.raises(TypeError, match="'set' and 'list'"):
        ordered |= ["a"]
    copy.copy(ordered).clear()
    assert len(list(ordered)) == 3
    with pytest.raises(KeyError, match="pop from an empty set"):
        [ordered.pop() for _ in range(4)]


def test_it_is_shown_and_encoded_as_a_plain_set_in_order():
    ordered, shown = read_back(set(NAMES)), f"{{{str(NAMES)[1:-1]}}}"
    assert repr(ordered) == str(ordered) == shown
    assert repr(read_back(frozenset(NAMES), frozenset)) == f"frozenset({shown})"
    assert repr([read_back(set()), read_back(frozenset(), frozenset)]) == "[set(), frozenset()]"
    assert (
        msgspec.to_builtins(ordered) == pydantic.TypeAdapter(set).dump_python(ordered, mode="json") == NAMES
    )
    assert Model.model_validate({"Names": ordered, "teams": []}, strict=True).names == ordered


@dataclass(frozen=True)
class Page:
    title: str = field(compare=False)
    url: str


def test_a_member_is_removed_by_an_equal_one_that_would_sort_elsewhere():
    pages = read_back({Page(name, name) for name in NAMES}, set[Page])
    assert [page.url for page in pages] == NAMES
    pages.remove(Page("zoo", "ada"))
    assert [page.url for page in pages] == NAMES[1:]


def test_a_large_set_serves_as_a_list_of_work():
    todo = read_back({f"page {number}" for number in range(20_000)})
    began = time.process_time()
    while todo:
        if (page := todo.pop()).startswith("page"):
            todo |= {f"link of {page}"}
    assert time.process_time() - began < 10  # Sorting after each change takes minutes.


@action
async def note_each() -> None:
    await each(await names(), note, concurrency=1)


def test_plain_code_may_fan_out_over_a_set_from_a_step(engine):
    engine.run(note_each())
    assert calls == NAMES


@pytest.mark.parametrize(
    ("items", "advice"),
    [
        ({"a"}, "`sorted(...)`"),
        (frozenset({1}), "`sorted(...)`"),
        ("a b", "`.split()`"),
        (b"a b", "`.split()`"),
        ({"a": 1}, "`.items()`"),
        (7, "`[...]`"),
    ],
)
def test_each_refuses_anything_else_with_advice_that_fits(items, advice):
    with pytest.raises(PlanError) as caught:
        each(items, note)
    assert advice in str(caught.value)
    assert "list(" not in str(caught.value)
