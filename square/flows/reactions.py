"""What a reply or a resume does to waiting flows. It happens in the same transaction, with no worker."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from flowkit import AnswerSentBack, Refused
from flowkit.extending import answer, is_open, plain_answer, send_back, wake
from journal import Transaction, WriteTransaction
from projections import flows
from projections import square as facts
from projections.flows import questions
from projections.flows.questions import Asked
from projections.square.model import Act, DirectedFilter
from projections.square.origins import Origin, origin_of, record_origin
from square.flows.answers import UnclearAnswer, how_to_answer, read_answer, read_result
from square.limits import MAX_PAGE
from square.results import Activity, Expressed
from square.rules import topics
from square.rules.names import activity_id, parse_id
from square.tasks import how_to_finish, is_asked, question_origin, result_in
from square.writing import operations
from square.writing.speaking import land_say

_QUOTED_CHARACTERS = 500
_REASON_CHARACTERS = 1000
_QUESTIONS_LISTED = 5


def wake_waiting_speakers(tx: WriteTransaction) -> None:
    """Let the flows that found the square held try again."""
    tx.attach(projections=[flows.PROJECTION], events=flows.EVENTS)
    wake(tx, topics.RESUMED)


def react(tx: WriteTransaction, said: Expressed, mentioned_flows: Sequence[str]) -> Expressed:
    """Take a say as the answer to a flow's question or task, or tell its speaker why it is none."""
    tx.attach(projections=[flows.PROJECTION], events=flows.EVENTS)
    say = said.activity
    replied_to = None if say.reply is None else parse_id(say.reply)
    origin = None if replied_to is None else question_origin(tx, replied_to)
    if origin and is_asked(say.actor or "", origin):
        return _take_reply(tx, said, origin)
    if origin and origin.task and result_in(say.body or "") is not None:
        why = f"That does not finish {activity_id(origin.index)}, which is a task for {origin.to[0]}."
        return replace(said, notice=notify(tx, _author(tx, origin.index), why, reply=say.index))
    if replied_to is not None and (notice := origin_of(tx, replied_to)) and not notice.run:
        mentioned_flows = [_author(tx, replied_to), *mentioned_flows]
    for name in mentioned_flows:
        if waiting := _open_questions(tx, name, say.actor or ""):
            lead = "That does not count as an answer, since it is no reply to what I am waiting for."
            return replace(said, notice=notify(tx, name, "\n".join([lead, *waiting]), reply=say.index))
    return said


def open_question(tx: Transaction, origin: Origin) -> Asked | None:
    """Return the question or task that an activity asked, if it can still be answered."""
    asked = questions.find(tx, origin.run, origin.question)
    return asked if asked and is_open(tx, asked) else None


def ask_again(
    tx: WriteTransaction, origin: Origin, kind: str, sent_back: AnswerSentBack, *, reply: int | None
) -> Expressed:
    """Say why an answer was sent back: in a reply to it, or to all who were asked if it was no say."""
    lead = f"That is not {'the result' if origin.task else 'an answer'}"
    if reply is None:
        lead = "An answer from outside the square was sent back"
    then = _how_to(origin, kind) if sent_back.token else "No attempt is left."
    return notify(
        tx,
        _author(tx, origin.index),
        f"{lead}: {sent_back.reason[:_REASON_CHARACTERS]}.\n\n{then}",
        reply=origin.index if reply is None else reply,
        mentions=origin.to if reply is None else (),
        about=origin.index if sent_back.token else None,
    )


def notify(
    tx: WriteTransaction,
    name: str,
    body: str,
    *,
    reply: int,
    mentions: tuple[str, ...] = (),
    about: int | None = None,
) -> Expressed:
    """Reply on a flow's behalf with a notice. No cap or throttle stops one, and it answers nothing."""
    speaker = operations.join(tx, name).participant
    say = Act("say", speaker, tx.now, body=body, mentions=mentions, reply=reply)
    notice = land_say(tx, say, lambda _tx, said, _flows: said)
    record_origin(tx, Origin(notice.activity.index, about=about))
    return notice


def _take_reply(tx: WriteTransaction, said: Expressed, origin: Origin) -> Expressed:
    say, asker = said.activity, _author(tx, origin.index)
    replied_to = parse_id(say.reply or "")
    facts.mark_seen(tx, say.actor or "", sorted({origin.index, replied_to}), tx.now)
    facts.mark_seen(tx, asker, [say.index], tx.now)  # The question has read it, so it starts no run.
    asked = open_question(tx, origin)
    if asked is None:
        return replace(said, notice=notify(tx, asker, _why_closed(tx, origin), reply=say.index))
    if origin.task and result_in(say.body or "") is None:
        still_open = f"That is progress, and {activity_id(origin.index)} is still open."
        return replace(said, reminder=f"{still_open} {how_to_finish(origin.index)}")
    if sent_back := _answer(tx, asked, say, origin, asker):
        return replace(said, notice=ask_again(tx, origin, asked.request.kind, sent_back, reply=say.index))
    return said


def _answer(
    tx: WriteTransaction, asked: Asked, say: Activity, origin: Origin, asker: str
) -> AnswerSentBack | None:
    request, body, speaker = asked.request, say.body or "", say.actor or ""
    try:
        if origin.task:
            value = plain_answer(read_result(result_in(body) or "", request.kind))
        else:
            value = plain_answer(read_answer(body, request.kind, request.options or (), asker))
    except (UnclearAnswer, Refused) as unclear:
        quoted = msgspec.Raw(msgspec.json.encode(body[:_QUOTED_CHARACTERS]))
        return send_back(tx, asked, quoted, str(unclear), by=speaker, via=say.id)
    return answer(tx, asked, value, by=speaker, via=say.id)


def _why_closed(tx: Transaction, origin: Origin) -> str:
    asked = questions.find(tx, origin.run, origin.question)
    what, did = ("task", "finished") if origin.task else ("question", "answered")
    by = f": {asked.answer.by} has {did} it" if asked and asked.answer and asked.answer.by else ""
    return f"The {what} {activity_id(origin.index)} has closed{by}."


def _open_questions(tx: Transaction, asker: str, name: str) -> list[str]:
    """Return how to answer what `asker` waits for, among the latest page of its says to `name`."""
    if not questions.listed(tx, limit=1):
        return []
    says = facts.directed(tx, name, DirectedFilter(senders=[asker]), newest=True, limit=MAX_PAGE).items
    origins = (origin for say in says if (origin := origin_of(tx, say.index)) and is_asked(name, origin))
    lines = [_how_to(one, asked.request.kind) for one in origins if (asked := open_question(tx, one))]
    return lines[-_QUESTIONS_LISTED:]


def _how_to(origin: Origin, kind: str) -> str:
    return how_to_finish(origin.index) if origin.task else how_to_answer(kind, origin.index)


def _author(tx: Transaction, index: int) -> str:
    head = facts.activity_head(tx, index)
    return (head and head.actor) or ""
