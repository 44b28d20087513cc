"""An agent that calls tools, and asks a person before it moves money. Its model is a script.

    python agent_loop.py        works until it needs an answer, and exits
    python agent_loop.py yes    answers (or `no`), and goes on where it stopped

No turn of the model and no call of a tool is made twice. To use a real model, give the engine
another `Model`.
"""

import sys
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from flowkit import Engine, RetryPolicy, action, confirm, each, step

MAX_TURNS = 20
RUN = "ticket-1"


@dataclass
class LookUp:
    order: str


@dataclass
class Refund:
    order: str
    cents: int


@dataclass
class User:
    text: str


@dataclass
class Reply:
    text: str = ""
    calls: list[LookUp | Refund] = field(default_factory=list)


@dataclass
class ToolResult:
    text: str


Message = User | Reply | ToolResult


@runtime_checkable
class Model(Protocol):
    async def complete(self, messages: list[Message]) -> Reply: ...


class ScriptedModel:
    async def complete(self, messages: list[Message]) -> Reply:
        match sum(isinstance(message, Reply) for message in messages):
            case 0:
                return Reply(calls=[LookUp("A-17"), LookUp("A-18"), LookUp("A-99")])
            case 1:
                return Reply(calls=[Refund("A-18", 4200)])
            case _:
                return Reply(f"A-18 was a double charge. {messages[-1].text}")


@action(retry=RetryPolicy(max_attempts=5), timeout=120)
async def think(messages: list[Message]) -> Reply:
    print(f"model: reading {len(messages)} messages")
    return await step().resource(Model).complete(messages)


@action
async def look_up(order: str) -> str:
    print(f"tool: look up {order}")
    return {"A-17": "Paid 42.00 at 09:14.", "A-18": "Paid 42.00 at 09:15."}[order]


@action(tier="irreversible", idempotency_key=lambda order, cents: f"refund-{order}")
async def refund(order: str, cents: int) -> str:
    print(f"tool: refund {order} under the key {step().idempotency_key}")
    return f"Refunded {cents / 100:.2f}."


@action
async def use_tool(call: LookUp | Refund) -> ToolResult:
    """What goes wrong is the model's to deal with, so it is a result too."""
    match call:
        case LookUp(order):
            try:
                return ToolResult(await look_up(order))
            except KeyError:
                return ToolResult(f"There is no order {order}.")
        case Refund(order, cents):
            if await confirm(f"Refund {cents / 100:.2f} for {order}?"):
                return ToolResult(await refund(order, cents))
            return ToolResult("The refund was declined.")


@action
async def agent(goal: str) -> str:
    messages: list[Message] = [User(goal)]
    for _ in range(MAX_TURNS):
        reply = await think(messages)
        if not reply.calls:
            return reply.text
        messages += [reply, *await each(reply.calls, use_tool)]
    return f"Gave up after {MAX_TURNS} turns."


def main(answer: str | None) -> None:
    with Engine("agent.journal", resources=[ScriptedModel()]) as engine:
        run = engine.start(agent("I was charged twice."), id=RUN)
        for question in engine.questions(run=RUN) if answer else ():
            engine.answer(question.token, answer == "yes", by="operator")
        for _ in run.follow():
            if run.status() == "suspended" and (questions := engine.questions(run=RUN)):
                print(f"{questions[0].prompt} Run this again with `yes` or `no`.")
                return
            if run.status() == "plan_changed":  # This file was edited, and the result will say what to do.
                break
        print(run.result())


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["yes"], ["no"]):
        sys.exit(__doc__)
    main(sys.argv[1] if sys.argv[1:] else None)
