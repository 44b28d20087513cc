"""What is left of pruned runs: enough to reserve their ids, and to say what became of them."""

from typing import NamedTuple

from msgspec import Struct

from journal import Event, Tables, Transaction
from projections.flows.events import Status
from projections.flows.label_index import remove_pairs
from projections.flows.projection import PROJECTION

STREAM = "flows/pruned"

_ROWS_OF_A_RUN = (
    "flow_runs WHERE id",
    "flow_labels WHERE run",
    "flow_links WHERE parent",
    "flow_links WHERE child",
    "flow_waits WHERE run",
    "flow_slots WHERE run",
    "flow_signals WHERE run",
    "flow_messages WHERE run",
    "flow_message_keys WHERE run",
    "flow_questions WHERE run",
    "flow_schedule_times WHERE run",
)


class Tombstone(Struct, frozen=True, array_like=True):
    """How a run had ended."""

    id: str
    flow: str
    status: Status
    ended_at: int


class RunsPruned(Event, tag="flow.pruned", omit_defaults=True):
    """The events of these runs are removed in this commit. It is a replay's only trace of them."""

    runs: tuple[Tombstone, ...]
    archive: str = ""
    """The journal that they were copied to, if any."""


class PrunedRun(NamedTuple):
    """A tombstone, and the prune that left it."""

    run: Tombstone
    pruned_at: int
    archive: str


def find(tx: Transaction, run: str) -> PrunedRun | None:
    """Return what is known of a run, if it was pruned."""
    for (version,) in tx.execute("SELECT version FROM flow_tombstones WHERE id = ?", (run,)):
        record = tx.event(STREAM, version)
        if record and isinstance(event := record.event, RunsPruned):
            return next(
                (PrunedRun(each, record.at, event.archive) for each in event.runs if each.id == run), None
            )
    return None


@PROJECTION.on(RunsPruned)
def _replace_with_tombstones(tx: Tables, event: RunsPruned) -> None:
    ids = [run.id for run in event.runs]
    for id in ids:
        remove_pairs(tx, id)
    for rows in _ROWS_OF_A_RUN:
        tx.execute(f"DELETE FROM {rows} IN ({', '.join('?' * len(ids))})", ids)
    for id in ids:
        tx.execute("INSERT INTO flow_tombstones VALUES (?, ?)", (id, tx.record.version))
