"""A parked run that stays warm goes on without a replay, and is in every other way a parked run."""

import asyncio
import gc
import subprocess
import threading
import weakref
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import anyio
import pytest

from flowkit import (
    Cancelled,
    Engine,
    Node,
    Observer,
    action,
    flow,
    race,
    receive,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import DeadlineExceeded
from flowkit.testing import TestEngine
from tests.support.counting import counted_sql
from tests.support.running import calls, events_of, note, parked
from tools.harness.processes import PATIENCE, eventually, python


@pytest.fixture
def warm_runs():
    return 1000


@action
async def chat(name: str) -> list[str]:
    calls.append(f"{name} begins")
    heard = []
    try:
        while (text := await receive("user", str)) != "bye":
            heard.append(await note(text))
    except BaseException:  # With `finally` it would not stay warm.
        calls.append(f"{name} ends")
        raise
    calls.append(f"{name} ends")
    return heard


@action
def chat_in_thread(name: str) -> list[str]:
    calls.append(f"{name} begins")
    heard = []
    try:
        while (text := receive("user", str).run()) != "bye":
            heard.append(note(text).run())
    except BaseException:  # With `finally` it would not stay warm.
        calls.append(f"{name} ends")
        raise
    calls.append(f"{name} ends")
    return heard


async def messages():
    while (text := await receive("user", str)) != "bye":
        yield text


@action
async def chat_in_tasks(name: str) -> list[str]:
    async def listen():
        with suppress(LookupError), anyio.CancelScope():
            return [await note(text) async for text in messages()]

    calls.append(f"{name} begins")
    try:
        async with asyncio.timeout(3600), asyncio.TaskGroup() as group:
            listening = group.create_task(listen())
    except BaseException:  # With `finally` it would not stay warm.
        calls.append(f"{name} ends")
        raise
    calls.append(f"{name} ends")
    return listening.result()


@flow
def chat_in_plan(name: str) -> Node[list[str]]:
    return chat(name)


CHATS = [chat, chat_in_thread, chat_in_tasks, chat_in_plan]


def say(engine, handle, text):
    """Send a message, and wait until the run has dealt with it and parked again."""
    engine.send(handle.id, "user", text)
    eventually(lambda: text in calls)
    parked(handle)


@contextmanager
def held_up(engine):
    """Keep an engine's worker from doing anything."""
    may_go_on, is_blocked = threading.Event(), threading.Event()

    @action(name="block")
    async def block_the_loop() -> None:
        await wait_for("block", None)
        is_blocked.set()
        may_go_on.wait()

    engine.signal(engine.start(block_the_loop()).id, "block")
    is_blocked.wait()
    try:
        yield
    finally:
        may_go_on.set()


@pytest.mark.parametrize("conversation", CHATS)
def test_the_code_runs_once_however_often_the_run_parks(engine, conversation):
    handle = parked(engine.start(conversation("a")))
    for text in ("one", "two", "three"):
        say(engine, handle, text)
        assert [run.owner for run in engine.runs()] == [None]
    engine.send(handle.id, "user", "bye")
    assert handle.result() == ["one", "two", "three"]
    assert calls == ["a begins", "one", "two", "three", "a ends"]
    assert len(events_of(engine, "parked")) == 4


@pytest.mark.parametrize("conversation", CHATS)
def test_warm_and_cold_take_the_same_steps(conversation):
    def play(**options):
        calls.clear()
        with TestEngine(**options) as engine:
            handle = engine.start(conversation("a"), id="run")
            for text in ("one", "two", "bye"):
                engine.advance(100)
                engine.send("run", "user", text)
            result = handle.result()
            return (
                calls.count("a begins"),
                result,
                [(each.record.address, each.status) for each in handle.steps()],
            )

    (cold_passes, *cold), (warm_passes, *warm) = play(), play(warm_runs=1)
    assert (warm_passes, warm) == (1, cold)
    assert cold_passes >= 4


def test_observers_hear_the_same_of_warm_and_cold():
    class Listener(Observer):
        def attempt_ended(self, attempt):
            heard.append((attempt.action, attempt.status, attempt.resumed))

        attempt_interrupted = attempt_ended

        def run_parked(self, run):
            heard.append("parked")

    def play(warm_runs):
        heard.clear()
        with TestEngine(warm_runs=warm_runs, observers=[Listener()]) as engine:
            engine.start(chat("a"), id="run")
            for text in ("one", "bye"):
                engine.settle()
                engine.send("run", "user", text)
            engine.settle()
        return heard.copy()

    heard = []
    assert ("chat", "interrupted", True) in (cold := play(0))
    assert play(1) == cold


def test_a_wake_reads_and_writes_as_much_at_any_length(tmp_path):
    def turn(text):
        with counter.counting() as counted:
            engine.send("run", "user", text)
            engine.settle()
        return counted.instructions

    with counted_sql() as counter, TestEngine(tmp_path / "a.journal", warm_runs=1) as engine:
        engine.start(chat("a"), id="run")
        work = [turn(str(number)) for number in range(80)]
    assert min(work[-10:]) <= 1.5 * min(work[5:15])


@pytest.mark.parametrize("conversation", CHATS)
def test_another_workers_claim_makes_it_void(engine, open_engine, conversation):
    handle = parked(engine.start(conversation("a")))
    say(engine, handle, "one")
    with held_up(engine):
        other = open_engine(flows=[conversation], warm_runs=0)
        say(other, other.handle(handle.id), "two")
        other.close()
        with Engine(engine.journal.location, worker=False) as outside:
            outside.send(handle.id, "user", "three")
            outside.send(handle.id, "user", "bye")
    assert handle.result() == ["one", "two", "three"]
    assert [call for call in calls if not call.startswith("a ")] == ["one", "two", "three"]
    assert calls[-5:] == ["a ends", "a ends", "a begins", "three", "a ends"]


def test_a_claim_between_the_look_and_the_commit_wins(tmp_path, monkeypatch):
    from flowkit.engine.execution.execution import RunExecution

    def let_another_go_first(execution, *arguments):
        monkeypatch.undo()
        with Engine(path, flows=[chat], warm_runs=0) as other:
            eventually(lambda: "one" in calls)
            parked(other.handle("run"))
        has_gone_first.set()
        execution.wake(*arguments)

    has_gone_first = threading.Event()
    with Engine(path := tmp_path / "a.journal") as engine:
        handle = parked(engine.start(chat("a"), id="run"))
        monkeypatch.setattr(RunExecution, "wake", let_another_go_first)
        engine.send("run", "user", "one")
        assert has_gone_first.wait(PATIENCE)
        engine.send("run", "user", "bye")
        assert handle.result() == ["one"]
    assert calls.count("one") == 1


@pytest.mark.parametrize("conversation", CHATS)
@pytest.mark.parametrize("erased", [False, True])
@pytest.mark.slow
def test_a_cancel_from_elsewhere_ends_the_code(engine, open_engine, conversation, erased):
    handle = parked(engine.start(conversation("a")))
    assert calls == ["a begins"]
    outside = open_engine(worker=False)
    outside.handle(handle.id).cancel()
    with pytest.raises(Cancelled):
        handle.result()
    if erased:
        assert outside.select(status="cancelled").erase().erased == (handle.id,)
    eventually(lambda: calls == ["a begins", "a ends"])


@pytest.mark.parametrize("repair", ["retry", "resume"])
def test_a_repair_makes_it_void(engine, repair):
    handle = parked(engine.start(chat("a")))
    say(engine, handle, "one")
    if repair == "retry":
        handle.cancel()
    getattr(handle, repair)()
    eventually(lambda: calls.count("a begins") == 2)
    assert calls == ["a begins", "one", "a ends", "a begins"]
    engine.send(handle.id, "user", "bye")
    assert handle.result() == ["one"]


def test_another_history_under_its_id_makes_it_void(engine, open_engine):
    """As after a restore. The new history parks at the very version at which the old one did."""
    parked(engine.start(chat("a"), id="run"))
    with held_up(engine):
        other = open_engine(warm_runs=0)
        with other.journal.write() as tx:
            tx.prune(["run/run"])
        parked(other.start(chat("b"), id="run"))
        other.close()
        engine.send("run", "user", "bye")
    assert engine.handle("run").result() == []
    assert calls == ["a begins", "b begins", "b ends", "a ends", "b begins", "b ends"]


def test_code_that_is_declared_again_takes_over(engine):
    def declare(word):
        @action(name="greeting")
        async def greeting() -> str:
            await wait_for("go", None)
            return word

        return greeting

    handle = parked(engine.start(declare("old")(), id="run"))
    engine.start(declare("new")(), id="run")
    engine.signal("run", "go")
    assert handle.result() == "new"


def test_the_oldest_is_evicted_and_closing_evicts_the_rest(open_engine):
    engine = open_engine(warm_runs=2)
    handles = [parked(engine.start(chat(name))) for name in "abc"]
    eventually(lambda: "a ends" in calls)
    say(engine, handles[1], "one")
    assert calls == ["a begins", "b begins", "c begins", "a ends", "one"]
    before = len(list(engine.journal.events()))
    engine.close()
    assert sorted(calls[5:]) == ["b ends", "c ends"]
    assert len(list(open_engine(worker=False).journal.events())) == before


def test_no_more_threads_are_kept_than_may_work(open_engine):
    engine = open_engine(threads=2)
    for name in "abcd":
        parked(engine.start(chat_in_thread(name)))
    eventually(lambda: sorted(call for call in calls if "ends" in call) == ["a ends", "b ends"])


def test_large_runs_are_evicted_sooner(engine, monkeypatch):
    monkeypatch.setattr("flowkit.engine.worker.warm.MOST_BYTES", 1 << 20)
    small, large = (parked(engine.start(chat(name))) for name in "ab")
    say(engine, large, "x" * (1 << 20))
    eventually(lambda: "a ends" in calls)
    say(engine, large, "one")
    assert (calls.count("b begins"), small.status()) == (1, "suspended")


@pytest.mark.slow
def test_a_run_stays_only_so_long_and_then_holds_no_memory(open_engine):
    class Held:
        pass

    @action
    async def holding() -> None:
        calls.append(weakref.ref(held := Held()))
        await wait_for("go", None)
        del held

    parked(open_engine(warm_for=0.001).start(holding()))
    eventually(lambda: (gc.collect(), calls[0]())[1] is None)


@action
async def stubborn() -> str:
    try:
        await wait_for("go", None)
    except asyncio.CancelledError:
        calls.append("interrupted")
        with suppress(asyncio.CancelledError):
            await note("a step while unwinding")
        step().stream("out").write("written while unwinding")
        await asyncio.sleep(0)
        return "void"
    return "real"


@pytest.mark.parametrize("warm_runs", [0, 1])
def test_evicted_code_ends_as_parked_code_does(open_engine, warm_runs):
    engine = open_engine(warm_runs=warm_runs)
    handle = parked(engine.start(stubborn()))
    parked(engine.start(chat("a")))
    eventually(lambda: "interrupted" in calls)
    engine.signal(handle.id, "go")
    assert handle.result() == "real"
    assert "a step while unwinding" not in calls
    assert list(handle.stream("out", str)) == []


def test_evicted_code_has_ended_before_it_runs_again(engine):
    may_end = threading.Event()

    @action
    def slow_to_end() -> None:
        calls.append("begins")
        try:
            wait_for("go", None).run()
        except BaseException:
            calls.append("unwinds")
            may_end.wait()
            calls.append("ends")
            raise

    handle = parked(engine.start(slow_to_end()))
    handle.resume()
    eventually(lambda: handle.status() == "running" and "unwinds" in calls)
    engine.run(note("another run"))
    may_end.set()
    eventually(lambda: calls.count("begins") == 2)
    assert calls == ["begins", "unwinds", "another run", "ends", "begins"]


LOCK, THREAD_LOCK = asyncio.Semaphore(), threading.Lock()


@asynccontextmanager
async def connection():
    async with LOCK:
        yield


async def under_lock():
    async with asyncio.timeout(3600), connection():
        yield await wait_for("go", None)


@action
async def locking(way: str) -> None:
    if way == "here":
        async with LOCK:
            await wait_for("go", None)
    elif way == "until finally":
        await LOCK.acquire()
        try:
            await wait_for("go", None)
        except (KeyError, OSError):
            pass
        finally:
            LOCK.release()
    elif way == "in a generator":
        _ = [each async for each in under_lock()]
    else:
        await asyncio.gather(anext(under_lock()))


@action
def locking_in_thread(way: str) -> None:
    with THREAD_LOCK:
        wait_for("go", None).run()


@pytest.mark.parametrize("way", ["here", "until finally", "in a generator", "in a task", "in a thread"])
def test_code_in_a_block_gives_back_what_it_holds(engine, way):
    parked(engine.start((locking_in_thread if way == "in a thread" else locking)(way)))
    assert (LOCK.locked(), THREAD_LOCK.locked()) == (False, False)


def test_code_that_holds_a_limits_slot_gives_it_back(engine):
    @action(concurrency=1)
    async def limited(name: str) -> None:
        try:
            await wait_for("go", None)
        except BaseException:
            calls.append(name)
            raise

    parked(engine.start(limited("a")))
    assert calls == ["a"]


def test_code_that_moves_by_itself_is_evicted_before_any_step(engine):
    @action
    async def restless() -> None:
        async def on_word():
            calls.append(word := asyncio.get_running_loop().create_future())
            await word
            await note("a step with no owner")

        try:
            await asyncio.gather(on_word(), wait_for("go", None))
        except BaseException:
            calls.append("ends")
            raise

    handle = parked(engine.start(restless()))
    [word] = calls
    word.get_loop().call_soon_threadsafe(word.set_result, None)
    eventually(lambda: "ends" in calls)
    assert calls == [word, "ends"]
    assert handle.status() == "suspended"


def test_a_task_that_ticks_stops_while_its_run_is_parked(engine):
    @action
    async def ticking() -> None:
        async def tick():
            try:
                while True:
                    await asyncio.sleep(0.001)
            except BaseException:
                calls.append("stopped")
                raise

        await asyncio.gather(tick(), wait_for("go", None))

    parked(engine.start(ticking()))
    assert calls == ["stopped"]


def test_what_the_code_has_written_is_there_once_it_has_parked(engine):
    @action
    async def reporting() -> None:
        step().emit("half way")
        await wait_for("go", None)

    parked(engine.start(reporting()))
    assert len(events_of(engine, "step.progressed")) == 1


def test_an_actions_timeout_does_not_count_while_parked():
    @action(timeout=60)
    async def patient() -> str:
        calls.append("begins")
        await sleep(3600)
        return await note("awake")

    with TestEngine(warm_runs=1) as engine:
        assert (engine.run(patient()), calls) == ("awake", ["begins", "awake"])


def test_a_deadline_ends_a_warm_run():
    with TestEngine(warm_runs=1) as engine, pytest.raises(DeadlineExceeded):
        engine.run(chat("a"), deadline=60)
    assert calls == ["a begins", "a ends"]


@pytest.mark.parametrize(("signalled_after", "winner"), [(30, "signal"), (120, "timer")])
def test_waits_that_ended_meanwhile_go_on_in_their_order(open_engine, clock, signalled_after, winner):
    @action
    async def signalled() -> str:
        return await wait_for("go", str)

    @flow
    def racing() -> Node[str]:
        return race(sleep(90).then(note("timer")), signalled())

    engine = open_engine(clock=clock)
    handle = parked(engine.start(racing()))
    with held_up(engine):
        clock.advance(signalled_after)
        engine.signal(handle.id, "go", "signal")
        clock.advance(1000)
    assert handle.result() == winner


@pytest.mark.parametrize("program", ["main()", "asyncio.run(amain())"])
def test_a_program_that_never_closes_its_engine_exits_quietly(tmp_path, program):
    source = f"""
        import asyncio, sys, time
        from flowkit import Engine
        from tests.flowkit.test_warm_runs import chat, chat_in_thread

        engine = Engine(sys.argv[1])

        def main():
            for conversation in (chat, chat_in_thread):
                engine.start(conversation("a"))
            while len(engine.runs(status="suspended")) < 2:
                time.sleep(0.001)

        async def amain():
            for conversation in (chat, chat_in_thread):
                await engine.astart(conversation("a"))
            while len(engine.runs(status="suspended")) < 2:
                await asyncio.sleep(0.001)

        {program}
    """
    with python(source, tmp_path / "a.journal", stderr=subprocess.PIPE) as process:
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)


who = ContextVar("who", default="nobody")


def test_a_caller_who_has_gone_lends_nothing_more(location):
    @action
    async def asks_who() -> str:
        await wait_for("go", None)
        return who.get()

    async def main():
        async with Engine(location) as engine:
            who.set("the caller")
            waiting = asyncio.create_task(engine.arun(asks_who(), id="run"))
            while not engine.runs(status="suspended"):
                await asyncio.sleep(0.001)
            waiting.cancel()
            await asyncio.wait([waiting])
            await engine.asignal("run", "go")
            return await engine.handle("run")

    assert asyncio.run(main()) == "nobody"


@pytest.mark.parametrize(
    "options", [{"warm_runs": -1}, {"warm_runs": 1.5}, {"warm_runs": False}, {"warm_for": 0}]
)
def test_bad_bounds_are_refused(options):
    with pytest.raises(ValueError, match="warm_"):
        Engine(":memory:", **options)
