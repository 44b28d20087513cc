"""The tasks that an action's code starts. asyncio leaves two things about them to memory addresses.

`asyncio.wait` returns sets of tasks, and `as_completed` starts its coroutines from a set. A replay must
find the first in the same order, and must start the second in the same order, in case they share a lock.
"""

import asyncio
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from flowkit.definition.identity import digest
from flowkit.engine.steps.callers import Callers, describe_coroutine

_AT_WORK_MODULES = (
    *("asyncio.base_events", "asyncio.base_subprocess", "asyncio.selector_events", "asyncio.streams"),
    *("asyncio.subprocess", "asyncio.threads", "anyio.to_thread", "aiohttp.client", "httpcore."),
)
"""A coroutine of these waits for a thread, a socket or a process, and so will go on by itself."""


class _Task(asyncio.Task[Any]):
    """A task whose hash is the same in every run of the code."""

    def __init__(self, coro: Any, hash: int, **options: Any) -> None:
        self._hash = hash
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self._hash


_Task.__name__ = "Task"  # It is shown in warnings.


class CodeTasks:
    """The tasks of one run of the code, whose own is `main`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callers: Callers, main: "asyncio.Task[Any]") -> None:
        self._loop = loop
        self._callers = callers
        self._tasks = weakref.WeakSet([main])
        self._counts: Counter[str] = Counter()
        self._in_line: list[tuple[str, asyncio.Future[None]]] = []

    def start(self, create: Callable[..., Any], coroutine: Any, options: dict[str, Any]) -> object:
        with self._callers.starting_task(asyncio.current_task(self._loop), coroutine) as place:
            self._counts[name := digest(place.caller.lineage, place.arguments, place.after)] += 1
            if _is_called_by_as_completed():
                coroutine = self._in_turn(coroutine, self._join_line(describe_coroutine(coroutine)))
            if self._loop.get_task_factory() is None:
                hash = int(digest(name, self._counts[name], size=7), 16)
                task = _Task(
                    coroutine, hash, loop=self._loop, **{k: v for k, v in options.items() if v is not None}
                )
            else:
                task = create(coroutine, **options)
        self._tasks.add(task)
        return task

    def count_at_work(self) -> int:
        """Return how many tasks wait for something that is neither a step nor another task."""
        return sum(
            any(module.startswith(_AT_WORK_MODULES) for module in _modules_awaiting(task.get_coro()))
            for task in self._tasks
            if not task.done()
        )

    def _join_line(self, name: str) -> "asyncio.Future[None]":
        if not self._in_line:
            self._loop.call_soon(self._let_go)
        self._in_line.append((name, turn := self._loop.create_future()))
        return turn

    def _let_go(self) -> None:
        line, self._in_line = sorted(self._in_line, key=lambda each: each[0]), []
        for _, turn in line:
            self._loop.call_soon(_begin, turn)  # By then every one of them is waiting.

    async def _in_turn(self, coroutine: Any, turn: "asyncio.Future[None]") -> object:
        try:
            await turn
            return await coroutine
        finally:
            coroutine.close()


def _begin(turn: "asyncio.Future[None]") -> None:
    if not turn.done():
        turn.set_result(None)


def _is_called_by_as_completed() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(("flowkit.", "asyncio.tasks")):
        if module == "asyncio.tasks" and frame.f_code.co_qualname.startswith(
            ("as_completed", "_AsCompleted")
        ):
            return True
        frame = frame.f_back
    return False


def _modules_awaiting(coroutine: Any) -> Iterator[str]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame.f_globals.get("__name__", "")
        coroutine = coroutine.cr_await
