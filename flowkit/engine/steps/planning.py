"""Planning the nodes that an action's code awaits, one by one."""

from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.nodes import Call, Done, Node
from flowkit.definition.scope import Scope
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.replay import ReplayGate
from flowkit.errors import ConcurrentKeylessDispatch, PlanError
from flowkit.plan.cells import Frame
from flowkit.plan.checks import refuse_unheld_steps, structural_faults
from flowkit.plan.graph import Builder
from flowkit.plan.vertex import Vertex

_SPENT: Node[None] = Done(None)


class NestedPlanner:
    """Grows the plan of one run of an action's code, and refuses what a replay could not repeat."""

    def __init__(self, call: StepCall, action: Action[..., Any], scope: Scope, gate: ReplayGate) -> None:
        self.frame = Frame(f"{call.address}/", call.ceiling)
        self.frame.owner = gate
        self._run = call.run
        self._action = action
        self._gate = gate
        self._builder = Builder(scope, forgetful=True)
        self._in_flight: dict[str, Vertex] = {}
        self._checked_actions: set[object] = set()

    def plan(self, node: Node[Any]) -> tuple[Vertex, list[Vertex]]:
        """Return a node's vertex, and all that are new with it. Give those to `forget` afterwards."""
        if self._action.tier != "sealed":
            message = (
                f"{self._action.name} is {self._action.tier}, and only a sealed action may run nodes, "
                "since it must be rerun to resume"
            )
            raise PlanError("nested_in_unsealed", message, node.site)
        vertices = self._builder.add(node)
        diagnostics, self._builder.diagnostics = self._builder.diagnostics, []
        for diagnostic in diagnostics:
            diagnostic.raise_if_fatal()
        self._check(node, vertices)
        steps = [vertex for vertex in vertices if vertex.is_step and vertex.item is None]
        for vertex in steps:
            self._refuse_twin(vertex)
        for vertex in steps:
            self._in_flight[vertex.base] = vertex
        if self._gate.unclaimed:
            self._gate.unclaimed -= {
                self.frame.prefix + vertex.key for vertex in vertices if vertex.is_recorded
            }
        return vertices[-1] if vertices else self._builder.vertex_of(node), vertices

    def forget(self, vertices: list[Vertex]) -> None:
        """Drop finished steps' arguments, or a loop over a growing list would hold all its versions."""
        for vertex in vertices:
            if self._in_flight.get(vertex.base) is vertex:
                del self._in_flight[vertex.base]
            if vertex.is_step and (cell := self.frame.cells.get(vertex)) and cell.settled:
                vertex.node = vertex.node if cell.was_interrupted else _SPENT  # It may yet complete.

    def refuse_unused(self) -> None:
        for diagnostic in self._builder.unused():
            diagnostic.raise_if_fatal()

    def _check(self, node: Node[Any], vertices: list[Vertex]) -> None:
        """Refuse what could not run. A loop mostly awaits lone calls of actions that have passed before."""
        lone = node.target if len(vertices) == 1 and isinstance(node, Call) and node.via == "step" else None
        if lone is None or lone not in self._checked_actions:
            for diagnostic in structural_faults(vertices, may_hand_off=False):
                diagnostic.raise_if_fatal()
            if not self._gate.unclaimed:
                refuse_unheld_steps(vertices)
            self._run.services.registry.preflight(vertices, self._run.pool)
            self._checked_actions.add(lone)

    def _refuse_twin(self, vertex: Vertex) -> None:
        assert isinstance(vertex.node, Call)
        if vertex.base not in self._in_flight or self.frame.prefix + vertex.key in self._run.history.steps:
            return
        target = vertex.node.target
        is_keyed = (
            isinstance(target, Action) and target.tier == "sealed" and target.idempotency_key is not None
        )
        if not is_keyed and not (target.built_in and target.name == "sleep"):
            raise ConcurrentKeylessDispatch(
                f"{vertex.node.site}: two equal calls of {target.name} are in flight, and a replay could not "
                "tell them apart: await flowkit's `gather(...)` of both, or give them different arguments"
            )
