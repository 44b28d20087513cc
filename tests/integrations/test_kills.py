"""Real processes and real SDKs, killed in the middle of a stream and again during an approval."""

import threading
from collections import Counter

import pytest

from flowkit import Engine
from tests.support.running import lines_of, parked
from tools.harness.processes import PATIENCE, eventually, python

TOOLS = """
import sys
from flowkit import Engine, action
from tests.support.running import write_line

journal, url, trace = sys.argv[1:]

def look_up(order: int) -> str:
    write_line(trace, f"look_up {order}")
    return "30 euros"

def refund(order: int) -> str:
    write_line(trace, f"refund {order}")
    return "refunded"
"""

# Each is an ordinary program, but for the lines that are marked.
PYDANTIC_AI = """
from pydantic_ai import Agent, Tool
from tests.support.agent_frameworks import chat_model
from flowkit.integrations.pydantic_ai import FlowkitDurability  # durable

agent = Agent(
    chat_model(url),
    name="clerk",
    tools=[look_up, Tool(refund, requires_approval=True)],
    capabilities=[FlowkitDurability(stream="text")],  # durable
)

@action  # durable
async def help_with(request: str) -> str:
    return (await agent.run(request)).output

print(Engine(journal).run(help_with("Refund 7"), id="ticket"))  # durable
"""

OPENAI_AGENTS = """
import agents
from tests.support.agent_frameworks import responses_model
from flowkit.integrations.openai_agents import DurableRunner  # durable

agents.run.set_default_agent_runner(DurableRunner(stream="text"))  # durable
tools = [agents.function_tool(look_up), agents.function_tool(refund, needs_approval=True)]
clerk = agents.Agent(name="clerk", model=responses_model(url), tools=tools)
desk = agents.Agent(name="desk", model=responses_model(url), handoffs=[clerk])

@action  # durable
async def help_with(request: str) -> str:
    return (await agents.Runner.run(desk, request)).final_output

print(Engine(journal).run(help_with("Refund 7"), id="ticket"))  # durable
"""

WORDS = [f"word{number} " for number in range(60)]


@pytest.mark.parametrize("program", [PYDANTIC_AI, OPENAI_AGENTS], ids=["pydantic-ai", "openai-agents"])
@pytest.mark.slow
def test_no_finished_request_or_tool_runs_twice(program, model, location, tmp_path):
    was_killed, trace = threading.Event(), tmp_path / "trace"

    def words():
        yield from WORDS[:20]
        was_killed.wait(PATIENCE)
        yield from WORDS[20:]

    def script(turn):
        if "look_up" not in turn.tools:
            return [(turn.tools[0], {})]
        if "30 euros" not in turn.results:
            return [("look_up", {"order": 7}), ("look_up", {"order": 7})]
        return words() if "refunded" in turn.results else [("refund", {"order": 7})]

    def start():
        return python(TOOLS + program, location, model.url, trace, env={"HOME": str(tmp_path)})

    model.script = script
    with Engine(location, worker=False) as engine:
        with start():
            [question] = eventually(engine.questions)
            handle = parked(engine.handle("ticket"))
        engine.answer(question.token, True)
        with start():
            shown = handle.stream("text", str)
            assert [next(shown).value for _ in range(20)] == WORDS[:20]
        was_killed.set()
        with start() as last:
            assert last.communicate(timeout=PATIENCE)[0].strip() == "".join(WORDS).strip()
        rest = list(shown)
    assert ([item.value for item in rest], rest[0].restarts) == (WORDS, True)
    assert lines_of(trace) == ["look_up 7", "look_up 7", "refund 7"]
    *finished, cut_off = Counter(map(repr, model.turns)).values()
    assert (set(finished), cut_off) == ({1}, 2)
