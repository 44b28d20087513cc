"""A disk that loses power, fills up or fails, as an APSW VFS under one journal.

Real files go on working as the operating system's cache would. Beside them the disk remembers what
each file held at its last sync, and the writes since. An image is what a power cut could leave: the
synced content, with each later write kept, dropped or torn by sector, at random. `-shm` is left out,
since SQLite maps it and never syncs it.

    with Disk(path) as disk, Journal(disk.store()) as journal:
        ...                             # after each commit that returned: disk.acknowledge(state)
    for cut in disk.cuts:
        check(cut.restore(folder), cut.acknowledged)

    for number in range(disk.operations):
        with Disk(another_path, fail_at=number, error=FULL) as disk:
            ...                         # fails from that write or sync on, until disk.repair()

With `by_default=True` it is SQLite's default VFS, for code that opens the file by itself. Other
files pass through it untouched.
"""

import random
import tempfile
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import apsw

from journal.stores.sqlite.opening import open_sqlite

FULL = apsw.FullError
BROKEN = apsw.IOError

SECTOR = 512

_REAL_VFS = apsw.vfs_names()[0]


@dataclass(frozen=True)
class Cut:
    """The files that a power cut left, and the last thing that had been acknowledged by then."""

    name: str
    files: dict[str, bytes] = field(repr=False)
    acknowledged: Any

    def restore(self, parent):
        """Write the files into a new folder under `parent`, and return the journal's path."""
        folder = Path(tempfile.mkdtemp(dir=parent))
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return folder / self.name


class Disk(apsw.VFS):
    """With `syncs=False` it ignores every sync: the control, under which a test must fail."""

    def __init__(self, path, *, seed=0, syncs=True, fail_at=None, error=FULL, by_default=False):
        self.name = f"faulty-{uuid.uuid4().hex}"
        super().__init__(self.name, _REAL_VFS, by_default)
        self.path = Path(path)
        self.cuts = []
        self.operations = 0
        """How many writes, truncations and syncs have been asked for."""
        self.failures = 0
        self._random = random.Random(seed)
        self._syncs = syncs
        self._takes_images = fail_at is None
        self._fail_at = fail_at
        self._error = error
        self._acknowledged = None
        self._lock = threading.RLock()  # An image may be taken while another thread writes.
        self._files = {}
        self._unlinked = {}  # A deletion is not durable until its folder has been synced.

    def store(self, **options):
        """Open the journal's store on this disk, to give to `Journal`."""
        return open_sqlite(str(self.path), vfs=self.name, **options)

    def acknowledge(self, state):
        """Note what the workload has been promised so far, and take an image."""
        with self._lock:
            self._acknowledged = state
            self._cut()

    def repair(self):
        """Let writes succeed again."""
        self._fail_at = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.unregister()

    def xOpen(self, name, flags):
        return _File(self, name, flags)

    def xDelete(self, filename, syncdir):
        super().xDelete(filename, False)
        name = Path(filename).name
        with self._lock:
            if name in self._files:
                self._unlinked[name] = self._files.pop(name)
            if syncdir and self._holds(filename):
                self._cut()
                self._sync_folder()

    def fails(self, number):
        """Say whether the operation with this number fails."""
        return self._fail_at is not None and number >= self._fail_at

    def _holds(self, filename):
        return filename.startswith(str(self.path.resolve()))

    def _operate(self):
        number, self.operations = self.operations, self.operations + 1
        if self.fails(number):
            self.failures += 1
            raise self._error("simulated")

    def _sync(self, content):
        self._cut()
        if self._syncs:
            content.sync()
            if content.is_new:  # SQLite syncs the folder along with the first sync of a file it made.
                content.is_new = False
                self._sync_folder()

    def _sync_folder(self):
        if self._syncs:
            self._unlinked.clear()

    def _cut(self):
        if self._takes_images:
            undeleted = {name: file for name, file in self._unlinked.items() if self._random.random() < 0.5}
            files = {name: file.image(self._random) for name, file in (undeleted | self._files).items()}
            self.cuts.append(Cut(self.path.name, files, self._acknowledged))


class SweptDisk(Disk):
    """Fails each commit at its first write, its next try at the second, and so on until it gets through.

    It is for a file that is already in WAL mode, where a commit is some writes and then one sync.
    """

    def __init__(self, path, *, error):
        super().__init__(path, fail_at=0, error=error)
        self._allowed = self._made = 0

    def fails(self, number):
        if self._fail_at is None or self._made < self._allowed:
            self._made += 1
            return False
        self._allowed, self._made = self._allowed + 1, 0
        return True

    def _sync(self, content):
        super()._sync(content)
        if self._made > 2:  # A new log's header is written and synced apart, and is no commit.
            self._allowed = self._made = 0


class _Content:
    """One file: its synced bytes, and the changes since. A change without data is a truncation."""

    def __init__(self, synced):
        self.synced = bytearray(synced)
        self.changes = []
        self.is_new = not synced

    def sync(self):
        for offset, data in self.changes:
            _change(self.synced, offset, data)
        self.changes.clear()

    def image(self, chance):
        image = bytearray(self.synced)
        survival = chance.choice([0, 0.5, 0.9, 1])
        for offset, data in self.changes:
            if chance.random() < survival:
                _change(image, offset, data)
            elif data is not None and survival:
                for start in range(-(offset % SECTOR), len(data), SECTOR):
                    if chance.random() < 0.5:
                        _change(image, offset + max(start, 0), data[max(start, 0) : start + SECTOR])
        return bytes(image)


def _change(content, offset, data):
    content.extend(bytes(max(0, offset - len(content))))
    if data is None:
        del content[offset:]
    else:
        content[offset : offset + len(data)] = data


class _File(apsw.VFSFile):
    def __init__(self, disk, name, flags):
        super().__init__(_REAL_VFS, name, flags)
        self._disk = disk
        self._content = None  # A temporary file has no name, and no life after a power cut.
        filename = name.filename() if isinstance(name, apsw.URIFilename) else name
        if filename is not None and disk._holds(filename):
            key = Path(filename).name
            with disk._lock:
                if key not in disk._files:
                    size = self.xFileSize()
                    disk._files[key] = _Content(self.xRead(size, 0) if size else b"")
                self._content = disk._files[key]

    def xWrite(self, data, offset):
        self._disk._operate()
        super().xWrite(data, offset)
        self._remember(offset, bytes(data))

    def xTruncate(self, newsize):
        self._disk._operate()
        super().xTruncate(newsize)
        self._remember(newsize, None)

    def xSync(self, flags):
        self._disk._operate()
        if self._content is not None:
            with self._disk._lock:
                self._disk._sync(self._content)

    def _remember(self, offset, data):
        if self._content is not None:
            with self._disk._lock:
                self._content.changes.append((offset, data))
