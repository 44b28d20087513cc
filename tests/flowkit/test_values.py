"""Values and errors come back as they went in, in a first run, a replay and another process."""

import datetime
import enum
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import msgspec
import pydantic
import pytest
import structlog

from flowkit import Action, Node, RetryPolicy, Secret, action, ask, done, flow, step, wait_for
from flowkit.errors import InvalidValue
from flowkit.testing import TestEngine
from flowkit.values.encoding import MAX_VALUE_BYTES
from tests.support.round_trips import caught_in
from tests.support.running import calls, parked
from tools.harness.processes import command, output_of, python

T = TypeVar("T")
UserId = NewType("UserId", int)


class Colour(enum.Enum):
    RED = "red"


class Line(pydantic.BaseModel):
    sku: uuid.UUID
    colour: Colour


class Order(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(alias="orderId")
    due: datetime.date
    lines: list[Line]


class Ping(msgspec.Struct, rename="camel"):
    sent_by: str


@dataclass
class Said:
    text: str


@dataclass
class Heard:
    text: str


@dataclass(frozen=True)
class Tree(Generic[T]):
    leaf: T
    branches: "tuple[Tree[T], ...]" = ()


@dataclass
class Chapter:
    source: Path
    parts: "list[Chapter | Said]" = field(default_factory=list)


class Pair(NamedTuple):
    left: Path
    right: int


class Row(TypedDict):
    at: datetime.datetime
    line: Line


LINE = Line(sku=uuid.UUID(int=2), colour=Colour.RED)
ORDER = Order(orderId=uuid.UUID(int=1), due=datetime.date(2026, 2, 3), lines=[LINE])
NOON = datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=9)))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Order, ORDER),
        (list[Said | Heard | Ping | Line | None], [Heard("a"), Said("a"), Ping("a"), LINE, None]),
        (list[str | bytes | int | float | bool], ["YQ==", b"a", 1, 1.0, True]),
        (list[datetime.date | str], ["2026-01-01", datetime.date(2026, 1, 1)]),
        (list[int] | list[str], ["1"]),
        (dict[tuple[int, int], Colour], {(1, 2): Colour.RED}),
        (dict[uuid.UUID, Line], {LINE.sku: LINE}),
        (Mapping[str, Any], {"$type": "x", "$value": [1, {"a": None}]}),
        (dict[str, Path] | None, {"$type": Path("a"), "$value": Path("b")}),
        (Sequence[int], (1, 2)),
        (frozenset[Path], frozenset({Path("a")})),
        (tuple[Decimal, datetime.timedelta], (Decimal("1.10"), datetime.timedelta(days=-1))),
        (Tree[int], Tree(1, (Tree(2),))),
        (Tree[Path], Tree(Path("a"), (Tree(Path("b")),))),
        (Chapter, Chapter(Path("a"), [Chapter(Path("b"), [Said("c")])])),
        (Pair, Pair(Path("a"), 1)),
        (Row, {"at": NOON, "line": LINE}),
        (Annotated[UserId | Literal["me"], "who"], 1 << 80),
        (str, "\0 \r\n \ufeff \U0001f600"),
    ],
)
def test_a_value_comes_back_equal_and_of_its_type(kind, value):
    echo = Action.declare("echo", payload={"value": kind}, success=kind)
    with TestEngine(implementations=[echo.implement(lambda value: calls.append(value) or value)]) as engine:
        result = engine.run(echo(value))
    assert result == calls[0] == value
    assert repr(result) == repr(calls[0]) == repr(value)


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (dict[str, list[float]], {"a": [1.0, "2"]}, r"\$\['a'\]\[1\]"),
        (list[Said], [Said("a"), Said("\ud800")], r"\$\[1\]\.text"),
        (list[Said], [Heard("a")], r"\$\[0\]"),
        (list[Line], [{"sku": "x"}], r"Expected `Line`, got `dict` - at `\$\[0\]`"),
        (Any, {"pair": (1, 2)}, "pair"),
        (Any, Said("a"), "Said"),
        (int, "7", "Expected `int`"),
        (None, 0, "Expected `null`"),
    ],
)
def test_a_result_that_would_come_back_changed_fails_once_with_its_path(kind, value, said):
    make = Action.declare("make", success=kind, retry=RetryPolicy())
    with (
        TestEngine(implementations=[make.implement(lambda: calls.append("made") or value)]) as engine,
        pytest.raises(InvalidValue, match=f"the result of make cannot be stored.*{said}"),
    ):
        engine.run(make())
    assert calls == ["made"]


def test_no_step_sees_what_another_did_to_its_copy_of_a_value(virtual):
    @action
    async def spoil(items: list[int]) -> list[int]:
        items.append(len(items))
        return items

    @flow
    def twice() -> Node[list[list[int]]]:
        first = spoil([])
        return spoil(first.output).then(
            lambda second: done([first.output, second, spoil(first.output).output])
        )

    assert virtual.run(twice()) == [[0], [0, 1], [0, 1]]


@action
def confirm_order(order: Order) -> Order:
    return order


@flow
def fulfil(order: Order) -> Node[list[Order]]:
    confirmed = confirm_order(order)
    return confirmed.then(wait_for("go")).then(done([order, confirmed.output]))


def test_a_nested_model_is_read_in_a_new_process_as_an_equal_model(open_engine, location):
    engine = open_engine()
    parked(engine.start(fulfil(ORDER), id="run"))
    engine.close()
    source = """
        import sys
        from flowkit import Engine
        from tests.flowkit.test_values import ORDER, fulfil

        with Engine(sys.argv[1], flows=[fulfil]) as engine:
            engine.signal("run", "go")
            print(engine.handle("run").result() == [ORDER, ORDER])
    """
    assert output_of(source, location) == "True"


DECLINING = """
    import sys
    from decimal import Decimal
    from flowkit import Engine, action, wait_for

    class Declined(LookupError):
        def __init__(self, *, card, amount):
            super().__init__(f"{card} cannot pay {amount}")
            self.card, self.amount = card, amount

    @action
    def charge() -> None:
        print("charged")
        raise Declined(card="visa", amount=Decimal("9.50"))

    @action
    async def checkout() -> None:
        try:
            await charge()
        except Declined as error:
            print(error.card, repr(error.amount))
            await wait_for("go")
            raise

    with Engine(sys.argv[1]) as engine:
        try:
            engine.run(checkout(), id="run")
        except Declined as error:
            print(error)
"""


def test_an_error_with_required_keywords_takes_the_same_branch_after_a_kill(open_engine, location):
    onlooker = open_engine(worker=False)
    with python(DECLINING, location) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["charged\n", "visa Decimal('9.50')\n"]
    onlooker.signal("run", "go")
    assert output_of(DECLINING, location).splitlines() == ["visa Decimal('9.50')", "visa cannot pay 9.50"]
    with pytest.raises(LookupError, match=r"visa cannot pay 9\.50") as raised:
        onlooker.handle("run").result()
    assert raised.value.amount == Decimal("9.50")
    assert "Declined: visa cannot pay" in command("flowkit", "-j", location, "show", "run").stdout


@dataclass(frozen=True)
class Frozen(Exception):
    status: int


class Holds(Exception):
    def __init__(self, response):
        self.response, self.said = response, [Said("a")]
        self.order = ORDER

    def __str__(self):
        return f"status {self.response.__name__}"


@pytest.mark.parametrize(
    ("raises", "names"),
    [
        (lambda: Path("/no/such/file").read_text(), "errno filename strerror"),
        (lambda: b"\xff".decode(), "encoding object start reason"),
        (lambda: {}[("a", 1)], ""),
        (lambda: __import__("json").loads("{"), "lineno colno doc"),
        (lambda: __import__("no_such_module"), "name"),
        (lambda: compile("a b", "file", "exec"), "filename lineno text"),
        (lambda: __import__("subprocess").run(["false"], check=True), "returncode cmd"),
        (lambda: Line(sku="x"), "title"),
    ],
)
def test_an_error_is_rebuilt_with_its_message_and_its_fields(raises, names):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        raises()
    for error in caught_in(raises):
        assert isinstance(error, type(raised.value))
        assert str(error) == str(raised.value)
        assert [getattr(error, name) for name in names.split()] == [
            getattr(raised.value, name) for name in names.split()
        ]


def test_pydantics_error_still_lists_its_faults():
    for error in caught_in(lambda: Line(sku="x")):
        assert [(each["loc"], each["type"]) for each in error.errors()] == [
            (("sku",), "uuid_parsing"),
            (("colour",), "missing"),
        ]


def test_causes_groups_notes_and_the_traceback_are_kept():
    def raises():
        try:
            raise Frozen(503)
        except Frozen as cause:
            group = ExceptionGroup("two", [KeyError("a"), ExceptionGroup("one", [OSError(2, "gone")])])
            group.add_note("while fetching")
            raise group from cause

    for error in caught_in(raises):
        assert (type(error.__cause__), error.__cause__.status) == (Frozen, 503)
        assert error.subgroup(FileNotFoundError).exceptions[0].exceptions[0].errno == 2
        assert error.__notes__[0] == "while fetching"
        assert "raise group from cause" in error.__notes__[1]


def test_an_attribute_that_could_not_be_recorded_says_why():
    def raises():
        raise Holds(logging)

    for error in caught_in(raises):
        assert (isinstance(error, Holds), str(error), error.order) == (True, "status logging", ORDER)
        with pytest.raises(AttributeError, match="not recorded, since its type, module, has no stored form"):
            _ = error.response


@pytest.mark.slow
def test_fifty_megabytes_pass_and_a_value_over_the_limit_fails_once(engine):
    @action(retry=RetryPolicy())
    def produce(size: int) -> str:
        calls.append(size)
        return "x" * size

    measured = flow(lambda size: produce(size).map(len), name="measured")
    assert engine.run(measured(50_000_000)) == 50_000_000
    with pytest.raises(InvalidValue, match=r"result of produce takes 67,108,865 bytes.*67,108,864"):
        engine.run(measured(MAX_VALUE_BYTES + 1))
    assert len(calls) == 2
    assert len(repr(engine.runs())) < 2000


TOKEN = 'tok/en "9f2c" é'


@pytest.mark.sqlite_only
def test_a_secret_is_in_no_file_log_or_listing_and_the_run_resumes(open_engine, location, clock, monkeypatch):
    @action(retry=RetryPolicy(initial=3600, max_delay=3600))
    def call_api(token: Secret) -> str:
        value = token.reveal()
        step().log.info("calling", headers={"Authorization": value})
        step().emit({"using": value})
        if step().attempt == 1:
            error = PermissionError(f"{value} was refused", {"token": value})
            error.request = value.encode()
            raise error from KeyError(value)
        return "accepted" if value == TOKEN else "refused"

    monkeypatch.setenv("API_TOKEN", TOKEN)
    with structlog.testing.capture_logs() as logs:
        first = open_engine(clock=clock)
        parked(first.start(call_api(Secret.env("API_TOKEN")), id="run"))
        files = [path.read_bytes() for path in Path(location).parent.rglob("*") if path.is_file()]
        shown = command("flowkit", "show", "run", "--journal", location)
        first.close()
        clock.advance(datetime.timedelta(hours=1))
        assert open_engine(clock=clock, flows=[call_api]).handle("run").result() == "accepted"
    for text in (b"".join(files).decode(errors="ignore"), repr(logs), shown.stdout):
        assert "<secret API_TOKEN>" in text
        assert "9f2c" not in text


@pytest.mark.parametrize("leak", ["question", "child", "key", "undo", "argument"])
def test_a_revealed_secret_is_not_recorded_by_way_of_another_step(virtual, monkeypatch, leak):
    @action(idempotency_key=(lambda text: text) if leak == "key" else None)
    async def use(text: str) -> None: ...

    @action
    async def careless(token: Secret) -> str:
        value = token.reveal()
        if leak == "question":
            await ask(f"Is {value} right?")
        elif leak == "child":
            await flow(lambda text: use(text), name="child").child(value)
        elif leak == "undo":
            await use("").undo(use(value))
        else:
            await use(value)
        return value

    monkeypatch.setenv("API_TOKEN", TOKEN)
    with pytest.raises(InvalidValue, match="the secret API_TOKEN"):
        virtual.run(careless(Secret.env("API_TOKEN")))
    assert b"9f2c" not in msgspec.json.encode([record.event for record in virtual.journal.events()])
