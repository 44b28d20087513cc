"""A fair queue for writers, outside SQLite.

SQLite's own waiters poll, so a busy writer can starve the rest for seconds. Here a writer takes the
gate, then the write lock, then drops the gate. Whoever holds the gate is next: a writer that has just
finished must pass the gate again, and cannot jump ahead. SQLite's lock is still taken inside, so
safety never depends on these files.
"""

import fcntl
import threading
from contextlib import suppress

from journal.stores.sqlite.folder import Folder


class _LockFiles:
    """The open files of the gate and the write lock. A `flock` belongs to an open file, so none is shared."""

    def __init__(self, folder: Folder) -> None:
        self.gate = folder.open_file("gate")
        try:
            self.write = folder.open_file("write")
        except OSError:
            self.gate.close()
            raise

    def take(self, flags: int) -> None:
        fcntl.flock(self.gate.descriptor, fcntl.LOCK_EX | flags)
        try:
            fcntl.flock(self.write.descriptor, fcntl.LOCK_EX | flags)
        finally:
            fcntl.flock(self.gate.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        self.gate.close()
        self.write.close()


class WriteQueue:
    """One store's place in the queue. The store lets one thread at a time use it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: _LockFiles | None = None

    def acquire(self, timeout: float) -> bool:
        """Wait for our turn, and return false if `timeout` seconds pass first."""
        try:
            if self._files is None or not self._files.write.is_open:
                self._files = _LockFiles(self._folder)
            self._files.take(fcntl.LOCK_NB)
        except BlockingIOError:
            return timeout > 0 and self._wait(timeout)
        except OSError:
            self.close()  # No folder, or no `flock` on this file system: SQLite's lock will do.
        return True

    def release(self) -> None:
        if self._files is not None and self._files.write.is_open:
            fcntl.flock(self._files.write.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._files is not None:
            self._files.close()
            self._files = None

    def _wait(self, timeout: float) -> bool:
        # `flock` has no deadline, so a thread does the waiting. If we give up, it keeps the files,
        # and closes them when its turn comes.
        files, self._files = self._files, None
        assert files is not None
        taken = threading.Event()
        first_to_decide = threading.Lock()

        def wait_in_thread() -> None:
            with suppress(OSError):
                files.take(0)
            if first_to_decide.acquire(blocking=False):
                taken.set()
            else:
                files.close()

        threading.Thread(target=wait_in_thread, name="journal-queue", daemon=True).start()
        try:
            taken.wait(timeout)
        except BaseException:
            if not first_to_decide.acquire(blocking=False):
                files.close()
            raise
        if first_to_decide.acquire(blocking=False):
            return False
        self._files = files
        return True
