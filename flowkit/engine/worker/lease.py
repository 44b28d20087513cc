"""A worker's claim to be alive, and its judgement of the others'."""

import time
from typing import NamedTuple

from flowkit.engine.settings import Settings
from flowkit.runs import limits, transitions
from flowkit.runs.crashes import orphan_all
from flowkit.runs.lookup import existing
from journal import Journal, Lease, Transaction, WriteTransaction
from journal.lease_holder import LeaseHolder
from projections.flows import runs

_KIND = "worker"
_HEARTBEATS_PER_LEASE = 6
_LEASES_FOR_THE_BUSY = 20
"""A process that is deadlocked looks busy too, so it does not keep its runs for ever."""
_SECONDS_TO_RECONNECT = 3.0
"""A lease may have run out because nobody could write. Its holder gets this long once somebody can."""
_MOST_DOUBLINGS = 4
"""A death on another machine is not noticed until the longer lease has run out."""
_LOOK_AGAIN_MS = 250


class Death(NamedTuple):
    """A worker's last lease, and the run that was parked for killing it, if one was."""

    lease: Lease | None
    culprit: str | None


class WorkerLease:
    """Held by a worker that owns runs. When it runs out, or the process dies, others free those runs.

    Safety does not depend on it: a worker that was wrongly given up is fenced out by the run's own stream.
    """

    def __init__(self, journal: Journal, settings: Settings, id: str) -> None:
        self.id = id
        self.crashes = 0
        """The most workers that a run in hand has lost. Each doubles the lease, so a slow step gets done."""
        self.heartbeat_seconds = settings.lease / 1000 / _HEARTBEATS_PER_LEASE
        self._holder = LeaseHolder(journal)
        self._journal = journal
        self._clock = journal.clock
        self._overdue: dict[str, tuple[Lease, float]] = {}
        """Other workers' leases that have run out, each with when a write of ours first saw so."""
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
            lasts = self._settings.lease << min(self.crashes, _MOST_DOUBLINGS)
            self._holder.take(tx.leases(_KIND), self.id, self.id, lasts)

    def others(self, tx: Transaction) -> tuple[list[str], int | None]:
        """Return the workers that are dead, and when the first lease of another owner runs out."""
        leases = tx.leases(_KIND)
        held = {lease.name: lease for lease in leases.all() if lease.name != self.id}
        owners = {owner for owner in runs.owners(tx) if owner != self.id}
        self._overdue = {name: seen for name, seen in self._overdue.items() if held.get(name) == seen[0]}
        dead = [name for name in owners | held.keys() if self._seems_dead(name, held.get(name), leases.now)]
        left = [held[owner].expires_at - leases.now for owner in owners & held.keys()]
        return dead, tx.now + min(each if each > 0 else _LOOK_AGAIN_MS for each in left) if left else None

    def release_dead_worker(self, tx: WriteTransaction, worker: str) -> Death | None:
        """Free a worker's runs if it is still dead. Give its lease to `remove_stale` after the commit."""
        leases = tx.leases(_KIND)
        if not self._seems_dead(worker, lease := leases.get(worker), leases.now):
            return None
        if lease and worker not in self._overdue and self._patience(lease):
            self._overdue[worker] = lease, time.monotonic()
            return None
        leases.remove(worker, worker)
        limits.free_slots(tx, worker)
        return Death(lease, orphan_all(tx, worker, self._settings.max_crashes))

    def remove_stale(self, lease: Lease) -> None:
        self._holder.remove_stale(lease)

    def leave(self, tx: WriteTransaction) -> None:
        for id in runs.owned_by(tx, self.id):
            transitions.release(tx, existing(tx, id), "its worker has closed")
        tx.leases(_KIND).remove(self.id, self.id)
        limits.free_slots(tx, self.id)

    def close(self) -> None:
        self._holder.close()

    def _seems_dead(self, worker: str, lease: Lease | None, now: int) -> bool:
        if self._holder.is_held(lease, now):
            self._overdue.pop(worker, None)
            return False
        if lease is None or worker not in self._overdue:
            return True
        return time.monotonic() - self._overdue[worker][1] >= self._patience(lease)

    def _patience(self, lease: Lease) -> float:
        """Return for how many more seconds the holder of a lease that has run out keeps its runs."""
        if self._journal.has_died(lease.note):
            return 0
        length = (lease.expires_at - lease.renewed_at) / 1000
        match self._journal.is_at_work(lease.note):
            case None:
                return min(length, _SECONDS_TO_RECONNECT)
            case is_at_work:
                return length * _LEASES_FOR_THE_BUSY if is_at_work else 0
