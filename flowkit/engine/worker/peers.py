"""The other workers that could take a run, so that a burst is shared and does not go to whoever looks first.

A worker that has peers says in a lease what it serves. Each leaves a ready run to a peer that owns fewer.
That is only advisory: claims decide, and a run that the peer does not claim soon is taken after all.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from flowkit.runs.topics import pool_topic
from journal import Lease, Transaction, WriteTransaction
from projections.flows import runs
from projections.flows.runs import Ready

OFFERS = "worker_offer"
PATIENCE_SECONDS = 0.25


class Offer(msgspec.Struct, frozen=True):
    """The flows that a worker knows, and the most runs that it would drive for each pool that it serves."""

    flows: frozenset[str]
    pools: dict[str, int]


class Peers:
    """What one worker knew of the others at its last look."""

    def __init__(self, worker: str) -> None:
        self.is_announced = True
        """Whether the others, if there are any, know what this worker serves."""
        self.left: tuple[str, float] | None = None
        """The first run that is being left to them, and since when in real time."""
        self._worker = worker
        self._offers: dict[str, Offer] = {}
        self._loads: dict[str, int] = {}

    def look(self, tx: Transaction, others: list[str], own: Callable[[], Offer]) -> None:
        """Read what the other live workers serve, and how many runs each has."""
        leases = tx.leases(OFFERS).all() if others else []
        offers = {lease.name: msgspec.json.decode(lease.note, type=Offer) for lease in leases}
        self.is_announced = not others or offers.get(self._worker) == own()
        self._offers = {name: offers[name] for name in others if name in offers}
        self._loads = runs.count_by_owner(tx) if self._offers else {}

    def announce(self, tx: WriteTransaction, own: Offer) -> None:
        leases = tx.leases(OFFERS)
        leases.put(
            Lease(self._worker, self._worker, leases.now, leases.now, msgspec.json.encode(own).decode())
        )
        tx.ring(*map(pool_topic, own.pools))

    def has_one_less_busy(self, pool: str, flow: str, owned_count: int) -> bool:
        return any(self._less_busy(pool, flow, owned_count, Counter(self._loads)))

    def share(self, ready: list[Ready], owned_count: int) -> list[Ready]:
        """Return those of the ready runs that this worker should take."""
        mine: list[Ready] = []
        left: list[str] = []
        loads = Counter(self._loads)
        for run in ready:
            peers = self._less_busy(run.pool, run.flow, owned_count + len(mine), loads)
            if peer := min(peers, key=loads.__getitem__, default=None):
                loads[peer] += 1
                left.append(run.id)
            else:
                mine.append(run)
        if not (self.left and self.left[0] in left):
            self.left = (left[0], time.monotonic()) if left else None
        return ready if self.left and time.monotonic() - self.left[1] >= PATIENCE_SECONDS else mine

    def _less_busy(self, pool: str, flow: str, owned_count: int, loads: Counter[str]) -> Iterator[str]:
        for name, offer in self._offers.items():
            if flow in offer.flows and loads[name] < min(owned_count, offer.pools.get(pool, 0)):
                yield name
