"""The stored form of a snapshot. A step's cached outputs are a snapshot of its declared writes."""

import hashlib
import json
from collections.abc import Mapping

import msgspec

from flowkit.workspace.blobs import Blobs
from flowkit.workspace.folder import Entry
from flowkit.workspace.patterns import PathSet


class Snapshot(msgspec.Struct, frozen=True):
    """All that was in a scope at one moment."""

    scope: PathSet
    entries: Mapping[str, Entry]

    def save(self, blobs: Blobs) -> str:
        """Store the snapshot, and return its id. Equal snapshots have equal ids."""
        return blobs.put(_encoded({"scope": msgspec.to_builtins(self.scope), "entries": self.entries}))

    @classmethod
    def load(cls, blobs: Blobs, snapshot_id: str) -> "Snapshot":
        """Read a snapshot back, raising what `Blobs.get` does."""
        stored = json.loads(blobs.get(snapshot_id))
        entries = {path: Entry(*entry) for path, entry in stored["entries"].items()}
        return cls(msgspec.convert(stored["scope"], PathSet), entries)


def fingerprint(digests: Mapping[str, str]) -> str:
    """Return one digest for many files, which changes with any of their names or contents."""
    return hashlib.sha256(_encoded(digests)).hexdigest()


def _encoded(value: object) -> bytes:
    # Unlike msgspec, json keeps the lone surrogates that stand for a file name that is not UTF-8.
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
