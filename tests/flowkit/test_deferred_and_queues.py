import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from flowkit import (
    Defect,
    Deferred,
    Node,
    Queue,
    Refused,
    action,
    done,
    each,
    first_success,
    flow,
    gather,
    step,
)
from flowkit.errors import InvalidValue
from flowkit.testing import TestEngine
from tools.harness.processes import eventually


@dataclass
class Receipt:
    cents: int


paid = Deferred("paid", Receipt)
refunded = Deferred("refunded", Receipt)
squares = Queue("squares", int, int)


@action
async def hand_out(token: str) -> str:
    return token


@flow
def order() -> Node[Receipt | str]:
    return hand_out(paid.token().output).then(
        paid.wait().catch(LookupError, lambda error: done(error).map(str))
    )


@flow
def squared(count: int) -> Node[list[int]]:
    return each(range(count), squares.process)


def waiting_order(engine):
    handle = engine.start(order())
    engine.settle()
    return handle, handle.steps()[1].value


def test_the_first_completion_stands(virtual):
    handle, token = waiting_order(virtual)
    assert token == paid.token_for("order", handle.id)
    assert paid.succeed(virtual, token, Receipt(5))
    assert not paid.fail(virtual, token, LookupError("late"))
    assert handle.result() == Receipt(5)


def test_of_a_success_and_a_failure_at_once_one_is_stored(open_engine):
    engine, token, together = open_engine(), paid.token_for("order", "order"), threading.Barrier(2)
    handle = engine.start(order(), id="order")

    def complete(how, outcome):
        outside = open_engine(worker=False)
        together.wait()
        return how(outside, token, outcome)

    with ThreadPoolExecutor() as threads:
        won = list(threads.map(complete, [paid.succeed, paid.fail], [Receipt(5), LookupError("declined")]))
    assert (won, handle.result()) in [([True, False], Receipt(5)), ([False, True], "declined")]


def test_a_wait_by_token_is_refused_unless_the_token_is_the_runs_own(virtual):
    @flow
    def by_token(token: str) -> Node[Receipt]:
        return paid.wait(token)

    token = paid.token_for("by_token", "own")
    handle = virtual.start(by_token(token), id="own")
    for id, wrong, code in [
        ("other", token, "foreign_execution"),
        ("renamed", refunded.token_for("by_token", "renamed"), "deferred_mismatch"),
        ("cut", token[:-3], "malformed_token"),
    ]:
        with pytest.raises(Refused) as refusal:
            virtual.run(by_token(wrong), id=id)
        assert refusal.value.code == code
    paid.succeed(virtual, token, Receipt(5))
    assert handle.result() == Receipt(5)


def test_a_failure_reaches_the_wait_as_its_own_class(virtual):
    handle, token = waiting_order(virtual)
    paid.fail(virtual, token, LookupError("no such card"))
    assert handle.result() == "no such card"


def test_a_deferred_that_will_never_complete_ends_the_run(virtual):
    handle, token = waiting_order(virtual)
    paid.fail(virtual, token)
    with pytest.raises(Defect, match="never be completed"):
        handle.result()


def test_a_wrong_token_or_value_changes_nothing(virtual):
    handle, token = waiting_order(virtual)
    before = list(virtual.journal.events())
    for deferred, text, code in [
        (refunded, token, "deferred_mismatch"),
        (paid, token[:-3], "malformed_token"),
    ]:
        with pytest.raises(Refused) as refusal:
            deferred.succeed(virtual, text, Receipt(1))
        assert refusal.value.code == code
    with pytest.raises(InvalidValue, match=r"\$\.cents"):
        paid.succeed(virtual, token, Receipt("five"))
    assert (list(virtual.journal.events()), handle.status()) == (before, "suspended")


def test_a_race_of_deferreds_goes_past_a_failure_and_survives_every_crash():
    @flow
    def either() -> Node[Receipt]:
        return first_success(paid.wait(), refunded.wait())

    for engine in TestEngine.crashing_at_every_commit():
        handle = engine.start(either(), id="either")
        paid.fail(engine, paid.token_for("either", "either"), OSError())
        engine.settle()
        refunded.succeed(engine, refunded.token_for("either", "either"), Receipt(-5))
        assert handle.result() == Receipt(-5)


@pytest.mark.parametrize(("cents", "expected"), [(4, (Receipt(25), Receipt(25))), (0, ("failed", "failed"))])
def test_into_shares_how_a_node_ended(virtual, cents, expected):
    @action
    async def charge(cents: int) -> Receipt:
        return Receipt(100 // cents)

    @flow
    def both(cents: int) -> Node[tuple[Receipt | str, ...]]:
        nodes = paid.wait(), paid.into(charge(cents))
        return gather(*(node.catch(ZeroDivisionError, done("failed")) for node in nodes))

    assert virtual.run(both(cents)) == expected


def test_each_worker_of_a_queue_takes_only_as_many_items_as_it_said(open_engine):
    handle = open_engine().start(squared(6))
    eventually(lambda: handle.status() == "suspended")
    gate, taken = threading.Event(), []

    def square(number):
        taken.append(number)
        gate.wait()
        return number**2

    first = open_engine(implementations=[squares.worker(square, concurrency=2)])
    open_engine(implementations=[squares.worker(square)])
    eventually(lambda: len(taken) == 3)
    assert (sorted(taken), len(first.runs(flow="squares", status="pending"))) == ([0, 1, 2], 3)
    gate.set()
    assert handle.result() == [0, 1, 4, 9, 16, 25]


def test_an_interrupted_item_goes_to_another_worker_under_the_same_key(open_engine):
    keys = []

    async def stall(number):
        keys.append(step().idempotency_key)
        await asyncio.Event().wait()

    async def refuse(number):
        keys.append(step().idempotency_key)
        raise OverflowError(number)

    handle = open_engine().start(squared(1))
    first = open_engine(implementations=[squares.worker(stall)])
    eventually(lambda: keys)
    first.close()
    open_engine(implementations=[squares.worker(refuse)])
    with pytest.raises(OverflowError):
        handle.result()
    assert keys == [keys[0]] * 2


def test_offers_with_one_key_are_two_items_whose_handler_sees_that_key():
    mail = Queue("mail", str, str, idempotency_key=lambda address: f"welcome/{address}")

    @flow
    def twice() -> Node[tuple[str, str]]:
        return gather(mail.process("rei"), mail.process("rei"))

    with TestEngine(implementations=[mail.worker(lambda address: step().idempotency_key)]) as engine:
        assert (engine.run(twice()), len(engine.runs(flow="mail"))) == (("welcome/rei",) * 2, 2)
