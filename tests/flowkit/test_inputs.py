"""No recorded result stands for another input, and nobody's argument is changed by somebody else."""

import asyncio
import itertools
import sys
import threading
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pydantic
import pytest

from flowkit import (
    Node,
    NodeTimeout,
    PlanError,
    Refused,
    Stuck,
    WaitTimeout,
    action,
    compute,
    confirm,
    done,
    each,
    flow,
    gather,
    receive,
    sleep,
    wait_for,
)
from tests.support.running import calls, lines_of, note, parked
from tools.harness.processes import started

table = {}


@pytest.fixture(autouse=True)
def _empty_table():
    table.clear()


def looked_up(key):
    return done(key).map(lambda key: table[key]).output


def woken(engine, node, **changes):
    """Start a run, let it park, change the table, and wake it."""
    handle = engine.start(node)
    engine.settle()
    table.update(changes)
    engine.signal(handle.id, "go")
    return handle


@action
async def take(value: object) -> object:
    calls.append(value)
    return value


@flow
def after_a_step() -> Node[object]:
    return take(looked_up("x")).then(wait_for("go")).then(note("next"))


@action
async def in_plain_code() -> str:
    await take(table["x"])
    await wait_for("go")
    return await note("next")


@flow
def in_the_body() -> Node[object]:
    return take(table["x"]).then(wait_for("go")).then(note("next"))


@pytest.mark.parametrize("program", [after_a_step, in_plain_code, in_the_body])
def test_a_changed_input_stops_the_run_and_names_both(virtual, program):
    table["x"] = "staging"
    handle = woken(virtual, program(), x="production")
    with pytest.raises(
        Stuck, match=r'take was started with .*"staging".* given .*"production".* adopt'
    ) as stuck:
        handle.result()
    assert (stuck.value.status, calls) == ("plan_changed", ["staging"])
    assert "code has changed" not in str(stuck.value)
    handle.adopt()
    assert (handle.result(), calls) == ("next", ["staging", "production", "next"])


def choosing():
    return rows().branch(lambda _: table["x"], then=note("paid"), otherwise=note("rejected"))


def mapping():
    return note(rows().map(lambda _: "paid" * (1 // table["x"])).output).catch(Exception, note("sorry"))


@pytest.mark.parametrize("in_code", [False, True])
@pytest.mark.parametrize("part", [choosing, mapping])
def test_a_test_or_a_callback_that_now_leads_elsewhere_stops_the_run(virtual, part, in_code):
    @flow
    def planned() -> Node[object]:
        return gather(part(), wait_for("go"))

    @action
    async def coded() -> object:
        return await planned()

    table["x"] = 1
    handle = woken(virtual, coded() if in_code else planned(), x=0)
    with pytest.raises(Stuck, match=r"no longer comes to (coded/)?note"):
        handle.result()
    assert calls == ["paid"]
    handle.adopt()
    assert handle.result()[0] == ("rejected" if part is choosing else "sorry")


def test_code_that_fails_before_it_has_caught_up_undoes_nothing(virtual):
    @action
    async def order() -> str:
        await note("charged").undo(note("refunded"))
        await take(1 // table["x"])
        await wait_for("go")
        return "shipped"

    table["x"] = 1
    handle = woken(virtual, order(), x=0)
    with pytest.raises(Stuck, match="raises ZeroDivisionError"):
        handle.result()
    table["x"] = 1
    handle.resume()
    assert (handle.result(), calls) == ("shipped", ["charged", 1])


def test_a_change_far_into_a_long_input_is_noticed(virtual):
    table["x"] = "a" * 5000 + "b"
    with pytest.raises(Stuck, match="differs further on"):
        woken(virtual, after_a_step(), x="a" * 5000 + "c").result()


def test_the_order_of_a_dicts_keys_is_no_change(virtual):
    table["x"] = [{"a": 1, "b": {"c": 2, "d": 3}}]
    assert woken(virtual, after_a_step(), x=[{"b": {"d": 3, "c": 2}, "a": 1}]).result() == "next"


def test_an_answer_is_not_taken_for_another_question(virtual):
    @flow
    def approve() -> Node[bool]:
        return confirm(looked_up("x"))

    table["x"] = "Pay order 1?"
    handle = virtual.start(approve())
    virtual.settle()
    table["x"] = "Pay order 2?"
    virtual.answer(virtual.questions()[0].token, True)
    with pytest.raises(Stuck, match=r"order 1.*order 2"):
        handle.result()


def test_a_step_that_has_not_begun_takes_its_new_input(virtual):
    @flow
    def later() -> Node[object]:
        return wait_for("go").then(take(looked_up("x")))

    table["x"] = 1
    assert woken(virtual, later(), x=2).result() == 2


@flow
def fan_out() -> Node[list[str]]:
    def one(name):
        return note("token").then(note(name)).then(wait_for("go")).then(done(name))

    return each(looked_up("x"), one, concurrency=3)


def test_items_are_matched_by_input_and_occurrence(virtual):
    table["x"] = ["a", "b", "a", "c", "d"]
    handle = woken(virtual, fan_out(), x=["d", "a", "c", "b", "a"])
    assert handle.result() == ["d", "a", "c", "b", "a"]
    assert sorted(each for each in calls if each != "token") == ["a", "a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("now", "said", "then_run"),
    [
        (["a", "b", "c"], "had 2 items, and now 3", ["c"]),
        (["b"], "had 2 items, and now 1", []),
        (["b", "z"], r'"a".* given .*"z"', ["z"]),
    ],
)
def test_other_items_stop_the_run_until_it_is_adopted(virtual, now, said, then_run):
    table["x"] = ["a", "b"]
    handle = woken(virtual, fan_out(), x=now)
    with pytest.raises(Stuck, match=said):
        handle.result()
    assert calls == ["token", "token", "a", "b"]
    handle.adopt()
    assert handle.result() == now
    assert [each for each in calls[4:] if each != "token"] == then_run


def test_a_list_that_was_empty_does_not_grow_unseen(virtual):
    @flow
    def none_at_first() -> Node[object]:
        return each(looked_up("x"), note).then(wait_for("go"))

    table["x"] = []
    with pytest.raises(Stuck, match="had 0 items"):
        woken(virtual, none_at_first(), x=["a"]).result()
    assert calls == []


MAILER = """
import os, sys
from flowkit import Engine, Node, action, each, flow
from tests.support.running import lines_of, write_line

@action
def everyone() -> list[str]:
    return ["ada", "bo", "cy", "di", "ed", "flo", "gus", "hal"] * 2

@action
def mail(name: str) -> None:
    if sys.argv[2] == "1" and len(lines_of("sent")) == 4:
        os._exit(9)
    write_line("sent", name)

@flow
def mail_each_once() -> Node[list[None]]:
    return each(everyone().map(lambda names: list(set(names))).output, mail, concurrency=1)

with Engine(sys.argv[1]) as engine:
    engine.run(mail_each_once(), id="once")
"""


def test_another_hash_seed_after_a_kill_mails_everyone_once(location, tmp_path):
    (script := tmp_path / "app.py").write_text(MAILER)
    for seed, code in (("1", 9), ("2", 0)):
        with started(
            sys.executable, script, location, seed, cwd=tmp_path, env={"PYTHONHASHSEED": seed}
        ) as app:
            assert app.wait() == code
    assert sorted(lines_of(tmp_path / "sent")) == ["ada", "bo", "cy", "di", "ed", "flo", "gus", "hal"]


@dataclass
class Basket:
    items: list[str]


class Cart(pydantic.BaseModel):
    items: list[str]


class Bag:
    def __init__(self, items):
        self.items = items


def grouped(items):
    return defaultdict(list, key=items)


@action
async def rows() -> list[str]:
    return ["header", "a"]


@pytest.mark.parametrize(
    ("wrap", "items_of"),
    [
        (list, lambda value: value),
        (lambda items: ({"key": items},), lambda value: value[0]["key"]),
        (grouped, lambda value: value["key"]),
        (Basket, lambda value: value.items),
        (lambda items: Cart(items=items), lambda value: value.items),
        (Bag, lambda value: value.items),
    ],
)
def test_a_callback_that_changes_its_argument_changes_nobody_elses(virtual, wrap, items_of):
    def pop(value):
        return items_of(value).pop(0)

    @flow
    def sharing() -> Node[list[str]]:
        shared = rows().map(wrap)
        tested = shared.branch(pop, then=shared.map(pop), otherwise=done(""))
        per_item = each([1, 2], lambda _: compute(pop, shared.output)).map(lambda firsts: firsts[1])
        return gather([shared.map(pop), tested, per_item])

    assert virtual.run(sharing()) == ["header"] * 3


def test_a_constant_is_fresh_for_each_item_and_a_live_object_is_not_copied(virtual):
    client = Bag([threading.Lock()])

    def append(item, seen, given):
        seen.append(item)
        return len(seen) if given is client else -1

    @flow
    def sharing() -> Node[list[int]]:
        return each([1, 2], lambda item: compute(append, item, [], client))

    assert virtual.run(sharing()) == [1, 1]


def test_plain_code_that_changes_a_result_does_not_change_the_node(virtual):
    @action
    async def careless() -> list[object]:
        (await (node := rows())).clear()
        return [await node, await take(node.output)]

    assert virtual.run(careless()) == [["header", "a"]] * 2


@dataclass
class Order:
    id: uuid.UUID = field(default_factory=uuid.uuid4)


@action
async def pay(order: Order) -> None:
    calls.append("paid")


@flow
def impure() -> Node[None]:
    return note("first").then(pay(Order()))


@flow
def impure_later() -> Node[None]:
    return impure.to()


@flow
def impure_child() -> Node[None]:
    return impure.child()


@action
async def impure_in_code() -> None:
    await impure()


@pytest.mark.parametrize("program", [impure, impure_later, impure_child, impure_in_code])
def test_a_body_that_plans_differently_each_time_is_refused_before_its_first_step(virtual, program):
    with pytest.raises(PlanError, match=r"test_inputs.py:\d+: impure plans pay differently.*\.key"):
        virtual.run(program())
    assert calls == []


def test_with_a_key_the_arguments_are_no_part_of_the_match(virtual):
    now = itertools.count()

    @flow
    def planned() -> Node[object]:
        return gather(take(next(now)).key("stamp"), wait_for("go"), coded())

    @action
    async def coded() -> object:
        stamp = await take(f"at {next(now)}").key("stamp")
        await wait_for("go")
        return stamp

    first, _, second = woken(virtual, planned()).result()
    assert calls == [first, second]


def test_a_key_makes_no_second_step(virtual):
    @flow
    def both() -> Node[object]:
        paid = note("paid")
        return gather(paid.key("charge"), take(paid.output))

    assert (virtual.run(both()), calls) == (["paid", "paid"], ["paid", "paid"])


def test_a_keyed_wait_keeps_its_first_question_and_its_first_time(virtual):
    @action
    async def waiting() -> bool:
        now = datetime.fromtimestamp(virtual.clock.now() / 1000, UTC)
        await sleep(until=now + timedelta(hours=1)).key("an hour")
        return await confirm(f"Ship at {virtual.clock.now()}?").key("ship")

    handle = virtual.start(waiting())
    virtual.advance(3601)
    virtual.answer(virtual.questions()[0].token, True)
    assert handle.result() is True


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        (lambda: gather(rows(), rows()).key("both"), "not one step"),
        (lambda: after_a_step().key("flow"), "not one step"),
        (lambda: rows().key("a").key("b"), "has the key 'a'"),
        (lambda: rows().key(7), "a key is text"),
        (lambda: each(["a"], lambda name: rows().key(name)), "one serves every item"),
        (lambda: rows().timeout(-1), "a timeout must be"),
    ],
)
def test_a_bad_key_or_timeout_is_refused_with_its_line(plan, said):
    with pytest.raises(PlanError, match=rf"test_inputs.py:\d+: .*{said}"):
        plan()


@action
async def never_ends(_: object = None) -> None:
    await asyncio.Event().wait()


@pytest.mark.parametrize("in_code", [False, True])
@pytest.mark.parametrize(("signal_after", "expected"), [(3000, "went"), (4000, "late")])
def test_a_timeout_bounds_a_wait_across_a_park(virtual, in_code, signal_after, expected):
    @flow
    def planned() -> Node[str]:
        return wait_for("go", str).timeout(3600).catch(WaitTimeout, wait_for("go").then(done("late")))

    @action
    async def coded() -> str:
        return await planned()

    handle = virtual.start(coded() if in_code else planned())
    virtual.advance(signal_after)
    assert handle.status() == "suspended"
    virtual.signal(handle.id, "go", "went")
    assert handle.result() == expected


def test_a_timeout_interrupts_a_step_and_a_retry_starts_it_afresh(engine):
    @flow
    def bounded() -> Node[None]:
        return never_ends().timeout(0.02)

    handle = engine.start(bounded())
    for _ in range(2):
        with pytest.raises(NodeTimeout, match=r"never_ends did not settle within 0\.02 s"):
            handle.result()
        handle.retry()
    with pytest.raises(TimeoutError):
        handle.result()
    assert len(handle.steps()[0].attempts) == 3


def test_a_calls_time_begins_when_its_arguments_exist(virtual):
    @flow
    def slow_input() -> Node[object]:
        return take(sleep(100).output).timeout(10)

    assert virtual.run(slow_input()) is None


def test_a_receive_that_times_out_takes_nothing(virtual):
    @flow
    def twice() -> Node[int]:
        return receive("m", int).timeout(10).catch(NodeTimeout, receive("m", int))

    handle = virtual.start(twice())
    virtual.advance(20)
    virtual.send(handle.id, "m", 7)
    assert handle.result() == 7


def test_a_bounded_confirm_must_still_be_read(virtual):
    @flow
    def careless() -> Node[str]:
        return confirm("Sure?").timeout(10).then(note("done"))

    with pytest.raises(PlanError, match="never read"):
        virtual.run(careless())


def test_repeating_an_irreversible_step_for_a_new_input_needs_consent(open_engine):
    @action(tier="irreversible")
    async def send(text: str) -> None: ...

    @flow
    def sending() -> Node[object]:
        return send(looked_up("x")).then(wait_for("go"))

    table["x"] = "old"
    handle = parked((engine := open_engine()).start(sending()))
    table["x"] = "new"
    engine.signal(handle.id, "go")
    with pytest.raises(Refused, match="irreversible send"):
        parked(handle, "plan_changed").adopt()
