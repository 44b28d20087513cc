"""Keeping one key's backlog of new runs from holding up another key's, in the line for a worker.

A run that only calls something with a keyed limit cannot be put in that limit's line, since it has yet to
get there. But its key can mostly be foreseen. Each new run of a key then lines up well behind the last one
that still waits, which leaves room for whatever comes later. A key that is foreseen wrongly, or not at all,
changes nothing but that order.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.definition.identity import digest
from flowkit.definition.nodes import Call
from flowkit.definition.references import Known
from flowkit.errors import InvalidValue
from flowkit.plan.graph import Graph
from journal import Transaction
from projections.flows import runs

_Declaration: TypeAlias = Declaration[..., Any]

_SPACING = 100_000
"""In positions of the log. A run lets others go first only until the log has grown past its place."""

_UNKNOWN = Known(b"null", None)


def place_in_line(tx: Transaction, key: str) -> int:
    """Return the position at which a new run of a key lines up, or 0 for its own."""
    last = runs.last_place_of(tx, key) if key else None
    return 0 if last is None else max(last + _SPACING, tx.position)


def foreseen_key(target: _Declaration, arguments: Mapping[str, Known], graph: Graph | None) -> str:
    """Return a digest of the name and key of the first keyed limit that a run will reach, or ""."""
    if graph is None and isinstance(target, Flow) and any(map(_has_key, target.reached)):
        with suppress(Exception, SystemExit):  # Its worker reports a plan that cannot be made.
            graph = Graph.build(Call(target, dict(arguments), "inline"))
    calls: dict[_Declaration, Mapping[str, Any]] = {target: arguments}
    for vertex in graph.nodes if graph else ():
        if isinstance(vertex.node, Call):
            calls.setdefault(vertex.node.target, vertex.node.arguments)
    for limited, given in _limited_calls(calls):
        known = {name: each if type(each) is Known else _UNKNOWN for name, each in given.items()}
        with suppress(InvalidValue):
            for quota in limited.limits.quotas(known) if limited.limits else ():
                if quota.key:
                    return digest(quota.name, quota.key)
    return ""


def _limited_calls(
    calls: Mapping[_Declaration, Mapping[str, Any]],
) -> Iterator[tuple[_Declaration, Mapping[str, Any]]]:
    """Yield the calls that are planned, and then those that code which has no plan is likely to make."""
    yield from (call for call in calls.items() if _has_key(call[0]))
    for caller, given in calls.items():
        for callee in filter(_has_key, caller.reached):
            names = callee.contract.signature.parameters
            yield callee, {name: _passed_on(caller, given, callee, name) for name in names}


def _passed_on(caller: _Declaration, given: Mapping[str, Any], callee: _Declaration, name: str) -> object:
    """Return the caller's argument with a parameter's name, or else its first of that type."""
    if name in given:
        return given[name]
    kind = callee.contract.annotation_of(name)
    return next((given[each] for each in given if caller.contract.annotation_of(each) == kind), None)


def _has_key(declaration: _Declaration) -> bool:
    return declaration.limits is not None and declaration.limits.has_key
