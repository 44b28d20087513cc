"""The twins, for an event loop, of the calls that other tests make from a thread."""

import asyncio
import threading

import pytest

from flowkit import Deferred, Engine, Node, Stuck, action, ask, done, flow, gather, park, receive
from flowkit.errors import AnswerSentBack, InDoubt
from flowkit.testing import TestEngine
from square import Activity, Square
from square.flows import on_mention
from tests.support.running import calls, note, parked
from tools.harness.processes import PATIENCE, eventually


def test_they_start_and_mend_a_run(location):
    @action
    async def flaky() -> str:
        calls.append("tried")
        if len(calls) == 1:
            raise OSError("not yet")
        return "mended"

    @flow
    def paused() -> Node[str]:
        return park("review").then(flaky())

    async def main():
        async with Engine(location) as engine:
            handle = await engine.aensure(paused(), key="only")
            await asyncio.to_thread(parked, handle)
            await handle.aadopt()
            await asyncio.to_thread(parked, handle)
            assert await handle.aresume()
            with pytest.raises(OSError, match="not yet"):
                await handle
            await handle.aretry()
            return await handle

    assert asyncio.run(main()) == "mended"


def test_adding_triggers_leaves_the_loop_free_while_another_writer_has_the_lock(location):
    @action
    async def greet(activity: Activity) -> None:
        calls.append(activity.body)

    locked, loop_went_on = threading.Event(), threading.Event()

    def hold_the_lock(journal):
        with journal.write():
            locked.set()
            return loop_went_on.wait(PATIENCE)

    async def main(square):
        async with Engine(location) as engine:
            holder = asyncio.create_task(asyncio.to_thread(hold_the_lock, square.journal))
            await asyncio.to_thread(locked.wait)
            adding = asyncio.gather(
                engine.aschedule("yearly", note("new year"), cron="0 0 1 1 *", tz="Asia/Tokyo"),
                engine.aadd_trigger(on_mention("greeter", greet)),
            )
            asyncio.get_running_loop().call_soon(loop_went_on.set)
            await adding
            assert await holder
            await square.participant("rei").aexpress("@greeter hello")
            await asyncio.to_thread(eventually, lambda: "@greeter hello" in calls)
            return next(engine.journal.events(stream="schedule/yearly")).event

    with Square.build(location, "We ship today.") as square:
        square.join("rei")
        scheduled = asyncio.run(main(square))
    assert (scheduled.cron, scheduled.tz) == ("0 0 1 1 *", "Asia/Tokyo")


@pytest.mark.parametrize("works", [False, True])
def test_an_engine_outlives_the_loop_on_which_it_was_first_called(location, works):
    engine = Engine(location, worker=works, lease=3600)  # Nobody may have to wait for it.
    first = asyncio.run(engine.astart(note("first")))
    second = asyncio.run(engine.astart(note("second")))
    third = engine.start(note("third"))
    with Engine(location, flows=[] if works else [note]):
        assert [first.result(), asyncio.run(second.aresult()), third.result()] == ["first", "second", "third"]
    engine.close()


def test_an_engine_closes_after_its_loop_has_and_leaves_no_thread(location):
    @action
    def in_thread() -> int:
        return threading.get_ident()

    engine = Engine(location)
    thread = asyncio.run(engine.arun(in_thread()))
    engine.close()
    eventually(lambda: thread not in {each.ident for each in threading.enumerate()})


def test_they_answer_send_complete_and_follow():
    paid, lost = Deferred("paid", int), Deferred("lost", int)

    @flow
    def waits() -> Node[tuple[str, int, int, str | int]]:
        return gather(
            ask("Who?"), receive("mail", int), paid.wait(), lost.wait().catch(KeyError, done("lost"))
        )

    async def main():
        async with TestEngine() as engine:
            handle = await engine.astart(waits())
            await engine.asettle()
            [question] = engine.questions()
            with pytest.raises(AnswerSentBack) as sent_back:
                await engine.aanswer(question.token, 1)
            await engine.aanswer(sent_back.value.token, "rei", by="rei")
            assert [await engine.asend(handle.id, "mail", 2, key="once") for _ in range(2)] == [True, False]
            token = paid.token_for("waits", handle.id)
            assert [await paid.asucceed(engine, token, cents) for cents in (3, 4)] == [True, False]
            assert await lost.afail(engine, lost.token_for("waits", handle.id), KeyError("parcel"))
            assert await handle == ("rei", 2, 3, "lost")
            assert [record async for record in handle.afollow()] == list(handle.follow())

    asyncio.run(main())


def test_they_settle_a_step_in_doubt(location):
    @action(tier="irreversible")
    async def wire() -> int:
        raise InDoubt("the bank hung up")

    async def main():
        async with Engine(location) as engine:
            handle = await engine.astart(wire())
            with pytest.raises(Stuck):
                await handle
            await handle.asettle("wire", 7, by="rei")
            return await handle

    assert asyncio.run(main()) == 7
