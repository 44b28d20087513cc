"""A run as it is shown to people. None of this needs the run's code."""

import shlex
from collections.abc import Callable, Iterator
from datetime import tzinfo
from itertools import islice
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from flowkit.runs import questions
from flowkit.runs.lookup import existing
from flowkit.runs.stats import WORKERS
from flowkit.runs.stuck import is_stuck
from flowkit.runs.topics import message_topic, resume_topic, signal_topic
from journal import Transaction
from journal.common.terminal import timestamp
from projections.flows import ErrorRecord, History, Labels, Run, Status, StepRecord, links, runs, slots
from projections.flows.events import WHOLE_RUN, RunParked
from projections.flows.history import Attempt, StepStatus
from projections.flows.json_view import JsonView

T = TypeVar("T")

HasDied: TypeAlias = Callable[[str], bool] | None
"""`Journal.has_died`, by which a death on this machine shows before its lease has run out."""

_MOST_SHOWN = 5


class Outcome(JsonView, msgspec.Struct, Generic[T], frozen=True):
    """How a run has ended, or why it is parked."""

    status: Status
    value: T | None = None
    error: Exception | None = None
    reason: str = ""
    detail: str = ""
    until: int | None = None


class Wait(JsonView, msgspec.Struct, frozen=True):
    """What a step waits for: a time, or that its topic is woken."""

    reason: str
    until: int | None
    topic: str | None
    detail: str


class StepView(JsonView, msgspec.Struct, frozen=True):
    """One step of a run."""

    json_fields = (
        *("name", "action", "status", "started_at", "ended_at", "attempts"),
        *("value", "cached", "error", "wait", "progress"),
    )

    name: str
    """Its label, such as `fetch#2` or `agent/think`, by which `retry` and `settle` take it."""
    record: StepRecord
    is_waiting: bool = False
    """Whether it waits, or is an action whose code awaits only steps that do."""

    @property
    def action(self) -> str:
        """The name of the action, the flow or the wait that it calls."""
        return self.record.name

    @property
    def status(self) -> StepStatus:
        """`running`, `waiting`, `completed`, `failed`, `abandoned`, or after a retry `reopened`."""
        return "waiting" if self.is_waiting else self.record.status

    @property
    def started_at(self) -> int:
        """When its first attempt began, or its wait."""
        return self.record.started_at

    @property
    def ended_at(self) -> int | None:
        """When it completed, or failed for good."""
        return self.record.ended_at

    @property
    def attempts(self) -> list[Attempt]:
        """Each start of its code, oldest first. To take it up again after a wait is none."""
        return attempts_of(self.record)

    @property
    def value(self) -> Any:
        """Its result, as plain JSON data."""
        return msgspec.json.decode(self.record.completion.value) if self.record.completion else None

    @property
    def cached(self) -> bool:
        """Whether its result came from the cache."""
        return self.record.completion is not None and self.record.completion.cached

    @property
    def error(self) -> ErrorRecord | None:
        """Its latest failure, unless it has succeeded since."""
        return self.record.failure.error if self.record.failure and self.status != "completed" else None

    @property
    def wait(self) -> Wait | None:
        """What it is waiting for."""
        wait = self.record.wait
        return None if wait is None else Wait(wait.reason, wait.until, wait.topic, wait.detail)

    @property
    def progress(self) -> Any:
        """What it last gave to `step().emit`, as plain JSON data."""
        return msgspec.json.decode(self.record.progress)

    def __repr__(self) -> str:
        return f"<step {self.name}: {self.status}>"


def steps_of(history: History) -> list[StepView]:
    labels = Labels(history)
    shown = (record for record in history.steps.values() if record.wait or not record.is_timer)
    return [StepView(labels[each.address], each, history.status_of(each) == "waiting") for each in shown]


def attempts_of(step: StepRecord) -> list[Attempt]:
    """Return a step's attempts, each from when it began, however often it was parked on the way."""
    attempts: list[Attempt] = []
    for start in step.attempts:
        is_resumed = attempts and attempts[-1].was_parked
        attempts.append(replace(start, started_at=attempts.pop().started_at) if is_resumed else start)
    return attempts


class WayOut(NamedTuple):
    """A command that moves a run on, and when it is the right one."""

    purpose: str
    argv: list[str]

    @classmethod
    def of(cls, purpose: str, name: str, arguments: list[str], options: list[str], journal: str) -> Self:
        """Put a subcommand's words in an order in which no argument can be taken for an option."""
        options = [*options, "--journal", journal] if journal else options
        dashed = any(argument.startswith("-") for argument in arguments)
        words = [*options, "--", *arguments] if dashed else [*arguments, *options]
        return cls(purpose, ["flowkit", name, *words])

    @property
    def command(self) -> str:
        """The command as a shell takes it."""
        return shlex.join(self.argv)


def stuck_runs(tx: Transaction, run: Run) -> Iterator[Run]:
    """Yield what only a person can get going: the run itself, or else the descendants that it awaits."""
    return filter(is_stuck, awaited_runs(tx, run))


def awaited_runs(tx: Transaction, run: Run) -> Iterator[Run]:
    """Yield a run, and then the descendants that it awaits, but none beneath one that is stuck."""
    pending, seen = [run.id], {run.id}
    for id in pending:
        yield (member := run if id == run.id else existing(tx, id))
        if not (is_stuck(member) or member.status.ended):
            unseen = [child for child in links.unfinished_children(tx, id) if child not in seen]
            seen.update(unseen)
            pending += unseen


def has_lost_worker(tx: Transaction, run: Run, has_died: HasDied = None) -> bool:
    """Return whether a run counts as running only because no other worker has come to take it over."""
    if run.owner is None:
        return False
    leases = tx.leases(WORKERS)
    lease = leases.get(run.owner)
    return lease is None or lease.expires_at <= leases.now or bool(has_died and has_died(lease.note))


def why_waiting(tx: Transaction, run: Run, *, zone: tzinfo | None = None, has_died: HasDied = None) -> str:
    """Say in plain words why a run is not moving. For one that runs or has ended, say nothing."""
    if has_lost_worker(tx, run, has_died):
        return _why_lost(run)
    if run.status.ended or run.status is Status.RUNNING:
        return ""
    for slot in slots.asked_by(tx, run.id, WHOLE_RUN):
        if not (slot.is_held or runs.is_due(run.due_at, tx)):
            return _why_in_line(tx, slot.line)
    if run.status is Status.PENDING:
        pool = f" of the pool {run.pool!r}" if run.pool else ""
        return f"it waits for a worker{pool} that knows {run.round_flow}"
    if stuck := next(stuck_runs(tx, run), None):
        why = _why_stuck(tx, stuck)
        return why if stuck.id == run.id else f"it waits for run {stuck.id!r}, which is stuck: {why}"
    if lost := next((each for each in awaited_runs(tx, run) if has_lost_worker(tx, each, has_died)), None):
        return f"it waits for run {lost.id!r}, and {_why_lost(lost)}"
    waits = [f"{step.name} {describe_wait(step.wait, zone)}" for step in _steps(tx, run) if step.wait]
    if len(waits) > _MOST_SHOWN:
        waits[_MOST_SHOWN:] = [f"{len(waits) - _MOST_SHOWN:,} more steps wait"]
    overdue = run.due_at is not None and run.due_at <= tx.now
    return "; ".join(waits) + (
        f"; it is due, and needs a worker that knows {run.round_flow}" if overdue else ""
    )


def describe_wait(wait: Wait, zone: tzinfo | None = None) -> str:
    """Say what a step waits for, in words that follow its name."""
    until = "" if wait.until is None else f" until {timestamp(wait.until, zone).partition('.')[0]}"
    key = f" for {wait.detail!r}" if wait.detail else ""
    if _is_park(wait):
        return f"is parked until someone resumes it: {wait.reason}"
    phrases = {
        "timer": f"sleeps{until}",
        "backoff": f"backs off{until}, after {wait.detail}",
        "question": f"waits{until} for an answer to: {wait.detail}",
        "signal": f"waits{until} for the signal {wait.detail}",
        "message": f"waits{until} for a message named {wait.detail}",
        "child": f"waits for run {wait.detail!r}",
        "concurrency": f"waits for a free slot of its concurrency limit{key}",
        "rate": f"is held by its rate limit{key}{until}",
        "in_doubt": f"is irreversible, and in doubt: {wait.detail}",
    }
    return phrases.get(wait.reason, f"waits{until}: {' '.join(filter(None, (wait.reason, wait.detail)))}")


def ways_out(
    tx: Transaction, run: Run, journal: str = "", *, code: str = "", has_died: HasDied = None
) -> list[WayOut]:
    """Return the commands that would move a run on, or the descendants that it awaits.

    `journal` is a location to name in them, and `code` a target that holds the run's flow. A word in
    capitals stands for what only the reader can know.
    """
    stuck = list(stuck_runs(tx, run))
    members = stuck or islice(awaited_runs(tx, run), 1 + _MOST_SHOWN)
    ways = [
        WayOut.of(*remedy, journal) for member in members for remedy in _remedies(tx, member, code, has_died)
    ]
    if run.status is Status.SUSPENDED and not stuck:
        for question in questions.listed(tx, run=run.id, limit=_MOST_SHOWN):
            ways.append(WayOut.of("to answer", "answer", [question.token, "ANSWER"], [], journal))
    return list({way.command: way for way in ways}.values())


def is_resumable(tx: Transaction, run: Run) -> bool:
    """Return whether resuming a run would move it on."""
    return any(command == "resume" for _, command, _, _ in _remedies(tx, run, ""))


def stuck_message(tx: Transaction, run: Run, journal: str) -> str:
    """Say why a run is stuck, and each command that gets it going."""
    ways = [f"\n  {way.purpose}: {way.command}" for way in ways_out(tx, run, journal)]
    if ways and journal == ":memory:":
        ways.append("\n  no command can reach a journal in memory: call the handle's method of that name")
    return f"run {run.id!r} is stuck: {why_waiting(tx, run)}{''.join(ways)}"


def _remedies(
    tx: Transaction, run: Run, code: str, has_died: HasDied = None
) -> Iterator[tuple[str, str, list[str], list[str]]]:
    """Yield the purpose, subcommand, arguments and options of each command that suits one run."""
    id, parked = run.id, runs.outcome(tx, run) if not run.status.ended else None
    if run.status is Status.PLAN_CHANGED:
        source = parked.source if isinstance(parked, RunParked) else ""
        yield "to go on under the new code", "adopt", [code or source or "TARGET", id], []
    elif run.status is Status.FAILED:
        yield "to run again what failed", "retry", [id], []
    elif run.status is Status.IN_DOUBT:
        for step in _steps(tx, run):
            if step.record.is_in_doubt:
                yield f"if {step.name} had no effect", "settle", [id, step.name], ["--rerun"]
                yield "if it succeeded", "settle", [id, step.name], ["--value", "JSON"]
                yield "if it failed", "settle", [id, step.name], ["--error", "MESSAGE"]
    elif is_stuck(run):
        yield "once the cause is mended", "resume", [id], []
        if isinstance(parked, RunParked) and parked.reason == "undo_failed":
            for step in _steps(tx, run):
                if step.record.address in parked.steps:
                    yield "if you have undone it by hand", "settle", [id, step.name], ["--value", "JSON"]
    elif run.status is Status.PENDING or runs.is_due(run.due_at, tx) or has_lost_worker(tx, run, has_died):
        yield (
            "if no worker is running",
            "worker",
            [code or "TARGET"],
            ["--pool", run.pool] if run.pool else [],
        )
    if run.status is Status.SUSPENDED and not is_stuck(run):
        for step in _steps(tx, run):
            if step.wait and (remedy := remedy_for(id, step.wait)):
                yield remedy


def remedy_for(id: str, wait: Wait) -> tuple[str, str, list[str], list[str]] | None:
    """Return the purpose, subcommand, arguments and options of the command that ends a wait, if one does."""
    if _is_park(wait):
        return "to let it go on", "resume", [id], []
    for what, name, prefix in (
        ("signal", "signal", signal_topic(id, "")),
        ("message", "send", message_topic(id, "")),
    ):
        if wait.topic and wait.topic.startswith(prefix):
            return f"to give the {what}", name, [id, wait.topic.removeprefix(prefix), "JSON"], []
    return None


def _why_lost(run: Run) -> str:
    pool = f" and serves the pool {run.pool!r}" if run.pool else ""
    return (
        f"its worker {run.owner} is gone, or has stopped answering. "
        f"Another that knows {run.round_flow}{pool} will take the run over"
    )


def _why_in_line(tx: Transaction, line: slots.Line) -> str:
    if line.is_rate:
        return f"it is held by {line}"
    holders = [f"{id!r} ({existing(tx, id).status})" for id in slots.holders(tx, line, _MOST_SHOWN)]
    return f"it waits for a free slot of {line}, whose holders include {', '.join(holders)}"


def _why_stuck(tx: Transaction, run: Run) -> str:
    parked = runs.outcome(tx, run)
    assert isinstance(parked, RunParked)
    if run.status is Status.PLAN_CHANGED or parked.reason == "crash_loop":
        return parked.detail
    steps = _steps(tx, run)
    if run.status is Status.IN_DOUBT:
        doubts = (step for step in steps if step.record.is_in_doubt)
        return "; ".join(f"{step.name} {describe_wait(step.wait)}" for step in doubts if step.wait)
    failed_step = next((step.name for step in steps if step.record.address in parked.steps), "it")
    what = {"undo_failed": f"the undo {failed_step}", "engine_error": "the engine"}.get(
        parked.reason, failed_step
    )
    return f"{what} failed with {parked.detail}"


def _is_park(wait: Wait) -> bool:
    return wait.topic is not None and wait.topic.startswith(resume_topic(""))


def _steps(tx: Transaction, run: Run) -> list[StepView]:
    return steps_of(History.read(tx, run))
