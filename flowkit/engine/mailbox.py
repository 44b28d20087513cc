"""How threads hand work to the loop.

`call_soon_threadsafe` would do, but it reads its socket twice for each wake, and lets go of the
interpreter's lock each time. That doubles the time that a synchronous step spends changing threads.
"""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable


class Mailbox:
    """Any thread may `post`. Only the loop's own may make or close one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._posted: deque[Callable[[], object]] = deque()
        self._closing = threading.Lock()
        self._heard, self._knock = os.pipe()
        self._close_pipe = weakref.finalize(self, _close, self._heard, self._knock)
        self._close_pipe.atexit = False  # Threads may still be at work then.
        os.set_blocking(self._heard, False)
        loop.add_reader(self._heard, self._deliver)

    def post(self, callback: Callable[[], object]) -> None:
        """Have the loop call back. Raises `RuntimeError` if the loop has closed."""
        with self._closing:  # Or the descriptor might be another file's by the time we write.
            if self._close_pipe.alive and not self._loop.is_closed():
                self._posted.append(callback)
                os.write(self._knock, b"!")
            else:
                self._loop.call_soon_threadsafe(callback)

    def close(self) -> None:
        with self._closing:
            if self._close_pipe.alive:
                self._loop.remove_reader(self._heard)
                self._close_pipe()
        while self._posted:
            self._loop.call_soon(self._posted.popleft())

    def _deliver(self) -> None:
        try:
            os.read(self._heard, 4096)
        except BlockingIOError:  # A turn of the loop that was interrupted has left this call queued twice.
            return
        while self._posted:
            self._posted.popleft()()


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
