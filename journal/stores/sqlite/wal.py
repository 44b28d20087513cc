"""The write-ahead log that this process has open, and the checks that a commit into it will be found again.

SQLite goes on writing through its descriptors whatever becomes of the files' names, and trusts that
nobody else writes to them. So around each commit we check both.

A copy of the database file alone looks whole, and lacks the commits that were still in the log. To
make that show, the file gets one spare page of zeros for as long as the log holds anything that it
does not. SQLite ignores the page, and cuts it off at the end of any complete checkpoint.
"""

import os
from contextlib import ExitStack, suppress
from typing import NamedTuple
from zlib import crc32

from journal.common.forks import PrivateFile
from journal.common.journal_files import Header
from journal.stores.sqlite import layout, ranges
from journal.stores.sqlite.layout import WalIndex
from journal.stores.sqlite.ranges import Range

_COMPARED_BYTES = 64 << 10
"""The start of the file has the journal's head and leases, so no two states of it agree there."""


class _Seen(NamedTuple):
    """The database file, as it was at the last look."""

    size: int
    modified: int
    checkpoint: tuple[bytes, int, int] | None
    header: Header
    checksum: int


class Wal:
    """The log and its index, beside one database file. Make it once a connection has opened both."""

    def __init__(self, path: str, database: PrivateFile) -> None:
        self._database = database
        with ExitStack() as opened:
            self._log = PrivateFile(f"{path}-wal", os.O_RDONLY)
            opened.callback(self._log.close)
            self._index = PrivateFile(f"{path}-shm", os.O_RDONLY)
            opened.pop_all()
        files = {path: database, f"{path}-wal": self._log, f"{path}-shm": self._index}
        self._inodes = {name: os.fstat(file.descriptor).st_ino for name, file in files.items()}
        self._signature = Range(layout.SIGNATURES.start + crc32(repr([*self._inodes.values()]).encode()))
        # A reader who may not write the index does not use it, and must not vouch for it either.
        if ranges.is_locked(self._index, layout.INDEX_IN_USE):
            ranges.lock(self._index, layout.INDEX_IN_USE)
        ranges.lock(database, layout.SHARED)
        for file in (database, self._index):
            ranges.lock(file, self._signature)
        self._seen = self._look(index := self.index())
        is_empty = not index.frames and self.index() == index
        self.was_lost = is_empty and self._seen.size > self._seen.header.length
        """Whether the database file was parted from an earlier log, which held commits."""

    def index(self) -> WalIndex:
        return WalIndex.read(self._index)

    def is_disputed(self) -> bool:
        """Return whether someone has one of these files open along with other files than we have."""
        first, count = layout.SIGNATURES
        ours = self._signature.start
        others = (Range(first - 1, ours - first + 1), Range(ours + 1, first + count - ours))
        return any(ranges.is_locked(file, each) for file in (self._database, self._index) for each in others)

    def displaced_file(self) -> str | None:
        """Return a name that no longer leads to the file that we have open."""
        return next((name for name, inode in self._inodes.items() if inode_at(name) != inode), None)

    def overwritten_file(self) -> str | None:
        """Return a file that something other than SQLite has written to. Call it as the writer."""
        database, log, _ = self._inodes
        index, before = self.index(), self._seen
        # Another program's checkpoint may empty the log, but it changes the index first.
        if not index.describes(self._log) and self.index() == index:
            return log
        now = self._refreshed(index)
        if now.checksum != before.checksum and now.checkpoint and now.checkpoint == before.checkpoint:
            return database
        self._seen = now
        return None

    def mark_database(self, index: WalIndex) -> None:
        """Give the database file its spare page, if the log is ahead of it. Call it as the writer."""
        self._seen = seen = self._refreshed(index)
        if index.frames > index.copied and seen.size <= seen.header.length and self.may_change_database():
            with suppress(OSError):  # The commit stands, even on a full disk.
                os.write(self._database.descriptor, bytes(seen.header.page_size))

    def may_change_database(self) -> bool:
        return not ranges.is_locked(self._database, layout.READING_WITHOUT_LOG)

    def keep_snapshots(self) -> bool:
        """Keep checkpoints from spoiling any snapshot that opens from now on. False means: try again."""
        # A mark is never later than the last commit, so it protects every later snapshot too.
        # As SQLite does, prefer the first when the log holds nothing new: it lets the log start again.
        index = self.index()
        if index.frames > index.copied and ranges.lock(self._index, layout.READ_MARK_1):
            if self.index().has_read_mark:
                return True
            ranges.unlock(self._index, layout.READ_MARK_1)
        return ranges.lock(self._index, layout.READ_MARK_0)

    def release_snapshots(self) -> None:
        ranges.unlock(self._index, Range(layout.READ_MARK_0.start, 2))

    def let_go(self) -> None:
        """Drop the locks that keep SQLite from folding the log into the database file and removing it."""
        ranges.unlock(self._index, ranges.EVERYTHING)
        ranges.unlock(self._database, self._signature)
        ranges.unlock(self._database, layout.SHARED)

    def close(self) -> None:
        self.let_go()  # Closing is not enough while a child that is being started shares the files.
        self._index.close()
        self._log.close()

    def _refreshed(self, index: WalIndex) -> _Seen:
        status = os.fstat(self._database.descriptor)
        unchanged = (status.st_size, status.st_mtime_ns, index.checkpoint) == self._seen[:3]
        return self._seen if unchanged else self._look(index)

    def _look(self, index: WalIndex) -> _Seen:
        was_quiet = not ranges.is_locked(self._index, layout.CHECKPOINTING)
        status = os.fstat(self._database.descriptor)
        start = os.pread(self._database.descriptor, _COMPARED_BYTES, 0)
        header = Header.parse(start)
        # What was read during a checkpoint proves nothing.
        checkpoint = index.checkpoint if was_quiet and self.index().checkpoint == index.checkpoint else None
        return _Seen(status.st_size, status.st_mtime_ns, checkpoint, header, crc32(start[: header.length]))


def inode_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116 (each commit pays for this)
    except OSError:
        return None
