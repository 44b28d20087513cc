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


class _Ticket:
    """The two files, open. A `flock` belongs to an open file, so each contender needs its own."""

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
        self._ticket: _Ticket | None = None

    def acquire(self, timeout: float) -> bool:
        """Wait for our turn, and return false if `timeout` seconds pass first."""
        try:
            if self._ticket is None or not self._ticket.write.is_open:
                self._ticket = _Ticket(self._folder)
            self._ticket.take(fcntl.LOCK_NB)
        except BlockingIOError:
            return timeout > 0 and self._wait(timeout)
        except OSError:
            self.close()  # No folder, or no `flock` on this file system: SQLite's lock will do.
        return True

    def release(self) -> None:
        if self._ticket is not None and self._ticket.write.is_open:
            fcntl.flock(self._ticket.write.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._ticket is not None:
            self._ticket.close()
            self._ticket = None

    def _wait(self, timeout: float) -> bool:
        # `flock` has no deadline, so a thread does the waiting. If we give up, it keeps the ticket,
        # and closes it when its turn comes.
        ticket, self._ticket = self._ticket, None
        assert ticket is not None
        taken = threading.Event()
        first_to_decide = threading.Lock()

        def stand_in_line() -> None:
            with suppress(OSError):
                ticket.take(0)
            if first_to_decide.acquire(blocking=False):
                taken.set()
            else:
                ticket.close()

        threading.Thread(target=stand_in_line, name="journal-queue", daemon=True).start()
        try:
            taken.wait(timeout)
        except BaseException:
            if not first_to_decide.acquire(blocking=False):
                ticket.close()
            raise
        if first_to_decide.acquire(blocking=False):
            return False
        self._ticket = ticket
        return True
