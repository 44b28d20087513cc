"""Growing the write-ahead log ahead of the commits that will fill it.

A commit that lengthens the log must also sync the file's new size, which on ext4 takes half as long
again. The log starts empty whenever nobody has had the journal open, so a program's first few hundred
commits would all pay that. SQLite takes zeros after its last frame for the end of the log, and
appending can harm no frame.
"""

import os
from contextlib import suppress
from pathlib import Path

_WRITES_PER_CHUNK = 16
_CHUNK_BYTES = 512 << 10
_FULL_LENGTH = 4 << 20
"""About the length at which the log is checkpointed, and starts again from its beginning."""


class WalPreallocator:
    """Appends zeros to the log every few writes, so a program that writes little never pays for it."""

    def __init__(self, journal: Path) -> None:
        self._log = f"{journal}-wal"
        self._writes = 0

    def before_write(self) -> None:
        self._writes += 1
        if self._writes % _WRITES_PER_CHUNK == 0:
            with suppress(OSError):  # There is no log, or no room. The commit will say if that matters.
                self._lengthen()

    def _lengthen(self) -> None:
        descriptor = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        try:
            if os.lseek(descriptor, 0, os.SEEK_END) < _FULL_LENGTH:  # `Wal.check_names` says why not `stat`.
                os.write(descriptor, bytes(_CHUNK_BYTES))
        finally:
            os.close(descriptor)
