"""How much work a journal holds, and who is there to do it. Only indexes and leases are read."""

from dataclasses import dataclass

from flowkit.runs import limit_usage
from flowkit.runs.lookup import existing
from journal import Journal, Transaction
from journal.lease_holder import LeaseHolder
from projections.flows import Run, Status, runs, slots

WORKERS = "worker"
"""The kind of lease by which a worker says that it is alive."""


@dataclass(frozen=True)
class SlotLine:
    """How many steps or runs hold the slots of one limit for one key, and how many wait for them."""

    limit: str
    key: str
    period: int | None
    """For a rate, in milliseconds. Each start holds a slot for that long."""
    capacity: int
    held: int
    waiting: int


@dataclass(frozen=True)
class LiveWorker:
    """A worker whose lease has not run out, and whose process is not known to have died."""

    id: str
    """Its host, its process id and a random part."""
    runs: int
    """How many runs it is driving."""
    heartbeat_at: int


@dataclass(frozen=True)
class Stats:
    """A journal's runs and workers, at the time `at`."""

    at: int
    runs: dict[Status, int]
    oldest_pending: Run | None
    """Of the runs that wait for a worker, the one that was started first."""
    lines: tuple[SlotLine, ...]
    """Of the limits that anything waits for."""
    workers: tuple[LiveWorker, ...]


def stats_of(journal: Journal) -> Stats:
    with journal.read() as tx:
        oldest = runs.first_started(tx, Status.PENDING)
        return Stats(
            tx.now,
            runs.count_by_status(tx),
            None if oldest is None else existing(tx, oldest),
            _lines(tx),
            live_workers(journal, tx),
        )


def _lines(tx: Transaction) -> tuple[SlotLine, ...]:
    return tuple(
        SlotLine(
            line.name,
            line.key,
            first.period or None,
            first.capacity,
            limit_usage.count_taken(tx, line)
            + (len(limit_usage.recent_starts(tx, line, first.period)) if line.is_rate else 0),
            waiting,
        )
        for line, waiting in slots.count_waiting(tx).items()
        for first in slots.waiters(tx, line, 1)
    )


def live_workers(journal: Journal, tx: Transaction) -> tuple[LiveWorker, ...]:
    leases, holder = tx.leases(WORKERS), LeaseHolder(journal)
    live = [lease for lease in leases.all() if holder.is_held(lease, leases.now)]
    owned = runs.count_by_owner(tx)
    return tuple(LiveWorker(lease.name, owned.get(lease.name, 0), lease.renewed_at) for lease in live)
