"""Giving the nodes of a new plan the keys that they had in a run's recorded one.

A key changes with the types of its action and with all that comes before it. A `match` does not: it has only
the action, and the arguments that the caller gave. A node takes over a recorded key that has its match, and
what follows it is then built on that key. So after an edit that changes no step, the whole plan comes out as
it was recorded.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from flowkit.definition.nodes import Node
from flowkit.plan.graph import Numbering
from flowkit.plan.vertex import Vertex
from projections.flows.events import OutlineNode


class CarriedKeys(Numbering):
    """The steps with keys in `kept` are carried over by their names alone, on somebody's word."""

    def __init__(self, outline: Sequence[OutlineNode], kept: Collection[str] = ()) -> None:
        super().__init__()
        self._recorded: set[tuple[str, str]] = set()
        self._taken: set[tuple[str, str]] = set()
        self._candidates: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in reversed(outline):
            item = "" if node.inside is None else outline[node.inside].key
            match, _, key_of_handoff = node.match.partition(" ")
            if key := node.key or key_of_handoff:
                self._recorded.add((item, key))
                self._candidates[item, match].append(key)
            if node.key in kept:
                self._candidates[item, node.name].append(key)

    def key_for(self, vertex: Vertex, node: Node[Any]) -> str:
        item, key = vertex.item.key if vertex.item else "", super().key_for(vertex, node)
        may_share = vertex.kind == "handoff"
        if (item, key) not in self._recorded or ((item, key) in self._taken and not may_share):
            key = self._free_key(item, vertex.match) or self._free_key(item, vertex.name) or key
        while (item, key) in self._taken and not may_share:
            key = super().key_for(vertex, node)
        self._taken.add((item, key))
        return key

    def _free_key(self, item: str, likeness: str) -> str | None:
        keys = self._candidates.get((item, likeness), [])
        while keys and (item, keys[-1]) in self._taken:
            keys.pop()
        return keys[-1] if keys else None
