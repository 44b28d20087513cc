"""Which snapshots a store keeps, and the removal of the bytes that none of them needs.

Each snapshot has an empty file whose time says when it was last taken or reused. Whoever adds blobs
or copies them out shares a lock, which a sweep holds alone: so it never sees half a snapshot.
"""

import os
import shutil
import time
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from msgspec import Struct

from flowkit.workspace.blobs import Blobs
from flowkit.workspace.changes import Changes
from flowkit.workspace.errors import CacheCorruptionDetected
from flowkit.workspace.locks import locked
from flowkit.workspace.snapshots import Snapshot
from journal.common.durations import Duration, seconds

SHORTEST_RETENTION_SECONDS = 60
"""A snapshot is taken a moment before the journal says who needs it."""


class Swept(Struct, frozen=True):
    """How many stored files a sweep removed, and their size."""

    files: int
    bytes: int


class Retention:
    """Records when each snapshot was last used, and removes those that are no longer needed."""

    def __init__(self, store: Path, blobs: Blobs, changes: Changes) -> None:
        self._folder = store / "used"
        self._replaced = store / "replaced"
        self._blobs = blobs
        self._changes = changes

    def blocking_sweeps(self) -> AbstractContextManager[None]:
        """Keep any sweep waiting until the block ends."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return locked(self._folder, shared=True)

    def note_use(self, snapshot_id: str) -> str:
        (self._folder / snapshot_id).touch()
        return snapshot_id

    def set_aside(self, root: Path, paths: Iterable[str]) -> Path:
        """Copy files that are about to be lost into a new folder, which is kept as long as a snapshot."""
        self._replaced.mkdir(0o700, exist_ok=True)
        now = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())
        folder = self._replaced / f"{now}-{os.urandom(4).hex()}"
        for path in paths:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy2(root / path, folder / path, follow_symlinks=False)
        return folder

    def sweep(self, unused_for: Duration, keep: Iterable[str], drop: Container[str]) -> Swept:
        if not seconds(unused_for) >= SHORTEST_RETENTION_SECONDS:
            raise ValueError(
                f"unused_for is at least {SHORTEST_RETENTION_SECONDS} seconds, not {unused_for!r}"
            )
        if not self._folder.is_dir():
            return Swept(0, 0)
        with locked(self._folder):
            kept, since = set(keep), time.time() - seconds(unused_for)
            for mark in self._folder.iterdir():
                if mark.stat().st_mtime >= since and mark.name not in drop:
                    kept.add(mark.name)
                elif mark.name not in kept:
                    mark.unlink()
            needed = {*kept, *self._changes.keep_only(kept)}
            for snapshot_id in kept:
                with suppress(FileNotFoundError, CacheCorruptionDetected):  # It is of no more use.
                    entries = Snapshot.load(self._blobs, snapshot_id).entries.values()
                    needed.update(entry.content for entry in entries if entry.kind == "file")
            sizes = self._blobs.remove_all_but(needed)
            for folder in [each for each in self._replaced.glob("*") if each.stat().st_mtime < since]:
                sizes += [path.lstat().st_size for path in folder.rglob("*") if not path.is_dir()]
                shutil.rmtree(folder)
        return Swept(len(sizes), sum(sizes))
