"""Checking a square against its own log."""

from journal import Location
from projections import Report, verify
from projections import square as facts
from square.reading.opening import as_square_errors, open_journal, require_square


def doctor(location: Location) -> Report:
    """Replay the log, and compare every row of the square with it. The journal is only read."""
    with open_journal(location, "read") as journal, as_square_errors(location):
        require_square(journal)
        return verify(journal, projections=[facts.PROJECTION])
