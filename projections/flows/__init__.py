"""What has happened to runs, and what follows from it: events, tables and typed reads."""

from projections.flows import (
    events,
    inbox,
    links,
    questions,
    runs,
    schedules,
    search,
    slots,
    streams,
    tombstones,
    waits,
)
from projections.flows.events import ErrorRecord, Status
from projections.flows.history import History, StepRecord
from projections.flows.labels import Labels
from projections.flows.projection import PROJECTION
from projections.flows.runs import Run

EVENTS = tuple(kind for kind in vars(events).values() if isinstance(kind, type) and vars(kind).get("__tag__"))
"""Every event class, including those that no table depends on."""

__all__ = [
    "EVENTS",
    "PROJECTION",
    "ErrorRecord",
    "History",
    "Labels",
    "Run",
    "Status",
    "StepRecord",
    "events",
    "inbox",
    "links",
    "questions",
    "runs",
    "schedules",
    "search",
    "slots",
    "streams",
    "tombstones",
    "waits",
]
