"""`plan`: a flow's graph as a tree, as Mermaid, or as JSON.

A graph is no tree, since several nodes may read one. Each is drawn once, in the innermost group
that holds all of its users, and they name it after an arrow.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import click

from flowkit.cli.invocation import Invocation, input_option, subcommand
from flowkit.cli.targets import call_of, refusing_user_errors
from flowkit.definition import nodes as n
from flowkit.engine.plans import planned
from flowkit.plan.graph import Graph
from flowkit.plan.vertex import Vertex
from journal.cli.commands import say, say_json
from journal.cli.programs import FAILED
from projections.flows import History, Labels
from projections.flows.labels import outline_paths

_UNDRAWN = ("then", "priority", "timeout", "item", "error")
_ARMS = {"branch": (None, "then", "otherwise"), "catch": ("try", "on error")}
_ENCLOSING = ("inline", "gather", "join", "each")


@subcommand("plan")
@click.argument("target")
@input_option
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
def plan_command(invocation: Invocation, target: str, given: str | None, mermaid: bool) -> None:
    """Show what a flow would do, and run nothing."""
    sys.dont_write_bytecode = True
    with invocation.redirect_user_output(), refusing_user_errors(f"{target} cannot be planned"):
        graph = Graph.build(call_of(target, given))
    names = _names(graph)
    faults = [f"{each.site}: {each.message}" if each.site else each.message for each in graph.diagnostics]
    if invocation.as_json:
        nodes = [
            {"id": id, "kind": v.kind, "name": name, "key": v.key, "after": v.after, "inside": v.inside}
            for id, (v, name) in enumerate(zip(graph.outline(), names, strict=True))
        ]
        drawing = {"mermaid": "\n".join(_mermaid(graph, names))} if mermaid else {}
        say_json({"digest": graph.digest, "nodes": nodes, "diagnostics": faults, **drawing})
    else:
        for line in _mermaid(graph, names) if mermaid else _tree(graph, names):
            say(line)
        for fault, diagnostic in zip(faults, graph.diagnostics, strict=True):
            say(f"{'Error' if diagnostic.fatal else 'Warning'}: {fault}", err=True)
    sys.exit(FAILED if any(each.fatal for each in graph.diagnostics) else 0)


@dataclass(eq=False)
class _TreeRow:
    text: str
    parent: "_TreeRow | None"
    item: Vertex | None
    depth: int = 0
    children: "list[_TreeRow]" = field(default_factory=list)
    """In reverse order, since the graph is read from its end."""

    def add(self, text: str, item: Vertex | None) -> "_TreeRow":
        self.children.append(_TreeRow(text, self, item, self.depth + 1))
        return self.children[-1]

    def common_ancestor(self, other: "_TreeRow") -> "_TreeRow":
        while self is not other:
            deeper, other = (self, other) if self.depth >= other.depth else (other, self)
            self = deeper.parent or deeper
        return self


def _names(graph: Graph) -> list[str]:
    """Return each vertex's name, numbered as `show` will number its step."""
    history = History()
    history.plan = planned(graph)
    labels, paths = Labels(history), outline_paths(history.plan.outline)
    names: list[str] = []
    for vertex, path in zip(graph.nodes, paths, strict=True):
        name = labels[path].removeprefix(labels[path.rpartition("/")[0]] + "/") if path else vertex.name
        names.append(names[vertex.parts[0].index] if vertex.kind == "each" else name or vertex.kind)
    return names


def _tree(graph: Graph, names: list[str]) -> Iterator[str]:
    top = _TreeRow("", None, None)
    parents = {graph.root: top}
    for vertex in reversed(graph.nodes):
        parent = parents.get(vertex, top)
        while vertex.kind != "item" and parent.item is not vertex.item and parent.parent:
            parent = parent.parent  # An item only reads it: it runs once, outside the fan-out.
        line = parent
        if vertex.kind not in _UNDRAWN and not _is_internal(vertex):
            line = parent.add(
                _describe(vertex, names), vertex.parts[0] if vertex.kind == "each" else parent.item
            )
        places = [line if vertex.kind in _ENCLOSING else parent for _ in vertex.parts]
        for index, arm in reversed(list(enumerate(_ARMS.get(vertex.kind, ())))):
            places[index] = line.add(arm, line.item) if arm else parent
        for source, place in zip(vertex.sources(), [parent] * len(vertex.reads) + places, strict=True):
            parents[source] = parents.get(source, place).common_ancestor(place)
    pending = [(line, "", "") for line in top.children]
    while pending:
        line, joint, indent = pending.pop()
        yield joint + line.text
        for from_end, child in enumerate(line.children):
            branch, below = ("├─ ", "│  ") if from_end else ("└─ ", "   ")
            pending.append((child, indent + branch, indent + below))


def _is_internal(vertex: Vertex) -> bool:
    """Whether it is a computation that flowkit put in, and that the author would not recognise."""
    function = vertex.node.function if isinstance(vertex.node, n.Compute) else None
    return str(getattr(function, "__module__", "")).startswith("flowkit.")


def _describe(vertex: Vertex, names: list[str]) -> str:
    def names_of(source: Vertex) -> list[str]:
        while source.kind in ("then", "priority", "timeout", "undo"):
            source = source.parts[-1]
        if _is_internal(source):
            return [name for read in source.reads for name in names_of(read)]
        return ["item" if source.kind == "item" else names[source.index]]

    node, notes = vertex.node, []
    sources = [*vertex.reads, *vertex.parts[:1]] if vertex.kind in ("branch", "undo") else vertex.reads
    if isinstance(node, n.Call):
        tier = getattr(node.target, "tier", "sealed")
        notes += [note for note in (node.via, tier) if note not in ("step", "inline", "sealed")]
        if node.target.pool:
            notes.append(f"pool {node.target.pool}")
    elif isinstance(node, n.Undo):
        notes += [undo.name for undo in node.calls]
    elif isinstance(node, n.Catch):
        notes += [kind.__name__ for kind in node.errors]
    reads = ", ".join(dict.fromkeys(name for source in sources for name in names_of(source)))
    text = names[vertex.index] + (f" ({', '.join(notes)})" if notes else "")
    return f"{text}  ← {reads}" if reads else text


def _mermaid(graph: Graph, names: list[str]) -> Iterator[str]:
    yield "flowchart TD"
    for vertex in graph.nodes:
        name = "item" if vertex.kind == "item" else names[vertex.index]
        text = re.sub(r"[^\w .-]", lambda found: f"#{ord(found[0])};", name)
        opening, closing = "[]" if vertex.is_step else "{}" if vertex.kind == "branch" else "()"
        yield f'  n{vertex.index}{opening}"{text}"{closing}'
    for vertex in graph.nodes:
        arms = dict(zip(vertex.parts, _ARMS.get(vertex.kind, ()), strict=False))
        for source in dict.fromkeys(vertex.sources()):
            label = f"|{arms[source]}|" if arms.get(source) else ""
            yield f"  n{source.index} -->{label} n{vertex.index}"
        if vertex.guard and vertex.is_step and vertex.guard not in vertex.reads:
            yield f"  n{vertex.guard.index} -.-> n{vertex.index}"
