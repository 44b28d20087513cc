"""What Claude Code and Codex tell a hook, and what can be read from that."""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, BinaryIO

import msgspec

from square.delivery.tool_calls import ToolCall
from square.environment import codex_home

_MAX_INPUT_BYTES = 32 << 20
"""An event holds a tool's whole result."""


class _ToolUse(msgspec.Struct, frozen=True, kw_only=True):
    tool_name: str = ""
    tool_input: Any = None
    tool_response: Any = None


class HookEvent(_ToolUse, frozen=True, kw_only=True):
    """What is used of a hook's input."""

    session_id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    hook_event_name: str
    cwd: str = "."
    source: Any = None
    """Why a session starts."""
    reason: Any = None
    """Why a session ends."""
    prompt: str | None = None
    prompt_id: str | None = None
    turn_id: str | None = None
    tool_calls: tuple[_ToolUse, ...] = ()
    kind: Any = None
    """What a request to the model is for."""
    status: Any = None
    """How that request went."""
    stop_hook_active: bool = False
    """Whether a Stop hook has already kept this turn going."""
    agent_id: str | None = None
    """Set inside a subagent."""

    @property
    def turn(self) -> str:
        """The host's id for the turn, if it gives one."""
        return self.prompt_id or self.turn_id or ""

    @property
    def calls(self) -> list[ToolCall]:
        """The calls of tools that it reports."""
        found = []
        for use in (use for use in (self, *self.tool_calls) if use.tool_name):
            given = use.tool_input if isinstance(use.tool_input, dict) else {}
            found.append(
                ToolCall(use.tool_name, str(given.get("command", "")), bool(given.get("run_in_background")))
            )
        return found

    @property
    def tool_output(self) -> str:
        """All that those tools returned."""
        return str([use.tool_response for use in (self, *self.tool_calls)])


def read_event(request: BinaryIO) -> HookEvent:
    """Read a hook's input."""
    # Unlike msgspec, json takes the lone surrogates that a tool's result may hold.
    return msgspec.convert(json.loads(request.read(_MAX_INPUT_BYTES)), HookEvent)


def terminal_of(channel: str, event: HookEvent, environment: Mapping[str, str]) -> str:
    """Return what stays the same for a host's process when its conversation is cleared."""
    if channel == "claude-code":
        return environment.get("CLAUDE_PID", "")
    return f"{codex_server(environment) or ''} {event.cwd}"


def codex_server(environment: Mapping[str, str]) -> int | None:
    """Return the process id of Codex's shared server, if that runs this hook."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (
            json.loads((codex_home(environment) / "app-server-daemon/daemon.pid").read_bytes())["pid"]
            == os.getppid()
        ):
            return os.getppid()
    return None


def created_at(event: HookEvent) -> int | None:
    """Return when a Codex thread was made, which its id holds. Its first hook may run much later."""
    with suppress(ValueError):
        if (id := uuid.UUID(event.session_id)).version == 7:
            return id.int >> 80
    return None
