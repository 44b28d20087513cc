"""The list of runs, and the page of one."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from flowkit.runs import views
from journal import Transaction
from journal_tools.ui import picture, questions, timeline
from journal_tools.ui.origins import activities_of
from journal_tools.ui.visits import Mistake, Page, Visit
from projections.flows import History, Labels, Run, Status, StepRecord, links, runs
from projections.flows import events as e

T = TypeVar("T")

PAGE_SIZE = 50
_FEW = 10


class Slice(NamedTuple, Generic[T]):
    """One page of a list, which begins at the item numbered `start`."""

    items: Sequence[T]
    start: int
    total: int
    size: int


class Round(NamedTuple):
    number: int
    flow: str
    version: int
    at: int


def index(visit: Visit) -> Page:
    """List runs, newest first."""
    flow, status = visit.text("flow"), visit.text("status")
    if status and status not in tuple(Status):
        raise Mistake(f"a run's status is one of {', '.join(Status)}", 400)
    found: list[Run] = []
    names: list[str] = []
    if visit.console.engine():
        with visit.console.journal.read() as tx:
            before = visit.number("before")
            found = runs.page(tx, flow=flow or None, status=status or None, before=before, limit=PAGE_SIZE + 1)
            names = list(runs.flow_names(tx))
    older = found[PAGE_SIZE - 1].position if len(found) > PAGE_SIZE else None
    return Page("runs.html", {"runs": found[:PAGE_SIZE], "older": older, "flows": names, "statuses": Status})


def show(visit: Visit) -> Page:
    """Show one round of a run: the latest, unless the address names another."""
    id = visit.text("id")
    with visit.engine.journal.read() as tx:
        run = runs.find(tx, id) or runs.find(tx, id.strip()) or visit.engine.handle(id).info()
        rounds = _rounds(tx, run)
        number = visit.number("round")
        if number is not None and number > run.round:
            raise Mistake(f"this run has no round {number}: its last is {run.round}", 404)
        shown = rounds[run.round if number is None else number]
        history = History.read(tx, run, round_version=shown.version)
        is_latest = shown.number == run.round
        ended_at = run.updated_at if run.status.ended else tx.now
        axis = timeline.Axis(shown.at, ended_at if is_latest else rounds[shown.number + 1].at)
        ending = run.status.value if run.status.ended else "unreached"
        children = _page(links.children(tx, run.id), visit.number("children"), _FEW)
        context = {
            "run": run,
            "round": shown,
            "rounds": rounds[max(shown.number - _FEW // 2, 0) :][:_FEW],
            "history": history,
            "axis": axis,
            "labels_given": runs.admission(tx, run.id).labels,
            "parents": links.parents(tx, run.id)[:_FEW],
            "children": children._replace(items=[runs.find(tx, child) for child in children.items]),
            "activities": activities_of(visit.console, tx, run.id),
            **_standing(tx, run, history if is_latest else History()),
            **_steps(visit, history, ending if is_latest else "completed"),
            **questions.of_run(tx, run),
        }
    return Page("run.html", context)


def _rounds(tx: Transaction, run: Run) -> list[Round]:
    later = tx.events(stream=e.stream_of(run.id), types=[e.RoundStarted]) if run.round else ()
    return [
        Round(0, run.flow, 1, run.started_at),
        *(
            Round(record.event.round, record.event.flow, record.version, record.at)
            for record in later
            if isinstance(record.event, e.RoundStarted)
        ),
    ]


def _standing(tx: Transaction, run: Run, history: History) -> dict[str, Any]:
    """Describe how a run has ended or why it waits, and what a person can do about it."""
    outcome = runs.outcome(tx, run)
    error = outcome.error if isinstance(outcome, e.RunFailed | e.RunParked) else None
    steps = history.steps.values()
    stuck_on_error = error is not None and not run.status.ended
    needs_terminal = run.status in (Status.PENDING, Status.PLAN_CHANGED) or run.reason in ("signal", "message")
    return {
        "why": views.why_waiting(tx, run),
        "ways_out": views.ways_out(tx, run, "JOURNAL")[:_FEW] if needs_terminal else [],
        "result": outcome.value if isinstance(outcome, e.RunCompleted) else None,
        "error": error,
        "doubts": [step for step in steps if timeline.state_of(step) == "in_doubt"][:_FEW],
        "may_resume": not run.status.ended and (stuck_on_error or any(map(_is_parked, steps))),
        "may_retry": run.owner is None
        and (
            run.status in (Status.FAILED, Status.CANCELLED)
            or any(step.failure and step.failure.collected for step in steps)
        ),
        "irreversible": sorted({step.name for step in steps if step.tier == "irreversible" or step.child}),
    }


def _is_parked(step: StepRecord) -> bool:
    return step.wait is not None and step.name == "park"


def _steps(visit: Visit, history: History, ending: str) -> dict[str, Any]:
    labels = Labels(history)
    rows = timeline.rows_of(history)
    drawn = picture.draw(history, labels, rows, ending)
    if within := visit.text("within"):
        rows = timeline.rows_of(history, within)
    if name := visit.text("named"):
        rows = [row for row in rows if row.counts is None and row.steps[0].name == name]
    if state := visit.text("state"):
        rows = [row for row in rows if row.state == state]
    chosen = history.steps.get(visit.text("step"))
    return {
        "labels": labels,
        "picture": drawn,
        "rows": _page(rows, visit.number("steps"), PAGE_SIZE),
        "step": chosen,
        "step_state": chosen and timeline.state_of(chosen),
        "states": timeline.STATES,
    }


def _page(items: Sequence[Any], start: int | None, size: int) -> Slice[Any]:
    first = start if start and start < len(items) else 0
    return Slice(items[first : first + size], first, len(items), size)
