"""Values, event classes and their old shapes."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from journal import Event, Journal, Unstorable
from journal.common.terminal import one_line, printable, printable_json, timestamp
from journal.errors import BadDefinition, TooNew, Unreadable
from projections import Projection, verify
from tools.harness.bank import Deposited, Noted

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@dataclass
class Point:
    x: float


class Rich(Event, tag="test.rich"):
    when: datetime
    amount: Decimal
    blob: bytes
    points: tuple[Point, ...]
    by_number: dict[int, frozenset[str]]


def stored(journal, event):
    with journal.write() as tx:
        tx.append("s", event)
    return list(journal.events())[-1].event


def test_declared_types_come_back(open_any):
    event = Rich(
        datetime(2026, 1, 1, tzinfo=UTC), Decimal("1.10"), b"\0\xff", (Point(0.1),), {1: frozenset("a")}
    )
    assert repr(stored(open_any(), event)) == repr(event)


@given(JSON)
def test_any_json_value_comes_back_the_same(value):
    with Journal(":memory:") as journal:
        assert repr(stored(journal, Noted(value)).value) == repr(value)


@pytest.mark.parametrize(
    ("event", "blame"),
    [
        (Noted({"a": [1, float("nan")]}), "nan at `$.value['a'][1]`"),
        (Noted(float("inf")), "inf at `$.value`"),
        (Noted(["ok", "\udc80"]), "`$.value[1]` holds a lone surrogate"),
        (Noted([(1, 2)]), "`$.value[0]` would come back as list"),
        (Noted({1: "a"}), "`$.value` would come back"),
        (Noted([object()]), "`$.value[0]`"),
        (Deposited("a", "1"), "`$.cents`"),
        (Deposited("a", True), "`$.cents`"),
    ],
)
def test_a_value_that_would_change_is_refused_by_its_path(open_any, event, blame):
    with pytest.raises(Unstorable, match=re.escape(blame)):
        stored(open_any(), event)


def test_a_value_that_contains_itself_is_refused(open_any):
    loop = []
    loop.append(loop)
    with pytest.raises(Unstorable, match="contains itself"):
        stored(open_any(), Noted(loop))


def test_badly_declared_events_are_refused(open_any):
    class Untagged(Event):
        pass

    class Twin(Event, tag="bank.deposited"):
        pass

    journal = open_any(events=[Deposited])
    for event, message in [
        (Untagged(), "no stored name"),
        (Twin(), "two classes"),
        (Point(1), "not an event"),
    ]:
        with pytest.raises(BadDefinition, match=message):
            stored(journal, event)
    with pytest.raises(BadDefinition, match="shape=2"):
        Twin.upcast(from_shape=1)


class First(Event, tag="shop.ordered"):
    euros: int


class Second(Event, tag="shop.ordered", shape=2):
    cents: int


def newest_shape(*, upcasts):
    class Renamed(Event, tag="shop.ordered", shape=3):
        cents: int
        currency: str

    upcasters = {1: lambda old: {"cents": old["euros"] * 100}, 2: lambda old: {**old, "currency": "EUR"}}
    for shape in upcasts:
        Renamed.upcast(from_shape=shape)(upcasters[shape])
    orders = Projection("orders", version=1, schema="CREATE TABLE orders (cents BIGINT, currency TEXT)")
    orders.on(Renamed)(lambda tx, e: tx.execute("INSERT INTO orders VALUES (?, ?)", (e.cents, e.currency)))
    return Renamed, orders


@pytest.fixture
def three_shapes(open_any):
    for event in (Second(250), First(1), newest_shape(upcasts=[])[0](7, "JPY")):
        with open_any().write() as tx:
            tx.append("orders", event)


@pytest.mark.usefixtures("three_shapes")
class TestShapes:
    def test_handlers_get_the_newest_shape_of_a_renamed_class(self, open_any):
        journal = open_any(projections=[newest_shape(upcasts=[1, 2])[1]])
        with journal.read() as tx:
            assert tx.execute("SELECT * FROM orders ORDER BY cents") == [
                (7, "JPY"),
                (100, "EUR"),
                (250, "EUR"),
            ]
        assert verify(journal).clean

    def test_a_missing_upcaster_is_reported_with_type_and_position(self, open_any):
        with pytest.raises(Unreadable, match=r"shop\.ordered at position 2 .* nothing upcasts shape 1 to 2"):
            open_any(projections=[newest_shape(upcasts=[2])[1]])

    def test_an_upcaster_that_raises_is_reported_with_its_position(self, open_any):
        kind, _ = newest_shape(upcasts=[])
        kind.upcast(from_shape=2)(lambda old: old["absent"])
        with pytest.raises(Unreadable, match=r"position 1 .* KeyError"):
            list(open_any().events(types=[kind]))

    def test_older_code_refuses_a_newer_shape(self, open_any):
        with pytest.raises(TooNew, match="has shape 2"):
            list(open_any(events=[First]).events())

    def test_fields_that_changed_without_a_new_shape_are_explained(self, open_any):
        class Careless(Event, tag="shop.ordered", shape=2):
            pennies: int

        with pytest.raises(Unreadable, match="raise its shape"):
            list(open_any(events=[Careless]).events())


def test_stored_text_cannot_drive_a_terminal():
    assert printable("a\x1b[2J\n\tb\u202e") == "a\\x1b[2J\n\tb\\u202e"
    assert one_line("a\nb\x9b", 10) == "a\\nb\\x9b"
    assert one_line("abcdef", 4) == "abc…"
    assert printable_json('"\x9bé"'.encode()) == '"\\u009bé"'
    assert timestamp(2**62) == f"{2**62} ms"
