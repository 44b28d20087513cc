"""The inbox of questions, and answering one.

A card that an open page shows is given to it again after its question has closed, so that no other takes
its place. The page knows each by the position of the event that asked it.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from flowkit import Question
from flowkit.runs.lookup import existing
from flowkit.runs.questions import describe, find_open, is_open, listed
from journal import Record, Transaction
from journal_tools.ui import forms
from journal_tools.ui.events import newest
from journal_tools.ui.visits import BadRequest, Done, Page, Visit, link
from projections.flows import questions, waits
from projections.flows.events import AnswerRejected, QuestionAnswered, run_of
from projections.flows.questions import Asked

PAGE_SIZE = 20
MOST_COUNTED = 20
_FEW = 5
_RECENT_EVENTS = 50_000


class QuestionProgress(NamedTuple):
    """How far a question has got, and the words for that."""

    state: Literal["open", "checking", "answered", "closed"]
    words: str


class Card(NamedTuple):
    """A question with its form, and the last answer to it that was sent back."""

    asked: Asked
    question: Question
    progress: QuestionProgress
    form: forms.Input
    typed: forms.FormValues
    sent_back: AnswerRejected | None
    answer: object
    is_new: bool
    """Whether the page has yet to show it, so that it may take any room."""


class Answered(NamedTuple):
    """An answer that stands, with its question."""

    run: str
    prompt: str
    answer: QuestionAnswered
    at: int


def inbox(visit: Visit) -> Page:
    """List the open questions, oldest first, and the latest answers."""
    run, after = visit.text("run") or None, visit.number("after") or 0

    def read(tx: Transaction) -> tuple[list[Asked], list[Answered]]:
        recent, _ = newest(tx, type=QuestionAnswered.__tag__, limit=_FEW, reach=_RECENT_EVENTS)
        return open_questions(tx, run=run, after=after, limit=PAGE_SIZE + 1), accepted_answers(tx, recent)

    if not visit.console.engine():
        return Page("questions.html", {"cards": [], "later": None, "answered": []})
    found, answered = visit.read(("inbox", run, after), read) or ([], [])
    later = found[PAGE_SIZE - 1].listed if len(found) > PAGE_SIZE else None
    with visit.console.journal.read() as tx:
        shown = cards(tx, visit, found[:PAGE_SIZE])
    return Page("questions.html", {"cards": shown, "later": later, "answered": answered})


def open_questions(tx: Transaction, *, run: str | None, after: int = 0, limit: int) -> list[Asked]:
    """Return the open questions, or those of a run and its descendants."""
    return [find_open(tx, question.token) for question in listed(tx, run=run, after=after, limit=limit)]


def cards(tx: Transaction, visit: Visit, found: Iterable[Asked]) -> list[Card]:
    """Return the cards that the page shows already, and then the other open ones, oldest first."""
    positions = dict.fromkeys([*visit.shown, *sorted(asked.position for asked in found)])
    current = filter(None, (questions.asked_at(tx, position) for position in positions))
    wanted = (asked for asked in current if asked.position in visit.shown or is_open(tx, asked))
    return [_card(tx, asked, is_new=asked.position not in visit.shown) for asked in wanted]


def answer(visit: Visit) -> Done:
    """Give an answer. One that does not fit is stopped here, where it uses up no attempt."""
    with visit.engine.journal.read() as tx:
        asked = find_open(tx, visit.text("question"))
        question = describe(tx, asked)
    value = forms.answer_in(forms.form_of(asked.request), visit)
    if fault := question.rejection_reason(value):
        raise BadRequest(fault)
    by = visit.signature()
    visit.engine.answer(question.token, value, by=by)
    notice = f"Answered as {by}." if asked.request.form is None else f"Sent as {by}, for a worker to check."
    viewed = visit.text("viewed")
    return Done(notice, link("run", id=viewed) if viewed else "questions", {"by": by})


def accepted_answers(tx: Transaction, records: Iterable[Record]) -> list[Answered]:
    """Return the answers among these records, except those that a worker has sent back, or still may."""
    return [
        Answered(asked.run, asked.request.prompt, record.event, record.at)
        for record in records
        if isinstance(record.event, QuestionAnswered)
        and (asked := questions.find(tx, run_of(record.stream), record.event.question))
        and (asked.answer, asked.answered_at) == (record.event, record.at)
        and not _awaits_check(tx, asked)
    ]


def progress_of(tx: Transaction, asked: Asked) -> QuestionProgress:
    """Say whether a question is open, or else who answered it or why it closed."""
    request, run = asked.request, existing(tx, asked.run)
    if is_open(tx, asked):
        return QuestionProgress("open", "Waits for an answer")
    if asked.answer:
        by = f" by {asked.answer.by}" if asked.answer.by else ""
        if _awaits_check(tx, asked):
            return QuestionProgress("checking", f"Sent{by}, for a worker to check")
        return QuestionProgress("answered", f"Answered{by}")
    if asked.attempt > request.max_attempts:
        return QuestionProgress("closed", "Closed: every answer was sent back")
    is_overdue = request.deadline is not None and request.deadline <= max(tx.now, run.updated_at)
    if run.cancelling and not (is_overdue and (request.deadline or 0) <= run.updated_at):
        return QuestionProgress("closed", "Closed: its run was cancelled")
    return QuestionProgress("closed", "Timed out" if is_overdue else "Closed: its run no longer waits")


def _awaits_check(tx: Transaction, asked: Asked) -> bool:
    """Return whether the answer's type has rules of its own, which no worker has yet tried."""
    topic = questions.topic_of(asked.run, asked.request.question)
    return asked.request.form is not None and bool(waits.waiting_on(tx, topic))


def _card(tx: Transaction, asked: Asked, *, is_new: bool) -> Card:
    form, rejections = forms.form_of(asked.request), []
    if asked.attempt > 1:
        rejections = questions.rejections(tx, asked.run, asked.request.question, after=asked.position)
    sent_back = rejections[-1] if rejections else None
    typed = (
        forms.filled_in(form, msgspec.json.decode(sent_back.value)) if sent_back else forms.filled_in(form)
    )
    given = msgspec.json.decode(asked.answer.value) if asked.answer else None
    return Card(asked, describe(tx, asked), progress_of(tx, asked), form, typed, sent_back, given, is_new)
