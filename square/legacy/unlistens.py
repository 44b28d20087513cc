"""Putting back the `unlisten` activities that an export had to leave out.

Version 2 has no such activity, so each became a gap in the indexes. Its effect is still in the file:
`attention` lacks the listen, and `landed_audience` lacks the listener from then on. Any gap between the
last sign of the listen and the first sign of its end gives the same square.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from journal.core.store import Session
from projections.square.model import Act
from square.legacy.formats import key_json

_Listen: TypeAlias = tuple[Act, int]
"""A listen, and the index of the last activity at which it certainly held."""


def with_unlistens(session: Session, acts: Sequence[Act], next_index: int) -> Sequence[Act]:
    """Return the activities of a version 2 file, with an `unlisten` wherever its tables show one."""
    if len(acts) == next_index:
        return acts
    by_index = {act.index: act for act in acts}
    for (listen, held_at), ended_by in _ended_listens(session, acts, next_index):
        gap = next((index for index in range(held_at, ended_by) if index not in by_index), None)
        if gap is not None:
            # Its own time is not in the file, and the listen's is certainly not too late.
            by_index[gap] = Act("unlisten", listen.actor, listen.at, index=gap, target=listen.target)
    return [by_index[index] for index in sorted(by_index)]


def _ended_listens(session: Session, acts: Sequence[Act], next_index: int) -> Iterator[tuple[_Listen, int]]:
    """Yield each listen that no activity ends but the tables do, with the index that first shows it."""
    rows = session.scan("SELECT listener_key_json, target_key_json, since_index FROM attention")
    since = {(listener, target): index for listener, target, index in rows}
    rows = session.scan("SELECT act_index, recipient_key_json, route FROM landed_audience")
    reached = {(index, recipient): route for index, recipient, route in rows}
    standing: set[str] = set()
    listeners_of: dict[str, dict[str, _Listen]] = {}
    for act in acts:
        actor, target = key_json(act.actor or ""), key_json(act.target or "")
        match act.kind:
            case "join":
                standing.add(actor)
            case "done":
                standing.discard(actor)
                for listeners in listeners_of.values():
                    listeners.pop(actor, None)
            case "ignore":
                listeners_of.get(target, {}).pop(actor, None)
            case "listen":
                listeners = listeners_of.setdefault(target, {})
                if actor in listeners and since.get((actor, target)) == act.index:
                    yield listeners[actor], act.index
                listeners[actor] = act, act.index
            case "say":
                listeners = listeners_of.get(actor, {})
                for listener in [one for one in listeners if one in standing and one != actor]:
                    if (act.index, listener) not in reached:
                        yield listeners.pop(listener), act.index
                    elif reached[act.index, listener] == "attention":
                        listeners[listener] = listeners[listener][0], act.index
    for target, listeners in listeners_of.items():
        yield from (
            (one, next_index) for listener, one in listeners.items() if (listener, target) not in since
        )
