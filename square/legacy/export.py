"""Writing a square as a version 2 file, row for row as that format's own program would."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import apsw
import msgspec

from journal import Location, Transaction
from journal.common.journal_files import LEGACY_SQUARE_ID
from projections import square as facts
from projections.square.model import ActivityFilter
from square.errors import SquareError
from square.legacy.formats import V2, key_json, to_json
from square.legacy.state import Counts
from square.reading.opening import refuse_url
from square.square import Square


def export(square: Square, target: Location) -> Counts:
    """Write one snapshot of a square to a new file, which appears whole or not at all."""
    refuse_url(target, "an export is a file")
    path = Path(target)
    try:
        if os.path.lexists(path):
            raise FileExistsError
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".square-export-") as draft:
            with closing(apsw.Connection(draft.name)) as file, file, square.journal.read() as tx:
                counts = _write(file, tx)
            os.link(draft.name, path)  # Unlike a rename, this never replaces a file.
    except FileExistsError:
        raise SquareError("conflict", f"{target} exists already: export to a new path") from None
    except (OSError, apsw.Error) as error:
        raise SquareError("io", f"{target} cannot be written: {getattr(error, 'strerror', error)}") from error
    return counts


def _write(file: apsw.Connection, tx: Transaction) -> Counts:
    file.execute(f"PRAGMA application_id = {LEGACY_SQUARE_ID}; PRAGMA user_version = 2; {V2}")
    for table, *row in _rows(tx):
        file.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    tables = ("activities", "receipts", "catch_leases", "routes")
    return Counts(*(file.execute(f"SELECT count(*) FROM {table}").get for table in tables))


def _rows(tx: Transaction) -> Iterator[tuple[Any, ...]]:
    """Yield every row, after the name of its table."""
    header, context = facts.header(tx), facts.context(tx)
    counters = (header.revision, header.next_index, header.hard_cap, header.throttle)
    yield "square_meta", 1, *counters, to_json(context.preamble), to_json(context.warmup)

    for head in facts.walk_activities(tx, ActivityFilter()):
        if head.kind == "unlisten":
            continue  # The format has no such activity. `unlistens` finds it again from its gap.
        act = facts.hydrate(tx, head)
        fields = {field: getattr(act, field) for field in ("body", "mentions", "through", "target")}
        payload = to_json({field: value for field, value in fields.items() if value is not None})
        actor = (None, None) if act.actor is None else (to_json(act.actor), key_json(act.actor))
        yield "activities", act.index, act.at, act.kind, *actor, act.reach, act.reply, payload
        for place, one in enumerate(facts.audience(tx, act.index) if act.kind == "say" else ()):
            yield "landed_audience", act.index, key_json(one.name), place, one.route

    for fact in facts.roster(tx):
        joined_at = None if fact.last_join_index < 0 else fact.last_join_index
        record = (fact.first_index, fact.joined, fact.done, fact.say_count, fact.last_active_at, joined_at)
        yield "participants", key_json(fact.name), to_json(fact.name), *record
        for relation in facts.attention(tx, fact.name):
            target = (key_json(relation.target), to_json(relation.target))
            yield "attention", key_json(fact.name), *target, relation.kind, relation.since_index

    for receipt in facts.receipts(tx):
        yield "receipts", to_json(receipt.owner), receipt.index, receipt.at
    for owner, lease in facts.all_leases(tx).items():
        only = None if lease.filter is None else to_json(msgspec.to_builtins(lease.filter))
        yield (
            "catch_leases",
            to_json(owner),
            to_json(lease.lease_id),
            lease.heartbeat_at,
            lease.expires_at,
            only,
        )
    for position, route in enumerate(facts.routes(tx)):
        names = ("location", "participant", "channel", "address", "epoch", "extra")
        fields = {name: value for name in names if (value := getattr(route, name)) is not msgspec.UNSET}
        owner_and_session = (key_json(route.participant), to_json(route.session_id))
        yield "routes", position, *owner_and_session, route.kind, route.updated_at, to_json(fields)
