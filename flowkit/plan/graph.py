"""A plan as a graph: every node with its key, known before anything runs.

A key is a digest of the node's declaration, its literal inputs and the keys upstream of it, which
include whatever it must wait for. Equal keys are told apart by their order in the plan. So an edit
changes the keys of the edited node and of all that follows from it, and no others.

The build is a depth-first search run on a stack of generators, so a chain may be of any length.
"""

from collections.abc import Generator, Iterator, MutableMapping
from typing import Any, Self
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from flowkit.authority.capabilities import UNLIMITED, Ceiling
from flowkit.authority.effects import as_capabilities, narrowing_fault
from flowkit.definition import callbacks
from flowkit.definition import nodes as n
from flowkit.definition.declaration import Declaration
from flowkit.definition.defaults import given_arguments, holds_records, without_defaults
from flowkit.definition.flow import Flow
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.references import Known, NodeBase, Reference
from flowkit.definition.scope import Scope
from flowkit.errors import PlanError
from flowkit.plan.checks import hold_shared_steps, is_within, missing_field, structural_faults
from flowkit.plan.timeouts import race_with_timer
from flowkit.plan.vertex import Diagnostic, Edge, Vertex
from projections.flows.events import OutlineNode

MAX_GRAPH_DEPTH = 1000
"""How deeply nodes may be nested in one another. A chain of `.output` or `.then` is not nesting."""

_UNUSED = (
    "{} is planned and never used, so it would not run: "
    "return it, await it, pass its `.output`, or join it with `.then` or `gather`"
)


class _Context(Struct, frozen=True):
    """What a node inherits from the nodes that enclose it. `guard` must settle before it may start."""

    scope: Scope
    guard: Vertex | None = None
    guard_key: str = ""
    priority: int = 0
    depth: int = 0

    def nested(self) -> "_Context":
        return replace(self, depth=self.depth + 1)

    def upstream(self) -> "_Context":
        """What a node reads comes before it, and is nested in nothing but its flows."""
        return replace(self, depth=min(self.depth, len(self.scope.owners)))

    def after(self, guard: Vertex, key: str, *, deeper: int = 1) -> "_Context":
        return replace(self, guard=guard, guard_key=key, depth=self.depth + deeper)


_Visit = Generator[tuple[n.Node[Any], _Context], Vertex, Vertex]


class Graph(Struct, frozen=True):
    """The nodes of a plan, each after all that it depends on, and what is wrong with it."""

    nodes: list[Vertex]
    diagnostics: list[Diagnostic]
    digest: str
    """Changes whenever any step's key does, or the way in which the result is put together."""

    @classmethod
    def build(cls, node: n.Node[Any], *, ceiling: Ceiling = UNLIMITED) -> Self:
        """Plan a node, calling the body of every flow in it once. Nothing runs.

        A mistake that leaves no graph to show raises `PlanError`; the others become `diagnostics`.
        """
        return cls.numbered(node, Numbering(), ceiling)

    @classmethod
    def numbered(cls, node: n.Node[Any], numbering: "Numbering", ceiling: Ceiling = UNLIMITED) -> Self:
        """Like `build`, with the keys that `numbering` gives."""
        builder = Builder(Scope(ceiling=ceiling), numbering)
        nodes = builder.add(node.use())
        return cls(
            nodes,
            [*builder.diagnostics, *builder.unused(), *structural_faults(nodes, may_hand_off=True)],
            digest(nodes[-1].identity, sorted([vertex.key for vertex in nodes if vertex.is_step])),
        )

    @property
    def root(self) -> Vertex:
        """The node whose result is the plan's."""
        return self.nodes[-1]

    @property
    def target(self) -> Declaration[..., Any]:
        """The flow or the action that is called, for the plan of a call."""
        assert isinstance(self.root.node, n.Call)
        return self.root.node.target

    @property
    def edges(self) -> list[Edge]:
        """Every dependency between two nodes."""
        return [edge for vertex in self.nodes for edge in vertex.edges()]

    def declarations(self) -> Iterator[Declaration[..., Any]]:
        """Yield the action or flow of every call in the plan, those of undos included."""
        for vertex in self.nodes:
            if isinstance(vertex.node, n.Call):
                yield vertex.node.target
            elif isinstance(vertex.node, n.Undo):
                yield from (call.target for call in vertex.node.calls)

    def checked(self) -> Self:
        """Return the graph, or raise the first diagnostic that keeps it from running."""
        for diagnostic in self.diagnostics:
            diagnostic.raise_if_fatal()
        return self

    def outline(self) -> tuple[OutlineNode, ...]:
        """Return the plan in the form that the journal keeps."""
        return tuple(map(Vertex.outline, self.nodes))


class Numbering:
    """Tells equal nodes apart by their order."""

    def __init__(self) -> None:
        self._counts: dict[tuple[Vertex | None, str], int] = {}

    def key_for(self, vertex: Vertex, node: n.Node[Any]) -> str:
        """Return the key of a vertex that leaves records. For an item, `node` is its fan-out."""
        among = vertex.item, vertex.base
        count = self._counts[among] = self._counts.get(among, 0) + 1
        return vertex.base if count == 1 else digest(vertex.base, count)

    def carried(self, match: str, own: str) -> str:
        """Return the digest to use for something that leaves no record, such as a constant or a test."""
        return own


def keyed_base(target: Declaration[..., Any], via: n.Via, key: str) -> str:
    """Return the key of a call that has been given its own, in which nothing around it plays a part."""
    return digest("keyed", via, target.key, material_of(key, class_name))


class Builder:
    """Gives nodes their vertices. An action's code adds to one builder at each `await`."""

    def __init__(self, scope: Scope, numbering: Numbering, *, forgetful: bool = False) -> None:
        self.diagnostics: list[Diagnostic] = []
        self._scope = scope
        self._vertices: MutableMapping[NodeBase, Vertex] = WeakKeyDictionary() if forgetful else {}
        self._numbering = numbering
        self._added: list[Vertex] = []
        self._count = 0

    def add(self, root: n.Node[Any]) -> list[Vertex]:
        """Return the vertices that are new with this node, which is the last of them."""
        self._added = []
        stack = [] if root in self._vertices else [self._visit(root, _Context(self._scope))]
        vertex: Any = None
        while stack:
            try:
                node, context = stack[-1].send(vertex)
            except StopIteration as finished:
                vertex = finished.value
                stack.pop()
                continue
            vertex = self._vertices.get(node)
            if vertex is None:
                stack.append(self._visit(node, context))
        hold_shared_steps(self._added)
        return self._added

    def vertex_of(self, node: n.Node[Any]) -> Vertex:
        return self._vertices[node]

    def unused(self) -> list[Diagnostic]:
        """Report the nodes that were made and that nothing has taken."""
        unused = (node for node in self._scope.unused if type(node) is not n.Done)
        return [Diagnostic("unused_node", _UNUSED.format(node.name), node.site) for node in unused]

    def _visit(self, node: n.Node[Any], context: _Context) -> _Visit:
        if context.depth > MAX_GRAPH_DEPTH:
            message = (
                f"nodes are nested more than {MAX_GRAPH_DEPTH} deep: use `.child` or `.to` to cut the plan"
            )
            raise PlanError("graph_too_deep", message, node.site)
        if node.scope is not None and node.scope is not context.scope:
            context = replace(context, scope=self._scope_of(node, context.scope))
        vertex = Vertex(node, context.scope.ceiling, context.guard, context.priority)
        if isinstance(node, n.Undo):
            vertex.parts = ((yield node.body, context),)
        if node.reads:
            reads, upstream = [], context.upstream()
            for read in node.reads:
                reads.append((yield read, upstream))
            vertex.reads = tuple(reads)
        if isinstance(node, n.Call) and vertex.kind != "inline":
            material = self._step_material(vertex, node, context.scope)
        else:
            parts = list(vertex.parts)
            material = yield from self._parts(vertex, parts, context)
            vertex.parts = tuple(parts)
            vertex.match = digest(node.kind, material) if vertex.is_recorded else vertex.match
            if isinstance(node, n.Undo) and parts[0].kind == "undo":  # It covers no step of its own.
                vertex.match = digest(parts[0].match, [call.name for call in node.calls])
            elif isinstance(node, n.Undo):
                vertex.match = digest(sorted(vertex.covered_keys()), [call.name for call in node.calls])
        vertex.item = self._item_of(node)
        if isinstance(node, n.Call) and node.own_key:
            self._finish(vertex, keyed_base(node.target, node.via, node.own_key))
        else:
            self._finish(vertex, digest(node.kind, context.guard_key, material))
        return vertex

    def _step_material(self, vertex: Vertex, call: n.Call[Any], scope: Scope) -> object:
        """Return the material of the key of a call that is not expanded in this plan."""
        inner = self._authorize(call, scope)
        vertex.ceiling, vertex.effects = inner.ceiling, inner.effects
        if inner.effects and (call.via != "step" or call.target.pool):  # Another run plans it.
            vertex.ceiling = inner.ceiling.narrow(as_capabilities(inner.effects))
        arguments = [
            (name, material_of(argument.value if type(argument) is Known else argument, self._describe))
            for name, argument in sorted(call.arguments.items())
        ]
        is_root = not scope.owners  # Its arguments are the run's.
        said = [] if call.own_key or is_root else self._said(call, dict(arguments))
        vertex.match = digest(
            call.via, call.target.match, inner.ceiling.groups, call.own_key and ascii(call.own_key), said
        )
        return [call.via, call.target.key, inner.ceiling.groups, arguments]

    def _said(self, call: n.Call[Any], whole: dict[str, object]) -> list[object]:
        """Return the material of what a caller has really given, out of that of its `whole` arguments."""
        contract = call.target.contract
        return [
            (
                name,
                material_of(without_defaults(given), self._name)
                if name in contract.with_records
                else whole[name],
            )
            for name, given in given_arguments(contract.signature, call.arguments).items()
        ]

    def _parts(
        self, vertex: Vertex, parts: list[Vertex], context: _Context
    ) -> Generator[tuple[n.Node[Any], _Context], Vertex, object]:
        """Visit the nodes that a node is made of, add them to `parts`, and return the material of its key."""
        node = vertex.node
        match node:
            case n.Call():
                inner = self._authorize(node, context.scope)
                vertex.ceiling, vertex.effects = inner.ceiling, inner.effects
                parts.append((yield self._expand(node, inner), replace(context.nested(), scope=inner)))
                return [node.target.version, parts[0].identity]
            case n.Then():
                parts.append((yield node.first, context))
                parts.append((yield node.following, context.after(parts[0], parts[0].identity, deeper=0)))
            case n.Branch():
                parts.append((yield node.source, context))
                predicate, match = self._identify(node.predicate, node, context.scope)
                test = [parts[0].identity, self._carry(vertex, match, predicate) if match else predicate]
                for side, arm in enumerate(node.arms):
                    parts.append((yield arm, context.after(parts[0], digest(test, side))))
                return [test, parts[1].identity, parts[2].identity]
            case n.Catch():
                parts.append((yield node.body, context))
                test = [parts[0].identity, *sorted(kind.__name__ for kind in node.errors)]
                parts.append((yield node.handler, context.after(parts[0], digest(test))))
                return [test, parts[1].identity]
            case n.Caught():
                parts.append((yield node.body, context))
            case n.Gather() | n.Join():
                for member in node.members:
                    parts.append((yield member, context.nested()))
                rule = [node.rule, node.needed] if isinstance(node, n.Join) else node.pack.__name__
                return [rule, self._material(node.names), [part.identity for part in parts]]
            case n.Each():
                # Items are addressed without the body's key, so an edit there keeps the steps before it.
                item = Vertex(node.item, vertex.ceiling, context.guard, context.priority)
                item.reads, item.item = vertex.reads, self._item_of(node)
                listed = (
                    node.items if type(node.items) is list else [node.items]
                )  # Items go by value, in any order.
                item.match = digest(
                    "item", sorted(digest(material_of(without_defaults(each), self._name)) for each in listed)
                )
                self._finish(item, digest("item", context.guard_key, self._material(node.items)), node)
                parts += [item, (yield node.body, context.after(item, ""))]
                return [node.collects, item.identity, parts[1].identity]
            case n.Item():
                raise _outside_its_each(node)
            case n.Undo():
                vertex.ceiling = vertex.ceiling.narrow(as_capabilities(context.scope.effects))
                for call in node.calls:
                    self._authorize(call, self._scope_of(call, context.scope))
            case n.Prioritized():
                parts.append((yield node.body, replace(context, priority=node.level)))
            case n.Bounded():
                body = yield node.body, context
                parts.append((yield race_with_timer(node, body.identity), context))
            case n.Compute():
                return self._compute_material(vertex, node, context.scope)
            case n.Done():
                if holds_records(node.value):
                    vertex.match = digest(node.kind, material_of(without_defaults(node.value), self._name))
                return self._material(node.value)
        return [part.identity for part in parts]

    def _finish(self, vertex: Vertex, base: str, each: n.Each[Any] | None = None) -> None:
        """Give a vertex its key and its place in the graph, once all that it depends on has theirs."""
        node = vertex.node
        vertex.base = vertex.key = vertex.identity = base
        if vertex.is_recorded:
            vertex.key = vertex.identity = self._numbering.key_for(vertex, node if each is None else each)
        elif vertex.match and vertex.kind != "branch":
            vertex.key = vertex.identity = self._carry(vertex, vertex.match, base)
        if vertex.kind in ("priority", "undo"):
            vertex.identity = vertex.parts[0].identity  # Neither changes what follows it.
        elif vertex.kind == "timeout":
            vertex.identity = vertex.parts[0].parts[0].identity
        elif isinstance(node, n.Call) and node.via == "inline" and node.target.version is None:
            vertex.identity = vertex.parts[0].identity  # Nor does moving steps into a flow of their own.
        for source in () if vertex.kind == "item" else vertex.sources():
            source.readers += 1
            if (source.item or source.kind == "item") and not _is_in_same_item(vertex, source):
                raise _outside_its_each(source.node, node)
        vertex.index, self._count = self._count, self._count + 1
        self._vertices[node] = vertex
        self._added.append(vertex)

    def _carry(self, vertex: Vertex, match: str, own: str) -> str:
        """Let what depends on a record's defaults stay as it was in a recorded plan."""
        carried = self._numbering.carried(match, own)
        vertex.match = f"{match} {carried}"
        return carried

    def _scope_of(self, node: n.Node[Any], around: Scope) -> Scope:
        """A node keeps the authority of the body that made it. One made outside the plan has its user's."""
        if node.scope is None:
            return around
        return (
            node.scope if node.scope.unused is self._scope.unused else replace(around, item=node.scope.item)
        )

    def _item_of(self, node: n.Node[Any]) -> Vertex | None:
        if node.scope is None or node.scope.item is None:
            return None
        if node.scope.item not in self._vertices:
            raise _outside_its_each(node)
        return self._vertices[node.scope.item]

    def _authorize(self, call: n.Call[Any], scope: Scope) -> Scope:
        """Check a call against what encloses it, and return the scope within it."""
        target = call.target
        if target.capabilities is None and target.effects is None:
            return scope
        for pattern in scope.ceiling.outside(target.capabilities or ()):
            message = (
                f"{target.name} asks for {pattern!r}, which its caller does not hold, and runs without it"
            )
            self.diagnostics.append(Diagnostic("capability_outside_grant", message, call.site, fatal=False))
        violation = target.effects and narrowing_fault(scope.effects, target.effects)
        if violation:
            self.diagnostics.append(
                Diagnostic(violation.code, f"{target.name}: {violation.message}", call.site)
            )
        effects = scope.effects if violation or target.effects is None else target.effects
        return replace(scope, ceiling=scope.ceiling.narrow(target.capabilities), effects=effects)

    def _expand(self, call: n.Call[Any], inner: Scope) -> n.Node[Any]:
        flow = call.target
        assert isinstance(flow, Flow)
        if flow in inner.owners:
            message = (
                f"{flow.name} calls itself, so its plan has no end: "
                f"use `{flow.name}.to(...)` or `.child(...)`"
            )
            raise PlanError("recursion_requires_boundary", message, call.site)
        if flow.pool and inner.owners and inner.owners[0].pool != flow.pool:
            message = (
                f"{flow.name} runs in the pool {flow.pool!r}, and its caller does not: use `.child(...)`"
            )
            raise PlanError("placement_requires_boundary", message, call.site)
        return flow.expand(call, replace(inner, owners=(*inner.owners, flow), unused=self._scope.unused))

    def _compute_material(self, vertex: Vertex, node: n.Compute[Any], scope: Scope) -> object:
        def describe(value: object) -> object:
            is_callback = callable(value) and not isinstance(value, Reference)  # Such as the `key` of a sort.
            return self._identify(value, node, scope)[0] if is_callback else self._describe(value)

        (function, match), given = self._identify(node.function, node, scope), [node.arguments, node.named]
        material = material_of(given, describe)
        if match or holds_records(given):
            vertex.match = digest(match or function, material_of(without_defaults(given), describe))
        return [function, material]

    def _material(self, captured: object) -> object:
        return material_of(captured, self._describe)

    def _describe(self, value: object) -> object:
        if isinstance(value, Reference) and value.__steps__ and (fault := missing_field(value)):
            self.diagnostics.append(fault)
        return self._name(value)

    def _name(self, value: object) -> object:
        if isinstance(value, Reference):
            return ["output", self._vertices[value.__node__].identity, value.__steps__]
        return class_name(value)

    def _identify(self, callback: object, node: n.Node[Any], scope: Scope) -> tuple[str, str]:
        version = next((owner.version for owner in reversed(scope.owners) if owner.version is not None), None)
        home = scope.owners[-1].package if scope.owners else ""
        try:
            return callbacks.identify(callback, home=home, version=version, site=node.site)
        except callbacks.Unreadable as unreadable:
            message = (
                f"the source of {unreadable} cannot be read, so a change to it could not be noticed: "
                "wrap it in `capture(record, function)`, or give its flow a `version=`"
            )
            self.diagnostics.append(Diagnostic("unstable_callback", message, node.site))
            return "", ""


def _is_in_same_item(reader: Vertex, source: Vertex) -> bool:
    """Whether a node is the fan-out that holds `source`, or lies within it."""
    item = source if isinstance(source.node, n.Item) else source.item
    within = reader.parts[0] if isinstance(reader.node, n.Each) and source in reader.parts else reader.item
    return is_within(within, item)


def _outside_its_each(node: n.Node[Any], reader: n.Node[Any] | None = None) -> PlanError:
    message = (
        f"{node.name} belongs to one item of an `each`, and is used outside it: read the each's own `.output`"
    )
    return PlanError("unresolved_reference", message, (node if reader is None else reader).site)
