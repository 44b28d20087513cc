"""The flows and actions that one engine knows by name, and the code for the actions."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from flowkit.definition.action import Action, Implementation
from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Call, Undo
from flowkit.errors import DeclarationError, PlanError
from flowkit.plan.vertex import Vertex


class Registry:
    """Gives one declaration for each name, and refuses two that differ. Any thread may add to it."""

    def __init__(self, implementations: Iterable[Implementation]) -> None:
        self._declarations: dict[str, Declaration[..., Any]] = {}
        self._code: dict[str, Implementation] = {}
        self.on_change: Callable[[], None] = lambda: None
        """Called when there may be new runs to look for."""
        self._lock = threading.Lock()
        for given in sorted(implementations, key=lambda given: given.override):
            self._implement(given)

    def get(self, name: str) -> Declaration[..., Any] | None:
        return self._declarations.get(name)

    def runnable(self) -> list[Declaration[..., Any]]:
        """Return what this engine could be a worker for."""
        known = list(self._declarations.values())
        return [each for each in known if not isinstance(each, Action) or self.code_of(each)]

    def code_of(self, action: Action[..., Any]) -> Callable[..., Any] | None:
        given = None if action.built_in else self._code.get(action.name)
        return given.fn if given else action.code

    def learn(self, declarations: Iterable[Declaration[..., Any]]) -> None:
        """Take in declarations and all that they reach. One that is defined again replaces itself."""
        new = [each for each in declarations if not each.built_in and self.get(each.name) is not each]
        if not new:
            return
        with self._lock:
            learned = {each.name: each for each in new}
            for each in new:
                _refuse_conflict(self.get(each.name), each)
                _refuse_conflict(each, learned[each.name])
            # What code merely names is a guess, so it neither conflicts nor outranks what was given.
            while new:
                for reached in new.pop().reaches():
                    known = self.get(reached.name)
                    unknown = known is None or (known is not reached and known.origin == reached.origin)
                    if unknown and not reached.built_in and reached.name not in learned:
                        learned[reached.name] = reached
                        new.append(reached)
            self._declarations = self._declarations | learned
        self.on_change()

    def preflight(self, vertices: Iterable[Vertex], pool: str) -> None:
        """Learn a plan's declarations, and refuse it if a step, taken or not, would find no code here."""
        calls: dict[Declaration[..., Any], Call[Any]] = {}
        for vertex in vertices:
            node = vertex.node
            for call in node.calls if isinstance(node, Undo) else (node,) if isinstance(node, Call) else ():
                calls.setdefault(call.target, call)
        self.learn(calls)
        for target in calls:
            known = None if target.built_in else self.get(target.name)
            if known is not None and known is not target and known in calls and known.key != target.key:
                raise _conflict(known, target)
        for target, call in calls.items():
            if isinstance(target, Action):
                self.require_code(target, pool, call.site)

    def require_code(self, action: Action[..., Any], pool: str, site: object) -> None:
        if action.pool in ("", pool) and self.code_of(action) is None:
            message = f"{action.name} has no code: give the engine `implementations=[action.implement(...)]`"
            raise PlanError("unresolved_action", message, site)

    def was_given_code(self, action: Action[..., Any]) -> bool:
        return action.name in self._code

    def _implement(self, given: Implementation) -> None:
        name = given.action.name
        earlier = self._code.get(name)
        if earlier is not None and earlier.fn is given.fn:
            return
        if (earlier and earlier.override) or (not given.override and (earlier or given.action.code)):
            raise DeclarationError(
                f"{name} has two implementations: drop one, or give just one `override=True`"
            )
        self._code[name] = given
        self.learn([given.action])


def _refuse_conflict(known: Declaration[..., Any] | None, new: Declaration[..., Any]) -> None:
    if known is not None and known.origin != new.origin:
        raise _conflict(known, new)


def _conflict(known: Declaration[..., Any], new: Declaration[..., Any]) -> DeclarationError:
    return DeclarationError(
        f"two different declarations are named {new.name}, at {known.site} and at {new.site}: "
        "give one of them another `name=`"
    )
