"""Working out how a run would go on under today's code, for `adopt`."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Call
from flowkit.engine.plans import CannotResume, declaration_of, plan_of_round, planned
from flowkit.engine.registry import Registry
from flowkit.errors import Refused
from flowkit.plan.carrying import Replacements
from flowkit.plan.graph import Graph
from flowkit.runs.adopting import Adoption, finished_steps
from projections.flows import History, Run
from projections.flows.events import OutlineNode, ValueFilled


def adoption_of(registry: Registry, run: Run, history: History, keep: Collection[str]) -> Adoption:
    """Plan a run with this code. The steps in `keep` take the place of the new calls of their names."""
    names = [keep] if isinstance(keep, str) else keep
    kept = tuple(step.address for name in names for step in finished_steps(history, name))
    filled: list[ValueFilled] = []
    outline = history.plan.outline if history.plan else ()

    def record(event: ValueFilled) -> None:
        filled.append(event)
        history.apply(event, 0)

    def plan(replacements: Replacements) -> Graph:
        try:
            name = history.flow
            target = registry.get(name, history.origin) or declaration_of(registry, name, None)
            return plan_of_round(
                registry,
                history,
                run.pool,
                needs_code=False,
                target=target,
                replacements=replacements,
                record=record,
            )
        except CannotResume as unfit:
            raise Refused("cannot_adopt", str(unfit)) from None

    graph = plan({})
    if kept:
        graph = plan(_replacements(outline, graph, {address.rpartition("/")[2] for address in kept}))
    fresh = (each.node for each in graph.nodes if each.is_step and each.key not in history.steps)
    may_call = _names_reached(node.target for node in fresh if isinstance(node, Call))
    return Adoption(
        run.round, replace(planned(graph), origin=graph.target.origin), kept, may_call, tuple(filled)
    )


def _replacements(
    outline: Iterable[OutlineNode], graph: Graph, kept: set[str]
) -> dict[str, list[str | None]]:
    """Pair the steps of a name that the new plan has lost with those that it has gained, in order."""
    old, new = {node.key: node.name for node in outline}, {each.key: each.name for each in graph.nodes}
    lost: dict[str, list[str | None]] = defaultdict(list)
    for key, name in old.items():
        if key and key not in new:
            lost[name].append(key if key in kept else None)
    for name, keys in lost.items():
        gained = sum(each.is_step and each.name == name and each.key not in old for each in graph.nodes)
        if any(keys) and gained != len(keys):
            raise Refused(
                "cannot_adopt",
                f"the new plan has {gained} new calls of {name} in place of {len(keys)}, so it is not clear "
                "which a kept step stands for: deploy and adopt one of the edits at a time",
            )
    return lost


def _names_reached(declarations: Iterable[Declaration[..., Any]]) -> frozenset[str]:
    pending = list(seen := set(declarations))
    while pending:
        pending += (unseen := set(pending.pop().reaches()) - seen)
        seen |= unseen
    return frozenset(each.name for each in seen)
