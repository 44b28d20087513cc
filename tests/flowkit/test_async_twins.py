"""The twins, for an event loop, of the calls that other tests make from a thread."""

import asyncio

import pytest

from flowkit import Engine, Node, action, flow, park
from tests.flowkit.running import calls, parked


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
