"""Converting an older file in place.

Its activities are appended as events, with their own indexes and times, and are projected as new ones
are. They are not checked against the rules again. It is all one transaction, so the revision is kept.
"""

import os
from collections.abc import Sequence

from journal import Journal, Location, WriteTransaction
from journal.common.journal_files import APPLICATION_ID
from journal.stores.sqlite.convert import adopt, converting, inspecting
from projections import square as facts
from projections.square.events import STREAM, Built, RoutesChanged, Seen, event_of
from projections.square.leases import store_lease
from projections.square.model import Act
from projections.square.text import escape
from square.errors import SquareError
from square.legacy.reading import check_format, read_activities, read_state
from square.legacy.state import Counts, State
from square.reading.opening import as_square_errors, refuse_url
from square.square import Square


def migrate(location: Location) -> Counts | None:
    """Convert a version 1 or 2 file and count what it held. Return `None` if it is current already."""
    refuse_url(location, "only a file can be in an older format")
    try:
        Square.open(location).close()
    except SquareError as refusal:
        if refusal.facts.get("reason") != "migration_required":
            raise
    else:
        return None
    with as_square_errors(location):
        counts = _convert(os.fspath(location))
    Square.open(location).close()  # This switches the file to WAL.
    return counts


def _convert(path: str) -> Counts | None:
    # Each look at the format may find that another process has just done the work.
    converted = [(APPLICATION_ID,)]
    with inspecting(path) as session:
        if session.execute("PRAGMA application_id") == converted:
            return None
        check_format(session, path)
    with converting(path) as session:
        if session.execute("PRAGMA application_id") == converted:
            return None
        revision, state = read_state(session, path)
        acts = read_activities(session, state)
        for (table,) in session.execute(
            "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
        ):
            session.execute(f"DROP TABLE {table}")
        with Journal(adopt(path, session), projections=[facts.PROJECTION]) as journal, journal.write() as tx:
            counts = _append(tx, revision, state, acts)
        session.commit(())
    return counts


def _append(tx: WriteTransaction, revision: int, state: State, acts: Sequence[Act]) -> Counts:
    limits = (state.hard_cap, state.throttle_per_minute or None)
    built = Built(*limits, state.preamble, state.warmup, revision, state.runtime.next_act_index)
    tx.append(STREAM, escape(built))
    tx.append(STREAM, *map(event_of, acts))
    receipts = list(state.receipts())
    tx.append(STREAM, *(Seen(escape(each.owner), (each.index,), each.at) for each in receipts))
    if routes := state.route_list():
        tx.append(STREAM, RoutesChanged(added=escape(tuple(routes))))
    for owner, lease in state.leases():
        store_lease(tx, owner, lease)
    return Counts(len(state.acts), len(receipts), len(state.runtime.leases), len(routes))
