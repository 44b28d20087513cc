"""Making a run's plan again from what the journal holds: a name, and JSON."""

from collections.abc import Callable, Mapping
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from flowkit.definition.built_in import wait_action
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow, flow_fakes
from flowkit.definition.nodes import Call, Node, Prioritized
from flowkit.definition.origins import StepNames, describe_difference, is_same_code
from flowkit.definition.references import Known, refuses_tests
from flowkit.definition.runtime import Suspend, step
from flowkit.definition.scope import Scope, current_scope
from flowkit.definition.variables import StoredVariables
from flowkit.engine.new_fields import RecordedValueReader
from flowkit.engine.previews import describe_inputs, preview_of
from flowkit.engine.registry import Registry
from flowkit.errors import InvalidValue, PlanError
from flowkit.plan.carrying import Replacements, with_recorded_keys
from flowkit.plan.causes import UndoKeys
from flowkit.plan.checks import refuse_impure, refuse_unheld_steps
from flowkit.plan.graph import Builder, Graph, KeysOnly, Numbering
from flowkit.plan.vertex import Vertex
from flowkit.runs.changes import describe_change, lost_steps
from flowkit.runs.topics import ending_topic
from flowkit.sites import caller_site
from flowkit.values.failures import as_failure
from projections.flows import History, Labels, links
from projections.flows.events import Origin, RunPlanned, StoredCall, ValueFilled


class CannotResume(Exception):
    """Today's code cannot go on with a run. `defect` is set if that is a mistake, and not just a change."""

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
        fix += ", or give `priority=` to what starts it" if isinstance(node, Prioritized) else ""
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


def replan_for_keys(call: Call[Any]) -> list[Vertex]:
    """Plan an inline call of a flow anew, with none of the digests and checks that its keys do not need."""
    token = current_scope.set(None)
    try:
        return Builder(Scope(), KeysOnly()).add(Call(call.target, dict(call.arguments), "inline"))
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
        refuse_impure(graph.nodes, replan_for_keys(root))


def declaration_of(
    registry: Registry, name: str, origin: Origin | None, steps: StepNames = tuple
) -> Declaration[..., Any]:
    """Return the declaration that a run has recorded, or raise `CannotResume`."""
    if target := registry.get(name, origin, steps):
        return target
    if origin and (namesake := registry.get(name)) and namesake.origin:
        raise CannotResume(_describe_namesake(origin, namesake.origin), can_adopt=True)
    raise CannotResume(f"this worker does not know {name}: give it to the engine in `flows=[...]`")


def context_of(registry: Registry, variables: StoredVariables, lent: Context | None = None) -> Context:
    """Return the context that a run's code begins in, or raise `CannotResume`."""
    try:
        context = registry.variables.restore(variables, lent)
    except InvalidValue as error:
        raise CannotResume(str(error)) from None
    if registry.flow_fakes:
        context.run(flow_fakes.set, registry.flow_fakes)
    return context


def plan_of_round(
    registry: Registry,
    history: History,
    pool: str,
    *,
    needs_code: bool = True,
    target: Declaration[..., Any] | None = None,
    replacements: Replacements | None = None,
    lent: Context | None = None,
    record: Callable[[ValueFilled], object] | None = None,
) -> Graph:
    """Plan a run's round with today's code and its recorded keys, or raise `CannotResume`.

    Without `record`, only the history in memory learns what has been filled into the input.
    """
    target = target or declaration_of(registry, history.flow, history.origin, history.step_names)
    context = context_of(registry, history.variables, lent)
    context.run(refuses_tests.set, not history.is_of_first_release)
    arguments = _recorded_arguments(target, history.input, "", history, record)
    plan = partial(_plan_of, registry, target, arguments, pool, needs_code)
    return context.run(with_recorded_keys, history, plan, replacements)


def plan_of_undo(
    registry: Registry,
    history: History,
    call: StoredCall,
    prefix: str,
    pool: str,
    *,
    needs_code: bool = True,
    record: Callable[[ValueFilled], object] | None = None,
) -> Graph:
    """Like `plan_of_round`, for a call of an undo whose steps' addresses have a prefix."""
    target = declaration_of(registry, call.name, call.origin)
    arguments = _recorded_arguments(target, call.input, prefix, history, record)
    return _plan_of(registry, target, arguments, pool, needs_code, UndoKeys(history, prefix))


def _recorded_arguments(
    target: Declaration[..., Any],
    input: msgspec.Raw,
    prefix: str,
    history: History,
    record: Callable[[ValueFilled], object] | None,
) -> dict[str, Known]:
    try:
        recall = RecordedValueReader(history, record or partial(history.apply, at=0))
        return recall.arguments(target.contract, input, prefix)
    except InvalidValue as error:
        raise CannotResume(f"the code has changed: {error}") from None


def _plan_of(
    registry: Registry,
    target: Declaration[..., Any],
    arguments: Mapping[str, Known],
    pool: str,
    needs_code: bool,
    numbering: Numbering,
) -> Graph:
    try:
        graph = build(target, arguments, numbering).checked()
        if needs_code:
            registry.preflight(graph.nodes, pool)
    except (Exception, SystemExit) as raised:
        failure = as_failure(raised)
        lacks_code = isinstance(failure, PlanError) and failure.code == "unresolved_action"
        raise CannotResume(
            f"{target.name} cannot be planned: {failure}", None if lacks_code else failure
        ) from None
    return graph


def source_of(registry: Registry, name: str) -> str:
    """Return the file that declares a flow, for a command to name, or nothing if that is not known."""
    target = registry.get(name)
    path = Path(target.site.file if target and target.site else "")
    return str(path.absolute()) if path.is_file() and str(path.absolute()).isprintable() else ""


def planned(graph: Graph) -> RunPlanned:
    """Return a plan as the event that records it."""
    return RunPlanned(graph.digest, graph.outline(), origins_of(graph), notes=tuple(graph.root.notes))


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


def describe_namesakes(history: History, graph: Graph) -> str | None:
    """If a plan has namesakes in place of the declarations that a run was planned with, say so."""
    recorded = (history.plan and history.plan.origins) or ()
    ours: dict[str, list[Origin]] = {}
    for origin in origins_of(graph) if recorded else ():
        ours.setdefault(origin.name, []).append(origin)
    for origin in recorded:
        namesakes = ours.get(origin.name)
        if namesakes and not any(is_same_code(origin, each, steps=history.step_names) for each in namesakes):
            return _describe_namesake(origin, namesakes[0])
    return None


def _describe_namesake(recorded: Origin, ours: Origin) -> str:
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
