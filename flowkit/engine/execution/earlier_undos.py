"""Recognising an undo that an edit has given another key, so that it is not armed, and run, twice."""

from collections import defaultdict

from projections.flows import History
from projections.flows.events import UndoArmed


class EarlierUndos:
    """Those that were armed before this walk began."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._by_step: dict[str, list[UndoArmed]] = defaultdict(list)
        for armed in history.undos.values():
            for address in armed.covers:
                self._by_step[address].append(armed)

    def has(self, new: UndoArmed) -> bool:
        """Return whether one of them calls the same actions, to undo the same work."""
        others = (armed for address in new.covers for armed in self._by_step.get(address, ()))
        names = [call.name for call in new.calls]
        return any(
            [call.name for call in old.calls] == names and self._cover_the_same(old, new) for old in others
        )

    def _cover_the_same(self, old: UndoArmed, new: UndoArmed) -> bool:
        if effects := self._effects_of(new):
            return effects == self._effects_of(old)
        return set(old.covers) <= set(new.covers) or set(new.covers) <= set(old.covers)

    def _effects_of(self, armed: UndoArmed) -> set[str]:
        steps = (step for address in armed.covers for step in self._history.subtree(address))
        return {step.address for step in steps if step.tier != "sealed" or step.child}
