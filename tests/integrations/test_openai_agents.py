import asyncio
import itertools
import sys
from contextlib import closing
from dataclasses import dataclass

import agents
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    RunConfig,
    RunContextWrapper,
    Runner,
    function_tool,
    handoff,
)
from agents.mcp import MCPServerStdio
from agents.run import set_default_agent_runner
from pydantic import BaseModel

from flowkit import action, confirm, step
from flowkit.integrations.openai_agents import DurableRunner
from flowkit.testing import TestEngine
from tests.support.agent_frameworks import MCP_SERVER, client, responses_model
from tests.support.agent_runs import answer_all, in_turns, then_confirm
from tests.support.running import lines_of
from tests.support.scripted_model import Error


@pytest.fixture(autouse=True)
def durable_runner():
    set_default_agent_runner(DurableRunner())
    yield
    set_default_agent_runner(None)


def first_tool(turn):
    """Call the agent's first tool once, and then answer with what it gave."""
    is_new = turn.tools and (not turn.results or turn.results[-1].startswith('{"assistant"'))
    return (
        [(turn.tools[0], {"input": "Do it"} if turn.tools[0] == "ask" else {})]
        if is_new
        else turn.results[-1]
    )


@function_tool(needs_approval=True)
def pay() -> str:
    return "paid"


@pytest.mark.parametrize("use_responses", [True, False])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_handoffs_and_what_their_callbacks_changed_survive_an_approval(
    model, engine, use_responses, is_streamed
):
    @dataclass
    class Booking:
        flight: int = 0

    flights = itertools.count(100)

    async def assign(context: RunContextWrapper[Booking]) -> None:
        context.context.flight = next(flights)

    billing = Agent(name="billing", model="scripted", tools=[pay])
    seats = Agent(name="seats", model="scripted", handoffs=[billing])
    triage = Agent(name="triage", model="scripted", handoffs=[handoff(seats, on_handoff=assign)])
    billing.handoffs.append(triage)
    provider = agents.OpenAIProvider(openai_client=client(model.url), use_responses=use_responses)

    @action(name="book")
    async def book() -> tuple[str, int, bool, int]:
        options = {"context": (booking := Booking()), "run_config": RunConfig(model_provider=provider)}
        if is_streamed:
            result = Runner.run_streamed(triage, "Book", **options)
            assert "raw_response_event" in [event.type async for event in result.stream_events()]
        else:
            result = await Runner.run(triage, "Book", **options)
        is_original = result.last_agent is billing and result.new_items[-1].agent is billing
        return result.final_output, booking.flight, is_original, result.context_wrapper.usage.requests

    model.script = first_tool
    [question] = answer_all(engine, handle := engine.start(book()))
    assert question.prompt == "May billing call pay?"
    assert (handle.result(30), next(flights), len(model.turns)) == (("paid", 100, True, 4), 101, 4)


def test_an_agent_as_a_tool_has_its_own_steps_and_approvals(model, engine):
    payer = Agent(name="payer", model=responses_model(model.url), tools=[pay])
    outer = Agent(name="outer", model=responses_model(model.url), tools=[payer.as_tool("ask", "Ask.")])

    @action(name="converse")
    async def converse() -> str:
        return (await Runner.run(outer, "Go")).final_output

    model.script = first_tool
    answer_all(engine, handle := engine.start(converse()))
    assert (handle.result(30), len(model.turns)) == ("paid", 4)

    @action(name="directly")
    async def directly() -> None:
        await DurableRunner().run(outer, "Go")

    set_default_agent_runner(None)
    with pytest.raises(agents.UserError, match="set_default_agent_runner"):
        engine.run(directly())


def test_a_session_gets_each_item_once_and_a_replay_reads_what_was_there(model, engine, tmp_path):
    session = agents.SQLiteSession("rei", tmp_path / "sessions")
    agent = Agent(name="clerk", model=responses_model(model.url))

    async def talk():
        return [len((await Runner.run(agent, word, session=session)).to_input_list()) for word in "ab"]

    async def count():
        return len(await session.get_items())

    model.script = in_turns()
    assert then_confirm(engine, talk) == [2, 4]
    assert (engine.run(action(count)()), [turn.prompts for turn in model.turns]) == (4, [["a"], ["a", "b"]])
    session.close()


def test_a_session_in_memory_is_filled_again_by_a_replay(model, engine):
    agent = Agent(name="clerk", model=responses_model(model.url))

    @action(name="chat")
    async def chat() -> None:
        with closing(agents.SQLiteSession("rei")) as session:
            for word in "abc":
                await Runner.run(agent, word, session=session)
                if not await confirm(f"Go on after {word}?"):
                    return

    model.script = in_turns()
    handle = engine.start(chat())
    for _ in range(3):
        answer_all(engine, handle)
    handle.result(30)
    assert ["".join(turn.prompts) for turn in model.turns] == ["a", "ab", "abc"]


@pytest.mark.slow
def test_no_crash_doubles_an_item_of_a_session(model):
    @action(name="chat")
    async def chat() -> int:
        session = step().resource(agents.SQLiteSession)
        await Runner.run(Agent(name="clerk", model=responses_model(model.url)), "a", session=session)
        return len(await session.get_items())

    model.script = in_turns()
    with closing(agents.SQLiteSession("rei")) as session:
        for engine in TestEngine.crashing_at_every_commit(resources=[session]):
            assert engine.run(chat()) == 2
            asyncio.run(session.clear_session())


@pytest.mark.slow
def test_a_tool_that_timed_out_keeps_its_changes_and_an_inner_agent_its_usage(model, engine):
    @function_tool(timeout=0.5)
    async def slow(context: RunContextWrapper[dict]) -> str:
        context.context["tries"] += 1
        await asyncio.Event().wait()

    inner = Agent(name="inner", model=responses_model(model.url))
    agent = Agent(name="clerk", model=responses_model(model.url), tools=[slow, inner.as_tool("ask", "Ask.")])

    async def talk():
        result = await Runner.run(agent, "Go", context=(state := {"tries": 0}))
        return state, result.context_wrapper.usage.total_tokens

    calls = in_turns([("slow", {})], [("ask", {"input": "Hi"})])
    model.script = lambda turn: calls(turn) if turn.tools else "Hello"
    assert then_confirm(engine, talk) == ({"tries": 1}, 40)


def test_a_servers_error_in_the_middle_of_a_stream_is_retried(model, engine):
    replies = iter([iter(["Hel", Error(500)]), "Hello"])
    model.script = lambda turn: next(replies)
    agent = Agent(name="clerk", model=agents.OpenAIChatCompletionsModel("scripted", client(model.url)))

    async def talk():
        return (await DurableRunner(stream="text").run(agent, "Go")).final_output

    handle = engine.start(action(talk)())
    assert [(item.value, item.restarts) for item in handle.stream("text")] == [
        ("Hel", False),
        ("Hello", True),
    ]
    assert handle.result() == "Hello"


class Verdict(BaseModel):
    is_rude: bool


@pytest.mark.parametrize("is_rude", [False, True])
def test_a_guardrail_is_asked_once(model, engine, is_rude):
    judge, asked = Agent(name="judge", model=responses_model(model.url), output_type=Verdict), []

    @agents.input_guardrail
    async def manners(context, agent, text):
        asked.append(text)
        verdict = (await Runner.run(judge, "Judge")).final_output
        return GuardrailFunctionOutput(verdict, verdict.is_rude)

    agent = Agent(name="clerk", model=responses_model(model.url), input_guardrails=[manners])

    async def talk():
        try:
            return (await Runner.run(agent, "Hi")).final_output
        except agents.InputGuardrailTripwireTriggered as tripped:
            return repr(tripped.guardrail_result.output.output_info)

    model.script = lambda turn: (
        Verdict(is_rude=is_rude).model_dump_json() if turn.prompts == ["Judge"] else "Hello"
    )
    assert (then_confirm(engine, talk), asked) == ("Verdict(is_rude=True)" if is_rude else "Hello", ["Hi"])


def test_the_model_sees_the_results_and_errors_of_tools_as_it_would_without(model, engine):
    class Opaque:
        def __str__(self):
            return "opaque"

    def broken() -> str:
        raise ValueError("no")

    results = {"model": Verdict(is_rude=False), "pair": (1, None), "opaque": Opaque()}
    results["text"] = agents.ToolOutputText(text="hello")
    tools = [function_tool(lambda: 0, name_override=name) for name in results]
    for tool, result in zip(tools, results.values(), strict=True):
        tool.on_invoke_tool = function_tool(
            (lambda given: lambda: given)(result), name_override="x"
        ).on_invoke_tool
    agent = Agent(name="clerk", model=responses_model(model.url), tools=[*tools, function_tool(broken)])
    calls = [(name, {}) for name in [*results, "broken"]]
    model.script = lambda turn: "done" if turn.results else calls

    async def talk():
        return (await Runner.run(agent, "Go")).final_output

    engine.run(action(name="plain", tier="irreversible")(talk)())
    then_confirm(engine, talk)
    assert model.turns[3].results == model.turns[1].results
    assert model.turns[3].results[:3] == ["is_rude=False", "(1, None)", "opaque"]


@pytest.mark.parametrize("use_responses", [True, False])
@pytest.mark.parametrize("name", [None, "gpt-5", "gpt-4.1"])
def test_the_provider_gets_the_requests_that_it_would_without(model, engine, name, use_responses):
    provider = agents.OpenAIProvider(openai_client=client(model.url), use_responses=use_responses)
    agent = Agent(name="clerk", model=name, tools=[function_tool(lambda: 1, name_override="one")])

    async def talk():
        model.ids = itertools.count()
        await Runner.run(agent, "Go", run_config=RunConfig(model_provider=provider))

    model.script = first_tool
    for tier in ("irreversible", "sealed"):
        engine.run(action(name=tier, tier=tier)(talk)())
    assert model.requests[2:] == model.requests[:2]


@pytest.mark.slow
def test_an_mcp_tool_is_called_once(model, engine, tmp_path):
    trace = tmp_path / "trace"

    async def talk():
        command = {"command": sys.executable, "args": ["-c", MCP_SERVER, str(trace)]}
        async with MCPServerStdio(
            command, client_session_timeout_seconds=60, require_approval="always"
        ) as server:
            agent = Agent(name="clerk", model=responses_model(model.url), mcp_servers=[server])
            return (await Runner.run(agent, "Go")).final_output

    model.script = lambda turn: (
        "done" if len(turn.results) == 2 else [("note", {"text": "ab"[len(turn.results)]})]
    )
    handle = engine.start(action(talk)())
    assert [answer_all(engine, handle)[0].context for _ in range(2)] == [{"text": "a"}, {"text": "b"}]
    assert handle.result(30) == "done"
    assert [line for line in lines_of(trace) if line != "started"] == ["a", "b"]


def test_a_tool_that_could_not_be_recorded_is_refused_before_any_request(model, engine):
    agent = Agent(
        name="coder", model=responses_model(model.url), tools=[agents.ShellTool(lambda request: "")]
    )

    async def talk():
        await Runner.run(agent, "Go")

    with pytest.raises(agents.UserError, match="ShellTool cannot be recorded"):
        engine.run(action(talk)())
    assert model.turns == []


@pytest.mark.parametrize(
    "headers",
    [{"retry-after-ms": "1"}, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, {"Retry-After": "nan"}],
)
@pytest.mark.slow
def test_other_forms_of_retry_after(model, engine, headers):
    replies = iter([Error(429, headers), "fine"])
    model.script = lambda turn: next(replies)

    async def talk():
        return (await Runner.run(Agent(name="clerk", model=responses_model(model.url)), "Go")).final_output

    assert engine.run(action(talk)()) == "fine"
