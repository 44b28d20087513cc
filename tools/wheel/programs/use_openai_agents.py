"""An agent's two requests and its tool call are steps. The SDK's scripted model needs no network."""

import agents
from agents.testing import ScriptedModel, assistant_message, function_call

from flowkit import Engine, action
from flowkit.integrations.openai_agents import DurableRunner


@action
def look_up(order: int) -> str:
    """Say what an order cost."""
    return "30 euros"


agents.set_tracing_disabled(True)
model = ScriptedModel(
    [[function_call("look_up", {"order": 1}, call_id="1")], [assistant_message("It was 30.")]]
)
clerk = agents.Agent(name="clerk", model=model, tools=[agents.function_tool(look_up.as_tool())])


@action
async def serve(request: str) -> str:
    return str((await DurableRunner().run(clerk, request)).final_output)


with Engine("agent.journal") as engine:
    run = engine.start(serve("What did I pay?"))
    assert run.result() == "It was 30."
    assert "look_up" in [step.action for step in run.steps()]
