"""The page of one run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Raw

from flowkit import Refused
from flowkit.runs.lookup import existing
from flowkit.runs.views import attempts_of, has_lost_worker
from journal import Transaction
from journal_tools.ui import consent, questions, repairs, rounds, streams, timeline
from journal_tools.ui.consent import Consent
from journal_tools.ui.rounds import FEW, Round
from journal_tools.ui.visits import Page, Visit
from projections.flows import Status, StepRecord, links, runs
from projections.flows.events import StepResolved
from projections.flows.history import Attempt

PAGE_SIZE = 50


class Slice(NamedTuple):
    """One page of a list, which begins at the item numbered `start`."""

    items: Sequence[Any]
    start: int
    total: int
    size: int


class AttemptRow(NamedTuple):
    """An attempt of a step, and how many times somebody has had the step run again since."""

    attempt: Attempt
    retries_since: int
    result: Raw | None = None


def show(visit: Visit) -> Page:
    """Show one round of a run: the latest, unless the address names another."""
    journal, id, number = visit.engine.journal, visit.text("id"), visit.number("round")
    with journal.read() as tx:
        run = runs.find(tx, id) or existing(tx, id.strip())
        is_lost, has_children = has_lost_worker(tx, run, journal.has_died), links.has_children(tx, run.id)
    round = visit.read(
        ("run", run.id, run.position, number, visit.zone),
        lambda tx: rounds.read(tx, run.id, number, journal, visit.zone),
        stamp=run if run.status.ended else (visit.current_stamp(), is_lost),
    )
    family = (
        visit.read(("children", run.id), partial(links.children_by_status, run=run.id))
        if has_children
        else None
    )
    context: dict[str, Any] = _repairs(visit, round, has_children) if round else {}
    with journal.read() as tx:
        existing(tx, run.id)  # It may have been pruned meanwhile.
        status = visit.text("status")
        chosen = [child for child, its in family or () if status in ("", its)]
        children = _page(chosen, visit.number("children"), FEW)
        listed = list(filter(None, (runs.find(tx, child) for child in children.items)))
        context |= {
            "run": round.run if round else run,
            "round": round,
            "few": FEW,
            "labels_given": run.labels,
            "parents": links.parents(tx, run.id)[:FEW],
            "children": children._replace(items=listed),
            "lost": {child.id for child in listed if has_lost_worker(tx, child, journal.has_died)},
            "child_counts": Counter(status for _, status in family or ()),
            "statuses": Status,
            "streams": streams.read(tx, run.id, visit.text("stream")),
            "cards": questions.cards(tx, visit, round.open_questions[:FEW] if round else ()),
            **(_steps(visit, round, tx.now) if round else {}),
        }
    return Page("run.html", context)


def _repairs(visit: Visit, round: Round, has_children: bool) -> dict[str, Consent | None]:
    """Return the consent to resume, to retry and to run the chosen step again, where each may be done."""
    run, history, step = round.run, round.history, round.history.steps.get(visit.text("step"))

    def offer(needed: Callable[..., Consent], *from_step: str) -> Consent | None:
        def read(tx: Transaction) -> Consent | None:
            with suppress(Refused):
                return needed(tx, run, history, *from_step)
            return None

        subject = (needed, run.id, run.position, run.resumed, run.outcome_version, from_step)
        return visit.read(subject, read, stamp=None if has_children else (run, history.order))

    may_act = not visit.console.read_only and history.round == run.round
    may_retry = may_act and not run.owner
    return {
        "to_resume": offer(consent.to_resume) if may_act and round.summary.may_resume else None,
        "to_retry": offer(consent.to_retry) if may_retry else None,
        "to_rerun": offer(consent.to_retry, step.address) if may_retry and step and step.settled else None,
    }


def _steps(visit: Visit, round: Round, now: int) -> dict[str, Any]:
    within, name, state = visit.text("within"), visit.text("named"), visit.text("state")
    history, rows = round.history, round.rows.within.get(within, [])
    if name:
        rows = [row for row in rows if row.step and row.step.name == name]
    counts = (None if name else round.rows.counts.get(within)) or Counter(row.state for row in rows)
    if state:
        rows = [row for row in rows if row.state == state]
    page = _page(rows, visit.number("steps"), PAGE_SIZE)
    bars = {row.address: row.bars(round.ended_at or now) for row in page.items}
    chosen = history.steps.get(visit.text("step"))
    return {
        "rows": page,
        "counts": counts,
        "bars": bars,
        "axis": timeline.Axis(chain.from_iterable(bars.values())),
        "item_end": history.item_ends.get(within),
        "step": chosen,
        "step_state": chosen and round.rows.state_of(chosen),
        "tries": list(_attempt_rows(chosen, history.set_aside.get(chosen.address, ()))) if chosen else [],
        "settlements": {
            each.event.step: each for each in history.interventions if isinstance(each.event, StepResolved)
        },
        "doubt_seen": consent.doubt_seen,
        "result_type_of": repairs.result_type_of,
        "states": timeline.STATES,
    }


def _attempt_rows(step: StepRecord, set_aside: Sequence[StepRecord]) -> Iterator[AttemptRow]:
    """Yield a step's attempts, newest first. Their numbers start again after a retry."""
    retries = int(step.status == "reopened")
    for record in (step, *reversed(set_aside)):
        attempts = attempts_of(record)[::-1]
        for later, attempt in zip([None, *attempts], attempts, strict=False):
            retries += bool(later and attempt.ended_at and attempt.number >= later.number)
            completion = record.completion if record is not step and not later else None
            yield AttemptRow(attempt, retries, completion.value if completion else None)
        retries += 1


def _page(items: Sequence[Any], start: int | None, size: int) -> Slice:
    first = start if start and start < len(items) else 0
    return Slice(items[first : first + size], first, len(items), size)
