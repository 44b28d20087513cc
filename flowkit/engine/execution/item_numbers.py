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
from flowkit.engine.previews import PREVIEW_BYTES
from flowkit.errors import InvalidValue
from flowkit.plan.cells import Cell
from flowkit.plan.walk import Walk, WalkChoices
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


def recorded_items(history: History, address: str, each: Cell, items: list[Any]) -> Sequence[str]:
    """Return the digests by number. The first release listed none, so its steps' previews must tell."""
    if listing := history.listings.get(address):
        return listing.items
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for step in filter(None, map(history.steps.get, history.enclosed_by(address))):
        item, _, key = step.address[len(address) + 1 :].partition("/")
        numbers[key, step.preview.removesuffix("…")].append(int(item))
    found: dict[int, str] = {}
    inputs = _first_inputs(each, items) if numbers else {}
    for (key, preview), indexes in sorted(inputs.items(), key=lambda pair: len(pair[1])):
        if len(indexes) < len(items):  # What every item is given tells nothing.
            for number, index in zip(numbers[key, preview], indexes, strict=False):
                found.setdefault(number, digest_of_item(items[index]))
    return [found.get(number, "") for number in range(max(found, default=-1) + 1)]


def _first_inputs(each: Cell, items: list[Any]) -> dict[tuple[str, str], list[int]]:
    """Return the items by the key and the preview of each step whose input follows from the item alone."""
    (item, body), walk = each.vertex.parts, Walk(WalkChoices())
    steps = [vertex for vertex in body.upstream(lambda _: True) if vertex.is_step and vertex.item is item]
    outer = each.frame.copy_for(body)
    inputs: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, value in enumerate(items):
        frame = outer.for_item(item, index, value)
        for vertex in steps:
            walk.demand(vertex, frame, lambda _: None)
        for cell in walk.take_steps():
            if cell.frame is frame and isinstance(call := cell.vertex.node, Call):
                with suppress(InvalidValue):
                    data = call.target.contract.encode(call.target.contract.store(cell.arguments))
                    inputs[cell.vertex.key, data[:PREVIEW_BYTES].decode(errors="ignore")].append(index)
    return inputs
