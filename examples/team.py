"""Two pydantic-ai agents and a person in one square. They answer their mentions, and ask before publishing.

    python team.py        asks for a release note, works until it needs approval, and exits
    python team.py yes    answers (or `no`), and goes on where it stopped

It needs the extra `pydantic-ai`. With OPENAI_API_KEY set, and the package `openai`, a real model plays both
parts. Otherwise a script does. `journal ui team.journal` shows the conversation and every step.
"""

import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from pydantic_ai import Agent, Tool
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from flowkit import Engine, action
from flowkit.integrations.pydantic_ai import FlowkitDurability
from square import Activity, Square
from square.flows import answering, ask_in_square

JOURNAL = "team.journal"
NOTE = "2.0 starts twice as fast, and no longer needs a server."


def list_changes() -> list[str]:
    """List what has changed since the last release."""
    return ["starts twice as fast", "needs no server"]


@action(tier="irreversible")
def publish(text: str) -> str:
    """Publish the release note."""
    with Path("RELEASES.md").open("a") as notes:
        print(text, file=notes)
    return "It is published."


def script(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    last, tool = messages[-1].parts[-1], info.function_tools[0].name
    if tool == "list_changes":
        has_looked = isinstance(last, ToolReturnPart)
        return ModelResponse([TextPart(NOTE) if has_looked else ToolCallPart(tool)])
    if isinstance(last, ToolReturnPart):
        return ModelResponse([TextPart(last.model_response_str())])
    if NOTE in str(messages):
        return ModelResponse([ToolCallPart(tool, {"text": NOTE})])
    return ModelResponse([TextPart("@writer please draft one sentence on what has changed.")])


MODEL = "openai:gpt-5-mini" if os.environ.get("OPENAI_API_KEY") else FunctionModel(script)

writer = Agent(
    MODEL,
    name="writer",
    instructions="Look up the changes, and answer with a release note of one sentence.",
    tools=[list_changes],
    capabilities=[FlowkitDurability()],
)
editor = Agent(
    MODEL,
    name="editor",
    instructions="Ask @writer for a draft. When you have one, publish it, and say how that went.",
    tools=[Tool(publish, requires_approval=True)],
    capabilities=[FlowkitDurability(ask=lambda question: ask_in_square("editor", question, to=["you"]))],
)


def replies_of(agent: Agent[None, str]) -> Callable[[str], Awaitable[str]]:
    async def reply(prompt: str) -> str:
        return (await agent.run(prompt)).output

    return reply


def show(activities: Sequence[Activity]) -> None:
    for activity in activities:
        print(f"{activity.actor}: {activity.body}")


def main(answer: str | None) -> None:
    team = [answering("writer", replies_of(writer)), answering("editor", replies_of(editor))]
    square = Square.open(JOURNAL) if Path(JOURNAL).exists() else Square.build(JOURNAL, "We ship 2.0 today.")
    with square, Engine(JOURNAL, triggers=team) as engine:
        you = square.join("you")
        asked = engine.questions()
        if asked and answer:
            you.express(answer, reply=asked[0].labels["square.activity"])
            show(you.catch(idle=120).activities)
            return
        if not asked:
            you.express("@editor get the release note out, please.")
        while not engine.questions() and (heard := you.catch(idle=120).activities):
            show(heard)
        show(you.catch().activities)
        print("Answer with: python team.py yes")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
