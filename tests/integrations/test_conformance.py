"""pydantic-ai's own suite for durable engines."""

import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from flowkit import Engine, action
from flowkit.integrations.pydantic_ai import FlowkitDurability
from journal import Journal
from projections.flows import PROJECTION
from projections.flows.events import StepCompleted, stream_of


class Flowkit:
    """Recovers a run in a new journal that holds the start of its events, as a crash would have left them."""

    name = "flowkit"

    def __init__(self):
        self._events = {}
        self._ids = (f"run-{number}" for number in itertools.count())

    def durability(self):
        return FlowkitDurability()

    async def run(self, agent, prompt):
        @action(name="converse")
        async def converse(prompt: str) -> str:
            return (await agent.run(prompt)).output

        self._converse, self._prompt, self._agent = converse, prompt, agent.name
        return await self._finish(next(self._ids), [])

    async def recover(self, run, *, after=None):
        events = self._events[run.id]
        ends = [
            at for at, event in enumerate(events) if isinstance(event, StepCompleted) and "/" in event.step
        ]
        return await self._finish(run.id, events[: ends[-1 if after is None else after - 1] + 1])

    async def _finish(self, id, events):
        with Journal(":memory:", projections=[PROJECTION]) as journal:
            with journal.write() as tx:
                tx.append(stream_of(id), *events) if events else None
            async with Engine(journal, flows=[self._converse]) as engine:
                try:
                    output = await engine.arun(self._converse(self._prompt), id=id)
                except Exception as error:
                    output = error
                steps = [step for step in engine.handle(id).steps() if "/" in step.name]
                steps.sort(key=lambda step: step.record.settled_order)
                self._events.setdefault(id, [each.event for each in journal.events(stream=stream_of(id))])
        units, failed = (
            [step.action.removeprefix(f"{self._agent}.") for step in steps if step.status == status]
            for status in ("completed", "failed")
        )
        return EngineRun(id, output, units, failed=failed)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestFlowkit(DurableEngineSuite):
    @pytest.fixture
    def engine(self):
        return Flowkit()
