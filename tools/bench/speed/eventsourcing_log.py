"""The event store trials, on eventsourcing's SQLite store. `journal_log` has their twins.

It uses WAL, and leaves `synchronous` at SQLite's default, which is FULL. Events go straight to its
event store, without the cost of an aggregate.
"""

from datetime import UTC, datetime
from uuid import UUID, uuid4

from eventsourcing.application import Application
from eventsourcing.domain import DomainEvent

from tools.bench.speed.subject import BATCH, BATCHES, SINGLE_APPENDS, main, rate


class Deposited(DomainEvent):
    account: str
    cents: int


def opened(location):
    return Application[UUID](env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": location})


def append(application, transactions, size):
    account, version = uuid4(), 0
    for _ in range(transactions):
        now = datetime.now(UTC)
        events = [Deposited(account, cents + 1, now, "7", cents) for cents in range(version, version + size)]
        version += len(application.events.put(events))
    return version


def read(application):
    start = 1
    while page := application.recorder.select_notifications(start, BATCH):
        yield from map(application.mapper.to_domain_event, page)
        start = page[-1].id + 1


def append_singly(location):
    application = opened(location)
    return rate(SINGLE_APPENDS, lambda: append(application, SINGLE_APPENDS, 1), SINGLE_APPENDS)


def append_in_batches(location):
    application = opened(location)
    return rate(BATCHES * BATCH, lambda: append(application, BATCHES, BATCH), BATCHES * BATCH)


def read_back(location):
    application = opened(location)
    count = append(application, BATCHES, BATCH)
    return rate(count, lambda: sum(event.cents for event in read(application)), sum(range(count)))


if __name__ == "__main__":
    main(globals())
