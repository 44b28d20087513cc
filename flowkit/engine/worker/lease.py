"""A worker's own lease, and its detection of dead workers from theirs."""

import time
from typing import NamedTuple

from flowkit.engine.settings import Settings
from flowkit.engine.worker.peers import OFFERS
from flowkit.runs import limits, transitions
from flowkit.runs.crashes import release_runs_of
from flowkit.runs.lookup import existing
from flowkit.runs.stats import WORKERS
from journal import Journal, Lease, Transaction, WriteTransaction
from journal.lease_holder import LeaseHolder
from projections.flows import runs

_HEARTBEATS_PER_LEASE = 6
_HEARTBEATS_PER_IDLE_ONE = 3
_LEASES_FOR_THE_BUSY = 20
"""A process that is deadlocked looks busy too, so it does not keep its runs for ever."""
_SECONDS_TO_RECONNECT = 3.0
"""A lease may have run out because nobody could write. Its holder gets this long once somebody can."""
_MOST_DOUBLINGS = 4
"""A death on another machine is not noticed until the longer lease has run out."""
_LOOK_AGAIN_MS = 250


class DeadWorker(NamedTuple):
    """A worker's last lease, and the run that was parked for killing it, if one was."""

    lease: Lease | None
    blamed_run: str | None


class WorkerLease:
    """Held by a worker that knows any flow. When it runs out, or the process dies, others free its runs.

    Safety does not depend on it: a worker that was wrongly given up is fenced out by the run's own stream.
    """

    def __init__(self, journal: Journal, settings: Settings, id: str) -> None:
        self.id = id
        self.crashes = 0
        """The most workers that an owned run has lost. Each doubles the lease, so a slow step gets done."""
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
        return self._seconds_since_heartbeat() >= self.heartbeat_seconds

    @property
    def is_idle_heartbeat_due(self) -> bool:
        return self._seconds_since_heartbeat() >= self.heartbeat_seconds * _HEARTBEATS_PER_IDLE_ONE

    def note_heartbeat(self) -> None:
        self._beat_real, self._beat_on_clock = time.monotonic(), self._clock.now()

    def renew(self, tx: WriteTransaction) -> None:
        """Take or extend the lease, once in a commit. So call it last, where it cannot be undone."""
        if tx is not self._renewed_in:
            self._renewed_in = tx
            lasts = self._settings.lease << min(self.crashes, _MOST_DOUBLINGS)
            self._holder.take(tx.leases(WORKERS), self.id, self.id, lasts)

    def others(self, tx: Transaction) -> tuple[list[str], list[str], int | None]:
        """Return the live workers, the dead ones, and when another owner's lease first runs out."""
        leases = tx.leases(WORKERS)
        held = {lease.name: lease for lease in leases.all() if lease.name != self.id}
        owners = {owner for owner in runs.owners(tx) if owner != self.id}
        self._overdue = {name: seen for name, seen in self._overdue.items() if held.get(name) == seen[0]}
        dead = [name for name in owners | held.keys() if self._seems_dead(name, held.get(name), leases.now)]
        left = [held[owner].expires_at - leases.now for owner in owners & held.keys()]
        expiry = tx.now + min(each if each > 0 else _LOOK_AGAIN_MS for each in left) if left else None
        return [name for name in held if name not in dead and name not in self._overdue], dead, expiry

    def release_dead_worker(self, tx: WriteTransaction, worker: str) -> DeadWorker | None:
        """Free a worker's runs if it is still dead. Give its lease to `remove_stale` after the commit."""
        leases = tx.leases(WORKERS)
        if not self._seems_dead(worker, lease := leases.get(worker), leases.now):
            return None
        if lease and worker not in self._overdue and self._extra_seconds(lease):
            self._overdue[worker] = lease, time.monotonic()
            return None
        leases.remove(worker, worker)
        tx.leases(OFFERS).remove(worker, worker)
        limits.free_slots(tx, worker)
        return DeadWorker(lease, release_runs_of(tx, worker, self._settings.max_crashes))

    def remove_stale(self, lease: Lease) -> None:
        self._holder.remove_stale(lease)

    def leave(self, tx: WriteTransaction) -> None:
        for id in runs.owned_by(tx, self.id):
            transitions.release(tx, existing(tx, id), "its worker has closed")
        tx.leases(WORKERS).remove(self.id, self.id)
        tx.leases(OFFERS).remove(self.id, self.id)
        limits.free_slots(tx, self.id)

    def abandon(self) -> None:
        """Have others take this worker for dead at once, when it cannot `leave`."""
        self._holder.abandon()

    def close(self) -> None:
        self._holder.close()

    def _seconds_since_heartbeat(self) -> float:
        """Return the longer of the real time and the time on the journal's clock, which may have jumped."""
        return max(time.monotonic() - self._beat_real, abs(self._clock.now() - self._beat_on_clock) / 1000)

    def _seems_dead(self, worker: str, lease: Lease | None, now: int) -> bool:
        if self._holder.is_held(lease, now):
            self._overdue.pop(worker, None)
            return False
        if lease is None or worker not in self._overdue:
            return True
        return time.monotonic() - self._overdue[worker][1] >= self._extra_seconds(lease)

    def _extra_seconds(self, lease: Lease) -> float:
        """Return for how many more seconds the holder of a lease that has run out keeps its runs."""
        if self._journal.has_died(lease.note):
            return 0
        length = (lease.expires_at - lease.renewed_at) / 1000
        match self._journal.is_running(lease.note):
            case None:
                return min(length, _SECONDS_TO_RECONNECT)
            case is_running:
                return length * _LEASES_FOR_THE_BUSY if is_running else 0
