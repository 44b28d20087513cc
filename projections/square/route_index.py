"""The published routes, as one ordered list that may hold duplicates."""

import msgspec

from journal import Tables
from projections.square.events import RoutesChanged
from projections.square.model import Route
from projections.square.queries import Reader
from projections.square.text import unescape

SCHEMA = "CREATE TABLE square_routes (slot BIGINT PRIMARY KEY, route TEXT NOT NULL);"


def routes(tx: Reader) -> list[Route]:
    """Return every route, in the order published."""
    return list(routes_by_slot(tx).values())


def routes_by_slot(tx: Reader) -> dict[int, Route]:
    """Return every route in order, under the number by which an event removes it."""
    rows = tx.execute("SELECT slot, route FROM square_routes ORDER BY slot")
    return {slot: unescape(msgspec.json.decode(route, type=Route)) for slot, route in rows}


def change(tx: Tables, event: RoutesChanged) -> None:
    """Drop some routes and append others."""
    for slot in event.removed:
        tx.execute("DELETE FROM square_routes WHERE slot = ?", (slot,))
    for route in event.added:
        tx.execute(
            "INSERT INTO square_routes VALUES ((SELECT coalesce(max(slot) + 1, 0) FROM square_routes), ?)",
            (msgspec.json.encode(route).decode(),),
        )
