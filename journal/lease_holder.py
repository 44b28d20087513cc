"""Leases that end as soon as their holder dies."""

import threading

from journal.core.leases import Lease, WritableLeases
from journal.core.liveness import LivenessLock
from journal.journal import Journal


class LeaseHolder:
    """Takes leases for this process, and judges those of others.

    Each lease names a liveness lock, which the system frees when the process dies. So on the same machine
    a death shows at once, and elsewhere when the lease runs out.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock: LivenessLock | None = None
        self._mutex = threading.Lock()

    def take(self, leases: WritableLeases, name: str, holder: str, lasts_ms: int) -> None:
        """Take or renew a lease, whoever held it."""
        with self._mutex:
            self._lock = self._lock or self._journal.liveness_lock()
        leases.put(Lease(name, holder, leases.now, leases.now + lasts_ms, self._lock.proof))

    def is_held(self, lease: Lease | None, now: int) -> bool:
        """Return whether a lease's holder may still act on it."""
        return lease is not None and lease.expires_at > now and not self._journal.has_died(lease.note)

    def remove_stale(self, lease: Lease) -> None:
        """Remove the lock that a dead holder left behind. Its death can then no longer be proved."""
        self._journal.remove_stale(lease.note)

    def abandon(self) -> None:
        """Have others take this holder for dead, when it cannot remove its leases."""
        if self._lock is not None:
            self._lock.abandon()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()
