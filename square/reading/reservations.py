"""The says that a catch is writing out, which no other catch or host should show meanwhile.

A reservation is a lease and not a receipt. If its catch is killed, it runs out and the say is still unseen.
"""

from collections.abc import Collection

import msgspec

from journal import Lease, Transaction, WriteTransaction
from projections import square as facts
from projections.square.queries import stored_key

RESERVATION_MS = 5000

_KIND = "square.reservation"


def reserved(tx: Transaction, name: str) -> dict[int, int]:
    """Return when each of a participant's reservations runs out, by the index of its say."""
    leases = tx.leases(_KIND)
    lease = leases.get(stored_key(name))
    if lease is None or lease.holder != _build_id(tx):
        return {}
    now, ends = leases.now, msgspec.json.decode(lease.note, type=dict[int, int])
    # After the clock has jumped back, an end may lie further ahead than any reservation lasts.
    return {index: end for index, end in ends.items() if 0 < end - now <= 2 * RESERVATION_MS}


def reserve(tx: WriteTransaction, name: str, indexes: Collection[int]) -> None:
    """Reserve says for a participant."""
    _store(tx, name, reserved(tx, name) | dict.fromkeys(indexes, tx.leases(_KIND).now + RESERVATION_MS))


def release(tx: WriteTransaction, name: str, indexes: Collection[int]) -> None:
    """End the reservations of these says."""
    _store(tx, name, {index: end for index, end in reserved(tx, name).items() if index not in indexes})


def _store(tx: WriteTransaction, name: str, ends: dict[int, int]) -> None:
    leases, key, build = tx.leases(_KIND), stored_key(name), _build_id(tx)
    if ends:
        leases.put(Lease(key, build, leases.now, max(ends.values()), msgspec.json.encode(ends).decode()))
    else:
        leases.remove(key, build)


def _build_id(tx: Transaction) -> str:
    """Indexes start again when a square is built anew, so a reservation holds for one build."""
    return str(facts.header(tx).built)
