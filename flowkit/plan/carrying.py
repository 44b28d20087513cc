"""Giving the nodes of a new plan the keys that they had in a run's recorded one.

A key changes with the types of its action and with all that comes before it. A `match` does not: it has only
the action, and the arguments that the caller gave. A node takes over a recorded key that has its match, and
what follows it is then built on that key. So after an edit that changes no step, the whole plan comes out as
it was recorded.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from flowkit.definition.nodes import Call, Each, Node
from flowkit.plan.graph import Numbering
from flowkit.plan.vertex import Vertex
from projections.flows.events import OutlineNode


class CarriedKeys(Numbering):
    """A plan that is being adopted has `replacements`: by name, the keys for calls with no match."""

    def __init__(
        self, outline: Sequence[OutlineNode], replacements: Mapping[str, list[str | None]] | None = None
    ) -> None:
        super().__init__()
        self._is_adopting = replacements is not None
        self._replacements = {name: iter(keys) for name, keys in (replacements or {}).items()}
        self._recorded: set[tuple[str, str]] = set()
        self._taken: set[tuple[str, str]] = set()
        self._candidates: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._unrecorded: dict[str, list[str]] = defaultdict(list)
        self._items_by_call: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in reversed(outline):
            item = _item_key(outline, node)
            if node.key:
                self._recorded.add((item, node.key))
                self._candidates[item, node.match].append(node.key)
            elif node.match:
                match, _, own = node.match.partition(" ")
                self._unrecorded[match].append(own)
            if node.key and node.inside is not None:
                self._items_by_call[_item_key(outline, outline[node.inside]), node.name].append(item)

    def key_for(self, vertex: Vertex, node: Node[Any]) -> str:
        item, key = vertex.item.key if vertex.item else "", super().key_for(vertex, node)
        if (item, key) not in self._recorded or (item, key) in self._taken:
            matched = self._free_key(item, self._candidates[item, vertex.match])
            key = matched or self._adopted_key(item, vertex, node) or key
        while (item, key) in self._taken:
            key = super().key_for(vertex, node)
        self._taken.add((item, key))
        return key

    def carried(self, match: str, own: str) -> str:
        recorded = self._unrecorded[match]
        if own in recorded:
            recorded.remove(own)
            return own
        return recorded.pop() if recorded else own

    def _adopted_key(self, item: str, vertex: Vertex, node: Node[Any]) -> str | None:
        """A fan-out over another list can keep its key, since its items and their inputs are compared."""
        if not (self._is_adopting and isinstance(node, Each)):
            return next(self._replacements.get(vertex.name, iter(())), None) if vertex.is_step else None
        pending = [node.body]
        while pending and not isinstance(pending[-1], Call):
            pending += pending.pop().inner_nodes()
        return self._free_key(item, self._items_by_call[item, pending[-1].name]) if pending else None

    def _free_key(self, item: str, keys: list[str]) -> str | None:
        while keys and (item, keys[-1]) in self._taken:
            keys.pop()
        return keys[-1] if keys else None


def _item_key(outline: Sequence[OutlineNode], node: OutlineNode) -> str:
    return "" if node.inside is None else outline[node.inside].key
