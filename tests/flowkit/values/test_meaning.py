"""A value arrives meaning what it meant, which is more than `==` can tell, or it is refused."""

import asyncio
import itertools
import threading
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta, timezone
from functools import cached_property
from http import HTTPStatus
from ipaddress import IPv4Address
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import dateutil.tz
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from pydantic import BaseModel, HttpUrl, SecretStr

from flowkit import (
    Action,
    Codec,
    DeclarationError,
    Deferred,
    IdentityConflict,
    Node,
    PlanError,
    Refused,
    Stuck,
    action,
    flow,
    wait_for,
)
from flowkit.testing import TestEngine
from tests.support.round_trips import as_seen
from tests.support.running import calls, parked
from tests.support.sending import WAYS

PARIS, BERLIN = ZoneInfo("Europe/Paris"), ZoneInfo("Europe/Berlin")
EVE = datetime(2026, 3, 28, 9, tzinfo=PARIS)
"""The clocks change in the night after it."""
REPEATED = datetime(2026, 10, 25, 2, 30, tzinfo=PARIS)


class Address(BaseModel, frozen=True):
    city: str | None = None
    street: str | None = None


class Patch(BaseModel):
    name: str | None = pydantic.Field(None, alias="fullName")
    homes: tuple[Address, ...] = ()
    visited: frozenset[Address] = frozenset()
    by_year: dict[int, Address] = {}


class Holder(BaseModel, extra="allow", arbitrary_types_allowed=True):
    url: HttpUrl | None = None
    ip: IPv4Address | None = None
    queue: deque[int] | None = None
    at: datetime | None = None
    array: np.ndarray | None = None
    hidden: int = pydantic.Field(0, exclude=True)
    _note: str = ""

    def noted(self, note):
        self._note = note
        return self


class Meeting(msgspec.Struct, rename="camel"):
    starts_at: datetime


class Tally:
    def __init__(self, count=0):
        self.count = count


Counted = Annotated[Tally, Codec(encode=lambda tally: tally.count, decode=Tally)]


@dataclass
class Basket:
    owner: str
    label: Any = field(default=None, compare=False)

    def __post_init__(self):
        self.items, self.weights, self.root = [], np.zeros(2), self
        self.lock, self.tally, self.greet = threading.Lock(), Tally(), lambda: self.owner

    @cached_property
    def client(self):
        return object()


def basket(**state):
    made = Basket("rei")
    vars(made).update(state)
    return made


@pytest.mark.parametrize(
    ("kind", "wrap", "unwrap"),
    [
        (datetime, lambda at: at, lambda at: at),
        (datetime | None, lambda at: at, lambda at: at),
        (Meeting, Meeting, lambda meeting: meeting.starts_at),
        (Holder, lambda at: Holder(at=at), lambda holder: holder.at),
        (dict[datetime, int], lambda at: {at: 1}, min),
        (set[datetime], lambda at: {at}, min),
    ],
)
@pytest.mark.parametrize(
    "at",
    [
        *(EVE, REPEATED, REPEATED.replace(fold=1), REPEATED.replace(tzinfo=None, fold=1)),
        datetime(2026, 3, 29, 2, 30, tzinfo=PARIS),  # No clock shows it.
        datetime(1880, 1, 1, tzinfo=PARIS),  # Its offset has seconds.
        EVE.replace(tzinfo=dateutil.tz.gettz("Europe/Paris")),
    ],
)
def test_a_time_keeps_its_zone_and_its_fold(kind, wrap, unwrap, at):
    def meaning(at):
        return at.isoformat(), at.fold, (at + timedelta(days=1)).isoformat()

    assert [meaning(unwrap(seen)) for seen in as_seen(kind, wrap(at))] == [meaning(at)] * 3


def test_a_time_of_day_keeps_its_zone():
    assert [seen.tzinfo for seen in as_seen(time, time(9, tzinfo=PARIS))] == [PARIS] * 3


def test_a_nightly_schedule_goes_on_through_the_repeated_hour(virtual):
    @action
    def nightly(at: datetime) -> None:
        calls.append((at.day, at.tzinfo))

    virtual.clock.set(int(datetime(2026, 10, 23, 12, tzinfo=UTC).timestamp() * 1000))
    virtual.schedule("nightly", nightly, cron="30 2 * * *", tz="Europe/Paris")
    virtual.advance(timedelta(days=3))
    assert calls == [(24, PARIS), (25, PARIS), (26, PARIS)]


@pytest.mark.parametrize(
    "model",
    [
        Patch(),
        Patch(fullName=None),
        Patch(visited={Address(city="Nara"), Address(street="Sanjo")}),
        Patch(homes=[Address(city="Nara"), Address(street=None)], by_year={2020: Address(city=None)}),
        Holder(url="https://a.example/", extra=1),
        pydantic.RootModel[list[Address]]([Address(city="Nara")]),
    ],
)
def test_a_model_keeps_which_fields_were_set(model):
    for seen in as_seen(list[type(model)], [model]):
        assert dumped(seen[0]) == dumped(model)


class Renamed(BaseModel):
    name: str | None = pydantic.Field(None, serialization_alias="fullName")


class Sparse(BaseModel):
    name: str | None = None

    @pydantic.model_serializer(mode="wrap")
    def without_nulls(self, dump):
        return {key: part for key, part in dump(self).items() if part is not None}


@pytest.mark.parametrize("given", [{}, {"name": None}, {"name": "Rei"}])
@pytest.mark.parametrize("kind", [Renamed, Sparse])
def test_a_field_stays_set_although_its_model_s_json_renames_or_omits_it(kind, given):
    outer = pydantic.create_model("Outer", inner=(kind, ...))
    for seen in (
        *as_seen(kind, kind(**given)),
        *(each.inner for each in as_seen(outer, outer(inner=kind(**given)))),
    ):
        assert (seen.model_fields_set, seen.name) == (set(given), given.get("name"))


@pytest.mark.parametrize("offset", ["Z", "+05:30", "-03:00"])
def test_a_time_that_pydantic_has_parsed_keeps_its_offset(offset):
    kind = pydantic.create_model("Stamp", at=(datetime, ...))
    model = kind(at=f"2026-03-28T09:00:00{offset}")
    times = [*as_seen(datetime, model.at), *(seen.at for seen in as_seen(kind, model))]
    assert {each.isoformat() for each in times} == {model.at.isoformat()}


def dumped(model):
    """Return what was set. A set becomes a list whose order is pydantic's."""
    data = model.model_dump(mode="json", exclude_unset=True)
    return sorted(data["visited"], key=repr) if "visited" in data else data


def test_a_model_keeps_what_its_json_leaves_out():
    for seen in as_seen(Holder, Holder(hidden=3, url="https://a.example/", array=np.arange(2)).noted("mine")):
        assert (seen.hidden, seen._note, seen.url.host, list(seen.array)) == (3, "mine", "a.example", [0, 1])


def test_state_beside_the_fields_of_a_dataclass_is_kept():
    value = basket(items=[("tea", 2)], coupon=EVE)
    assert value.client
    for seen in as_seen(Basket, value):
        assert (seen.items, seen.coupon.tzinfo, seen.greet()) == ([("tea", 2)], PARIS, "rei")
    assert [list(seen.weights) for seen in as_seen(Basket, basket(weights=np.ones(2)))] == [[1, 1]] * 3


class Login(BaseModel):
    password: SecretStr | None = None


class Lazy(BaseModel):
    numbers: Iterable[int]


def half_read():
    next((lazy := Lazy(numbers=[1, 2])).numbers)
    return lazy


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (Basket, basket(session=object()), "'session' of Basket.*is no field.*Codec"),
        (Basket, basket(tally=Tally(3)), r"\$\.tally"),
        (Basket, basket(label=(1, 2)), r"\$\.label"),
        (Login, Login(password="open sesame"), r"SecretStr.*Secret\.env"),
        (list[Any], [Login(password="open sesame")], r"SecretStr.*Secret\.env"),
        (Annotated[list[float], msgspec.Meta(min_length=2)], [1.0], "length >= 2"),
        (Annotated[float, msgspec.Meta(ge=0)], float("-inf"), ">= 0"),
        (Lazy, Lazy(numbers=[1, "a"]), "`Iterable` of a pydantic model is invalid"),
        (Lazy, Lazy(numbers=itertools.count()), "over 1,000,000 items"),
        (Lazy, half_read(), "has already been read"),
    ],
)
def test_what_cannot_be_kept_is_refused_before_any_work(kind, value, said):
    with pytest.raises(PlanError, match=said) as raised:
        Action.declare("take", payload={"value": kind})(value)
    assert "sesame" not in str(raised.value)


@pytest.mark.parametrize(
    "value",
    [
        Login(password="open sesame"),
        {"logins": [Login(password="open sesame")]},
        ["$exact", {}],
        {"a": [float("nan")]},
        SecretStr("open sesame"),
    ],
)
def test_a_signal_that_would_be_misread_is_refused(virtual, value):
    @action
    async def listen() -> None:
        await wait_for("go")

    with pytest.raises(Refused, match=r"SecretStr|\$exact|nan at"):
        virtual.signal(parked(virtual.start(listen())).id, "go", value)


class Change(BaseModel):
    name: str | None = None
    email: str | None = None
    at: datetime | None = None


@dataclass
class Visit:
    at: datetime


SECOND_HALF_PAST_TWO = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))


def meaning(value):
    if isinstance(value, list):
        return list(map(meaning, value))
    at = getattr(value, "at", value)
    return at and (at.isoformat(), at.tzinfo, at.fold), getattr(value, "model_fields_set", None)


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (datetime, SECOND_HALF_PAST_TWO, None),
        (Change, Change(name="Rei"), None),
        (Change, Change(at=SECOND_HALF_PAST_TWO), None),
        (Visit, Visit(SECOND_HALF_PAST_TWO), None),
        (list[Change], [Change(email=None), Change(at=SECOND_HALF_PAST_TWO)], None),
        (Visit, {"at": SECOND_HALF_PAST_TWO}, Visit(SECOND_HALF_PAST_TWO)),
    ],
)
def test_what_is_sent_to_a_run_keeps_its_zones_and_unset_fields(virtual, wait, deliver, kind, sent, expected):
    @action(name="listen")
    async def listen() -> kind:
        return await wait("go", kind)

    handle = parked(virtual.start(listen()))
    deliver(virtual, handle.id, sent)
    assert meaning(handle.result()) == meaning(expected or sent)


@pytest.mark.parametrize("has_the_code", [True, False])
def test_so_does_a_value_that_settles_a_step(open_engine, has_the_code):
    @action(name="book", tier="irreversible")
    async def book() -> Change:
        began.set()
        await asyncio.Event().wait()

    began, first = threading.Event(), open_engine(grace=0)
    first.start(book(), id="run")
    assert began.wait(10)
    first.close()
    handle = parked(open_engine().start(book(), id="run"), "in_doubt")
    client = handle if has_the_code else open_engine(worker=False).handle("run")
    client.settle("book", Change(at=SECOND_HALF_PAST_TWO))
    assert meaning(handle.result()) == meaning(Change(at=SECOND_HALF_PAST_TWO))


class Tagged(BaseModel):
    tags: list[str]

    @pydantic.field_validator("tags", mode="before")
    @classmethod
    def split(cls, text):
        return text.split(",")


class Cited(BaseModel):
    quote: str

    @pydantic.field_validator("quote")
    @classmethod
    def in_source(cls, quote, info):
        return quote if quote in info.context["source"] else ""


class Recent(BaseModel):
    lines: deque[str] = pydantic.Field(default_factory=lambda: deque("abc", maxlen=2))


@dataclass
class Heading:
    text: str

    def __post_init__(self):
        self.text = f"# {self.text}"


@pydantic.dataclasses.dataclass
class Member:
    at: datetime
    number: int = pydantic.Field(alias="memberNumber")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Tagged, Tagged(tags="a,b")),
        (Cited, Cited.model_validate({"quote": "a"}, context={"source": "abc"})),
        (BaseModel, Change(name="Rei")),
        (Recent, Recent()),
        (Heading, Heading("News")),
        (Member, Member(SECOND_HALF_PAST_TWO, memberNumber=1)),
    ],
)
def test_a_value_that_its_own_class_would_not_make_again_is_kept(virtual, kind, value):
    @action(name="echo")
    def echo(given: kind) -> kind:
        return given

    assert repr(virtual.run(echo(value))) == repr(value)


def test_a_model_may_hold_the_output_of_another_node(virtual):
    class Request(BaseModel, extra="allow"):
        body: dict[str, Any]
        note: str = ""

    @action
    def title() -> str:
        return "News"

    @action
    def post(request: Request) -> str:
        return repr(request.model_dump(exclude_unset=True))

    @flow
    def publish() -> Node[str]:
        made = title().output
        return post(Request(body={"title": made}, label=made))

    assert virtual.run(publish()) == "{'body': {'title': 'News'}, 'label': 'News'}"
    with pytest.raises(PlanError, match=r"has no value while the flow is being planned.*node\.map"):
        virtual.run(flow(lambda: post(Request(body={}, note=title().output)), name="too_soon")())


def test_a_signal_is_refused_if_its_class_would_change_it(virtual):
    handle = parked(virtual.start(flow(lambda: wait_for("go", Heading), name="listen")()))
    with pytest.raises(Refused, match="would come back as"):
        virtual.signal(handle.id, "go", Heading("News"))


@pytest.mark.parametrize("value", [Heading("News"), Tagged(tags="a,b"), Counter("a")])
def test_a_deferred_keeps_it(virtual, value):
    deferred = Deferred("it", Any if type(value) is Counter else type(value))

    @action(name="listen")
    async def listen() -> str:
        calls.append(await deferred.token())
        return repr(await deferred.wait())

    handle = parked(virtual.start(listen()))
    deferred.succeed(virtual, calls[0], value)
    assert handle.result() == repr(value)


def test_a_model_that_must_hold_a_secret_is_refused_where_it_is_declared():
    class Account(BaseModel):
        password: SecretStr

    with pytest.raises(DeclarationError, match=r"field password of Account.*Secret\.env"):

        @action
        def open_account() -> Account: ...


PAIRS = [
    (Holder, Holder(url="https://a.example/"), Holder(url="https://b.example/")),
    (Holder, Holder(ip="192.0.2.1"), Holder(ip="192.0.2.2")),
    (Holder, Holder(queue=[1]), Holder(queue=[2])),
    (tuple[set[str], Holder], ({"a"}, Holder(ip="192.0.2.1")), ({"a"}, Holder(ip="192.0.2.2"))),
    (np.ndarray, np.zeros(2), np.ones(2)),
    (pd.DataFrame, pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]})),
    (Counted, Tally(1), Tally(2)),
    (pd.Timestamp, pd.Timestamp(EVE), pd.Timestamp(EVE.replace(tzinfo=BERLIN))),
    (float, float("nan"), float("inf")),
]
PAIRS_THAT_ONCE_HAD_ONE_JSON = [
    (Address, Address(city="Nara"), Address(city="Nara", street=None)),
    (Holder, Holder().noted("a"), Holder().noted("b")),
    (Basket, basket(items=[1]), basket(items=[2])),
    (datetime, EVE, EVE.replace(tzinfo=BERLIN)),
    (datetime, EVE.replace(tzinfo=timezone(timedelta(hours=1))), EVE),
    (Sequence[int], [1], (1,)),
    (dict[str, int], {"a": 1}, Counter("a")),
    (int, 200, HTTPStatus.OK),
]


def taking(kind, ids="fresh", **options):
    """Return an action that says how often it has run, and an engine for it."""
    take = Action.declare("take", payload={"value": kind}, success=int, **options)
    return take, TestEngine(
        ids=ids, implementations=[take.implement(lambda value: calls.append(1) or len(calls))]
    )


ORDERS = [
    (dict[str, int], {"a": 1, "b": 2}, {"b": 2, "a": 1}),
    (Any, [{"rows": {"a": 1, "b": 2}}], [{"rows": {"b": 2, "a": 1}}]),
    (Patch, Patch(by_year={1: Address(), 2: Address()}), Patch(by_year={2: Address(), 1: Address()})),
    (Holder, Holder(a=1, b=2), Holder(b=2, a=1)),
]


@pytest.mark.parametrize(("kind", "one", "other"), ORDERS)
def test_a_run_is_joined_whatever_the_order_of_its_keys(kind, one, other):
    take, engine = taking(kind)
    with engine:
        assert [engine.run(take(value), id="run") for value in (one, other)] == [1, 1]


@pytest.mark.parametrize(("kind", "one", "other"), PAIRS + PAIRS_THAT_ONCE_HAD_ONE_JSON + ORDERS)
def test_the_cache_tells_values_apart(kind, one, other):
    take, engine = taking(kind, cache=True)
    with engine:
        assert [engine.run(take(value)) for value in (one, other, one, other)] == [1, 2, 1, 2]


@pytest.mark.parametrize(("kind", "one", "other"), PAIRS + PAIRS_THAT_ONCE_HAD_ONE_JSON)
def test_a_run_is_joined_by_its_own_input_alone(kind, one, other):
    take, engine = taking(kind)
    with engine:
        assert [engine.run(take(one), id="run") for _ in range(2)] == [1, 1]
        with pytest.raises(IdentityConflict):
            engine.run(take(other), id="run")


@pytest.mark.parametrize(("kind", "one", "other"), PAIRS[:-1] + PAIRS_THAT_ONCE_HAD_ONE_JSON)
def test_a_replay_that_gives_a_step_another_value_stops(kind, one, other):
    take, engine = taking(kind)
    values = [other, one]

    @action(name="fickle")
    async def fickle() -> None:
        await take(values[-1])
        await wait_for("go")

    with engine:
        handle = parked(engine.start(fickle()))
        values.pop()
        engine.signal(handle.id, "go")
        with pytest.raises(Stuck, match="is now given"):
            handle.result()


@pytest.mark.parametrize(("kind", "one", "other"), PAIRS + PAIRS_THAT_ONCE_HAD_ONE_JSON)
def test_derived_ids_tell_values_apart(kind, one, other):
    take, engine = taking(kind, ids="derived")
    with engine:
        assert [engine.run(take(value)) for value in (one, other, one, other)] == [1, 2, 1, 2]


@pytest.mark.parametrize(("kind", "one", "other"), PAIRS + PAIRS_THAT_ONCE_HAD_ONE_JSON)
def test_two_tasks_may_make_calls_that_differ_only_in_what_a_key_leaves_out(kind, one, other):
    take, engine = taking(kind)

    @action(name="both")
    async def both() -> list[int]:
        results = await asyncio.gather(take(one), take(other))
        await wait_for("go")
        return sorted(results)

    with engine:
        handle = parked(engine.start(both()))
        engine.signal(handle.id, "go")
        assert (handle.result(), len(calls)) == ([1, 2], 2)
