"""A session of the OpenAI Agents SDK, whose reads and writes are steps.

A replay must neither add a turn's items again, nor read those that were added since. But a session that the
action makes in memory is empty in each replay, and must be filled again. So a write records how the session
ended before it, and a replay repeats the write if it still ends that way.
"""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

import agents

from flowkit.integrations.agent_runs import AgentRun, digest_of
from flowkit.integrations.shared_state import from_data, to_data

_WRITES = ("add_items", "pop_item", "clear_session")
_ITEMS_COMPARED = 8


class RecordedSession:
    """It has the public methods of the session that it stands for, with their own signatures."""

    def __init__(self, session: agents.Session, run: Callable[[], Awaitable[AgentRun]]) -> None:
        self._session = session
        self._run = run
        self.session_settings = getattr(session, "session_settings", None)
        for name in ("get_items", *_WRITES, "run_compaction"):
            if hasattr(session, name):
                setattr(self, name, self._recorded(name, getattr(session, name)))

    @property
    def session_id(self) -> str:
        return self._session.session_id

    def _recorded(self, name: str, method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[Any]]:
        @wraps(method)
        async def call(*arguments: Any, **named: Any) -> object:
            scope = {"wrapper": named["wrapper"]} if "wrapper" in named else {}
            has_run = False

            async def last(count: int) -> str:
                return digest_of(await self._session.get_items(count, **scope))

            async def work() -> object:
                nonlocal has_run
                has_run = True
                before = await last(_ITEMS_COMPARED) if name in _WRITES else None
                items = name == "add_items" and (arguments[0] if arguments else named["items"])
                was_added = items and await last(len(items)) == digest_of(items)  # Just before a crash.
                return [before, to_data(None if was_added else await method(*arguments, **named))]

            before, result = await (await self._run()).step(f"session.{name}", work)
            if before and not has_run and before == await last(_ITEMS_COMPARED):
                await method(*arguments, **named)
            return from_data(result)

        return call
