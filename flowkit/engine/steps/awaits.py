"""One `await` of a node by an action's code, from the asking until the code has gone on."""

import asyncio
from enum import Enum, auto

from flowkit.engine.steps.callers import Place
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


class Ending:
    """When an await ended, counted in awaits. It is kept for long, so it holds nothing else."""

    __slots__ = ("number",)

    def __init__(self) -> None:
        self.number: int | None = None


class Await:
    """Its `root`, `vertices` and `cell` exist once the node has been planned and asked for."""

    __slots__ = (
        "awaiter",
        "cell",
        "ending",
        "future",
        "has_outcome",
        "has_resumed",
        "place",
        "root",
        "vertices",
    )
    future: "asyncio.Future[None]"
    root: Vertex
    vertices: list[Vertex]
    cell: Cell

    def __init__(self, place: Place, awaiter: Awaiter) -> None:
        self.place = place
        self.awaiter = awaiter
        self.ending = Ending()
        self.has_outcome = False
        self.has_resumed = False
