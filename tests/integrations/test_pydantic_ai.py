import asyncio
import sys
from dataclasses import dataclass
from datetime import timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    InstrumentationSettings,
    ModelRetry,
    RunContext,
    Tool,
    UserError,
)
from pydantic_ai.capabilities import Instrumentation, ModelFallback
from pydantic_ai.external_events import ExternalEventError, wait_for_external_event
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, FunctionToolset

from flowkit import Engine, action, confirm
from flowkit.integrations.pydantic_ai import FlowkitDurability, fail_external_event, resolve_external_event
from flowkit.testing import TestEngine
from tests.support.agent_frameworks import MCP_SERVER, chat_model
from tests.support.agent_runs import answer_all, in_turns, then_confirm
from tests.support.running import lines_of, parked
from tests.support.scripted_model import Error


def durable(model, *capabilities, **options):
    return Agent(
        chat_model(model.url), name="clerk", capabilities=[*capabilities, FlowkitDurability()], **options
    )


def output_of(agent, prompt="Go", **options):
    async def run():
        return (await agent.run(prompt, **options)).output

    return run


def test_structured_output_retries_and_history_are_the_same_in_a_replay(model, engine):
    class Trip(BaseModel):
        city: str
        nights: int

    agent, checked = durable(model, output_type=Trip), []

    @agent.tool_plain
    def check(city: str) -> Trip:
        checked.append(city)
        if city != "Kyoto":
            raise ModelRetry("no such city")
        return Trip(city=city, nights=2)

    async def plan():
        first = await agent.run("Plan")
        second = await agent.run("Again", message_history=first.all_messages())
        return [second.output.nights, len(second.all_messages()), first.usage.requests, first.run_id]

    result = [("final_result", {"city": "Kyoto", "nights": 2})]
    replies = iter([[("check", {"city": "Kyto"})], [("check", {"city": "Kyoto"})], result, result])
    model.script = lambda turn: next(replies)
    assert then_confirm(engine, plan)[::2] == [2, 3]
    assert checked == ["Kyto", "Kyoto"]


def test_the_messages_of_a_run_can_be_given_to_an_action(model, engine):
    @action(name="save")
    def save(messages: bytes) -> int:
        return len(messages)

    agent = durable(model, tools=[Tool(lambda: 1, name="one")])

    async def chat():
        return await save((await agent.run("Go")).new_messages_json())

    model.script = in_turns([("one", {}), ("one", {})])
    assert then_confirm(engine, chat) > 0


def test_an_action_that_takes_the_context_is_refused_when_the_agent_is_made(model):
    @action
    def pay(ctx: RunContext[int]) -> None: ...

    with pytest.raises(UserError, match="awaits the action with the values"):
        durable(model, tools=[pay])


def test_a_tool_that_asks_for_approval_itself_and_an_agent_that_expected_to_stop(model, engine):
    agent, sent = durable(model, output_type=[str, DeferredToolRequests]), []

    @agent.tool
    def send(ctx: RunContext, to: str) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        sent.append(to)
        return "sent"

    model.script = in_turns([("send", {"to": "rei"})])
    answer_all(engine, handle := engine.start(action(output_of(agent))()))
    assert (handle.result(30), sent) == ("sent", ["rei"])


def test_what_a_tool_changed_before_it_raised_is_there_after_a_replay(model, engine):
    agent = durable(model)

    @agent.tool
    def reserve(ctx: RunContext[list]) -> None:
        ctx.deps.append("seat")
        raise LookupError

    async def book():
        with pytest.raises(LookupError):
            await agent.run("Go", deps=(reserved := []))
        return reserved

    model.script = in_turns([("reserve", {})])
    assert then_confirm(engine, book) == ["seat"]


def test_an_agent_that_a_tool_runs_has_its_own_steps_and_approvals_and_its_usage_counts(model, engine):
    inner = Agent(
        chat_model(model.url),
        name="payer",
        tools=[Tool(lambda: "paid", name="pay", requires_approval=True)],
        capabilities=[FlowkitDurability()],
    )
    outer, usages = durable(model), []

    @outer.tool
    async def delegate(ctx: RunContext) -> str:
        return (await inner.run("Pay", usage=ctx.usage)).output

    @action(name="converse")
    async def converse() -> bool:
        usage = (await outer.run("Go")).usage
        usages.append((usage.total_tokens, usage.tool_calls))
        return await confirm("Done?")

    model.script = lambda turn: turn.results[0] if turn.results else [(turn.tools[0], {})]
    handle = engine.start(converse())
    assert [answer_all(engine, handle)[0].prompt for _ in range(2)] == ["May payer call pay?", "Done?"]
    assert (handle.result(30), usages, len(model.turns)) == (True, [(40, 2)] * 2, 4)


@pytest.mark.slow
def test_an_mcp_server_is_neither_called_nor_started_by_a_replay(model, engine, tmp_path):
    from fastmcp.client.transports import StdioTransport

    trace = tmp_path / "trace"
    with (tmp_path / "log").open("w") as log:
        server = StdioTransport(
            sys.executable, ["-c", MCP_SERVER, str(trace)], keep_alive=False, log_file=log
        )
        agent = durable(model, toolsets=[MCPToolset(server, id="notes")])
        model.script = in_turns([("note", {"text": "a"})], [("note", {"text": "b"})])
        assert then_confirm(engine, output_of(agent)) == "noted a | noted b"
    assert lines_of(trace) == ["started", "a", "b"]


def test_run_stream_gives_the_recorded_text(model, engine):
    agent = durable(model)

    async def stream():
        async with agent.run_stream("Go") as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    model.script = lambda turn: iter(["one ", "two"])
    assert (then_confirm(engine, stream), len(model.turns)) == ("one two", 1)


def test_an_event_handler_hears_each_event_once_beside_the_stream(model, engine):
    heard = []

    async def handler(ctx, events):
        heard.extend([event.event_kind async for event in events])

    durability = FlowkitDurability(stream="text", event_stream_handler=handler)
    agent = Agent(
        chat_model(model.url), name="clerk", tools=[Tool(lambda: 1, name="one")], capabilities=[durability]
    )
    model.script = lambda turn: iter(["a", "b"]) if turn.results else [("one", {})]
    assert then_confirm(engine, output_of(agent), id="run") == "ab"
    assert (heard.count("function_tool_call"), heard.count("function_tool_result")) == (1, 1)
    assert [item.value for item in engine.handle("run").stream("text", str)] == ["a", "b"]


def test_a_fallback_is_tried_at_once_and_a_replay_takes_it_again(model, engine):
    spare = FunctionModel(lambda messages, info: ModelResponse([TextPart("spare")]))
    capabilities = [ModelFallback(spare), FlowkitDurability(models={"spare": spare})]
    agent = Agent(chat_model(model.url), name="clerk", capabilities=capabilities)
    model.script = lambda turn: Error(429, {"Retry-After": "600"})
    assert (then_confirm(engine, output_of(agent)), len(model.turns)) == ("spare", 1)


def test_a_replay_makes_no_span_of_a_request_or_a_tool_again(model, engine):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    model.script = in_turns([("one", {})])
    then_confirm(engine, output_of(durable(model, tracing, tools=[Tool(lambda: 1, name="one")])))
    kinds = sorted(span.name.split()[0] for span in spans.get_finished_spans())
    assert kinds == ["chat", "chat", "execute_tool", "invoke_agent"]


@pytest.mark.parametrize("ending", ["resolved", "failed", "timed out"])
def test_a_wait_for_an_external_event_parks_the_run(model, ending):
    agent, tokens = durable(model), []

    @agent.tool_plain(durable=False)
    async def review() -> str:
        try:
            return await wait_for_external_event("review", ask=tokens.append, timeout=timedelta(days=2))
        except ExternalEventError as error:
            return str(error)

    model.script = in_turns([("review", {})])
    with TestEngine() as engine:
        handle = engine.start(action(output_of(agent))())
        engine.advance(timedelta(days=1))
        assert handle.status() == "suspended"
        if ending != "timed out":
            end = resolve_external_event if ending == "resolved" else fail_external_event
            assert asyncio.run(end(engine, tokens[0], ending))
        assert handle.result().startswith("nothing arrived" if ending == "timed out" else ending)
    assert len(tokens) == 1


@dataclass
class Own(AbstractToolset):
    id = "own"
    inner: FunctionToolset

    async def get_tools(self, ctx):
        return await self.inner.get_tools(ctx)

    async def call_tool(self, *arguments):
        return await self.inner.call_tool(*arguments)


def test_tools_that_could_not_be_recorded_are_refused_with_a_fix_that_works(model, engine):
    calls = []
    tools = FunctionToolset([Tool(lambda: calls.append(1) or "ok", name="one")])
    model.script = in_turns([("one", {})])
    with pytest.raises(UserError, match="DynamicToolset"):
        engine.run(action(name="own")(output_of(durable(model, toolsets=[Own(tools)])))())
    with pytest.raises(UserError, match="FunctionToolset"):
        engine.run(action(name="late")(output_of(durable(model), toolsets=[tools]))())
    assert model.turns == []
    fixed = durable(model, toolsets=[DynamicToolset(lambda ctx: Own(tools), id="own")])
    assert (then_confirm(engine, output_of(fixed)), calls) == ("ok", [1])


def test_a_parked_run_goes_on_under_new_instructions_a_new_tool_and_another_model(model, location):
    ship = Tool(lambda: "shipped", name="ship", requires_approval=True)
    model.script = in_turns([("ship", {})])
    with Engine(location) as engine:
        parked(
            engine.start(action(name="go")(output_of(durable(model, tools=[ship]), timeout=3600))(), id="run")
        )
    newer = FunctionModel(lambda messages, info: ModelResponse([TextPart(messages[-1].parts[0].content)]))
    tools = [Tool(lambda: 1, name="one"), ship]
    agent = Agent(
        newer, name="clerk", instructions="Be brief.", tools=tools, capabilities=[FlowkitDurability()]
    )
    with Engine(location, flows=[action(name="go")(output_of(agent, timeout=3600))]) as engine:
        answer_all(engine, handle := engine.handle("run"))
        assert (handle.result(30), len(model.turns)) == ("shipped", 1)
