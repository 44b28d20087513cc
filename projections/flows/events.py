"""What can happen to a run. All of a run's events are in its one stream.

A step is known by its address: its key, after those of whatever encloses it. `a/b` is step `b` run
by the code of action `a`, and `e:3/b` is step `b` for item 3 of the fan-out `e`.
"""

from enum import StrEnum
from typing import Any, Literal, TypeAlias

from msgspec import Raw, Struct, field

from journal import Event
from projections.flows.json_view import JsonView

NULL = Raw(b"null")

STREAM_PREFIX = "run/"

UNDO_PREFIX = "undo-"
"""Begins the address of every step that a run takes while it unwinds."""

WHOLE_RUN = ""
"""In place of a step's address, for a slot that a run holds itself."""

TIMEOUT, SLEEP = "asyncio.timeout", "asyncio.sleep"
"""The names of the steps that stand for asyncio's timers in an action's code."""

Groups: TypeAlias = tuple[tuple[str, ...], ...]
"""A capability ceiling: every group must hold a pattern that matches."""

Notes: TypeAlias = tuple[tuple[str, str], ...]
"""What fields and defaults the code had, each as a subject and a text, for finding calls after an edit."""

QuestionKind: TypeAlias = Literal["ask", "confirm", "select", "json"]


def stream_of(run: str) -> str:
    """Return the name of a run's stream."""
    return STREAM_PREFIX + run


def run_of(stream: str) -> str:
    """Return the id of the run that a stream belongs to."""
    return stream[len(STREAM_PREFIX) :]


class Status(StrEnum):
    """Where a run stands."""

    PENDING = "pending"
    RUNNING = "running"
    SUSPENDED = "suspended"
    PLAN_CHANGED = "plan_changed"
    IN_DOUBT = "in_doubt"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        """Whether nothing more will happen, short of a retry."""
        return self in (Status.COMPLETED, Status.FAILED, Status.CANCELLED)


class Typed(Struct, frozen=True, array_like=True):
    """A value whose type nobody declared, with the name of its class unless it is plain JSON."""

    data: Raw
    kind: str = ""


class Detail(Struct, frozen=True, omit_defaults=True):
    """What plain JSON has left out of the part of a value that `steps` lead to."""

    steps: tuple[str | int, ...]
    zone: str | None = None
    fold: int = 0
    unset: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """The name of a record's class, and then those of its bases."""
    given: tuple[str, ...] = ()
    """The fields that were set, of a model whose JSON may not show them all."""


class ErrorRecord(JsonView, Struct, frozen=True, omit_defaults=True):
    """An exception as data, with secrets masked. It can be shown without its class and rebuilt with it."""

    json_fields = ("name", "message", "fault")

    lineage: tuple[str, ...]
    """Its class and bases, nearest first, each as `module:qualified.name`."""
    message: str
    args: tuple[Typed, ...] = ()
    attributes: dict[str, Typed] = {}
    dropped: dict[str, str] = {}
    """Attributes that could not be stored, each with the reason."""
    notes: tuple[str, ...] = ()
    cause: "ErrorRecord | None" = None
    context: "ErrorRecord | None" = None
    members: "tuple[ErrorRecord, ...]" = ()
    traceback: str = ""
    fault: str = ""
    declared: bool = False
    """Whether it is in the `raises=` of the last action or flow that it left, of those that have one."""

    @property
    def name(self) -> str:
        """The bare name of its class."""
        return self.lineage[0].rpartition(":")[2].rpartition(".")[2]

    def __str__(self) -> str:
        # A dataclass that was made with keywords has no message.
        fields = (
            f"{name}={bytes(value.data)[:100].decode(errors='ignore')}"
            for name, value in self.attributes.items()
        )
        said = self.message or ", ".join(fields)
        return f"{self.name}: {said}" if said else self.name


class OutlineNode(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One node of a plan, as much as it takes to draw it or retry it without its code."""

    kind: str
    after: tuple[int, ...] = ()
    """The nodes that it reads or waits for, by index."""
    key: str = ""
    """Empty unless the node leaves records."""
    name: str = ""
    inside: int | None = None
    """For a node that runs once per item, the index of its fan-out's `item` node."""
    match: str = ""
    """What finds it again in a changed plan. Where there is no `key`, its digest follows a space."""


class Origin(Struct, frozen=True, array_like=True, gc=False):
    """Where an action or a flow was declared, if its name is only that of its function."""

    name: str
    module: str
    function: str
    file: str
    host: str
    """A digest of the machine's name."""
    text: str
    """A digest of the file."""
    code: str
    """For a function of a script, a digest of what it says."""
    captured: tuple[tuple[str, str], ...]
    """A digest of each value that it had captured, by name."""


class StoredCall(Struct, frozen=True, array_like=True):
    """A call of an action or a flow, by name, to be made later."""

    name: str
    input: Raw
    ceiling: Groups = ()
    origin: Origin | None = None


class Quota(Struct, frozen=True, array_like=True, gc=False):
    """A limit as it applies to one call. One with a `period`, in milliseconds, is a rate."""

    name: str
    capacity: int
    key: str = ""
    period: int = 0


class ResultType(Struct, frozen=True, array_like=True):
    """What a step returns, for a person who has to give its result and lacks its code."""

    name: str
    form: dict[str, Any]


class _Fact(Event, omit_defaults=True, gc=False):
    """The base of these events.

    Plain data can be in no cycle, so the garbage collector does not track them.
    """

    __size_limit__ = None  # The values in them were measured as they were encoded.


# A run's life


class RunStarted(_Fact, tag="flow.started"):
    flow: str
    input: Raw
    input_digest: str
    ceiling: Groups = ()
    pool: str = ""
    parent: str | None = None
    deadline: int | None = None
    max_rounds: int | None = None
    priority: int = 0
    limits: tuple[Quota, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    notes: Notes = ()
    """The fields and defaults of its input's types."""
    variables: dict[str, Raw] = field(default_factory=dict)
    """The propagated context variables that were set, by name."""
    headers: dict[str, str] = field(default_factory=dict)
    """What instrumentation has attached, such as a trace's context. No worker needs to understand it."""
    fair_key: str = ""
    """Identifies the keyed limit that the run is expected to wait for."""
    place: int = 0
    """If earlier runs of that key still wait for their first worker, the position at which it lines up."""


class RunLabelled(_Fact, tag="flow.labelled"):
    """Whoever joined the run, or one that started it, gave labels that it lacked."""

    labels: dict[str, str]


class RunPlanned(_Fact, tag="flow.planned"):
    """The plan that this round must follow, until another is adopted."""

    digest: str
    outline: tuple[OutlineNode, ...]
    origins: tuple[Origin, ...] | None = None
    """Where all that the flow calls was declared, including the factories' products that its code names."""
    origin: Origin | None = None
    """Where the flow itself was declared. It is set when the plan is adopted."""
    notes: Notes = ()


class RunClaimed(_Fact, tag="flow.claimed"):
    worker: str
    epoch: int


class RunParked(_Fact, tag="flow.parked"):
    """The run has no owner. With the status `pending`, it was only released."""

    status: Status
    reason: str
    until: int | None = None
    detail: str = ""
    steps: tuple[str, ...] = ()
    """The steps to blame: the one that failed, or those whose records no longer fit."""
    error: ErrorRecord | None = None
    source: str = ""
    """If the plan has changed, the file that declares the flow for the worker that found so."""
    unclaimed: tuple[str, ...] = ()
    """The steps that an action's code has not asked for again."""
    at_risk: tuple[str, ...] = ()
    """Those of them in whose place it asks for a step of the same name."""


class RunResumed(_Fact, tag="flow.resumed"):
    """Someone asked for the run to be driven again: by `resume`, `retry` or `adopt`."""

    how: Literal["resume", "retry", "adopt", "check"]
    reopened: tuple[str, ...] = ()
    """Steps that go on under their old identity, keeping what they had run."""
    forgotten: tuple[str, ...] = ()
    """Steps that start afresh if they are asked for again."""
    deadline: int | None = None
    left_over: tuple[str, ...] = ()
    """Steps that an action's code need not ask for again, and that keep their records in case it does."""
    repeatable: tuple[str, ...] = ()
    """Those of them whose action may run again, though it is irreversible."""
    kept: tuple[str, ...] = ()
    """Steps whose results stand for the call that has taken their place, whatever its input."""
    by: str = ""
    from_step: str = ""
    """The label of the step that a retry was asked to begin with."""
    repeats: tuple[str, ...] = ()
    """The labels, less their numbers, of the irreversible steps that may be done again."""
    consent: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By the address of a step that retries its child, all that the child may repeat, by label."""


class RoundStarted(_Fact, tag="flow.round"):
    flow: str
    input: Raw
    round: int
    ceiling: Groups = ()
    origin: Origin | None = None
    variables: dict[str, Raw] = field(default_factory=dict)


class ChildLinked(_Fact, tag="flow.linked"):
    child: str
    awaited: bool
    step: str = ""
    has_undo: bool = False
    """Whether the parent may arm an undo once the child has succeeded."""


class CancelRequested(_Fact, tag="flow.cancel_requested"):
    by: str = ""


class UndoArmed(_Fact, tag="flow.undo_armed"):
    step: str
    calls: tuple[StoredCall, ...]
    covers: tuple[str, ...]
    variables: dict[str, Raw] = field(default_factory=dict)
    """The propagated context variables, as they were where it was armed."""


class RunUnwinding(_Fact, tag="flow.unwinding"):
    """The run will fail with `error`, or else end as cancelled, once its undos have run."""

    error: ErrorRecord | None = None
    step: str = ""


class RunCompleted(_Fact, tag="flow.completed"):
    value: Raw
    failed_items: int = 0
    """How many items of its last round's fan-outs had failed."""


class RunFailed(_Fact, tag="flow.failed"):
    error: ErrorRecord
    step: str = ""


class RunCancelled(_Fact, tag="flow.cancelled"):
    pass


ENDINGS = (RunCompleted, RunFailed, RunCancelled)


# Steps


class StepStarted(_Fact, tag="flow.step.started"):
    step: str
    name: str
    digest: str = ""
    """No longer written, since it depended on the order within dicts and sets."""
    preview: str = ""
    attempt: int = 1
    tier: str = "sealed"
    idempotency_key: str | None = None
    snapshot: str | None = None
    began_at: int | None = None
    """When its code began, if that was before this event was committed."""
    input_digest: str = ""
    notes: Notes = ()
    """The notes on fields and defaults that the round has not recorded yet."""
    cause: str = ""
    """In an action's code, what tells this call from the equal ones of other tasks."""
    seen: str | None = None
    """In concurrent code, the last step whose outcome the code had got when it asked, if any."""
    built_in: bool = False
    origin: Origin | None = None
    """Left out if it is the only one that the round has recorded for this name."""
    commits_outside: bool = False
    """Whether it commits a record of its result in another database, where that can be looked up."""


class StepProgressed(_Fact, tag="flow.step.progressed"):
    step: str
    progress: Raw


class StepWaiting(_Fact, tag="flow.step.waiting"):
    step: str
    name: str
    reason: str
    until: int | None = None
    topic: str | None = None
    detail: str = ""
    returns: ResultType | None = None
    """For a step in doubt, the type of the result that a person may give it."""


class StepWoken(_Fact, tag="flow.step.woken"):
    step: str


class StepCompleted(_Fact, tag="flow.step.completed"):
    step: str
    value: Raw
    cached: bool = False
    changed: tuple[str, ...] = ()
    """For a compensable step, the files that differ from its snapshot."""
    deviations: tuple[str, ...] = ()
    entry: str = ""
    """The stream of the cache entry that it used or offered."""


class StepFailed(_Fact, tag="flow.step.failed"):
    step: str
    error: ErrorRecord
    final: bool = True
    collected: bool = False
    """Whether a fan-out takes the error as a result."""
    causes: tuple[str, ...] = ()
    """Its own steps whose failure it did not get past, and which its next attempt runs again."""
    returns: ResultType | None = None
    """For an undo, which may be settled by hand."""


class StepReleased(_Fact, tag="flow.step.released"):
    """The step no longer waits on its topic, or holds its slot."""

    step: str


class StepAbandoned(_Fact, tag="flow.step.abandoned"):
    step: str


class StepWanted(_Fact, tag="flow.step.wanted"):
    """A step that settled for code that had given it up is handed to that code after all."""

    step: str


class PatchDecided(_Fact, tag="flow.patch.decided"):
    """What `patched(name)` gives to the code of a step."""

    step: str
    name: str
    is_patched: bool


class StepRemarked(_Fact, tag="flow.step.remarked"):
    """What the code that awaited a step left with `ClosureCall.leave_remark`."""

    step: str
    remark: Raw


class StepKept(_Fact, tag="flow.step.kept"):
    """A step that was kept has been found to stand for a call in an action's code, and is now that call's."""

    step: str
    cause: str
    input_digest: str


class ValueFilled(_Fact, tag="flow.value.filled"):
    """A recorded value as it was first read after its type had gained something with a default."""

    place: str
    """The address of a step, the prefix of an undo's addresses, or nothing for the round's input."""
    digest: str
    """The digest of the recorded JSON that `value` replaces."""
    value: Raw
    notes: Notes = ()


class StepResolved(_Fact, tag="flow.step.resolved"):
    """A person has settled a step that was in doubt."""

    step: str
    verdict: Literal["completed", "failed", "rerun"]
    value: Typed | None = None
    error: ErrorRecord | None = None
    by: str = ""
    details: tuple[Detail, ...] = ()


class JoinDecided(_Fact, tag="flow.join.decided"):
    step: str
    name: str
    members: tuple[int, ...]


class ItemsListed(_Fact, tag="flow.items.listed"):
    """A digest of each item of a fan-out, at the number in its steps' addresses. An empty one is a gap."""

    each: str
    items: tuple[str, ...]
    cause: str = ""
    last: str = ""
    """The key of the step whose result is each item's, if there is one."""


class ItemEnded(_Fact, tag="flow.item.ended"):
    """How an item of a fan-out ended. One that completes with its listing's `last` step has no such event."""

    item: str
    failed_step: str = ""
    error: ErrorRecord | None = None
    """If it failed, and not with a step's error."""

    @property
    def has_failed(self) -> bool:
        return bool(self.failed_step or self.error)


class SlotRequested(_Fact, tag="flow.slot.requested"):
    step: str
    limit: str
    capacity: int
    key: str = ""
    period: int = 0
    priority: int = 0


class SlotGranted(_Fact, tag="flow.slot.granted"):
    step: str


class SlotDelayed(_Fact, tag="flow.slot.delayed"):
    """The step is first in line for a rate that is used up."""

    step: str
    until: int


class SlotSpent(_Fact, tag="flow.slot.spent"):
    """The step has started, so its slot of a rate is counted among the recent starts."""

    step: str


# Signals, messages and questions


class Signalled(_Fact, tag="flow.signalled"):
    name: str
    value: Typed | None = None
    error: ErrorRecord | None = None
    details: tuple[Detail, ...] = ()


class SignalRefused(_Fact, tag="flow.signal_refused"):
    """The signal did not fit the type that was waited for, so another may take its place."""

    name: str
    reason: str


class MessageSent(_Fact, tag="flow.message.sent"):
    name: str
    value: Typed
    key: str | None = None
    details: tuple[Detail, ...] = ()


class MessageTaken(_Fact, tag="flow.message.taken"):
    name: str
    sent: int
    """The stream version of the message."""
    step: str = ""
    refused: str = ""


class MessageReturned(_Fact, tag="flow.message.returned"):
    """The step that took a message lost its race before anything read it."""

    name: str
    sent: int
    step: str


class QuestionAsked(_Fact, tag="flow.question.asked"):
    question: str
    kind: QuestionKind
    prompt: str
    max_attempts: int
    name: str | None = None
    context: Raw = NULL
    options: tuple[str, ...] | None = None
    schema: dict[str, Any] | None = None
    deadline: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    form: dict[str, Any] | None = None
    """If its type has rules that `schema` cannot state: the schema again, with formats and defaults."""


class QuestionAnswered(_Fact, tag="flow.question.answered"):
    question: str
    value: Raw
    by: str = ""
    via: str = ""
    details: tuple[Detail, ...] = ()


class AnswerRejected(_Fact, tag="flow.question.rejected"):
    question: str
    attempt: int
    value: Raw
    reason: str
    by: str = ""
    via: str = ""


class QuestionClosed(_Fact, tag="flow.question.closed"):
    question: str
    reason: Literal["timeout", "rejected"]


# What steps write for readers, which a replay has no need of and so has streams of its own


DECLARED = "$"
"""The `kind` of an item whose writer declared its type, and that is stored as a result is."""


class StreamValue(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An item of a stream, stored as a message is."""

    data: Raw
    kind: str = ""
    details: tuple[Detail, ...] = ()


class StreamWritten(_Fact, tag="flow.stream.written"):
    """Items that one attempt of a step wrote. `through` is the offset of the last."""

    name: str
    step: str
    attempt: int
    through: int
    items: Raw
    """An array of `StreamValue`, left undecoded until a reader wants them."""
    restarts: bool = False


class StreamMarked(_Fact, tag="flow.stream.marked"):
    """A step's latest attempt in a stream. For plain code, also what a replay with this `key` will repeat."""

    attempt: int
    key: str = ""
    count: int = 0
    digest: str = ""


# The cache, whose entries outlive runs and so have streams of their own


def cache_stream(key: str, run: str | None = None) -> str:
    """Return the stream of a cache entry that is shared, or that one run keeps to itself."""
    return f"cache/{key}" if run is None else f"run-cache/{run}/{key}"


def owner_of_cache(stream: str) -> str | None:
    """Return the run that keeps a cache entry to itself, unless it is shared."""
    return stream.partition("/")[2].rpartition("/")[0] or None


class ResultCached(_Fact, tag="flow.cached"):
    action: str
    value: Raw
    evidence: Raw = NULL
    code: str = ""
    """A digest of the code that gave the result, and of whose that is."""
    made_at: int | None = None
    """When the result was first recorded, if that was before this event."""
    run: str = ""
    """The run that recorded it."""


# Schedules, each in the stream `schedule/<name>`


class ScheduleAdvanced(_Fact, tag="flow.schedule.advanced"):
    """Every time of the schedule up to `through` has had its run, or has been passed over."""

    cron: str
    tz: str
    through: int


Overlap: TypeAlias = Literal["allow", "skip", "queue", "cancel"]
Missed: TypeAlias = Literal["latest", "all", "skip"]
QueuedBy: TypeAlias = Literal["clock", "trigger", "backfill"]
SkipReason: TypeAlias = Literal["missed", "overlap", "error"]


class ScheduleDeclared(_Fact, tag="flow.schedule.declared"):
    """What the last worker to be given the schedule said of it. Every worker follows this."""

    flow: str
    overlap: Overlap
    missed: Missed


class ScheduleQueued(_Fact, tag="flow.schedule.queued"):
    """These times wait for their runs, whose ids are the keys."""

    times: dict[str, int]
    by: QueuedBy
    concurrency: int | None = None
    """How many runs of backfills may be open at once, from now on."""
    asked_by: str = ""
    """The name of whoever triggered it."""


class ScheduleFired(_Fact, tag="flow.schedule.fired"):
    run: str


class ScheduleSkipped(_Fact, tag="flow.schedule.skipped"):
    """`count` times, from `first` to `last`, get no run."""

    first: int
    last: int
    count: int
    reason: SkipReason
    detail: str = ""
    queued: tuple[str, ...] = ()
    """The ids of those that were waiting."""


class SchedulePaused(_Fact, tag="flow.schedule.paused"):
    by: str = ""


class ScheduleResumed(_Fact, tag="flow.schedule.resumed"):
    by: str = ""


class BackfillCancelled(_Fact, tag="flow.schedule.backfill_cancelled"):
    """The times of backfills that were still waiting get no run."""

    by: str = ""
