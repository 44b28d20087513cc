"""A worker's claim to be alive, and its judgement of the others'."""

import os
import time

from flowkit.engine.settings import Settings
from flowkit.runs import transitions
from flowkit.runs.crashes import orphan
from flowkit.runs.lookup import existing
from journal import Journal, Lease, Transaction, WriteTransaction
from journal.lease_holder import LeaseHolder
from projections.flows import runs

_KIND = "worker"
_HEARTBEATS_PER_LEASE = 6


class WorkerLease:
    """Held by a worker that owns runs. When it runs out, or the process dies, others free those runs.

    Safety does not depend on it: a worker that was wrongly given up is fenced out by the run's own stream.
    """

    def __init__(self, journal: Journal, settings: Settings) -> None:
        self.id = f"{os.uname().nodename}:{os.getpid()}:{os.urandom(4).hex()}"
        self.heartbeat_seconds = settings.lease / 1000 / _HEARTBEATS_PER_LEASE
        self._holder = LeaseHolder(journal)
        self._clock = journal.clock
        self._settings = settings
        self._renewed_in: WriteTransaction | None = None
        self.note_heartbeat()

    @property
    def was_taken(self) -> bool:
        return self._renewed_in is not None

    @property
    def is_heartbeat_due(self) -> bool:
        """By real time, or by the journal's clock, which may have jumped."""
        real, on_clock = (
            time.monotonic() - self._beat_real,
            abs(self._clock.now() - self._beat_on_clock) / 1000,
        )
        return max(real, on_clock) >= self.heartbeat_seconds

    def note_heartbeat(self) -> None:
        self._beat_real, self._beat_on_clock = time.monotonic(), self._clock.now()

    def renew(self, tx: WriteTransaction) -> None:
        """Take or extend the lease, once in a commit. So call it last, where it cannot be undone."""
        if tx is not self._renewed_in:
            self._renewed_in = tx
            self._holder.take(tx.leases(_KIND), self.id, self.id, self._settings.lease)

    def others(self, tx: Transaction) -> tuple[list[str], int | None]:
        """Return the workers that are dead, and when the first lease of another owner runs out."""
        leases = tx.leases(_KIND)
        held = {lease.name: lease for lease in leases.all() if lease.name != self.id}
        owners = {owner for owner in runs.owners(tx) if owner != self.id}
        dead = [name for name in owners | held.keys() if not self._holder.is_held(held.get(name), leases.now)]
        expiries = [held[owner].expires_at for owner in owners & held.keys()]
        return dead, min(expiries) - leases.now + tx.now if expiries else None

    def release_dead_worker(self, tx: WriteTransaction, worker: str) -> Lease | None:
        """Free a worker's runs if it is still dead. Give its lease to `remove_stale` after the commit."""
        leases = tx.leases(_KIND)
        if self._holder.is_held(lease := leases.get(worker), leases.now):
            return None
        leases.remove(worker, worker)
        for id in runs.owned_by(tx, worker):
            orphan(tx, id, worker, self._settings.max_crashes)
        return lease

    def remove_stale(self, lease: Lease) -> None:
        self._holder.remove_stale(lease)

    def leave(self, tx: WriteTransaction) -> None:
        for id in runs.owned_by(tx, self.id):
            transitions.release(tx, existing(tx, id), "its worker has closed")
        tx.leases(_KIND).remove(self.id, self.id)

    def close(self) -> None:
        self._holder.close()
