"""A plan as a graph: every node with its key, known before anything runs.

A key is a digest of the node's declaration, its literal inputs and the keys upstream of it, which
include whatever it must wait for. Equal keys are told apart by their order in the plan. So an edit
changes the keys of the edited node and of all that follows from it, and no others.

The build is a depth-first search run on a stack of generators, so a chain may be of any length.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import chain
from typing import Any, Self
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from flowkit.authority.capabilities import UNLIMITED, Ceiling
from flowkit.authority.effects import as_capabilities, narrowing_fault
from flowkit.definition import callbacks
from flowkit.definition import nodes as n
from flowkit.definition.declaration import Declaration
from flowkit.definition.defaults import holds_records
from flowkit.definition.fingerprints import Fingerprint, Note, Notes, ValueDescriber, unrecorded
from flowkit.definition.flow import Flow
from flowkit.definition.growing import ITEMS
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.references import Known, NodeBase, Reference
from flowkit.definition.scope import Scope
from flowkit.errors import PlanError
from flowkit.plan.checks import hold_shared_steps, is_within, missing_field, structural_faults
from flowkit.plan.first_defaults import with_first_defaults
from flowkit.plan.first_release import FirstReleaseKeys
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
        """Return the context of the nodes that this one reads. Only their flows count towards their depth."""
        return replace(self, depth=min(self.depth, len(self.scope.owners)))

    def after(self, guard: Vertex, key: str, *, deeper: int = 1) -> "_Context":
        return replace(self, guard=guard, guard_key=key, depth=self.depth + deeper)


_Describe = Callable[[ValueDescriber], object]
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
    """Tells equal nodes apart by their order. Its subclasses find the keys that a run has recorded."""

    first_release: FirstReleaseKeys | None = None

    def __init__(self, notes: Notes | None = None) -> None:
        self.notes: Notes = {} if notes is None else notes
        self.new_notes: dict[Note, None] = {}
        """What has been noted while planning that the run had not recorded."""
        self._counts: dict[tuple[Vertex | None, str], int] = {}

    def key_for(self, vertex: Vertex, node: n.Node[Any], earlier: Iterable[str]) -> str:
        """Return the key of a vertex that leaves records. For an item, `node` is its fan-out.

        `earlier` works out the matches that it may have had before an edit, and can be read once.
        """
        return self.next_key(vertex)

    def fingerprint(self, describe: _Describe) -> Fingerprint:
        """Make a fingerprint, and keep its notes for the run to record."""
        made = Fingerprint(describe, self.notes)
        if made.notes:
            self.new_notes.update(dict.fromkeys(unrecorded(made.notes, self.notes)))
        return made

    def next_key(self, vertex: Vertex) -> str:
        among = vertex.item, vertex.base
        count = self._counts[among] = self._counts.get(among, 0) + 1
        return vertex.base if count == 1 else digest(vertex.base, count)

    def carried(self, matches: Iterable[str], own: str) -> str:
        """Return the digest to use for something that leaves no record, such as a constant or a test."""
        return own


class KeysOnly(Numbering):
    """For a plan that is made only for its keys, in which no fingerprint plays a part."""

    def fingerprint(self, describe: _Describe) -> Fingerprint:
        return _NO_FINGERPRINT


_NO_FINGERPRINT = Fingerprint(lambda _: None, {})


def keyed_base(target: Declaration[..., Any], via: n.Via, key: str) -> str:
    """Return the key of a call that has been given its own, in which nothing around it plays a part."""
    return digest("keyed", via, target.key, material_of(key, class_name))


class Builder:
    """Gives nodes their vertices. An action's code adds to one builder at each `await`."""

    def __init__(
        self, scope: Scope, numbering: Numbering, *, forgetful: bool = False, priority: int = 0
    ) -> None:
        self.diagnostics: list[Diagnostic] = []
        self._scope = scope
        self._outermost = _Context(scope, priority=priority)
        self._vertices: MutableMapping[NodeBase, Vertex] = WeakKeyDictionary() if forgetful else {}
        self._numbering = numbering
        self._added: list[Vertex] = []
        self._count = 0

    def add(self, root: n.Node[Any]) -> list[Vertex]:
        """Return the vertices that are new with this node, which is the last of them."""
        self._added = []
        stack = [] if root in self._vertices else [self._visit(root, self._outermost)]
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
        vertex.notes = self._numbering.new_notes
        if isinstance(node, n.Call) and vertex.kind != "inline":
            self._finish_step(vertex, node, context)
            return vertex
        if isinstance(node, n.Done | n.Compute):
            self._finish_value(vertex, node, context)
            return vertex
        parts = list(vertex.parts)
        material = yield from self._parts(vertex, parts, context)
        vertex.parts = tuple(parts)
        if isinstance(node, n.Undo):
            # One that is straight around another covers no step of its own.
            covered = parts[0].match if parts[0].kind == "undo" else sorted(vertex.covered_keys())
            vertex.match = digest(covered, [call.name for call in node.calls])
        elif vertex.is_recorded:
            vertex.match = digest(node.kind, material)
        vertex.item = self._item_of(node)
        self._finish(vertex, digest(node.kind, context.guard_key, material))
        return vertex

    def _finish_step(self, vertex: Vertex, call: n.Call[Any], context: _Context) -> None:
        """Finish the vertex of a call that is not expanded in this plan."""
        inner, target = self._authorize(call, context.scope), call.target
        vertex.ceiling, vertex.effects = inner.ceiling, inner.effects
        if inner.effects and (call.via != "step" or target.pool):  # Another run plans it.
            vertex.ceiling = inner.ceiling.narrow(as_capabilities(inner.effects))
        vertex.item = self._item_of(call)
        old, digest_of = self._numbering.first_release, digest
        arguments: list[tuple[str, object]] = []
        for name, argument in sorted(call.arguments.items()):
            if type(argument) is not Known:
                arguments.append((name, material_of(argument, self._describe)))
            elif argument.growth and digest_of is digest and not old:
                digest_of = argument.growth.key
                arguments.append((name, ["list", ITEMS]))
            else:
                arguments.append((name, material_of(argument.keyed, self._describe)))

        def base_of(declaration: str, arguments: object) -> str:
            return digest_of(
                call.kind, context.guard_key, [call.via, declaration, inner.ceiling.groups, arguments]
            )

        def match_of(input: str) -> str:
            return digest(call.via, target.match, inner.ceiling.groups, ascii(call.own_key), input)

        if call.own_key:
            vertex.match = match_of("")
            self._finish(vertex, keyed_base(target, call.via, call.own_key))
            return
        earlier: Iterable[str] = ()
        if context.scope.owners:
            input = self._numbering.fingerprint(partial(target.contract.describe, call.arguments, self._name))
            vertex.input_digest = "" if call.reads else input.digest
            vertex.match, earlier = match_of(input.digest), map(match_of, input.earlier())
        else:  # Its arguments are the run's.
            vertex.match = match_of("")
        base = old and old.base_of_call(call, arguments, base_of)
        self._finish(vertex, base or base_of(target.key, arguments), earlier)

    def _finish_value(self, vertex: Vertex, node: n.Done[Any] | n.Compute[Any], context: _Context) -> None:
        """Finish the vertex of a constant or of a computation, neither of which leaves a record."""

        def describe(value: object) -> object:
            is_callback = callable(value) and not isinstance(value, Reference)  # Such as the `key` of a sort.
            if is_callback and isinstance(node, n.Compute):
                return self._identify(value, node, context.scope)[0]
            return self._describe(value)

        if isinstance(node, n.Done):
            function, read_function, given = "", None, node.value
            material = material_of(given, describe)
        else:
            function, read_function = self._identify(node.function, node, context.scope)
            material = [function, material_of(given := [node.arguments, node.named], describe)]

        def read(describer: ValueDescriber) -> object:
            return [
                node.kind,
                read_function(describer) if read_function else function,
                describer.planned(given, describe),
            ]

        vertex.item = self._item_of(node)
        earlier = self._match(vertex, read) if read_function or holds_records(given) else ()
        if vertex.match and (old := self._numbering.first_release):
            material = old.as_assumed(material, read)
        self._finish(vertex, digest(node.kind, context.guard_key, material), earlier)

    def _finish_item(self, item: Vertex, each: n.Each[Any], guard_key: str) -> None:
        listed = each.items if type(each.items) is list else [each.items]
        earlier = self._match(  # Items go by value, in any order.
            item,
            lambda describer: ["item", sorted(digest(describer.planned(one, self._name)) for one in listed)],
        )
        material = self._material(each.items)
        old, base_of = self._numbering.first_release, partial(digest, "item", guard_key)
        base = old and old.base_of_items(each.items, material, base_of)
        self._finish(item, base or base_of(material), earlier, each)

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
                predicate, describe = self._identify(node.predicate, node, context.scope)
                if describe:
                    predicate = self._carry(vertex, self._match(vertex, describe), predicate)
                test = [parts[0].identity, predicate]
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
                self._finish_item(item, node, context.guard_key)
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
            case n.Timeout():
                body = yield node.body, context
                parts.append((yield race_with_timer(node, body.identity), context))
        return [part.identity for part in parts]

    def _finish(
        self, vertex: Vertex, base: str, earlier: Iterable[str] = (), each: n.Each[Any] | None = None
    ) -> None:
        """Give a vertex its key and its place in the graph, once all that it depends on has theirs."""
        node = vertex.node
        vertex.base = vertex.key = vertex.identity = base
        if vertex.is_recorded:
            keyed = node if each is None else each
            vertex.key = vertex.identity = self._numbering.key_for(vertex, keyed, earlier)
            if self._numbering.first_release:
                self._numbering.first_release.note_found(keyed.name, vertex.key)
        elif vertex.match and vertex.kind != "branch":
            vertex.key = vertex.identity = self._carry(vertex, earlier, base)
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

    def _carry(self, vertex: Vertex, earlier: Iterable[str], own: str) -> str:
        """Return the digest that a recorded plan had for this constant or computation, or else `own`.

        Such a node has no record of its own, and its digest may change with a type or a default.
        """
        carried = self._numbering.carried(chain([vertex.match], earlier), own)
        vertex.match = f"{vertex.match} {carried}"
        return carried

    def _match(self, vertex: Vertex, describe: _Describe) -> Iterable[str]:
        """Set `vertex.match`, and return the matches that it may have had with earlier types or defaults."""
        match = self._numbering.fingerprint(describe)
        vertex.match = match.digest
        return match.earlier()

    def _scope_of(self, node: n.Node[Any], around: Scope) -> Scope:
        """Return the scope in which a node was made, or `around` if it was made outside this plan."""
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
        if flow.limits and inner.owners:
            message = (
                f"{flow.name} has a limit on its runs, and called inline it is no run: use `.child(...)`"
            )
            raise PlanError("limit_requires_boundary", message, call.site)
        arguments: Mapping[str, Any] = call.arguments
        if inner.owners:  # The outermost has the run's input.
            notes = self._numbering.notes, self._numbering.new_notes
            arguments = with_first_defaults(flow.contract, arguments, f"{flow.name}()", *notes)
        return flow.expand(arguments, replace(inner, owners=(*inner.owners, flow), unused=self._scope.unused))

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

    def _identify(self, callback: object, node: n.Node[Any], scope: Scope) -> tuple[str, _Describe | None]:
        version = next((owner.version for owner in reversed(scope.owners) if owner.version is not None), None)
        home = scope.owners[-1].package if scope.owners else ""
        try:
            material, read = callbacks.identify(callback, home=home, version=version, site=node.site)
        except callbacks.Unreadable as unreadable:
            message = (
                f"the source of {unreadable} cannot be read, so a change to it could not be noticed: "
                "wrap it in `capture(record, function)`, or give its flow a `version=`"
            )
            self.diagnostics.append(Diagnostic("unstable_callback", message, node.site))
            return "", None
        old = self._numbering.first_release
        return digest(old.as_assumed(material, read) if old and read else material), read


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
