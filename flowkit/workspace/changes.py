"""What each compensable step has changed, which is all that a restore before its next attempt may undo."""

import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from flowkit.workspace.blobs import draft_in, write_durably
from flowkit.workspace.folder import Entry, Folder, Manifest
from flowkit.workspace.snapshots import Snapshot
from journal.common.syncing import sync_path


class Change(NamedTuple):
    """What was at a path before a step changed it, and what the step left there."""

    before: Entry | None
    after: Entry | None


class Changes:
    """A file for each step, named by `record_name`, that lists the step's changes by path."""

    def __init__(self, records: Path, folder: Folder) -> None:
        self._records = records
        self._folder = folder

    def read(self, name: str) -> dict[str, Change] | None:
        """Return a step's changes by path, or nothing if none of its attempts was tracked to its end."""
        try:
            stored = json.loads((self._records / name).read_bytes())
        except FileNotFoundError:
            return None
        return {path: Change(*(entry and Entry(*entry) for entry in pair)) for path, pair in stored.items()}

    def add(self, name: str, since: str) -> list[str]:
        """Record all that differs from a snapshot as a step's work. Return its changed files and links."""
        snapshot, changes = Snapshot.load(self._folder.blobs, since), self.read(name) or {}
        for path, change in differences(snapshot.entries, self._folder.manifest(snapshot.scope)).items():
            earlier = changes.get(path)
            continues = earlier is not None and earlier.after == change.before
            changes[path] = Change(earlier.before, change.after) if earlier and continues else change
        self.write(name, changes)
        return files_among(changes)

    def write(self, name: str, changes: dict[str, Change]) -> None:
        self._records.mkdir(exist_ok=True)
        with draft_in(self._records) as draft:
            write_durably(json.dumps(changes).encode(), draft)
            draft.replace(self._records / name)
        sync_path(self._records)

    def keep_only(self, snapshots: Container[str]) -> Iterator[str]:
        """Remove the records of other snapshots' steps, and yield each blob that the rest need."""
        for record in self._records.glob("*-*"):
            if record.name.partition("-")[0] in snapshots:
                changes = (self.read(record.name) or {}).values()
                yield from (before.content for before, _ in changes if before and before.kind == "file")
            elif not record.name.startswith("."):
                record.unlink(missing_ok=True)


def record_name(first_snapshot: str, step: str) -> str:
    """Name a step's record. Steps that began with equal files share a snapshot, so the step is in it too."""
    return f"{first_snapshot}-{step}"


def differences(before: Manifest, after: Manifest) -> dict[str, Change]:
    paths = {path for path, _ in before.items() ^ after.items()}
    return {path: Change(before.get(path), after.get(path)) for path in paths}


def undone(current: Manifest, changes: dict[str, Change]) -> Manifest:
    """Return what a folder would hold without these changes. One that has been built upon stays."""
    wanted = dict(current)
    for path, (before, after) in sorted(changes.items()):
        if current.get(path) != after:
            continue
        parents = (wanted.get(str(parent)) for parent in Path(path).parents)
        if before is None:
            wanted.pop(path, None)
        elif all(parent is None or parent.kind == "folder" for parent in parents):
            wanted[path] = before
    return wanted


def files_among(changes: dict[str, Change]) -> list[str]:
    """Return the paths at which a file or a link differs, sorted."""
    differing = ((path, change) for path, change in changes.items() if change.before != change.after)
    return sorted(
        path for path, change in differing if any(each and each.kind != "folder" for each in change)
    )
