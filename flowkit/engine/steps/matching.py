"""Matching the calls of an action's code to their records, so that equal calls never trade results.

Equal calls are numbered as they come, and the number is part of a step's address. But tasks may come in
another order in a replay. So each step also records its cause: who made the call, after which step, and
for the how-manyth time. A replay finds a call's address by its cause.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from flowkit.definition import nodes as n
from flowkit.definition.action import Action
from flowkit.definition.contract import given_digest
from flowkit.definition.defaults import given_arguments, without_defaults
from flowkit.definition.identity import class_name, digest, material_of
from flowkit.definition.references import Known
from flowkit.engine.steps.awaits import Await, Ending
from flowkit.engine.steps.callers import Caller
from flowkit.engine.steps.past import OTHER_TASK, key_of
from flowkit.engine.steps.replay import ReplayGate
from flowkit.errors import ConcurrentKeylessDispatch
from flowkit.plan.graph import Numbering
from flowkit.plan.vertex import Vertex
from flowkit.values.copies import IMMUTABLE


class _Latest(NamedTuple):
    """The last of the equal calls that have one cause."""

    number: int
    caller: Caller
    ending: Ending


class CallMatcher(Numbering):
    """Numbers the nodes of one run of the code. Set `asking` before each is planned."""

    def __init__(self, gate: ReplayGate, *, refuses_ambiguity: bool) -> None:
        super().__init__()
        self.asking: Await
        self._gate = gate
        self._refuses_ambiguity = refuses_ambiguity
        self._keys_by_cause = gate.past.keys_by_cause if gate.past else {}
        # An inserted await changes the causes that follow it, so what it has left over goes by number.
        self._reserved = set(self._keys_by_cause.values()) - set(map(key_of, gate.left_over))
        self._kept = [step for step in gate.past.steps if step.is_kept] if gate.past else []
        self._in_items: Counter[tuple[str, str]] = Counter()
        self._was_concurrent = gate.past is not None and gate.past.was_concurrent
        self._goes_by_cause = self._was_concurrent and gate.is_in_order
        self._taken: set[str] = set()
        self._latest: dict[tuple[str, ...], _Latest] = {}

    def key_for(self, vertex: Vertex, node: n.Node[Any]) -> str:
        if vertex.kind in ("join", "undo"):  # What they hold tells these apart.
            return super().key_for(vertex, node)
        gate = self._gate
        if vertex.item is not None:
            self._in_items[vertex.item.key, vertex.match] += 1
            vertex.cause = digest(
                vertex.item.key, vertex.match, self._in_items[vertex.item.key, vertex.match]
            )
            own = super().key_for(vertex, node)
            return self._keys_by_cause.get(vertex.cause) or self._kept_key(vertex) or own
        vertex.cause = self._cause_of(vertex, node)
        # In code with one task, the same call at the same count needs no cause.
        own = "" if self._was_concurrent else super().key_for(vertex, node)
        key = own if own in self._reserved else self._keys_by_cause.get(vertex.cause)
        if key is not None and key in self._taken:  # Another call was given it by mistake.
            gate.owe_again(f"{gate.address}/{key}")
        key = key or self._kept_key(vertex)
        while key is None or key in self._taken:
            key, own = own or super().key_for(vertex, node), ""
            key = None if key in self._reserved and self._goes_by_cause else key
        if gate.past:
            self._taken.add(key)
        return key

    def _kept_key(self, vertex: Vertex) -> str | None:
        keys = (key_of(step.address) for step in self._kept if step.name == vertex.name)
        return next((key for key in keys if key not in self._taken), None)

    def _cause_of(self, vertex: Vertex, node: n.Node[Any]) -> str:
        place = self.asking.place
        caller = place.caller
        # A call that can be cancelled may be made in one pass and not in the next, and must shift no count.
        may_be_cancelled = caller.lineage or any(not timer.cancelled() for timer in place.timers)
        who: tuple[str, ...] = (
            (vertex.match, caller.lineage, place.after) if may_be_cancelled else (vertex.match,)
        )
        if isinstance(node, n.Each):  # Its key says only what the items are.
            who += (digest(*_calls_within(node.body)),)
        elif isinstance(node, n.Call) and not node.own_key:
            who += _left_out_of_key(node)
        latest = self._latest.get(who)
        if latest and latest.caller is not caller and self._refuses_ambiguity:
            began_after = latest.ending.number is not None and latest.ending.number <= caller.born
            if not (began_after or is_interchangeable(node)):
                raise _ambiguous(node)
        number = latest.number + 1 if latest else 1
        self._latest[who] = _Latest(number, caller, self.asking.ending)
        return (OTHER_TASK if caller.lineage else "") + digest(*who, number)


def is_interchangeable(node: n.Node[Any]) -> bool:
    """Return whether equal calls of this kind all end the same way."""
    if not isinstance(node, n.Call) or not isinstance(target := node.target, Action):
        return False
    if target.built_in:
        return target.name in ("sleep", "wait_for")
    return target.tier == "sealed" and target.idempotency_key is not None and not node.own_key


def _left_out_of_key(call: n.Call[Any]) -> tuple[str, ...]:
    """A key shows only a part of some values, such as a URL, so a digest of the whole is added for those."""
    contract = call.target.contract
    given = given_arguments(contract.signature, call.arguments).items()
    known = {name: each for name, each in given if type(each) is Known and type(each.value) not in IMMUTABLE}
    return (given_digest(contract, known) or contract.digest(known),) if known else ()


def _calls_within(body: n.Node[Any]) -> Iterator[object]:
    """Describe the calls that a fan-out makes for each item."""
    pending, seen = [body], {body}
    while pending:
        if isinstance(node := pending.pop(), n.Call):
            given = given_arguments(node.target.contract.signature, node.arguments).values()
            literal = [without_defaults(each) for each in given if type(each) is Known]
            yield node.name, node.own_key or material_of(literal, class_name)
        unseen = [each for each in dict.fromkeys(node.inner_nodes()) if each not in seen]
        seen.update(unseen)
        pending += unseen


def _ambiguous(node: n.Node[Any]) -> ConcurrentKeylessDispatch:
    return ConcurrentKeylessDispatch(
        f"{node.site}: two tasks or threads make equal calls of {node.name}, and a replay could not tell "
        "them apart: give each call a different `.key(...)`, or await flowkit's `gather(...)` of both"
    )
