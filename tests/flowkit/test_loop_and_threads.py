"""How the engine lives with its event loop and its threads, also when either is ended rudely."""

import asyncio
import threading

from flowkit import Engine, RetryAfter, RetryPolicy, action
from projections.flows.events import RunClaimed, StepCompleted, stream_of
from tests.support.running import calls, note
from tools.harness.processes import PATIENCE, output_of


@action
async def nested_note() -> str:
    return await note("inner")


def test_code_is_never_given_a_result_whose_commit_was_refused(engine):
    unwound = threading.Event()

    @action
    async def lose_the_run() -> str:
        with engine.journal.write() as tx:
            tx.append(stream_of("run"), RunClaimed(engine.handle("run").info().owner + "'s heir", 2))
        return "unrecorded"

    @action
    def outer() -> None:
        try:
            calls.append(lose_the_run().run())
        finally:
            unwound.set()

    engine.start(outer(), id="run")
    assert unwound.wait(PATIENCE)
    assert calls == []
    assert list(engine.journal.events(types=[StepCompleted])) == []


def test_retries_with_no_delay_let_the_loop_turn(location):
    @action(retry=RetryPolicy(max_attempts=50))
    async def impatient() -> None:
        if "turned" not in calls:
            asyncio.get_running_loop().call_soon(calls.append, "turned")
            raise RetryAfter(0)

    with Engine(location) as engine:
        engine.run(impatient())
    assert calls[0] == "turned"


def test_closing_twice_at_once_is_harmless(location):
    async def main():
        async with Engine(location) as engine:
            await engine.arun(note("a"))
            return await asyncio.gather(engine.aclose(), engine.aclose())

    assert asyncio.run(main()) == [None, None]


def test_the_loop_may_move_to_another_thread(location):
    engine, results = Engine(location), []

    async def work():
        async with engine, asyncio.timeout(PATIENCE):
            results.append(await engine.arun(nested_note()))

    with asyncio.Runner() as runner:
        runner.run(engine.__aenter__())
        thread = threading.Thread(target=runner.get_loop().run_until_complete, args=[work()])
        thread.start()
        thread.join()
    assert results == ["inner"]


def test_an_exit_just_as_a_thread_has_finished_does_not_hang():
    source = """
        import asyncio, select, sys, threading
        from flowkit import Engine, action

        began, go = threading.Event(), threading.Event()

        @action
        def work() -> None:
            began.set()
            go.wait()

        async def leave(engine):
            go.set()
            select.select([asyncio.get_running_loop()._ssock], [], [])
            await asyncio.sleep(0)
            sys.exit()

        async def main():
            async with Engine(":memory:") as engine:
                await engine.astart(work())
                await asyncio.to_thread(began.wait)
                await asyncio.wait([asyncio.create_task(leave(engine)), asyncio.Future()])

        try:
            asyncio.run(main())
        finally:
            print("left")
    """
    assert output_of(source) == "left"


def test_an_engine_that_is_never_closed_strands_no_thread_and_keeps_no_descriptor():
    source = """
        import asyncio, gc, os, queue, threading
        from flowkit import Engine, action

        began, go, raised = threading.Event(), threading.Event(), queue.SimpleQueue()

        @action
        async def inner() -> None: ...

        @action
        def outer() -> None:
            began.set()
            go.wait()
            try:
                inner().run()
            except BaseException as error:
                raised.put(error)

        async def abandon():
            await Engine(":memory:").astart(outer())
            await asyncio.to_thread(began.wait)

        async def forget():
            await Engine(":memory:").arun(inner())

        def descriptors_after(engines):
            for _ in range(engines):
                asyncio.run(forget())
            gc.collect()
            return len(os.listdir("/dev/fd"))

        print(descriptors_after(1) == descriptors_after(5))
        asyncio.run(abandon())
        go.set()
        print(raised.get())
    """
    assert output_of(source).splitlines() == ["True", "Event loop is closed"]
