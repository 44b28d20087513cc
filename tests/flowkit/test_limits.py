"""`concurrency=` and `rate=`, which all runs and workers share."""

import asyncio
import threading
from collections import Counter

import pytest

from flowkit import Cancelled, Node, RetryPolicy, action, each, flow, race, step, wait_for
from flowkit.testing import START, TestEngine
from tests.support.running import calls, events_of, parked
from tools.harness.processes import eventually


def test_concurrency_holds_across_runs_and_workers_and_is_used_in_full(open_engine):
    inside, peaks, pairs = set(), [], threading.Barrier(2)

    @action(concurrency=2)
    def scarce(run: int, item: int) -> int:
        inside.add((run, item))
        pairs.wait()
        peaks.append(len(inside))
        pairs.wait()
        inside.remove((run, item))
        return item

    @flow
    def batch(run: int) -> Node[list[int]]:
        return each(range(4), lambda item: scarce(run, item))

    engines = [open_engine(), open_engine()]
    handles = [engines[run % 2].start(batch(run)) for run in range(6)]
    assert [handle.result() for handle in handles] == [[0, 1, 2, 3]] * 6
    assert peaks == [2] * 24


@action(concurrency=1)
async def turnstile(name: str) -> str:
    calls.append(name)
    while name == "first" and "open" not in calls:
        await asyncio.sleep(0.005)
    return name


def test_slots_go_in_order_of_asking_and_a_run_in_line_is_parked(engine):
    engine.start(turnstile("first"))
    eventually(lambda: calls)
    handles = [parked(engine.start(turnstile(name))) for name in "abc"]
    assert {handle.poll().reason for handle in handles} == {"concurrency"}
    handles[1].cancel()
    calls.append("open")
    assert (handles[2].result(), calls) == ("c", ["first", "open", "a", "c"])


def test_cancelling_the_holder_frees_its_slot(engine):
    holder = engine.start(turnstile("first"))
    eventually(lambda: calls)
    waiting = parked(engine.start(turnstile("next")))
    holder.cancel()
    assert waiting.result() == "next"
    with pytest.raises(Cancelled):
        holder.result()


def test_a_step_that_loses_a_race_frees_its_slot(engine):
    @flow
    def impatient() -> Node[object]:
        return race(turnstile("first"), wait_for("enough")).then(wait_for("never"))

    holder = engine.start(impatient())
    eventually(lambda: calls)
    waiting = parked(engine.start(turnstile("next")))
    engine.signal(holder.id, "enough")
    assert waiting.result() == "next"


def test_a_step_holds_no_slot_while_it_backs_off_or_its_run_is_parked(virtual):
    @action(concurrency=1, retry=RetryPolicy(initial=30))
    async def shared(how: str) -> str:
        if how == "fails" and step().attempt == 1:
            raise ConnectionError
        return await wait_for("go", str) if how == "waits" else how

    failing, waiting, plain = (virtual.start(shared(how)) for how in ("fails", "waits", "plain"))
    virtual.settle()
    assert (plain.status(), virtual.clock.now()) == ("completed", START)
    virtual.signal(waiting.id, "go", "went")
    assert (waiting.result(), failing.result()) == ("went", "fails")


@flow
def through(count: int) -> Node[list[str]]:
    return each([str(number) for number in range(count)], turnstile)


def test_no_slot_is_lost_wherever_the_worker_dies():
    for engine in TestEngine.crashing_at_every_commit():
        handles = [engine.start(through(2)) for _ in range(2)]
        assert [handle.result() for handle in handles] == [["0", "1"]] * 2


def test_a_fan_out_in_line_behind_itself_is_not_parked_between_its_items(virtual):
    assert len(virtual.run(through(20))) == 20
    assert (len(events_of(virtual, "claimed")), len(events_of(virtual, "slot.requested"))) == (1, 20)


def test_a_rate_holds_across_runs_and_workers_and_is_used_in_full(open_engine, clock):
    began = clock.now()

    @action(rate=(3, 60))
    async def metered(run: int, item: int) -> None:
        calls.append((clock.now() - began) // 1000)

    @flow
    def batch(run: int) -> Node[list[None]]:
        return each(range(4), lambda item: metered(run, item))

    engines = [open_engine(clock=clock, lease=3600) for _ in range(2)]
    handles = [engine.start(batch(run)) for run, engine in enumerate(engines)]

    for started in (3, 6):
        eventually(lambda: len(calls) >= started)  # noqa: B023
        clock.advance(60)
    assert [len(handle.result()) for handle in handles] == [4, 4]
    assert Counter(second // 60 for second in calls) == {0: 3, 1: 3, 2: 2}
    assert all(later - earlier >= 60 for earlier, later in zip(calls, calls[3:], strict=False))


def test_each_attempt_counts_against_a_rate_and_beside_a_concurrency_it_is_used_in_full(virtual):
    @action(rate=(1, 600), concurrency=1, retry=RetryPolicy(max_attempts=3))
    async def flaky(name: str) -> None:
        calls.append((virtual.clock.now() - START) // 1000)
        if step().attempt == 1:
            raise ConnectionError

    for handle in [virtual.start(flaky(name)) for name in "ab"]:
        handle.result()
    assert calls == [0, 600, 1200, 1800]


def test_a_rate_outlives_the_worker(location, clock):
    @action(rate=(1, 600))
    async def seldom(number: int) -> int:
        return clock.now()

    times = []
    for number in range(2):
        with TestEngine(location, clock=clock) as engine:
            times.append(engine.run(seldom(number)))
    assert times[1] - times[0] == 600_000


def test_threads_that_wait_for_nodes_leave_their_slots_to_others(open_engine):
    @action
    def countdown(number: int) -> int:
        return number and countdown(number - 1).run() + 1

    assert open_engine(threads=1).run(countdown(5)) == 5
