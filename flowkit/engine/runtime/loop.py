"""Where an engine's loop runs: on its caller's, or in a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from traceback import walk_tb
from typing import Any, TypeVar

from flowkit.errors import Refused

T = TypeVar("T")


class EngineLoop:
    """A loop, and the two ways to reach it from wherever the caller is.

    A loop of our own outlives `sys.exit` in a task or a callback. `on_exit` is called in that one's context.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop | None, on_exit: Callable[[BaseException], None]
    ) -> None:
        self._on_exit = on_exit
        self._is_closing = False
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self.loop = loop or asyncio.new_event_loop()
        if loop is None:
            self._thread = threading.Thread(target=self._run, name="flowkit", daemon=True)
            self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and block until it has ended."""
        self._refuse_fork(work)
        if self._is_current():
            work.close()
            self.refuse_to_block()
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def acall(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Like `call`, for a task that awaits it at once."""
        self._refuse_fork(work)
        if self._is_current():
            return work
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def may_block(self) -> bool:
        """Return whether `call` would take this caller's work."""
        return os.getpid() == self._pid and not self._is_current()

    def refuse_to_block(self) -> None:
        """Raise if the caller is on the loop."""
        if self._is_current():
            raise Refused(
                "would_block", "this would block the engine's own loop: await its twin, such as `arun`"
            )

    def close(self) -> None:
        if self._thread is not None:
            self.call(_end_other_tasks())
            self._is_closing = True
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()

    def _run(self) -> None:
        while not self._is_closing:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                for frame, _ in walk_tb(error.__traceback__):
                    if isinstance(handle := frame.f_locals.get("self"), asyncio.Handle):
                        # `get_context` is new in Python 3.12.
                        handle._context.run(self._on_exit, error)  # type: ignore[attr-defined]  # noqa: SLF001
                        break

    def _refuse_fork(self, work: Coroutine[Any, Any, T]) -> None:
        if os.getpid() != self._pid:
            work.close()
            raise Refused("forked", "an engine does not survive a fork: open another in this process")

    def _is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False


async def _end_other_tasks() -> None:
    """Cancel what actions have left running on a loop that is ours."""
    await asyncio.sleep(0)
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
    await asyncio.get_running_loop().shutdown_asyncgens()
