"""Appending to the ledger, and forgetting."""

from journal import Event, WriteTransaction
from projections.host.events import stream_at
from projections.host.model import DAY_MS, RETENTION_MS
from projections.square.text import escape


def record(tx: WriteTransaction, event: Event) -> None:
    """Append an event. The first of each day removes the days that are wholly past retention."""
    stream = stream_at(tx.now)
    if tx.version(stream) == 0:
        old = tx.execute("SELECT stream FROM host_days WHERE began_at < ?", (tx.now - RETENTION_MS - DAY_MS,))
        if old:
            tx.prune(stream for (stream,) in old)
    tx.append(stream, escape(event))
