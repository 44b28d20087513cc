"""What can be told of a plan only once all of it is known."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from flowkit.definition import nodes as n
from flowkit.definition.references import Reference, describe
from flowkit.errors import PlanError
from flowkit.plan.vertex import Diagnostic, Vertex
from flowkit.values.forms import only_fields


def structural_faults(vertices: Sequence[Vertex], *, may_hand_off: bool) -> Iterator[Diagnostic]:
    """Find answers that nothing reads, and handoffs that are not the last thing a round does."""
    for vertex in vertices:
        if isinstance(vertex.node, n.Then):
            for dropped in _results_within(vertex.parts[0], through_gather=True, unshared=True):
                if isinstance(dropped.node, n.Call) and dropped.node.target.must_use:
                    yield Diagnostic("discarded_answer", n.DISCARDED.format(dropped.name), dropped.node.site)
    handoffs = [vertex for vertex in vertices if vertex.kind == "handoff"]
    tails = set(_results_within(vertices[-1])) if handoffs and may_hand_off else set()
    for vertex in handoffs:
        if vertex not in tails:
            message = (
                f"`{vertex.name}.to(...)` ends the round, so it must be what the flow returns: "
                "or use `.child(...)`"
            )
            yield Diagnostic("misplaced_handoff", message, vertex.node.site)


def missing_field(reference: Reference) -> Diagnostic | None:
    """Find a misspelt field of a call's result now, and not after the steps before its reader have run."""
    call, (how, name) = reference.__node__, reference.__steps__[0]
    if how != "." or not isinstance(call, n.Call) or call.via == "detached":
        return None
    kind = call.target.contract.result.annotation
    fields = only_fields(kind)
    if fields is None or name in fields or hasattr(kind, name):
        return None
    message = f"{describe(reference)} does not exist: {kind.__name__} has {', '.join(fields) or 'no fields'}"
    return Diagnostic("unresolved_reference", message, call.site)


def refuse_impure(first: Sequence[Vertex], second: Sequence[Vertex]) -> None:
    """Refuse a flow that has given two different plans, for no replay could follow either."""
    for one, other in zip_longest(first, second):
        if one is None or other is None or one.key != other.key:
            vertex = one or other
            message = (
                f"{first[-1].name} plans {vertex.name} differently each time that it is called, so a run "
                "could not be resumed: make ids, times and random numbers in an action, "
                "or give that call a `.key(...)`"
            )
            raise PlanError("impure_flow", message, vertex.node.site)


def dependency_cycle() -> PlanError:
    """Return the error of a walk in which nothing can start, and nothing waits."""
    return PlanError("dependency_cycle", "two steps must each wait for the other: remove one of the `.then`s")


def _results_within(
    vertex: Vertex, *, through_gather: bool = False, unshared: bool = False
) -> Iterator[Vertex]:
    """Yield the nodes whose result may become this node's result as it is."""
    pending, seen = [vertex], set()
    while pending:
        vertex = pending.pop()
        if vertex in seen or (unshared and vertex.readers > 1):
            continue
        seen.add(vertex)
        match vertex.kind:
            case "then" | "branch":
                pending += vertex.parts[1:]
            case "catch" | "priority" | "inline" | "timeout":
                pending += vertex.parts
            case "gather" | "join" | "undo" if through_gather:
                pending += vertex.parts
            case "each" if through_gather:
                pending.append(vertex.parts[1])
            case _:
                yield vertex


def hold_shared_steps(vertices: Sequence[Vertex]) -> None:
    """Make each `.then` hold back the steps on its right that something else reads too.

    The walk starts a node when it is wanted, so without this, `y` in `gather(x.then(y), z(y.output))`
    would start for `z` before `x` had finished.
    """
    for vertex in vertices:
        if isinstance(vertex.node, n.Then):
            shared = _shared_work(*vertex.parts)
            vertex.holds = tuple({step: None for step in shared if is_within(vertex.item, step.item)})


def refuse_unheld_steps(vertices: Sequence[Vertex]) -> None:
    """Refuse a `.then` in an `each` whose right side has a step from outside. One item would start it."""
    for vertex in vertices:
        if vertex.item is None or not isinstance(vertex.node, n.Then):
            continue
        first, following = vertex.parts
        pending, seen = [following] if first.item is vertex.item or first is vertex.item else [], set()
        while pending:
            if (part := pending.pop()) in seen:
                continue
            seen.add(part)
            if is_within(part.item, vertex.item) or not (part.is_step or part.kind == "each"):
                pending += (
                    () if part.kind == "error" else part.reads if part.kind == "compute" else part.parts
                )
            elif part.kind != "item" and not any(each.depends_on(part) for each in _and_its_guards(first)):
                message = (
                    f"{part.name} is made outside this `each`, so it runs once and cannot wait for every "
                    "item: call it inside the function, or put it after the whole `each(...)`"
                )
                raise PlanError("invalid_continuation", message, vertex.node.site)


def _and_its_guards(first: Vertex) -> Iterator[Vertex]:
    guard: Vertex | None = first
    while guard is not None:
        yield guard
        guard = guard.guard


def is_within(item: Vertex | None, outer: Vertex | None) -> bool:
    """Return whether the items of one fan-out are those of another, or lie inside them."""
    while item is not None and item is not outer:
        item = item.item
    return item is outer


def _shared_work(first: Vertex, following: Vertex) -> Iterator[Vertex]:
    """Yield the steps and fan-outs in `following` that can be reached some other way than after `first`."""
    pending, seen = [(following, False)], set()
    while pending:
        vertex, shared = pending.pop()
        if (vertex, shared) in seen or (vertex.readers > 1 and first.depends_on(vertex)):
            continue
        seen.add((vertex, shared))
        shared = shared or vertex.readers > 1
        if vertex.is_step or vertex.kind == "each":
            if shared:
                yield vertex
            pending += ((body, shared) for body in vertex.parts[1:])  # It may use steps from outside.
        elif vertex.kind == "then" and not shared:  # Its right side has been searched already.
            yield from (step for step in vertex.holds if not first.depends_on(step))
            pending.append((vertex.parts[0], shared))
        elif vertex.kind != "error":
            inside = vertex.reads if vertex.kind == "compute" else vertex.parts
            pending += ((part, shared) for part in inside)
