"""The test kit: its fakes, its timeouts, its crashes, and the stand-in for `step()`."""

import asyncio
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass

import pytest

from flowkit import (
    DeclarationError,
    Engine,
    HumanTaskFailed,
    Node,
    NodeTimeout,
    PlanError,
    QuestionTimeout,
    RetryPolicy,
    Step,
    StepTimeout,
    Stuck,
    action,
    ask,
    ask_json,
    confirm,
    done,
    each,
    flow,
    gather,
    select,
    step,
)
from flowkit.errors import InvalidValue
from flowkit.testing import START, FakeStep, TestEngine, hang
from flowkit.workspace import CapabilityDenied
from journal import Journal
from tools.harness.bank import Noted


@dataclass
class Receipt:
    order: str
    cents: int


@action
def price(order: str) -> int:
    return 100 * len(order)


@action(tier="irreversible")
def charge(order: str, cents: int) -> Receipt:
    raise AssertionError("the real thing ran")


@flow
def pay(order: str, cents: int) -> Node[Receipt]:
    return charge(order, cents)


@flow
def inline(order: str) -> Node[int]:
    return done(pay(order, price(order).output).output.cents)


@flow
def as_child(order: str) -> Node[int]:
    return done(pay.child(order, price(order).output).output.cents)


@flow
def for_each(order: str) -> Node[int]:
    return each([order], inline).map(sum)


@action
async def in_code(order: str) -> int:
    return (await pay(order, await price(order))).cents


@action
def in_thread(order: str) -> int:
    return as_child(order).run()


async def pays_later(order, cents):
    return Receipt(order, cents)


@pytest.mark.parametrize("caller", [inline, as_child, for_each, in_code, in_thread])
@pytest.mark.parametrize("fake", [Receipt, pays_later, lambda order, cents: done(Receipt(order, cents))])
@pytest.mark.slow
def test_a_faked_flow_gets_real_arguments_and_gives_the_result(caller, fake):
    for engine in TestEngine.crashing_at_every_commit(fakes={pay: fake}):
        assert engine.run(caller("tea")) == 300


def test_a_flows_fake_is_held_to_its_types_and_may_fail():
    def declined(order, cents):
        raise LookupError(order)

    with TestEngine(fakes={pay: lambda order, cents: "paid"}) as engine, pytest.raises(InvalidValue):
        engine.run(inline("tea"))
    with TestEngine(fakes={pay: declined}) as engine, pytest.raises(LookupError, match="tea"):
        engine.run(as_child("tea"))


def test_a_flow_is_faked_only_in_its_own_engine():
    with TestEngine(fakes={pay: Receipt}) as faking, TestEngine() as other:
        assert faking.run(pay("tea", 1)) == Receipt("tea", 1)
        with pytest.raises(PlanError, match="charge is irreversible"):
            other.run(pay("tea", 1))


@flow
def interview() -> Node[tuple[str, bool, str, Receipt]]:
    return gather(ask("Name?"), confirm("Sure?"), select("Which?", ["a", "b"]), ask_json("Proof?", Receipt))


@flow
def delegate() -> Node[tuple[str, bool, str, Receipt]]:
    return interview.child()


@flow
def gate() -> Node[bool]:
    return confirm("Ship?", timeout=60, max_attempts=2)


def test_each_kind_of_question_can_be_faked_even_in_a_child():
    fakes = {
        ask: lambda question: question.prompt.upper(),
        confirm: lambda question: False,
        select: lambda question: question.options[-1],
        ask_json: lambda question: Receipt("tea", 1),
    }
    for engine in TestEngine.crashing_at_every_commit(fakes=fakes):
        assert engine.run(delegate()) == ("NAME?", False, "b", Receipt("tea", 1))


def test_a_question_that_no_fake_answers_stays_open():
    with TestEngine(fakes={confirm: lambda question: None, ask: lambda question: "Ada"}) as engine:
        with pytest.raises(Stuck):
            engine.run(interview())
        assert {question.kind for question in engine.questions()} == {"confirm", "select", "json"}
        with pytest.raises(QuestionTimeout):
            engine.run(gate())


def test_a_faked_answer_that_does_not_fit_is_sent_back():
    fakes = {confirm: lambda question: "maybe"}
    with TestEngine(fakes=fakes) as engine, pytest.raises(HumanTaskFailed, match="all 2 answers"):
        engine.run(gate())


def test_a_fakes_own_assertion_reaches_the_test():
    def answer(question):
        assert question.prompt == "Deploy?"

    with TestEngine(fakes={confirm: answer}) as engine, pytest.raises(AssertionError, match="Ship"):
        engine.run(gate())


@pytest.mark.parametrize(
    ("fakes", "message"),
    [
        ({charge: lambda order: None}, r"the fake of charge takes \(order\), and must take \(order, cents\)"),
        ({charge: lambda cents, order: None}, "must take"),
        ({price: lambda order, tax: None}, "must take"),
        ({pay: lambda: None}, r"the fake of pay takes \(\), and must take \(order, cents\)"),
        ({confirm: lambda: True}, "take just the question"),
        ({ask: hang}, "must be synchronous"),
        ({confirm: True}, "must be a plain function"),
        ({pay: charge}, "must be a plain function"),
        ({"charge": print}, "cannot be faked"),
        ({price.fn: print}, "cannot be faked"),
    ],
)
def test_a_fake_that_does_not_fit_is_refused(fakes, message):
    with pytest.raises(DeclarationError, match=message):
        TestEngine(fakes=fakes)


@action(timeout=120, retry=RetryPolicy(max_attempts=2, initial=1))
async def fetch() -> str:
    await asyncio.sleep(0.4)
    return f"attempt {step().attempt}"


@action(timeout=120)
def fetch_in_thread() -> str:
    time.sleep(0.4)
    return "attempt 1"


@pytest.mark.parametrize("slow", [fetch, fetch_in_thread])
def test_a_slow_step_does_not_time_out_however_far_the_clock_is_moved(slow):
    with TestEngine() as engine:
        handle = engine.start(slow())
        engine.advance(3600)
        assert [handle.result(), engine.run(slow())] == ["attempt 1"] * 2


def test_a_step_that_really_outlasts_its_timeout_meets_it():
    @action(timeout=0.01)
    async def slow() -> None:
        await asyncio.sleep(5)

    with TestEngine() as engine, pytest.raises(StepTimeout):
        engine.run(slow())


@pytest.mark.parametrize(("slow", "seconds"), [(fetch, 241), (fetch_in_thread, 120)])
def test_a_fake_that_hangs_meets_its_timeout_in_virtual_time_alone(slow, seconds):
    with TestEngine(fakes={slow: hang}, hang_after=3600) as engine:
        with pytest.raises(StepTimeout):
            engine.run(slow())
        assert engine.clock.now() == START + seconds * 1000


def test_a_fake_may_hang_once():
    async def flaky():
        return await (hang() if step().attempt == 1 else fetch.fn())

    with TestEngine(fakes={fetch: flaky}, hang_after=3600) as engine:
        assert engine.run(fetch()) == "attempt 2"


def test_a_hang_meets_a_nodes_timeout_and_without_any_is_stuck():
    @flow
    def bounded() -> Node[int]:
        return inline("tea").timeout(60)

    with TestEngine(fakes={pay: hang}) as engine:
        with pytest.raises(NodeTimeout):
            engine.run(bounded())
        with pytest.raises(Stuck):
            engine.run(inline("tea"))


def test_the_guess_that_a_step_hangs_is_not_silent(monkeypatch, caplog):
    monkeypatch.setattr("flowkit.engine.simulation.HANG_AFTER_SECONDS", 0.01)
    with TestEngine(hang_after=0.01) as engine, pytest.raises(StepTimeout):
        engine.run(fetch_in_thread())
    assert "raise `TestEngine(hang_after=)`" in caplog.text


@pytest.mark.parametrize("transactional", [False, True])
def test_a_crash_falls_between_a_steps_code_and_its_commit(transactional):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:

        @action(name="insert", transactional=transactional)
        def insert() -> None:
            database.execute("INSERT INTO rows VALUES (1)")
            if transactional:
                step().tx.append("notes", Noted("once"))

        database.execute("CREATE TABLE rows (x)")
        counts = set()
        for engine in TestEngine.crashing_at_every_commit():
            engine.run(insert())
            counts.add(database.execute("DELETE FROM rows").rowcount)
            assert len(list(engine.journal.events(stream="notes"))) == transactional
    assert counts == {1, 2}


@action
async def export(rows: list[int]) -> str:
    attempt = step()
    attempt.log.info("exporting", rows=len(rows))
    for row in rows:
        attempt.emit({"at": row})
        attempt.stream("rows", int).write(row)
        await attempt.stream("rows", int).drain()
    return f"{attempt.resource(str)} {attempt.idempotency_key} {attempt.attempt} {attempt.run_id}"


def test_a_bare_function_runs_with_a_stand_in_that_keeps_what_it_reports():
    with FakeStep(attempt=3, idempotency_key="k", run_id="r", resources=["db"]) as fake:
        assert asyncio.run(export.fn([1, 2])) == "db k 3 r"
    assert fake.progress == [{"at": 1}, {"at": 2}]
    assert fake.streams == {"rows": [1, 2]}
    assert fake.logs == [{"event": "exporting", "level": "info", "rows": 2}]
    with pytest.raises(PlanError, match="only inside an action"):
        step()


def test_the_stand_in_has_all_of_step(tmp_path):
    with Journal(":memory:") as journal, journal.write() as tx, FakeStep(transaction=tx, workspace=tmp_path):
        assert [name for name in vars(Step) if name[0] != "_" and not hasattr(step(), name)] == []
        step().fs.write_text("out.txt", "hello")
        assert step().tx is tx
        step().after_commit(print)
        assert step().after_commits == [print]
    assert (tmp_path / "out.txt").read_text() == "hello"


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda: step().stream("rows", int).write("one"), InvalidValue),
        (lambda: step().emit(object()), InvalidValue),
        (lambda: step().resource(int), DeclarationError),
        (lambda: step().tx, DeclarationError),
        (lambda: step().require("model:call", "any"), CapabilityDenied),
    ],
)
def test_the_stand_in_refuses_what_an_engine_would(use, error):
    @action(name="uses", capabilities=[])
    def uses() -> None:
        use()

    with Engine(":memory:") as engine, pytest.raises(error):
        engine.run(uses())
    with FakeStep(capabilities=[]), pytest.raises(error):
        uses.fn()


def test_a_node_under_the_stand_in_needs_a_runtime():
    with FakeStep(), pytest.raises(PlanError, match="use_runtime"):
        in_thread.fn("tea")
