"""An append-only log of events, in a file or on PostgreSQL: append, read, wait. It knows no domain."""

from journal.common.clock import Clock, ManualClock
from journal.common.durations import Duration
from journal.common.locations import Location
from journal.core.envelope import Record
from journal.core.events import Event, UnknownEvent
from journal.core.leases import Lease
from journal.core.pruning import Pruned
from journal.core.tables import Tables
from journal.core.transaction import Transaction, WriteTransaction
from journal.errors import JournalError, LockTimeout, Unstorable, VersionConflict
from journal.journal import Journal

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
