"""The tasks that an action's code starts. asyncio orders them by memory address in two places.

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
from flowkit.engine.steps.suspended import frames_awaiting

_IO_MODULES = (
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
        self._unstarted: list[tuple[str, asyncio.Future[None]]] = []

    def start(self, create: Callable[..., Any], coroutine: Any, options: dict[str, Any]) -> object:
        with self._callers.starting_task(asyncio.current_task(self._loop), coroutine) as position:
            self._counts[name := digest(position.caller.lineage, position.arguments, position.after)] += 1
            if _is_called_by_as_completed():
                coroutine = self._run_after(coroutine, self._defer_start(describe_coroutine(coroutine)))
            if self._loop.get_task_factory() is None:
                hash = int(digest(name, self._counts[name], size=7), 16)
                task = _Task(
                    coroutine, hash, loop=self._loop, **{k: v for k, v in options.items() if v is not None}
                )
            else:
                task = create(coroutine, **options)
        self._tasks.add(task)
        return task

    def count_waiting_for_io(self) -> int:
        """Return how many tasks wait for something that is neither a step nor another task."""
        return sum(
            any(module.startswith(_IO_MODULES) for module in _modules_awaiting(coroutine))
            for coroutine in self.coroutines()
        )

    def count_asleep(self) -> int:
        return sum(
            any(frame.f_code is asyncio.sleep.__code__ for frame, _ in frames_awaiting(coroutine))
            for coroutine in self.coroutines()
        )

    def coroutines(self) -> list[object]:
        return [task.get_coro() for task in self._tasks if not task.done()]

    def _defer_start(self, name: str) -> "asyncio.Future[None]":
        if not self._unstarted:
            self._loop.call_soon(self._start_in_order)
        self._unstarted.append((name, may_start := self._loop.create_future()))
        return may_start

    def _start_in_order(self) -> None:
        unstarted, self._unstarted = sorted(self._unstarted, key=lambda each: each[0]), []
        for _, may_start in unstarted:
            self._loop.call_soon(_allow_start, may_start)  # By then every one of them is waiting.

    async def _run_after(self, coroutine: Any, may_start: "asyncio.Future[None]") -> object:
        try:
            await may_start
            return await coroutine
        finally:
            coroutine.close()


def _allow_start(may_start: "asyncio.Future[None]") -> None:
    if not may_start.done():
        may_start.set_result(None)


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
    return (frame.f_globals.get("__name__", "") for frame, _ in frames_awaiting(coroutine))
