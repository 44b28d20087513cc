"""Saying what became of a run that was pruned."""

import shlex

from flowkit.errors import RunPruned
from journal import Transaction
from journal.common.terminal import one_line, timestamp
from projections.flows import tombstones


def refuse_if_pruned(tx: Transaction, id: str) -> None:
    """Raise `RunPruned` if an id is that of a pruned run."""
    if grave := tombstones.find(tx, id):
        ended, pruned = (timestamp(at).partition(".")[0] for at in (grave.run.ended_at, grave.pruned_at))
        look = shlex.join(["flowkit", "show", "--journal", grave.archive, *["--"] * id.startswith("-"), id])
        raise RunPruned(
            one_line(
                f"run {id!r} of {grave.run.flow} ended as {grave.run.status} at {ended}, and was pruned at "
                f"{pruned}: it does not run again, so give new work a new id"
                + (f"; to see it in the archive: {look}" if grave.archive else "")
            )
        )
