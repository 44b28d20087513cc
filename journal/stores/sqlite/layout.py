"""What we read of the write-ahead log's index, and the bytes that we lock in SQLite's files.

SQLite's part of this is fixed by https://sqlite.org/fileformat2.html and https://sqlite.org/walformat.html.
"""

import os
import struct
from typing import TypeAlias

import msgspec

from journal.common.forks import PrivateFile
from journal.common.journal_files import page_bytes
from journal.stores.sqlite.ranges import Range

# In the database file. The first is SQLite's own, and the others are ours.
SHARED = Range(0x40000002, 510)
"""Nobody removes the write-ahead log while another holds this."""
IN_USE = Range(1 << 40)
"""Shared by all who have the journal open, and held alone by the last of them while it closes."""
WRITING = Range((1 << 40) + 2)
"""Held alone through each write transaction."""
READING_WITHOUT_LOG = Range((1 << 40) + 4)
"""Shared by readers who need the database file to stay as it is."""
OPENING_LOG = Range((1 << 40) + 6)
"""Held from before SQLite opens the log's index until our own lock is on it, so that nobody clears it."""

# In the log's index, `-shm`. All are SQLite's own.
CHECKPOINTING = Range(121)
READ_MARK_0 = Range(123)
"""While this is held, nothing is copied from the log into the database file."""
READ_MARK_1 = Range(124)
"""While this is held, nothing after `WalIndex.read_mark` is copied, and the log is not started again."""
BOTH_READ_MARKS = Range(123, 2)
INDEX_IN_USE = Range(128)
"""Whoever finds this free takes the index for stale, and clears it."""

# In both.
SIGNATURES = Range(1 << 41, 1 << 32)
"""Each process locks the one byte here that stands for the three files that it has open."""

UNUSED_MARK = 0xFFFFFFFF

Checkpoint: TypeAlias = tuple[bytes, int, int]
"""The log's salt, and how many frames the latest checkpoint has copied and set out to copy."""

_INDEX = struct.Struct("=14xHI4xII8s56xI4xI20xI")
_LOG_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24


class WalIndex(msgspec.Struct, gc=False):
    """The start of the `-shm` file: how far the log goes, and how much of it the database file has."""

    page_size: int
    frames: int
    checksum_1: int
    checksum_2: int
    salt: bytes
    copied: int
    read_mark: int
    copying: int
    """How many frames the latest checkpoint set out to copy."""

    @property
    def checkpoint(self) -> Checkpoint:
        """A value that changes whenever SQLite writes to the database file."""
        return self.salt, self.copied, self.copying

    def describes(self, log: PrivateFile) -> bool:
        """Return whether the log holds the last commit that this index knows of."""
        if not self.frames:
            return True
        ending = self.salt + struct.pack(">II", self.checksum_1, self.checksum_2)
        return os.pread(log.descriptor, _FRAME_HEADER_BYTES, self._last_frame_offset()).endswith(ending)

    def has_lost_last_page(self, log: PrivateFile, database: PrivateFile) -> bool:
        """Return whether the whole log has been copied, and yet the database file lacks its last page."""
        if not 0 < self.frames == self.copied:
            return False
        size = page_bytes(self.page_size)
        frame = os.pread(log.descriptor, _FRAME_HEADER_BYTES + size, self._last_frame_offset())
        number, pages = int.from_bytes(frame[:4]), int.from_bytes(frame[4:8])
        if not 0 < number <= pages:  # A checkpoint leaves out what lies past the database's end.
            return False
        return os.pread(database.descriptor, size, (number - 1) * size) != frame[_FRAME_HEADER_BYTES:]

    def _last_frame_offset(self) -> int:
        return _LOG_HEADER_BYTES + (self.frames - 1) * (_FRAME_HEADER_BYTES + page_bytes(self.page_size))


def read_index(file: PrivateFile) -> WalIndex:
    return WalIndex(*_INDEX.unpack(os.pread(file.descriptor, _INDEX.size, 0).ljust(_INDEX.size, b"\0")))
