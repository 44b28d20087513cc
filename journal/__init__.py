"""An append-only log of events, in a file or on PostgreSQL: append, read, wait. It knows no domain."""

from journal.clock import Clock, Duration, ManualClock
from journal.envelope import Record
from journal.errors import JournalError, LockTimeout, Unstorable, VersionConflict
from journal.events import Event, UnknownEvent
from journal.journal import Journal
from journal.leases import Lease
from journal.locations import Location
from journal.pruning import Pruned
from journal.tables import Tables
from journal.transaction import Transaction, WriteTransaction

__all__ = [
    "Clock",
    "Duration",
    "Event",
    "Journal",
    "JournalError",
    "Lease",
    "Location",
    "LockTimeout",
    "ManualClock",
    "Pruned",
    "Record",
    "Tables",
    "Transaction",
    "UnknownEvent",
    "Unstorable",
    "VersionConflict",
    "WriteTransaction",
]
