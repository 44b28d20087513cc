"""Seeing the tasks and timers that an action's code starts, for which asyncio has no hook.

Three methods of the engine's loop are wrapped. Outside an action's code they do only what they did.

The garbage collector runs finalizers in the middle of anyone's code, and some start a task, as the model
SDKs' clients do. That task is not the code's. To follow it would also set a context variable, and on Python
3.11 that corrupts memory if the collection has interrupted another `set`.
"""

import asyncio
import gc
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Protocol

SLEEP_MODULE = "asyncio.futures"
_TIMER_MODULES = {
    SLEEP_MODULE,
    "asyncio.tasks",
    "asyncio.timeouts",
    "anyio._backends._asyncio",
    "async_timeout",
}
"""Where the callbacks of sleeps and timeouts come from. Other timers are some library's housekeeping."""
_MOST_SEARCHED = 256


class WatchedCode(Protocol):
    """One run of an action's code."""

    loop: asyncio.AbstractEventLoop

    def start_task(
        self, create: Callable[..., Any], coroutine: object, options: dict[str, Any]
    ) -> object: ...
    def set_timer(self, when: float, fire: "partial[object]", context: Context | None) -> object | None: ...


watched_code: ContextVar[WatchedCode | None] = ContextVar("flowkit_code", default=None)


class _Collection(threading.local):
    is_under_way = False

    def note(self, phase: str, _: object) -> None:
        self.is_under_way = phase == "start"


_collection = _Collection()


def watch(loop: Any) -> None:
    """Wrap a loop's methods, once for all the engines that use it."""
    if getattr(loop, "__flowkit_watched__", False):
        return
    if _collection.note not in gc.callbacks:
        gc.callbacks.append(_collection.note)
    call_at, call_later, create_task = loop.call_at, loop.call_later, loop.create_task

    def set_timer(
        schedule: Callable[..., object],
        time: float,
        callback: Any,
        *args: Any,
        context: Context | None = None,
    ) -> object:
        if getattr(callback, "__module__", None) in _TIMER_MODULES and (code := _code_on(loop)):
            when = time if schedule is call_at else loop.time() + time
            if timer := code.set_timer(when, partial(callback, *args), context):
                return timer
        return schedule(time, callback, *args, context=context)

    def start_task(coro: object, **options: Any) -> object:
        if _collection.is_under_way and options.get("context") is None:
            options["context"] = Context()
        code = _code_on(loop)
        return code.start_task(create_task, coro, options) if code else create_task(coro, **options)

    loop.call_at, loop.call_later = partial(set_timer, call_at), partial(set_timer, call_later)
    loop.create_task, loop.__flowkit_watched__ = start_task, True


def has_ready_callbacks(loop: asyncio.AbstractEventLoop, code: object) -> bool:
    """Return whether some task or callback of the code may be about to run. Only asyncio's loops can say."""
    ready = getattr(loop, "_ready", None)
    if ready is None or len(ready) > _MOST_SEARCHED:
        return True
    # `get_context` is new in Python 3.12.
    return any(handle._context.get(watched_code) is code for handle in ready.copy())  # noqa: SLF001


def _code_on(loop: object) -> WatchedCode | None:
    code = watched_code.get()
    return code if code is not None and code.loop is loop and not _collection.is_under_way else None
