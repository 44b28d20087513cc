"""Reading one round of a run from one snapshot. This is the part of a run's page that can be slow."""

from datetime import tzinfo
from itertools import islice
from typing import NamedTuple

from msgspec import Raw

from flowkit.runs import views
from flowkit.runs.interventions import AuditedHistory
from flowkit.runs.lookup import existing
from flowkit.runs.stuck import is_stuck
from journal import Journal, Record, Transaction
from journal_tools.ui import picture, questions, timeline
from journal_tools.ui.visits import BadRequest
from projections import square as facts
from projections.flows import ErrorRecord, History, Labels, Run, Status, StepRecord, runs
from projections.flows import events as e
from projections.flows.questions import Asked
from projections.square.events import STREAM
from square.flows import activities_of

FEW = 10

_SPEAKING_STEPS = ("say", "ask_in_square", "task_in_square")
_COMMANDS_WITHOUT_A_FORM = ("worker", "adopt", "signal", "send")


class RunSummary(NamedTuple):
    """How a run has ended or why it waits, and what a person can do about it."""

    why: str
    commands: list[views.WayOut]
    stuck_descendants: list[str]
    result: Raw | None
    error: ErrorRecord | None
    failed_step: str
    """The address of the innermost step that raised that error, if one did."""
    doubts: list[StepRecord]
    """The steps that a person may settle."""
    may_resume: bool
    has_lost_worker: bool


class Round(NamedTuple):
    """One round of a run. What it says of the run as a whole is the same in each."""

    run: Run
    history: AuditedHistory
    labels: Labels
    rows: timeline.Rows
    picture: picture.Picture | None
    ended_at: int | None
    activities: dict[str, int]
    answered: list[questions.Answered]
    open_questions: list[Asked]
    summary: RunSummary


def read(tx: Transaction, id: str, number: int | None, journal: Journal, zone: tzinfo) -> Round:
    """Read a round of a run, or its latest. Times within its sentences are in `zone`."""
    run = existing(tx, id)
    first, following = _bounds(tx, run, run.round if number is None else number)
    after, through = first.position, following.position if following else None
    history = AuditedHistory.read(tx, run, round_version=first.version)
    summary = _summary(tx, run, History() if following else history, journal, zone)
    has_ended = following is not None or run.status.ended
    labels = Labels(history)
    rows = timeline.Rows(history, has_ended=has_ended, has_lost_worker=summary.has_lost_worker)
    ending = "completed" if following else run.status.value if run.status.ended else "unreached"
    speaks = any(step.name in _SPEAKING_STEPS for step in history.steps.values())
    answers = tx.events(stream=first.stream, after=after, through=through, types=[e.QuestionAnswered])
    return Round(
        run=run,
        history=history,
        labels=labels,
        rows=rows,
        picture=picture.draw(history, labels, rows.within[""], ending),
        ended_at=following.at if following else run.updated_at if run.status.ended else None,
        activities=activities_of(tx, id, after=after, through=through) if speaks else {},
        answered=questions.accepted_answers(tx, reversed(list(answers)[-questions.PAGE_SIZE :])),
        open_questions=[] if run.status.ended else questions.open_questions(tx, run=id, limit=FEW + 1),
        summary=summary,
    )


def of_activity(tx: Transaction, run: Run, index: int) -> int | None:
    """Return the round in which a run made an activity, unless that is its latest."""
    head = facts.activity_head(tx, index)
    said = tx.event(STREAM, head.version) if head else None
    if said is None or said.position > _bounds(tx, run, run.round)[0].position:
        return None
    return len(list(tx.events(stream=e.stream_of(run.id), through=said.position, types=[e.RoundStarted])))


def _bounds(tx: Transaction, run: Run, number: int) -> tuple[Record, Record | None]:
    """Return the event that began a round, and the one that began the next."""
    stream = e.stream_of(run.id)
    if number > run.round:
        raise BadRequest(f"this run has no round {number}: its last is {run.round}", 404)
    if number == run.round:
        latest = tx.event(stream, run.round_version)
        assert latest is not None
        return latest, None
    first, following = islice(
        tx.events(stream=stream, types=[e.RunStarted, e.RoundStarted]), number, number + 2
    )
    return first, following


def _summary(tx: Transaction, run: Run, history: History, journal: Journal, zone: tzinfo) -> RunSummary:
    outcome, steps = runs.outcome(tx, run), history.steps.values()
    error = outcome.error if isinstance(outcome, e.RunFailed | e.RunParked) else None
    undos = outcome.steps if isinstance(outcome, e.RunParked) and run.reason == "undo_failed" else ()
    ways = [] if run.status.ended else views.ways_out(tx, run, journal.location, has_died=journal.has_died)
    is_parked = any(step.wait and step.name == "park" for step in steps)
    doubts = [step for step in steps if step.is_in_doubt or step.address in undos]
    return RunSummary(
        why=views.why_waiting(tx, run, zone=zone, has_died=journal.has_died),
        commands=[way for way in ways if way.argv[1] in _COMMANDS_WITHOUT_A_FORM][:FEW],
        stuck_descendants=[each.id for each in islice(views.stuck_runs(tx, run), FEW) if each.id != run.id],
        result=outcome.value if isinstance(outcome, e.RunCompleted) else None,
        error=error,
        failed_step=_failed_step(history, outcome) if error else "",
        doubts=doubts[:FEW],
        may_resume=is_parked or (run.status is Status.SUSPENDED and is_stuck(run)),
        has_lost_worker=views.has_lost_worker(tx, run, journal.has_died),
    )


def _failed_step(history: History, outcome: object) -> str:
    blamed = outcome.steps if isinstance(outcome, e.RunParked) else ()
    blamed = (outcome.step,) if isinstance(outcome, e.RunFailed) else blamed
    address = ""
    while blamed and (step := history.steps.get(blamed[0])):
        address, blamed = step.address, step.failure.causes if step.failure else ()
    return address
