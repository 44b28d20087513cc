"""Matching the calls of an action's code to their records, so that equal calls never trade results.

Equal calls are numbered as they come, and the number is part of a step's address. But tasks may come in
another order in a replay. So each step also records its cause: who made the call, after which step, and
for the how-manyth time. A replay finds a call's address by its cause.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from flowkit.definition import nodes as n
from flowkit.definition.action import Action
from flowkit.definition.fingerprints import Fingerprint, ValueDescriber
from flowkit.definition.identity import class_name, digest
from flowkit.definition.references import Known
from flowkit.engine.steps.awaits import Await, AwaitEnd
from flowkit.engine.steps.callers import Caller
from flowkit.engine.steps.replay import ReplayGate
from flowkit.errors import ConcurrentKeylessDispatch
from flowkit.plan.causes import KeysByCause
from flowkit.plan.past import OTHER_TASK, key_of
from flowkit.plan.vertex import Vertex
from projections.flows import History


class _Latest(NamedTuple):
    """The last of the equal calls that have one cause."""

    number: int
    caller: Caller
    ending: AwaitEnd


class CallMatcher(KeysByCause):
    """Numbers the nodes of one run of the code. Set `asking` before each is planned."""

    def __init__(self, history: History, gate: ReplayGate) -> None:
        super().__init__(history, gate.past)
        self.asking: Await
        self._gate = gate
        self._refuses_ambiguity = not history.is_of_first_release
        # An inserted await changes the causes that follow it, so what it has left over goes by number.
        self._reserved = set(self._keys_by_cause.values()) - set(map(key_of, gate.left_over))
        self._was_concurrent = gate.past is not None and gate.past.was_concurrent
        self._goes_by_cause = self._was_concurrent and gate.is_in_order
        self._taken: set[str] = set()
        self._latest: dict[tuple[str, ...], _Latest] = {}

    def key_for(self, vertex: Vertex, node: n.Node[Any], earlier: Iterable[str]) -> str:
        if vertex.kind in ("join", "undo"):  # What they hold tells these apart.
            return self.next_key(vertex)
        gate = self._gate
        if vertex.item is not None:
            own = self.next_key(vertex)
            recorded = self._counted_key(vertex, vertex.item.key, earlier)
            return recorded or self._kept_key(vertex, own) or own
        is_as_recorded = self._give_cause(vertex, node, earlier)
        # In code with one task, the same call at the same count needs no cause.
        own = "" if self._was_concurrent else self.next_key(vertex)
        key = own if own in self._reserved and is_as_recorded else self._keys_by_cause.get(vertex.cause)
        if key is not None and key in self._taken:  # Another call was given it by mistake.
            gate.owe_again(f"{gate.address}/{key}")
        key = key or self._kept_key(vertex, own)
        while key is None or key in self._taken:
            key, own = own or self.next_key(vertex), ""
            key = None if key in self._reserved and self._goes_by_cause else key
        if gate.past:
            self._taken.add(key)
        return key

    def _kept_key(self, vertex: Vertex, own: str) -> str | None:
        kept = self._gate.kept
        return kept.key_for(vertex, own or vertex.base, self._taken) if kept and vertex.is_step else None

    def _give_cause(self, vertex: Vertex, node: n.Node[Any], earlier: Iterable[str]) -> bool:
        """Give a vertex its cause. Return false if that is the one it had before an edit."""
        position = self.asking.position
        caller = position.caller
        # A call that can be cancelled may be made in one pass and not in the next, and must shift no count.
        may_be_cancelled = caller.lineage or any(not timer.cancelled() for timer in position.timers)
        where = (caller.lineage, position.after) if may_be_cancelled else ()
        match = vertex.match
        if isinstance(node, n.Each):  # Its key says only what the items are.
            calls = self.fingerprint(partial(_calls_within, node.body))
            match, earlier = digest(match, calls.digest), _earlier_fan_outs(match, earlier, calls)

        def cause_of(match: str) -> str:
            latest = self._latest.get((match, *where))
            return (OTHER_TASK if caller.lineage else "") + digest(
                match, *where, latest.number + 1 if latest else 1
            )

        chosen, vertex.cause = self._first_recorded(match, earlier, cause_of)
        latest = self._latest.get(who := (chosen, *where))
        if latest and latest.caller is not caller and self._refuses_ambiguity:
            began_after = (
                latest.ending.number is not None and latest.ending.number <= caller.awaits_before_start
            )
            if not (began_after or is_interchangeable(node)):
                raise _ambiguous(node)
        self._latest[who] = _Latest(latest.number + 1 if latest else 1, caller, self.asking.ending)
        return chosen == match


def is_interchangeable(node: n.Node[Any]) -> bool:
    """Return whether equal calls of this kind all end the same way."""
    if not isinstance(node, n.Call) or not isinstance(target := node.target, Action):
        return False
    if target.built_in:
        return target.name in ("sleep", "wait_for")
    return target.tier == "sealed" and target.idempotency_key is not None and not node.own_key


def _earlier_fan_outs(items: str, earlier_items: Iterable[str], calls: Fingerprint) -> Iterator[str]:
    bodies = [calls.digest, *calls.earlier()]
    yield from (digest(each, body) for each in (items, *earlier_items) for body in bodies)


def _calls_within(body: n.Node[Any], describer: ValueDescriber) -> list[object]:
    """Describe the calls that a fan-out makes for each item."""
    pending, seen, calls = [body], {body}, list[object]()
    while pending:
        if isinstance(node := pending.pop(), n.Call):
            literal = {name: each for name, each in node.arguments.items() if type(each) is Known}
            calls.append(
                (node.name, node.own_key or node.target.contract.describe(literal, class_name, describer))
            )
        unseen = [each for each in dict.fromkeys(node.inner_nodes()) if each not in seen]
        seen.update(unseen)
        pending += unseen
    return calls


def _ambiguous(node: n.Node[Any]) -> ConcurrentKeylessDispatch:
    return ConcurrentKeylessDispatch(
        f"{node.site}: two tasks or threads make equal calls of {node.name}, and a replay could not tell "
        "them apart: give each call a different `.key(...)`, or await flowkit's `gather(...)` of both"
    )
