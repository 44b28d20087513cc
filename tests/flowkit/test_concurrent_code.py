"""Plain code with tasks, threads and asyncio's timers sees in a replay what it saw the first time."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from contextvars import copy_context

import anyio
import pytest

from flowkit import RetryPolicy, Stuck, action, each, receive, sleep, step, wait_for
from flowkit.errors import ConcurrentKeylessDispatch
from tests.support.running import calls, note, parked
from tools.harness.processes import eventually

tickets = itertools.count()
seen = []


@pytest.fixture(autouse=True)
def _nothing_seen_yet():
    seen.clear()


@action
async def after(name: str, other: str) -> str:
    """End only once another step has, so that the first run has one order."""
    while other and other not in calls:
        await asyncio.sleep(0.001)
    calls.append(name)
    if name.startswith("bad"):
        raise LookupError(name)
    return name


@action
async def ticket() -> int:
    return next(tickets)


@action
async def hang() -> str:
    calls.append("hang")
    await asyncio.Event().wait()


def reversed_steps():
    return [after("a", "b"), after("b", "c"), after("c", "")]


async def with_gather():
    order = []

    async def one(node):
        order.append(await node)

    await asyncio.gather(*map(one, reversed_steps()))
    return order


async def with_as_completed():
    return [await each for each in asyncio.as_completed(reversed_steps())]


async def with_wait():
    tasks = [asyncio.create_task(node) for node in reversed_steps()]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait(tasks)
    return [task.result() for task in done]


async def with_layers():
    """The first outcome has further to go than the second."""
    order = []

    async def deep(depth):
        return await (asyncio.create_task(deep(depth - 1)) if depth else after("first", ""))

    async def one(awaitable):
        order.append(await awaitable)

    await asyncio.gather(one(after("second", "first")), one(deep(5)))
    return order


async def with_first_error():
    tasks = [asyncio.create_task(node) for node in (after("bad 1", "bad 2"), after("bad 2", ""))]
    with pytest.raises(LookupError) as raised:
        await asyncio.gather(*tasks)
    await asyncio.gather(*tasks, return_exceptions=True)
    return [str(raised.value)]


async def with_threads():
    def in_pool():
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(copy_context().run, node.run) for node in reversed_steps()]
            return [future.result() for future in as_completed(futures)]

    return await asyncio.to_thread(in_pool)


async def with_a_library_of_tasks():
    order = []

    async def one(node):
        order.append(await node)

    async with anyio.create_task_group() as group:
        for node in reversed_steps():
            group.start_soon(one, node)
    return order


async def with_wait_for():
    with suppress(TimeoutError):
        return [await asyncio.wait_for(hang(), 0.02)]
    return ["gave up"]


async def with_timeouts_within_each_other():
    """In a replay no time has passed, so the inner would ring first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(600) as outer:
            await note("slow")
            if len(seen) == 0:
                outer.reschedule(asyncio.get_running_loop().time() + 0.02)
            else:
                outer.reschedule(asyncio.get_running_loop().time() + 500)
            with suppress(TimeoutError):
                await asyncio.wait_for(hang(), 400)
            return ["inner"]
    return ["outer"]


async def with_anyio_timeout():
    with anyio.move_on_after(600 if seen else 0.02):
        return [await hang()]
    return ["moved on"]


async def with_a_look_before_it_ends():
    task = asyncio.create_task(after("late", "looked"))
    done, _ = await asyncio.wait([task], timeout=0.02)
    calls.append("looked")
    await task
    return [f"{len(done)} done"]


async def with_a_sleep_that_wins():
    task = asyncio.create_task(after("late", "looked"))
    await asyncio.sleep(0.02)
    was_done = task.done()
    calls.append("looked")
    await task
    return [f"done: {was_done}"]


async def with_polling():
    task = asyncio.create_task(after("late", "looked"))
    for _ in range(15):
        await asyncio.sleep(0.002)
        was_done = task.done()
    calls.append("looked")
    await task
    return [f"done: {was_done}"]


@action
def outlasts() -> str:
    calls.append("outlasts")
    eventually(lambda: step().interrupted)
    return "too late"


async def with_a_thread_that_ends_late():
    with suppress(TimeoutError):
        return [await asyncio.wait_for(outlasts(), 0.05)]
    return ["gave up"]


async def with_a_cancel_that_nothing_records():
    task = asyncio.create_task(outlasts())
    await asyncio.to_thread(eventually, lambda: "outlasts" in calls)
    await asyncio.to_thread(threading.Event().wait, 0.02 if seen else 0)
    task.cancel()
    await asyncio.wait([task])
    return ["cancelled" if task.cancelled() else task.result()]


@action
async def then_parks(how: str) -> list[str]:
    seen.append(observed := await globals()[how]())
    await wait_for("go")
    return observed


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        (with_gather, ["c", "b", "a"]),
        (with_as_completed, ["c", "b", "a"]),
        (with_wait, ["c"]),
        (with_layers, ["first", "second"]),
        (with_first_error, ["bad 2"]),
        (with_threads, ["c", "b", "a"]),
        (with_a_library_of_tasks, ["c", "b", "a"]),
        (with_wait_for, ["gave up"]),
        (with_timeouts_within_each_other, ["outer"]),
        (with_anyio_timeout, ["moved on"]),
        (with_a_look_before_it_ends, ["0 done"]),
        (with_a_sleep_that_wins, ["done: False"]),
        (with_polling, ["done: False"]),
        (with_a_thread_that_ends_late, ["gave up"]),
        (with_a_cancel_that_nothing_records, ["cancelled"]),
    ],
)
@pytest.mark.parametrize("warm_runs", [0, 1])
@pytest.mark.slow
def test_a_replay_sees_what_the_first_run_saw_and_repeats_nothing(engine, warm_runs, how, expected):
    handle = parked(engine.start(then_parks(how.__name__)))
    before = [each for each in calls if each != "looked"]
    engine.signal(handle.id, "go")
    assert (handle.result(), seen) == (expected, [expected] * (1 if warm_runs else 2))
    assert [each for each in calls if each != "looked"] == before


async def with_the_set_that_wait_gives():
    done, _ = await asyncio.wait([asyncio.create_task(note(str(number))) for number in range(12)])
    return [task.result() for task in done]


async def with_as_completed_under_a_semaphore():
    two_at_a_time = asyncio.Semaphore(2)

    async def one(name):
        async with two_at_a_time:
            return await note(name)

    numbers = range(11, -1, -1) if seen else range(12)  # They lie elsewhere in memory, as in another process.
    coroutines = [one(str(number)) for number in numbers]
    return [await each for each in asyncio.as_completed(coroutines)]


@pytest.mark.parametrize("how", [with_the_set_that_wait_gives, with_as_completed_under_a_semaphore])
def test_an_order_that_asyncio_leaves_to_memory_addresses_is_the_same_in_a_replay(engine, how):
    handle = parked(engine.start(then_parks(how.__name__)))
    engine.signal(handle.id, "go")
    assert (handle.result(), len(calls)) == (seen[0], 12)


def test_a_run_does_not_park_while_a_task_works_towards_its_step(engine):
    may_go_on = threading.Event()

    @action
    async def request() -> None:
        async def send():
            await asyncio.to_thread(may_go_on.wait, 0.3)  # Longer than a run lingers.
            await note("sent")

        await asyncio.gather(send(), wait_for("reply"))

    parked(engine.start(request()))
    assert calls == ["sent"]


@pytest.mark.parametrize("overlap", [True, False])
def test_equal_calls_from_two_tasks_keep_their_own_results(virtual, overlap):
    @action
    async def both() -> dict[str, int]:
        first, has_gone = "ab"[len(seen)], asyncio.Event()

        async def one(name):
            await note(name)
            if name != first and not overlap and not seen:
                await has_gone.wait()
            elif name != first:
                await asyncio.sleep(0)
            number = await ticket()
            has_gone.set()
            return name, number

        seen.append(dict(await asyncio.gather(*map(one, "ba" if seen else "ab"))))
        await wait_for("go")
        return seen[-1]

    handle = virtual.start(both())
    virtual.settle()
    virtual.signal(handle.id, "go")
    assert handle.result() == seen[0]
    assert len(set(seen[0].values())) == 2


def one_after_the_other(call):
    @action(name="both")
    async def both() -> list[int]:
        has_gone = asyncio.Event()

        async def one(name):
            if name == "b":
                await has_gone.wait()
            number = await call(name)
            has_gone.set()
            return number

        return await asyncio.gather(one("a"), one("b"))

    return both()


def test_equal_calls_with_one_cause_are_refused_even_if_they_do_not_overlap(virtual):
    with pytest.raises(ConcurrentKeylessDispatch, match=r"test_concurrent_code.py:\d+: .* `.key\(...\)`"):
        virtual.run(one_after_the_other(lambda name: ticket()))
    assert len(set(virtual.run(one_after_the_other(lambda name: ticket().key(name))))) == 2


def test_equal_calls_in_tasks_that_follow_each_other_are_not_refused(virtual):
    async def helper():
        return await ticket()

    @action
    async def loop() -> list[int]:
        numbers = [await asyncio.wait_for(ticket(), 600) for _ in range(3)]
        for _ in range(3):
            numbers += await asyncio.gather(helper())
        seen.append(numbers)
        await wait_for("go")
        return numbers

    handle = virtual.start(loop())
    virtual.settle()
    virtual.signal(handle.id, "go")
    assert handle.result() == seen[0] == sorted(set(seen[0]))


def test_fan_outs_over_one_list_are_told_apart_by_what_they_call(virtual):
    @action
    async def translate() -> dict[str, list[str]]:
        async def into(language):
            return language, await each(["x", "y"], lambda text: after(language, "").then(note(text)))

        seen.append(dict(await asyncio.gather(*map(into, ["de", "fr"] if seen else ["fr", "de"]))))
        await wait_for("go")
        return seen[-1]

    handle = virtual.start(translate())
    virtual.settle()
    virtual.signal(handle.id, "go")
    assert (handle.result(), len(calls)) == (seen[0], 8)


@action
async def bounded_wait(how: str, seconds: float) -> str:
    try:
        if how == "wait_for":
            return await asyncio.wait_for(wait_for("go", str), seconds)
        if how == "timeout":
            async with asyncio.timeout(seconds):
                await note("before")
                return await wait_for("go", str)
        if how == "anyio":
            with anyio.fail_after(seconds):
                return await wait_for("go", str)
        waiting = asyncio.create_task(wait_for("go", str))
        if how == "wait":
            await asyncio.wait([waiting], timeout=seconds)
        else:
            alarm = asyncio.create_task(asyncio.sleep(seconds))
            await asyncio.wait([waiting, alarm], return_when=asyncio.FIRST_COMPLETED)
            alarm.cancel()
        return "timed out" if waiting.cancel() else waiting.result()
    except TimeoutError:
        return "timed out"


WAYS = ["wait_for", "timeout", "anyio", "wait", "sleep"]


@pytest.mark.parametrize("how", WAYS)
def test_a_short_timeout_around_a_wait_fires(engine, how):
    assert engine.run(bounded_wait(how, 0.15)) == "timed out"


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize(("signal_after", "expected"), [(3000, "went"), (4000, "timed out")])
def test_a_long_timeout_runs_while_no_worker_does(open_engine, clock, how, signal_after, expected):
    first = open_engine(clock=clock)
    handle = parked(first.start(bounded_wait(how, 3600), id="run"))
    assert 3_590_000 < handle.info().due_at - clock.now() <= 3_600_000
    first.close()
    clock.advance(signal_after)
    open_engine(clock=clock, worker=False).signal("run", "go", "went")
    clock.advance(3600)
    assert open_engine(clock=clock, flows=[bounded_wait]).handle("run").result() == expected


@pytest.mark.parametrize("how", WAYS)
def test_a_timeout_that_stands_for_never_lets_its_run_park(engine, how):
    handle = parked(engine.start(bounded_wait(how, 1e300)))
    engine.signal(handle.id, "go", "went")
    assert handle.result() == "went"


def test_a_timeout_around_many_waits_counts_from_its_start(virtual):
    @action
    async def collect() -> list[int]:
        got = []
        with suppress(TimeoutError):
            async with asyncio.timeout(1000):
                while True:
                    got.append(await receive("m", int))
        return got

    handle = virtual.start(collect())
    for number in range(3):
        virtual.advance(300)
        virtual.send(handle.id, "m", number)
    virtual.advance(101)
    assert (handle.status(), handle.result()) == ("completed", [0, 1, 2])


def test_a_task_that_ticks_does_not_keep_its_run_awake(virtual):
    async def tick():
        while True:
            await asyncio.sleep(10)

    @action
    async def patient() -> None:
        ticking = asyncio.create_task(tick())
        try:
            await sleep(86_400)
        finally:
            ticking.cancel()

    handle = virtual.start(patient())
    assert handle.result() is None
    assert len(list(virtual.journal.events())) < 50


def test_a_retry_after_a_timeout_tries_the_step_again(engine):
    @action
    async def slow_at_first() -> str:
        return await (hang.fn() if not calls else note.fn("quick"))

    @action(retry=RetryPolicy(max_attempts=2, initial=0.001))
    async def impatient() -> str:
        try:
            return await asyncio.wait_for(slow_at_first(), 0.05 if step().attempt == 1 else 600)
        except TimeoutError:
            await note("sorry")
            raise

    assert (engine.run(impatient()), calls) == ("quick", ["hang", "sorry", "quick"])


def test_code_that_cannot_ask_in_its_first_order_still_gets_each_result(virtual, monkeypatch):
    monkeypatch.setattr("flowkit.engine.execution.parking._UNCLAIMED_SECONDS", 0.05)

    @action
    async def crawl() -> dict[str, str]:
        one_at_a_time = asyncio.Semaphore(1)

        async def one(name):
            async with one_at_a_time:
                return name, await note(name)

        seen.append(dict(await asyncio.gather(*map(one, "cba" if seen else "abc"))))
        await wait_for("go")
        return seen[-1]

    handle = virtual.start(crawl())
    virtual.settle()
    virtual.signal(handle.id, "go")
    assert (handle.result(), calls) == ({name: name for name in "abc"}, list("abc"))


def test_concurrent_code_that_asks_for_other_steps_starts_none(virtual, monkeypatch):
    monkeypatch.setattr("flowkit.engine.execution.parking._UNCLAIMED_SECONDS", 0.05)

    @action
    async def changing() -> None:
        seen.append(await asyncio.gather(note("a"), note("c" if seen else "b")))
        await wait_for("go")

    handle = virtual.start(changing())
    virtual.settle()
    virtual.signal(handle.id, "go")
    with pytest.raises(Stuck, match=r'\{"what":"b"\}, and is now given \{"what":"c"\}'):
        handle.result()
    assert calls == ["a", "b"]
