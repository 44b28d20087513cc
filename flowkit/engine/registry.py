"""The flows and actions that one engine knows, and the code for the actions."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from flowkit.definition.action import Action, Fake, Implementation
from flowkit.definition.closures import ClosureCall
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import FlowFakes
from flowkit.definition.nodes import Call, Undo
from flowkit.definition.origins import StepNames, is_same_code
from flowkit.definition.variables import Propagation
from flowkit.errors import DeclarationError, PlanError
from flowkit.plan.vertex import Vertex
from projections.flows.events import Origin

_Declaration: TypeAlias = Declaration[..., Any]

_NAMESAKES_KEPT = 1000
"""A factory may be called for every request. Of its products, only so many of the newest are kept."""


class Registry:
    """Keeps namesakes apart by their origins, and refuses two that it could not. Any thread may add to it."""

    def __init__(
        self, implementations: Iterable[Implementation], variables: Propagation | None = None
    ) -> None:
        self.variables = variables or Propagation()
        self.flow_fakes: FlowFakes = {}
        self._declarations: dict[str, tuple[_Declaration, ...]] = {}
        self._code: dict[str, list[Implementation]] = {}
        self.on_change: Callable[[], None] = lambda: None
        """Called when there may be new runs to look for."""
        self.redefinitions = 0
        """How often a declaration has taken the place of another, as when a notebook's cell is run again."""
        self._lock = threading.Lock()
        for given in sorted(implementations, key=lambda given: given.override):
            self._implement(given)

    def named(self, name: str) -> tuple[_Declaration, ...]:
        """Return the declarations with a name, the one that was given last first."""
        return self._declarations.get(name, ())

    def get(self, name: str, origin: Origin | None = None, steps: StepNames = tuple) -> _Declaration | None:
        """Return the declaration that a run means. With no origin, that is the one which was given last."""
        fits = [
            each for each in self.named(name) if is_same_code(origin, each.origin, is_root=True, steps=steps)
        ]
        if origin is not None and len(fits) > 1:
            fits.sort(key=lambda each: _distance(origin, each.origin))
        return fits[0] if fits else None

    def runnable(self) -> list[_Declaration]:
        """Return what this engine could be a worker for."""
        known = [each for namesakes in self._declarations.values() for each in reversed(namesakes)]
        return [each for each in known if not isinstance(each, Action) or self.code_of(each)]

    def code_of(self, action: Action[..., Any]) -> Callable[..., Any] | None:
        given = None if action.built_in else self._implementation_of(action)
        return given.fn if given else action.code

    def commit_records_of(self, target: _Declaration | None) -> Any:
        """Return what can say whether a step of an action has committed elsewhere; see `steps.outside`."""
        return getattr(self.code_of(target), "commit_records", None) if isinstance(target, Action) else None

    def is_faked(self, action: Action[..., Any]) -> bool:
        return isinstance(self._implementation_of(action), Fake)

    def learn(self, declarations: Iterable[_Declaration]) -> None:
        """Take in declarations and all that they reach. One that is defined again replaces itself."""
        new = [each for each in declarations if not each.built_in and each not in self.named(each.name)]
        if not new:
            return
        with self._lock:
            known, given = dict(self._declarations), set(new)
            for each in new:
                if rival := _conflicting(each, known):
                    raise _conflict(rival, each)
                known[each.name] = (each, *_others(each, known))[:_NAMESAKES_KEPT]
            # What code merely names is a guess, so it neither conflicts nor outranks what was given.
            while new:
                for reached in new.pop().reaches():
                    namesakes = known.get(reached.name, ())
                    if (
                        reached.built_in
                        or reached in given
                        or reached in namesakes
                        or _conflicting(reached, known)
                    ):
                        continue
                    if given.isdisjoint(set(namesakes) - set(others := _others(reached, known))):
                        known[reached.name] = (*others[: _NAMESAKES_KEPT - 1], reached)
                        given.add(reached)
                        new.append(reached)
            if any(old not in known[each.name] for each in given for old in self.named(each.name)[:1]):
                self.redefinitions += 1
            self._declarations = known
        self.on_change()

    def preflight(self, vertices: Iterable[Vertex], pool: str) -> None:
        """Learn a plan's declarations, and refuse it if a step, taken or not, would find no code here."""
        calls: dict[_Declaration, Call[Any]] = {}
        for vertex in vertices:
            node = vertex.node
            for call in node.calls if isinstance(node, Undo) else (node,) if isinstance(node, Call) else ():
                if type(call) is not ClosureCall:
                    calls.setdefault(call.target, call)
        self.learn(calls)
        for target, call in calls.items():
            for known in () if target.built_in else self.named(target.name):
                if (
                    known is not target
                    and known in calls
                    and _are_indistinguishable(known, target)
                    and known.key != target.key
                ):
                    raise _conflict(known, target)
            if isinstance(target, Action):
                self.require_code(target, pool, call.site)

    def require_code(self, action: Action[..., Any], pool: str, site: object) -> None:
        if action.pool in ("", pool) and self.code_of(action) is None:
            message = f"{action.name} has no code: give the engine `implementations=[action.implement(...)]`"
            raise PlanError("unresolved_action", message, site)

    def was_given_code(self, action: Action[..., Any]) -> bool:
        return self._implementation_of(action) is not None

    def _implementation_of(self, action: Action[..., Any]) -> Implementation | None:
        for given in self._code.get(action.name, ()):
            if given.action is action or _are_indistinguishable(given.action, action):
                return given
        return None

    def _implement(self, given: Implementation) -> None:
        name, earlier = given.action.name, self._implementation_of(given.action)
        if earlier is not None and earlier.fn is given.fn:
            return
        if (earlier and earlier.override) or (not given.override and (earlier or given.action.code)):
            raise DeclarationError(
                f"{name} has two implementations: drop one, or give just one `override=True`"
            )
        self._code.setdefault(name, []).insert(0, given)
        self.learn([given.action])


def refuse_namesakes(flows: Iterable[_Declaration]) -> None:
    """Refuse two functions that are given as flows under one name, since people find runs by that name."""
    first: dict[str, _Declaration] = {}
    for each in flows:
        if not isinstance(each, Action) and first.setdefault(each.name, each).function != each.function:
            raise _conflict(first[each.name], each)


def _are_indistinguishable(known: _Declaration, new: _Declaration) -> bool:
    """Return whether a run could not tell two declarations of one name apart."""
    if known.origin is None or new.origin is None:
        return True
    is_other_product = not is_same_code(known.origin, new.origin)
    return known.function == new.function and not is_other_product


def _others(new: _Declaration, known: dict[str, tuple[_Declaration, ...]]) -> list[_Declaration]:
    return [each for each in known.get(new.name, ()) if not _are_indistinguishable(each, new)]


def _conflicting(new: _Declaration, known: dict[str, tuple[_Declaration, ...]]) -> _Declaration | None:
    return next(
        (
            each
            for each in known.get(new.name, ())
            if _are_indistinguishable(each, new) and not new.redefines(each)
        ),
        None,
    )


def _distance(recorded: Origin, ours: Origin | None) -> tuple[bool, bool]:
    return (
        (True, True) if ours is None else (ours.captured != recorded.captured, ours.module != recorded.module)
    )


def _conflict(known: _Declaration, new: _Declaration) -> DeclarationError:
    if known.function == new.function and known.origin and new.origin and known.key == new.key:
        return DeclarationError(
            f"{new.name} is declared twice, over different objects that a run could not tell apart: "
            "use one object for both, give the objects to `Engine(resources=[...])`, or declare each "
            "with its own `name=`"
        )
    return DeclarationError(
        f"two different declarations are named {new.name}, at {known.site} and at {new.site}: "
        "give one of them another `name=`"
    )
