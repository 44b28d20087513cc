"""A signal, a message, an answer or a stream's item keeps its class and its attributes, or is refused."""

import threading
from collections import Counter
from dataclasses import dataclass, make_dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
import pytest
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, create_model, model_serializer

from flowkit import Deferred, Refused, action, ask, flow, step, wait_for
from flowkit.errors import InvalidValue
from tests.support.running import parked
from tests.support.sending import WAYS
from tools.harness.processes import eventually, output_of


class User(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str


class Admin(User):
    level: int = 0


class Team(BaseModel):
    lead: User


class Session(BaseModel):
    name: str
    token: str = Field("", exclude=True)
    _visits: int = 0


@dataclass
class Order:
    id: int


@dataclass
class RushOrder(Order):
    by: str


class Reply(msgspec.Struct, dict=True):
    text: str


class SignedReply(Reply):
    by: str


@dataclass
class Derived:
    text: str

    def __post_init__(self):
        self.words, self.lock = self.text.split(), threading.Lock()

    @cached_property
    def length(self):
        return len(self.text)


class Page(list):
    pass


def having(value, **attributes):
    for name, part in attributes.items():
        setattr(value, name, part)
    return value


def waiting(engine, wait, kind, name="listen"):
    @action(name=name)
    async def listen() -> str:
        return repr(await wait("go", kind))

    return parked(engine.start(listen()))


def streamed(engine, value, kind):
    @action
    def write() -> None:
        step().stream("items").write(value)

    (handle := engine.start(write())).result()
    [item] = handle.stream("items", kind)
    return item.value


WITH_ATTRIBUTES = [
    (having(Order(1), note="gift"), "'note' of Order"),
    ([having(Order(1), note="gift")], r"'note' of Order at `\$\[0\]`"),
    (having(Reply("hi"), by="rei"), "'by' of Reply"),
    (having(Derived("a b"), words=[]), "'words' of Derived"),
    ({"all": [having(Session(name="rei"), _visits=3)]}, r"'_visits' of Session at `\$.all\[0\]`"),
    ([Session(name="rei", token="t")], "'token' of Session"),
    ([Team(lead=Admin(name="rei", level=3))], r"Admin .* would come back as User"),
    (having(Page([1]), cursor="next"), r"'cursor' of Page .* list\(value\)"),
]


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(("value", "said"), WITH_ATTRIBUTES)
def test_what_its_json_would_drop_is_refused_as_it_is_sent(virtual, wait, deliver, value, said):
    handle = waiting(virtual, wait, Any)
    with pytest.raises(Refused, match=said):
        deliver(virtual, handle.id, value)


@pytest.mark.parametrize(("value", "said"), WITH_ATTRIBUTES)
def test_a_stream_refuses_it_as_it_is_written(virtual, value, said):
    with pytest.raises(InvalidValue, match=said):
        streamed(virtual, value, Any)


def test_a_question_may_still_show_it(virtual):
    parked(virtual.start(flow(lambda: ask("Ship?", context=having(Order(1), note="gift")), name="asks")()))
    assert virtual.questions()[0].context == {"id": 1}


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Derived, having(Derived("a b"), length=3), Derived("a b")),
        (list[Derived], [Derived("a b")], [Derived("a b")]),
        (list[Session], [Session(name="rei")], [Session(name="rei")]),
        (list[Team], [Team(lead=User(name="rei"))], [Team(lead=User(name="rei"))]),
        (dict[str, int], Counter("aa"), {"a": 2}),
        (RushOrder, RushOrder(1, "noon"), RushOrder(1, "noon")),
        (list[RushOrder], [RushOrder(1, "noon")], [RushOrder(1, "noon")]),
        (Any, RushOrder(1, "noon"), {"id": 1, "by": "noon"}),
        (Order, {"id": 1, "by": "noon"}, Order(1)),
    ],
)
def test_what_loses_nothing_or_is_plain_data_arrives(virtual, wait, deliver, kind, value, expected):
    handle = waiting(virtual, wait, kind)
    deliver(virtual, handle.id, value)
    assert handle.result() == repr(expected)


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize("kind", [User, User | None, Order | User])
def test_a_model_keeps_its_subclass(virtual, wait, deliver, kind):
    @action
    async def listen() -> str:
        user = await wait("go", kind)
        await wait_for("replay")
        return repr(user)

    handle = parked(virtual.start(listen()))
    deliver(virtual, handle.id, Admin(name="rei", level=3))
    virtual.signal(parked(handle).id, "replay")
    assert handle.result() == "Admin(name='rei', level=3)"


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(
    ("value", "fitting"), [(RushOrder(1, "noon"), Order(2)), (SignedReply("hi", "rei"), Reply("ho"))]
)
def test_another_subclass_is_set_aside_and_the_wait_goes_on(virtual, wait, deliver, value, fitting):
    handle = waiting(virtual, wait, type(fitting))
    deliver(virtual, handle.id, value)
    base, subclass = type(fitting).__name__, type(value).__name__
    eventually(lambda: f"declare `{subclass} | {base}`" in repr(list(virtual.journal.events())))
    deliver(virtual, handle.id, fitting)
    assert handle.result() == repr(fitting)


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
def test_the_union_that_the_refusal_names_takes_it(virtual, wait, deliver):
    handle = waiting(virtual, wait, RushOrder | Order)
    deliver(virtual, handle.id, RushOrder(1, "noon"))
    assert handle.result() == repr(RushOrder(1, "noon"))


def test_a_stream_s_reader_gets_a_model_s_subclass(virtual):
    assert streamed(virtual, Admin(name="rei", level=3), User) == Admin(name="rei", level=3)


def test_a_stream_s_reader_is_refused_another_subclass(virtual):
    with pytest.raises(InvalidValue, match=r"declare `RushOrder \| Order`"):
        streamed(virtual, RushOrder(1, "noon"), Order)


def test_an_sdk_s_response_may_be_sent_with_its_request_id(virtual):
    from openai.types import Model

    response = Model(id="m", created=1, object="model", owned_by="us")
    response._request_id = "req_1"
    assert streamed(virtual, [response], list[Model]) == [response]


@dataclass
class Refund:
    id: int


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
def test_plain_data_is_read_as_the_first_member_of_each_wait_s_own_union(virtual, wait, deliver):
    for kind, expected in [(Order | Refund, Order(1)), (Refund | Order, Refund(1))]:
        handle = waiting(virtual, wait, kind, name=type(expected).__name__)
        deliver(virtual, handle.id, {"id": 1})
        assert handle.result() == repr(expected)


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (list[Order], [Order(1), RushOrder(2, "noon")]),
        (dict[str, Reply], {"a": SignedReply("hi", "rei")}),
        (list[Session], [type("Visit", (Session,), {"__module__": __name__})(name="rei")]),
    ],
)
def test_a_subclass_within_a_container_is_not_read_as_its_base(virtual, wait, deliver, kind, value):
    handle = waiting(virtual, wait, kind)
    deliver(virtual, handle.id, value)
    eventually(lambda: "would be read as its base" in repr(list(virtual.journal.events())))
    with pytest.raises(InvalidValue, match="would be read as its base"):
        streamed(virtual, value, kind)


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
def test_a_record_is_read_as_its_own_member_of_a_union(virtual, wait, deliver):
    handle = waiting(virtual, wait, Order | Refund)
    deliver(virtual, handle.id, Refund(1))
    assert handle.result() == "Refund(id=1)"


def test_a_subclass_that_the_reader_has_not_imported_is_not_read_as_its_base(open_engine, location):
    engine = open_engine()
    handle = waiting(engine, wait_for, Order)
    source = f"""
        import dataclasses, sys
        from flowkit import Engine
        from {__name__} import Order

        Gift = dataclasses.make_dataclass("Gift", [("to", str)], bases=(Order,))
        with Engine(sys.argv[1], worker=False) as engine:
            engine.signal({handle.id!r}, "go", Gift(1, "rei"))
    """
    output_of(source, location)
    eventually(lambda: "declare `Gift | Order`" in repr(list(engine.journal.events())))


def test_progress_may_have_attributes_that_are_not_shown(virtual):
    @action
    def work() -> None:
        step().emit(having(Order(1), note="gift"))

    virtual.run(work())


@dataclass
class Batch:
    items: list[Order | Refund]


class Guest(BaseModel):
    name: str


class Party(BaseModel):
    host: User | Guest


class Buy(NamedTuple):
    amount: int


class Sell(NamedTuple):
    amount: int


@dataclass(frozen=True)
class Opened:
    id: int


@dataclass(frozen=True)
class Closed:
    id: int


IN_UNIONS = [
    (list[Order | Refund], [Refund(1), Order(2)]),
    (dict[str, Order | Refund | None], {"a": Refund(1), "b": None}),
    (dict[str, list[tuple[int, User | Guest]]], {"a": [(1, Guest(name="rei"))]}),
    (list[dict[str, int] | Refund], [Refund(1), {"id": 2}]),
    (frozenset[Opened | Closed], frozenset([Closed(1)])),
    (Batch, Batch([Refund(1)])),
    (list[Batch], [Batch([Order(1), Refund(2)])]),
    (list[RushOrder | Order], [Order(1), RushOrder(2, "noon")]),
    (list[Order | RushOrder], [Order(1), RushOrder(2, "noon")]),
    (Buy | Sell, Sell(1)),
    (list[Buy | Sell], [Sell(1), Buy(2)]),
    (list[Order] | list[Refund], [Refund(1)]),
]


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(("kind", "value"), IN_UNIONS)
def test_a_record_is_read_as_its_own_member_at_any_depth(virtual, wait, deliver, kind, value):
    @action
    async def listen() -> bool:
        got = await wait("go", kind)
        return got == value and (isinstance(got, frozenset) or repr(got) == repr(value))

    handle = parked(virtual.start(listen()))
    deliver(virtual, handle.id, value)
    assert handle.result()


@pytest.mark.parametrize(("kind", "value"), IN_UNIONS)
def test_so_it_is_in_a_stream(virtual, kind, value):
    assert streamed(virtual, value, kind) == value


def test_so_it_is_in_a_deferred(virtual):
    orders = Deferred("orders", list[Order | Refund])
    tokens = []

    @action
    async def listen() -> str:
        tokens.append(await orders.token())
        return repr(await orders.wait())

    handle = parked(virtual.start(listen()))
    orders.succeed(virtual, tokens[0], [Refund(1)])
    assert handle.result() == "[Refund(id=1)]"


Namesake = make_dataclass("Order", [("id", int)])
Namesake.__module__ = "billing"


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (list[Party], [Party(host=Guest(name="rei"))], "the Guest that was sent would be read as User"),
        (
            list[Order] | list[Refund],
            [Order(1), Refund(2)],
            "the Refund that was sent would be read as Order",
        ),
        (list[Refund | Order], [RushOrder(1, "noon")], "would be read as its base Order"),
        (list[Order | Namesake], [Namesake(1)], "fits two classes named Order"),
        (Order | Namesake, Namesake(1), "fits two classes named Order"),
    ],
)
def test_a_record_that_would_become_another_member_is_set_aside(virtual, wait, deliver, kind, value, said):
    handle = waiting(virtual, wait, kind)
    deliver(virtual, handle.id, value)
    eventually(lambda: said in repr(list(virtual.journal.events())) or handle.status() == "completed")
    assert handle.status() != "completed"
    with pytest.raises(InvalidValue, match=said):
        streamed(virtual, value, kind)


def test_a_record_that_no_union_names_is_read_as_the_first_member_that_fits(virtual):
    assert streamed(virtual, [Opened(1)], list[Order | Refund]) == [Order(1)]


def test_a_named_tuple_s_subclass_is_read_as_its_own_base(virtual):
    short = type("Short", (Sell,), {"__slots__": ()})
    assert repr(streamed(virtual, [short(1)], list[Buy | Sell])) == "[Sell(amount=1)]"


class Renamed(BaseModel):
    name: str | None = Field(None, serialization_alias="fullName")


class Initial(BaseModel):
    name: Annotated[str, PlainSerializer(lambda name: name[:1])]


class Sparse(BaseModel):
    name: str | None = None

    @model_serializer(mode="wrap")
    def without_nulls(self, dump):
        return {key: part for key, part in dump(self).items() if part is not None}


class Camel(BaseModel):
    name: str | None = Field(None, alias="fullName")


def alone(model):
    return model


def in_a_list(model):
    return [model]


def in_a_dataclass(model):
    return make_dataclass("Box", [("model", type(model))])(model)


def in_a_listed_model(model):
    return [create_model("Outer", inner=(type(model), ...))(inner=model)]


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize("wrap", [alone, in_a_list, in_a_dataclass, in_a_listed_model])
@pytest.mark.parametrize("model", [Renamed(name="Rei"), Initial(name="Rei")])
def test_a_model_that_would_not_read_its_own_json_back_is_refused(virtual, wait, deliver, wrap, model):
    @action(name="listen")
    async def listen() -> None:
        await wait("go", Any)

    with pytest.raises(Refused, match=r"'Rei' at `\$.*name` would come back as .*send a dict"):
        deliver(virtual, parked(virtual.start(listen())).id, wrap(model))


@pytest.mark.parametrize(("wait", "deliver"), WAYS)
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    "model",
    [Renamed(), Renamed(name=None), Sparse(), Sparse(name=None), Sparse(name="Rei"), Camel(fullName="Rei")],
)
def test_a_field_arrives_set_although_its_json_does_not_show_it(virtual, wait, deliver, is_listed, model):
    @action(name="listen")
    async def listen() -> dict[str, str | None]:
        got = (await wait("go", list[type(model)]))[0] if is_listed else await wait("go", type(model))
        return {name: getattr(got, name) for name in got.model_fields_set}

    handle = parked(virtual.start(listen()))
    deliver(virtual, handle.id, [model] if is_listed else model)
    assert handle.result() == {name: getattr(model, name) for name in model.model_fields_set}
