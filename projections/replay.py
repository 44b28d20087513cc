"""Making projections, or a whole journal, again from the log."""

from collections.abc import Iterable

from journal import Journal, Transaction
from journal.errors import Damaged, Unavailable
from projections.projection import Projection
from projections.verify import check_log


def rebuild(journal: Journal, projections: Iterable[Projection]) -> None:
    """Drop these projections' tables and fill them again, in one transaction.

    A damaged log is refused, since the tables may then be the only trace of what it lost.
    """
    projections = list(projections)
    with journal.write() as tx:
        for problem in check_log(tx):
            raise Damaged(f"{problem}, so nothing was rebuilt: restore the journal from a backup")
        held = tx.catalog()
        for projection in projections:
            if projection.name in held and held[projection.name].version > projection.version:
                raise Unavailable(f"the journal holds a newer {projection.name!r} than this code: upgrade it")
            tx.rebuild(projection)


def replay(source: Journal, target: Journal, *, to: int | None = None) -> int:
    """Copy the log into an empty journal, whose projections apply it, and return the last position.

    With `to`, stop after the commit that holds that position. The copy is one transaction.
    """
    with source.read() as reading, target.write() as writing:
        if writing.position:
            raise Unavailable(f"{target.location} already holds events: replay into a new journal")
        through = reading.position if to is None else _end_of_commit(reading, to)
        for problem in check_log(reading, through=through):
            raise Damaged(f"{problem}: replay to an earlier position")
        writing.restore(reading.envelopes(through=through))
        return writing.position


def _end_of_commit(tx: Transaction, position: int) -> int:
    if not 0 <= position <= tx.position:
        raise Unavailable(f"there is no position {position}: the journal ends at {tx.position}")
    for envelope in tx.envelopes(after=position):
        if envelope.transaction > position:
            break
        position = envelope.position
    return position
