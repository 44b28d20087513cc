"""`raises=`: the classes come back as they were, are no bugs, and are in no key."""

import asyncio
import enum
import json
import socket
import subprocess
import sys
import threading
import urllib.error
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import ClassVar

import httpx
import pydantic
import pydantic_core
import pytest

from flowkit import (
    Action,
    DeclarationError,
    Engine,
    Fault,
    Graph,
    Node,
    PlanError,
    Queue,
    Secret,
    StepTimeout,
    action,
    done,
    each,
    fail,
    flow,
    prompt_flow,
    wait_for,
)
from flowkit.errors import FlowError
from flowkit.fault import FaultState
from flowkit.testing import TestEngine
from tests.support.running import calls, parked
from tools.harness.processes import PATIENCE


class OutOfStock(Exception):
    """The shelf is empty."""

    def __init__(self, sku: str, *, left: int = 0) -> None:
        super().__init__(f"only {left} of {sku}")
        self.sku, self.left = sku, left


class Discontinued(OutOfStock):
    code = "gone"


class Severity(enum.Enum):
    LOW = 1


@dataclass
class Problem:
    line: int
    severity: Severity


@dataclass
class Invalid(Exception):
    problems: list[Problem]
    by_day: dict[date, Decimal] = field(default_factory=dict)
    limit: ClassVar[threading.Lock] = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Frozen(Exception):
    card: str

    def __str__(self) -> str:
        return f"{self.card} is frozen"


class Slotted(Exception):
    __slots__ = ("seats",)

    def __new__(cls, seats):
        return super().__new__(cls)

    def __init__(self, seats):
        self.seats = seats


class Unannotated(Exception):
    def __init__(self, problems):
        super().__init__("bad")
        self.problems = problems


class DiskFull(OSError):
    def __init__(self, disk: str) -> None:
        super().__init__(28, "full", disk)


class Busy(Exception):
    fault = "wait"


class Person(pydantic.BaseModel):
    age: int


def make_error(name):
    problems = [Problem(3, Severity.LOW)]
    request = httpx.Request("GET", "https://shop.example")
    match name:
        case "pydantic":
            with pytest.raises(pydantic.ValidationError) as raised:
                Person(age="old")
            return raised.value
        case "httpx":
            return httpx.HTTPStatusError("503", request=request, response=httpx.Response(503))
    return {
        "keyword": OutOfStock("nut", left=2),
        "subclass": Discontinued("nut"),
        "dataclass": Invalid(problems, {date(2026, 1, 1): Decimal("1.50")}),
        "frozen": Frozen(card="visa"),
        "slots": Slotted((1, 2)),
        "unannotated": Unannotated(problems),
        "os": DiskFull("sda"),
        "json": json.JSONDecodeError("no", "{", 1),
        "command": subprocess.CalledProcessError(2, ["make"], b"out"),
        "url": urllib.error.URLError("refused"),
    }[name]


TELLING = {
    "keyword": lambda error: (error.sku, error.left),
    "subclass": lambda error: error.sku,
    "dataclass": lambda error: (error.problems, error.by_day),
    "frozen": lambda error: error.card,
    "slots": lambda error: error.seats,
    "unannotated": lambda error: error.problems,
    "os": lambda error: (error.errno, error.filename),
    "json": lambda error: error.colno,
    "command": lambda error: (error.returncode, error.cmd, error.output),
    "url": lambda error: error.reason,
    "pydantic": lambda error: error.errors()[0]["loc"],
    "httpx": lambda error: error.response.status_code,
}
DECLARED = [
    *(OutOfStock, Invalid, Frozen, Slotted, Unannotated, DiskFull, json.JSONDecodeError),
    *(subprocess.CalledProcessError, urllib.error.URLError, pydantic.ValidationError, httpx.HTTPError),
]


def throw(name: str) -> None:
    raise make_error(name)


raising = action(throw, name="raising", raises=DECLARED)
raising_apart = action(throw, name="raising_apart", raises=DECLARED, process=True)
raising_inside = action(throw, name="raising_inside", raises=DECLARED, transactional=True)


def assert_is(name, error):
    original = make_error(name)
    assert type(error) is type(original)
    assert TELLING[name](error) == TELLING[name](original)
    assert str(error).splitlines()[:1] == str(original).splitlines()[:1]
    assert Fault.of(error).kind == "expected"


def error_of(engine, node, **options):
    try:
        engine.run(node, **options)
    except Exception as error:
        return error
    pytest.fail("it did not fail")


@flow
def through_a_child(name: str) -> Node[None]:
    return inline.child(name)


@flow
def inline(name: str) -> Node[None]:
    return raising(name)


@flow
def collected(name: str) -> Node[list[Exception | None]]:
    return each([name], raising, errors="collect")


@action
def check(name: str, error: Exception) -> str:
    assert_is(name, error)
    return "same"


@flow
def caught(name: str) -> Node[str | None]:
    return raising(name).catch(Exception, lambda error: wait_for("go").then(check(name, error)))


@action
async def plain(name: str) -> None:
    try:
        await raising(name)
    except Exception as error:
        assert_is(name, error)
        calls.append("caught")
    await wait_for("go")


@pytest.mark.parametrize("name", TELLING)
def test_an_error_is_its_own_class_wherever_it_is_seen(name):
    with TestEngine() as engine:
        for node in (raising(name), raising_inside(name), through_a_child(name)):
            assert_is(name, error_of(engine, node))
        assert_is(name, engine.run(collected(name))[0])
        handles = engine.start(caught(name)), engine.start(plain(name))
        engine.settle()
        for handle in handles:
            engine.signal(handle.id, "go")
        assert [handle.result() for handle in handles] == ["same", None]
    assert calls == ["caught", "caught"]


def test_it_comes_back_from_a_process_and_to_an_engine_without_the_code(engine, location):
    for name in TELLING:
        assert_is(name, error_of(engine, raising_apart(name), id=name))
    with Engine(location, worker=False) as reader:
        for name in TELLING:
            assert_is(name, reader.handle(name).poll().error)


def test_a_frozen_error_reaches_async_callers_and_comes_from_a_plan(location):
    @flow(raises=Frozen)
    def refuses() -> Node[None]:
        return fail(Frozen(card="visa"))

    async def main():
        async with Engine(location) as engine:
            with pytest.raises(Frozen) as raised:
                await engine.arun(refuses())
        assert_is("frozen", raised.value)

    asyncio.run(main())


def test_what_could_not_be_kept_is_said_in_a_note(virtual):
    error = error_of(virtual, raising("httpx"))
    assert any(note.startswith("Its _request was not recorded") for note in error.__notes__)


def test_a_message_that_needs_what_was_not_kept_stays_the_same(virtual):
    class Locked(Exception):
        def __str__(self):
            return f"locked: {self.lock.locked()}"

    @action(raises=Locked)
    def lock() -> None:
        error = Locked()
        error.lock = threading.Lock()
        raise error

    error = error_of(virtual, lock())
    assert (isinstance(error, Locked), str(error)) == (True, "locked: False")


def test_a_secret_in_a_list_of_records_is_not_kept(engine, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-declared-0123456789")

    @action(raises=Unannotated)
    def leak() -> None:
        raise Unannotated([Problem(Secret.env("SHOP_KEY").reveal(), Severity.LOW)])

    assert not hasattr(error_of(engine, leak()), "problems")
    assert "sk-declared" not in repr(list(engine.journal.events()))


def shop(name):
    class Closed(Exception):
        pass

    class ClosedForGood(Closed):
        pass

    @action(name=f"{name}/enter", raises=Closed)
    def enter() -> None:
        raise ClosedForGood(name)

    @action(name=f"{name}/report")
    def report(error: Exception) -> bool:
        return type(error) is ClosedForGood

    @flow(name=f"{name}/visit")
    def visit() -> Node[bool | None]:
        return enter().catch(Closed, lambda error: wait_for("go").then(report(error)))

    @flow(name=f"{name}/insist")
    def insist() -> Node[list[Exception | None]]:
        return each([1], lambda _: enter(), errors="collect")

    @flow(name=f"{name}/send")
    def send() -> Node[None]:
        return sent.child()

    sent = flow(lambda: enter(), name=f"{name}/sent")
    return ClosedForGood, visit, insist, send


def test_each_product_of_a_factory_gets_its_own_class(virtual):
    for own, visit, insist, send in [shop("first"), shop("second")]:
        handle = virtual.start(visit())
        virtual.settle()
        virtual.signal(handle.id, "go")
        assert handle.result() is True
        assert type(virtual.run(insist())[0]) is own
        assert type(error_of(virtual, send())) is own


SCRIPT = """
import sys
from flowkit import Engine, Fault, action
import flowkit.fault  # It has a namesake.

class Declined(Exception):
    def __init__(self, *, card):
        self.card = card

@action(raises=Declined, process=True)
def pay() -> None:
    raise Declined(card="visa")

def main():
    with Engine(sys.argv[1]) as engine:
        try:
            engine.run(pay(), id="payment")
        except Declined as error:
            print(type(error) is Declined, error.card, Fault.of(error).kind)

if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.slow
def test_a_scripts_class_is_the_same_when_the_script_is_imported(location, tmp_path, order):
    (tmp_path / "payments.py").write_text(SCRIPT)
    for how in (["payments.py"], ["-c", "import payments; payments.main()"])[::order]:
        ran = subprocess.run(
            [sys.executable, *how, location], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
        )
        assert ran.stdout == "True visa expected\n", ran.stderr


# Faults


@action(raises=[OutOfStock, Busy, ConnectionError])
def pick(what: str) -> str:
    if what == "wrapped":
        raise OutOfStock("nut") from KeyError("nut")
    raise {"stock": Discontinued("nut"), "busy": Busy(), "net": ConnectionError(), "bug": KeyError()}[what]


@pytest.mark.parametrize(
    ("what", "fault"),
    [
        ("stock", Fault("expected", "Discontinued/gone")),
        ("wrapped", Fault("expected", "OutOfStock")),
        ("busy", Fault("wait", "Busy")),
        ("bug", Fault("bug", "unregistered")),
    ],
)
def test_a_declared_error_is_no_bug_and_keeps_a_kind_of_its_own(virtual, what, fault):
    assert Fault.of(error_of(virtual, pick(what), id="run")) == fault
    [step] = virtual.handle("run").steps()
    assert (step.error.fault, step.error.declared) == (fault.kind, what != "bug")


def test_the_engines_table_is_more_telling_and_an_expected_failure_goes_to_a_person():
    with TestEngine(faults={ConnectionError: "dependency"}) as engine:
        error_of(engine, pick("net"), id="run")
        assert engine.handle("run").steps()[0].error.fault == "dependency"
    assert Fault("expected", "OutOfStock").respond(FaultState()) == "help"


@pytest.mark.parametrize("via", ["inline", "child", "plain", "round"])
@pytest.mark.parametrize(
    ("raises", "kinds"),
    [(None, ["expected", "bug"]), ([KeyError], ["bug", "expected"]), ([], ["bug", "bug"])],
)
def test_the_last_declaration_that_says_what_it_raises_decides(virtual, via, raises, kinds):
    later = flow(lambda what: pick(what), name="later")
    inner = flow(lambda what: later.to(what) if via == "round" else pick(what), name="inner", raises=raises)
    code = action(lambda what: pick(what).run(), name="code", raises=raises)
    call = {"inline": inner, "child": inner.child, "plain": code, "round": inner}[via]
    outer = inner if via == "round" else flow(lambda what: call(what), name="outer")
    assert [Fault.of(error_of(virtual, outer(what))).kind for what in ("stock", "bug")] == kinds


def test_a_flow_has_no_say_on_the_failure_of_its_argument(virtual):
    @flow(raises=[])
    def wrap(item: str) -> Node[str]:
        return done(item)

    @flow
    def order() -> Node[str]:
        return wrap(pick("stock").output).catch(Exception, lambda error: done(error).map(Fault.of).map(str))

    assert "expected" in virtual.run(order())


def test_a_defect_is_never_declared(virtual):
    @action(raises=FlowError)
    def unstorable() -> int:
        return object()

    assert Fault.of(error_of(virtual, unstorable())).kind == "bug"


def test_actions_without_code_declare_errors_too():
    def refuse(_):
        raise OutOfStock("nut")

    bare = Action.declare("bare", payload={"item": str}, raises=OutOfStock)
    queue = Queue("orders", str, raises=OutOfStock)
    title = prompt_flow(success=str, name="title", raises=OutOfStock)(lambda text: text)
    code = [bare.implement(refuse), queue.worker(refuse), title.action.implement(refuse)]
    with TestEngine(implementations=code) as engine:
        for node in (bare("nut"), queue.process("nut"), title("nut")):
            assert Fault.of(error_of(engine, node)) == Fault("expected", "OutOfStock")
    assert title.action.raises == (OutOfStock,)


# Changing it


class Opaque(Exception):
    """Its attribute is stored with marks that put the whole record into an input's digest."""

    def __init__(self):
        self.note = '"$exact"'
        self.where = {"$tuple": 1}


def release(raises):
    @action(name="reserve", tier="irreversible", raises=raises)
    def reserve() -> None:
        calls.append("reserve")
        raise Opaque

    @action(name="apologise", tier="irreversible", raises=raises)
    def apologise(error: Exception) -> None:
        calls.append("apologise")

    @flow(name="attempt", raises=raises)
    def attempt() -> Node[None]:
        return reserve()

    @flow(name="order", raises=raises)
    def order() -> Node[str]:
        return attempt().catch(Opaque, apologise).then(wait_for("go", str))

    return order


@pytest.mark.parametrize(("before", "after"), [(None, Opaque), (Opaque, None), (Opaque, [KeyError])])
def test_a_parked_run_goes_on_when_raises_is_changed(open_engine, before, after):
    assert Graph.build(release(before)()).digest == Graph.build(release(after)()).digest
    first = open_engine()
    parked(first.start(release(before)(), id="run"))
    first.close()
    second = open_engine(flows=[release(after)])
    second.signal("run", "go", "done")
    assert second.handle("run").result() == "done"
    assert calls == ["reserve", "apologise"]


# Refusals


@dataclass
class HoldsASocket(Exception):
    peer: socket.socket


@pytest.mark.parametrize(
    ("raises", "message"),
    [
        ("OutOfStock", "'OutOfStock' is not an exception class: list classes"),
        (OutOfStock("nut"), "is not an exception class"),
        (OutOfStock | Busy, "is not an exception class"),
        ([Busy, int], "is not an exception class"),
        ({Busy: "wait"}, "not a dict"),
        (Exception, "every bug an expected failure"),
        (KeyboardInterrupt, "raise a subclass of Exception"),
        (PlanError, "is a Defect"),
        (pydantic_core.PydanticCustomError, "raise a class of your own"),
        (HoldsASocket, r"HoldsASocket\.peer cannot be stored .* name the attribute _peer"),
    ],
)
def test_what_could_not_be_rebuilt_is_refused_where_it_is_declared(raises, message):
    for declare in (action, flow):
        with pytest.raises(DeclarationError, match=f"test_declared_errors.py:.*raises= of throw.*{message}"):
            declare(throw, raises=raises)


def test_a_class_that_a_steps_process_could_not_import_is_refused():
    class Local(Exception):
        pass

    with pytest.raises(DeclarationError, match="define it at the top level of a module"):
        action(throw, raises=Local, process=True)
    assert action(throw, raises=(Local, StepTimeout, ExceptionGroup, Local)).raises == (
        Local,
        StepTimeout,
        ExceptionGroup,
    )


def slow_bank() -> None:
    error = TimeoutError("no reply")
    error.host = "bank"
    raise error from ValueError("why")


times_out = action(slow_bank, raises=[TimeoutError])


def facts_of(error):
    return [Fault.of(error).kind, error.host, repr(error.__cause__)]


@action
def catches_on_its_own_loop() -> list[str]:
    async def main():
        try:
            await times_out()
        except TimeoutError as error:
            return facts_of(error)

    return asyncio.run(main())


def test_a_timeout_error_crosses_threads_whole(open_engine):
    engine, expected = open_engine(), ["expected", "bank", "ValueError('why')"]
    for run in (engine.run, lambda node: asyncio.run(engine.arun(node))):
        with pytest.raises(TimeoutError) as raised:
            run(times_out())
        assert facts_of(raised.value) == expected
    assert engine.run(catches_on_its_own_loop()) == expected


@dataclass
class SoldOut(Exception):
    sku: str


def test_an_error_without_a_message_shows_its_fields(virtual):
    @action(raises=[SoldOut])
    def reserve() -> None:
        raise SoldOut(sku="nut")

    handle = virtual.start(reserve())
    virtual.settle()
    assert [str(step.error) for step in handle.steps()] == ['SoldOut: sku="nut"']
