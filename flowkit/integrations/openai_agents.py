"""Durable agents of the OpenAI Agents SDK: `set_default_agent_runner(DurableRunner())`, inside an action."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any, Unpack, cast

from flowkit import RetryPolicy
from flowkit.extending import can_run_nodes
from journal.common.extras import needs_extra

try:
    from agents import Agent, RunResult, RunResultStreaming, RunState, StreamEvent, ToolApprovalItem
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(needs_extra("DurableRunner", "openai-agents"), name=error.name) from error

from agents.run import AgentRunner, RunOptions, get_default_agent_runner
from pydantic_core import from_json, to_jsonable_python

from flowkit.integrations.agent_runs import (
    MODEL_RETRY,
    Ask,
    ask_directly,
    refuse_actions_outside_a_run,
    retrying_only,
)
from flowkit.integrations.openai_recording import Recording, is_transient, target_of

__all__ = ["DurableRunner"]


class DurableRunner(AgentRunner):
    """Inside a sealed action, records an agent's model requests, tools, handoffs and guardrails as steps.

    Anywhere else the agent runs as it would without this.

    Args:
        stream: The name of a stream, to which the model's text is written as it arrives.
        ask: Puts the `confirm` for a tool that needs approval. With `None`, that is left to the caller.
        retry: For a model request that fails with a rate limit, a server's error or a lost connection.
    """

    def __init__(
        self,
        *,
        stream: str | None = None,
        ask: Ask | None = ask_directly,
        retry: RetryPolicy | None = MODEL_RETRY,
    ) -> None:
        self._stream = stream
        self._ask = ask
        self._retry = retrying_only(retry, is_transient)

    async def run(
        self, starting_agent: Agent[Any], input: Any, **options: Unpack[RunOptions[Any]]
    ) -> RunResult:
        """Run an agent to its end, asking for approvals on the way."""
        if not can_run_nodes():
            refuse_actions_outside_a_run(_tools_reached_by(starting_agent))
            return await super().run(starting_agent, input, **options)
        recording = self._record(starting_agent, input, options)
        if recording.stream is not None:
            streamed = _Streamed(self._ask, recording, input)
            async for _ in streamed.stream_events():
                pass
            return cast(RunResult, streamed.current)
        result = await super().run(recording.agent, input, **recording.options)
        while state := await _approved_state(self._ask, recording, result):
            result = await super().run(recording.agent, state, **recording.options_to_resume)
        return recording.with_original_agents(result)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Unpack[RunOptions[Any]]
    ) -> RunResultStreaming:
        """Like `run`, but the caller reads the run's events. A reply's come once it is recorded."""
        if not can_run_nodes():
            refuse_actions_outside_a_run(_tools_reached_by(starting_agent))
            return super().run_streamed(starting_agent, input, **options)
        return cast(
            RunResultStreaming, _Streamed(self._ask, self._record(starting_agent, input, options), input)
        )

    def _record(self, agent: Agent[Any], input: object, options: RunOptions[Any]) -> Recording:
        return Recording(
            agent,
            input,
            options,
            stream=self._stream,
            retry=self._retry,
            records_inner_runs=isinstance(get_default_agent_runner(), DurableRunner),
        )


class _Streamed:
    """A streamed run that goes on after its approvals. It stands for the latest of the SDK's results."""

    def __init__(self, ask: Ask | None, recording: Recording, input: Any) -> None:
        self.current = AgentRunner().run_streamed(recording.agent, input, **recording.options)
        self._ask = ask
        self._recording = recording

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        recording = self._recording
        while True:
            async for event in self.current.stream_events():
                yield event
            if not (state := await _approved_state(self._ask, recording, self.current)):
                recording.with_original_agents(self.current)
                return
            self.current = AgentRunner().run_streamed(recording.agent, state, **recording.options_to_resume)


async def _approved_state(
    ask: Ask | None, recording: Recording, result: RunResult | RunResultStreaming
) -> RunState[Any] | None:
    """Ask about each call that awaits approval, and give the state to go on from, if there were any."""
    if ask is None or not result.interruptions:
        return None
    run, state, calls = await recording.run(), result.to_state(), result.interruptions
    answers = await asyncio.gather(
        *(
            run.is_approved(ask, call.agent.name, call.name or "", _arguments(call), call.call_id or "")
            for call in calls
        )
    )
    for call, is_approved in zip(calls, answers, strict=True):
        state.approve(call) if is_approved else state.reject(call)
    return state


def _tools_reached_by(agent: Agent[Any]) -> Iterator[object]:
    """Yield the tools of an agent and of those that it hands off to. One of `as_tool` gives its action."""
    reached = [agent]
    for each in reached:
        yield from (getattr(getattr(tool, "__wrapped__", None), "action", tool) for tool in each.tools)
        targets = (to if isinstance(to, Agent) else target_of(to) for to in each.handoffs)
        reached += [to for to in targets if to and not any(to is known for known in reached)]


def _arguments(call: ToolApprovalItem) -> object:
    if call.arguments is None:  # A hosted tool's call has a form of its own.
        return to_jsonable_python(call.raw_item, exclude_none=True)
    with suppress(ValueError):
        return from_json(call.arguments, allow_inf_nan=False)
    return call.arguments
