"""Which irreversible steps a repair would do a second time, and whether somebody has allowed each."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from flowkit.errors import InDoubt, Refused
from flowkit.runs.changes import join_names
from flowkit.values.classes import name_of
from journal import Transaction
from projections.flows import History, Labels, Run, StepRecord, runs
from projections.flows import events as e
from projections.flows.history import Attempt


class Effect(NamedTuple):
    """An irreversible step that has taken effect, or may have."""

    label: str
    """Within a child, it follows that of the step which started the child: `checkout/round[0]/pay`."""
    names: tuple[str, ...]
    """Other names that `repeat` may give it: its action, and each enclosing child's label and flow."""
    order: int
    """Where in its round it last began or settled, which tells it from the next time that it runs."""
    is_implied: bool
    """Whether the retry itself asks for it: it failed, is the step to start from, or has been undone."""

    @classmethod
    def of(cls, step: StepRecord, labels: Labels, *, is_implied: bool) -> Self:
        order = max(step.first_order, step.settled_order)
        return cls(labels[step.address], (step.name,), order, is_implied)

    @property
    def group(self) -> str:
        """Its label without the numbers of items and rounds, which stands for the same step in each."""
        return re.sub(r"\[\d+\]", "[*]", self.label)

    def within(self, label: str, *names: str) -> Self:
        return self._replace(label=f"{label}/{self.label}", names=(*self.names, label, *names))


def effects_of(
    tx: Transaction, labels: Labels, steps: Iterable[StepRecord], *, is_implied: bool = False
) -> Iterator[Effect]:
    """Yield what starting some steps afresh would repeat. A child would start at its first round."""
    for step in sorted(steps, key=lambda step: step.first_order):
        child = runs.find(tx, step.child) if step.child else None
        is_erased = step.child and not child  # Nobody knows what it did.
        if is_erased or (step.tier == "irreversible" and (step.status == "completed" or step.unsettled)):
            yield Effect.of(step, labels, is_implied=is_implied)
        elif has_run_irreversibly(step):
            yield Effect.of(step, labels, is_implied=True)
        for effect in _effects_of_run(tx, child, is_implied) if child else ():
            yield effect.within(labels[step.address], step.name)


def has_run_irreversibly(step: StepRecord) -> bool:
    """Return whether an irreversible step's last attempt has ended. One that failed may have acted first."""
    return step.tier == "irreversible" and bool(step.attempts) and step.attempts[-1].ended_at is not None


def may_have_committed(step: StepRecord) -> bool:
    """Return whether an open step has had an attempt whose outcome only another database knows."""
    is_open = step.status in ("running", "waiting")
    return step.commits_outside and is_open and has_unknown_outcome(step.attempts)


def has_unknown_outcome(attempts: Iterable[Attempt]) -> bool:
    """Return whether any of these attempts ended in a crash, or with `InDoubt`."""
    return any(
        each.ended_at is None or (each.error and name_of(InDoubt) in each.error.lineage) for each in attempts
    )


def lacking_consent(effects: Iterable[Effect], repeat: Collection[str], *, strict: bool = False) -> list[str]:
    """Return the labels of the effects that `repeat` does not allow."""
    named = {repeat} if isinstance(repeat, str) else set(repeat)
    return [
        effect.label
        for effect in effects
        if named.isdisjoint((effect.label, effect.group))
        and (strict or (named.isdisjoint(effect.names) and not effect.is_implied))
    ]


def would_repeat(labels: Sequence[str], advice: str) -> Refused:
    return Refused(
        "would_repeat", f"this may repeat the irreversible {join_names(labels)}: to allow that, {advice}"
    )


def _effects_of_run(tx: Transaction, run: Run, is_implied: bool) -> Iterator[Effect]:
    for history in _rounds_of(tx, run):
        steps = (step for step in history.steps.values() if not step.address.startswith(e.UNDO_PREFIX))
        for effect in effects_of(tx, Labels(history), steps, is_implied=is_implied):
            yield effect.within(f"round[{history.round}]") if run.round else effect


def _rounds_of(tx: Transaction, run: Run) -> Iterator[History]:
    history = History()
    for record in runs.events_after(tx, run.id, 0):
        if isinstance(record.event, e.RoundStarted):
            yield history
            history = History()
        history.apply(record.event, record.at)
    yield history
