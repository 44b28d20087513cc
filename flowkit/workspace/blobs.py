"""Bytes kept under their SHA-256: written durably and atomically, and checked whenever they are read."""

import hashlib
import os
import re
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from flowkit.workspace.errors import CacheCorruptionDetected
from journal.common.syncing import sync_path

DRAFT_PREFIX = ".flowkit-draft-"
"""Starts the name of a file that is about to be renamed into place. Scans pass over these."""

_CHUNK = 1 << 20
_DIGEST = re.compile("[0-9a-f]{64}")
# A file's times only prove it unchanged once the coarsest file system clock has moved past them.
_COARSEST_CLOCK_TICK_NS = 2_000_000_000


class Blobs:
    """A folder of blobs, which any number of threads and processes may share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[Path, tuple[tuple[int, ...], str]] = {}

    def digest_of(self, path: Path) -> str:
        """Return the SHA-256 of any file, reading it only if it may have changed since the last time."""
        now, stat = time.time_ns(), path.stat()
        stamp = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if (known := self._known.get(path)) and known[0] == stamp:
            return known[1]
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if now - stat.st_ctime_ns > _COARSEST_CLOCK_TICK_NS:
            self._known[path] = stamp, digest
        return digest

    def put_file(self, path: Path) -> str:
        """Keep a file's bytes, and return their digest."""
        if self._is_intact(digest := self.digest_of(path)):
            return digest
        with path.open("rb") as file:
            return self._put(file)

    def put(self, data: bytes) -> str:
        """Keep some bytes, and return their digest."""
        digest = hashlib.sha256(data).hexdigest()
        return digest if self._is_intact(digest) else self._put(BytesIO(data))

    def get(self, digest: str) -> bytes:
        """Return a blob. Raises FileNotFoundError if it is absent, and evicts it if it is damaged."""
        data = self._path(digest).read_bytes()
        self._expect(digest, hashlib.sha256(data).hexdigest())
        return data

    def verify(self, digest: str) -> None:
        """Raise what `get` would, without holding the blob in memory."""
        self._expect(digest, self.digest_of(self._path(digest)))

    def copy_to(self, digest: str, target: Path, mode: int) -> None:
        """Replace `target` with a blob, in one step."""
        with draft_in(target.parent) as draft, self._path(digest).open("rb") as blob:
            self._expect(digest, _write(blob, draft, mode))
            draft.replace(target)

    def remove_all_but(self, digests: Container[str]) -> list[int]:
        """Remove every other blob, and any draft, and return their sizes. Nobody may be adding one."""
        unwanted = [path for path in self._folder.glob("*") if path.name not in digests]
        sizes = [path.stat().st_size for path in unwanted]
        for path in unwanted:
            path.unlink(missing_ok=True)
        return sizes

    def _put(self, source: BinaryIO) -> str:
        if not self._folder.is_dir():
            self._folder.mkdir(parents=True, exist_ok=True)
            sync_path(self._folder.parent)
            sync_path(self._folder.parent.parent)
        with draft_in(self._folder) as draft:
            digest = _write(source, draft, 0o600)
            draft.replace(self._path(digest))
        sync_path(self._folder)
        return digest

    def _is_intact(self, digest: str) -> bool:
        try:
            return self.digest_of(self._path(digest)) == digest
        except FileNotFoundError:
            return False

    def _expect(self, digest: str, actual: str) -> None:
        if actual != digest:
            self._path(digest).unlink(missing_ok=True)
            raise CacheCorruptionDetected(digest)

    def _path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise ValueError(f"{digest!r} is not a SHA-256 digest")
        return self._folder / digest


def draft_name() -> str:
    """Return a name for a draft that no other writer will choose."""
    return DRAFT_PREFIX + os.urandom(12).hex()


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Give a path for a draft, and remove whatever is still there afterwards."""
    draft = folder / draft_name()
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_durably(data: bytes, path: Path) -> None:
    """Make a new private file, and sync it."""
    _write(BytesIO(data), path, 0o600)


def _write(source: BinaryIO, path: Path, mode: int) -> str:
    digest = hashlib.sha256()
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        while chunk := source.read(_CHUNK):
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
    return digest.hexdigest()
