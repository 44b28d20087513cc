import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from flowkit import (
    Cancelled,
    Node,
    Refused,
    Stuck,
    action,
    compute,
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
from flowkit.errors import DeadlineExceeded, FlowCycleDetected, MaxRoundsExceeded
from flowkit.testing import START, TestEngine
from tests.support.running import calls, events_of, note, parked, statuses
from tools.harness.processes import eventually


@flow
def errand(what: str) -> Node[str]:
    return note(what)


@flow
def waiter(name: str = "") -> Node[str]:
    return wait_for("go", str)


def standing(engine):
    return sorted((run.flow, run.status.value) for run in engine.runs())


def test_two_engines_that_run_one_id_at_once_run_one_body(open_engine):
    engines, together = [open_engine(), open_engine()], threading.Barrier(2)

    def run(engine):
        together.wait()
        return engine.run(errand("once"), id="shared")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, engines)) == ["once", "once"]
    assert calls == ["once"]


def test_a_child_is_one_run_and_is_not_rerun_when_its_parent_replays():
    @flow
    def parent() -> Node[str]:
        child = errand.child("work")
        return child.then(sleep(3600)).then(done(child.output))

    for engine in TestEngine.crashing_at_every_commit():
        handle = engine.start(parent())
        assert handle.result() == "work"
        [child] = engine.runs(flow=errand)
        assert (child.parent, len(events_of(engine, "step.completed", child.id))) == (handle.id, 1)


def test_a_childs_failure_reaches_its_parent_as_the_same_class(virtual):
    @flow
    def doomed() -> Node[str]:
        return fail(KeyError("gone"))

    @flow
    def parent() -> Node[str]:
        return doomed.child().catch(KeyError, lambda error: done(error).map(repr))

    assert virtual.run(parent()) == "KeyError('gone')"


def test_a_losing_child_is_cancelled_though_it_is_parked_and_wherever_the_worker_dies():
    @flow
    def parent() -> Node[str]:
        return race(waiter.child(), sleep(100)).then(wait_for("end", str))

    for engine in TestEngine.crashing_at_every_commit():
        engine.start(parent())
        engine.advance(100)
        assert standing(engine) == [("parent", "suspended"), ("waiter", "cancelled")]


def test_a_parent_that_ends_cancels_awaited_children_and_spares_detached_ones(virtual):
    @flow
    def middle() -> Node[str]:
        return waiter.detached("spared").then(waiter.child("awaited"))

    @flow
    def parent() -> Node[object]:
        return gather(middle.child(), sleep(100).then(fail(OSError())))

    with pytest.raises(OSError):  # noqa: PT011
        virtual.run(parent())
    assert standing(virtual) == [
        *(("middle", "cancelled"), ("parent", "failed"), ("waiter", "cancelled"), ("waiter", "suspended"))
    ]


def test_a_detached_start_gives_the_id_at_once_and_the_run_goes_on(virtual):
    @flow
    def parent() -> Node[str]:
        return waiter.detached()

    child = virtual.handle(virtual.run(parent()))
    virtual.signal(child.id, "go", "later")
    assert child.result() == "later"


def test_a_shared_child_lives_until_its_last_parent_stops_waiting(virtual):
    @flow(idempotency_key="the one")
    def shared() -> Node[str]:
        return wait_for("go", str)

    @flow
    def parent(patience: int) -> Node[str | None]:
        return race(shared.child(), sleep(patience))

    virtual.start(parent(100))
    virtual.start(parent(200))
    for status in ("suspended", "cancelled"):
        virtual.advance(100)
        assert [run.status for run in virtual.runs(flow=shared)] == [status]


def test_cancelling_reaches_every_descendant_and_later_rounds(virtual):
    @flow
    def middle() -> Node[str]:
        return waiter.detached()

    @flow
    def parent() -> Node[str]:
        return middle.child().then(waiter.to())

    handle = virtual.start(parent())
    virtual.settle()
    assert (handle.cancel(by="rei"), handle.cancel(), handle.resume()) == (True, False, False)
    assert standing(virtual) == [("middle", "completed"), ("parent", "cancelled"), ("waiter", "cancelled")]


def test_cancelling_before_the_body_starts_dispatches_nothing(open_engine):
    @flow
    def booking() -> Node[str]:
        return note("book").undo(note("unbook"))

    client = open_engine(worker=False)
    for node in (errand("plain"), booking()):
        assert client.start(node, id=node.name).cancel()
    worker = open_engine(flows=[errand, booking])
    for id in ("errand", "booking"):
        with pytest.raises(Cancelled):
            worker.handle(id).result()
    assert (calls, events_of(worker, "step.started")) == ([], [])


def test_cancelling_from_another_engine_interrupts_the_step_that_runs(open_engine):
    @action
    async def endless() -> None:
        try:
            calls.append("began")
            await asyncio.Event().wait()
        finally:
            calls.append("cleaned up")

    handle = open_engine().start(endless())
    eventually(lambda: calls)
    open_engine(worker=False).handle(handle.id).cancel()
    with pytest.raises(Cancelled):
        handle.result()
    assert (calls, statuses(handle)) == (["began", "cleaned up"], {"endless": "abandoned"})


def test_a_cancellation_that_lands_before_the_final_write_wins(engine):
    @action
    async def last_act() -> int:
        await engine.handle(step().run_id).acancel()
        return 1

    with pytest.raises(Cancelled):
        engine.run(last_act())


def test_a_run_that_a_step_starts_after_its_own_was_cancelled_is_cancelled(engine):
    @action
    def late_parent() -> None:
        engine.handle(step().run_id).cancel()
        engine.start(errand("never"), id="late")

    for handle in (engine.start(late_parent()), None):
        with pytest.raises(Cancelled):
            (handle or engine.handle("late")).result()
    assert calls == []


def test_a_child_is_not_admitted_once_its_parent_has_been_cancelled(engine):
    @action
    async def cancel_own_run() -> None:
        engine.handle(step().run_id).cancel()

    @flow
    def parent() -> Node[str]:
        return cancel_own_run().then(errand.child("never"))

    with pytest.raises(Cancelled):
        engine.run(parent())
    assert standing(engine) == [("parent", "cancelled")]


def test_a_cycle_closed_through_a_second_parent_is_refused_and_leaves_nothing(virtual):
    @flow(idempotency_key=lambda name: name)
    def member(name: str) -> Node[str]:
        if name == "c":
            return wait_for("go", str).then(member.child("b"))
        return member.child("c")

    first = virtual.ensure(member("a"), key="a")
    virtual.settle()
    second = virtual.ensure(member("b"), key="b")
    virtual.settle()
    shared = virtual.ensure(member("c"), key="c")
    virtual.signal(shared.id, "go", "")
    with pytest.raises(FlowCycleDetected) as cycle:
        first.result()
    assert cycle.value.path == [second.id, shared.id, second.id]
    assert events_of(virtual, "linked", shared.id) == []


def test_a_run_may_not_be_its_own_child(virtual):
    @flow(idempotency_key="only")
    def selfish() -> Node[None]:
        return selfish.child()

    with pytest.raises(FlowCycleDetected):
        virtual.run(selfish())


def test_one_round_runs_whole_and_its_handoff_is_refused(virtual):
    @flow(max_rounds=1)
    def once() -> Node[str]:
        return note("round 0").then(errand.to("round 1"))

    with pytest.raises(MaxRoundsExceeded):
        virtual.run(once())
    assert calls == ["round 0"]


@pytest.mark.parametrize("own_budget", [1, 100])
def test_the_first_flows_budget_of_rounds_holds_for_all_that_follow(virtual, own_budget):
    @flow(max_rounds=own_budget)
    def endless() -> Node[str]:
        return note("more").then(endless.to())

    @flow(max_rounds=4)
    def first() -> Node[str]:
        return endless.to()

    with pytest.raises(MaxRoundsExceeded):
        virtual.run(first())
    assert calls == ["more"] * 3


@flow
def tally(total: int, left: int) -> Node[int]:
    if not left:
        return done(total)
    return tally.to(compute(sum, [total, receive("numbers", int).output]).output, left - 1)


def test_a_loop_of_rounds_loses_no_message_wherever_the_worker_dies():
    for engine in TestEngine.crashing_at_every_commit():
        handle = engine.start(tally(0, 4))
        for number in (1, 10, 100, 1000):
            engine.send(handle.id, "numbers", number)
            engine.settle()
        assert handle.result() == 1111


def test_resuming_a_long_loop_plans_only_its_last_round(open_engine):
    @flow
    def counted(round: int) -> Node[int]:
        calls.append(round)
        return done(round) if round == 51 else receive("tick", int).then(counted.to(round + 1))

    first = open_engine()
    handle = first.start(counted(0), id="loop")
    for tick in range(50):
        first.send("loop", "tick", tick)
    eventually(lambda: (run := handle.info()).round == 50 and run.status == "suspended")
    first.close()
    calls.clear()
    second = open_engine(flows=[counted])
    second.send("loop", "tick", 50)
    assert (second.handle("loop").result(), calls) == (51, [50, 51])


def test_a_handoff_cancels_the_children_that_its_round_still_awaited(virtual):
    @flow
    def parent() -> Node[str]:
        return gather(waiter.child(), sleep(1).then(fail(OSError()))).catch(OSError, waiter.to("next"))

    virtual.start(parent())
    virtual.advance(1)
    assert standing(virtual) == [("parent", "suspended"), ("waiter", "cancelled")]


def test_closing_releases_a_loop_whose_rounds_take_no_step(open_engine):
    @flow
    def spin(round: int) -> Node[None]:
        return spin.to(round + 1)

    engine = open_engine()
    handle = engine.start(spin(0), id="spin")
    eventually(lambda: handle.info().round > 3)
    engine.close()
    assert open_engine(worker=False).handle("spin").status() == "pending"


def test_a_deadline_counts_from_the_first_start_across_rounds_and_crashes():
    @flow(deadline=timedelta(days=365))
    def daily() -> Node[None]:
        return sleep(timedelta(days=1)).then(daily.to()).catch(Exception, done())

    @flow(deadline=timedelta(hours=36))
    def first() -> Node[None]:
        return daily.to()

    for engine in TestEngine.crashing_at_every_commit():
        with pytest.raises(DeadlineExceeded):
            engine.run(first())
        assert engine.clock.now() == START + 36 * 3_600_000


def test_a_deadline_interrupts_a_step_that_runs(open_engine, clock):
    @action
    async def endless() -> None:
        calls.append("began")
        await asyncio.Event().wait()

    @flow(deadline=10)
    def bounded() -> Node[None]:
        return note("book").undo(note("unbook")).then(endless())

    handle = open_engine(clock=clock).start(bounded())
    eventually(lambda: "began" in calls)
    clock.advance(10)
    with pytest.raises(DeadlineExceeded):
        handle.result()
    assert calls == ["book", "began", "unbook"]


@action
async def shaky() -> str:
    calls.append("shaky")
    if "mended" not in calls:
        raise ConnectionError("down")
    return "up"


@flow(suspend_on_failure=True)
def guarded() -> Node[str]:
    return note("book").undo(note("unbook")).then(shaky())


def test_a_run_that_suspends_on_failure_undoes_nothing_and_resumes_at_the_failed_step(virtual):
    handle = virtual.start(guarded())
    for _ in range(2):
        with pytest.raises(Stuck, match=f"flowkit resume {handle.id}") as stuck:
            handle.result()
        assert isinstance(stuck.value.__cause__, ConnectionError)
        calls.append("mended" if calls.count("shaky") == 2 else "waited")
        handle.resume()
    assert handle.result() == "up"
    assert calls == ["book", "shaky", "waited", "shaky", "mended", "shaky"]


def test_resuming_does_not_repeat_an_irreversible_step_unasked():
    @action(tier="irreversible")
    async def page_someone() -> None: ...

    @action
    async def alarmed() -> str:
        try:
            return await shaky()
        except ConnectionError:
            await page_someone()
            raise

    @flow(suspend_on_failure=True)
    def job() -> Node[str]:
        return alarmed()

    with TestEngine(fakes={page_someone: lambda: None}) as engine:
        handle = engine.start(job())
        engine.settle()
        with pytest.raises(Refused, match="page_someone"):
            handle.resume()
        calls.append("mended")
        handle.retry(repeat=["page_someone"])
        assert handle.result() == "up"


def test_a_parent_is_stuck_once_all_that_it_waits_for_is_and_names_the_child(open_engine):
    @flow
    def middle() -> Node[str]:
        return guarded.child()

    @flow
    def parent() -> Node[str]:
        return middle.child()

    engine = open_engine()
    handle = engine.start(parent())
    with pytest.raises(Stuck) as stuck:
        handle.result()
    [child] = engine.runs(flow=guarded)
    assert (stuck.value.id, f"flowkit resume {child.id}" in str(stuck.value)) == (child.id, True)
    calls.append("mended")
    engine.handle(child.id).resume()
    assert handle.result() == "up"


def test_a_parent_with_another_way_on_is_not_stuck_with_its_child(virtual):
    @flow
    def parent() -> Node[str | None]:
        return race(guarded.child(), sleep(3600))

    assert virtual.run(parent()) is None


def test_parents_that_wait_do_not_keep_their_children_from_running(open_engine):
    @flow
    def parent() -> Node[list[str]]:
        return each(list("abcd"), errand.child)

    engine = open_engine(max_runs=1)
    assert [handle.result() for handle in [engine.start(parent()) for _ in range(3)]] == [list("abcd")] * 3


def test_a_timeout_of_result_leaves_the_run_as_it_was(engine):
    handle = parked(engine.start(waiter()))
    with pytest.raises(TimeoutError, match="signal"):
        handle.result(timeout=0)
    engine.signal(handle.id, "go", "now")
    assert handle.result() == "now"


@pytest.mark.parametrize(("allowed", "lasts"), [(10, 10), (100, 60), (None, 60)])
def test_the_shorter_of_a_caller_s_deadline_and_the_flow_s_holds(virtual, allowed, lasts):
    @flow(deadline=60)
    def dawdle() -> Node[None]:
        return sleep(1000)

    began = virtual.clock.now()
    with pytest.raises(DeadlineExceeded):
        virtual.run(dawdle(), deadline=allowed)
    assert virtual.clock.now() - began == lasts * 1000
