"""What a person is asked before a repair, and the state of the run for which their consent holds.

Each form carries a digest of that state, as `seen`. Its action works the digest out again in the transaction
that makes the repair. The digest is also in the form's id, so an open page gets a blank form for a new state.
"""

from collections import defaultdict
from typing import NamedTuple

from flowkit import Refused
from flowkit.definition.identity import digest
from flowkit.runs.consent import Effect
from flowkit.runs.repair import Rerun
from journal import Transaction
from projections.flows import History, Run, StepRecord, runs
from projections.flows.events import RunParked


class Box(NamedTuple):
    """One tick of consent: for a step, or for the same step in several items or rounds."""

    label: str
    times: int


class Consent(NamedTuple):
    """The irreversible steps that a repair would repeat, and the digest of the state in which it would."""

    effects: list[Effect]
    seen: str

    @property
    def boxes(self) -> list[Box]:
        """What there is to tick."""
        groups: dict[str, list[str]] = defaultdict(list)
        for effect in self.effects:
            groups[effect.group].append(effect.label)
        return [Box(group if labels[1:] else labels[0], len(labels)) for group, labels in groups.items()]


def to_retry(tx: Transaction, run: Run, history: History, from_step: str | None = None) -> Consent:
    """Return the consent that a retry needs. It raises `Refused` if no consent would be enough."""
    return _consent(run, Rerun(tx, run, history).of_retry(from_step).effects)


def to_resume(tx: Transaction, run: Run, history: History) -> Consent:
    """Return the consent that a resume needs. It holds for the parks that wait now, and for no later one."""
    parked = runs.outcome(tx, run)
    effects: list[Effect] = []
    if isinstance(parked, RunParked) and parked.error:
        effects = Rerun(tx, run, history).of_resume(parked, strict=True).effects
    parks = (step.address for step in history.steps.values() if step.wait and step.name == "park")
    return _consent(run, effects, *parks)


def doubt_seen(run: Run, step: StepRecord) -> str:
    """Return the digest of the one attempt that a verdict is about."""
    return digest(str((run.position, run.round, step.address, step.first_order, len(step.attempts))))


def require_unchanged(run: Run, seen: str, current: str) -> None:
    """Refuse a form that was filled in for another state of the run."""
    if seen != current:
        raise Refused(
            "changed", f"run {run.id!r} has changed since it was shown: look at it again, and decide anew"
        )


def _consent(run: Run, effects: list[Effect], *parks: str) -> Consent:
    # A child may have been retried alone, which leaves no trace in its parent but the order of its effects.
    done = (f"{effect.label} {effect.order}" for effect in effects)
    return Consent(effects, digest(str((run.position, run.round, run.resumed)), *done, *parks))
