"""The inbox of questions, and answering one."""

from collections.abc import Iterable
from typing import NamedTuple

from flowkit import Question
from flowkit.runs.questions import find_open, listed
from journal import Record, Transaction
from journal_tools.ui import forms
from journal_tools.ui.events import newest
from journal_tools.ui.visits import BadRequest, Done, Page, Visit, link
from projections.flows import questions
from projections.flows.events import AnswerRejected, QuestionAnswered, run_of

PAGE_SIZE = 20
MOST_COUNTED = 20
_FEW = 5
_RECENT_EVENTS = 50_000


class Card(NamedTuple):
    """An open question with its form, and the last answer to it that was sent back."""

    question: Question
    inputs: list[forms.Input]
    sent_back: AnswerRejected | None


class Answered(NamedTuple):
    """An answer that has not been sent back, with its question."""

    run: str
    prompt: str
    answer: QuestionAnswered
    at: int


def inbox(visit: Visit) -> Page:
    """List the open questions, oldest first, and the latest answers."""
    run, after = visit.text("run") or None, visit.number("after") or 0

    def read(tx: Transaction) -> tuple[list[Card], list[Answered]]:
        recent, _ = newest(tx, type=QuestionAnswered.__tag__, limit=_FEW, reach=_RECENT_EVENTS)
        return cards(tx, run=run, after=after, limit=PAGE_SIZE + 1), accepted_answers(tx, recent)

    result, is_current = None, True
    if visit.console.engine():
        result, is_current = visit.console.background_reads.get(("inbox", run, after), read)
    found, answered = result or ([], [])
    later = found[PAGE_SIZE - 1].question.place if len(found) > PAGE_SIZE else None
    context = {"cards": found[:PAGE_SIZE], "later": later, "answered": answered}
    return Page("questions.html", context, is_current)


def cards(tx: Transaction, *, run: str | None, after: int = 0, limit: int) -> list[Card]:
    """Return the open questions, or those of a run and its descendants, each with its form."""
    return [_card(tx, question) for question in listed(tx, run=run, after=after, limit=limit)]


def answer(visit: Visit) -> Done:
    """Give an answer. One that does not fit is stopped here, where it uses up no attempt."""
    question = visit.engine.question(visit.text("question"))
    value = forms.answer_in(forms.inputs_of(question), visit.text)
    if fault := question.rejection_reason(value):
        raise BadRequest(fault)
    by = visit.signature()
    visit.engine.answer(question.token, value, by=by)
    viewed = visit.text("viewed")
    return Done(f"Answered as {by}.", link("run", id=viewed) if viewed else "questions", {"by": by})


def accepted_answers(tx: Transaction, records: Iterable[Record]) -> list[Answered]:
    """Return the answers among these records, except those that a worker has since sent back."""
    return [
        Answered(asked.run, asked.request.prompt, record.event, record.at)
        for record in records
        if isinstance(record.event, QuestionAnswered)
        and (asked := questions.find(tx, run_of(record.stream), record.event.question))
        and asked.answer == record.event
    ]


def _card(tx: Transaction, question: Question) -> Card:
    rejections = []
    if question.attempt > 1:
        rejections = questions.rejections(tx, question.run, find_open(tx, question.token).request.question)
    return Card(question, forms.inputs_of(question), rejections[-1] if rejections else None)
