"""The leases of waiting catches. They are rows and not events, so waiting never grows the log."""

import msgspec

from journal import Lease, Transaction, WriteTransaction
from projections.square.model import MAX_INDEX, CatchLease, Time
from projections.square.participant_index import owner_of
from projections.square.text import escape, unescape

KIND = "square.catch"


def lease_time(tx: Transaction) -> int:
    """Return the time by which leases are judged and renewed."""
    return tx.leases(KIND).now


def lease(tx: Transaction, name: str) -> CatchLease | None:
    """Return a participant's lease, fresh or not."""
    row = tx.leases(KIND).get(escape(owner_of(tx, name)))
    return None if row is None else _decode(row)


def all_leases(tx: Transaction) -> dict[str, CatchLease]:
    """Return every lease, by the exact spelling of its owner."""
    return {unescape(row.name): _decode(row) for row in tx.leases(KIND).all()}


def put_lease(tx: WriteTransaction, name: str, new: CatchLease) -> None:
    """Give a participant a lease, in place of any other."""
    store_lease(tx, owner_of(tx, name), new)


def store_lease(tx: WriteTransaction, owner: str, new: CatchLease) -> None:
    """Like `put_lease`, under exactly this spelling."""
    # The note holds all of it, since the row's own columns cannot hold a migrated fraction.
    note = msgspec.json.encode(escape(new)).decode()
    times = _whole(new.heartbeat_at), _whole(new.expires_at)
    tx.leases(KIND).put(Lease(escape(owner), escape(new.lease_id), *times, note))


def remove_lease(tx: WriteTransaction, name: str, lease_id: str) -> bool:
    """Drop a participant's lease if it is still this one, and say whether it was."""
    return tx.leases(KIND).remove(escape(owner_of(tx, name)), escape(lease_id))


def clear_leases(tx: WriteTransaction) -> None:
    """Drop every lease."""
    for row in tx.leases(KIND).all():
        tx.leases(KIND).remove(row.name, row.holder)


def _decode(row: Lease) -> CatchLease:
    return unescape(msgspec.json.decode(row.note, type=CatchLease))


def _whole(at: Time) -> int:
    return int(max(-MAX_INDEX, min(at, MAX_INDEX)))
