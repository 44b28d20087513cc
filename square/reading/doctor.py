"""Checking a square against its own log."""

from journal import Location
from projections import Report, verify
from projections import square as facts
from square.reading.opening import explained, no_square, open_journal


def doctor(location: Location) -> Report:
    """Replay the log, and compare every row of the square with it. The journal is only read."""
    with open_journal(location, "read") as journal, explained(location):
        with journal.read() as tx:
            if not facts.is_built(tx):
                raise no_square(journal.location)
        return verify(journal, projections=[facts.PROJECTION])
