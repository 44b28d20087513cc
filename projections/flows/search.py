"""Finding runs by flow, status, label, id and time, newest first.

`flow_runs_by_status` has a part for each status and flow, in the order of time. A search merges the parts
that it needs. So one index serves every filter but labels and ids.

With labels, several lists hold all the matches of a part: that of each label, and of each two. Every stretch
of time is read from whichever is sparsest there.

No list is in the order of both id and time. So the log is cut into blocks, and the ids that started in each
are indexed: one look at a block tells if it has any with a prefix. A search for a prefix goes by the parts
and by the blocks in turn, each from where the other stopped, so it skips whatever either can skip.
"""

from collections.abc import Iterable, Iterator, Mapping
from heapq import merge
from itertools import cycle, islice
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec import Struct

from journal import Transaction
from journal.core.envelope import MAX_INTEGER
from projections.flows import runs
from projections.flows.events import Status
from projections.flows.label_index import keys_of, pairs_of
from projections.flows.projection import BLOCK_EVENTS
from projections.flows.runs import Run

Place: TypeAlias = tuple[int, int]
"""When a run started, and the position of that event. Clocks jump, so neither gives the other's order."""

_FIRST_BATCH, _LARGEST_BATCH, _LONGEST_STRETCH = 8, 512, 4096
_FEW_IDS = 128
_FIRST_TURN = 64
"""How many entries a search for a prefix reads in vain before it tries the blocks. A block costs as much."""

_HAS_MORE_IDS = "SELECT 1 FROM flow_runs WHERE id >= ? AND id < ? ORDER BY id LIMIT 1 OFFSET ?"
_BETWEEN = "(started_at, position) >= (?, ?) AND (started_at, position) < (?, ?)"
_NEWEST_FIRST = "ORDER BY started_at DESC, position DESC"
_BLOCK = f"position / {BLOCK_EVENTS}"
_BLOCKS_WITH_IDS = f"""
    WITH RECURSIVE blocks (block) AS (
        SELECT CAST(-1 AS BIGINT)
        UNION ALL
        SELECT (SELECT {_BLOCK} FROM flow_runs WHERE {_BLOCK} > block ORDER BY {_BLOCK} LIMIT 1)
        FROM blocks WHERE block IS NOT NULL)
    SELECT block, (
        SELECT started_at FROM flow_runs WHERE {_BLOCK} = block AND {_BETWEEN} {_NEWEST_FIRST} LIMIT 1)
    FROM blocks
    WHERE (SELECT id FROM flow_runs WHERE {_BLOCK} = block AND id >= ? ORDER BY id LIMIT 1) < ?"""


class _List(NamedTuple):
    """Entries of an index that are in the order of time, and the condition for the runs of some of them."""

    entries: str
    values: tuple[object, ...]
    condition: str
    condition_values: tuple[object, ...] = ()


class _Progress(NamedTuple):
    """A search has come to a place. It has found a run there, or has read some entries in vain."""

    place: Place
    entries: int = 0
    run: Run | None = None


class Filter(Struct, frozen=True):
    """What a run must have, all of it. The default takes any run."""

    flow: str | None = None
    statuses: tuple[Status, ...] = ()
    labels: Mapping[str, str] = {}
    ids: tuple[str, str] | None = None
    """The least id, and the least beyond it that does not match."""
    since: int = -MAX_INTEGER
    until: int = MAX_INTEGER

    def matches(self, run: Run) -> bool:
        return (
            self.flow in (None, run.flow)
            and (not self.statuses or run.status in self.statuses)
            and self.labels.items() <= run.labels.items()
            and (self.ids is None or self.ids[0] <= run.id < self.ids[1])
            and self.since <= run.started_at < self.until
        )


def place_of(run: Run) -> Place:
    return run.started_at, run.position


def place_at(tx: Transaction, position: int) -> Place:
    """Return the place of the run that started at a position, or about there if it has been pruned."""
    rows = tx.execute("SELECT at FROM events WHERE position >= ? ORDER BY position LIMIT 1", (position,))
    return rows[0][0] if rows else MAX_INTEGER, position


def page(tx: Transaction, wanted: Filter, *, before: Place | None = None, limit: int | None) -> list[Run]:
    """Return the newest runs that match, of those that started before a place."""
    return list(islice(matching(tx, wanted, before), limit))


def matching(tx: Transaction, wanted: Filter, before: Place | None = None) -> Iterator[Run]:
    """Yield the runs that match, newest first, of those that started before a place."""
    end = min((wanted.until, 0), before or (MAX_INTEGER, 0))
    return filter(wanted.matches, _candidates(tx, wanted, end))


def count(tx: Transaction, wanted: Filter) -> int:
    """Return how many runs match."""
    if wanted.ids or len(wanted.labels) > 1:
        return sum(1 for _ in matching(tx, wanted))
    keys = keys_of(wanted.labels)
    sql = (
        f"SELECT count(*) FROM {'flow_labels WHERE label = ? AND' if keys else 'flow_runs WHERE'} "
        "status = ? AND flow = ? AND started_at >= ? AND started_at < ?"
    )
    return sum(
        tx.execute(sql, (*keys, *part, wanted.since, wanted.until))[0][0] for part in _parts(tx, wanted)
    )


def _parts(tx: Transaction, wanted: Filter) -> Iterator[tuple[str, str]]:
    for status in wanted.statuses or Status:
        for flow in runs.flows_in(tx, status.value) if wanted.flow is None else [wanted.flow]:
            yield status.value, flow


def _candidates(tx: Transaction, wanted: Filter, end: Place) -> Iterator[Run]:
    if wanted.ids is None:
        yield from (progress.run for progress in _merged(_by_part(tx, wanted, end)) if progress.run)
    elif not tx.execute(_HAS_MORE_IDS, (*wanted.ids, _FEW_IDS)):
        yield from _newest_by_id(tx, wanted, end)
    else:
        yield from _by_part_and_block(tx, wanted, end)


def _by_part_and_block(tx: Transaction, wanted: Filter, end: Place) -> Iterator[Run]:
    entries_per_turn = _FIRST_TURN
    for searches in cycle((_by_part, _by_block)):
        entries = 0
        for progress in _merged(searches(tx, wanted, end)):
            end, entries = min(end, progress.place), entries + progress.entries
            if progress.run:
                yield progress.run
                entries = 0
            elif entries > entries_per_turn:
                break
        else:
            return
        entries_per_turn *= 2


def _merged(searches: Iterable[Iterator[_Progress]]) -> Iterator[_Progress]:
    # Parts share the lists of pairs, so one may come to the very place at which another has a run.
    return merge(*searches, key=lambda each: (each.place, bool(each.run)), reverse=True)


def _by_part(tx: Transaction, wanted: Filter, end: Place) -> Iterator[Iterator[_Progress]]:
    return (_newest_in_part(tx, wanted, part, end) for part in _parts(tx, wanted))


def _by_block(tx: Transaction, wanted: Filter, end: Place) -> Iterator[Iterator[_Progress]]:
    assert wanted.ids is not None
    for block, latest in tx.execute(_BLOCKS_WITH_IDS, (wanted.since, 0, *end, *wanted.ids)):
        if latest is not None:
            yield _newest_in_block(tx, wanted, block, latest, end)


def _newest_in_block(
    tx: Transaction, wanted: Filter, block: int, latest: int, end: Place
) -> Iterator[_Progress]:
    """Yield the runs of one block, newest first. It is not read until the search has come to its time."""
    yield _Progress((latest, (block + 1) * BLOCK_EVENTS), _FIRST_TURN)
    yield from (_Progress(place_of(run), run=run) for run in _newest_by_id(tx, wanted, end, block))


def _newest_in_part(
    tx: Transaction, wanted: Filter, part: tuple[str, str], end: Place
) -> Iterator[_Progress]:
    """Yield the runs of one status and flow, newest first, and how far the search has got between them.

    That lets the searches of other statuses and flows go on.
    """
    lists, start = _lists(wanted, part), (wanted.since, 0)
    prefilter, prefilter_values = _prefilter(wanted)
    stretch = most = _FIRST_BATCH
    while True:
        sparsest, reach = _sparsest(tx, lists, start, end, stretch)
        values = (*sparsest.condition_values, *sparsest.values, *reach, *end, *prefilter_values, most)
        batch = runs.read(tx, f"{sparsest.condition}{prefilter} {_NEWEST_FIRST} LIMIT ?", *values)
        yield from (_Progress(place_of(run), run=run) for run in batch)
        if len(batch) == most:
            end = place_of(batch[-1])
            stretch = most = min(4 * most, _LARGEST_BATCH)
        elif reach == start:
            return
        else:
            yield _Progress(end := reach, stretch)
            stretch = min(2 * stretch, _LONGEST_STRETCH)


def _lists(wanted: Filter, part: tuple[str, str]) -> list[_List]:
    """Return the lists of which each holds all the matches of a part."""
    in_part = "status = ? AND flow = ?"
    if not wanted.labels:
        return [_List(f"flow_runs WHERE {in_part}", part, f"{in_part} AND {_BETWEEN}")]
    labelled, paired = (
        f"flow_labels WHERE label = ? AND {in_part}",
        "flow_label_pairs AS entry WHERE pair = ?",
    )
    its_run = (
        f"(SELECT id FROM flow_runs WHERE {in_part} "
        "AND started_at = entry.started_at AND position = entry.position)"
    )
    return [
        *(
            _List(paired, (pair,), f"id IN (SELECT {its_run} FROM {paired} AND {_BETWEEN})", part)
            for pair in pairs_of(part[1], wanted.labels)
        ),
        *(
            _List(labelled, (key, *part), f"id IN (SELECT run FROM {labelled} AND {_BETWEEN})")
            for key in keys_of(wanted.labels)
        ),
    ]


def _sparsest(
    tx: Transaction, lists: list[_List], start: Place, end: Place, entries: int
) -> tuple[_List, Place]:
    """Return the list in which so many entries reach furthest back, and the place that they reach."""
    reaches: list[Place] = []
    for each in lists:
        sql = (
            f"SELECT started_at, position FROM {each.entries} AND {_BETWEEN} {_NEWEST_FIRST} LIMIT 1 OFFSET ?"
        )
        if not (rows := tx.execute(sql, (*each.values, *start, *end, entries - 1))):
            return each, start
        reaches.append((rows[0][0], rows[0][1]))
    return lists[reaches.index(min(reaches))], min(reaches)


def _newest_by_id(tx: Transaction, wanted: Filter, end: Place, block: int | None = None) -> Iterator[Run]:
    """Yield the runs in a range of ids, newest first. Each batch sorts them all, so batches grow fast."""
    assert wanted.ids is not None
    prefilter, values = _prefilter(msgspec.structs.replace(wanted, ids=None))
    if wanted.flow is not None:
        prefilter, values = f"{prefilter} AND flow || '' = ?", [*values, wanted.flow]
    if wanted.statuses:
        prefilter += f" AND status || '' IN ({', '.join('?' * len(wanted.statuses))})"
        values += (status.value for status in wanted.statuses)
    if block is not None:
        prefilter, values = f"{prefilter} AND {_BLOCK} = ?", [*values, block]
    # Ids mostly rise with time, and then a sort that begins with the highest keeps few of the rows.
    newest = (
        "id IN (SELECT id FROM (SELECT id, started_at, position FROM flow_runs WHERE id >= ? AND id < ? "
        f"AND {_BETWEEN}{prefilter} ORDER BY id DESC LIMIT {MAX_INTEGER}) AS found "
        f"{_NEWEST_FIRST} LIMIT ?) {_NEWEST_FIRST}"
    )
    most = 4 * _FIRST_BATCH
    while True:
        yield from (batch := runs.read(tx, newest, *wanted.ids, wanted.since, 0, *end, *values, most))
        if len(batch) < most:
            return
        end, most = place_of(batch[-1]), 8 * most


def _prefilter(wanted: Filter) -> tuple[str, list[object]]:
    """Return conditions that keep most of what does not match from being read. No index can serve them."""
    sql, values = "", list[object]()
    for name, value in wanted.labels.items():
        sql += " AND replace(labels, ?, '') <> labels"
        values.append(msgspec.json.encode({name: value})[1:-1].decode())
    if wanted.ids:
        sql += " AND id || '' >= ? AND id || '' < ?"
        values += wanted.ids
    return sql, values
