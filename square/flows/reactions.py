"""What a reply or a resume does to waiting flows. It happens in the same transaction, with no worker."""

import msgspec

from flowkit import Refused
from flowkit.extending import answer, is_open, plain_answer, send_back, wake
from journal import WriteTransaction
from projections import flows
from projections import square as facts
from projections.flows import questions
from projections.square.model import Act, name_key
from projections.square.origins import Origin, origin_of, record_origin
from square.flows.answers import UnclearAnswer, how_to_answer, read_answer
from square.results import Expressed
from square.rules import topics
from square.rules.names import activity_id
from square.writing import operations
from square.writing.speaking import land_say

_QUOTED_CHARACTERS = 500


def wake_waiting_speakers(tx: WriteTransaction) -> None:
    """Let the flows that found the square held try again."""
    tx.attach(projections=[flows.PROJECTION], events=flows.EVENTS)
    wake(tx, topics.RESUMED)


def take_answer(tx: WriteTransaction, reply: Act) -> Expressed | None:
    """Answer a flow's question with this reply, if its speaker was asked. Return a notice if it fails."""
    assert reply.reply is not None
    origin, question = origin_of(tx, reply.reply), facts.activity_head(tx, reply.reply)
    speaker, asker = reply.actor or "", (question and question.actor) or ""
    if origin is None or not origin.question or name_key(speaker) not in map(name_key, origin.to):
        return None
    tx.attach(projections=[flows.PROJECTION], events=flows.EVENTS)
    facts.mark_seen(tx, speaker, [reply.reply], tx.now)
    facts.mark_seen(tx, asker, [reply.index], tx.now)  # The question has read it, so it starts no run.
    asked = questions.find(tx, origin.run, origin.question)
    if asked is None or not is_open(tx, asked):
        by = f": {asked.answer.by} has answered it" if asked and asked.answer and asked.answer.by else ""
        closed = f"The question {activity_id(reply.reply)} has closed{by}."
        return notify(tx, asker, closed, reply=reply.index)
    request, body, via = asked.request, reply.body or "", activity_id(reply.index)
    try:
        value = plain_answer(read_answer(body, request.kind, request.options or (), asker))
    except (UnclearAnswer, Refused) as unclear:
        quoted = msgspec.Raw(msgspec.json.encode(body[:_QUOTED_CHARACTERS]))
        sent_back = send_back(tx, asked, quoted, str(unclear), by=speaker, via=via)
    else:
        if (refusal := answer(tx, asked, value, by=speaker, via=via)) is None:
            return None
        sent_back = refusal
    then = how_to_answer(request.kind, reply.reply) if sent_back.token else "No attempt is left."
    return notify(tx, asker, f"That is not an answer: {sent_back.reason}.\n\n{then}", reply=reply.index)


def notify(tx: WriteTransaction, name: str, body: str, *, reply: int) -> Expressed:
    """Reply on a flow's behalf with a notice. No cap or throttle stops a notice, and none starts a flow."""
    speaker = operations.join(tx, name).participant
    notice = land_say(tx, Act("say", speaker, tx.now, body=body, mentions=(), reply=reply), take_answer)
    record_origin(tx, Origin(notice.activity.index))
    return notice
