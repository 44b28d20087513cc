"""The locks that we hold through each transaction, in case SQLite has lost its own. See `open_files`."""

import threading
import time
from collections.abc import Callable
from functools import partial

from journal.common.durations import backoff
from journal.common.forks import PrivateFile
from journal.errors import LockTimeout
from journal.stores.sqlite import layout, ranges
from journal.stores.sqlite.layout import read_index

_FIRST_PAUSE_SECONDS = 0.0001
_LONGEST_PAUSE_SECONDS = 0.01
_SHORTEST_WAIT_SECONDS = 1


class WriteLock:
    """Admits one writer, among all threads and processes. It also covers the checkpoint after a commit."""

    def __init__(self, database: PrivateFile) -> None:
        self._database = database
        self._thread_lock = threading.Lock()
        self._try_lock = partial(ranges.lock, database, layout.WRITING, exclusive=True)

    def acquire(self, timeout: float) -> bool:
        """Return false if `timeout` seconds pass first."""
        deadline = time.monotonic() + timeout
        if not self._thread_lock.acquire(timeout=max(0, min(timeout, threading.TIMEOUT_MAX))):
            return False
        is_ours = False
        try:
            is_ours = _poll(self._try_lock, deadline)
        finally:
            if not is_ours:
                self._thread_lock.release()
        return is_ours

    def release(self) -> None:
        ranges.unlock(self._database, layout.WRITING)
        self._thread_lock.release()


class SnapshotLock:
    """One of SQLite's read marks, held while any thread reads, so that no checkpoint passes a snapshot."""

    def __init__(self, path: str, index: PrivateFile) -> None:
        self._path = path
        self._index = index
        self._mutex = threading.RLock()  # The garbage collector may end an abandoned read at any point.
        self._readers = 0

    def acquire(self, timeout: float) -> None:
        """Call this before the snapshot opens."""
        with self._mutex:
            # A mark is never later than the last commit, so it protects every later snapshot too.
            if not self._readers and not self._try_lock():
                wait_for(self._try_lock, timeout, self._path)
            self._readers += 1

    def release(self) -> None:
        with self._mutex:
            self._readers -= 1
            if not self._readers:
                ranges.unlock(self._index, layout.BOTH_READ_MARKS)

    def _try_lock(self) -> bool:
        # As SQLite does, prefer mark 0 when the log holds nothing new: that lets the log start again.
        index = read_index(self._index)
        if index.frames > index.copied and ranges.lock(self._index, layout.READ_MARK_1):
            if read_index(self._index).read_mark != layout.UNUSED_MARK:
                return True
            ranges.unlock(self._index, layout.READ_MARK_1)
        return ranges.lock(self._index, layout.READ_MARK_0)


def wait_for(try_lock: Callable[[], bool], timeout: float, path: object) -> None:
    """Wait for another process to close or checkpoint. That is brief, so even a timeout of 0 waits."""
    if not _poll(try_lock, time.monotonic() + max(timeout, _SHORTEST_WAIT_SECONDS)):
        raise LockTimeout(f"another program holds SQLite's lock on {path}: end its transaction")


def _poll(try_lock: Callable[[], bool], deadline: float) -> bool:
    attempt = 0
    while not try_lock():
        if time.monotonic() >= deadline:
            return False
        attempt += 1
        time.sleep(backoff(_FIRST_PAUSE_SECONDS, attempt, longest=_LONGEST_PAUSE_SECONDS))
    return True
