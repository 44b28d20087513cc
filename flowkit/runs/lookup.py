"""Finding a run by its id, or saying why there is none."""

import shlex

from flowkit.errors import RunNotFound, RunPruned
from journal import Transaction
from journal.common.terminal import one_line, timestamp
from projections.flows import Run, runs, tombstones


def existing(tx: Transaction, run: str) -> Run:
    """Return a run, or raise `RunNotFound`."""
    if isinstance(run, str) and run.isprintable():
        if found := runs.find(tx, run):
            return found
        refuse_if_pruned(tx, run)
    shown = one_line(repr(run), 300)
    raise RunNotFound(f"there is no run with the id {shown}: `flowkit list` shows the ids")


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
