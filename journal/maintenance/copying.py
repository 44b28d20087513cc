"""What replay, backup, import and salvage share: filling an empty journal, and making it all or nothing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from journal.common.locations import Location, is_url, shown
from journal.common.syncing import sync_path
from journal.core import pruning
from journal.core.envelope import Envelope
from journal.core.transaction import WriteTransaction
from journal.errors import Missing, StorageFailed, Unavailable
from journal.journal import Journal, postgres
from journal.maintenance.checking import Problem, scan_log


class Copied(msgspec.Struct, frozen=True):
    """What a copy of a log holds."""

    events: int
    position: int
    """The position of the last event that was copied."""
    projections: list[str]
    """The names of the projections that the original held."""
    pruned_later: int = 0
    """How many events from before `position` are absent, because they were pruned after it."""


@contextmanager
def new_file(location: Location) -> Iterator[Path]:
    """Give a temporary path to write, which becomes `location` only if the block ends well."""
    import tempfile  # Slow to import, and only copies need it.

    if is_url(location):
        raise Unavailable(f"{shown(location)} is a URL, and this writes a file: give a path")
    path = Path(location)
    # SQLite would take a stray write-ahead log for the new file's own.
    for taken in (path, Path(f"{path}-wal")):
        if os.path.lexists(taken):
            raise Unavailable(f"{taken} already exists: remove it, or choose another name")
    if not path.parent.is_dir():
        raise Missing(f"the folder {path.parent} does not exist: make it first")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        yield draft
        sync_path(draft)
        path.touch(0o600, exist_ok=False)  # Never replace a file that has appeared meanwhile.
        draft.replace(path)
    sync_path(path.parent)


@contextmanager
def new_journal(location: Location) -> Iterator[Journal]:
    """Give an empty journal, which appears at `location` only if the block ends well."""
    if is_url(location):
        with postgres().new_schema(os.fspath(location)) as store, Journal(store) as journal:
            yield journal
        return
    with new_file(location) as draft:
        with Journal(draft) as journal:
            yield journal
        if Path(f"{draft}-wal").exists():  # Closing copies it into the file, and is silent if it cannot.
            raise StorageFailed(f"{location} could not be finished: check the disk's free space")


def restore_all(tx: WriteTransaction, envelopes: Iterable[Envelope]) -> int:
    """Restore events into an empty journal, and return how many there were."""
    if tx.position:
        raise Unavailable("the journal to copy into already holds events: use a new one")
    return tx.restore(envelopes)


def restore_start(tx: WriteTransaction, envelopes: Iterable[Envelope], held: Iterable[str]) -> Copied:
    """Restore the start of a log, whose gaps a prune beyond that start may account for.

    That prune is not copied, so the copy gets a record of its own for those gaps.
    """
    events = restore_all(tx, envelopes)
    last = tx.position
    pruned_later = record_gaps_as_pruned(tx) if events < last else 0
    return Copied(events, last, list(held), pruned_later)


def record_gaps_as_pruned(tx: WriteTransaction, already: Iterable[pruning.Range] | None = None) -> int:
    """Append a record of the positions that are missing and not `already` pruned, and count them."""
    findings = scan_log(tx.session, tx.position, through=tx.position, pruned=already)
    gaps = ((found.position, found.through) for found in findings if isinstance(found, Problem))
    count = 0
    for event in pruning.pruned_events(gaps):
        tx.append(pruning.STREAM, event)
        count += sum(end - start + 1 for start, end in event.positions)
    return count
