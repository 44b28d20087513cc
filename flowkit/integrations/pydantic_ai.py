"""Durable pydantic-ai agents: `Agent(..., capabilities=[FlowkitDurability()])`, run inside an action."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from flowkit import Action, Deferred, Engine, RetryPolicy, WaitTimeout, patched, sleep, step
from flowkit.extending import ClosureCall, Token, can_run_nodes
from journal.common.extras import needs_extra

try:
    from pydantic_ai import durable_exec as durable
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(needs_extra("FlowkitDurability", "pydantic-ai"), name=error.name) from error

from pydantic_ai import (
    AgentRunResult,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    Tool,
    exceptions,
)
from pydantic_ai import messages as m
from pydantic_ai._utils import override_now_utc
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    CombinedCapability,
    Instrumentation,
    ModelFallback,
    RetryOnModelErrors,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset
from pydantic_core import to_jsonable_python

from flowkit.integrations.agent_runs import (
    MODEL_RETRY,
    AgentRun,
    Ask,
    ask_directly,
    count_in_attempt,
    is_transient_status,
    refuse_actions_outside_a_run,
    retrying_only,
)

__all__ = ["FlowkitDurability", "fail_external_event", "resolve_external_event"]

_run: ContextVar[AgentRun] = ContextVar("flowkit_pydantic_ai_run")
_tool_call: ContextVar[tuple[AgentRun, m.ToolCallPart] | None] = ContextVar(
    "flowkit_pydantic_ai_tool_call", default=None
)


class FlowkitDurability(durable.BaseDurabilityCapability[AgentDepsT]):
    """Inside a sealed action, records an agent's model requests and tool calls as steps.

    Anywhere else the agent runs as it would without this.

    Args:
        stream: The name of a stream, to which the model's text is written as it arrives.
        ask: Puts the `confirm` for a tool that needs approval. With `None`, that is left to the agent.
        retry: For a model request that fails with a rate limit, a server's error or a lost connection.
        name: What the steps are named after, if not the agent's own name.

    `models` and `event_stream_handler` are as pydantic-ai describes them.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="flowkit",
        durable_unit_noun="step",
        durable_container_noun="action",
        codec=durable.JSON_CODEC,
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        stream: str | None = None,
        ask: Ask | None = ask_directly,
        retry: RetryPolicy | None = MODEL_RETRY,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
    ) -> None:
        self._ask = ask
        self._retry = retrying_only(retry, _is_transient)
        self._has_handler = event_stream_handler is not None
        if stream is not None:
            event_stream_handler = partial(_write_text, stream, event_stream_handler or _drain)
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)

    @property
    def in_durable_context(self) -> bool:
        """Whether this is the code of a sealed action."""
        return can_run_nodes()

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        """Bind to an agent, beside an outer capability that keeps replays out of its traces."""
        for tool in _function_tools(agent):
            if isinstance(tool.function, Action) and tool.takes_ctx:
                raise exceptions.UserError(
                    f"the action {tool.name} takes a RunContext, which cannot be stored: write a tool that "
                    "takes the context, and awaits the action with the values that it needs"
                )
        return CombinedCapability([_QuietReplay(), super().for_agent(agent)])

    def get_durable_operation_backend(self) -> "_Backend":
        """Return what makes a step of each operation."""
        return _Backend(self.name, self._retry, self._has_handler)

    def get_default_run_id(self) -> str | None:
        """Return an id that a replay gives the run again."""
        return f"{step().idempotency_key}:{count_in_attempt('run id')}" if can_run_nodes() else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        """Return an id that a replay gives the conversation again."""
        return durable.conversation_id_from_run_id(run_id) if can_run_nodes() else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        """Record when a run began, so that a replay does not start its `timeout=` afresh."""

        async def now() -> int:
            return step().started_at

        if not can_run_nodes():
            return None
        started_at = await ClosureCall(f"{self.name}.start_time", now, count_in_attempt("start time"))
        return datetime.fromtimestamp(started_at / 1000, UTC)

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        """Record the prompt, and make the steps that follow belong to this run."""
        if not can_run_nodes():
            refuse_actions_outside_a_run(tool.function for tool in _function_tools(self.agent))
            return await handler()
        token = _run.set(run := await AgentRun.begin(self.name, _prompts_of(ctx), ctx.deps))
        try:
            # Messages get the same times in a replay, so they can be given to an action.
            with override_now_utc(lambda: datetime.fromtimestamp(run.now, UTC)):
                return await super().wrap_run(ctx, handler=handler)
        finally:
            _run.reset(token)

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, call: m.ToolCallPart, **rest: Any
    ) -> Any:
        """Let the steps of a tool call show the arguments that the model sent."""
        token = _tool_call.set((_run.get(), call) if can_run_nodes() else None)
        try:
            return await super().wrap_tool_execute(ctx, call=call, **rest)
        finally:
            _tool_call.reset(token)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Ask about each call that needs approval and that no other capability has decided."""
        if not (self._ask and requests.approvals and can_run_nodes()):
            return None
        run, calls = _run.get(), requests.approvals
        answers = await asyncio.gather(
            *(
                run.is_approved(self._ask, self.name, call.tool_name, call.args_as_dict(), call.tool_call_id)
                for call in calls
            )
        )
        return requests.build_results(
            approvals={call.tool_call_id: answer for call, answer in zip(calls, answers, strict=True)}
        )

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT] | None:
        """Swap in the recording toolsets, and refuse one that cannot be recorded."""
        wrapped = super().get_wrapper_toolset(toolset)
        if can_run_nodes():
            (wrapped or toolset).visit_and_replace(_refuse_unrecorded)
        return wrapped

    async def durable_sleep(self, seconds: float) -> None:
        """Wait on a timer that lets the run park."""
        await _run.get().step("sleep", lambda: sleep(max(seconds, 0)))

    def external_event_waiter(self) -> durable.ExternalEventWaiter:
        """Return what parks the run until an event arrives."""
        return _Waiter()

    async def _patched(self, patch_id: str) -> bool:
        """pydantic-ai asks this where a new version of its own takes other steps than an older one."""
        return await patched(patch_id) if can_run_nodes() else True


class _QuietReplay(AbstractCapability[Any]):
    """Keeps pydantic-ai from reporting again the spans and the usage of work that is only replayed."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        with durable.replay_scope() if can_run_nodes() else nullcontext():
            return await handler()


@dataclass
class _Backend(durable.DurableOperationBackend[dict[str, Any]]):
    agent: str
    retry: RetryPolicy | None
    has_handler: bool

    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> "_Operation":
        return _Operation(self, operation)

    def config_for_tool(self, operation: object, *, tool: object, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> tuple[()]:
        return ()

    def execution_attempt(self) -> int:
        return step().attempt


@dataclass
class _Operation(durable.BoundDurableOperation[Any, Any, Any]):
    """Makes a step of each call of one of pydantic-ai's operations."""

    backend: _Backend
    declared: durable.DurableOperation[Any, Any, Any]

    @property
    def operation(self) -> durable.DurableOperation[Any, Any, Any]:
        return self.declared

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        role, has_run = self.declared.config_role, False
        if role == "event" and not self.backend.has_handler:
            return None

        async def work() -> object:
            nonlocal has_run
            has_run = True
            with durable.durable_unit_scope(), override_now_utc(partial(datetime.now, UTC)):
                return self.declared.result_codec.dump(await self.declared.handler(params))

        try:
            return self.declared.result_codec.load(await self._record(work, params))
        finally:
            durable.record_durable_unit(executed=has_run)

    async def _record(self, work: Callable[[], Awaitable[object]], params: Any) -> object:
        name, ctx = self._name(params), getattr(params, "ctx", None) or params.run_context
        run = _run.get(None)
        if run is None or run.agent != self.backend.agent:  # Tools are listed while a run is being set up.
            run = AgentRun(self.backend.agent, f"setup {count_in_attempt('setup')}")
        if self.declared.config_role == "model":
            retry = None if _handles_model_errors(ctx) else self.backend.retry
            wait_asked_by = partial(durable.model_error_retry_after, maximum=float("inf"))
            return await run.request(name, work, retry, wait_asked_by)
        owner, call = _tool_call.get() or (None, None)
        about = (
            call.args_as_dict() if call and owner is run and call.tool_call_id == ctx.tool_call_id else None
        )
        # A tool may pass the usage on to another agent.
        objects = {"deps": ctx.deps, "usage": ctx.usage}
        return await run.step_with_state(name, work, objects, about=about, call=ctx.tool_call_id or "")

    def _name(self, params: Any) -> str:
        match self.declared.operation_id:
            case durable.ModelRequestId():  # A run goes on if its agent has since been given another model.
                return "model"
            case durable.ToolsetCallToolId():
                return f"tool.{params.name}"
            case durable.ToolsetValidateToolArgumentsId():
                return f"validate.{params.name}"
            case other:
                return durable.JournalOperationNamer("").operation_name(other).lstrip("_").replace("__", ".")


class _Waiter(durable.ExternalEventWaiter):
    """Makes a deferred of each event that `wait_for_external_event` waits for."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[Any]], timeout: timedelta | None
    ) -> Any:
        async def ask_and_wait() -> object:
            event: Deferred[Any] = Deferred(f"{name}-{step().idempotency_key}")
            answer = await ClosureCall(f"{name}.ask", partial(ask, await event.token()))
            return await event.wait(timeout=timeout) if answer is None else answer

        call = _tool_call.get()
        try:
            return await _run.get().step(
                f"event.{name}", ask_and_wait, call=call[1].tool_call_id if call else ""
            )
        except WaitTimeout:
            raise durable.ExternalEventError(f"nothing arrived for {name} within {timeout}") from None


async def resolve_external_event(engine: Engine, token: str, payload: object) -> bool:
    """End the wait that handed out a token, from any process. Return false if it had ended already."""
    return await Deferred[Any](Token.parse(token).name).asucceed(engine, token, to_jsonable_python(payload))


async def fail_external_event(engine: Engine, token: str, reason: str) -> bool:
    """Like `resolve_external_event`, but the wait raises `ExternalEventError`."""
    return await Deferred[Any](Token.parse(token).name).afail(
        engine, token, durable.ExternalEventError(reason)
    )


def _prompts_of(ctx: RunContext[Any]) -> object:
    """Return the prompt and earlier texts, without the times and instructions that vary by replay."""
    earlier = [part for message in ctx.messages for part in message.parts]
    said = [part.content for part in earlier if isinstance(part, m.UserPromptPart | m.TextPart)]
    return to_jsonable_python([ctx.prompt, *said] if said else ctx.prompt, bytes_mode="base64")


def _function_tools(agent: AbstractAgent[Any, Any] | None) -> list[Tool[Any]]:
    leaves: list[AbstractToolset[Any]] = []
    for toolset in agent.toolsets if agent else ():
        toolset.apply(leaves.append)
    return [tool for leaf in leaves if isinstance(leaf, FunctionToolset) for tool in leaf.tools.values()]


def _refuse_unrecorded(toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
    is_empty = isinstance(toolset, FunctionToolset) and not toolset.tools
    is_own = type(toolset).__module__.startswith("pydantic_ai.")
    if is_empty or is_own or isinstance(toolset, ExternalToolset):
        return toolset
    raise exceptions.UserError(
        f"pydantic-ai cannot record the calls of {type(toolset).__name__}, so each replay would repeat them: "
        "give the agent `DynamicToolset(lambda ctx: toolset, id=...)` in its place"
    )


def _handles_model_errors(ctx: RunContext[Any] | None) -> bool:
    found: list[AbstractCapability[Any]] = []
    if ctx and ctx.root_capability:
        ctx.root_capability.apply(found.append)
    return any(isinstance(each, ModelFallback | RetryOnModelErrors) for each in found)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(_is_transient, error.exceptions))
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return False
    if isinstance(error, exceptions.ModelHTTPError):
        return is_transient_status(error.status_code)
    return isinstance(
        error,
        exceptions.ModelRateLimitError
        | exceptions.ModelUnavailableError
        | exceptions.ModelServerError
        | exceptions.ModelConnectionError,
    )


async def _write_text(
    stream: str,
    handler: EventStreamHandler[Any],
    ctx: RunContext[Any],
    events: AsyncIterable[m.AgentStreamEvent],
) -> None:
    async def written() -> AsyncIterator[m.AgentStreamEvent]:
        async for event in events:
            match event:
                case (
                    m.PartStartEvent(part=m.TextPart(content=text))
                    | m.PartDeltaEvent(delta=m.TextPartDelta(content_delta=text))
                ) if text and can_run_nodes():
                    step().stream(stream).write(text)
            yield event

    passing = written()
    await handler(ctx, passing)
    await _drain(ctx, passing)  # The handler need not have read them all.
    if can_run_nodes() and step().stream(stream).is_stale:  # Only an earlier attempt's reply had text.
        step().stream(stream).write("")


async def _drain(ctx: RunContext[Any], events: AsyncIterable[m.AgentStreamEvent]) -> None:
    async for _ in events:
        pass
