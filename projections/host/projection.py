"""The ledger's projection, and appending to the ledger, which also removes its oldest days."""

from journal import Event, Tables, WriteTransaction
from projections.host import binding_index, evidence_index
from projections.host.events import Attempted, Bound, Cancelled, Unbound, stream_at
from projections.host.model import DAY_MS, RETENTION_MS
from projections.projection import Projection
from projections.square.text import escape

_DAYS = "CREATE TABLE host_days (stream TEXT PRIMARY KEY, began_at BIGINT NOT NULL);"

PROJECTION = Projection("host", version=1, schema=binding_index.SCHEMA + evidence_index.SCHEMA + _DAYS)

PROJECTION.on(Bound)(binding_index.put)
PROJECTION.on(Cancelled)(binding_index.cancel)
PROJECTION.on(Unbound)(binding_index.end)
PROJECTION.on(Attempted)(evidence_index.put)


@PROJECTION.on(Bound, Cancelled, Unbound, Attempted)
def _note_day(tx: Tables, event: Event) -> None:
    if tx.record.version == 1:
        tx.execute("INSERT INTO host_days VALUES (?, ?)", (tx.record.stream, tx.record.at))


def record(tx: WriteTransaction, event: Event) -> None:
    """Append an event. The first of each day removes the days that are wholly past retention."""
    stream = stream_at(tx.now)
    if tx.version(stream) == 0:
        old = tx.execute("SELECT stream FROM host_days WHERE began_at < ?", (tx.now - RETENTION_MS - DAY_MS,))
        if old:
            tx.prune(stream for (stream,) in old)
    tx.append(stream, escape(event))
