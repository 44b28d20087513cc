"""Names for people: `fetch`, `fetch#2`, `agent/think#3`, `each[7]/fetch`. Keys, not these, identify."""

from collections import Counter
from collections.abc import Iterable

from projections.flows.events import UNDO_PREFIX, OutlineNode
from projections.flows.history import History


def outline_paths(outline: Iterable[OutlineNode]) -> list[str]:
    """Return each node's address without item numbers, or nothing for a node that leaves no records."""
    nodes = list(outline)
    paths: list[str] = []
    for node in nodes:
        prefix = "" if node.inside is None else f"{paths[node.inside]}/"
        paths.append(prefix + node.key if node.key else "")
    return paths


def without_items(address: str) -> str:
    """Return an address without its item numbers."""
    return "/".join(part.partition(":")[0] for part in address.split("/"))


class Labels:
    """Numbers equal names in the plan's order, and those that the plan does not hold as they began."""

    def __init__(self, history: History) -> None:
        self._names: dict[str, str] = {}
        self._seen: Counter[tuple[str, str]] = Counter()
        outline = history.plan.outline if history.plan else ()
        for path, node in zip(outline_paths(outline), outline, strict=True):
            if path:
                self._name(path, node.name)
        for step in history.steps.values():
            parts = without_items(step.address).split("/")
            for depth in range(1, len(parts)):
                enclosing = "/".join(parts[:depth])
                self._name(enclosing, "undo" if parts[depth - 1].startswith(UNDO_PREFIX) else "each")
            self._name("/".join(parts), step.name)

    def __getitem__(self, address: str) -> str:
        path = ""
        shown: list[str] = []
        for part in address.split("/"):
            key, _, item = part.partition(":")
            path = f"{path}/{key}" if path else key
            shown.append(self._names.get(path, key) + (f"[{item}]" if item else ""))
        return "/".join(shown)

    def _name(self, path: str, name: str) -> None:
        if path not in self._names:
            among = (path.rpartition("/")[0], name)
            self._seen[among] += 1
            self._names[path] = name if self._seen[among] == 1 else f"{name}#{self._seen[among]}"
