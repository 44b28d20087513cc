"""The folder that steps work in: its snapshots, file boundaries and cached outputs."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowkit.authority.effects import Effects, as_globs
from flowkit.workspace.blobs import Blobs
from flowkit.workspace.boundary import Boundary, Evidence
from flowkit.workspace.changes import Changes, differences, files_among, undone
from flowkit.workspace.claims import PathClaim
from flowkit.workspace.declarations import Files
from flowkit.workspace.errors import CacheCorruptionDetected, RestoreFailed
from flowkit.workspace.folder import Folder, Manifest
from flowkit.workspace.patterns import EVERYTHING, PathSet, normal_pattern
from flowkit.workspace.retention import Retention, Swept
from flowkit.workspace.snapshots import Snapshot, fingerprint
from flowkit.workspace.turns import Turn, Turns
from journal.common.durations import Duration

IGNORED = (".git", ".jj", ".venv", ".flowkit", "__pycache__", "*.journal", "*.journal-*")


class Workspace:
    """A folder of files, and a store (by default `.flowkit` inside it) of their past contents.

    Scans pass over journals, and over what `ignore` or `IGNORED` matches unless a boundary spells it
    out. A pattern without a slash matches a name at any depth. Every method blocks on the disk, and
    may be called from many threads and processes at once.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        store: str | os.PathLike[str] | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self.root = Path(root).resolve()
        self.store = (self.root / ".flowkit" if store is None else Path(store)).resolve()
        if not self.root.is_dir():
            raise NotADirectoryError(f"the workspace {self.root} is not a folder: make it first")
        if self.root.is_relative_to(self.store):
            raise ValueError(f"the store {self.store} holds the workspace: give it a folder of its own")
        if isinstance(ignore, str):
            raise TypeError(f"ignore must be a list: write [{ignore!r}]")
        ignored = (*IGNORED, *map(normal_pattern, ignore))
        self._folder = Folder(self.root, Blobs(self.store / "blobs"), ignored, self.store)
        self._changes = Changes(self.store / "changes", self._folder)
        self._turns = Turns(self.root, self.store / "turns", self._prepare_store, self._undo_abandoned)
        self._retention = Retention(self.store, self._folder.blobs, self._changes)

    def snapshot(self, files: Files | None = None) -> str:
        """Durably record the workspace, or only what `files` may change, and return an id."""
        self._prepare_store()
        scope = _changeable(files)
        with self._retention.blocking_sweeps():
            snapshot = Snapshot(scope, self._folder.manifest(scope, keep=True))
            return self._retention.note_use(snapshot.save(self._folder.blobs))

    def diff(self, snapshot_id: str) -> list[str]:
        """Return the files and links within a snapshot's scope that differ from it, sorted."""
        with self._reading(snapshot_id) as snapshot:
            return files_among(differences(snapshot.entries, self._folder.manifest(snapshot.scope)))

    def restore(self, snapshot_id: str) -> Path | None:
        """Put everything within a snapshot's scope back as it was, removing what has been added.

        Return the folder in the store that keeps the files that this replaced or removed, if any.
        """
        with self._reading(snapshot_id) as snapshot, self._claim(snapshot.scope):
            return self._rewrite(self._folder.manifest(snapshot.scope), snapshot.entries)

    def undo(self, record: str, snapshot_id: str) -> Path | None:
        """Like `restore`, for just what one step has changed and nobody has changed since.

        A step of the first release has no record, so all that differs from its snapshot counts as its own.
        """
        with self._reading(snapshot_id) as snapshot, self._claim(snapshot.scope):
            current = self._folder.manifest(snapshot.scope)
            changes = self._changes.read(record)
            kept = self._rewrite(current, snapshot.entries if changes is None else undone(current, changes))
            self._changes.write(record, {})
            return kept

    def turn(self, files: Files | None, *, undoable: bool, priority: int) -> Turn:
        """Return a step's turn, not yet taken."""
        paths = PathSet() if files is None and not undoable else _changeable(files)
        return Turn(self._turns, self._changes, paths, undoable=undoable, priority=priority)

    def measure(self, files: Files) -> dict[str, str]:
        """Return the SHA-256 of each file that `files` reads, by path. A missing file is left out."""
        return self._folder.digests(files.read_set)

    def fingerprint(self, files: Files) -> str:
        """Return one digest of all that `files` reads, for a cache key."""
        return fingerprint(self.measure(files))

    def boundary(self, files: Files) -> Boundary:
        """Start watching one attempt of a step."""
        return Boundary(self._folder, self._retention, files, self.claim(files))

    def claim(self, declared: Files | Effects | None = None) -> PathClaim:
        """Claim the paths that a step declares, or all, so that no other step is blamed for their changes."""
        return self._claim(_changeable(declared))

    def reuse(self, files: Files, evidence: Evidence) -> bool:
        """Leave the workspace as an earlier attempt did, or return False if the step has to run.

        It has to if its reads have changed, or its outputs are no longer stored or have no room.
        Damaged outputs are evicted and raise `CacheCorruptionDetected`, before any file is touched.
        """
        if evidence.uncacheable or self.fingerprint(files) != evidence.reads:
            return False
        with self.claim(files), self._retention.blocking_sweeps(), suppress(FileNotFoundError, RestoreFailed):
            outputs = Snapshot.load(self._folder.blobs, evidence.outputs).entries
            pruned = files.tree_set | files.remove_set
            found = self._folder.manifest(files.change_set)
            current = {path: entry for path, entry in found.items() if path in outputs or path in pruned}
            self._folder.rewrite(current, outputs)
            self._retention.note_use(evidence.outputs)
            return True
        return False

    def sweep(self, unused_for: Duration, *, keep: Iterable[str] = (), drop: Container[str] = ()) -> Swept:
        """Remove snapshots and cached outputs that are in `drop` or unused for so long, unless in `keep`."""
        return self._retention.sweep(unused_for, keep, drop)

    def _undo_abandoned(self, record: str, snapshot_id: str) -> None:
        # A failure here must not fail the next step. The abandoned step meets it again when it is rerun.
        with suppress(OSError, CacheCorruptionDetected, RestoreFailed):
            self._changes.add(record, snapshot_id)
            self.undo(record, snapshot_id)

    def _rewrite(self, current: Manifest, wanted: Manifest) -> Path | None:
        lost = [
            path for path, entry in current.items() if entry.kind != "folder" and entry != wanted.get(path)
        ]
        kept = self._retention.set_aside(self.root, lost) if lost else None
        self._folder.rewrite(current, wanted)
        return kept

    def _claim(self, paths: PathSet) -> PathClaim:
        self._prepare_store()
        return PathClaim(self.store / "claims", paths)

    def _prepare_store(self) -> None:
        if not (self.store / ".gitignore").exists():
            self.store.mkdir(parents=True, exist_ok=True)
            (self.store / ".gitignore").write_text("*\n")

    @contextmanager
    def _reading(self, snapshot_id: str) -> Iterator[Snapshot]:
        try:
            yield Snapshot.load(self._folder.blobs, snapshot_id)
        except (FileNotFoundError, CacheCorruptionDetected) as error:
            raise RestoreFailed(
                f"part of snapshot {snapshot_id} is missing or damaged in {self.store}: "
                "bring that folder back from a backup, or repair the files by hand and start a new run"
            ) from error


def _changeable(declared: Files | Effects | None) -> PathSet:
    if isinstance(declared, Effects):
        return PathSet.of(as_globs(declared.writes))
    return EVERYTHING if declared is None else declared.change_set
