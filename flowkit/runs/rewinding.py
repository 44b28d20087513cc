"""Which steps must run again when one of them does. This is pure, and needs no user code.

A step is *reopened* when it goes on as itself: it keeps its idempotency key, and the steps that it
had run. It is *forgotten* when what it was given may change, and then starts as a new step.

In the plan, what depends on a step is known from the outline. In an action's code and in an item of
a fan-out it is not, so there it is whatever began after the step had settled.
"""

from collections import defaultdict
from collections.abc import Iterable

from flowkit.definition.identity import digest
from projections.flows import History
from projections.flows.events import UNDO_PREFIX, UndoArmed
from projections.flows.history import owner_of


def undo_prefix(armed: UndoArmed, index: int) -> str:
    """Return how the addresses of the steps begin that one of an undo's calls takes."""
    return f"{undo_address(armed.step)}:{index}/"


def undo_address(armed: str) -> str:
    """Return the address under which the calls of an armed undo run."""
    return UNDO_PREFIX + digest(armed)


class Rewinding:
    """The addresses to reopen and to forget, gathered from one round's history."""

    def __init__(self, history: History) -> None:
        self.reopened: dict[str, None] = {}
        self.forgotten: dict[str, None] = {}
        self._history = history
        self._changed: list[str] = []

    def reopen(self, address: str) -> None:
        """Run a failed step again, and those of its own steps that made it fail."""
        pending = [address]
        while pending:
            self._changed.append(address := pending.pop())
            if address not in self.reopened and (step := self._history.steps.get(address)):
                self.reopened[address] = None
                pending += step.failure.causes if step.failure else ()

    def reopen_failure(self, address: str) -> None:
        """Run again the step whose failure stopped the run, and the plan's others that failed with it."""
        self.reopen(address)
        steps = self._history.steps
        if address not in steps or address.startswith(UNDO_PREFIX):
            return
        ordinary = [step for step in steps.values() if not step.address.startswith(UNDO_PREFIX)]
        last_start = max(step.first_order for step in ordinary if step.members is None)
        since = min(last_start, steps[address].settled_order)
        for step in ordinary:
            if (
                step.status == "failed"
                and step.settled_order > since
                and not self._history.is_in_code(step.address)
            ):
                self.reopen(step.address)

    def forget(self, address: str) -> None:
        """Run a step again from nothing."""
        self._changed.append(address)
        self._forget_subtree(address)

    def add_dependents(self) -> None:
        """Add all that depends on the steps given so far."""
        by_frame: dict[str, dict[str, list[str]]] = {}
        heads: set[str] = set()
        for address in self._changed:
            settled = max((step.settled_order for step in self._history.subtree(address)), default=0)
            while owner := owner_of(address):
                if owner not in by_frame:
                    by_frame[owner] = _by_frame(self._history.enclosed_by(owner))
                for sibling in by_frame[owner].get(address.rpartition("/")[0], ()):
                    began = min(step.first_order for step in self._history.subtree(sibling))
                    if sibling != address and settled and began > settled:
                        self._forget_subtree(sibling)
                if step := self._history.steps.get(owner):
                    self.reopened[owner] = None
                    settled = step.settled_order
                address = owner
            heads.add(address)
        for address in self._downstream_of(heads):
            self._forget_subtree(address)
        for armed in self._history.undos.values():
            if not self.forgotten.keys().isdisjoint(armed.covers):
                self.forgotten[armed.step] = None

    def _forget_subtree(self, address: str) -> None:
        self.forgotten[address] = None
        self.forgotten |= dict.fromkeys(step.address for step in self._history.subtree(address))

    def _downstream_of(self, heads: set[str]) -> set[str]:
        outline = self._history.plan.outline if self._history.plan else ()
        readers: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(outline):
            for source in node.after:
                readers[source].append(index)

        def outermost(index: int) -> int:
            while (inside := outline[index].inside) is not None:
                index = inside
            return index

        seeds = [index for index, node in enumerate(outline) if node.inside is None and node.key in heads]
        pending, seen = list(seeds), set()
        addresses: set[str] = set()
        while pending:
            source = pending.pop()
            for index in readers[source]:
                # A fan-out's own item leads into its body, and that alone forgets nothing there.
                if outline[index].inside is None or outermost(index) != outermost(source):
                    addresses.add(outline[outermost(index)].key)
                if index not in seen:
                    seen.add(index)
                    pending.append(index)
        return {address for address in addresses if address and any(self._history.subtree(address))}


def _by_frame(addresses: Iterable[str]) -> dict[str, list[str]]:
    frames: dict[str, list[str]] = defaultdict(list)
    for address in addresses:
        frames[address.rpartition("/")[0]].append(address)
    return frames
