"""Making a run's plan again from what the journal holds: a name, and JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from flowkit.definition.built_in import wait_action
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.definition.nodes import Call, Node
from flowkit.definition.origins import StepNames, describe_difference, is_same_code
from flowkit.definition.references import Known, refuses_tests
from flowkit.definition.runtime import Suspend, step
from flowkit.definition.scope import current_scope
from flowkit.engine.previews import describe_inputs, preview_of
from flowkit.engine.registry import Registry
from flowkit.errors import InvalidValue, PlanError
from flowkit.plan.carrying import CarriedKeys
from flowkit.plan.checks import refuse_impure, refuse_unheld_steps
from flowkit.plan.graph import Graph, Numbering
from flowkit.runs.changes import describe_change, lost_steps
from flowkit.runs.topics import ending_topic
from flowkit.sites import caller_site
from flowkit.values.failures import as_failure
from projections.flows import History, Labels, links
from projections.flows.events import Origin, RunPlanned


class Unfit(Exception):
    """This code cannot drive a run. `defect` is set if no other code could either, short of a fix."""

    def __init__(self, message: str, defect: Exception | None = None, *, can_adopt: bool = False) -> None:
        super().__init__(message)
        self.can_adopt = can_adopt
        self.defect = defect


def root_call(node: Node[Any]) -> Call[Any]:
    """Return a node as the call that a run starts with, or refuse it."""
    # In an action's code, a call of a poll or a job is planned as a child.
    ways = ("step", "inline", "child") if getattr(node, "scope", None) else ("step", "inline")
    if not isinstance(node, Call) or node.target.built_in or node.via not in ways or node.reads:
        fix = f"call it, as in `{node.name}(...)`" if isinstance(node, Declaration) else "put it in a @flow"
        message = (
            "a run is one call of a flow or an action, so that any worker can resume it by name; "
            f"for {node!r}, {fix}"
        )
        raise PlanError("invalid_root", message, caller_site())
    if node.own_key:
        raise PlanError("invalid_root", "`.key(...)` names a step: give a run an `id=`", caller_site())
    node.use()
    return node


def build(
    target: Declaration[..., Any], arguments: Mapping[str, Known], numbering: Numbering | None = None
) -> Graph:
    """Plan a run of a flow or an action, apart from whatever code is asking."""
    token = current_scope.set(None)
    try:
        return Graph.numbered(
            Call(target, dict(arguments), "inline" if isinstance(target, Flow) else "step"),
            numbering or Numbering(),
        )
    finally:
        current_scope.reset(token)


def refuse_to_begin(graph: Graph, previous: Graph | None = None) -> None:
    """Raise `PlanError` for a plan that no round may begin with. One that has begun is not held to this.

    A body is called a second time to see that it is pure, but a loop's only when its steps change.
    """
    refuse_unheld_steps(graph.nodes)
    root, calls = graph.root.node, list(graph.declarations())
    is_new = previous is None or calls != list(previous.declarations())
    if isinstance(root, Call) and root.via == "inline" and len(calls) > 1 and is_new:
        refuse_impure(graph.nodes, build(root.target, root.arguments).nodes)


def declaration_of(
    registry: Registry, name: str, origin: Origin | None, steps: StepNames = tuple
) -> Declaration[..., Any]:
    """Return the declaration that a run has recorded, or raise `Unfit`."""
    if target := registry.get(name, origin, steps):
        return target
    if origin and (namesake := registry.get(name)) and namesake.origin:
        raise Unfit(_not_ours(origin, namesake.origin), can_adopt=True)
    raise Unfit(f"this worker does not know {name}: give it to the engine in `flows=[...]`")


def plan_of_round(
    registry: Registry,
    history: History,
    pool: str,
    *,
    needs_code: bool = True,
    target: Declaration[..., Any] | None = None,
    keys: CarriedKeys | None = None,
) -> Graph:
    """Plan a run's round with today's code and its recorded keys, or raise `Unfit`."""
    token = refuses_tests.set(not history.is_of_first_release)
    try:
        target = target or declaration_of(registry, history.flow, history.origin, history.step_names)
        numbering = keys or CarriedKeys(history.plan.outline if history.plan else ())
        return plan_of(registry, target, history.input, pool, needs_code=needs_code, numbering=numbering)
    finally:
        refuses_tests.reset(token)


def plan_of(
    registry: Registry,
    target: Declaration[..., Any],
    input: msgspec.Raw,
    pool: str,
    *,
    needs_code: bool = True,
    numbering: Numbering | None = None,
) -> Graph:
    """Plan a recorded call with today's code, or raise `Unfit`."""
    try:
        arguments = target.contract.decode(input)
    except InvalidValue as error:
        raise Unfit(f"the code has changed: {error}") from None
    try:
        graph = build(target, arguments, numbering).checked()
        if needs_code:
            registry.preflight(graph.nodes, pool)
    except (Exception, SystemExit) as raised:
        failure = as_failure(raised)
        lacks_code = isinstance(failure, PlanError) and failure.code == "unresolved_action"
        raise Unfit(f"{target.name} cannot be planned: {failure}", None if lacks_code else failure) from None
    return graph


def source_of(registry: Registry, name: str) -> str:
    """Return the file that declares a flow, for a command to name, or nothing if that is not known."""
    target = registry.get(name)
    path = Path(target.site.file if target and target.site else "")
    return str(path.absolute()) if path.is_file() and str(path.absolute()).isprintable() else ""


def planned(graph: Graph) -> RunPlanned:
    """Return a plan as the event that records it."""
    return RunPlanned(graph.digest, graph.outline(), origins_of(graph))


def origins_of(graph: Graph) -> tuple[Origin, ...]:
    """Return the origins of what a plan calls, and of the products that their code may call."""
    *called, root = graph.declarations()
    found = {each.origin: None for each in called if each is not root}
    found |= {origin: None for each in {*called, root} for origin in each.products_reached}
    return tuple(filter(None, found))


def describe_new_plan(history: History, graph: Graph) -> str:
    """Say how a plan differs from a run's. If a step's literal input has changed, show both."""
    outline = graph.outline()
    change, fresh = describe_change(history, outline), dict[str, Call[Any]]()
    for vertex in reversed(graph.nodes):
        is_literal = vertex.is_step and vertex.item is None and not vertex.reads
        if is_literal and isinstance(vertex.node, Call) and vertex.key not in history.steps:
            fresh[vertex.name] = vertex.node
    first = next(iter(lost_steps(history, outline)), None)
    if first is None or not first.preview or (call := fresh.get(first.name)) is None:
        return change
    given = preview_of(call.target.contract.encode(call.arguments))
    if given == first.preview:
        return change
    return f"{change}; {describe_inputs(Labels(history)[first.address], first.preview, given)}"


def foreign_code(history: History, graph: Graph) -> str | None:
    """If a plan has namesakes in place of the declarations that a run was planned with, say so."""
    recorded = (history.plan and history.plan.origins) or ()
    ours: dict[str, list[Origin]] = {}
    for origin in origins_of(graph) if recorded else ():
        ours.setdefault(origin.name, []).append(origin)
    for origin in recorded:
        namesakes = ours.get(origin.name)
        if namesakes and not any(is_same_code(origin, each, steps=history.step_names) for each in namesakes):
            return _not_ours(origin, namesakes[0])
    return None


def _not_ours(recorded: Origin, ours: Origin) -> str:
    return (
        f"this run belongs to a namesake: {describe_difference(recorded, ours)}. Leave it to a worker "
        f"that has its own {ours.name}, or if the two are one, adopt it and say so with `name=`"
    )


def children_ended(generation: int) -> Graph:
    """Plan a wait for a run's awaited children. Each retry of the run has a generation of its own."""
    return Graph.build(wait_action("children", _children_ended)(generation))


def _children_ended(_: object, generation: int) -> None:
    for child in links.unfinished_children(step().tx, step().run_id):
        raise Suspend("child", topic=ending_topic(child), detail=child)
