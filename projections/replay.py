"""Making projections, or a whole journal, again from the log."""

from collections.abc import Iterable
from datetime import datetime

from journal import Journal, Transaction
from journal.core.tables import Projector
from journal.errors import Damaged, Unavailable
from journal.maintenance.checking import check_log, intact_events
from journal.maintenance.copying import Copied, restore_start
from journal.maintenance.progress import Progress, silently, tracked


def rebuild(
    journal: Journal, *, projections: Iterable[Projector] | None = None, progress: Progress = silently
) -> None:
    """Drop the tables of these projections, or of the attached ones, and fill them again, atomically.

    A damaged log is refused, since the tables may then be the only trace of what it lost.
    """
    with journal.write() as tx:
        if problem := next(check_log(tx, progress), None):
            raise Damaged(f"{problem}, so nothing was rebuilt: restore a backup, or run `journal salvage`")
        for projection in journal.projections if projections is None else projections:
            records = tx.events(types=projection.handlers)
            tx.rebuild(projection, tracked(records, f"building {projection.name}", tx.position, progress))


def replay(
    source: Journal, target: Journal, *, to: int | datetime | None = None, progress: Progress = silently
) -> Copied:
    """Copy the log into an empty journal, whose projections apply it, in one transaction.

    With a position as `to`, stop after the commit that holds it. With a time, stop before the first
    commit that is later, even if the clock was set back afterwards.
    """
    with source.read() as reading, target.write() as writing:
        through = None if to is None else _last_position(reading, to)
        envelopes = intact_events(reading.session, reading.position, through=through)
        last = reading.position if through is None else through
        return restore_start(writing, tracked(envelopes, "replaying", last, progress), reading.catalog())


def _last_position(tx: Transaction, to: int | datetime) -> int:
    """Return the position before the first commit that lies beyond a time or a position."""
    if isinstance(to, datetime):
        beyond, parameters = "at > ?", [round(to.timestamp() * 1000)]
    elif 0 <= to <= tx.position:
        beyond, parameters = "position > ? AND txn > ?", [to, to]
    else:
        raise Unavailable(f"there is no position {to}: the journal ends at {tx.position}")
    later = tx.execute(f"SELECT txn FROM events WHERE {beyond} ORDER BY position LIMIT 1", parameters)
    return later[0][0] - 1 if later else tx.position
