"""The parts of a graph: vertices, edges and diagnostics."""

from collections.abc import Callable, Collection, Iterator
from contextvars import Context
from typing import Any, Literal, NamedTuple

from flowkit.authority.capabilities import Ceiling
from flowkit.authority.effects import Effects
from flowkit.definition import nodes as n
from flowkit.definition.fingerprints import Note
from flowkit.errors import PlanError
from flowkit.sites import Site
from projections.flows.events import OutlineNode


class Diagnostic(NamedTuple):
    """Something wrong with a plan. Unless it is `fatal`, the plan runs all the same."""

    code: str
    message: str
    site: Site | None
    fatal: bool = True

    def raise_if_fatal(self) -> None:
        if self.fatal:
            raise PlanError(self.code, self.message, self.site)


class Edge(NamedTuple):
    """`target` reads the `value` of `source`, has it as a `part`, or may start only `after` it."""

    source: "Vertex"
    target: "Vertex"
    reason: Literal["value", "part", "after"]


class Vertex:
    """A node in one plan."""

    __slots__ = (
        "base", "cause", "ceiling", "context", "effects", "guard", "holds", "identity", "index",
        "input_digest", "is_recorded", "is_step", "item", "key", "kind", "match", "node", "notes", "parts",
        "priority", "readers", "reads", "seen",
    )  # fmt: skip

    def __init__(self, node: n.Node[Any], ceiling: Ceiling, guard: "Vertex | None", priority: int) -> None:
        self.node = node
        self.kind: str = node.via if isinstance(node, n.Call) else node.kind
        """`step`, `child`, `detached`, `handoff` or `inline` for a call; otherwise the combinator."""
        self.is_step = self.kind in ("step", "child", "detached")
        self.is_recorded = self.is_step or self.kind in ("join", "item", "undo")
        self.ceiling = ceiling
        self.effects: Effects | None = None
        """For a call, its own envelope, or else the nearest one around it."""
        self.priority = priority
        self.guard = guard
        """What must have settled before this is wanted."""
        self.reads: tuple[Vertex, ...] = ()
        self.parts: tuple[Vertex, ...] = ()
        self.item: Vertex | None = None
        """For a node that runs once per item, its fan-out's `item` vertex."""
        self.holds: tuple[Vertex, ...] = ()
        """For a `.then`, steps on its right that others read too, and must not start early for them."""
        self.readers = 0
        self.index = 0
        self.key = ""
        """Its address in the journal."""
        self.base = ""
        """Its key before equal nodes were numbered to tell them apart."""
        self.match = ""
        """Like `base`, without its types and what it waits behind."""
        self.input_digest = ""
        """For a step whose arguments are all known, the digest of its input."""
        self.notes: Collection[Note] = ()
        """What its plan has noted of fields and defaults, and the run may not have recorded yet."""
        self.cause = ""
        """In an action's code, what tells it from the equal nodes of other tasks."""
        self.seen: str | None = None
        """In concurrent code, the address of the last step whose outcome the code had got by then."""
        self.context: Context | None = None
        """In an action's code, the context variables at the `await` that asked for it."""
        self.identity = ""
        """What it adds to the keys of the nodes that follow from it."""

    @property
    def name(self) -> str:
        return self.node.name

    def sources(self) -> tuple["Vertex", ...]:
        return self.reads + self.parts

    def upstream(self, goes_past: Callable[["Vertex"], bool]) -> Iterator["Vertex"]:
        """Yield this node, and the sources of each node yielded that `goes_past` accepts."""
        pending, seen = [self], {self}
        while pending:
            yield (vertex := pending.pop())
            if goes_past(vertex):
                pending += (unseen := set(vertex.sources()) - seen)
                seen |= unseen

    def depends_on(self, other: "Vertex") -> bool:
        return other in self.upstream(lambda vertex: vertex.index > other.index)

    def edges(self) -> Iterator[Edge]:
        yield from (Edge(source, self, "value") for source in self.reads)
        yield from (Edge(source, self, "part") for source in self.parts)
        if self.guard is not None:
            yield Edge(self.guard, self, "after")

    def covered_keys(self) -> Iterator[str]:
        """For an undo, yield the keys of the steps that it undoes. Those under another undo are left out."""
        pending, seen = list(self.parts), set()
        while pending:
            vertex = pending.pop()
            if vertex not in seen and vertex.kind != "undo":
                seen.add(vertex)
                if vertex.is_recorded:
                    yield vertex.key
                pending += vertex.parts[:1] if vertex.kind == "each" else vertex.parts
                pending += vertex.reads if vertex.kind == "compute" else ()

    def outline(self) -> OutlineNode:
        before = self.sources() if self.guard is None else (*self.sources(), self.guard)
        name = "each" if self.kind == "item" else self.node.name
        return OutlineNode(
            self.kind,
            tuple({vertex.index: None for vertex in before}),
            self.key if self.is_recorded else "",
            "" if name == self.kind else name,
            self.item.index if self.item else None,
            self.match,
        )

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} {self.key}>"
