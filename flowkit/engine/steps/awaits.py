"""One `await` of a node by an action's code, from the asking until the code has gone on."""

import asyncio
from enum import Enum, auto

from flowkit.engine.steps.callers import CallerPosition
from flowkit.engine.steps.inherited_context import context_to_inherit
from flowkit.plan.cells import Cell
from flowkit.plan.vertex import Vertex


class Awaiter(Enum):
    """What goes on when the outcome is handed over."""

    TASK = auto()
    THREAD = auto()
    SLEEP = auto()
    """A task in `asyncio.sleep`."""
    TIMEOUT = auto()
    """A timeout's callback. Nothing is blocked on it meanwhile."""


class AwaitEnd:
    """The order in which an await ended. It outlives the `Await`, and so must not refer to it."""

    __slots__ = ("number",)

    def __init__(self) -> None:
        self.number: int | None = None


class Await:
    """Made by the task or thread that awaits. It has `root`, `vertices` and `cell` once it has asked."""

    __slots__ = (
        "awaiter",
        "cell",
        "context",
        "ending",
        "future",
        "has_outcome",
        "has_resumed",
        "position",
        "root",
        "vertices",
    )
    future: "asyncio.Future[None]"
    root: Vertex
    vertices: list[Vertex]
    cell: Cell

    def __init__(self, position: CallerPosition, awaiter: Awaiter) -> None:
        self.position = position
        self.awaiter = awaiter
        self.context = context_to_inherit()
        self.ending = AwaitEnd()
        self.has_outcome = False
        self.has_resumed = False
