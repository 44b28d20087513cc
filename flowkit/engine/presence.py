"""A worker's claim to be alive, and its judgement of the others'.

A worker that owns runs holds a lease, which it renews, and a lifeline, which the system takes from it
when it dies. Either one lost frees its runs. Neither is needed for safety: a worker that was wrongly
given up is fenced out by the run's own stream.
"""

import os
from functools import cached_property

from flowkit.engine.settings import Settings
from flowkit.runs.crashes import orphan
from flowkit.runs.waking import grant_slots, nudge
from journal import Journal, Lease, Transaction, WriteTransaction
from journal.core.store import LivenessLock
from projections.flows import Status, runs
from projections.flows.events import RunParked, stream_of

_KIND = "worker"


class Presence:
    def __init__(self, journal: Journal, settings: Settings) -> None:
        self.id = f"{os.uname().nodename}:{os.getpid()}:{os.urandom(4).hex()}"
        self._journal = journal
        self._lease = settings.lease
        self._max_crashes = settings.max_crashes
        self._renewed_in: WriteTransaction | None = None

    @cached_property
    def _lifeline(self) -> LivenessLock:
        return self._journal.liveness_lock()

    def renew(self, tx: WriteTransaction) -> None:
        """Take or extend the lease, once in a commit. So call it last, where it cannot be undone."""
        if tx is not self._renewed_in:
            self._renewed_in = tx
            leases = tx.leases(_KIND)
            leases.put(Lease(self.id, self.id, leases.now, leases.now + self._lease, self._lifeline.proof))

    def others(self, tx: Transaction) -> tuple[list[str], int | None]:
        """Return the workers that are gone, and when the first lease of another owner runs out."""
        leases = tx.leases(_KIND)
        held = {lease.name: lease for lease in leases.all() if lease.name != self.id}
        owners = {owner for owner in runs.owners(tx) if owner != self.id}
        gone = [name for name in owners | held.keys() if self._is_gone(held.get(name), leases.now)]
        expiries = [held[owner].expires_at for owner in owners & held.keys()]
        return gone, min(expiries) - leases.now + tx.now if expiries else None

    def succeed(self, tx: WriteTransaction, worker: str) -> str:
        """Free the runs of a worker that is gone, and return the proof of its lifeline."""
        leases = tx.leases(_KIND)
        lease = leases.get(worker)
        if not self._is_gone(lease, leases.now):
            return ""
        leases.remove(worker, worker)
        for id in runs.owned_by(tx, worker):
            orphan(tx, id, worker, self._max_crashes)
        grant_slots(tx)
        return lease.note if lease else ""

    def release(self, tx: WriteTransaction, ids: list[str], why: str) -> None:
        for id in ids:
            tx.append(stream_of(id), RunParked(Status.PENDING, "released", detail=why))
            nudge(tx, id)
        grant_slots(tx)

    def leave(self, tx: WriteTransaction) -> None:
        self.release(tx, runs.owned_by(tx, self.id), "its worker has closed")
        tx.leases(_KIND).remove(self.id, self.id)

    @property
    def has_worked(self) -> bool:
        return self._renewed_in is not None

    def close(self) -> None:
        if "_lifeline" in vars(self):
            self._lifeline.close()

    def _is_gone(self, lease: Lease | None, now: int) -> bool:
        return lease is None or lease.expires_at <= now or self._journal.has_died(lease.note)
