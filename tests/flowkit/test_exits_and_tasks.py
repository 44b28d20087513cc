"""What ordinary asyncio code does in an action ends that step, and nothing else."""

import asyncio
import re
import sys
from contextlib import suppress

import anyio
import pytest

from flowkit import Engine, Node, action, flow
from journal.errors import Closed
from tests.support.running import events_of, note
from tools.harness.processes import PATIENCE, eventually, output_of, python


async def broken():
    await asyncio.sleep(0)
    raise ConnectionError


async def leave():
    sys.exit(2)


async def failing_task_group():
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(broken())
    return await note("ok")


async def cancels_itself():
    asyncio.current_task().cancel()
    return "ok"


async def anyio_timeout():
    with anyio.move_on_after(0):
        await anyio.sleep_forever()
    return await note("ok")


async def tasks_of_nodes():
    first = asyncio.create_task(note("o"))
    async with asyncio.TaskGroup() as group:
        second = group.create_task(note("k"))
    return await first + second.result()


async def two_tasks_of_one_node():
    node = note("ok")
    return "".join({*await asyncio.gather(asyncio.create_task(node), asyncio.create_task(node))})


async def eager_tasks():
    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
    return await tasks_of_nodes()


async def exit_in_gather():
    await asyncio.gather(leave())


async def exit_in_a_task_left_behind():
    task = asyncio.create_task(leave())
    await asyncio.Event().wait()
    return task


async def exit_in_a_callback():
    asyncio.get_running_loop().call_soon(sys.exit, 2)
    await asyncio.Event().wait()


async def interrupt():
    raise KeyboardInterrupt


@action
async def call(name: str) -> str:
    return await globals()[name]()


@action(transactional=True)
def exit_in_a_transaction() -> None:
    sys.exit(2)


@flow
def exit_in_map() -> Node[None]:
    return note("a").map(sys.exit)


@pytest.mark.parametrize(
    "code",
    [failing_task_group, cancels_itself, anyio_timeout, tasks_of_nodes, two_tasks_of_one_node, eager_tasks],
)
def test_an_action_gives_what_its_code_returns(engine, code):
    assert engine.start(call(code.__name__)).result(timeout=PATIENCE) == "ok"


@pytest.mark.parametrize(
    "node",
    [
        *(
            call(code.__name__)
            for code in (exit_in_gather, exit_in_a_task_left_behind, exit_in_a_callback, interrupt)
        ),
        exit_in_a_transaction(),
        exit_in_map(),
    ],
    ids=repr,
)
def test_an_exit_fails_its_run_and_the_engine_goes_on(engine, node):
    handle = engine.start(node)
    eventually(lambda: handle.status() == "failed")
    [failed] = events_of(engine, "failed")
    assert re.search("SystemExit|KeyboardInterrupt", str(failed.error))
    assert engine.run(note("next")) == "next"


@action
async def cancel_every_task() -> None:
    for task in asyncio.all_tasks():
        task.cancel()


def test_callers_hear_that_the_worker_has_stopped(location):
    with Engine(location) as engine:
        with pytest.raises(BaseException, match=r"worker has stopped|^$"):
            engine.run(cancel_every_task())
        with pytest.raises(Closed, match="worker has stopped"):
            engine.run(note("next"))


def test_a_process_whose_worker_has_stopped_exits_with_an_error(location):
    with Engine(location, worker=False) as client:
        client.start(cancel_every_task())
    source = f"""
        import sys
        from flowkit import Engine
        from {__name__} import cancel_every_task
        Engine(sys.argv[1], flows=[cancel_every_task]).serve()
    """
    with python(source, location) as worker:
        assert worker.wait(PATIENCE) == 1


def test_a_forked_child_is_refused_on_a_loop_too(location):
    source = """
        import asyncio, os, sys
        from flowkit import Engine, Refused
        from tests.support.running import note

        async def ask():
            try:
                await engine.arun(note("a"))
            except Refused as refusal:
                print(refusal.code, flush=True)

        with Engine(sys.argv[1]) as engine:
            if not os.fork():
                asyncio.run(ask())
                os._exit(0)
            os.wait()
    """
    assert output_of(source, location).strip() == "forked"
