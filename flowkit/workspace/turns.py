"""Taking turns in a workspace, so that it is known whose a changed file is.

A file system does not say who changed a file. So a compensable step, whose changes may have to be
undone, has the paths that it declares to itself, and the whole workspace if it declares none. That
holds across threads and processes, by priority and then in the order in which steps began to wait.

Every step that runs shares a lock on the workspace's folder, which one that needs it all takes alone.
A step that declares files, is compensable or has to wait also posts a notice in the store. A notice
is a file that its owner keeps locked, so one that can be locked is a dead worker's. Whoever finds it
undoes what that worker's step had half done, before anyone builds on it.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from flowkit.workspace.changes import Changes
from flowkit.workspace.locks import locked
from flowkit.workspace.patterns import PathSet
from journal.common.forks import PrivateFile
from journal.common.syncing import sync_path


class _Notice(msgspec.Struct, frozen=True):
    """What a step tells the others. Updates are appended to its file, so the last line is the current one."""

    paths: PathSet
    undoable: bool
    waiting_since: int = 0
    is_running: bool = False
    changes: str = ""
    """The record to which its changes since `snapshot` belong."""
    snapshot: str = ""
    priority: int = 0
    stands_aside: bool = False
    """Whether those behind it may go first, for as long as it could not go itself."""

    @property
    def rank(self) -> tuple[int, int]:
        """Its place in line. The lowest goes first."""
        return -self.priority, self.waiting_since

    @property
    def needs_everything(self) -> bool:
        return self.undoable and self.paths.is_everything

    def must_wait_for(self, other: "_Notice") -> bool:
        if not other.is_running and other.rank >= self.rank:
            return False
        if self.needs_everything or other.needs_everything:
            return True
        return (self.undoable or other.undoable) and self.paths.may_overlap(other.paths)


class Turns:
    """What the turns in one workspace share."""

    def __init__(
        self,
        root: Path,
        notices: Path,
        prepare_store: Callable[[], None],
        undo_abandoned: Callable[[str, str], None],
    ) -> None:
        self.notices = notices
        self.prepare_store = prepare_store
        self._undo_abandoned = undo_abandoned
        self._root = root
        self._mutex = threading.Lock()
        self._file: PrivateFile | None = None
        self._holders = 0
        self._is_exclusive = False

    def try_lock(self, *, exclusive: bool) -> bool:
        """Lock the workspace's folder. Any number of steps share one descriptor."""
        with self._mutex:
            if self._holders and (exclusive or self._is_exclusive):
                return False
            if not self._holders:
                try:
                    self._file = PrivateFile(str(self._root), os.O_RDONLY)
                    fcntl.flock(
                        self._file.descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
                    )
                except BlockingIOError:
                    self._close()
                    return False
                except OSError:  # Where nobody can lock it, a step that needs no files must still run.
                    self._close()
                    if exclusive:
                        raise
            self._holders += 1
            self._is_exclusive = exclusive
            return True

    def unlock(self) -> None:
        with self._mutex:
            self._holders -= 1
            if not self._holders:
                self._close()

    def is_blocked(self, waiter: _Notice, notices: list[_Notice]) -> bool:
        """Return whether a step in line could not take its turn now."""
        if any(waiter.must_wait_for(other) for other in notices if other is not waiter):
            return True
        if is_free := self.try_lock(exclusive=waiter.needs_everything):
            self.unlock()
        return not is_free

    def has_notices(self) -> bool:
        with suppress(OSError):
            return bool(os.listdir(self.notices))  # noqa: PTH208 (each step pays for this)
        return False

    def live_notices(self, *, other_than: Path | None) -> Iterator[_Notice]:
        """Yield live steps' notices, and undo and remove dead ones'. The caller has locked their folder."""
        for path in [path for path in self.notices.iterdir() if path != other_than]:
            with closing(PrivateFile(str(path), os.O_RDONLY)) as file:
                notice = _last_line(path)
                try:
                    fcntl.flock(file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if notice:
                        yield notice
                    continue
            if notice and notice.changes:
                self._undo_abandoned(notice.changes, notice.snapshot)
            path.unlink()

    def _close(self) -> None:
        _release(self._file)
        self._file = None


class Turn:
    """One step's turn, which it may take and give up many times. One thread at a time may use it.

    `paths` are those that it declares that it changes. Every method may block on the disk but
    `try_take_at_once` and `abandon`, and none waits for another step.
    """

    def __init__(
        self, turns: Turns, changes: Changes, paths: PathSet, *, undoable: bool, priority: int
    ) -> None:
        self.is_held = False
        self._turns = turns
        self._changes = changes
        self._notice = _Notice(paths, undoable, priority=priority)
        self._needs_notice = undoable or bool(paths.rules)
        self._path: Path | None = None
        self._posted: PrivateFile | None = None

    @property
    def kind(self) -> object:
        """A value that is equal for turns that have to wait for the same other steps."""
        return self._notice.paths, self._notice.undoable

    @property
    def rank(self) -> tuple[int, int]:
        return self._notice.rank

    @property
    def has_notice(self) -> bool:
        return self._posted is not None

    def try_take_at_once(self) -> bool:
        """Take the turn without a notice, if this step declares no files and no other has posted one."""
        self._notice = replace(self._notice, waiting_since=self._notice.waiting_since or time.time_ns())
        if not self._needs_notice and self._turns.try_lock(exclusive=False):
            self.is_held = not self._turns.has_notices()
            if not self.is_held:
                self._turns.unlock()
        return self.is_held

    def try_take(self, *, stands_aside: bool) -> bool:
        """Take the turn, or else keep a place in line until the next try or `give_up`."""
        turns, notice = self._turns, self._notice
        turns.prepare_store()
        turns.notices.mkdir(exist_ok=True)
        with locked(turns.notices):
            others = list(turns.live_notices(other_than=self._path))
            ahead = filter(notice.must_wait_for, others)
            is_next = all(other.stands_aside and turns.is_blocked(other, others) for other in ahead)
            self.is_held = is_next and turns.try_lock(exclusive=notice.needs_everything)
            if self.is_held and not self._needs_notice:
                self._withdraw()
            elif self.is_held or self._posted is None or stands_aside != notice.stands_aside:
                stands_aside = stands_aside and not self.is_held
                self._post(replace(notice, is_running=self.is_held, stands_aside=stands_aside))
        return self.is_held

    def pause(self) -> None:
        """Hold nobody back until the next try, which has the same place in line."""
        if self._posted is not None:
            with locked(self._turns.notices):
                self._withdraw()

    def track(self, changes: str, snapshot: str, *, afresh: bool) -> None:
        """Have whatever differs from a snapshot, when the turn ends in any way, added to a record."""
        if afresh:
            self._changes.write(changes, {})
        with locked(self._turns.notices):
            file = self._post(replace(self._notice, changes=changes, snapshot=snapshot))
        os.fsync(file.descriptor)
        sync_path(self._turns.notices)

    def stop_tracking(self) -> list[str] | None:
        """Add to the record now, and return all the files that the step has changed, if it is tracked."""
        if not (notice := self._notice).changes:
            return None
        changed = self._changes.add(notice.changes, notice.snapshot)
        with locked(self._turns.notices):
            file = self._post(replace(notice, changes="", snapshot=""))
        os.fsync(file.descriptor)  # Or a power cut could have a finished step's work undone.
        return changed

    def give_up(self) -> None:
        """End the turn and record its changes, or stop waiting for it."""
        try:
            self.stop_tracking()
            self.pause()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End the turn as a crash would. The next step to come undoes any changes that are tracked."""
        _release(self._posted)
        self._posted = self._path = None
        self._notice = _Notice(self._notice.paths, self._notice.undoable, priority=self._notice.priority)
        if self.is_held:
            self.is_held = False
            self._turns.unlock()

    def _post(self, notice: _Notice) -> PrivateFile:
        if self._posted is None:
            self._path = self._turns.notices / os.urandom(12).hex()
            self._posted = PrivateFile(str(self._path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            fcntl.flock(self._posted.descriptor, fcntl.LOCK_EX)
        os.write(self._posted.descriptor, msgspec.json.encode(notice) + b"\n")
        self._notice = notice
        return self._posted

    def _withdraw(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)
        _release(self._posted)
        self._posted = self._path = None


def _last_line(path: Path) -> _Notice | None:
    """Return the last complete line of a notice's file, ignoring one that a crash cut short."""
    with suppress(IndexError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes().split(b"\n")[-2], type=_Notice)
    return None


def _release(file: PrivateFile | None) -> None:
    if file is not None and file.is_open:
        with suppress(OSError):  # Closing is not enough while a child that is starting shares the file.
            fcntl.flock(file.descriptor, fcntl.LOCK_UN)
        file.close()
