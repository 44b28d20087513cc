"""Writing to streams and reading them: values, order, offsets, commits, limits and secrets."""

import asyncio
import io
import math
import threading
from contextlib import aclosing, closing
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy
import pydantic
import pytest

from flowkit import (
    CachePolicy,
    Engine,
    Node,
    Refused,
    RetryPolicy,
    RunNotFound,
    RunPruned,
    Secret,
    Stuck,
    action,
    flow,
    gather,
    prune,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import Defect, InvalidValue
from journal import Journal
from journal.errors import Closed
from journal.transfer import export_log, import_log
from tests.support.counting import counted_sql
from tests.support.running import calls, parked, worker_process
from tools.harness.processes import PATIENCE, eventually

KEY = "sk-test-Zq81mXw4Lp07TnB2vRc95KdYe3"


def values(handle, type=object, **options):
    return [item.value for item in handle.stream("out", type, **options)]


@action
async def count(to: int) -> None:
    for number in range(to):
        step().stream("out").write(number)


@action
def count_in_thread(to: int) -> None:
    for number in range(to):
        step().stream("out").write(number)


@action
async def count_and_yield(to: int) -> None:
    for number in range(to):
        step().stream("out").write(number)
        await asyncio.sleep(0)


@action
async def count_and_wait(to: int) -> None:
    step().stream("out").write(-1)
    await count(to)
    await wait_for("go")
    step().stream("out").write(to)


@pytest.mark.parametrize("writer", [count, count_in_thread, count_and_yield])
@pytest.mark.slow
def test_ten_thousand_tokens_arrive_in_order_and_share_commits(engine, writer):
    handle = engine.start(writer(10_000))
    items = list(handle.stream("out", int))
    assert [(item.offset, item.value) for item in items] == [(n + 1, n) for n in range(10_000)]
    assert {(item.step, item.attempt, item.restarts) for item in items} == {(items[0].step, 1, False)}
    assert len({record.transaction for record in engine.journal.events()}) <= 100


def test_a_reader_goes_on_exactly_from_any_offset(engine):
    @flow
    def in_batches() -> Node[None]:
        return count(1).then(count(3)).then(count(2)).then(count(4))

    handle = engine.start(in_batches())
    items = list(handle.stream("out", int))
    assert len({item.step for item in items}) == 4
    for after in range(11):
        assert list(handle.stream("out", int, after=after)) == items[after:]
    assert list(handle.stream("unwritten")) == []


def test_a_process_without_a_worker_reads_live_and_across_a_park(open_engine, location):
    handle = open_engine(worker=False).start(count_and_wait(2))
    with worker_process(location, count), closing(handle.stream("out", int)) as items:
        assert [next(items).value for _ in range(3)] == [-1, 0, 1]
        assert values(parked(handle), wait=False) == [-1, 0, 1]
        open_engine(worker=False).signal(handle.id, "go")
        assert [item.value for item in items] == [2]


def test_a_lone_item_is_read_while_its_step_still_runs(engine):
    seen = threading.Event()

    @action
    def lone() -> bool:
        step().stream("out").write("hello")
        return seen.wait(PATIENCE)

    handle = engine.start(lone())
    for _ in handle.stream("out", str):
        seen.set()
    assert handle.result()


def test_a_waiting_reader_is_woken_by_items_and_endings_and_does_not_poll(location, monkeypatch):
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 10 * PATIENCE)

    async def main():
        async with Engine(location) as engine:
            handle = await engine.astart(count_and_wait(1))
            async with aclosing(handle.astream("out", int)) as items, asyncio.timeout(PATIENCE):
                assert [(await anext(items)).value for _ in range(2)] == [-1, 0]
                waiting = asyncio.ensure_future(anext(items, None))
                while handle.status() != "suspended":
                    await asyncio.sleep(0.005)
                await handle.acancel()
                assert await waiting is None

    asyncio.run(main())


def test_a_reader_can_be_cancelled_and_never_blocks_the_engines_loop(location):
    async def main():
        async with Engine(location) as engine:
            handle = await engine.astart(count_and_wait(0))
            items = handle.astream("out", int)
            await anext(items)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(items), 0.01)
            with pytest.raises(Refused, match="would block"):
                values(handle)
            await engine.asignal(handle.id, "go")
            assert [item.value async for item in handle.astream("out", int, after=1)] == [0]

    asyncio.run(main())


def test_a_reader_does_not_take_a_closed_engine_for_the_end(engine):
    items = engine.start(count_and_wait(0)).stream("out")
    next(items)
    engine.close()
    with pytest.raises(Closed):
        next(items)


@dataclass
class Delta:
    parts: list[str]
    at: datetime


@dataclass
class Ping:
    parts: list[str]
    at: datetime


class Usage(pydantic.BaseModel):
    tokens: int = 0
    cost: Decimal = Decimal(0)


NOON = datetime(2026, 6, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))


def test_values_are_copied_when_written_and_keep_their_meaning(engine):
    @action
    def write() -> None:
        out, delta = step().stream("out"), Delta(["a"], NOON)
        out.write(delta)
        delta.parts.append("b")
        out.write(Ping([], NOON))
        out.write(Usage(cost=Decimal("0.10")))
        step().stream("bytes").write(b"\x00\xff")

    handle = engine.start(write())
    delta, ping, usage = values(handle, Delta | Ping | Usage)
    assert (delta, delta.at.tzinfo, ping) == (Delta(["a"], NOON), NOON.tzinfo, Ping([], NOON))
    assert (usage.cost, usage.model_fields_set) == (Decimal("0.10"), {"cost"})
    assert [item.value for item in handle.stream("bytes", bytes)] == [b"\x00\xff"]


def test_a_writer_that_declares_a_type_may_write_whatever_a_result_may_be(engine):
    kind = dict[str, float | numpy.ndarray]

    @action
    def train() -> None:
        step().stream("out", kind).write({"loss": math.inf, "weights": numpy.arange(3)})
        step().stream("out").write({"loss": 0.5})
        step().stream("out", kind).write("done")

    handle = engine.start(train())
    first, second = values(handle, kind)
    assert (first["loss"], first["weights"].tolist(), second) == (math.inf, [0, 1, 2], {"loss": 0.5})
    with pytest.raises(InvalidValue, match="an item of the stream 'out' cannot be stored"):
        handle.result()


def test_a_result_from_the_cache_writes_nothing(engine):
    @action(idempotency_key="same", cache=CachePolicy())
    def once() -> None:
        step().stream("out").write("computed")

    assert [values(engine.start(once())) for _ in range(2)] == [["computed"], []]


def test_mistakes_are_refused_by_name(engine):
    @action
    def write(name: str) -> None:
        step().stream(name).write(1)
        step().stream(name).write("two")
        step().stream(name).write(threading.Lock())

    with pytest.raises(Refused, match="a stream's name is printable text"):
        engine.run(write(""))
    with pytest.raises(InvalidValue, match="an item of the stream 'out' cannot be stored"):
        engine.run(write("out"), id="r")
    handle = engine.handle("r")
    for after in (-1, 3, "1", 1.0, True, None, 10**30):
        with pytest.raises(Refused, match=r"after is 0 or the offset of an item.* has 2 items"):
            handle.stream("out", after=after)
    for name in ("", "a\nb", 7, "n" * 257):
        with pytest.raises(Refused, match="a stream's name"):
            handle.astream(name)
    with pytest.raises(Refused, match="cannot be of the type"):
        handle.stream("out", threading.Thread)
    items = handle.stream("out", int)
    assert next(items).value == 1
    with pytest.raises(InvalidValue, match="item 2 of the stream 'out' does not fit its type"):
        next(items)
    with pytest.raises(RunNotFound):
        engine.handle("other").stream("out")


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize("wrap", [str, lambda piece: {"kind": "text", "delta": piece}])
def test_a_secret_is_refused_even_in_pieces(engine, monkeypatch, size, wrap):
    monkeypatch.setenv("STREAMED_KEY", KEY)

    @action
    def leak() -> None:
        text = f"The key is {Secret.env('STREAMED_KEY').reveal()}."
        for at in range(0, len(text), size):
            step().stream("out").write(wrap(text[at : at + size]))

    with pytest.raises(InvalidValue, match="would record the secret STREAMED_KEY"):
        engine.run(leak(), id="r")
    shown = "".join(each if isinstance(each, str) else each["delta"] for each in values(engine.handle("r")))
    assert f"The key is {KEY[:2]}".startswith(shown)


def test_the_pieces_of_a_secret_are_not_committed_while_the_rest_is_awaited(engine, monkeypatch):
    monkeypatch.setenv("STREAMED_KEY", KEY)
    may_go_on = threading.Event()

    @action
    def leak() -> None:
        key = Secret.env("STREAMED_KEY").reveal()
        for piece in ("It is ", key[:5], "", key[5:15]):
            step().stream("out").write(piece)
        step().stream("other").write("written")
        may_go_on.wait(PATIENCE)
        with pytest.raises(InvalidValue):
            step().stream("out").write(key[15:])
        step().stream("out").write("withheld")

    handle = engine.start(leak())
    next(handle.stream("other"))
    assert values(handle, wait=False) == ["It is "]
    may_go_on.set()
    assert values(handle) == ["It is ", "withheld"]


@pytest.mark.parametrize("until", ["the end", "an error", "a step", "another kind of item"])
def test_a_secret_that_is_cut_off_is_masked(engine, monkeypatch, until):
    monkeypatch.setenv("STREAMED_KEY", KEY)

    @action
    def leak() -> None:
        key = Secret.env("STREAMED_KEY").reveal()
        for piece in (f"It is {key[:5]}", key[5:9], key[9:15]):
            step().stream("out").write({"delta": piece})
        if until == "an error":
            raise ConnectionError
        if until == "a step":
            action(lambda: None, name="next")().run()
        if until == "another kind of item":
            step().stream("out").write({"stop": "length"})

    shown = values(engine.start(leak()))
    assert [each["delta"] for each in shown[:3]] == ["It is <secret STREAMED_KEY>", "", ""]


@pytest.mark.parametrize("until", ["the next write", "a step", "the end"])
def test_text_that_only_begins_like_a_secret_is_kept(engine, monkeypatch, until):
    monkeypatch.setenv("STREAMED_KEY", KEY)
    was_read = threading.Event()

    @action
    def explain() -> None:
        Secret.env("STREAMED_KEY").reveal()
        step().stream("out").write("Keys begin with sk-")
        step().stream("out").write("test")
        if until == "the next write":
            step().stream("out").write(" in tests")
            assert was_read.wait(PATIENCE)
        elif until == "a step":
            wait_for("go").run()

    handle = engine.start(explain())
    expected = ["Keys begin with sk-", "test", *([" in tests"] if until == "the next write" else [])]
    with closing(handle.stream("out")) as items:
        assert [next(items).value for _ in expected] == expected
    was_read.set()
    if until == "a step":
        engine.signal(handle.id, "go")
    handle.result()
    assert values(handle) == expected


@pytest.mark.slow
def test_a_thread_that_outruns_the_journal_waits_for_it(engine):
    may_write = threading.Event()

    @action
    def flood() -> None:
        may_write.wait(PATIENCE)
        for number in range(70):
            calls.append((number, len(values(engine.handle("r"), wait=False, after=max(0, number - 5)))))
            step().stream("out").write("x" * (1 << 20))

    handle = engine.start(flood(), id="r")
    with engine.journal.write():
        may_write.set()
        eventually(lambda: len(calls) == 5)
    handle.result()  # It would have been refused an offset that was not committed five items later.
    assert [item.offset for item in handle.stream("out", after=69)] == [70]


@pytest.mark.slow
def test_async_code_that_outruns_the_journal_drains_or_is_refused(engine):
    @action
    async def flood(drains: bool) -> None:
        out = step().stream("out")
        for _ in range(70):
            out.write("x" * (1 << 20))
            if drains:
                await out.drain()

    assert sum(1 for _ in engine.start(flood(True)).stream("out")) == 70
    with pytest.raises(InvalidValue, match=r"64 MiB.*drain"):
        engine.run(flood(False))


def test_a_write_after_the_action_has_returned_is_refused(engine):
    @action
    def keep() -> None:
        calls.append(step())

    engine.run(keep())
    with pytest.raises(Defect, match="is over"):
        calls[0].stream("out").write(1)


def test_a_transactional_actions_items_commit_with_its_result_or_not_at_all(virtual):
    @action(transactional=True, retry=RetryPolicy(initial=1))
    def atomic() -> None:
        step().stream("out").write(step().attempt)
        if step().attempt == 1:
            raise ConnectionError

    assert values(virtual.start(atomic())) == [2]


def test_a_reader_in_a_test_engine_skips_time_and_says_when_it_is_stuck(virtual):
    @flow
    def slow() -> Node[None]:
        return count(1).then(sleep(86_400)).then(count_and_wait(0))

    items = virtual.start(slow()).stream("out", int)
    assert [next(items).value, next(items).value] == [0, -1]
    with pytest.raises(Stuck, match="answer or signal it first"):
        next(items)


def test_a_stream_goes_on_across_rounds_and_a_child_has_its_own(engine):
    @flow
    def child() -> Node[None]:
        return count(3)

    @flow
    def rounds(left: int) -> Node[None]:
        return count(1).then(rounds.to(left - 1) if left else child.child())

    handle = engine.start(rounds(2))
    items = list(handle.stream("out"))
    assert len({item.step for item in items}) == len(items) == 3
    assert not any(item.restarts for item in items)
    [run] = engine.runs(flow=child)
    assert values(engine.handle(run.id)) == [0, 1, 2]


def test_steps_that_write_at_once_each_keep_their_order(engine):
    @flow
    def both() -> Node[object]:
        return gather(count_in_thread(3000), count_and_yield(3000))

    by_step = {}
    for item in engine.start(both()).stream("out", int):
        by_step.setdefault(item.step, []).append(item.value)
    assert list(by_step.values()) == [list(range(3000))] * 2


def test_items_are_exported_archived_and_pruned_with_their_run(engine, tmp_path):
    engine.run(count(3), id="a")
    pruned, kept = engine.handle("a"), parked(engine.start(count_and_wait(1), id="a/b"))
    export_log(engine.journal, exported := io.BytesIO())
    prune(engine.journal, before=0, archive=tmp_path / "archive.journal")
    with pytest.raises(RunPruned):
        pruned.stream("out")
    assert {record.stream.split("/")[2] for record in engine.journal.events(stream_prefix="run-stream/")} == {
        "b"
    }
    assert values(kept, wait=False) == [-1, 0]
    with Journal(tmp_path / "copy.journal") as copy:
        import_log(io.BytesIO(exported.getvalue()), copy)
    for name in ("archive.journal", "copy.journal"):
        with Engine(tmp_path / name, worker=False) as other:
            assert values(other.handle("a")) == [0, 1, 2]


@pytest.mark.slow
def test_neither_a_wake_nor_a_late_read_costs_more_for_the_items_before_it(tmp_path):
    @action
    async def paced(batches: int) -> None:
        for _ in range(batches):
            step().stream("out").write("x" * (1 << 16))

    @action
    async def agent(batches: int) -> None:
        step().stream("out").write("begin")
        await paced(batches)
        await wait_for("go")

    def cost(batches):
        with counted_sql() as sql, Engine(tmp_path / f"{batches}.journal") as engine:
            handle = parked(engine.start(agent(batches)))
            with sql.counting() as counted:
                engine.signal(handle.id, "go")
                handle.result()
                assert len(values(handle, after=batches)) == 1
            return counted.instructions, len(list(handle.follow()))

    (few, short), (many, long) = cost(1), cost(800)
    assert many < 2 * few
    assert short == long
