"""The policy for a square's ordered list of routes, as pure functions.

A route says how to wake a session. It proves nothing: it counts only while this user's ledger has a
binding of the same square, name, session and epoch.
"""

from collections.abc import Sequence

from msgspec import UNSET

from projections.host.model import DAY_MS, Binding
from projections.square.model import Route, RouteKind, name_key
from square.delivery.ledger import canonical
from square.delivery.session import Session

FRESH_MS = DAY_MS
"""A route or a binding is renewed once it is this old."""


def route_to(session: Session, binding: Binding, now: int) -> Route | None:
    """Return the route that wakes a session, if a sender can."""
    kind: RouteKind
    if session.paseo_agent is not None:
        kind, address = "paseo", {"agentId": session.paseo_agent}
    elif session.channel == "codex":
        kind, address = "codex-queue", {"threadId": session.id}
    else:
        return None
    seat = binding.seat
    return Route(
        seat.location, seat.participant, session.id, session.channel, kind, address, now, binding.epoch
    )


def published(routes: Sequence[Route], new: Route) -> list[Route]:
    """Put a route last, in place of the session's others for the name, unless an equal one is still fresh."""
    for_name = [route for route in routes if _is_for(route, new.participant, new.location)]
    same = [route for route in for_name if route.session_id == new.session_id]
    if (
        len(same) == 1
        and _compared_fields(same[0]) == _compared_fields(new)
        and same[0].updated_at > new.updated_at - FRESH_MS
    ):
        return list(routes)
    return [*(route for route in routes if route not in same), new]


def without(routes: Sequence[Route], name: str, location: str | None = None) -> list[Route]:
    """Drop a name's routes at one location, or at all. Only a square that was moved has others."""
    return [route for route in routes if not _is_for(route, name, location)]


def has_rival(routes: Sequence[Route], new: Route) -> bool:
    """Return whether another session has published a route for the same name."""
    for_name = [route for route in routes if _is_for(route, new.participant, new.location)]
    return any(route.session_id != new.session_id for route in for_name)


def selected(routes: Sequence[Route], binding: Binding) -> list[Route]:
    """Return the newest of the routes that match a binding. Ties keep their order."""
    owned = [
        route
        for route in routes
        if route.session_id == binding.session_id
        and route.location == binding.seat.location
        and name_key(route.participant) == name_key(binding.seat.participant)
        and (route.epoch is UNSET or _epoch(route) == binding.epoch)
    ]
    newest = max((route.updated_at for route in owned), default=None)
    return [route for route in owned if route.updated_at == newest]


def _is_for(route: Route, name: str, location: str | None) -> bool:
    return name_key(route.participant) == name_key(name) and location in (None, canonical(route.location))


def _compared_fields(route: Route) -> tuple[object, ...]:
    return route.kind, route.channel, route.address, _epoch(route)


def _epoch(route: Route) -> object:
    # A migrated epoch may be any JSON, and `true` must not pass for 1.
    return None if isinstance(route.epoch, bool) else route.epoch
