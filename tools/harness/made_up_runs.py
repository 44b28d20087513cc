"""Writing the events of runs that never ran, to fill a journal quickly."""

from projections.flows import Status
from projections.flows import events as e

_LAST_EVENTS = {
    "pending": (),
    "completed": (e.RunCompleted(e.NULL),),
    "failed": (e.RunFailed(e.ErrorRecord(("builtins:OSError",), "down")),),
    "suspended": (e.RunParked(Status.SUSPENDED, "signal"),),
}


def add_run(tx, id, flow, status, labels):
    tx.append(e.stream_of(id), e.RunStarted(flow, e.NULL, "", labels=labels), *_LAST_EVENTS[status])
