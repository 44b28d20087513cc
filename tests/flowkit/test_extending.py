"""`flowkit.extending`, used as a library would use it."""

import msgspec
import pytest

from flowkit import Node, PlanError, Refused, RetryPolicy, action, ask_json, flow, step, wait_for
from flowkit.errors import InDoubt
from flowkit.extending import (
    ClosureCall,
    Request,
    Suspend,
    answer,
    can_run_nodes,
    find_open,
    is_open,
    outside_commit,
    plain_answer,
    pose,
    send_back,
    unpack,
    wait_action,
    wake,
)
from tests.support.running import calls, note
from tools.harness.processes import eventually


def _pose_by_mail(codec, request: Request) -> object:
    return pose(codec, request, lambda id: {"mailed": "yes"})


def by_mail(question):
    request, kind = unpack(question)
    return wait_action("by_mail", _pose_by_mail, kind)(request)


def test_a_question_can_be_put_and_answered_by_another_way(virtual):
    @flow
    def survey() -> Node[list[int]]:
        return by_mail(ask_json("Which?", list[int], max_attempts=3))

    handle = virtual.start(survey())
    virtual.settle()
    [question] = virtual.questions()
    assert (question.labels, question.max_attempts) == ({"mailed": "yes"}, 3)
    assert question.asked_at == virtual.clock.now()
    with virtual.journal.write() as tx:
        refusal = send_back(tx, find_open(tx, question.token), msgspec.Raw(b"[]"), "it is unsigned")
        with pytest.raises(Refused, match="attempt is over"):
            find_open(tx, question.token)
        asked = find_open(tx, refusal.token)
        assert is_open(tx, asked)
        assert answer(tx, asked, plain_answer((1, 2)), by="rei", via="mail") is None
    assert handle.result() == [1, 2]
    with pytest.raises(PlanError, match="expected a question"):
        unpack(note("no question"))


def test_a_wait_is_told_whether_it_was_woken_or_its_time_came(virtual):
    def look(_: object, topic: str) -> bool:
        if not step().waited:
            raise Suspend("gate", topic=topic, until=step().tx.now + 1000)
        return step().woken

    @flow
    def gate(topic: str) -> Node[bool]:
        return wait_action("gate", look, bool)(topic)

    north, south = virtual.start(gate("north")), virtual.start(gate("south"))
    virtual.settle()
    assert north.steps()[0].wait.topic == "north"
    with virtual.journal.write() as tx:
        wake(tx, "north")
    assert (north.result(), south.result()) == (True, False)


def test_a_closure_runs_once_and_its_remark_reaches_a_replay(virtual):
    async def work():
        calls.append("worked")
        return 4

    @action
    async def loop() -> int:
        replaying = step().replaying
        value = await (call := ClosureCall("work", work))
        calls.append((can_run_nodes(), replaying, call.remark))
        if call.remark is None:
            call.leave_remark({"seen": 1})
        await wait_for("go")
        assert not step().replaying
        return value

    handle = virtual.start(loop())
    virtual.settle()
    virtual.signal(handle.id, "go")
    assert handle.result() == 4
    assert calls == ["worked", (True, False, None), (True, True, {"seen": 1})]
    assert not can_run_nodes()


def test_an_action_finds_the_result_that_it_committed_elsewhere_and_tidies_up(virtual):
    receipts = {}

    @action(retry=RetryPolicy(max_attempts=2))
    def insert() -> tuple[int, int]:
        outside, key = outside_commit(), step().idempotency_key
        if outside.may_have_happened:
            outside.once_recorded(receipts.clear)
            return outside.decode(receipts[key])
        receipts[key] = outside.encode((step().attempt, 7))
        raise InDoubt("the connection dropped")

    assert virtual.run(insert()) == (1, 7)
    eventually(lambda: not receipts)
    assert outside_commit() is None
