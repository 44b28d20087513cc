"""One time limit for a whole HTTP call.

httpx's own timeouts each bound one read or write, so a server that sends a byte now and then can hold
a call for ever. At the deadline an async call is cancelled, and a blocking call has its socket shut
down by a timer.
"""

import asyncio
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx


class Deadline:
    """The end of one call's time, which is the longest part of its timeout. No read timeout means no end."""

    def __init__(self, timeout: httpx.Timeout) -> None:
        parts = [part for part in timeout.as_dict().values() if part is not None]
        self._seconds = None if timeout.read is None else max(parts)
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._expired = False
        self.connecting = True
        """Decides whether running out of time is a `ConnectTimeout` or a `ReadTimeout`."""

    def remaining(self) -> float | None:
        """Return the seconds that are left, or None if there is no limit. Raises TimeoutError at the end."""
        if self._seconds is None:
            return None
        left = self._started + self._seconds - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return min(left, threading.TIMEOUT_MAX)

    @contextmanager
    def enforced(self, request: httpx.Request) -> Iterator[None]:
        """Bound a blocking call, whose transport must pass each new socket to `watch`."""
        with self._reported(request):
            left = self.remaining()
            timer = threading.Timer(left or 0, self._expire)
            if left is not None:
                timer.start()
            try:
                yield
            finally:
                timer.cancel()
                self.watch(None)
            if self._expired:  # A body of unstated length looks complete when its socket is shut down.
                raise TimeoutError

    @asynccontextmanager
    async def aenforced(self, request: httpx.Request) -> AsyncIterator[None]:
        """Bound an async call."""
        with self._reported(request):
            async with asyncio.timeout(self.remaining()):
                yield

    def watch(self, connection: socket.socket | None) -> None:
        """Shut this socket down at the deadline, in place of the previous one."""
        with self._lock:
            if self._socket:
                self._socket.close()
            # A duplicate, because starting TLS detaches the original from its descriptor.
            self._socket = connection.dup() if connection else None
        if self._expired:
            self._expire()

    def _expire(self) -> None:
        with self._lock, suppress(OSError):
            self._expired = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _reported(self, request: httpx.Request) -> Iterator[None]:
        """Turn whatever the end of the time caused into one of httpx's timeouts."""
        try:
            yield
        except (TimeoutError, httpx.RequestError) as error:
            # An event loop's timers may fire a millisecond early.
            if self._seconds is None or time.monotonic() - self._started < self._seconds - 0.005:
                raise
            kind = httpx.ConnectTimeout if self.connecting else httpx.ReadTimeout
            message = f"the request did not finish within {self._seconds:g} s: pass a longer timeout="
            raise kind(message, request=request) from error
