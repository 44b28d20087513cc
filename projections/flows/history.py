"""One round of a run, folded from its stream: what a worker replays, and what a person is shown."""

from collections.abc import Callable, Iterator
from typing import Literal, Self

from msgspec import Raw, Struct

from journal import Event, Transaction
from projections.flows import events as e
from projections.flows.events import NULL, ErrorRecord
from projections.flows.json_view import JsonView
from projections.flows.runs import Run, events_after

StepStatus = Literal["running", "waiting", "completed", "failed", "abandoned", "reopened"]

_NONE = (None,)


class Attempt(JsonView, Struct, gc=False):
    """One start of a step's code. A start after a crash or a park repeats the number."""

    json_fields = ("number", "started_at", "ended_at", "error")

    number: int
    started_at: int
    ended_at: int | None = None
    error: ErrorRecord | None = None
    was_parked: bool = False
    """Whether its code was waiting when the run parked, so that the next start only takes it up again."""


class StepRecord(Struct, gc=False):
    """All that is known of one step."""

    address: str
    name: str
    first_order: int
    """When it began, counted in this round's events."""
    started_at: int
    status: StepStatus = "running"
    tier: str = "sealed"
    attempt: int = 1
    """The number of the attempt under way, or of the next."""
    attempts: list[Attempt] = []
    unsettled: bool = False
    """Whether an attempt was started and nobody recorded how it ended."""
    preview: str = ""
    input_digest: str = ""
    cause: str = ""
    built_in: bool = False
    origin: e.Origin | None = None
    idempotency_key: str | None = None
    commits_outside: bool = False
    snapshot: str | None = None
    progress: Raw = NULL
    remark: Raw = NULL
    wait: e.StepWaiting | None = None
    woken: bool = False
    woken_at: int = 0
    given_up_order: int = 0
    given_up_after: int = 0
    """For how many milliseconds it had gone on when it was last abandoned."""
    was_parked: bool = False
    """Whether its code had gone as far as it could when the run parked, and has not been started since."""
    registered: bool = False
    """Whether it has a topic or a slot to give up."""
    excused: bool = False
    """Whether it need not be asked for again: it followed a failure that is being retried, or was adopted."""
    is_left_over: bool = False
    """Whether code that was then adopted had not asked for it."""
    is_repeatable: bool = False
    is_kept: bool = False
    is_confirmed: bool = False
    """Whether it was kept again, by somebody who had been shown the call that it would stand for."""
    patches: tuple[e.PatchDecided, ...] = ()
    resolution: e.StepResolved | None = None
    child: str | None = None
    has_undo: bool = False
    """Whether an undo may be armed once its child has succeeded."""
    consent: tuple[str, ...] | None = None
    """All that its child may repeat, from when somebody retried the run until the step next settles."""
    message: e.MessageTaken | None = None
    members: tuple[int, ...] | None = None
    """For a race or a quorum, the members that decided it."""
    completion: e.StepCompleted | None = None
    failure: e.StepFailed | None = None
    asked_order: int = 0
    """A point by which its caller had asked for it, in the same count as `first_order`."""
    settled_order: int = 0
    ended_at: int | None = None

    @property
    def settled(self) -> bool:
        return self.status in ("completed", "failed")

    @property
    def is_in_doubt(self) -> bool:
        """Whether it is in doubt, and nobody has settled it yet."""
        return self.wait is not None and self.wait.reason == "in_doubt" and not self.resolution

    @property
    def is_timer(self) -> bool:
        return self.built_in and self.name in (e.TIMEOUT, e.SLEEP)

    @property
    def was_given_up(self) -> bool:
        """Whether its caller stopped waiting for it, before or after it had settled, and has not had it."""
        return self.status == "abandoned" or (self.settled and self.given_up_order > self.settled_order)


def owner_of(address: str) -> str:
    """Return the address of the action or the fan-out that encloses a step, or nothing."""
    frame = address.rpartition("/")[0]
    head, _, item = frame.rpartition(":")
    return head if item.isdigit() and head else frame


def items_around(address: str) -> Iterator[str]:
    """Yield the address of each item of a fan-out that encloses a step or an item, the nearest first."""
    while address := address.rpartition("/")[0]:
        if ":" in address.rpartition("/")[2]:
            yield address


class History:
    """The steps of a round, by address, in the order in which they began."""

    def __init__(self) -> None:
        self.flow = ""
        self.origin: e.Origin | None = None
        self.origins: dict[str, list[e.Origin]] = {}
        """The origins that the round has recorded, by name."""
        self.input = NULL
        self.ceiling: e.Groups = ()
        self.variables: dict[str, Raw] = {}
        self.round = 0
        self.plan: e.RunPlanned | None = None
        self.steps: dict[str, StepRecord] = {}
        self.undos: dict[str, e.UndoArmed] = {}
        self.unwinding: e.RunUnwinding | None = None
        self.doubts: dict[str, e.StepWaiting] = {}
        """The steps in doubt, also those whose result nothing wants any more."""
        self.listings: dict[str, e.ItemsListed] = {}
        self.item_ends: dict[str, e.ItemEnded] = {}
        self.adopted_listings: set[str] = set()
        """The fan-outs whose items may change, because the run was adopted after they were listed."""
        self.notes: dict[str, dict[str, None]] = {}
        """By subject, the fields and defaults that the round's code has had, oldest first."""
        self.filled: dict[tuple[str, str], Raw] = {}
        """By place and digest, the values to read in place of recorded ones."""
        self.generations: dict[str, int] = {}
        """How often each step has been forgotten. It is part of a step's identity outside."""
        self._enclosed: dict[str, dict[str, None]] = {}
        self.order = 0
        """How many of this round's events have been applied."""
        self.result_bytes = 0
        """The size of the results among them."""
        self._at_risk: tuple[str, ...] = ()
        self._started_since_park: dict[str, StepRecord] = {}

    @classmethod
    def read(cls, tx: Transaction, run: Run, *, round_version: int | None = None) -> Self:
        """Fold a run's current round, or the one that began at another stream version."""
        history = cls()
        first = round_version or run.round_version
        for record in events_after(tx, run.id, first - 1):
            if isinstance(record.event, e.RoundStarted) and record.version > first:
                break
            history.apply(record.event, record.at)
        return history

    @property
    def is_of_first_release(self) -> bool:
        """Whether the round was planned by 0.1.0, which recorded no origins and refused less."""
        return self.plan is not None and self.plan.origins is None

    def is_in_code(self, address: str) -> bool:
        """Return whether a step is one that an action's code has asked for."""
        return bool(self.code_around(address))

    def code_around(self, address: str) -> str:
        """Return the address of the action whose code has asked for a node, or nothing if the plan has."""
        while (address := owner_of(address)) and address not in self.steps:
            pass
        return address

    def is_midway(self, step: StepRecord) -> bool:
        """Return whether a step is an action whose code has run steps, and has yet to finish."""
        return not step.settled and step.status != "abandoned" and bool(self._enclosed.get(step.address))

    def status_of(self, step: StepRecord) -> StepStatus:
        """Return a step's status, in which an action whose code awaits only waiting steps is waiting too."""
        if step.status != "running" or not self._enclosed.get(step.address):
            return step.status
        statuses = set(self._statuses_within(step.address))
        return "waiting" if "waiting" in statuses and "running" not in statuses else "running"

    def has_succeeded(self, item: str) -> bool | None:
        """Return whether an item of a fan-out has completed or has failed, or nothing if it has not ended."""
        if ended := self.item_ends.get(item):
            return not ended.has_failed
        listing = self.listings.get(item.rpartition(":")[0])
        last = self.steps.get(f"{item}/{listing.last}") if listing else None
        return last.status == "completed" if last and last.settled else None

    def count_failed_items(self) -> int:
        """Return how many items have failed, without those that are within another which has."""
        failed = {item for item, ended in self.item_ends.items() if ended.has_failed}
        return sum(failed.isdisjoint(items_around(item)) for item in failed)

    def step_names(self) -> set[str]:
        """Return the names of all that the round's plan calls, and of the steps that have begun."""
        planned = self.plan.outline if self.plan else ()
        return {node.name for node in planned} | {step.name for step in self.steps.values()}

    def enclosed_by(self, address: str) -> list[str]:
        """Return the addresses directly within an action or a fan-out."""
        return list(self._enclosed.get(address, ()))

    def subtree(self, address: str) -> Iterator[StepRecord]:
        """Yield the step at an address, and every step within it."""
        pending = [address]
        while pending:
            address = pending.pop()
            pending += self._enclosed.get(address, ())
            if address in self.steps:
                yield self.steps[address]

    def apply(self, event: Event, at: int) -> None:
        """Apply the run's next event."""
        self.order += 1
        # Not `match`, in which each class that is tried costs as much as the work that follows.
        if type(event) is e.StepStarted:
            self._start(event, at if event.began_at is None else event.began_at)
        elif type(event) is e.StepCompleted:
            self._settle(self.steps[event.step], "completed", at).completion = event
            self.result_bytes += len(event.value)
        elif type(event) is e.StepFailed:
            self._fail(event, at)
        elif type(event) is e.ItemEnded:
            self.item_ends[event.item] = event
        elif type(event) is e.JoinDecided:
            self._settle(self._step(event.step, event.name, at), "completed", at).members = event.members
        elif type(event) is e.StepWaiting:
            step = self._step(event.step, event.name, at)
            step.status, step.wait, step.woken, step.resolution = "waiting", event, False, None
            step.registered |= event.topic is not None
            if event.reason == "in_doubt":
                self.doubts[event.step] = event
        elif isinstance(event, (e.RunStarted, e.RoundStarted)):
            History.__init__(self)
            self.flow, self.input, self.ceiling = event.flow, event.input, event.ceiling
            self.round = event.round if isinstance(event, e.RoundStarted) else 0
            self.origin, self.variables = event.origin, event.variables
            self._add_notes(event.notes if isinstance(event, e.RunStarted) else ())
        elif type(event) is e.RunPlanned:
            self._plan(event)
        elif type(event) is e.UndoArmed:
            self.undos[event.step] = event
        elif type(event) is e.ItemsListed:
            if event.each in self.listings:  # Its numbers may now stand for other items.
                self._keep_item_ends(lambda item: item.rpartition(":")[0] != event.each)
            self.listings[event.each] = event
            self.adopted_listings.discard(event.each)
        elif type(event) is e.ValueFilled:
            self.filled[event.place, event.digest] = event.value
            self._add_notes(event.notes)
        elif type(event) is e.RunResumed:
            self._resume(event)
        elif type(event) is e.RunParked:
            self._park(event)
        elif isinstance(event, (e.RunUnwinding, *e.ENDINGS)):
            self.unwinding = event if isinstance(event, e.RunUnwinding) else None
            self.doubts.clear()
            for step in self.steps.values():
                self._abandon(step)
        elif known := self.steps.get(getattr(event, "step", "")):
            self._apply_to_step(known, event, at)

    def _statuses_within(self, address: str) -> Iterator[StepStatus]:
        for inner in self._enclosed.get(address, ()):
            if (step := self.steps.get(inner)) is None:
                yield from self._statuses_within(inner)
            elif step.wait or not step.is_timer:
                yield self.status_of(step)

    def _step(self, address: str, name: str, at: int) -> StepRecord:
        step = self.steps.get(address)
        if step is None:
            step = self.steps[address] = StepRecord(address, name, self.order, at, asked_order=self.order)
            while owner := owner_of(address):
                self._enclosed.setdefault(owner, {})[address] = None
                address = owner
        return step

    def _start(self, event: e.StepStarted, at: int) -> None:
        step = self._step(event.step, event.name, at)
        is_afresh = not step.attempts or step.status in ("reopened", "abandoned")
        if not step.attempts or step.status == "reopened":
            step.started_at = at
        step.status, step.wait, step.resolution, step.unsettled = "running", None, None, True
        step.tier, step.attempt, step.preview = event.tier, event.attempt, event.preview
        step.input_digest, step.cause, step.built_in = event.input_digest, event.cause, event.built_in
        step.is_kept = False
        if event.notes:
            self._add_notes(event.notes)
        if event.origin:
            self._add_origin(event.origin)
        if is_afresh and not event.built_in:
            step.origin = event.origin or self.origins.get(event.name, _NONE)[0]
        step.idempotency_key = step.idempotency_key or event.idempotency_key
        step.commits_outside |= event.commits_outside
        step.snapshot = step.snapshot or event.snapshot
        step.attempts.append(Attempt(event.attempt, at))
        step.asked_order = self.order if event.seen is None else self._order_of(event.seen)
        step.was_parked, step.remark, self._started_since_park[event.step] = False, NULL, step

    def _plan(self, event: e.RunPlanned) -> None:
        for step in self.steps.values():  # A new plan may come to its own steps later, or never.
            step.excused |= not self.is_in_code(step.address)
        self.plan, self.origin, self.origins = event, event.origin or self.origin, {}
        for origin in filter(None, (self.origin, *(event.origins or ()))):
            self._add_origin(origin)
        self._add_notes(event.notes)

    def _add_notes(self, notes: e.Notes) -> None:
        for subject, text in notes:
            self.notes.setdefault(subject, {})[text] = None

    def _order_of(self, seen: str) -> int:
        if not seen:
            return 0
        return step.settled_order if (step := self.steps.get(seen)) and step.settled else self.order

    def _add_origin(self, origin: e.Origin) -> None:
        if origin not in (known := self.origins.setdefault(origin.name, [])):
            known.append(origin)

    def _park(self, event: e.RunParked) -> None:
        only_waits = event.status in (e.Status.SUSPENDED, e.Status.IN_DOUBT) and event.error is None
        for step in self._started_since_park.values():
            step.was_parked = step.attempts[-1].was_parked = only_waits and step.status == "running"
        self._started_since_park.clear()
        self._at_risk = event.at_risk

    def _settle(self, step: StepRecord, status: StepStatus, at: int) -> StepRecord:
        step.status, step.wait, step.unsettled, step.consent = status, None, False, None
        step.settled_order, step.ended_at = self.order, at
        self._started_since_park.pop(step.address, None)
        self.doubts.pop(step.address, None)
        if step.attempts:
            step.attempts[-1].ended_at = at
        return step

    def _fail(self, event: e.StepFailed, at: int) -> None:
        step = self._settle(self.steps[event.step], "failed" if event.final else "running", at)
        step.failure = event
        if step.attempts:
            step.attempts[-1].error = event.error
        if not event.final:
            step.attempt += 1
            step.ended_at = None
            self._excuse_steps_after(event)
            for cause in event.causes:
                self._reopen(cause)

    def _excuse_steps_after(self, failure: e.StepFailed) -> None:
        causes = [self.steps[cause] for cause in failure.causes if cause in self.steps]
        first = min((cause.settled_order for cause in causes), default=self.order)
        for step in self.subtree(failure.step) if causes else ():
            step.excused |= step.first_order > first

    def _apply_to_step(self, step: StepRecord, event: Event, at: int) -> None:
        match event:
            case e.StepWoken() | e.SlotGranted() if not step.woken:
                step.woken, step.woken_at = True, at
            case e.StepResolved():
                step.woken, step.woken_at, step.resolution = True, at, event
                if event.verdict == "rerun":
                    step.unsettled = False  # It may yet have to queue for a limit.
                    self.doubts.pop(step.address, None)
            case e.StepRemarked():
                step.remark = event.remark
            case e.PatchDecided():
                step.patches += (event,)
            case e.StepKept():
                step.cause, step.input_digest, step.is_kept = event.cause, event.input_digest, False
            case e.StepWanted():
                step.asked_order = step.settled_order = self.order
            case e.SlotRequested():
                step.registered = True
            case e.StepReleased():
                step.registered = False
            case e.StepProgressed():
                step.progress = event.progress
            case e.ChildLinked():
                step.child, step.has_undo = event.child, event.has_undo
            case e.MessageTaken():
                step.message = event
            case e.MessageReturned():
                step.message = None
            case e.StepAbandoned():
                step.given_up_order, step.given_up_after = self.order, max(0, at - step.started_at)
                self._abandon(step)

    def _abandon(self, step: StepRecord) -> None:
        if not step.settled:
            step.status, step.wait, step.registered = "abandoned", None, False

    def _resume(self, event: e.RunResumed) -> None:
        for step in self.steps.values():
            step.was_parked = False
            if event.how == "adopt":  # Somebody has said that the code which is there now is this run's.
                step.origin = None
        if event.how == "retry":
            self.unwinding = None
        for step in (step for address in event.left_over for step in self.subtree(address)):
            step.excused = step.is_left_over = True
        for step in (step for address in event.repeatable for step in self.subtree(address)):
            step.is_repeatable, step.is_kept = True, False
        for step in filter(None, map(self.steps.get, event.kept)):
            step.is_kept, step.is_confirmed = True, step.is_kept and step.address in self._at_risk
        for address in event.reopened:
            self._reopen(address)
        for address in event.forgotten:
            self.generations[address] = self.generations.get(address, 0) + 1
            self.undos.pop(address, None)
            self._remove(address)
        if event.reopened or event.forgotten or event.how == "adopt":
            self.listings = {each: items for each, items in self.listings.items() if self._enclosed.get(each)}
            self._keep_item_ends(lambda item: item.rpartition(":")[0] in self.listings)
        if event.how == "adopt":
            self.adopted_listings = set(self.listings)
        for address, labels in event.consent.items():
            self.steps[address].consent = labels

    def _keep_item_ends(self, is_kept: Callable[[str], bool]) -> None:
        self.item_ends = {item: ended for item, ended in self.item_ends.items() if is_kept(item)}

    def _reopen_items(self, address: str) -> None:
        for item in items_around(address) if self.item_ends else ():
            self.item_ends.pop(item, None)

    def _reopen(self, address: str) -> None:
        self._reopen_items(address)
        step = self.steps.get(address)
        if step is not None and step.members is not None:
            self._remove(address)
        elif step is not None:
            step.status, step.attempt, step.wait, step.ended_at = "reopened", 1, None, None
            step.completion = step.failure = None

    def _remove(self, address: str) -> None:
        self._reopen_items(address)
        self.steps.pop(address, None)
        self.doubts.pop(address, None)
        while (owner := owner_of(address)) and address not in self.steps and not self._enclosed.get(address):
            self._enclosed.get(owner, {}).pop(address, None)
            address = owner
