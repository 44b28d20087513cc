"""Getting a run going again: resume, retry, adopt a new plan, or settle a step in doubt."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from flowkit.errors import Refused
from flowkit.runs import transitions
from flowkit.runs.changes import lost_steps, some
from flowkit.runs.lookup import existing
from flowkit.runs.rewinding import Rewinding, undo_address
from flowkit.runs.topics import resume_topic
from flowkit.runs.transitions import wake
from journal import Transaction, WriteTransaction
from projections.flows import History, Labels, Run, Status, StepRecord, runs
from projections.flows import events as e
from projections.flows.events import stream_of


def resume(tx: WriteTransaction, id: str) -> bool:
    """Lift a `park`, or run again the step whose failure parked a run. Return false if it has ended."""
    run = existing(tx, id)
    if run.status.ended:
        return False
    parked = runs.outcome(tx, run)
    wake(tx, resume_topic(id))
    if isinstance(parked, e.RunParked) and parked.status is not Status.PENDING:
        history = History.read(tx, run) if parked.error else History()
        rewinding = Rewinding(history)
        for address in parked.steps if parked.error else ():
            rewinding.reopen_failure(address)
        rewinding.spread()
        if history.unwinding is None:  # Undos must be able to finish, and `retry` cannot help them.
            advice = "retry the run instead, and name each in `repeat`"
            _require_consent(tx, history, _steps_at(history, rewinding.forgotten), (), advice)
        _go_on(tx, run, "resume", rewinding, history)
    return True


def retry(
    tx: WriteTransaction, id: str, *, from_step: str | None = None, repeat: Collection[str] = ()
) -> None:
    """Run again what failed, or else `from_step`, and then whatever depends on it."""
    run = _unowned(tx, id)
    history = History.read(tx, run)
    ending = runs.outcome(tx, run)
    if history.unwinding or (run.cancelling and not run.status.ended):
        raise Refused("unwinding", f"run {id!r} has undos to finish first: resume it")
    rewinding = Rewinding(history)
    permitted: set[str] = set()
    if from_step is not None:
        first = find_step(history, from_step)
        rewinding.forget(first.address)
        if first.tier == "irreversible":  # Naming an action or a child says nothing of the steps within.
            permitted.add(first.address)
    for step in history.steps.values():
        if step.failure and step.failure.collected:
            rewinding.reopen(step.address)
    if isinstance(ending, e.RunFailed) and ending.step:
        rewinding.reopen_failure(ending.step)
    elif isinstance(ending, e.RunParked) and ending.error:
        for address in ending.steps:
            rewinding.reopen_failure(address)
    elif from_step is None and not rewinding.reopened and run.status not in (Status.FAILED, Status.CANCELLED):
        raise Refused(
            "nothing_to_retry", f"run {id!r} is {run.status} with no failed step: name a step to run again"
        )
    for armed in history.undos.values():
        if any(history.subtree(undo_address(armed.step))):
            before = set(rewinding.forgotten)
            for address in (*armed.covers, undo_address(armed.step), armed.step):
                rewinding.forget(address)
            permitted |= rewinding.forgotten.keys() - before
    rewinding.spread()
    _require_consent(tx, history, _steps_at(history, rewinding.forgotten.keys() - permitted), repeat)
    _go_on(tx, run, "retry", rewinding, history)


class Adoption(NamedTuple):
    """A round's new plan, the steps that somebody vouches for, and the names that its new steps may call."""

    round: int
    plan: e.RunPlanned
    kept: tuple[str, ...]
    may_call: frozenset[str]


def adopt(tx: WriteTransaction, id: str, adoption: Adoption, *, repeat: Collection[str] = ()) -> None:
    """Go on under a new plan for this round. Keep every step that still matches, and the kept ones."""
    round, plan, kept, may_call = adoption
    run = _unowned(tx, id)
    if run.status.ended or run.round != round:
        raise Refused(
            "not_open", f"run {id!r} is {run.status}, in round {run.round}: retry it first, or look again"
        )
    history, outcome = History.read(tx, run), runs.outcome(tx, run)
    has_diverged = run.status is Status.PLAN_CHANGED
    parked = (
        outcome if has_diverged and isinstance(outcome, e.RunParked) else transitions.Park(run.status, "")
    )
    lost = lost_steps(history, plan.outline)
    unfit = [step for address in parked.steps if address not in kept for step in history.subtree(address)]
    replaced = [address for address in parked.at_risk if address not in kept]
    # A lost step comes back if the new plan has one of its name, or if code, which cannot be seen, ran it.
    fresh = may_call | {node.name for node in plan.outline if node.key not in history.steps}
    at_risk = [step for step in lost if step.name in fresh or step.child or "/" in step.address]
    at_risk += (*unfit, *(step for address in replaced for step in history.subtree(address)))
    advice = "name each in `repeat`. If the new call is the very same work, name the step in `keep` instead"
    _require_consent(tx, history, at_risk, repeat, advice)
    left_over = parked.unclaimed
    if not has_diverged and history.plan and history.plan.digest == plan.digest:  # No worker has tried yet.
        midway = (step.address for step in history.steps.values() if history.is_midway(step))
        left_over = tuple(each for address in midway for each in history.enclosed_by(address))
    tx.append(stream_of(id), plan)
    forgotten = {step.address: step for step in (*lost, *unfit)}
    resumed = e.RunResumed(
        "adopt",
        forgotten=tuple(forgotten),
        left_over=left_over,
        repeatable=tuple(replaced),
        kept=kept,
    )
    transitions.resume(tx, id, resumed, list(forgotten.values()))


def finished_step(history: History, name: str) -> StepRecord:
    """Return a step that somebody may vouch for."""
    named = [step for step in history.steps.values() if step.name == name]
    if (step := named[0] if len(named) == 1 else find_step(history, name)).status != "completed":
        raise Refused("not_finished", f"step {name} is {step.status}, so it has no result to keep")
    return step


def settle(tx: WriteTransaction, id: str, resolution: e.StepResolved) -> None:
    """Say how a step in doubt ended, that a failed undo has been done by hand, or that either may rerun."""
    undo_failed = resolution.step in _failed_undos(tx, existing(tx, id))
    if undo_failed and resolution.error:
        raise Refused("invalid_settlement", "this undo has failed already: give its result, or rerun it")
    if undo_failed and resolution.value is None:
        resume(tx, id)
        return
    transitions.resolve(tx, id, resolution)
    if undo_failed and resolution.value:
        tx.append(stream_of(id), e.StepCompleted(resolution.step, resolution.value.data))


def step_in_doubt(tx: Transaction, id: str, name: str) -> StepRecord:
    """Return a step that a person may settle: one in doubt, or the undo whose failure parked the run."""
    run = existing(tx, id)
    step = find_step(History.read(tx, run), name)
    if not step.is_in_doubt and step.address not in _failed_undos(tx, run):
        raise Refused(
            "not_in_doubt", f"step {name} of run {id!r} is not in doubt, so there is nothing to settle"
        )
    return step


def find_step(history: History, name: str) -> StepRecord:
    """Return the step with a label, such as `fetch#2`, or with an address."""
    labels = Labels(history)
    by_label = {labels[address]: step for address, step in history.steps.items()}
    step = by_label.get(name) or history.steps.get(name)
    if step is None:
        raise Refused(
            "unknown_step", f"no step {name!r} has begun: there are {some(list(by_label), 10) or 'none'}"
        )
    return step


def _failed_undos(tx: Transaction, run: Run) -> tuple[str, ...]:
    parked = runs.outcome(tx, run) if run.reason == "undo_failed" else None
    return parked.steps if isinstance(parked, e.RunParked) else ()


def _steps_at(history: History, addresses: Iterable[str]) -> list[StepRecord]:
    return [history.steps[address] for address in addresses if address in history.steps]


def _unowned(tx: Transaction, id: str) -> Run:
    run = existing(tx, id)
    if run.owner is not None:
        raise Refused("running", f"run {id!r} is running: wait until it parks or ends, or cancel it")
    return run


def _require_consent(
    tx: Transaction,
    history: History,
    steps: Iterable[StepRecord],
    repeat: Collection[str],
    advice: str = "name each in `repeat`",
) -> None:
    labels = Labels(history)
    named = {repeat} if isinstance(repeat, str) else set(repeat)
    unnamed = [
        labels[step.address]
        for step in sorted(steps, key=lambda step: step.first_order)
        if named.isdisjoint((labels[step.address], step.name)) and _took_effect(tx, step)
    ]
    if unnamed:
        message = f"this may repeat the irreversible {some(unnamed)}: to allow that, {advice}"
        raise Refused("would_repeat", message)


def _took_effect(tx: Transaction, step: StepRecord) -> bool:
    if step.child is not None and (child := runs.find(tx, step.child)):
        return any(_took_effect(tx, inner) for inner in History.read(tx, child).steps.values())
    return step.tier == "irreversible" and (step.status == "completed" or step.unsettled)


def _go_on(
    tx: WriteTransaction,
    run: Run,
    how: Literal["resume", "retry"],
    rewinding: Rewinding,
    history: History,
) -> None:
    first_deadline = runs.admission(tx, run.id).deadline if how == "retry" else None
    resumed = e.RunResumed(
        how,
        reopened=tuple(address for address in rewinding.reopened if address not in rewinding.forgotten),
        forgotten=tuple(rewinding.forgotten),
        deadline=None if first_deadline is None else tx.now + first_deadline - run.started_at,
    )
    transitions.resume(tx, run.id, resumed, _steps_at(history, resumed.forgotten))
