"""The engine's main job: run a plan once, and never repeat what has finished."""

import asyncio
import signal
import threading
from dataclasses import dataclass

import pytest

from flowkit import (
    Cancelled,
    Engine,
    Node,
    Refused,
    RetryPolicy,
    action,
    confirm,
    done,
    each,
    flow,
    gather,
    race,
    receive,
    sleep,
    step,
    wait_for,
)
from tools.harness.processes import eventually, output_of, python

calls = []


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


@dataclass
class Page:
    url: str
    links: list[str]


@action
async def fetch(url: str) -> Page:
    calls.append(url)
    return Page(url, [f"{url}/a", f"{url}/b"])


@action
def summarize(pages: list[Page]) -> str:
    calls.append("summarize")
    return " ".join(page.url for page in pages)


@action(tier="irreversible")
def publish(text: str) -> str:
    calls.append("publish")
    return f"published {text}"


@action
async def add_one(number: int) -> int:
    calls.append(number)
    return number + 1


@flow
def digest(url: str) -> Node[str | None]:
    index = fetch(url)
    pages = each(index.output.links, fetch, concurrency=8)
    text = summarize(pages.output)
    return confirm("Publish it?", context=text.output).branch(
        lambda yes: yes, then=publish(text.output), otherwise=done(None)
    )


@flow
def chain(length: int) -> Node[int]:
    node = add_one(0)
    for _ in range(length - 1):
        node = add_one(node.output)
    return node


@action
async def counted(length: int) -> int:
    number = 0
    for _ in range(length):
        number = await add_one(number)
    return number


def parked(handle):
    eventually(lambda: handle.status() == "suspended")
    return handle


def commits(engine):
    return len({record.transaction for record in engine.journal.events()})


def test_a_run_parks_on_a_question_and_another_engine_finishes_it(open_engine):
    first = open_engine()
    parked(first.start(digest("x"), id="post"))
    first.close()

    second = open_engine(flows=[digest])
    [question] = second.questions()
    assert (question.prompt, question.context) == ("Publish it?", "x/a x/b")
    second.answer(question.token, True, by="rei")

    assert second.handle("post").result() == "published x/a x/b"
    assert calls == ["x", "x/a", "x/b", "summarize", "publish"]
    assert [step.name for step in second.handle("post").steps()] == [
        *("fetch", "each[0]/fetch", "each[1]/fetch", "summarize", "confirm", "publish")
    ]


def test_running_a_finished_id_again_returns_its_result_and_runs_nothing(open_engine):
    assert open_engine().run(chain(3), id="once") == 3
    again = open_engine()
    events = list(again.journal.events())
    assert again.run(chain(3), id="once") == 3
    assert calls == [0, 1, 2]
    assert list(again.journal.events()) == events


def test_a_step_of_a_plan_takes_one_commit(engine):
    assert engine.run(chain(50)) == 50
    assert commits(engine) <= 50 + 3


def test_a_step_of_plain_code_takes_one_commit(engine):
    assert engine.run(counted(50)) == 50
    assert commits(engine) <= 50 + 10  # A start that waits over a few milliseconds gets its own.


def test_concurrent_runs_share_their_commits(location):
    async def main():
        async with Engine(location) as engine:
            assert await asyncio.gather(*(engine.arun(chain(3)) for _ in range(100))) == [3] * 100
            return commits(engine)

    assert asyncio.run(main()) < 20


@pytest.mark.slow
def test_a_long_chain_is_not_depth(engine):
    assert engine.run(chain(1500)) == 1500


def test_combinators_wire_results_and_recover_from_failures(engine):
    @action
    def divide(a: int, b: int) -> float:
        return a / b

    @flow
    def wired() -> Node[tuple[int, float, str]]:
        two = add_one(1)
        return gather(
            two.map(lambda value: value * 10),
            add_one(5).then(divide(two.output, 4)),
            divide(1, 0).catch(ZeroDivisionError, lambda error: done(error).map(str)),
        )

    assert engine.run(wired()) == (20, 0.5, "division by zero")
    assert sorted(calls) == [1, 5]


def test_a_failed_attempt_is_retried_under_its_policy(engine):
    @action(retry=RetryPolicy(max_attempts=3, initial=0.001))
    def flaky() -> int:
        if step().attempt < 3:
            raise ConnectionError("not yet")
        return step().attempt

    handle = engine.start(flaky())
    assert handle.result() == 3
    assert [str(attempt.error) for attempt in handle.steps()[0].attempts[:2]] == [
        "ConnectionError: not yet"
    ] * 2


def test_a_synchronous_action_runs_nodes_and_parks(open_engine):
    @action
    def careful(text: str) -> str:
        page = fetch(text).run()
        return publish(page.url).run() if confirm("Sure?").run() else "declined"

    engine = open_engine(threads=1)
    handle = parked(engine.start(careful("x")))
    engine.answer(engine.questions()[0].token, True)
    assert handle.result() == "published x"
    assert calls == ["x", "publish"]


def test_rounds_children_and_messages_work_together(engine):
    @flow
    def tally(total: int) -> Node[int]:
        number = receive("numbers", int)
        return number.branch(
            lambda n: n == 0, then=chain.child(total), otherwise=tally.to(add_one(total).output)
        )

    handle = engine.start(tally(0))
    for number in (4, 4, 4, 0):
        engine.send(handle.id, "numbers", number)
    assert handle.result() == 3
    assert handle.info().round == 3


def test_a_timer_wins_a_race_when_the_clock_moves(open_engine, clock):
    @flow
    def patient() -> Node[str | None]:
        return race(wait_for("go", str), sleep(3600))

    handle = parked(open_engine(clock=clock).start(patient()))
    clock.advance(3600)
    assert handle.result() is None


def test_cancelling_a_parked_run_undoes_its_steps_newest_first(engine):
    @flow
    def booking() -> Node[None]:
        return add_one(10).undo(add_one).then(add_one(20).undo(add_one)).then(wait_for("paid", None))

    handle = parked(engine.start(booking()))
    assert handle.cancel()
    with pytest.raises(Cancelled):
        handle.result()
    assert calls == [10, 20, 21, 11]


def test_closing_waits_for_threads_and_releases_the_run(open_engine):
    entered = threading.Event()

    @action
    def slow() -> int:
        entered.set()
        eventually(lambda: step().interrupted)
        calls.append("slow")
        return 1

    @flow
    def job() -> Node[int]:
        return add_one(slow().output)

    first = open_engine()
    first.start(job(), id="job")
    entered.wait()
    first.close()
    assert open_engine(worker=False).handle("job").status() == "pending"
    assert open_engine(flows=[job]).handle("job").result() == 2
    assert calls == ["slow", 1]


def test_a_blocking_call_on_the_engines_own_loop_names_its_twin(location):
    async def main():
        async with Engine(location) as engine:
            with pytest.raises(Refused, match="arun"):
                engine.run(chain(1))

    asyncio.run(main())


KILLED_HALFWAY = """
    import os, signal, sys
    from flowkit import Engine, action, flow

    @action
    def work(number: int) -> int:
        print(number, end=" ")
        if number == 2 and sys.argv[2] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return number + 1

    @flow
    def job():
        return work(work(work(work(0).output).output).output)

    with Engine(sys.argv[1], lease=int(sys.argv[3])) as engine:
        print("=", engine.start(job(), id="job").result(timeout=30))
"""


def test_after_sigkill_the_same_script_resumes_with_no_lease_to_wait_out(tmp_path):
    location, a_day = tmp_path / "killed.journal", 86_400
    with python(KILLED_HALFWAY, location, "die", a_day) as first:
        assert first.stdout.read().split() == ["0", "1", "2"]
        assert first.wait() == -signal.SIGKILL
    assert output_of(KILLED_HALFWAY, location, "live", a_day) == "2 3 = 4"


def test_an_error_whose_attribute_leads_back_to_it_is_recorded():
    @action
    def wrap() -> None:
        inner, outer = OSError("inner"), ValueError("outer")
        outer.orig, inner.__context__ = inner, outer
        raise outer from inner

    with Engine(":memory:") as engine, pytest.raises(ValueError, match="outer") as raised:
        engine.run(wrap())
    assert str(raised.value.__cause__) == "inner"
