"""A pydantic-ai agent on a scripted model. Each figure is the milliseconds that durability adds."""

import asyncio

from pydantic_ai import Agent, Tool, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from tools.bench.speed import subject

TURNS = 200


async def script(messages, _):
    """Call the tool in every turn but the last. The prompt says how many there are."""
    turn = len(messages) // 2 + 1
    if turn == int(messages[0].parts[0].content):
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])
    return ModelResponse([ToolCallPart("add_one", {"n": turn}, f"call-{turn}")])


async def add_one(n: int) -> int:
    return n + 1


def player(tool, *capabilities):
    agent = Agent(
        FunctionModel(script), name="counter", tools=[Tool(tool, name="add_one")], capabilities=capabilities
    )

    async def play(turns):
        return (await agent.run(str(turns), usage_limits=UsageLimits(request_limit=None))).output

    return play


async def added_by(durable):
    """The bare agent runs before and after, in the same process, since its own time is most of the whole."""

    async def milliseconds(play):
        return 1000 / await subject.arate(1, lambda: play(TURNS), str(TURNS))

    bare = player(add_one)
    await bare(3)
    await durable(3)
    before, whole, after = [await milliseconds(play) for play in (bare, durable, bare)]
    return whole - (before + after) / 2


async def on_flowkit(location):
    from flowkit import Engine, action
    from flowkit.integrations.pydantic_ai import FlowkitDurability

    play = player(add_one, FlowkitDurability())

    @action(name="converse")
    async def converse(turns: int) -> str:
        return await play(turns)

    async with Engine(location) as engine:
        return await added_by(lambda turns: engine.arun(converse(turns)))


def on_dbos(location):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    from tools.bench.speed.dbos_flows import launched

    # Its integration records a function tool only if that is a step.
    play = player(DBOS.step(name="tool")(add_one), DBOSDurability())
    converse = DBOS.workflow(name="converse")(play)
    with launched(location):
        return asyncio.run(added_by(converse))


if __name__ == "__main__":
    subject.main(globals())
