"""Comparing the plan that a run was admitted with to the plan that today's code gives. Pure."""

from collections.abc import Sequence

from projections.flows import History, Labels, StepRecord
from projections.flows.events import UNDO_PREFIX, OutlineNode
from projections.flows.labels import outline_paths, without_items


def lost_steps(history: History, outline: Sequence[OutlineNode]) -> list[StepRecord]:
    """Return the steps that have begun and have no place in a new plan."""
    kinds = dict(zip(outline_paths(outline), (node.kind for node in outline), strict=True))

    def stands(address: str) -> bool:
        path = without_items(address)
        while path not in kinds and path:
            path = path.rpartition("/")[0]
            if kinds.get(path) == "item":
                return False
        return bool(path) or address.startswith(UNDO_PREFIX)

    return [
        step for step in history.steps.values() if step.status != "abandoned" and not stands(step.address)
    ]


def describe_change(history: History, outline: Sequence[OutlineNode]) -> str:
    """Say where two plans first differ, and what adopting the new one would cost."""
    old = _steps_of(history.plan.outline if history.plan else ())
    new = _steps_of(outline)
    removed = next((name for path, name in old.items() if path not in new), None)
    added = next((name for path, name in new.items() if path not in old), None)
    labels = Labels(history)
    lost = [labels[step.address] for step in lost_steps(history, outline)]
    cost = f"adopting it would lose {join_names(lost)}" if lost else "adopting it would lose no step"
    return f"the plan has changed: {_difference(removed, added)}; {cost}"


def _difference(removed: str | None, added: str | None) -> str:
    if removed and removed == added:
        return f"{removed}, or what leads to it, has changed"
    if removed:
        return f"{added} stands where {removed} was" if added else f"{removed} is gone"
    return f"{added} is new" if added else "its steps are put together differently"


def join_names(names: Sequence[str], most: int = 5) -> str:
    """Join a few names, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _steps_of(outline: Sequence[OutlineNode]) -> dict[str, str]:
    paths = outline_paths(outline)
    return {
        path: node.name for path, node in zip(paths, outline, strict=True) if path and node.kind != "undo"
    }
