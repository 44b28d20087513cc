"""What a stream holds after retries, timeouts, parks and crashes."""

import asyncio
import itertools
import threading
from contextlib import closing
from pathlib import Path

import pytest

from flowkit import RetryPolicy, action, race, receive, step, wait_for
from flowkit.runs.crashes import release_runs_of
from flowkit.testing import TestEngine
from tests.support.running import appears, calls, note, worker_process
from tools.harness.processes import PATIENCE


def write(*values):
    for value in values:
        step().stream("out").write(value)


def seen(handle, **options):
    return [(item.attempt, item.value) for item in handle.stream("out", **options)]


def shown(handle):
    """What a client is left with, if it follows the manual."""
    kept = []
    for item in handle.stream("out"):
        kept = [each for each in kept if not (item.restarts and each.step == item.step)] + [item]
    return [item.value for item in kept]


@action
async def say(text: str) -> None:
    write(*text)


def test_each_retry_is_a_new_attempt_and_so_is_a_retry_of_the_run(virtual):
    @action(retry=RetryPolicy(initial=5, max_attempts=2))
    def flaky() -> None:
        calls.append(None)
        write("a", "b")
        if len(calls) < 3:
            raise ConnectionError
        write("c")

    handle = virtual.start(flaky())
    assert seen(handle) == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
    handle.retry()
    assert seen(handle, after=4) == [(3, "a"), (3, "b"), (3, "c")]
    handle.retry(from_step="flaky")
    assert seen(handle, after=7) == [(4, "a"), (4, "b"), (4, "c")]
    assert [item.offset for item in handle.stream("out") if item.restarts] == [3, 5, 8]
    assert not next(handle.stream("out", after=3)).restarts


def test_a_stream_is_stale_until_a_later_attempt_writes_to_it(virtual):
    stale = []

    @action(retry=RetryPolicy(initial=5))
    def flaky() -> None:
        stream = step().stream("out")
        stale.append(stream.is_stale)
        stream.write("" if stream.is_stale else "wrong")
        stale.append(stream.is_stale)
        if step().attempt == 1:
            raise ConnectionError

    assert shown(virtual.start(flaky())) == [""]
    assert stale == [False, False, True, False]


def test_retried_plain_code_starts_over_and_its_finished_steps_do_not(virtual):
    @action(retry=RetryPolicy(initial=5))
    async def code() -> None:
        write("<")
        await say("x")
        if step().attempt == 1:
            raise ConnectionError
        write(">")

    assert seen(virtual.start(code())) == [(1, "<"), (1, "x"), (2, "<"), (2, ">")]


def test_a_timed_out_threads_late_writes_are_dropped(engine):
    timed_out = threading.Event()

    @action(timeout=0.05, retry=RetryPolicy(initial=0.001))
    def slow() -> None:
        write(f"early {step().attempt}")
        if step().attempt == 1:
            timed_out.wait(PATIENCE)
            write("late")

    handle = engine.start(slow())
    next(record for record in handle.follow() if record.type == "flow.step.failed")
    timed_out.set()
    assert seen(handle)[:2] == [(1, "early 1"), (2, "early 2")]
    assert "late" not in [value for _, value in seen(handle)]


def test_the_loser_of_a_race_keeps_what_it_wrote_until_then(engine):
    @action
    async def loser() -> None:
        calls.append(step())
        write("first")
        await asyncio.Event().wait()

    @action
    async def code() -> None:
        await race(loser(), wait_for("go"))
        calls[0].stream("out").write("late")
        write("after")

    handle = engine.start(code())
    next(handle.stream("out"))
    engine.signal(handle.id, "go")
    assert shown(handle) == ["first", "after"]


@pytest.mark.parametrize("kind", ["async", "thread", "tasks"])
@pytest.mark.parametrize("is_stamped", [False, True])
def test_plain_code_that_is_replayed_after_parks_writes_nothing_twice(virtual, kind, is_stamped):
    stamps = itertools.count() if is_stamped else itertools.repeat(0)

    def status(text):
        write([text, next(stamps)])

    @action
    async def chat() -> None:
        try:
            for turn in range(3):
                status(f"ask {turn}")
                await (asyncio.gather(note("a"), note("b")) if kind == "tasks" else note("a"))
                status(await receive("said", str))
        finally:
            status("bye")

    @action
    def chat_in_thread() -> None:
        try:
            for turn in range(3):
                status(f"ask {turn}")
                status(receive("said", str).run())
        finally:
            status("bye")

    handle = virtual.start(chat_in_thread() if kind == "thread" else chat())
    for text in "xyz":
        virtual.settle()
        assert handle.status() == "suspended"
        virtual.send(handle.id, "said", text)
    expected = ["ask 0", "x", "ask 1", "y", "ask 2", "z", "bye"]
    assert [(attempt, value[0]) for attempt, value in seen(handle)] == [(1, text) for text in expected]


@pytest.mark.parametrize("second", ["x", "wxyz", "abcd"])
def test_plain_code_that_writes_more_or_less_in_a_replay_is_shown_as_it_last_ran(virtual, second):
    texts = iter(["abc", second])

    @action
    async def code() -> None:
        write(*next(texts))
        await wait_for("go")

    handle = virtual.start(code())
    virtual.settle()
    virtual.signal(handle.id, "go")
    assert shown(handle) == list(second)


def test_a_crash_at_any_commit_leaves_a_client_with_each_item_once():
    @action
    async def code() -> None:
        write("a")
        await say("bc")
        write("d")
        await say("ef")
        write("g")

    for engine in TestEngine.crashing_at_every_commit():
        assert shown(engine.start(code())) == list("abcdefg")


@action
async def speak(script: str, gate: str) -> None:
    text = Path(script).read_text()
    write(*text[:2])
    await appears(gate)
    write(*text[2:])


@action
async def prepare_and_speak(script: str, gate: str) -> None:
    write("<")
    await note("prepared")
    await speak.fn(script, gate)


@action
async def delegate(script: str, gate: str) -> None:
    write("<")
    await speak(script, gate)


@pytest.mark.parametrize(
    ("code", "second", "before", "after"),
    [
        (speak, "abc", "ab", [(2, "a"), (2, "b"), (2, "c")]),
        (delegate, "xy", "<ab", [(2, "x"), (2, "y")]),
        (prepare_and_speak, "abc", "<ab", [(1, "c")]),
        (prepare_and_speak, "xyz", "<ab", [(2, "<"), (2, "x"), (2, "y"), (2, "z")]),
        (prepare_and_speak, "a", "<ab", [(2, "<"), (2, "a")]),
    ],
)
@pytest.mark.slow
def test_a_kill_in_mid_stream(open_engine, location, tmp_path, code, second, before, after):
    script, gate = tmp_path / "script", tmp_path / "gate"
    script.write_text("abc")
    handle = open_engine(worker=False).start(code(str(script), str(gate)))
    with closing(handle.stream("out", str)) as items:
        with worker_process(location, code) as worker:
            assert "".join(next(items).value for _ in before) == before
            worker.kill()
        script.write_text(second)
        gate.touch()
        open_engine(flows=[code])
        assert [(item.attempt, item.value) for item in items] == after
    assert "".join(shown(handle)) == before[:-2] + second


def test_a_worker_that_has_lost_the_run_writes_nothing_more(open_engine, clock):
    may_go_on = threading.Event()

    @action
    def twice() -> None:
        calls.append(None)
        is_first = len(calls) == 1
        write("old" if is_first else "new")
        if is_first:
            may_go_on.wait(PATIENCE)
            write("stale")

    first = open_engine(clock=clock)
    handle = first.start(twice())
    next(handle.stream("out"))
    with first.journal.write() as tx:
        release_runs_of(tx, handle.info().owner, 10)
        may_go_on.set()
    open_engine(flows=[twice], clock=clock)
    assert seen(handle) == [(1, "old"), (2, "new")]
