"""How threads hand work to the loop.

`call_soon_threadsafe` would do, but it reads its socket twice for each wake, and lets go of the
interpreter's lock each time. That doubles the time that a synchronous step spends changing threads.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Mailbox:
    """Any thread may `post`. Only the loop's own may make or close one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._posted: deque[Callable[[], object]] = deque()
        self._closed = False
        self._closing = threading.Lock()
        self._heard, self._knock = os.pipe()
        loop.add_reader(self._heard, self._deliver)

    def post(self, callback: Callable[[], object]) -> None:
        """Have the loop call back, unless it has closed."""
        with self._closing:  # Or the descriptor might be another file's by the time we write.
            if self._closed:
                with suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(callback)
            else:
                self._posted.append(callback)
                os.write(self._knock, b"!")

    def close(self) -> None:
        with self._closing:
            self._closed = True
        self._loop.remove_reader(self._heard)
        os.close(self._heard)
        os.close(self._knock)
        while self._posted:
            self._loop.call_soon(self._posted.popleft())

    def _deliver(self) -> None:
        os.read(self._heard, 4096)
        while self._posted:
            self._posted.popleft()()
