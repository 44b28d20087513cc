"""Steps, threads and messages that outlast whatever wanted them."""

import asyncio
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

from flowkit import (
    Engine,
    Node,
    PlanError,
    RetryPolicy,
    StepTimeout,
    Stuck,
    WaitTimeout,
    action,
    confirm,
    done,
    each,
    fail,
    flow,
    gather,
    race,
    receive,
    sleep,
    step,
    wait_for,
)
from tests.support.running import calls, events_of, note, parked
from tools.harness.processes import PATIENCE, eventually

began, may_end = threading.Event(), threading.Event()


@pytest.fixture(autouse=True)
def _fresh_events():
    began.clear()
    may_end.clear()
    yield
    may_end.set()


def charge_until_interrupted():
    began.set()
    eventually(lambda: step().interrupted)
    calls.append("charged")
    return "receipt"


@action(tier="irreversible")
def charge() -> str:
    return charge_until_interrupted()


@action(tier="irreversible", timeout=0.01)
def charge_with_timeout() -> str:
    return charge_until_interrupted()


@action
def refund(receipt: str) -> None:
    calls.append(f"refunded {receipt}")


@action
def once_charging() -> None:
    began.wait(PATIENCE)


def out_of_stock():
    return fail(LookupError("out of stock"))


@action
async def beside_a_failure() -> None:
    await gather(charge().undo(refund), once_charging().then(out_of_stock()))


@flow
def loses_a_race() -> Node[None]:
    return race(charge().map(str).undo(refund), once_charging()).then(out_of_stock())


@flow
def past_its_timeout() -> Node[None]:
    return charge_with_timeout().undo(refund).then(out_of_stock())


@pytest.mark.parametrize("order", [beside_a_failure, loses_a_race, past_its_timeout])
def test_a_step_that_completes_late_is_undone(engine, order):
    with pytest.raises(LookupError):
        engine.run(order())
    assert calls == ["charged", "refunded receipt"]


def undoable(what):
    return note(what).undo(note(f"un{what}"))


@flow
def booking() -> Node[str]:
    return undoable("b")


@flow(idempotency_key="one for all")
def shared_booking() -> Node[str]:
    return undoable("shared")


@flow
def trip() -> Node[None]:
    return (
        undoable("a")
        .then(booking.child())
        .then(shared_booking.child())
        .then(undoable("c"))
        .then(out_of_stock())
    )


def test_a_finished_child_is_undone_in_its_turn_unless_others_may_share_it(virtual):
    handle = virtual.start(trip())
    virtual.settle()
    assert calls == ["a", "b", "shared", "c", "unc", "unb", "una"]
    calls.clear()
    handle.retry()
    virtual.settle()
    assert calls == ["a", "b", "c", "unc", "unb", "una"]


def hang(name):
    calls.append(name)
    may_end.wait(PATIENCE)


@action(timeout=0.05, concurrency=1)
def migrate(name: str) -> None:
    hang(name)


@action(timeout=5, retry=RetryPolicy(max_attempts=3, initial=100, max_delay=100))
def retried() -> None:
    hang("attempt")


@action(tier="irreversible", timeout=5)
def wire() -> None:
    hang("wire")


def test_a_thread_keeps_its_slot_after_its_run_has_failed(engine):
    with pytest.raises(StepTimeout):
        engine.run(migrate("first"))
    second = parked(engine.start(migrate("second")))
    assert (second.info().reason, calls) == ("concurrency", ["first"])
    may_end.set()
    second.result(timeout=PATIENCE)


def test_no_retry_starts_beside_a_thread_that_never_ends(virtual):
    with pytest.raises(StepTimeout, match="not tried again"):
        virtual.run(retried())
    assert calls == ["attempt"]


def test_an_irreversible_thread_that_never_ends_is_in_doubt(open_engine, clock):
    handle = open_engine(clock=clock).start(wire())
    eventually(lambda: calls)
    eventually(lambda: clock.advance(5) or handle.status() == "in_doubt")
    with pytest.raises(Stuck):
        handle.result()
    handle.settle("wire", None)
    assert (handle.result(), calls) == (None, ["wire"])


@flow
def wire_beside(other: str) -> Node[object]:
    wired = wire().undo(note("recalled"))
    if other == "winner":
        return race(wired, sleep(60)).then(fail(LookupError()))
    return gather(wired, sleep(60).then(fail(LookupError())) if other == "failure" else wait_for("never"))


@pytest.mark.parametrize("other", ["winner", "failure", "deadline"])
@pytest.mark.parametrize("grace", [0, 600])
@pytest.mark.parametrize("took_effect", [True, False])
@pytest.mark.slow
def test_a_run_does_not_end_while_a_step_is_in_doubt(open_engine, clock, other, grace, took_effect):
    handle = open_engine(clock=clock, grace=grace).start(wire_beside(other), deadline=100)
    eventually(lambda: calls)
    eventually(lambda: clock.advance(20) or (handle.status(), handle.info().due_at) == ("in_doubt", None))
    with pytest.raises(Stuck, match=r"settle \S+ wire --rerun"):
        handle.result()
    handle.settle("wire", None) if took_effect else handle.settle("wire", rerun=True)
    eventually(lambda: handle.status() == "failed")
    assert calls == (["wire", "recalled"] if took_effect else ["wire"])


@action(concurrency=2, rate=(3, 3600))
async def review(item: str) -> bool:
    calls.append(item)
    return await confirm(f"Approve {item}?")


@flow
def review_all() -> Node[list[bool]]:
    return each(["a", "b", "c"], review)


def test_a_limited_action_that_waits_is_run_again_only_for_its_own_news(virtual):
    handle, began_at = virtual.start(review_all()), virtual.clock.now()
    virtual.settle()
    assert calls == ["a", "b", "c"]
    for question in virtual.questions():
        virtual.answer(question.token, True)
        virtual.settle()
    assert handle.result() == [True] * 3
    assert (calls, virtual.clock.now()) == (["a", "b", "c"] * 2, began_at)


@flow
def retired() -> Node[None]:
    return one_at_a_time("retired")


@action(concurrency=1)
def one_at_a_time(name: str) -> None:
    hang(name)


def test_a_slot_is_not_held_for_a_run_that_no_worker_serves(open_engine, location, clock):
    engine = open_engine(clock=clock)
    engine.start(one_at_a_time("first"))
    eventually(lambda: calls)
    with Engine(location, clock=clock) as retiring:
        parked(retiring.start(retired(), id="old"))
    last = parked(engine.start(one_at_a_time("last")))
    may_end.set()
    eventually(lambda: clock.advance(1) or last.status() == "completed")
    with Engine(location, clock=clock, flows=[retired]) as returning:
        returning.handle("old").result(timeout=PATIENCE)
    assert calls == ["first", "last", "retired"]


@flow(suspend_on_failure=True)
def needs_repair() -> Node[None]:
    return out_of_stock()


@flow
def stuck_child_and_a_slot() -> Node[object]:
    return race(needs_repair.child(), one_at_a_time("second"))


def test_a_run_that_is_in_line_for_a_slot_is_not_stuck(engine):
    engine.start(one_at_a_time("first"))
    eventually(lambda: calls)
    handle = parked(engine.start(stuck_child_and_a_slot()))
    eventually(lambda: any(run.reason == "failure" for run in engine.runs()))
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.05)
    may_end.set()
    assert handle.result(timeout=PATIENCE) is None


@action
async def next_from(name: str) -> int:
    return await receive(name, int)


@action
async def two_inboxes() -> list[int]:
    await wait_for("go")
    return [await race(next_from("m"), next_from("n")) for _ in range(4)]


def test_a_message_that_loses_a_race_goes_back_to_its_place(virtual):
    handle = virtual.start(two_inboxes())
    for name, number in (("m", 1), ("n", 2), ("m", 3), ("n", 4)):
        virtual.send(handle.id, name, number)
    virtual.signal(handle.id, "go")
    got = handle.result()
    assert ([n for n in got if n % 2], [n for n in got if not n % 2]) == ([1, 3], [2, 4])


@action
async def impatient(turns: int) -> list[int]:
    await wait_for("go")
    task = asyncio.create_task(receive("m", int))
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return [await receive("m", int) if task.cancelled() else task.result(), await receive("m", int)]


@pytest.mark.parametrize("turns", range(10))
def test_a_receive_that_is_cancelled_at_any_moment_takes_nothing(virtual, turns):
    handle = virtual.start(impatient(turns))
    for number in (1, 2):
        virtual.send(handle.id, "m", number)
    virtual.signal(handle.id, "go")
    assert handle.result() == [1, 2]


@action
async def gives_up_then_parks(how: str) -> list[int]:
    with suppress(ExceptionGroup, TimeoutError):
        if how == "timeout":
            await asyncio.wait_for(gather(receive("m", int), stays_awake()), 0.05)
        async with asyncio.TaskGroup() as group:
            group.create_task(receive("m", int))
            group.create_task(note("a").then(out_of_stock()))
    return [await receive("m", int), await receive("m", int)]


@action
async def stays_awake() -> None:
    await asyncio.Event().wait()


@pytest.mark.parametrize("how", ["failure", "timeout"])
def test_a_receive_that_the_code_gave_up_takes_nothing_in_a_replay(open_engine, how):
    handle = parked(open_engine().start(gives_up_then_parks(how)))
    client = open_engine(worker=False)
    for number in (1, 2):
        client.send(handle.id, "m", number)
    assert handle.result(timeout=PATIENCE) == [1, 2]


@action
async def agent() -> None:
    while True:
        await note(await receive("m", str))


@flow
def agent_until_stopped() -> Node[str]:
    return race(agent(), wait_for("stop")).then(receive("m", str, timeout=1).catch(WaitTimeout, done("none")))


def test_messages_that_a_loser_has_acted_on_stay_used(virtual):
    handle = virtual.start(agent_until_stopped())
    for text in "ab":
        virtual.send(handle.id, "m", text)
    virtual.settle()
    virtual.signal(handle.id, "stop")
    assert (handle.result(), calls, events_of(virtual, "message.returned")) == ("none", ["a", "b"], [])


@action
async def paid_in_code() -> str:
    return await wait_for("paid", str)


@flow
def against_a_timer(form: str) -> Node[str | None]:
    return {
        "timer first": lambda: race(sleep(100), wait_for("paid", str)),
        "signal first": lambda: race(wait_for("paid", str), sleep(100)),
        "in code": lambda: race(sleep(100), paid_in_code()),
        "timeout": lambda: wait_for("paid", str, timeout=100).catch(WaitTimeout, done(None)),
        "message": lambda: receive("paid", str, timeout=100).catch(WaitTimeout, done(None)),
    }[form]()


@pytest.mark.parametrize("form", ["timer first", "signal first", "in code", "timeout", "message"])
@pytest.mark.parametrize(("at", "expected"), [(99, "paid"), (101, None)])
def test_what_was_recorded_first_wins_however_long_no_worker_ran(location, clock, form, at, expected):
    with Engine(location, clock=clock) as engine:
        parked(engine.start(against_a_timer(form), id="run"))
    with Engine(location, clock=clock, worker=False) as client:
        clock.advance(at)
        (client.send if form == "message" else client.signal)("run", "paid", "paid")
        clock.advance(timedelta(days=1))
    with Engine(location, clock=clock, flows=[against_a_timer]) as engine:
        assert engine.handle("run").result(timeout=PATIENCE) == expected


@flow
def outer_step_in_items() -> Node[object]:
    shared = note("shared")
    return gather(sleep(5).then(note("first")).then(each([1, 2], lambda _: shared)), note(shared.output))


@flow
def outer_step_after_each_item() -> Node[object]:
    shared = note("shared")
    return each(["a", "b"], lambda item: note(item).then(shared))


def test_then_holds_back_a_step_that_an_each_on_its_right_uses(virtual):
    virtual.run(outer_step_in_items())
    assert calls == ["first", "shared", "shared"]


def test_a_then_that_could_not_hold_for_every_item_is_refused(virtual):
    with pytest.raises(PlanError, match="made outside this `each`"):
        virtual.run(outer_step_after_each_item())
