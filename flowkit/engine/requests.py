"""Turning a caller's node into a request for a run."""

import uuid
from typing import Any

from flowkit.definition.contract import digest_of
from flowkit.definition.nodes import Node
from flowkit.definition.runtime import step_in_progress
from flowkit.engine.plans import build, planned, refuse_to_begin, root_call
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.engine.steps.context import StepContext
from flowkit.plan.graph import Graph
from flowkit.runs.admission import Request, checked_id, declared_id, id_for_key
from journal import Duration
from journal.common.durations import checked_milliseconds


def request_for(
    node: Node[Any],
    registry: Registry,
    settings: Settings,
    id: str | None,
    deadline: Duration | None,
    *,
    keyed: bool,
) -> tuple[Request, Graph]:
    """Plan and check a run in the caller's thread. If it is `keyed`, its input may give it an id."""
    call = root_call(node)
    target, arguments = call.target, call.arguments
    graph = (Graph.build(call) if call.scope is None else build(target, arguments)).checked()
    refuse_to_begin(graph)
    if settings.works and target.pool in settings.pools:
        registry.preflight(graph.nodes, target.pool)
    registry.learn([target])
    if id is None and keyed:
        id = declared_id(target, arguments)
    if is_derived := id is None and keyed and settings.ids == "derived":
        id = id_for_key(target.name, digest_of(arguments))
    # A run started by a step is a detached child of that step's run, and has no more authority.
    caller = step_in_progress.get()
    parent = caller if isinstance(caller, StepContext) and caller.registry is registry else None
    request = Request(
        str(uuid.uuid4()) if id is None else checked_id(id),
        target,
        arguments,
        parent.ceiling if parent else settings.ceiling,
        planned(graph),
        parent=parent.run_id if parent else None,
        step=f"{parent.address}/" if parent else "",  # Within the step, since the step itself is no child.
        made_up=id is None,
        deadline_ms=None if deadline is None else checked_milliseconds(deadline, "deadline"),
        is_derived=is_derived,
    )
    return request, graph
