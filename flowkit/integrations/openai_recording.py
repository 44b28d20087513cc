"""Copies of the OpenAI Agents SDK's agents, tools and models, whose work is recorded as steps."""

import asyncio
import copy
import dataclasses
import inspect
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from math import isfinite
from typing import Any, TypeVar, cast

import agents
import openai
from agents.run import RunOptions
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent
from pydantic import TypeAdapter

from flowkit import Action, RetryPolicy, step
from flowkit.errors import InvalidValue
from flowkit.integrations.agent_runs import AgentRun, Work, is_transient_status
from flowkit.integrations.openai_sessions import RecordedSession
from flowkit.integrations.shared_state import from_data, to_data

R = TypeVar("R", agents.RunResult, agents.RunResultStreaming)

_DELEGATED_MODEL_METHODS = (
    *("get_default_model_settings", "_get_request_settings", "_supports_default_prompt_cache_key"),
    *("get_retry_advice", "get_live_input_mode", "_cleanup_on_run_end", "close"),
)
"""The runner shapes a request by some of these, so a model that is recorded must answer as its own would."""
_USAGE = TypeAdapter(agents.Usage)

_is_inner: ContextVar[bool] = ContextVar("flowkit_is_inner_agent", default=False)
"""Whether this is within a tool or a guardrail, whose agents' text is not for the reader."""


class Recording:
    """One run of an agent. Give its `agent` and `options` to the SDK's runner in place of the caller's."""

    def __init__(
        self,
        agent: agents.Agent[Any],
        input: object,
        options: RunOptions[Any],
        *,
        stream: str | None,
        retry: RetryPolicy | None,
        records_inner_runs: bool,
    ) -> None:
        if isinstance(input, agents.RunState):
            raise agents.UserError(
                "a RunState cannot be resumed in an action: run the agent, and its approvals become questions"
            )
        self.stream = None if _is_inner.get() else stream
        self.retry = retry
        self._records_inner_runs = records_inner_runs
        self._copies: dict[int, tuple[agents.Agent[Any], agents.Agent[Any]]] = {}
        self.agent = self._copy_of(agent)
        self.options: RunOptions[Any] = {**options, "run_config": self._config(options.get("run_config"))}
        if (session := options.get("session")) is not None:
            self.options["session"] = cast(agents.Session, RecordedSession(session, self.run))
        # A streamed run is started by a plain call, which cannot wait for this.
        self._begun = asyncio.ensure_future(AgentRun.begin(agent.name, input, options.get("context")))

    @property
    def options_to_resume(self) -> RunOptions[Any]:
        """The options without the context, since a `RunState` has its own, with the approvals in it."""
        return {**self.options, "context": None}

    async def run(self) -> AgentRun:
        return await asyncio.shield(self._begun)

    def with_original_agents(self, result: R) -> R:
        """Make `result.last_agent is agent` hold."""
        originals = {id(copied): original for original, copied in self._copies.values()}
        for holder in (result, *result.new_items):
            for name, value in list(vars(holder).items()):
                if id(value) in originals:
                    setattr(holder, name, originals[id(value)])
        return result

    def _copy_of(self, agent: agents.Agent[Any]) -> agents.Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        copied: Any = copy.copy(agent)
        self._copies[id(agent)] = agent, copied
        copied.tools = [
            agents.function_tool(tool.as_tool()) if isinstance(tool, Action) else tool
            for tool in copied.tools
        ]
        copied.model = _Model(agent.model, self) if isinstance(agent.model, agents.Model) else agent.model
        copied.handoffs = [
            self._copy_of(each) if isinstance(each, agents.Agent) else self._handoff(each)
            for each in agent.handoffs
        ]
        copied.input_guardrails = [*map(self._guardrail, agent.input_guardrails)]
        copied.output_guardrails = [*map(self._guardrail, agent.output_guardrails)]

        async def get_all_tools(context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
            return [*map(self._tool, await type(agent).get_all_tools(copied, context))]

        copied.get_all_tools = get_all_tools  # Only this gives the tools of MCP servers too.
        return self._copies[id(agent)][1]

    def _config(self, given: agents.RunConfig | dict[str, Any] | None) -> agents.RunConfig:
        config = given if isinstance(given, agents.RunConfig) else agents.RunConfig(**given or {})
        if config.sandbox is not None:
            raise _unrecorded("a sandbox")
        provider = config.model_provider
        return dataclasses.replace(
            config,
            model=_Model(config.model, self) if isinstance(config.model, agents.Model) else config.model,
            model_provider=_Provider(provider, self),
            input_guardrails=[*map(self._guardrail, config.input_guardrails or ())],
            output_guardrails=[*map(self._guardrail, config.output_guardrails or ())],
        )

    async def _record_user_code(
        self, name: str, call: Callable[[], Any], context: Any, about: object = None, id: str = ""
    ) -> Any:
        async def work() -> object:
            _is_inner.set(True)
            result = call()
            return await result if inspect.isawaitable(result) else result

        # An agent that runs as a tool adds to the usage.
        objects = {"context": context.context, "usage": context.usage}
        return await (await self.run()).step_with_state(name, work, objects, about=about, call=id)

    def _tool(self, tool: agents.Tool) -> agents.Tool:
        if isinstance(tool, agents.ComputerTool | agents.ApplyPatchTool) or getattr(tool, "executor", None):
            raise _unrecorded(f"a {type(tool).__name__}")
        if not isinstance(tool, agents.FunctionTool | agents.CustomTool):
            return tool  # The provider runs it, within a request.
        if getattr(tool, "_is_agent_tool", False) and not self._records_inner_runs:
            raise agents.UserError(
                f"{tool.name} runs an agent of its own, which would not be recorded: "
                "call `agents.run.set_default_agent_runner(DurableRunner())` first"
            )

        async def invoke(context: Any, arguments: str) -> Any:
            async def call() -> object:
                result = tool.on_invoke_tool(context, arguments)
                return _stored(await result if inspect.isawaitable(result) else result)

            return from_data(
                await self._record_user_code(
                    f"tool.{tool.name}", call, context, arguments, context.tool_call_id
                )
            )

        copied = copy.copy(tool)
        copied.on_invoke_tool = invoke
        return copied

    def _handoff(self, handoff: agents.Handoff[Any, Any]) -> agents.Handoff[Any, Any]:
        async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> agents.Agent[Any]:
            if known := target_of(handoff):  # Otherwise only its code can say where it leads.

                async def call() -> None:
                    await handoff.on_invoke_handoff(context, arguments)

                await self._record_user_code(f"handoff.{handoff.agent_name}", call, context, arguments)
            return self._copy_of(known or await handoff.on_invoke_handoff(context, arguments))

        copied = copy.copy(handoff)
        copied.on_invoke_handoff = invoke
        return copied

    def _guardrail(self, guardrail: Any) -> Any:
        if hasattr(guardrail.guardrail_function, "unrecorded"):  # An inner run inherits its outer's.
            guardrail = guardrail.guardrail_function.unrecorded

        async def check(*given: object) -> agents.GuardrailFunctionOutput:
            async def call() -> object:
                verdict = guardrail.guardrail_function(*given)
                verdict = await verdict if inspect.isawaitable(verdict) else verdict
                return [_stored(verdict.output_info), bool(verdict.tripwire_triggered)]

            info, is_tripped = await self._record_user_code(
                f"guardrail.{guardrail.get_name()}", call, given[0]
            )
            return agents.GuardrailFunctionOutput(from_data(info), is_tripped)

        check.unrecorded = guardrail  # type: ignore[attr-defined]
        return dataclasses.replace(guardrail, guardrail_function=check, name=guardrail.get_name())


class _Provider(agents.ModelProvider):
    def __init__(self, provider: agents.ModelProvider, recording: Recording) -> None:
        self.provider: agents.ModelProvider = (
            provider.provider if isinstance(provider, _Provider) else provider
        )
        self._recording = recording

    def get_model(self, model_name: str | None) -> agents.Model:
        return _Model(self.provider.get_model(model_name), self._recording)


class _Parsed(openai.BaseModel):
    """Reads JSON as the SDK reads a response, so that what is newer than the SDK is kept."""

    output: list[ResponseOutputItem]
    event: ResponseStreamEvent


class _Model(agents.Model):
    def __init__(self, model: agents.Model, recording: Recording) -> None:
        self.unrecorded: agents.Model = model.unrecorded if isinstance(model, _Model) else model
        self._recording = recording
        for name in _DELEGATED_MODEL_METHODS:
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))

    async def get_response(self, *arguments: Any, **named: Any) -> agents.ModelResponse:
        async def request() -> object:
            response = await self.unrecorded.get_response(*arguments, **named)
            names = [field.name for field in dataclasses.fields(response) if field.init]
            return {name: getattr(response, name) for name in names} | {
                "output": [*map(_as_sent, response._ordered_output())],  # noqa: SLF001
                "usage": _USAGE.dump_python(response.usage, mode="json", warnings=False),
            }

        recorded = await self._request(request)
        recorded["output"] = _Parsed.construct(output=recorded["output"]).output
        recorded["usage"] = _USAGE.validate_python(recorded["usage"])
        # Only this private pair keeps the items that change the model's settings.
        return agents.ModelResponse._from_provider_output(**recorded)  # noqa: SLF001

    async def stream_response(self, *arguments: Any, **named: Any) -> AsyncIterator[ResponseStreamEvent]:
        async def request() -> object:
            events = []
            stream = step().stream(self._recording.stream) if self._recording.stream else None
            async for event in self.unrecorded.stream_response(*arguments, **named):
                if stream and event.type == "response.output_text.delta" and event.delta:
                    stream.write(event.delta)
                events.append([_as_sent(event), *map(_marks_on, _marked_parts(event))])
            if stream and stream.is_stale:  # Only an earlier attempt's reply had text.
                stream.write("")
            return events

        for sent, *marks in await self._request(request):
            event = _Parsed.construct(event=sent).event
            for part, marked in zip(_marked_parts(event), marks, strict=False):
                vars(part).update({name: from_data(mark) for name, mark in marked.items()})
            yield event

    async def _request(self, work: Work) -> Any:
        return await (await self._recording.run()).request(
            "model", work, self._recording.retry, _wait_asked_by
        )


def target_of(handoff: agents.Handoff[Any, Any]) -> agents.Agent[Any] | None:
    """Return the agent of a handoff that `agents.handoff` made."""
    known = getattr(handoff, "_agent_ref", None)
    return known() if known else None


def is_transient(error: Exception) -> bool:
    if type(error) is openai.APIError:  # It came in the middle of a stream.
        return not {error.code, error.type}.isdisjoint(("server_error", "rate_limit_exceeded"))
    if isinstance(error, openai.APIStatusError):
        return is_transient_status(error.status_code) and error.code != "insufficient_quota"
    # A stream that breaks off raises the error of whichever HTTP library the client uses.
    is_broken = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return is_broken or isinstance(error, openai.APIConnectionError)


def _wait_asked_by(error: Exception) -> float | None:
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    readers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readers:
        with suppress(KeyError, ValueError):
            return seconds if isfinite(seconds := read()) and seconds > 0 else None
    return None


def _as_sent(item: Any) -> object:
    if isinstance(item, dict):
        return item
    return item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def _marked_parts(event: Any) -> list[object]:
    """On a stream's last event the SDK leaves marks of its own, such as whether the turn has ended."""
    response = getattr(event, "response", None)
    return [] if response is None else [event, response, *filter(None, [response.usage])]


def _marks_on(part: object) -> dict[str, object]:
    return {name: to_data(mark) for name, mark in vars(part).items() if name.startswith("_agents_")}


def _stored(value: object) -> object:
    """The SDK shows the model any object as its text, so one that cannot be stored is kept as that."""
    try:
        return to_data(value)
    except InvalidValue:
        return str(value)


def _unrecorded(what: str) -> agents.UserError:
    return agents.UserError(
        f"the work of {what} cannot be recorded, so each replay would repeat it: use a function tool, "
        'or run this agent as one step, in an action with tier="irreversible"'
    )
