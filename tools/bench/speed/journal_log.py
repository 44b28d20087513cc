"""The event store trials, on the journal. `eventsourcing_log` has their twins."""

from journal import Event, Journal
from tools.bench.speed.subject import BATCH, BATCHES, SINGLE_APPENDS, main, rate


class Deposited(Event, tag="bench.deposited"):
    account: str
    cents: int


def append(journal, transactions, size):
    version = 0
    for _ in range(transactions):
        events = [Deposited("7", cents) for cents in range(version, version + size)]
        with journal.write() as tx:
            version = tx.append("account/7", *events, expected_version=version)
    return version


def append_singly(location):
    with Journal(location, events=[Deposited]) as journal:
        return rate(SINGLE_APPENDS, lambda: append(journal, SINGLE_APPENDS, 1), SINGLE_APPENDS)


def append_in_batches(location):
    with Journal(location, events=[Deposited]) as journal:
        return rate(BATCHES * BATCH, lambda: append(journal, BATCHES, BATCH), BATCHES * BATCH)


def read_back(location):
    with Journal(location, events=[Deposited]) as journal:
        count = append(journal, BATCHES, BATCH)
        return rate(count, lambda: sum(record.event.cents for record in journal.events()), sum(range(count)))


if __name__ == "__main__":
    main(globals())
