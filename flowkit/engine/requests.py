"""Turning a caller's node into a request for a run."""

import uuid
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeVar

from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.nodes import Node
from flowkit.definition.runtime import step_in_progress
from flowkit.engine.plans import build, planned, refuse_to_begin, root_call
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.inherited_context import context_to_inherit
from flowkit.errors import PlanError, Refused
from flowkit.plan.graph import Graph
from flowkit.runs.admission import Request, checked_id, checked_priority, declared_id, digest_of, id_for_key
from flowkit.runs.labelling import checked_new_labels
from flowkit.sites import caller_site
from journal import Duration
from journal.common.durations import checked_milliseconds
from journal.common.terminal import one_line

T = TypeVar("T")


def request_for(
    node: Node[Any],
    registry: Registry,
    settings: Settings,
    id: str | None,
    deadline: Duration | None,
    labels: Mapping[str, str] | None,
    priority: int | None,
    *,
    is_awaited: bool,
) -> Request:
    """Plan and check a run in the caller's thread.

    If it `is_awaited`, its input may give it an id, and its steps see all the caller's context variables.
    """
    call, context = root_call(node), context_to_inherit()
    target, arguments = call.target, call.arguments
    graph = (Graph.build(call) if call.scope is None else build(target, arguments)).checked()
    refuse_to_begin(graph)
    if settings.is_worker and target.pool in settings.pools:
        registry.preflight(graph.nodes, target.pool)
    # A run started by a step is a detached child of that step's run, and has no more authority.
    caller = step_in_progress.get()
    parent = caller if isinstance(caller, StepContext) and caller.registry is registry else None
    variables = registry.variables.store(context)
    significant = registry.variables.significant(variables)
    if id is None and is_awaited:
        id = declared_id(target, arguments)
    earlier_id = None
    if id is None and is_awaited and settings.ids == "derived":
        key = digest_of(arguments)
        id = id_for_key(target.name, digest(key, significant) if significant else key)
        if not significant:
            values = {name: known.keyed for name, known in arguments.items()}
            earlier_id = id_for_key(target.name, digest(material_of(values, class_name), size=16))
    return Request(
        str(uuid.uuid4()) if id is None else checked_id(id),
        target,
        arguments,
        parent.ceiling if parent else settings.ceiling,
        graph,
        planned(graph),
        parent=parent.run_id if parent else None,
        labels=None if labels is None else checked_new_labels(labels),
        step=f"{parent.address}/" if parent else "",  # Within the step, since the step itself is no child.
        made_up=id is None,
        deadline_ms=None if deadline is None else checked_milliseconds(deadline, "deadline"),
        priority=(parent.priority if parent else 0) if priority is None else checked_priority(priority),
        earlier_id=earlier_id,
        variables=variables,
        significant=significant,
        make_headers=settings.observers.header_maker(context),
        context=registry.variables.restore(variables) if variables else None,
        lent=context if is_awaited else None,
    )


def with_ids(nodes: Iterable[Node[T]], ids: Iterable[str] | None) -> list[tuple[Node[T], str | None]]:
    """Pair each of many calls with its id, or refuse them."""
    if isinstance(nodes, Node | str | Mapping) or not isinstance(nodes, Iterable):
        message = f"start_many takes a list of calls, as in [job(1), job(2)], not {one_line(repr(nodes), 80)}"
        raise PlanError("invalid_root", message, caller_site())
    calls = list(nodes)
    if ids is None:
        return [(call, None) for call in calls]
    if isinstance(ids, str | Set) or not isinstance(ids, Iterable):
        raise Refused(
            "invalid_id", f"ids= takes a list, in the order of the calls, not {one_line(repr(ids), 80)}"
        )
    if len(given := list(map(checked_id, ids))) != len(calls):
        raise Refused(
            "invalid_id", f"there are {len(calls):,} calls and {len(given):,} ids: give one for each"
        )
    return list(zip(calls, given, strict=True))
