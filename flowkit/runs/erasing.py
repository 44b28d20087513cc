"""Erasing runs, so that nothing of what they were given or made is left in the journal's files.

A prune takes whole families. An erasure must not take other people's runs, so it takes each run that
matches with all that it has started, and names the other relatives. No run outlives the one that started it.

What can be found only through a run goes before the run does: cached files, then cache entries. The files
are scrubbed last, whether or not anything matched. So an erasure that was cut short is finished by another.
"""

from collections.abc import Callable, Collection, Iterator
from hashlib import blake2b
from itertools import islice

import msgspec
from msgspec import Struct

from flowkit.runs.bulk import oldest_first
from flowkit.runs.pruning import RemovalBatch, remove
from flowkit.runs.topics import ending_topic
from journal import Journal, Transaction
from journal.common.locations import is_url
from journal.core.catalog import STALE
from journal.maintenance.progress import Progress
from projections.flows import Run, families, links, runs, tombstones, waits
from projections.flows import events as e
from projections.flows.json_view import JsonView
from projections.flows.search import Filter
from projections.flows.tombstones import RunsPruned
from projections.square.origins import Origin

_PAGE_SIZE = 200

_NOT_SCRUBBED = (
    "the runs are gone, but the database's files may still hold their bytes: end any transaction that has "
    "been open since before, and erase again as the journal's owner"
)
_POSTGRESQL = (
    "PostgreSQL's write-ahead log, its standbys, its backups and the old samples of its statistics keep "
    "what they have until the server replaces it"
)


class EraseReport(JsonView, Struct, frozen=True, kw_only=True):
    """What an erasure took and could not take, or in a dry run, what it would."""

    erased: tuple[str, ...]
    """The ids of the runs that went. Each id stays reserved, with its flow's name, status and end time."""
    cache_entries: int
    open: tuple[str, ...]
    """The runs that stay because they have not ended."""
    held: tuple[str, ...]
    """Those that have ended, and stay for an open run that they started, or that waits for their result."""
    relatives: tuple[str, ...]
    """Runs that stay, and had started or joined an erased one, or the reverse. They may hold its values."""
    says: tuple[str, ...]
    """The ids of the activities that the erased runs made in the journal's square."""
    archives: tuple[str, ...]
    """Every archive that a prune has written. None was looked into."""
    snapshots: tuple[str, ...]
    """The workspace's snapshots that the erased runs used, and that stay until a sweep."""
    scrubbed: bool
    """Whether the database's files were rewritten without all that has been removed."""
    notes: tuple[str, ...]
    dry_run: bool


def erase(
    journal: Journal,
    wanted: Filter,
    *,
    drop_outputs: Callable[[Collection[str]], Collection[str]] | None,
    dry_run: bool,
    progress: Progress,
) -> EraseReport:
    """Erase the finished runs that match.

    `drop_outputs` removes snapshots of cached files from a workspace, and returns those that it had to keep.
    """
    journal.attach(events=[Origin])
    found = _ErasePlan(journal, wanted, progress)
    entries, outputs = _cache_entries(journal, found)
    erased = found.runs
    if outputs and drop_outputs:
        outputs = set() if dry_run else set(drop_outputs(outputs))
    if not dry_run:
        for start in range(0, len(entries), _PAGE_SIZE):
            with journal.write() as tx:
                tx.prune(entries[start : start + _PAGE_SIZE])
        erased = _remove_runs(journal, found, progress)
        progress("scrubbing", 0, 1)
    scrubbed = not dry_run and journal.scrub()
    if not dry_run:
        progress("scrubbing", 1, 1)
    return EraseReport(
        erased=tuple(erased),
        cache_entries=len(entries),
        open=tuple(found.open),
        held=tuple(id for id in found.held if id not in erased),
        relatives=tuple(id for id in found.relatives if id not in erased),
        says=tuple(_says(journal, erased)),
        archives=tuple(dict.fromkeys(_archives(journal))),
        snapshots=tuple(sorted(found.snapshots | outputs)),
        scrubbed=scrubbed,
        notes=(*found.notes, *_notes(journal, is_unfinished=not (scrubbed or dry_run))),
        dry_run=dry_run,
    )


class _ErasePlan:
    """The runs to erase and those that must stay, read in short snapshots. Dicts are ordered sets."""

    def __init__(self, journal: Journal, wanted: Filter, progress: Progress) -> None:
        self.roots: list[str] = []
        self.runs: dict[str, None] = {}
        self.open: dict[str, None] = {}
        self.held: dict[str, None] = {}
        self.relatives: dict[str, None] = {}
        self.snapshots: set[str] = set()
        self.entries: set[str] = set()
        self.results: set[bytes] = set()
        """Digests of what the steps that name no cache entry gave."""
        self.versions: dict[str, int] = {}
        """How far each run's stream has been read."""
        with journal.read() as tx:
            ids = oldest_first(tx, wanted)
        self.notes = [] if ids else ["no run matches the filter: check how its names and values are spelt"]
        self._labels = dict(wanted.labels)
        for start in range(0, len(ids), _PAGE_SIZE):
            with journal.read() as tx:
                for id in ids[start : start + _PAGE_SIZE]:
                    if id not in self.runs and (run := runs.find(tx, id)) and wanted.matches(run):
                        self._consider(tx, run)
            progress("looking", min(start + _PAGE_SIZE, len(ids)), len(ids))

    def _consider(self, tx: Transaction, root: Run) -> None:
        if not root.status.ended:
            self.open[root.id] = None
            return
        members = list(families.started_by(tx, root))
        foreign = [
            run.id for run in members if any(run.labels.get(k, v) != v for k, v in self._labels.items())
        ]
        self.notes += (
            f"run {root.id!r} stays, since it started run {id!r}, which is labelled as another's: "
            "to take both, erase it by its id"
            for id in foreign[:1]
        )
        if foreign or not _can_be_erased(tx, members):
            self.held[root.id] = None
            self.open |= {run.id: None for run in members if not run.status.ended}
            return
        self.roots.append(root.id)
        for run in members:
            self.runs[run.id] = None
            self.relatives |= dict.fromkeys([*links.parents(tx, run.id), *links.children(tx, run.id)])
            self._read_steps(tx, run.id)

    def _read_steps(self, tx: Transaction, id: str) -> None:
        names: dict[str, str] = {}
        for record in runs.events_after(tx, id, 0):
            self.versions[id] = record.version
            match record.event:
                case e.StepStarted(step=step, name=name, snapshot=snapshot):
                    names[step] = name
                    self.snapshots.update(filter(None, [snapshot]))
                case e.StepCompleted(entry=entry) if entry:
                    self.entries.add(entry)
                case e.StepCompleted(step=step, value=value, cached=cached):
                    # An entry under a key that is an object may have been made by any action.
                    self.results.add(_digest("" if cached else names.get(step, ""), value))


def _can_be_erased(tx: Transaction, members: list[Run]) -> bool:
    return all(run.status.ended and not waits.waiting_on(tx, ending_topic(run.id)) for run in members)


def _digest(action: str, value: msgspec.Raw) -> bytes:
    return blake2b(f"{action}\0".encode() + bytes(value), digest_size=16).digest()


def _cache_entries(journal: Journal, found: _ErasePlan) -> tuple[list[str], set[str]]:
    """Return the streams of the cache entries that the runs made or used, and the snapshots of their files.

    0.1.0 recorded neither who made an entry nor who used it, so its entries are told by their result. To take
    one too many costs only that a sealed step runs again.
    """
    entries: dict[str, None] = {}
    outputs: set[str] = set()
    for record in journal.events(types=[e.ResultCached]) if found.runs else ():
        cached = record.event
        assert isinstance(cached, e.ResultCached)
        owner = e.owner_of_cache(record.stream)
        is_theirs = record.stream in found.entries or owner in found.runs or cached.run in found.runs
        results = (_digest(action, cached.value) for action in (cached.action, ""))
        if is_theirs or (not (owner or cached.run) and not found.results.isdisjoint(results)):
            entries[record.stream] = None
            if evidence := msgspec.json.decode(cached.evidence):
                outputs.add(evidence["outputs"])
    return list(entries), outputs


def _remove_runs(journal: Journal, found: _ErasePlan, progress: Progress) -> dict[str, None]:
    erased: dict[str, None] = {}
    remaining, taken = iter(found.roots), 0
    while taken < len(found.roots):
        batch = RemovalBatch()
        with journal.write() as tx:
            for id in islice(remaining, _PAGE_SIZE):
                taken += 1
                root = runs.find(tx, id)
                members = list(families.started_by(tx, root)) if root else []
                # One that has been retried since may have left entries that we have not seen.
                is_unchanged = all(
                    tx.version(e.stream_of(run.id)) == found.versions.get(run.id) for run in members
                )
                if is_unchanged and _can_be_erased(tx, members):
                    batch.add(tx, members)
                else:
                    found.held[id] = None
                if batch.is_full:
                    break
            remove(journal, tx, batch)
        erased |= {run.id: None for run in batch.runs}
        progress("erasing", taken, len(found.roots))
    return erased


def _says(journal: Journal, erased: Collection[str]) -> Iterator[str]:
    for record in journal.events(stream_prefix="square/", types=[Origin]) if erased else ():
        if isinstance(record.event, Origin) and record.event.run in erased:
            yield f"act/{record.event.index}"


def _archives(journal: Journal) -> Iterator[str]:
    for record in journal.events(stream=tombstones.STREAM):
        if isinstance(record.event, RunsPruned) and record.event.archive:
            yield record.event.archive


def _notes(journal: Journal, *, is_unfinished: bool) -> Iterator[str]:
    if is_unfinished:
        yield _NOT_SCRUBBED
    if is_url(journal.location):
        yield _POSTGRESQL
    with journal.read() as tx:
        stale = [name for name, entry in tx.catalog().items() if entry.missed_from == STALE]
    for name in stale:
        yield f"the projection {name!r} keeps its rows: attach it to the journal, and erase again"
