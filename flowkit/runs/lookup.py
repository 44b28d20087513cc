"""Finding a run by its id, or saying why there is none."""

import shlex

from flowkit.errors import RunNotFound, RunPruned
from journal import Transaction
from journal.common.terminal import one_line, timestamp
from projections.flows import Run, runs, schedules, tombstones


def existing(tx: Transaction, run: str) -> Run:
    """Return a run, or raise `RunNotFound`."""
    if isinstance(run, str) and run.isprintable():
        if found := runs.find(tx, run):
            return found
        refuse_if_pruned(tx, run)
        if schedules.is_waiting(tx, run):
            raise RunNotFound(f"run {run!r} is queued, and has not started: `flowkit schedules` says why")
    shown = one_line(repr(run), 300)
    raise RunNotFound(f"there is no run with the id {shown}: `flowkit list` shows the ids")


def existing_or_queued(tx: Transaction, run: str) -> Run | None:
    """Like `existing`, but return nothing for a run that a schedule has yet to start."""
    try:
        return existing(tx, run)
    except RunNotFound:
        if isinstance(run, str) and run.isprintable() and schedules.is_waiting(tx, run):
            return None
        raise


def refuse_if_pruned(tx: Transaction, id: str) -> None:
    """Raise `RunPruned` if an id is that of a pruned run."""
    if tombstone := tombstones.find(tx, id):
        run = tombstone.run
        ended, pruned = (timestamp(at).partition(".")[0] for at in (run.ended_at, tombstone.pruned_at))
        message = (
            f"run {id!r} of {run.flow} ended as {run.status} at {ended}, and was pruned at {pruned}: "
            "it does not run again, so give new work a new id"
        )
        if tombstone.archive:
            argument = ["--", id] if id.startswith("-") else [id]
            command = shlex.join(["flowkit", "show", "--journal", tombstone.archive, *argument])
            message += f"; to see it in the archive: {command}"
        raise RunPruned(one_line(message))
