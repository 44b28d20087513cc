"""The same agent in pydantic-ai and in the OpenAI Agents SDK, on a model server of the test's own."""

import agents
import pydantic_ai
from openai import AsyncOpenAI
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from flowkit import Action
from flowkit.integrations.openai_agents import DurableRunner
from flowkit.integrations.pydantic_ai import FlowkitDurability

agents.set_tracing_disabled(True)

MCP_SERVER = """
import sys
from mcp.server import MCPServer

def write(line):
    with open(sys.argv[1], "a") as trace:
        print(line, file=trace)

server = MCPServer("notes")

@server.tool()
def note(text: str) -> str:
    write(text)
    return f"noted {text}"

write("started")
server.run()
"""


def client(url):
    """It retries nothing itself, so each request that the server sees is an attempt of a step."""
    return AsyncOpenAI(base_url=url, api_key="made-up", max_retries=0)


def chat_model(url):
    return OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client(url)))


def responses_model(url):
    return agents.OpenAIResponsesModel("scripted", client(url))


class PydanticAI:
    Context = pydantic_ai.RunContext
    StatusError = pydantic_ai.ModelHTTPError

    def __init__(self, url, tools=(), *, approve=(), instructions=None, after_tool=None, **options):
        class Hooks(AbstractCapability):
            async def after_tool_execute(self, ctx, *, result, **_):
                after_tool(ctx.deps)
                return result

        self.agent = pydantic_ai.Agent(
            chat_model(url),
            name="clerk",
            instructions=instructions,
            tools=[*tools, *(pydantic_ai.Tool(tool, requires_approval=True) for tool in approve)],
            capabilities=[*([Hooks()] if after_tool else []), FlowkitDurability(**options)],
        )

    async def run(self, prompt, state=None):
        return (await self.agent.run(prompt, deps=state)).output

    def run_sync(self, prompt):
        return self.agent.run_sync(prompt).output

    @staticmethod
    def state(context):
        return context.deps


class OpenAIAgents:
    from openai import APIStatusError as StatusError

    Context = agents.RunContextWrapper

    def __init__(self, url, tools=(), *, approve=(), instructions=None, after_tool=None, **options):
        class Hooks(agents.AgentHooks):
            async def on_tool_end(self, context, *_):
                after_tool(context.context)

        self.runner = DurableRunner(**options)
        self.agent = agents.Agent(
            name="clerk",
            model=responses_model(url),
            hooks=after_tool and Hooks(),
            instructions=instructions and (lambda context, agent: instructions()),
            tools=[
                *(tool if isinstance(tool, Action) else agents.function_tool(tool) for tool in tools),
                *(
                    agents.function_tool(
                        tool.as_tool() if isinstance(tool, Action) else tool, needs_approval=True
                    )
                    for tool in approve
                ),
            ],
        )

    async def run(self, prompt, state=None):
        return (await self.runner.run(self.agent, prompt, context=state)).final_output

    def run_sync(self, prompt):
        return self.runner.run_sync(self.agent, prompt).final_output

    @staticmethod
    def state(context):
        return context.context
