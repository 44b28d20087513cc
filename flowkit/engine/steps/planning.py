"""Planning the nodes that an action's code awaits, one by one."""

from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.nodes import Call, Done, Node
from flowkit.definition.scope import Scope
from flowkit.engine.derived_values import stored_variables
from flowkit.engine.plans import replan_for_keys
from flowkit.engine.steps.awaits import Await
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.matching import CallMatcher
from flowkit.engine.steps.replay import ReplayGate
from flowkit.errors import PlanError
from flowkit.plan.cells import Frame
from flowkit.plan.checks import refuse_impure, refuse_unheld_steps, structural_faults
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
        self._matcher = CallMatcher(call.run.history, gate)
        call.note_defaults(self._matcher.new_notes)
        self._builder = Builder(scope, self._matcher, forgetful=True, priority=call.cell.vertex.priority)
        self._checked_actions: set[object] = set()

    def plan(self, node: Node[Any], awaited: Await) -> None:
        """Give an await its node's vertex, and all that are new with it. Call `forget` afterwards."""
        if self._action.tier != "sealed":
            message = (
                f"{self._action.name} is {self._action.tier}, and only a sealed action may run nodes, "
                "since it must be rerun to resume"
            )
            raise PlanError("nested_in_unsealed", message, node.site)
        self._matcher.asking = awaited
        vertices = awaited.vertices = self._builder.add(node)
        del self._matcher.asking
        diagnostics, self._builder.diagnostics = self._builder.diagnostics, []
        for diagnostic in diagnostics:
            diagnostic.raise_if_fatal()
        self._check(node, vertices)
        for vertex in vertices:
            vertex.context = awaited.context
            if vertex.kind == "undo":  # Once the work is done, it is too late to refuse a variable.
                stored_variables(self._run.services.registry.variables, awaited.context, self._run.history)
        awaited.root = vertices[-1] if vertices else self._builder.vertex_of(node)
        for vertex in vertices if self._gate.past or self._gate.is_concurrent else ():
            self._gate.claim(self.frame.prefix + vertex.key)
            vertex.seen = self._gate.last_seen[1] if self._gate.is_concurrent else None

    def forget(self, vertices: list[Vertex]) -> None:
        """Drop finished steps' arguments, or a loop over a growing list would hold all its versions."""
        for vertex in vertices:
            cell = self.frame.cells.get(vertex) if vertex.is_step else None
            if cell and cell.settled and not cell.was_interrupted:  # One that was may yet complete.
                vertex.node, vertex.context = _SPENT, None

    def refuse_unused(self) -> None:
        for diagnostic in self._builder.unused():
            diagnostic.raise_if_fatal()

    def _check(self, node: Node[Any], vertices: list[Vertex]) -> None:
        """Refuse what could not run. A loop mostly awaits lone calls of actions that have passed before."""
        lone = node.target if len(vertices) == 1 and isinstance(node, Call) and node.via == "step" else None
        if lone is None or lone not in self._checked_actions:
            for diagnostic in structural_faults(vertices, may_hand_off=False):
                diagnostic.raise_if_fatal()
            if not (self._gate.unclaimed or self._run.history.is_of_first_release):
                refuse_unheld_steps(vertices)
                self._refuse_impure_flows(vertices)
            self._run.services.registry.preflight(vertices, self._run.pool)
            self._checked_actions.add(lone)

    def _refuse_impure_flows(self, vertices: list[Vertex]) -> None:
        for call in (vertex.node for vertex in vertices if vertex.kind == "inline" and not vertex.reads):
            if isinstance(call, Call) and call.target not in self._checked_actions:
                self._checked_actions.add(call.target)
                refuse_impure(replan_for_keys(call), replan_for_keys(call))
