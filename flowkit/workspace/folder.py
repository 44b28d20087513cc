"""Reading a folder into a manifest, and making it match one."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from flowkit.workspace.blobs import DRAFT_PREFIX, Blobs
from flowkit.workspace.errors import RestoreFailed
from flowkit.workspace.patterns import EVERYTHING, PathSet, matches
from journal.common.journal_files import belongs_to_journal, lies_in_journal, may_belong_to_journal
from journal.common.syncing import sync_path
from journal.common.terminal import one_line


class Entry(NamedTuple):
    """What is at a path. `content` is a file's digest, or where a link points."""

    kind: Literal["file", "link", "folder"]
    mode: int = 0
    content: str = ""


Manifest: TypeAlias = Mapping[str, Entry]


class Folder:
    """The files under `root`, less the store, journals and what is ignored. Paths are relative to `root`."""

    def __init__(self, root: Path, blobs: Blobs, ignore: Iterable[str], store: Path) -> None:
        self.root = root
        self.blobs = blobs
        self._ignore = tuple(ignore)
        self._store = str(store.relative_to(root)) if store.is_relative_to(root) else None

    def scan(self, scope: PathSet, *, follow_links: bool = False) -> dict[str, os.stat_result]:
        """Return the status of every file, link and folder in a scope. Others may be writing meanwhile."""
        found = {}
        everything = scope == EVERYTHING
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
        while pending:
            prefix, ancestors = pending.pop()
            for child in _children(self.root / prefix):
                path = prefix + child.name
                wanted, descend = everything or path in scope, everything or scope.reaches_into(path)
                if not (wanted or descend) or self._is_hidden(path, child.name, scope):
                    continue
                if (status := _status(child, follow_links)) is None or self._is_journal(child, status):
                    continue
                if wanted:
                    found[path] = status
                identity = status.st_dev, status.st_ino
                if descend and stat.S_ISDIR(status.st_mode) and identity not in ancestors:
                    pending.append((f"{path}/", ancestors | {identity}))
        return found

    def digests(self, scope: PathSet) -> dict[str, str]:
        """Return the SHA-256 of each file in a scope, as a reader would find it: through links."""
        digests = {}
        for path, status in sorted(self.scan(scope, follow_links=True).items()):
            if stat.S_ISREG(status.st_mode):
                with suppress(FileNotFoundError):
                    digests[path] = self.blobs.digest_of(self.root / path)
        return digests

    def manifest(self, scope: PathSet, *, keep: bool = False) -> Manifest:
        """Describe what is in a scope, and with `keep` store the bytes needed to put it back."""
        digest = self.blobs.put_file if keep else self.blobs.digest_of
        entries = {}
        for path, status in sorted(self.scan(scope).items()):
            mode = stat.S_IMODE(status.st_mode)
            try:
                if stat.S_ISDIR(status.st_mode):
                    entries[path] = Entry("folder", mode)
                elif stat.S_ISLNK(status.st_mode):
                    entries[path] = Entry("link", content=os.readlink(self.root / path))  # noqa: PTH115 (verbatim)
                else:
                    entries[path] = Entry("file", mode, digest(self.root / path))
            except FileNotFoundError:
                if os.path.lexists(self.root / path):
                    raise
        return entries

    def rewrite(self, current: Manifest, wanted: Manifest) -> None:
        """Turn what `current` describes into what `wanted` does, touching only what differs.

        All the bytes are checked before anything changes. After a crash, it can simply be done again.
        """
        differing = (path for path in current.keys() | wanted.keys() if current.get(path) != wanted.get(path))
        # An older snapshot may hold a file that is now a journal, or one of its side files.
        changed = sorted(path for path in differing if not lies_in_journal(self.root / path))
        for path in changed:
            if entry := wanted.get(path):
                self._check_parents(path, current)
                if entry.kind == "file":
                    self.blobs.verify(entry.content)
        folders = {
            path: entry.mode for path, entry in {**current, **wanted}.items() if entry.kind == "folder"
        }
        for path, entry in current.items():
            if entry.kind == "folder" and not entry.mode & stat.S_IWUSR:
                (self.root / path).chmod(entry.mode | stat.S_IWUSR)
        for path in reversed(changed):
            if path in current:
                self._clear(path, current[path], wanted.get(path))
        for path in changed:
            if path in wanted:
                self._place(path, wanted[path])
        for parent in {str(parent) for path in changed for parent in Path(path).parents}:
            if self._is_folder(parent):
                sync_path(self.root / parent)
        for path, mode in sorted(folders.items(), reverse=True):
            if self._is_folder(path) and stat.S_IMODE((self.root / path).stat().st_mode) != mode:
                (self.root / path).chmod(mode)

    def _is_hidden(self, path: str, name: str, scope: PathSet) -> bool:
        if name.startswith(DRAFT_PREFIX) or path == self._store:
            return True
        ignored = any(matches(pattern, path if "/" in pattern else name) for pattern in self._ignore)
        return ignored and not scope.spells_out(path)

    def _is_journal(self, child: os.DirEntry[str], status: os.stat_result) -> bool:
        is_followed = child.is_symlink() and not stat.S_ISLNK(status.st_mode)
        if is_followed:
            return belongs_to_journal(Path(child.path).resolve())
        return may_belong_to_journal(child.name, status) and belongs_to_journal(Path(child.path))

    def _is_folder(self, path: str) -> bool:
        """Say whether a path is a folder that is reached through no link."""
        return (self.root / path).is_dir() and (self.root / path).resolve() == self.root / path

    def _check_parents(self, path: str, current: Manifest) -> None:
        """Refuse to restore a path if something that was never recorded is in the place of its folder."""
        for parent in map(str, reversed(Path(path).parents[:-1])):
            if parent in current and current[parent].kind != "folder":
                return  # It will be replaced, so what lies beyond it now does not matter.
            if parent not in current and os.path.lexists(self.root / parent) and not self._is_folder(parent):
                raise RestoreFailed(
                    one_line(f"cannot restore {path}: {parent} is not a folder; move it away")
                )

    def _clear(self, path: str, old: Entry, new: Entry | None) -> None:
        if new and new.kind == old.kind != "link":
            return
        if old.kind != "folder":
            (self.root / path).unlink(missing_ok=True)
        elif not _children(self.root / path):  # Otherwise it holds something outside the scope.
            (self.root / path).rmdir()

    def _place(self, path: str, entry: Entry) -> None:
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if entry.kind == "folder":
            target.mkdir(exist_ok=True)
        elif self._is_folder(path):
            raise RestoreFailed(one_line(f"cannot restore {path}: a folder is in its place; move it away"))
        elif entry.kind == "link":
            target.symlink_to(entry.content)
        else:
            self.blobs.copy_to(entry.content, target, entry.mode)


def _children(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as children:
            return list(children)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _status(child: os.DirEntry[str], follow_links: bool) -> os.stat_result | None:
    """Return None for what has vanished, a link that leads nowhere, a socket, a pipe or a device."""
    try:
        status = child.stat(follow_symlinks=follow_links)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) or child.is_symlink():
            return None
        raise
    return status if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) else None
