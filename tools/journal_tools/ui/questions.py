"""The inbox of questions, and answering one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flowkit import Question
from flowkit.runs.questions import find_open, listed
from journal import Record, Transaction
from journal_tools.ui import forms
from journal_tools.ui.console import Console
from journal_tools.ui.events import newest
from journal_tools.ui.visits import Done, Mistake, Page, Visit, link
from projections.flows import Run, questions
from projections.flows.events import QuestionAnswered, run_of, stream_of

PAGE_SIZE = 20
MOST_COUNTED = 20
_FEW = 5
_RECENT_EVENTS = 50_000


class Card(NamedTuple):
    """An open question with its form, and why the last answer to it was sent back."""

    question: Question
    inputs: list[forms.Input]
    sent_back: str


class Answered(NamedTuple):
    run: str
    prompt: str
    answer: QuestionAnswered
    at: int


def inbox(visit: Visit) -> Page:
    """List the open questions, oldest first, and the latest answers."""
    found: list[Question] = []
    cards: list[Card] = []
    answered: list[Answered] = []
    if visit.console.engine():
        with visit.console.journal.read() as tx:
            run = visit.text("run") or None
            found = listed(tx, run=run, after=visit.number("after") or 0, limit=PAGE_SIZE + 1)
            cards = [_card(tx, question) for question in found[:PAGE_SIZE]]
            recent, _ = newest(tx, type=QuestionAnswered.__tag__, limit=_FEW, reach=_RECENT_EVENTS)
            answered = _answered(tx, recent)
    later = found[PAGE_SIZE - 1].place if len(found) > PAGE_SIZE else None
    return Page("questions.html", {"cards": cards, "later": later, "answered": answered})


def of_run(tx: Transaction, run: Run) -> dict[str, Any]:
    """Return what a run's page shows of questions: the first that its family asks, and its last answers."""
    found = [] if run.status.ended else listed(tx, run=run.id, limit=_FEW + 1)
    answers = list(tx.events(stream=stream_of(run.id), types=[QuestionAnswered]))
    return {
        "cards": [_card(tx, question) for question in found[:_FEW]],
        "more_questions": len(found) > _FEW,
        "answered": _answered(tx, reversed(answers[-PAGE_SIZE:])),
    }


def count_open(console: Console) -> int:
    """Count the open questions, and stop at one more than `MOST_COUNTED`."""
    engine = console.engine()
    return len(engine.questions(limit=MOST_COUNTED + 1)) if engine else 0


def answer(visit: Visit) -> Done:
    """Give an answer. One that does not fit is stopped here, where it uses up no attempt."""
    question = visit.engine.question(visit.text("question"))
    value = forms.answer_in(forms.inputs_of(question), visit.text)
    if fault := question.fault(value):
        raise Mistake(fault)
    by = visit.signature()
    visit.engine.answer(question.token, value, by=by)
    viewed = visit.text("viewed")
    return Done(f"Answered as {by}.", link("run", id=viewed) if viewed else "questions", {"by": by})


def _card(tx: Transaction, question: Question) -> Card:
    rejections = []
    if question.attempt > 1:
        rejections = questions.rejections(tx, question.run, find_open(tx, question.token).request.question)
    return Card(question, forms.inputs_of(question), rejections[-1].reason if rejections else "")


def _answered(tx: Transaction, records: Iterable[Record]) -> list[Answered]:
    """Return those of these answers that stand. A worker may have sent one back since."""
    return [
        Answered(asked.run, asked.request.prompt, record.event, record.at)
        for record in records
        if isinstance(record.event, QuestionAnswered)
        and (asked := questions.find(tx, run_of(record.stream), record.event.question))
        and asked.answer == record.event
    ]
