"""The twins, for an event loop, of the calls that other tests make from a thread."""

import asyncio
import threading

import pytest

from flowkit import Engine, Node, action, flow, park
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
