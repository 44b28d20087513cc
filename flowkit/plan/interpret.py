"""Walking a plan with no engine and no journal, to test its wiring."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flowkit.definition import nodes as n
from flowkit.definition.references import Known
from flowkit.plan.cells import Frame
from flowkit.plan.checks import dependency_cycle
from flowkit.plan.graph import Graph
from flowkit.plan.vertex import Vertex
from flowkit.plan.walk import Walk, WalkChoices


@dataclass
class Interpretation:
    """How a walk went."""

    value: Any = None
    settled: list[Vertex] = field(default_factory=list)
    """The steps that ran, in order."""
    recovered: list[Exception] = field(default_factory=list)
    """The failures of steps that did not fail the plan."""
    skipped: list[Vertex] = field(default_factory=list)
    """The steps that nothing wanted."""


def interpret(node: n.Node[Any], perform: Callable[[str, dict[str, Any]], object]) -> Interpretation:
    """Walk a plan step by step. `perform` gets each step's name and arguments, and gives its result."""
    graph = Graph.build(node).checked()
    walk, outcome = Walk(WalkChoices()), Interpretation()
    root = walk.demand(graph.root, Frame("", graph.root.ceiling), lambda cell: None)
    ready = deque(walk.take_steps())
    while ready and not root.settled:
        step = ready.popleft()
        if not step.settled:
            arguments = {name: a.value if type(a) is Known else a for name, a in step.arguments.items()}
            outcome.settled.append(step.vertex)
            try:
                walk.settle(step, perform(step.vertex.name, arguments))
            except Exception as error:
                outcome.recovered.append(error)
                walk.settle(step, error=error)
        ready += walk.take_steps()
    if not root.settled:
        raise dependency_cycle()
    if root.error is not None:
        raise root.error
    outcome.value = root.value
    ran = set(outcome.settled)
    outcome.skipped = [vertex for vertex in graph.nodes if vertex.is_step and vertex not in ran]
    return outcome
