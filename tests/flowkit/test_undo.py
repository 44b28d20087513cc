import asyncio
from collections import Counter

import pytest

from flowkit import Cancelled, Node, Refused, Stuck, action, each, fail, flow, gather, sleep, step, wait_for
from flowkit.testing import TestEngine
from tests.support.running import calls, events_of, note, parked
from tools.harness.processes import eventually

held = Counter()


@pytest.fixture(autouse=True)
def nothing_held():
    held.clear()


@action(transactional=True)
def book(what: str) -> str:
    held[what] = 1
    return what


@action
async def unbook(what: str) -> None:
    calls.append(what)
    if held[f"{what} is broken"]:
        raise ConnectionError(what)
    del held[what]


@flow
def trip(then_fail: bool = False) -> Node[None]:
    booked = book("flight").undo(unbook).then(book("hotel").undo(unbook)).then(book("car").undo(unbook))
    return booked.then(fail(LookupError("no card")) if then_fail else wait_for("paid", None))


def in_order(names):
    """A step that a crash interrupts runs again, so repeats in a row count once."""
    return list(dict.fromkeys(names))


def test_a_run_that_completes_undoes_nothing(virtual):
    handle = virtual.start(trip())
    virtual.signal(handle.id, "paid")
    assert (handle.result(), calls, len(held)) == (None, [], 3)


def test_a_failure_undoes_newest_first_wherever_the_worker_dies():
    for engine in TestEngine.crashing_at_every_commit():
        calls.clear()
        with pytest.raises(LookupError, match="no card"):
            engine.run(trip(then_fail=True))
        assert (in_order(calls), held) == (["car", "hotel", "flight"], {})
        assert len(events_of(engine, "step.completed")) == 6


def test_cancelling_a_parked_run_undoes_once_however_often_it_is_asked(virtual):
    handle = virtual.start(trip())
    virtual.settle()
    handle.cancel()
    handle.cancel()
    handle.resume()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["car", "hotel", "flight"]


def test_only_what_succeeded_is_undone(virtual):
    @action
    async def refuse() -> str:
        raise PermissionError

    @flow
    def half() -> Node[str]:
        return book("flight").undo(unbook).then(refuse().undo(unbook))

    with pytest.raises(PermissionError):
        virtual.run(half())
    assert calls == ["flight"]


def test_undos_armed_by_code_and_by_items_run_without_that_code(virtual):
    @action
    async def agent() -> None:
        calls.append("agent")
        await each(["a", "b"], lambda what: book(what).undo(unbook), concurrency=1)
        await book("c").undo(unbook)
        await wait_for("never", None)

    handle = virtual.start(agent())
    virtual.settle()
    handle.cancel()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["agent", "c", "b", "a"]


def test_an_undo_may_be_a_flow_that_waits(virtual):
    @flow
    def slowly(what: str) -> Node[None]:
        return sleep(3600).then(unbook(what))

    @flow
    def job() -> Node[None]:
        return book("flight").undo(slowly).then(fail(LookupError()))

    handle = virtual.start(job())
    virtual.advance(3599)
    assert (handle.status(), calls) == ("suspended", [])
    with pytest.raises(LookupError):
        handle.result()
    assert calls == ["flight"]


def cancelled_with_a_broken_undo(engine):
    held["hotel is broken"] = 1
    handle = engine.start(trip())
    engine.settle()
    handle.cancel()
    with pytest.raises(Stuck, match="hotel") as stuck:
        handle.result()
    assert stuck.value.reason == "undo_failed"
    return handle


def test_a_failed_undo_parks_the_run_and_resuming_finishes_the_cancellation(virtual):
    handle = cancelled_with_a_broken_undo(virtual)
    with pytest.raises(Refused, match="resume"):
        handle.retry()
    del held["hotel is broken"]
    handle.resume()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["car", "hotel", "hotel", "flight"]


def test_an_undo_that_cannot_succeed_is_settled_by_hand(virtual):
    handle = cancelled_with_a_broken_undo(virtual)
    [failed] = [step.name for step in handle.steps() if step.status == "failed"]
    handle.settle(failed, None, by="rei")
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["car", "hotel", "flight"]


def test_a_second_cancellation_spares_the_undos_that_another_pool_runs(open_engine):
    @action(pool="billing")
    async def refund(what: str) -> None:
        calls.append("refund")

    @flow
    def job() -> Node[None]:
        return book("flight").undo(refund).then(wait_for("paid", None))

    engine = open_engine()
    handle = parked(engine.start(job()))
    handle.cancel()
    eventually(lambda: engine.runs(flow=refund))
    handle.cancel()
    open_engine(flows=[refund], pools=["billing"])
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["refund"]


def test_a_step_that_finishes_after_the_cancellation_is_undone_too(engine):
    @action
    def slow_booking() -> str:
        calls.append("began")
        eventually(lambda: step().interrupted)
        return "flight"

    @flow
    def job() -> Node[str]:
        return slow_booking().undo(unbook).then(note("never"))

    handle = engine.start(job())
    eventually(lambda: calls)
    handle.cancel()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == ["began", "flight"]


def test_a_run_that_an_undo_starts_is_not_cancelled_with_the_rest(engine):
    @action
    async def apologise() -> None:
        await engine.astart(note("sorry"), id="apology")

    @flow
    def booking() -> Node[None]:
        return note("book").undo(apologise()).then(wait_for("never", None))

    handle = parked(engine.start(booking()))
    handle.cancel()
    parked(handle, "cancelled")
    assert engine.handle("apology").result() == "sorry"


def test_children_are_undone_before_their_parent(virtual):
    @flow
    def parent() -> Node[object]:
        return book("visa").undo(unbook).then(gather(trip.child(), sleep(10).then(fail(LookupError()))))

    with pytest.raises(LookupError):
        virtual.run(parent())
    assert calls == ["car", "hotel", "flight", "visa"]


@action
async def provision(what: str) -> str:
    await asyncio.sleep(0)
    return what


@action
async def release(what: str) -> None:
    calls.append(what)


@flow
def grandchild(name: str) -> Node[None]:
    return provision(name).undo(release).then(wait_for("never", None))


@flow
def breeder(name: str) -> Node[None]:
    return grandchild.detached(name).then(sleep(10)).then(breeder.to(f"{name}'"))


@flow
def family() -> Node[list[None]]:
    return each(list("abcde"), breeder.child)


@pytest.mark.slow
def test_a_cancelled_tree_leaves_no_survivor_and_no_undo_unrun_wherever_the_worker_dies():
    for engine in TestEngine.crashing_at_every_commit():
        calls.clear()
        handle = engine.start(family())
        engine.advance(10)
        engine.clock.advance(10)  # The third generation is being started as the cancellation lands.
        handle.cancel()
        engine.advance(100)
        assert {run.status for run in engine.runs()} == {"cancelled"}
        provided = [
            step.value
            for run in engine.runs(flow=grandchild)
            for step in engine.handle(run.id).steps()
            if (step.action, step.status) == ("provision", "completed")
        ]
        assert len(provided) >= 10
        assert set(calls) == set(provided)
