"""Finding recorded steps by their causes, where no recorded plan lists them: in code, and in undos."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from flowkit.definition.identity import digest
from flowkit.definition.nodes import Node
from flowkit.plan.first_release import FirstReleaseKeys
from flowkit.plan.graph import Numbering
from flowkit.plan.past import RecordedSteps, key_of
from flowkit.plan.vertex import Vertex
from projections.flows import History
from projections.flows.history import owner_of

T = TypeVar("T")


class KeysByCause(Numbering):
    """Finds a call's recorded key by its cause: its match, and its number among the calls with that match."""

    def __init__(self, history: History, past: RecordedSteps | None) -> None:
        super().__init__(history.notes)
        self._keys_by_cause = past.keys_by_cause if past else {}
        self._unused = OrderedDict((cause, order) for order, cause in enumerate(self._keys_by_cause))
        self._counted: Counter[tuple[str, str]] = Counter()
        if past and (old := [step for step in past.steps if not step.cause]):
            fan_outs = {("each", key_of(each)) for step in old if (each := owner_of(step.address))}
            steps = ((step.name, key_of(step.address)) for step in old)
            self.first_release = FirstReleaseKeys((*steps, *fan_outs), history.notes)

    def _counted_key(self, vertex: Vertex, among: str, earlier: Iterable[str]) -> str | None:
        """Give a vertex the next cause of its match, and return the key that was recorded for that."""

        def cause_of(match: str) -> str:
            return digest(among, match, self._counted[among, match] + 1)

        match, vertex.cause = self._first_recorded(vertex.match, earlier, cause_of)
        self._counted[among, match] += 1
        return self._keys_by_cause.get(vertex.cause)

    def _first_recorded(self, today: T, earlier: Iterable[T], cause_of: Callable[[T], str]) -> tuple[T, str]:
        """Return the form of a call whose cause was recorded first, or else today's, and that cause."""
        chosen, cause, unused = today, cause_of(today), self._unused
        if unused and cause != next(iter(unused)):
            for form in earlier:
                if (other := cause_of(form)) in unused and unused[other] < unused.get(
                    cause, unused[other] + 1
                ):
                    chosen, cause = form, other
        unused.pop(cause, None)
        return chosen, cause


class UndoKeys(KeysByCause):
    """Lets an undo that has begun go on after an edit to its types."""

    def __init__(self, history: History, prefix: str) -> None:
        super().__init__(history, RecordedSteps(history, owner_of(prefix)))
        self._prefix = prefix

    def key_for(self, vertex: Vertex, node: Node[Any], earlier: Iterable[str]) -> str:
        own = self.next_key(vertex)
        return (
            self._counted_key(vertex, self._prefix + (vertex.item.key if vertex.item else ""), earlier) or own
        )
