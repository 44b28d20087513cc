"""An agent's tool call is a step. The library's test model needs no network."""

from pydantic_ai import Agent

from flowkit import Engine, action
from flowkit.integrations.pydantic_ai import FlowkitDurability


@action
def look_up(order: int) -> str:
    """Say what an order cost."""
    return "30 euros"


clerk = Agent("test", name="clerk", tools=[look_up], capabilities=[FlowkitDurability()])


@action
async def serve(request: str) -> str:
    return (await clerk.run(request)).output


with Engine("agent.journal") as engine:
    run = engine.start(serve("What did I pay?"))
    assert "30 euros" in run.result()
    assert "look_up" in [step.action for step in run.steps()]
