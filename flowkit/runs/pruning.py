"""Removing the runs that ended long ago.

A family is due when every member had ended by the cutoff, and none has had an event since the prune
began. So what is due can only shrink as time goes on: an archive that is finished first holds all
that is removed afterwards, and neither pass has to remember what the other found.

Families are found in short snapshots, and judged again in the short transactions that remove them.
Other writers get their turn in between, and a prune that is cut short leaves only whole families.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from flowkit.errors import Refused
from journal import Duration, Journal, Transaction, WriteTransaction
from journal.common.durations import checked_seconds, milliseconds
from journal.common.locations import is_url, shown
from journal.common.terminal import printable
from journal.core.pruning import extent_of
from journal.maintenance.archiving import copy_streams, seal
from journal.maintenance.copying import new_journal
from journal.maintenance.progress import Progress, silently
from projections import rebuild
from projections.flows import EVENTS, PROJECTION, Run, families, tombstones
from projections.flows.projection import holds_runs
from projections.flows.tombstones import RunsPruned, Tombstone

RUNS_PER_COMMIT = 200
EVENTS_PER_COMMIT = 5000
BYTES_PER_COMMIT = 16 << 20
"""A commit takes no further family once it has reached one of these."""


@dataclass(frozen=True)
class PruneReport:
    """What a prune removed, or in a dry run, would remove."""

    runs: int = 0
    events: int = 0
    bytes: int = 0
    """The size of those events' data."""
    kept: int = 0
    """Runs that were old enough, and stay with a relative that is open or younger."""


def prune(
    journal: Journal,
    *,
    before: Duration | datetime,
    archive: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    compact: bool = True,
    progress: Progress = silently,
) -> PruneReport:
    """Remove the families of runs that had all ended `before` an age or a time. Their ids stay reserved.

    `archive` is a new journal file, which holds them durably before any is removed. `compact` then
    gives their space back, and is the only part that keeps other writers waiting for long.
    On an event loop, call this through `asyncio.to_thread`.
    """
    try:
        if not isinstance(before, datetime):
            checked_seconds(
                before, "before, if it says how long ago,", zero=True, below=timedelta.max.total_seconds() + 1
            )
    except ValueError as error:
        raise Refused("invalid_age", str(error)) from None
    if archive is not None and is_url(archive):
        raise Refused("invalid_archive", f"{shown(archive)} is a URL, and an archive is a file: give a path")
    if archive is not None and os.path.lexists(archive):
        raise Refused(
            "archive_exists",
            f"{archive} already exists, and may hold the only copy of pruned runs: choose another name",
        )
    with journal.read() as tx:
        if not holds_runs(tx):
            return PruneReport()
    journal.attach(projections=[PROJECTION], events=EVENTS)
    with journal.read() as tx:
        at = (
            round(before.timestamp() * 1000)
            if isinstance(before, datetime)
            else tx.now - milliseconds(before)
        )
        cutoff = _Cutoff(at, tx.position, families.count_ended(tx, at))
    kept_in = ""
    if archive is not None and not dry_run:
        _write_archive(journal, cutoff, archive, progress)
        kept_in = printable(str(Path(archive).absolute()))
    runs = events = size = 0
    for found in cutoff.batches(journal, "looking" if dry_run else "pruning", progress):
        taken = found if dry_run else _remove(journal, cutoff, found, kept_in)
        runs, events, size = runs + len(taken.runs), events + taken.events, size + taken.bytes
    if runs and compact and not dry_run:
        journal.compact()
    return PruneReport(runs, events, size, cutoff.old_runs - runs)


@dataclass
class RemovalBatch:
    """The runs and streams that one commit removes."""

    roots: list[str] = field(default_factory=list)
    runs: list[Tombstone] = field(default_factory=list)
    streams: list[str] = field(default_factory=list)
    events: int = 0
    bytes: int = 0

    def add(self, tx: Transaction, members: list[Run], unchanged_since: int | None = None) -> bool:
        """Take some runs, unless one has had an event since a position. Return whether they were taken."""
        streams = [stream for run in members for stream in families.streams_of(tx, run.id)]
        extent = extent_of(tx.session, streams)
        if unchanged_since is not None and extent.last_position > unchanged_since:
            return False
        self.runs += (Tombstone(run.id, run.flow, run.status, run.updated_at) for run in members)
        self.streams += streams
        self.events += extent.events
        self.bytes += extent.bytes
        return True

    @property
    def is_full(self) -> bool:
        return (
            len(self.runs) >= RUNS_PER_COMMIT
            or self.events >= EVENTS_PER_COMMIT
            or self.bytes >= BYTES_PER_COMMIT
        )


@dataclass(frozen=True)
class _Cutoff:
    at: int
    position: int
    """Where the log ended when the prune began."""
    old_runs: int

    def batches(self, journal: Journal, stage: str, progress: Progress) -> Iterator[RemovalBatch]:
        """Yield the families that are due. No snapshot stays open meanwhile."""
        run, looked_at = None, 0
        # A family has a run that no other started, and several only if they joined one by its id.
        met: set[str] = set()
        while True:
            batch = RemovalBatch()
            with journal.read() as tx:
                page = families.ended(tx, self.at, after=run, limit=RUNS_PER_COMMIT)
                for run in page:
                    looked_at += 1
                    if run.parent is None and run.id not in met:
                        met.update(self.consider(tx, run.id, batch))
                    met.discard(run.id)
                    if batch.is_full:
                        break
            if not page:
                break
            if batch.roots:
                yield batch
            progress(stage, min(looked_at, self.old_runs), self.old_runs)
        progress(stage, self.old_runs, self.old_runs)

    def still_due(self, tx: Transaction, found: RemovalBatch) -> RemovalBatch:
        """Judge a batch again: since it was found, a run may have been retried, joined or pruned."""
        due = RemovalBatch()
        for root in found.roots:
            self.consider(tx, root, due)
        return due

    def consider(self, tx: Transaction, root: str, batch: RemovalBatch) -> list[str]:
        """Add a family to a batch if it is due. Either way, return its runs that no other started."""
        members = list(families.members(tx, root))
        is_old = all(run.status.ended and run.updated_at <= self.at for run in members)
        if members and is_old and batch.add(tx, members, self.position):
            batch.roots.append(root)
        return [run.id for run in members if run.parent is None]


def _write_archive(
    journal: Journal, cutoff: _Cutoff, path: str | os.PathLike[str], progress: Progress
) -> None:
    with new_journal(path) as archive:
        for found in cutoff.batches(journal, "archiving", progress):
            with journal.read() as tx:
                copy_streams(tx, cutoff.still_due(tx, found).streams, archive)
        seal(archive, cutoff.position)
        rebuild(archive, projections=[PROJECTION], progress=progress)


def _remove(journal: Journal, cutoff: _Cutoff, found: RemovalBatch, archive: str) -> RemovalBatch:
    with journal.write() as tx:
        due = cutoff.still_due(tx, found)
        remove(journal, tx, due, archive)
    return due


def remove(journal: Journal, tx: WriteTransaction, batch: RemovalBatch, archive: str = "") -> None:
    """Remove some runs' streams, and leave their tombstones."""
    for start in range(0, len(batch.runs), RUNS_PER_COMMIT):
        tx.append(tombstones.STREAM, RunsPruned(tuple(batch.runs[start : start + RUNS_PER_COMMIT]), archive))
    tx.prune(batch.streams, tidied=[each for each in journal.projections if RunsPruned in each.handlers])
