"""Getting a run going again: resume, retry, or settle a step in doubt."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Literal

from flowkit.errors import Refused
from flowkit.runs import transitions
from flowkit.runs.changes import join_names
from flowkit.runs.consent import Effect, effects_of, has_run_irreversibly, lacking_consent, would_repeat
from flowkit.runs.lookup import existing
from flowkit.runs.rewinding import Rewinding, undo_address
from flowkit.runs.topics import resume_topic
from flowkit.runs.transitions import wake
from journal import Transaction, WriteTransaction
from projections.flows import History, Labels, Run, Status, StepRecord, runs
from projections.flows import events as e
from projections.flows.events import stream_of
from projections.flows.history import items_around


class Rerun:
    """What a retry or a resume runs again, and which irreversible steps that repeats. It only reads."""

    def __init__(self, tx: Transaction, run: Run, history: History) -> None:
        self.effects: list[Effect] = []
        self._tx, self._run, self._history = tx, run, history
        self._rewinding = Rewinding(history)
        self._from_step = ""
        self._implied: set[str] = set()
        self._in_children: dict[str, list[Effect]] = {}

    def of_resume(self, parked: e.RunParked, *, strict: bool) -> "Rerun":
        for address in parked.steps if parked.error else ():
            self._rewinding.reopen_failure(address)
        self._rewinding.add_dependents()
        # Undos must be able to finish, and `retry` cannot help them. A strict caller asks for consent itself.
        if strict or self._history.unwinding is None:
            self._find_effects()
        return self

    def of_retry(self, from_step: str | None = None) -> "Rerun":
        run, history, rewinding = self._run, self._history, self._rewinding
        if history.unwinding or (run.cancelling and not run.status.ended):
            raise Refused("unwinding", f"run {run.id!r} has undos to finish first: resume it")
        if from_step is not None:
            first = find_step(history, from_step)
            self._from_step = Labels(history)[first.address]
            rewinding.forget(first.address)
            if first.tier == "irreversible":  # Naming an action or a child says nothing of the steps within.
                self._implied.add(first.address)
        for step in history.steps.values():
            is_collected = step.failure and step.failure.collected
            if is_collected and not all(map(history.has_succeeded, items_around(step.address))):
                rewinding.reopen(step.address)
        ending = runs.outcome(self._tx, run)
        if isinstance(ending, e.RunFailed) and ending.step:
            rewinding.reopen_failure(ending.step)
        elif isinstance(ending, e.RunParked) and ending.error:
            for address in ending.steps:
                rewinding.reopen_failure(address)
        elif from_step is None and not rewinding.reopened and not _has_failed_or_been_cancelled(run):
            why = f"run {run.id!r} is {run.status} with no failed step: name a step to run again"
            raise Refused("nothing_to_retry", why)
        for armed in history.undos.values():
            if any(history.subtree(undo_address(armed.step))):
                before = set(rewinding.forgotten)
                for address in (*armed.covers, undo_address(armed.step), armed.step):
                    rewinding.forget(address)
                self._implied |= rewinding.forgotten.keys() - before
        rewinding.add_dependents()
        self._find_effects()
        return self

    def record(self, tx: WriteTransaction, how: Literal["resume", "retry"], by: str, strict: bool) -> None:
        """Have the run go on, with consent for all of the effects."""
        run, forgotten = self._run, self._rewinding.forgotten
        first_deadline = runs.admission(tx, run.id).deadline if how == "retry" else None
        resumed = e.RunResumed(
            how,
            reopened=tuple(address for address in self._rewinding.reopened if address not in forgotten),
            forgotten=tuple(forgotten),
            deadline=None if first_deadline is None else tx.now + first_deadline - run.started_at,
            by=by,
            from_step=self._from_step,
            repeats=tuple({effect.group: None for effect in self.effects}),
            consent={
                address: tuple(effect.label for effect in effects)
                for address, effects in self._in_children.items()
                if effects or strict
            },
        )
        transitions.resume(tx, run.id, resumed, _steps_at(self._history, forgotten))

    def _find_effects(self) -> None:
        tx, history, rewinding = self._tx, self._history, self._rewinding
        labels = Labels(history)
        for step in history.steps.values():
            address = step.address
            if address in rewinding.forgotten:
                # An undo is done again only if the run fails again, and then for work that was repeated.
                if not address.startswith(e.UNDO_PREFIX):
                    self.effects += effects_of(tx, labels, [step], is_implied=address in self._implied)
            elif address in rewinding.reopened or (_was_cut_off(step) and not history.unwinding):
                if step.child:
                    inner = self._in_children[address] = _effects_of_retrying(tx, step.child)
                    self.effects += (effect.within(labels[address], step.name) for effect in inner)
                elif has_run_irreversibly(step) and step.idempotency_key is None:
                    self.effects.append(Effect.of(step, labels, is_implied=True))


def resume(
    tx: WriteTransaction, id: str, *, repeat: Collection[str] = (), by: str = "", strict: bool = False
) -> bool:
    """Lift a `park`, or run again the step whose failure parked a run. Return false if it has ended."""
    run = existing(tx, id)
    if run.status.ended:
        return False
    parked = runs.outcome(tx, run)
    wake(tx, resume_topic(id))
    if isinstance(parked, e.RunParked) and parked.status is not Status.PENDING:
        history = History.read(tx, run) if parked.error else History()
        rerun = Rerun(tx, run, history).of_resume(parked, strict=strict)
        if labels := lacking_consent(rerun.effects, repeat, strict=strict):
            raise would_repeat(labels, "retry the run instead, and name each in `repeat`")
        rerun.record(tx, "resume", by, strict)
    return True


def retry(
    tx: WriteTransaction,
    id: str,
    *,
    from_step: str | None = None,
    repeat: Collection[str] = (),
    by: str = "",
    strict: bool = False,
) -> None:
    """Run again what failed, or else `from_step`, and then whatever depends on it.

    If `strict`, only `repeat` gives consent, and only by the label or the group of each effect.
    """
    run = require_unowned(tx, id)
    rerun = Rerun(tx, run, History.read(tx, run)).of_retry(from_step)
    if labels := lacking_consent(rerun.effects, repeat, strict=strict):
        raise would_repeat(labels, "name each in `repeat`")
    rerun.record(tx, "retry", by, strict)


def settle(tx: WriteTransaction, id: str, resolution: e.StepResolved) -> None:
    """Say how a step in doubt ended, that a failed undo has been done by hand, or that either may rerun."""
    undo_failed = resolution.step in _failed_undos(tx, existing(tx, id))
    if undo_failed and resolution.error:
        raise Refused("invalid_settlement", "this undo has failed already: give its result, or rerun it")
    if undo_failed and resolution.value is None:
        resume(tx, id, by=resolution.by)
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
            "unknown_step",
            f"no step {name!r} has begun: there are {join_names(list(by_label), 10) or 'none'}",
        )
    return step


def _failed_undos(tx: Transaction, run: Run) -> tuple[str, ...]:
    parked = runs.outcome(tx, run) if run.reason == "undo_failed" else None
    return parked.steps if isinstance(parked, e.RunParked) else ()


def _steps_at(history: History, addresses: Iterable[str]) -> list[StepRecord]:
    return [history.steps[address] for address in addresses if address in history.steps]


def require_unowned(tx: Transaction, id: str) -> Run:
    run = existing(tx, id)
    if run.owner is not None:
        raise Refused("running", f"run {id!r} is running: wait until it parks or ends, or cancel it")
    return run


def _has_failed_or_been_cancelled(run: Run) -> bool:
    return run.status in (Status.FAILED, Status.CANCELLED)


def _was_cut_off(step: StepRecord) -> bool:
    """Return whether a step was abandoned because its run ended, and not because it lost a race."""
    return step.status == "abandoned" and not step.given_up_order


def _effects_of_retrying(tx: Transaction, id: str) -> list[Effect]:
    """Return what a child would repeat. A worker retries it when it comes to the step that awaits it."""
    if (child := runs.find(tx, id)) and _has_failed_or_been_cancelled(child):
        with suppress(Refused):
            return Rerun(tx, child, History.read(tx, child)).of_retry().effects
    return []
