"""The state of a walk: a cell for each node under way, in a frame for each plan, item or attempt."""

from collections.abc import Callable, Generator, Mapping
from contextvars import Context, copy_context
from types import MappingProxyType
from typing import Any

from flowkit.authority.capabilities import Ceiling
from flowkit.errors import Interrupted
from flowkit.plan.vertex import Vertex

NO_ARGUMENTS: Mapping[str, Any] = MappingProxyType({})


class Frame:
    """The cells of one plan, of one item of a fan-out, or of one attempt of an action that runs nodes."""

    __slots__ = (
        "ceiling",
        "cells",
        "collects",
        "context",
        "item",
        "lost_readers",
        "owner",
        "parent",
        "prefix",
    )

    def __init__(
        self, prefix: str, ceiling: Ceiling, parent: "Frame | None" = None, item: Vertex | None = None
    ) -> None:
        self.prefix = prefix
        self.ceiling = ceiling
        self.parent = parent
        self.item = item
        self.owner: Any = parent and parent.owner
        """Whatever the caller of the walk wants to find again from a cell."""
        self.collects: bool = parent is not None and parent.collects
        self.context: Context | None = parent.context if parent else None
        """The context variables of the plan, for the nodes that have none of their own."""
        self.cells: dict[Vertex, Cell] = {}
        self.lost_readers: dict[Vertex, dict[Vertex, int]] = {}
        """For each node, those that no longer read it, and how often each did."""

    def copy_for(self, root: Vertex) -> "Frame":
        """For a walk on the side: copy this and its parents, with the real outcomes that `root` needs."""

        def is_open(vertex: Vertex) -> bool:
            cell = self.cells.get(vertex)
            return cell is None or not cell.settled or cell.was_interrupted

        copy = Frame(self.prefix, self.ceiling, self.parent and self.parent.copy_for(root), self.item)
        copy.context = self.context
        copy.cells = {vertex: self.cells[vertex] for vertex in root.upstream(is_open) if not is_open(vertex)}
        return copy

    def for_item(self, item: Vertex, number: int, value: object) -> "Frame":
        frame = Frame(f"{self.prefix}{item.key}:{number}/", self.ceiling, self, item)
        cell = frame.cells[item] = Cell(item, frame)
        cell.settled, cell.value = True, value
        return frame


class Cell:
    """A node under way in one frame."""

    __slots__ = (
        "address",
        "arguments",
        "error",
        "frame",
        "held_by",
        "items",
        "last_step",
        "missing",
        "order",
        "process",
        "readers",
        "settled",
        "value",
        "vertex",
    )

    def __init__(self, vertex: Vertex, frame: Frame) -> None:
        self.vertex = vertex
        self.frame = frame
        self.address = frame.prefix + vertex.key
        self.settled = False
        self.order = 0
        self.last_step = ""
        """Of the steps whose outcomes it has needed, the one that settled last. `order` is when."""
        self.value: Any = None
        self.error: Exception | None = None
        self.readers: list[Cell | Callable[[Cell], None]] | None = None
        """Those who wait for it, from when it is first wanted until it has settled."""
        self.process: Process | None = None
        self.missing = 0
        """For a step, how many of the cells that it has asked for have yet to settle."""
        self.held_by: tuple[Cell, ...] = ()
        self.items: dict[Cell, int] | None = None
        self.arguments: Mapping[str, Any] = NO_ARGUMENTS
        """For a call, its arguments: each `Known`, or a real value."""

    @property
    def ceiling(self) -> Ceiling:
        outer, inner = self.frame.ceiling, self.vertex.ceiling
        return outer.intersect(inner) if outer.groups else inner

    def new_context(self) -> Context:
        """Return the context variables that its code begins with, in a copy that nothing else has."""
        context = self.frame.context if self.vertex.context is None else self.vertex.context
        return copy_context() if context is None else context.copy()

    @property
    def was_interrupted(self) -> bool:
        return isinstance(self.error, Interrupted)

    def is_wanted_by_undo(self) -> bool:
        """Return whether a node with an undo waits for this one, however indirectly."""
        pending, seen = [self], {self}
        for cell in pending:
            if cell.vertex.kind == "undo":
                return True
            pending += (unseen := {each for each in cell.readers or () if isinstance(each, Cell)} - seen)
            seen |= unseen
        return False

    def take_holders(self) -> list[Vertex]:
        holders, self.held_by = self.held_by, ()
        return [holder.vertex for holder in holders]

    def result(self) -> Any:
        if self.error is not None:
            raise Failed(self.error)
        return self.value


class Failed(Exception):
    """Carries a failure through a generator. Raising the failure itself would lengthen its traceback."""

    def __init__(self, error: Exception) -> None:
        self.error = error


Process = Generator[None, Cell, Any]
