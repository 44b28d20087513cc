"""Having a run go on under a new plan, and saying what that costs."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

from flowkit.errors import Refused
from flowkit.runs import transitions
from flowkit.runs.changes import lost_steps
from flowkit.runs.consent import effects_of, lacking_consent, would_repeat
from flowkit.runs.repair import find_step, require_unowned
from journal import Transaction, WriteTransaction
from projections.flows import History, Labels, Status, StepRecord, runs
from projections.flows import events as e
from projections.flows.json_view import JsonView
from projections.flows.labels import without_items


class AdoptionReport(JsonView, Struct, frozen=True):
    """What adopting a run does to the steps that have begun, by their labels. The others stand."""

    repeats: tuple[str, ...]
    """Those that run again if the new code comes to them."""
    needs_consent: tuple[str, ...]
    """Those of them that are irreversible, and are named in neither `repeat` nor `keep`."""
    drops: tuple[str, ...]
    """Those that the new plan has no call for."""
    kept: tuple[str, ...]
    unforeseen: tuple[str, ...]
    """Those in an action's code that has yet to be tried. Each stands if the code makes its call again."""


class Adoption(NamedTuple):
    """A round's new plan, the steps that somebody vouches for, and the names that its new steps may call."""

    round: int
    plan: e.RunPlanned
    kept: tuple[str, ...]
    may_call: frozenset[str]
    filled: tuple[e.ValueFilled, ...]
    """What the plan was made with, in place of the recorded input."""


def dry_run(tx: Transaction, id: str, adoption: Adoption, repeat: Collection[str]) -> AdoptionReport:
    """Return what `adopt` would, also where that would refuse to repeat a step."""
    return _plan_adoption(tx, id, adoption, repeat)[0]


def adopt(tx: WriteTransaction, id: str, adoption: Adoption, repeat: Collection[str]) -> AdoptionReport:
    """Go on under a new plan for this round. Keep every step that still matches, and the kept ones."""
    report, resumed, forgotten = _plan_adoption(tx, id, adoption, repeat)
    if report.needs_consent:
        advice = (
            "name each in `repeat`. If the new call is the very same work, name the step in `keep` instead"
        )
        raise would_repeat(report.needs_consent, advice)
    tx.append(e.stream_of(id), *adoption.filled, adoption.plan)
    transitions.resume(tx, id, resumed, forgotten)
    return report


def finished_steps(history: History, name: str) -> list[StepRecord]:
    """Return the completed steps that `keep=` names: by label, or by an action that has one call."""
    named = [step for step in history.steps.values() if step.name == name]
    is_one_call = len({without_items(step.address) for step in named}) == 1
    steps = named if is_one_call else [find_step(history, name)]
    if not (finished := [step for step in steps if step.status == "completed"]):
        raise Refused("not_finished", f"step {name} is {steps[0].status}, so it has no result to keep")
    return finished


def _plan_adoption(
    tx: Transaction, id: str, adoption: Adoption, repeat: Collection[str]
) -> tuple[AdoptionReport, e.RunResumed, list[StepRecord]]:
    run, plan, kept = require_unowned(tx, id), adoption.plan, adoption.kept
    if run.status.ended or run.round != adoption.round:
        raise Refused(
            "not_open", f"run {id!r} is {run.status}, in round {run.round}: retry it first, or look again"
        )
    history, outcome = History.read(tx, run), runs.outcome(tx, run)
    has_diverged = run.status is Status.PLAN_CHANGED
    parked = (
        outcome if has_diverged and isinstance(outcome, e.RunParked) else transitions.Park(run.status, "")
    )

    def within(addresses: Iterable[str]) -> list[StepRecord]:
        return [
            step for address in addresses for step in history.subtree(address) if step.address not in kept
        ]

    lost = lost_steps(history, plan.outline)
    unfit = within(address for address in parked.steps if address not in kept)
    replaced = tuple(address for address in parked.at_risk if address not in kept)
    # A lost step comes back if the new plan has one of its name, or if code, which cannot be seen, ran it.
    fresh = adoption.may_call | {node.name for node in plan.outline if node.key not in history.steps}
    at_risk = [step for step in lost if step.name in fresh or step.child or "/" in step.address]
    repeats = {step.address: step for step in (*at_risk, *unfit, *within(replaced))}
    midway = (step.address for step in history.steps.values() if history.is_midway(step))
    in_code = tuple(each for address in midway for each in history.enclosed_by(address))
    is_untried = not has_diverged and history.plan and history.plan.digest == plan.digest
    forgotten = {step.address: step for step in (*lost, *unfit)}
    labels = Labels(history)

    def labelled(steps: Iterable[StepRecord], without: Collection[str] = ()) -> tuple[str, ...]:
        shown = (step for step in steps if step.members is None and step.address not in without)
        return tuple(
            {labels[step.address]: None for step in sorted(shown, key=lambda step: step.first_order)}
        )

    report = AdoptionReport(
        repeats=labelled(repeats.values()),
        needs_consent=tuple(lacking_consent(effects_of(tx, labels, repeats.values()), repeat)),
        drops=labelled(lost, without=repeats),
        kept=labelled(filter(None, map(history.steps.get, kept)), without=forgotten),
        unforeseen=labelled(within(parked.unclaimed or in_code), without=repeats | forgotten),
    )
    left_over = in_code if is_untried else parked.unclaimed
    resumed = e.RunResumed(
        "adopt", forgotten=tuple(forgotten), left_over=left_over, repeatable=replaced, kept=kept
    )
    return report, resumed, list(forgotten.values())
