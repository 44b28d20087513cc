"""Giving each item of a fan-out the number that it had before, wherever it now stands in the list.

This only chooses. Whether a recorded step may be reused is still decided by that step's own input.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.nodes import Call
from flowkit.definition.references import Reference
from flowkit.plan.vertex import Vertex
from projections.flows import History


def digest_of_item(item: object) -> str:
    try:
        return digest(material_of(item, class_name), size=6)
    except (RecursionError, msgspec.EncodeError):
        return "unknown"


def numbers_for(digests: Sequence[str], recorded: Sequence[str]) -> Sequence[int]:
    """Match items by digest and occurrence. Those that are left take the numbers that are left, in order."""
    if not recorded or digests == recorded:
        return range(len(digests))
    places: dict[str, deque[int]] = defaultdict(deque)
    for number, each in enumerate(recorded):
        places[each].append(number)
    matched = [places[each].popleft() if places[each] else None for each in digests]
    taken = set(matched)
    free = (number for number in count() if number not in taken)
    return [next(free) if number is None else number for number in matched]


def recorded_items(history: History, address: str, each: Vertex) -> Sequence[str]:
    """Return the digests by number. The first release listed none, but a preview may show a step's item."""
    if listing := history.listings.get(address):
        return listing.items
    found: dict[int, str] = {}
    inner = history.enclosed_by(address)
    parameters = _parameters_given_the_item(each) if inner else {}
    for step in filter(None, map(history.steps.get, inner)):
        number, _, key = step.address[len(address) + 1 :].partition("/")
        with suppress(KeyError, msgspec.DecodeError):
            found[int(number)] = digest_of_item(msgspec.json.decode(step.preview)[parameters[key]])
    return [found.get(number, "") for number in range(max(found, default=-1) + 1)]


def _parameters_given_the_item(each: Vertex) -> dict[str, str]:
    item, body = each.parts

    def is_the_item(argument: Any) -> bool:
        return type(argument) is Reference and argument.__node__ is item.node and not argument.__steps__

    return {
        vertex.key: name
        for vertex in body.upstream(lambda vertex: vertex.item is item)
        if vertex.is_step and isinstance(vertex.node, Call)
        for name, argument in vertex.node.arguments.items()
        if is_the_item(argument)
    }
