"""Reads that may take longer than a page should, such as a run of 100,000 steps or a search of the log.

Each is made in a thread, and a page waits for it only so long. Nearly all finish in time. Otherwise
the page shows the previous result, if any, and says that it is busy, so the browser asks again.
"""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

WAIT_SECONDS = 0.1
_KEPT = 32


class _Job(NamedTuple, Generic[T]):
    stamp: object
    future: Future[T]


@dataclass
class _Slot(Generic[T]):
    finished: _Job[T] | None = None
    begun: _Job[T] | None = None


class BackgroundReads:
    """Keeps the latest result for a few subjects, and runs one read at a time for each."""

    def __init__(self) -> None:
        self._slot_of: Callable[[Hashable], _Slot[Any]] = lru_cache(_KEPT)(lambda subject: _Slot())
        self._threads = ThreadPoolExecutor(_KEPT, "reading")
        self._lock = threading.Lock()

    def get(
        self, subject: Hashable, read: Callable[[], T], stamp: object, deadline: float
    ) -> tuple[T | None, bool]:
        """Return the latest result by a deadline, and whether it was read under this `stamp`."""
        slot: _Slot[T] = self._slot_of(subject)
        while True:
            with self._lock:
                if (job := slot.begun) and job.future.done():
                    slot.begun = None
                    job.future.result()  # A failure is raised once, and not kept.
                    slot.finished = job
                latest = slot.finished
                if latest and latest.stamp == stamp:
                    return latest.future.result(), True
                job = slot.begun = slot.begun or _Job(stamp, self._threads.submit(read))
            if not wait([job.future], deadline - time.monotonic()).done:
                return latest.future.result() if latest else None, False

    def close(self) -> None:
        """Wait for the reads under way, so that the journal can be closed."""
        self._threads.shutdown(cancel_futures=True)
