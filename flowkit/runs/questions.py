"""Listing the questions that runs have put to people, and answering them.

A question is stored with all that it takes to check an answer, so neither needs the flow's code.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from flowkit.errors import AnswerSentBack, Refused
from flowkit.runs.inbox import stored
from flowkit.runs.lookup import existing
from flowkit.runs.tokens import Token, malformed
from flowkit.runs.transitions import wake
from flowkit.values.answers import answer_fault, size_fault
from journal import Transaction, WriteTransaction
from projections.flows import links, questions
from projections.flows.events import (
    AnswerRejected,
    Detail,
    QuestionAnswered,
    QuestionClosed,
    QuestionKind,
    stream_of,
)
from projections.flows.json_view import JsonView
from projections.flows.questions import Asked


class Question(JsonView, msgspec.Struct, frozen=True):
    """A question that waits for a person."""

    token: str
    """What to answer it by. Each attempt has its own."""
    run: str
    flow: str
    name: str | None
    kind: QuestionKind
    prompt: str
    context: Any
    options: tuple[str, ...] | None
    schema: dict[str, Any] | None
    attempt: int
    max_attempts: int
    asked_at: int
    deadline: int | None
    labels: dict[str, str]
    place: int
    """Its place in the order of questions, for paging."""

    def rejection_reason(self, value: object) -> str | None:
        """Say why an answer would be sent back, or return None if it fits. No attempt is used."""
        return answer_fault(value, kind=self.kind, options=self.options, schema=self.schema)


def listed(tx: Transaction, *, run: str | None = None, after: int = 0, limit: int) -> list[Question]:
    """Return the open questions, oldest first: all of them, or those of a run and its descendants."""
    found: list[Asked] = []
    for member in (None,) if run is None else _family(tx, existing(tx, run).id):
        place = after
        wanted = len(found) + limit
        while len(found) < wanted and (page := questions.listed(tx, run=member, after=place, limit=limit)):
            found += (asked for asked in page if is_open(tx, asked))
            place = page[-1].listed or 0
    return [describe(tx, asked) for asked in sorted(found, key=lambda asked: asked.listed or 0)[:limit]]


def is_open(tx: Transaction, asked: Asked) -> bool:
    """Say whether a question can still be answered."""
    deadline = asked.request.deadline
    in_time = deadline is None or tx.now < deadline
    return asked.listed is not None and in_time and not existing(tx, asked.run).cancelling


def describe(tx: Transaction, asked: Asked) -> Question:
    request, flow = asked.request, existing(tx, asked.run).flow
    return Question(
        token=str(Token(flow, asked.run, f"{request.question}#{asked.attempt}")),
        run=asked.run,
        flow=flow,
        name=request.name,
        kind=request.kind,
        prompt=request.prompt,
        context=msgspec.json.decode(request.context),
        options=request.options,
        schema=request.schema,
        attempt=asked.attempt,
        max_attempts=request.max_attempts,
        asked_at=asked.asked_at,
        deadline=request.deadline,
        labels=request.labels,
        place=asked.listed or 0,
    )


def find_open(tx: Transaction, token: str) -> Asked:
    """Return the question that a token addresses, if it is open to that token."""
    address = Token.parse(token)
    parts = re.fullmatch(r"([0-9a-f]+)#([1-9][0-9]{0,8})", address.name)
    asked = parts and questions.find(tx, existing(tx, address.run).id, parts[1])
    if not parts or not asked:
        raise malformed(token)
    if asked.answer is not None:
        by = f" by {asked.answer.by}" if asked.answer.by else ""
        raise Refused("answer_not_open", f"this question has already been answered{by}")
    if not is_open(tx, asked):
        raise Refused(
            "answer_not_open", "this question has closed: its time is up, or its run no longer waits"
        )
    if asked.attempt != int(parts[2]):
        raise Refused("answer_not_open", f"that token's attempt is over: use {describe(tx, asked).token}")
    return asked


def plain_answer(value: object) -> Any:
    """Return an answer as JSON data, or refuse it if it is too large to record."""
    plain = msgspec.json.decode(stored(value, "the answer", "answer_invalid").data)
    if fault := size_fault(plain):
        raise Refused("answer_invalid", fault)
    return plain


def answer(
    tx: WriteTransaction,
    asked: Asked,
    plain: object,
    *,
    by: str = "",
    via: str = "",
    details: tuple[Detail, ...] = (),
) -> AnswerSentBack | None:
    """Give an open question its answer. One that does not fit is recorded too, and its error returned."""
    request = asked.request
    value = msgspec.Raw(msgspec.json.encode(plain))
    if fault := answer_fault(plain, kind=request.kind, options=request.options, schema=request.schema):
        return send_back(tx, asked, value, fault, by=by, via=via)
    tx.append(stream_of(asked.run), QuestionAnswered(request.question, value, by, via, details))
    wake(tx, questions.topic_of(asked.run, request.question))
    return None


def send_back(
    tx: WriteTransaction, asked: Asked, value: msgspec.Raw, reason: str, *, by: str = "", via: str = ""
) -> AnswerSentBack:
    """Refuse an answer, and ask again if attempts remain."""
    question = asked.request.question
    tx.append(stream_of(asked.run), AnswerRejected(question, asked.attempt, value, reason, by, via))
    if asked.attempt < asked.request.max_attempts:
        return AnswerSentBack(reason, describe(tx, asked._replace(attempt=asked.attempt + 1)).token)
    tx.append(stream_of(asked.run), QuestionClosed(question, "rejected"))
    wake(tx, questions.topic_of(asked.run, question))
    return AnswerSentBack(reason, None)


def _family(tx: Transaction, run: str) -> Iterator[str]:
    pending, seen = [run], {run}
    while pending:
        yield (member := pending.pop())
        unseen = [child for child in links.children(tx, member) if child not in seen]
        seen.update(unseen)
        pending += unseen
