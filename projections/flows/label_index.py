"""The indexes by which `search` finds runs by their labels. They hold digests, and no label's text.

`flow_labels` has a row for each label of a run, which follows the run's status. `flow_label_pairs` has one
for each two of them, since two labels may each be common and yet seldom occur together. There are more of
those, so they are small, and are written only once.
"""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import combinations
from typing import Any

import msgspec

from journal import Event, Tables
from projections.flows import events as e
from projections.flows import runs
from projections.flows.events import run_of
from projections.flows.projection import PROJECTION


def keys_of(labels: Mapping[str, str]) -> list[str]:
    """Return the digest of each label. A digest fits in an index, however long the label is."""
    return [blake2b(ascii(label).encode(), digest_size=12).hexdigest() for label in labels.items()]


def pairs_of(flow: str, labels: Mapping[str, str]) -> Iterator[int]:
    """Yield a 64-bit digest of each pair of a run's labels. A search checks the labels of what it finds."""
    for pair in combinations(sorted(labels.items()), 2):
        yield int.from_bytes(blake2b(ascii((flow, pair)).encode(), digest_size=8).digest(), signed=True)


def remove_pairs(tx: Tables, run: str) -> None:
    """Remove a run's pairs, which can be found only while it still has its row."""
    sql = "DELETE FROM flow_label_pairs WHERE pair = ? AND started_at = ? AND position = ?"
    tx.execute_many(sql, _pair_rows(tx, run))


def _pair_rows(tx: Tables, run: str) -> Iterator[tuple[int, int, int]]:
    sql = "SELECT flow, labels, started_at, position FROM flow_runs WHERE id = ? AND labels IS NOT NULL"
    for flow, labels, started_at, position in tx.execute(sql, (run,)):
        yield from ((pair, started_at, position) for pair in pairs_of(flow, msgspec.json.decode(labels)))


# These run after the handlers of `runs`, whose row they copy from.
@PROJECTION.on(e.RunStarted, e.RunLabelled)
def _index(tx: Tables, event: Any) -> None:
    if not event.labels:
        return
    run = run_of(tx.record.stream)
    tx.execute_many(
        "INSERT INTO flow_labels SELECT id, ?, status, flow, started_at, position FROM flow_runs "
        "WHERE id = ? ON CONFLICT DO NOTHING",
        ((key, run) for key in keys_of(event.labels)),
    )
    if len(event.labels) > 1 or isinstance(event, e.RunLabelled):
        sql = "INSERT INTO flow_label_pairs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        tx.execute_many(sql, _pair_rows(tx, run))


@PROJECTION.on(*runs.STATUS_CHANGES)
def _follow_status(tx: Tables, event: Event) -> None:
    sql = "UPDATE flow_labels SET status = (SELECT status FROM flow_runs WHERE id = run) WHERE run = ?"
    tx.execute(sql, (run_of(tx.record.stream),))
