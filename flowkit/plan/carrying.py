"""Giving the nodes of a new plan the keys that they had in a run's recorded one.

A key changes with the types of its action and with all that comes before it. A `match` does not: it has only
the action, and the fingerprint of its arguments. A node takes over a recorded key that has its match, and
what follows it is then built on that key. So after an edit that changes no step, the whole plan comes out as
it was recorded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from flowkit.definition.nodes import Call, Each, Node
from flowkit.plan.first_release import FirstReleaseKeys
from flowkit.plan.graph import Graph, Numbering
from flowkit.plan.vertex import Vertex
from projections.flows import History
from projections.flows.events import OutlineNode

Replacements = Mapping[str, list[str | None]]
"""For a plan that is being adopted: by name, the keys for the calls that have no match."""


def with_recorded_keys(
    history: History, plan: Callable[[Numbering], Graph], replacements: Replacements | None = None
) -> Graph:
    """Return what `plan` makes with as many of a round's recorded keys as can be found."""
    if history.plan is None or not history.is_of_first_release:
        return plan(CarriedKeys(history, None, replacements))
    old = FirstReleaseKeys(
        ((node.name, node.key) for node in history.plan.outline if node.key), history.notes
    )
    best, unfound = plan(CarriedKeys(history, old, replacements)), old.unfound
    for _ in old.assumptions() if best.digest != history.plan.digest else ():
        if (graph := plan(CarriedKeys(history, old, replacements))).digest == history.plan.digest:
            return graph
        if old.unfound < unfound:
            best, unfound = graph, old.unfound
    return best


class CarriedKeys(Numbering):
    """Gives each node of one new plan the key of the matching node in the recorded plan, if there is one."""

    def __init__(
        self, history: History, first_release: FirstReleaseKeys | None, replacements: Replacements | None
    ) -> None:
        super().__init__(history.notes)
        outline = history.plan.outline if history.plan else ()
        self.first_release = first_release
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

    def key_for(self, vertex: Vertex, node: Node[Any], earlier: Iterable[str]) -> str:
        item, key = vertex.item.key if vertex.item else "", self.next_key(vertex)
        matched = (
            self._free_key(item, self._candidates[item, each]) for each in chain([vertex.match], earlier)
        )
        if self._recorded and ((item, key) not in self._recorded or (item, key) in self._taken):
            key = next(filter(None, matched), None) or self._adopted_key(item, vertex, node) or key
        while (item, key) in self._taken:
            key = self.next_key(vertex)
        self._taken.add((item, key))
        return key

    def carried(self, matches: Iterable[str], own: str) -> str:
        for recorded in filter(None, map(self._unrecorded.get, matches)):
            return recorded.pop(recorded.index(own) if own in recorded else -1)
        return own

    def _adopted_key(self, item: str, vertex: Vertex, node: Node[Any]) -> str | None:
        """Return the recorded key that `adopt` gives to a node that matches nothing, if there is one.

        A fan-out over another list can keep its key, since its items and their inputs are compared.
        """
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
