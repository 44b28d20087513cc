"""Waiting on file descriptors, and ending another thread's wait."""

import os
import select
import threading
from collections.abc import Iterable
from contextlib import suppress


class SelfPipe:
    """A pipe that `ring` makes readable. Any thread may call that, even after the pipe is closed."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._lock = threading.Lock()  # Or a ring might go to another file that has got the descriptor.
        self._closed = False

    def ring(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if not self._closed:
                os.write(self._writing, b"!")

    def arm(self) -> list[int]:
        """Forget earlier rings, and return the descriptor to wait on."""
        with suppress(BlockingIOError):
            os.read(self._reading, 1 << 16)
        return [self._reading]

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                os.close(self._reading)
                os.close(self._writing)


def wait_until_readable(descriptors: Iterable[int], seconds: float | None) -> None:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    poll.poll(None if seconds is None else seconds * 1000)
