"""Questions put to people. One is listed while it has no answer and some step waits for it."""

from typing import NamedTuple

from journal import Tables, Transaction
from projections.flows import events as e
from projections.flows import waits  # noqa: F401 (its handlers must be registered first)
from projections.flows.events import run_of, stream_of
from projections.flows.projection import PROJECTION

_TOPIC = "question/"
_WAITED_FOR = (
    f"EXISTS (SELECT 1 FROM flow_waits WHERE topic = '{_TOPIC}' || flow_questions.question || '/' "
    "|| flow_questions.run)"
)
_SELECT = "SELECT run, attempt, asked, answered, listed FROM flow_questions"


class Asked(NamedTuple):
    """A question and how far it has got."""

    run: str
    request: e.QuestionAsked
    asked_at: int
    attempt: int
    answer: e.QuestionAnswered | None
    listed: int | None
    """Its place among the open questions, if it is one of them."""
    position: int = 0
    """The position of the event that last asked it."""
    answered_at: int | None = None


def topic_of(run: str, question: str) -> str:
    """Return the topic on which steps wait for an answer."""
    return f"{_TOPIC}{question}/{run}"


def find(tx: Transaction, run: str, question: str) -> Asked | None:
    """Return a question, open or not."""
    rows = tx.execute(f"{_SELECT} WHERE run = ? AND question = ?", (run, question))
    return _load(tx, *rows[0]) if rows else None


def listed(tx: Transaction, *, run: str | None = None, after: int = 0, limit: int) -> list[Asked]:
    """Return open questions, oldest first, from after a place in that order."""
    if run is None:
        rows = tx.execute(f"{_SELECT} WHERE listed > ? ORDER BY listed LIMIT ?", (after, limit))
    else:
        sql = f"{_SELECT} WHERE run = ? AND listed > ? ORDER BY listed LIMIT ?"
        rows = tx.execute(sql, (run, after, limit))
    return [_load(tx, *row) for row in rows]


def asked_at(tx: Transaction, position: int) -> Asked | None:
    """Return the question that the event at a position asked, unless it has been asked anew since."""
    for record in tx.events(after=position - 1, through=position):
        if isinstance(record.event, e.QuestionAsked):
            asked = find(tx, run_of(record.stream), record.event.question)
            return asked if asked and asked.position == position else None
    return None


def rejections(tx: Transaction, run: str, question: str, *, after: int = 0) -> list[e.AnswerRejected]:
    """Return the answers that were sent back after a position, oldest first."""
    records = tx.events(stream=stream_of(run), after=after, types=[e.AnswerRejected])
    events = (record.event for record in records)
    return [event for event in events if isinstance(event, e.AnswerRejected) and event.question == question]


def _load(
    tx: Transaction, run: str, attempt: int, asked: int, answered: int | None, place: int | None
) -> Asked:
    request = tx.event(stream_of(run), asked)
    assert request is not None
    assert isinstance(request.event, e.QuestionAsked)
    record = None if answered is None else tx.event(stream_of(run), answered)
    answer = record.event if record and isinstance(record.event, e.QuestionAnswered) else None
    return Asked(
        run,
        request.event,
        request.at,
        attempt,
        answer,
        place,
        request.position,
        record.at if record else None,
    )


@PROJECTION.on(e.QuestionAsked)
def _ask(tx: Tables, event: e.QuestionAsked) -> None:
    tx.execute(
        "INSERT INTO flow_questions VALUES (?, ?, 1, ?, NULL, NULL) ON CONFLICT (run, question) "
        "DO UPDATE SET asked = excluded.asked",
        (run_of(tx.record.stream), event.question, tx.record.version),
    )


@PROJECTION.on(e.StepWaiting)
def _list(tx: Tables, event: e.StepWaiting) -> None:
    if event.topic is not None and event.topic.startswith(_TOPIC):
        tx.execute(
            "UPDATE flow_questions SET listed = ? WHERE run = ? AND question = ? AND listed IS NULL",
            (tx.record.position, run_of(tx.record.stream), event.topic.split("/")[1]),
        )


@PROJECTION.on(e.QuestionAnswered)
def _answer(tx: Tables, event: e.QuestionAnswered) -> None:
    tx.execute(
        "UPDATE flow_questions SET answered = ?, listed = NULL WHERE run = ? AND question = ?",
        (tx.record.version, run_of(tx.record.stream), event.question),
    )


@PROJECTION.on(e.AnswerRejected)
def _reject(tx: Tables, event: e.AnswerRejected) -> None:
    tx.execute(
        "UPDATE flow_questions SET attempt = ?, answered = NULL WHERE run = ? AND question = ?",
        (event.attempt + 1, run_of(tx.record.stream), event.question),
    )


@PROJECTION.on(e.QuestionClosed)
def _close(tx: Tables, event: e.QuestionClosed) -> None:
    tx.execute(
        "UPDATE flow_questions SET listed = NULL WHERE run = ? AND question = ?",
        (run_of(tx.record.stream), event.question),
    )


# These run after the handlers of `waits`, which have removed the rows of the steps concerned.
@PROJECTION.on(
    e.StepAbandoned, e.RunResumed, e.RoundStarted, e.RunUnwinding, e.RunCompleted, e.RunFailed, e.RunCancelled
)
def _unlist_unwanted(tx: Tables, event: object) -> None:
    tx.execute(
        f"UPDATE flow_questions SET listed = NULL WHERE run = ? AND listed IS NOT NULL AND NOT {_WAITED_FOR}",
        (run_of(tx.record.stream),),
    )
