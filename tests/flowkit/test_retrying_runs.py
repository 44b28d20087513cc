"""`retry`: what runs again, and what does not."""

from contextlib import suppress
from typing import Any

import pytest

from flowkit import (
    Node,
    Refused,
    RetryPolicy,
    action,
    confirm,
    done,
    each,
    first_success,
    flow,
    gather,
    receive,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import DeadlineExceeded
from flowkit.testing import TestEngine
from tests.support.running import calls, note

broken = set()


@pytest.fixture(autouse=True)
def all_sound():
    broken.clear()


@action
async def work(name: str, given: Any = None) -> str:
    calls.append(name)
    if name in broken:
        raise LookupError(name)
    return name


@action(tier="irreversible")
async def pay(given: Any = None) -> str: ...


@pytest.fixture
def virtual():
    with TestEngine(fakes={pay: lambda given: calls.append("pay") or "paid"}) as engine:
        yield engine


def ended(engine, node, *failing):
    """Run a node while some work is broken. Then mend that, and forget the calls so far."""
    broken.update(failing)
    handle = engine.start(node)
    with suppress(LookupError):
        handle.result()
    broken.clear()
    calls.clear()
    return handle


@flow
def planned() -> Node[str]:
    return work("d", [work("c", work("b", work("a").output).output).output, work("aside").output])


@action
async def coded() -> str:
    await work("aside")
    return await work("d", await work("c", await work("b", await work("a"))))


@flow
def delegated() -> Node[str]:
    return planned.child()


@pytest.mark.parametrize("job", [planned, coded, delegated], ids=lambda job: job.name)
def test_a_failed_run_goes_on_from_the_step_that_failed(virtual, job):
    handle = ended(virtual, job(), "c")
    assert handle.status() == "failed"
    handle.retry()
    assert (handle.result(), calls) == ("d", ["c", "d"])


@pytest.mark.parametrize("job", [planned, coded], ids=lambda job: job.name)
def test_a_retry_from_a_step_runs_it_and_what_depends_on_it(virtual, job):
    handle = ended(virtual, job())
    handle.retry(from_step=next(step.name for step in handle.steps() if step.value == "b"))
    assert (handle.result(), calls) == ("d", ["b", "c", "d"])


@flow
def batch(count: int) -> Node[list[str | Exception]]:
    results = each(
        [str(item) for item in range(count)], lambda name: work(name).then(note("next")), errors="collect"
    )
    return work("total", results.map(lambda all: sum(result == "next" for result in all)).output).then(
        results
    )


def test_of_a_fan_out_only_the_items_that_failed_run_again_and_then_what_depends_on_them(virtual):
    handle = ended(virtual, batch(200), "3", "50", "199")
    assert [str(result) for result in handle.result() if result != "next"] == ["3", "50", "199"]
    handle.retry()
    assert handle.result() == ["next"] * 200
    assert (sorted(calls[:-1]), calls[-1]) == (["199", "3", "50", *["next"] * 3], "total")
    with pytest.raises(Refused, match="no failed step"):
        handle.retry()


def test_a_retry_ends_the_same_wherever_the_worker_dies():
    for engine in TestEngine.crashing_at_every_commit():
        handle = ended(engine, batch(3), "1")
        handle.retry()
        assert (handle.result(), set(calls)) == (["next"] * 3, {"1", "next", "total"})


@pytest.mark.parametrize("suspends", [False, True])
def test_steps_that_failed_together_all_run_again_and_one_that_was_handled_does_not(virtual, suspends):
    @flow
    def errand(name: str) -> Node[str]:
        return work(name)

    @flow(suspend_on_failure=suspends)
    def spread() -> Node[list[str]]:
        return work("optional").catch(LookupError, note("instead")).then(each(list("abc"), errand.child))

    broken.update(["optional", *"abc"])
    handle = virtual.start(spread())
    virtual.settle()
    assert [step.status for step in handle.steps()].count("failed") == 4
    broken.clear()
    calls.clear()
    handle.resume() if suspends else handle.retry()
    assert (handle.result(), sorted(calls)) == (list("abc"), list("abc"))


@action
async def checkout() -> str:
    return await pay(await work("quote"))


@flow
def purchase() -> Node[str]:
    return checkout()


def test_an_irreversible_step_is_repeated_only_if_it_is_named(virtual):
    handle = ended(virtual, purchase())
    for earlier in ("checkout/work", "checkout"):
        with pytest.raises(Refused, match="checkout/pay"):
            handle.retry(from_step=earlier)
    handle.retry(from_step="checkout/pay")
    assert (handle.result(), calls) == ("paid", ["pay"])
    handle.retry(from_step="checkout", repeat=["pay"])
    assert (handle.result(), calls) == ("paid", ["pay", "quote", "pay"])


@flow
def instalments(left: int) -> Node[str]:
    return pay().then(instalments.to(left - 1)) if left else work("paid up")


@pytest.mark.parametrize("consent", ["pay", "instalments", "instalments/round[*]/pay"])
def test_a_childs_earlier_rounds_need_consent_too(virtual, consent):
    @flow
    def loan() -> Node[str]:
        return instalments.child(2)

    handle = ended(virtual, loan())
    with pytest.raises(Refused, match=r"instalments/round\[0\]/pay, instalments/round\[1\]/pay:"):
        handle.retry(from_step="instalments")
    handle.retry(from_step="instalments", repeat=[consent])
    assert (handle.result(), calls) == ("paid up", ["pay", "pay", "paid up"])


def test_consent_for_what_a_failed_descendant_would_repeat_is_asked_at_once_and_reaches_it():
    @action
    async def alarmed() -> str:
        try:
            return await work("a")
        except LookupError:
            await pay()
            raise

    @flow
    def inner() -> Node[str]:
        return alarmed()

    @flow
    def middle() -> Node[str]:
        return inner.child()

    @flow
    def outer() -> Node[str]:
        return middle.child()

    with TestEngine(fakes={pay: lambda given: "paid"}) as engine:
        handle = ended(engine, outer(), "a")
        with pytest.raises(Refused, match="irreversible middle/inner/alarmed/pay:"):
            handle.retry()
        handle.retry(repeat=["pay"])
        assert handle.result() == "a"


def test_an_item_that_got_past_its_failure_has_not_failed_and_is_not_retried(virtual):
    @flow
    def rescued() -> Node[None]:
        def item(name):
            return work(name).catch(LookupError, done("spare")).then(work("check", name))

        return gather(
            each(["a", "b"], item, errors="collect"), each(["c", "d"], work, errors="collect")
        ).then(done(None))

    handle = ended(virtual, rescued(), "a", "c")
    assert handle.info().failed_items == 1
    handle.retry()
    handle.result()
    assert (calls, handle.info().failed_items) == (["c"], 0)


def test_a_failed_step_keeps_its_idempotency_key_and_one_that_is_run_anew_gets_another(virtual):
    keys = []

    @action
    async def keyed() -> None:
        keys.append(step().idempotency_key)
        if len(keys) == 1:
            raise LookupError

    handle = ended(virtual, keyed())
    for from_step in (None, "keyed"):
        handle.retry(from_step=from_step)
        handle.result()
    assert keys[0] == keys[1] != keys[2]


def test_what_was_undone_is_done_again_and_can_be_undone_again(virtual):
    @flow
    def trip() -> Node[str]:
        return work("plan").then(pay().undo(note("refund"))).then(work("fly"))

    handle = ended(virtual, trip(), "fly")
    broken.add("fly")
    handle.retry()
    virtual.settle()
    broken.clear()
    handle.retry()
    assert (handle.result(), calls) == ("fly", ["pay", "fly", "refund", "pay", "fly"])


def test_a_join_that_had_failed_is_decided_again(virtual):
    @flow
    def either() -> Node[str]:
        return first_success(work("a"), work("b"))

    handle = ended(virtual, either(), "a", "b")
    handle.retry()
    assert handle.result() in calls


def test_what_a_handler_ran_before_the_failure_got_out_does_not_strand_the_retry(virtual):
    async def careful() -> str:
        try:
            await work("a")
        except LookupError:
            broken.clear()
            await note("alarm")
            raise
        return await work("b")

    broken.add("a")
    assert virtual.run(action(name="by_policy", retry=RetryPolicy())(careful)()) == "b"
    assert calls == ["a", "alarm", "a", "b"]
    handle = ended(virtual, action(careful)(), "a")
    handle.retry()
    assert (handle.result(), calls) == ("b", ["a", "b"])


def test_a_question_that_is_run_anew_is_asked_again_and_a_message_is_received_again(virtual):
    @flow
    def review() -> Node[tuple[bool, str]]:
        return work("draft").then(gather(confirm("Good?"), receive("notes", str)))

    handle = virtual.start(review())
    virtual.send(handle.id, "notes", "typo")
    for answer in (False, True):
        virtual.settle()
        [question] = virtual.questions()
        virtual.answer(question.token, answer)
        assert handle.result() == (answer, "typo")
        handle.retry(from_step="work")


def test_a_run_that_was_cancelled_or_ran_out_of_time_takes_up_its_wait_again(virtual):
    @flow(deadline=100)
    def patient() -> Node[str]:
        return work("a").then(wait_for("go", str))

    handle = virtual.start(patient())
    with pytest.raises(DeadlineExceeded):
        handle.result()
    handle.retry()
    virtual.advance(99)
    assert handle.cancel()
    handle.retry()
    virtual.signal(handle.id, "go", "went")
    assert (handle.result(), calls) == ("went", ["a"])


def test_a_retry_that_makes_no_sense_changes_nothing(virtual):
    @action
    async def resting() -> None:
        await sleep(5)

    finished, running = ended(virtual, planned()), virtual.start(resting())
    virtual.settle()
    before = list(virtual.journal.events())
    for handle, from_step, cause in [
        (finished, None, "no failed step"),
        (finished, "wrok", "there are work"),
        (running, "resting", "is running"),
    ]:
        with pytest.raises(Refused, match=cause):
            handle.retry(from_step=from_step)
    assert list(virtual.journal.events()) == before
