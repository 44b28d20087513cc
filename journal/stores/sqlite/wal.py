"""The write-ahead log that this process has open, and the checks that a commit into it will be found again.

SQLite goes on writing through its descriptors whatever becomes of the files' names, and trusts that
nobody else writes to them. So before each commit we check both. Afterwards we check the database file
again, which we may be about to write to.

The start of the database file may change only in a checkpoint. After one, the file must hold the log's
last page, and have the checksum that the writer who made the checkpoint has shared. No check can cover
the checkpoint's own writes, since a program that overwrites the file takes no lock.

A copy of the database file alone looks whole, and lacks the commits that were still in the log. To
make that show, the file gets one spare page of zeros for as long as the log holds anything that it
does not. SQLite ignores the page, and cuts it off at the end of any complete checkpoint.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import apsw

from journal.common.forks import PrivateFile
from journal.common.journal_files import Header
from journal.errors import Displaced
from journal.stores.sqlite import layout, ranges, shared_checksum
from journal.stores.sqlite.folder import Folder
from journal.stores.sqlite.layout import Checkpoint, WalIndex, read_index
from journal.stores.sqlite.ranges import Range
from journal.stores.sqlite.transaction_locks import SnapshotLock

_CHECKPOINT_FRAMES = 1000
_CHECKPOINT_TIMEOUT_MS = 2000
_COMPARED_BYTES = 64 << 10
"""The start of the file has the journal's head and leases, so no two states of it agree there."""


class _Fingerprint(NamedTuple):
    """The database file as it was last read, by which an overwrite is noticed."""

    size: int
    modified: int
    checkpoint: Checkpoint | None
    header: Header
    checksum: int


class Wal:
    """The log and its index, beside one database file. Make it once a connection has opened both."""

    def __init__(self, path: str, database: PrivateFile, *, uses_index: bool) -> None:
        self._path = path
        self._database = database
        with ExitStack() as opened:
            self._log = PrivateFile(f"{path}-wal", os.O_RDONLY)
            opened.callback(self._log.close)
            self._index = PrivateFile(f"{path}-shm", os.O_RDONLY)
            opened.pop_all()
        self.snapshot_lock = SnapshotLock(path, self._index)
        inodes = [os.fstat(file.descriptor).st_ino for file in (database, self._log, self._index)]
        self._inode, self._log_inode, self._index_inode = inodes
        self._signature = Range(layout.SIGNATURES.start + crc32(repr(inodes).encode()))
        # A reader who may not write the index uses it only if others do, and must not vouch for it alone.
        if uses_index or ranges.is_locked(self._index, layout.INDEX_IN_USE):
            ranges.lock(self._index, layout.INDEX_IN_USE)
        ranges.lock(database, layout.SHARED)
        for file in (database, self._index):
            ranges.lock(file, self._signature)
        self._folder = Folder(Path(path), may_create=False)
        self._published: Checkpoint | None = None
        # With no time, so that the first check compares it with what those who came earlier have shared.
        self._known = self._read_fingerprint(index := read_index(self._index))._replace(modified=-1)
        is_empty = not index.frames and read_index(self._index) == index
        self.was_lost = is_empty and self._known.size > self._known.header.length
        """Whether the database file was parted from an earlier log, which held commits."""

    def is_open_with_other_files(self) -> bool:
        """Return whether someone has one of these files open along with other files than we have."""
        first, count = layout.SIGNATURES
        ours = self._signature.start
        others = (Range(first - 1, ours - first + 1), Range(ours + 1, first + count - ours))
        return any(ranges.is_locked(file, each) for file in (self._database, self._index) for each in others)

    def check_names(self) -> os.stat_result:
        """Raise `Displaced` unless each name leads to the file that we have open. Return the database's."""
        status = check_name(self._path, self._inode)
        # Since Linux 6.13, a `stat` of the log has its next write store a new time, which slows that commit.
        if not _is_open_as(self._log, log := f"{self._path}-wal"):
            check_name(log, self._log_inode)
        check_name(f"{self._path}-shm", self._index_inode)
        return status

    def check_contents(self, status: os.stat_result) -> WalIndex:
        """Raise `Displaced` if anything but SQLite has written to the log or to the database file."""
        index, known = read_index(self._index), self._known
        # Another program's checkpoint may empty the log, but it changes the index first.
        if not index.describes(self._log) and read_index(self._index) == index:
            raise _overwritten(f"{self._path}-wal")
        if (status.st_size, status.st_mtime_ns, index.checkpoint) != known[:3]:
            now = self._read_fingerprint(index)
            if now.checkpoint and (
                (now.checkpoint == known.checkpoint and now.checksum != known.checksum)
                or shared_checksum.contradicts(self._folder, now.checkpoint, now.checksum)
                or self._has_lost_last_page(index)
            ):
                raise _overwritten(self._path)
            self._known = now
        return index

    def after_commit(self, connection: apsw.Connection) -> None:
        """Raise if the commit must not be acknowledged. Otherwise checkpoint, if it is time."""
        index = self.check_contents(check_name(self._path, self._inode))
        if index.frames >= _CHECKPOINT_FRAMES and self._may_change_database():
            with suppress(apsw.Error):  # The commit stands, and the next one tries again.
                connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_PASSIVE)
            now = self._read_fingerprint(index := read_index(self._index))
            if self._has_lost_last_page(index):
                raise _overwritten(self._path)
            self._known = now
        if self._known.checkpoint != self._published:
            self._publish_checksum()
        self._add_spare_page(index)

    def empty(self, connection: apsw.Connection) -> bool:
        """Copy the log into the database file and cut it off, if readers soon allow that. Say if they did."""
        self.check_contents(self.check_names())
        is_empty = False
        if self._may_change_database():
            with suppress(apsw.BusyError):
                _checkpoint_and_truncate(connection)
                is_empty = True
            self._known = self._read_fingerprint(index := read_index(self._index))
            self._publish_checksum()
            self._add_spare_page(index)
        return is_empty

    def before_disconnect(self, connection: apsw.Connection, *, is_last: bool) -> None:
        """Ensure that the log's commits end up with the database that they belong to, and with no other."""
        is_displaced = False
        try:
            self.check_names()
        except Displaced:
            is_displaced = True
        if not (is_displaced or (is_last and ranges.lock(self._database, layout.IN_USE, exclusive=True))):
            return
        try:
            self.check_contents(status := os.fstat(self._database.descriptor))
        except Displaced:
            with suppress(OSError, Displaced):  # Applied to the backup that was copied in, it would ruin it.
                check_name(log := f"{self._path}-wal", self._log_inode)
                os.rename(log, f"{log}-displaced")  # noqa: PTH104
            return
        if not is_displaced:
            self._unlock()
        elif not self._may_come_back(status):
            with suppress(apsw.Error):  # Its commits would vanish with its descriptor, or reach another file.
                _checkpoint_and_truncate(connection)

    def _may_come_back(self, status: os.stat_result) -> bool:
        """Whether the database's place has a copy of it, or may get one, as from `git stash pop`."""
        try:
            with open(self._path, "rb") as file:  # noqa: PTH123
                is_copy = os.fstat(file.fileno()).st_ino != self._inode
                return is_copy and file.read(_COMPARED_BYTES) == os.pread(
                    self._database.descriptor, _COMPARED_BYTES, 0
                )
        except OSError:
            return status.st_nlink == 0

    def close(self) -> None:
        self._unlock()  # Closing is not enough while a child that is being started shares the files.
        self._index.close()
        self._log.close()

    def _unlock(self) -> None:
        """Drop the locks that keep SQLite from copying the log into the database file and removing it."""
        ranges.unlock(self._index, ranges.EVERYTHING)
        ranges.unlock(self._database, self._signature)
        ranges.unlock(self._database, layout.SHARED)

    def _add_spare_page(self, index: WalIndex) -> None:
        """Give the database file its spare page, if the log is ahead of it and it has none."""
        known = self._known
        if index.frames > index.copied and known.size <= known.header.length and self._may_change_database():
            with suppress(OSError):  # The commit stands, even on a full disk.
                os.write(self._database.descriptor, bytes(known.header.page_size))

    def _has_lost_last_page(self, index: WalIndex) -> bool:
        # Whoever writes to the log's frames or to the database file changes the index first.
        return index.has_lost_last_page(self._log, self._database) and read_index(self._index) == index

    def _publish_checksum(self) -> None:
        self._published = self._known.checkpoint
        if self._published is not None:
            shared_checksum.publish(self._folder, self._published, self._known.checksum)

    def _may_change_database(self) -> bool:
        return not ranges.is_locked(self._database, layout.READING_WITHOUT_LOG)

    def _read_fingerprint(self, index: WalIndex) -> _Fingerprint:
        was_quiet = not ranges.is_locked(self._index, layout.CHECKPOINTING)
        status = os.fstat(self._database.descriptor)
        start = os.pread(self._database.descriptor, _COMPARED_BYTES, 0)
        header = Header.parse(start)
        # What was read during a checkpoint proves nothing.
        is_quiet = was_quiet and not ranges.is_locked(self._index, layout.CHECKPOINTING)
        is_reliable = is_quiet and read_index(self._index).checkpoint == index.checkpoint
        checkpoint = index.checkpoint if is_reliable else None
        # A partial checkpoint can leave the file shorter than its header says. Spare pages then fill the gap.
        checksum = crc32(start.ljust(_COMPARED_BYTES, b"\0")[: header.length])
        return _Fingerprint(status.st_size, status.st_mtime_ns, checkpoint, header, checksum)


def check_name(path: str, inode: int) -> os.stat_result:
    """Return the status of the file at a path, or raise `Displaced` if it is not the one with this inode."""
    try:
        if (status := os.stat(path)).st_ino == inode:  # noqa: PTH116 (each commit pays for this)
            return status
    except OSError:
        pass
    raise Displaced(
        f"{path} was deleted, moved or replaced while the journal was open: open it again, "
        "and keep it where nothing tidies it away"
    )


def _is_open_as(file: PrivateFile, path: str) -> bool:
    """Return whether Linux confirms that an open file still has this path."""
    try:
        # Looking the path up shows the kernel what others have done to a shared folder.
        return os.access(path, os.F_OK) and os.readlink(f"/proc/self/fd/{file.descriptor}") == path  # noqa: PTH115
    except OSError:
        return False


def _overwritten(path: str) -> Displaced:
    return Displaced(
        f"{path} was overwritten while the journal was open: close the journal everywhere, and open it again"
    )


def _checkpoint_and_truncate(connection: apsw.Connection) -> None:
    connection.set_busy_timeout(_CHECKPOINT_TIMEOUT_MS)
    connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
