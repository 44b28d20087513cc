"""A pseudo-terminal for a program to write to."""

import os
import pty
from contextlib import contextmanager, suppress


class Screen:
    """Give `device` to a program as one of its streams, and then read what it has shown."""

    def __init__(self, ours, device):
        self.device = device
        self._ours = ours
        self._seen = b""

    def until(self, text):
        """Return all that was shown, once it holds a text."""
        self.device.close()
        while text.encode() not in self._seen:
            self.more()
        return self._seen.decode(errors="replace")

    def more(self):
        """Return all that was shown, once that has grown."""
        more = self._ours.read(4096)
        assert more, self._seen
        self._seen += more
        return self._seen.decode(errors="replace")

    def rest(self):
        """Return all that was shown, once the program has ended."""
        self.device.close()
        with suppress(OSError):  # Linux reports the end as an error.
            while more := self._ours.read(4096):
                self._seen += more
        return self._seen.decode()


@contextmanager
def terminal():
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as reading, os.fdopen(theirs, "wb") as device:
        yield Screen(reading, device)
