"""The ledger's projection."""

from journal import Event, Tables
from projections.host import binding_index, evidence_index
from projections.host.events import Attempted, Bound, Cancelled, Unbound
from projections.projection import Projection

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
