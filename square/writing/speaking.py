"""Writing a say: check it against the rules, record it, and ring the topics of those it reaches."""

from collections.abc import Callable
from typing import TypeAlias

from journal import Transaction, WriteTransaction
from projections import square as facts
from projections.square.model import Act, DirectedFilter, ParticipantFact
from projections.square.origins import origin_of
from square import admission
from square.admission import Utterance
from square.errors import SquareError, invalid
from square.limits import DEFAULT_TIMINGS, Timings
from square.reading import presence
from square.results import Expressed, activity_of
from square.rules import roster, topics
from square.rules.names import parse_id

TakeAnswer: TypeAlias = Callable[[WriteTransaction, Act], Expressed | None]
"""Called with a reply to what a flow said. It returns the flow's notice, if there is one."""


def admit_say(tx: Transaction, name: str, utterance: Utterance, timings: Timings = DEFAULT_TIMINGS) -> Act:
    """Return the say that an utterance asks for, or raise a refusal that has `activity_unsent`."""
    try:
        return _admit(tx, name, utterance, timings)
    except SquareError as refusal:
        refusal.facts["activity_unsent"] = True
        raise


def land_say(tx: WriteTransaction, say: Act, take_answer: TakeAnswer) -> Expressed:
    """Record a say that has been admitted. If it answers a flow's question, that takes effect too."""
    say = facts.land(tx, say)
    audience = facts.audience(tx, say.index)
    tx.ring(topics.ACTIVITY, *(topics.inbox(recipient.name) for recipient in audience))
    if say.ordinal == facts.header(tx).hard_cap:
        tx.ring(topics.inbox(say.actor or ""))  # The speaker's own waiting catch is now over.
    notice = take_answer(tx, say) if say.reply is not None and origin_of(tx, say.reply) else None
    return Expressed(activity_of(say), tuple(audience), _absent_author(tx, say), notice=notice)


def _admit(tx: Transaction, name: str, utterance: Utterance, timings: Timings) -> Act:
    reply = None if utterance.reply is None else parse_id(utterance.reply, reason="invalid_reply")
    speaker = roster.require_actor(tx, name)
    mentions = admission.resolve_mentions(utterance, facts.standing_names(tx))
    header = facts.header(tx)
    if reply is not None and reply >= header.next_index:
        raise invalid(f"{utterance.reply} has not happened yet: check the id", reason="invalid_reply")

    admission.require_may_speak(header, speaker, facts.hold(tx), bell=utterance.bell, now=tx.now)
    if header.throttle is not None:
        recent = facts.recent_say_times(tx, tx.now - timings.throttle_window_ms, header.throttle)
        admission.require_under_throttle(header.throttle, recent, now=tx.now, timings=timings)
    if not utterance.force:
        _require_caught_up(tx, speaker, reply, timings)
    return Act(
        "say",
        speaker.name,
        tx.now,
        body=utterance.body,
        mentions=mentions,
        reach="bell" if utterance.bell else None,
        reply=reply,
    )


def _require_caught_up(
    tx: Transaction, speaker: ParticipantFact, reply: int | None, timings: Timings
) -> None:
    # In a lively square the newest unread say is fresh, which settles it without reading the rest.
    newest = presence.latest_unread(tx, speaker, 1)
    if newest and admission.is_overdue(newest[0], tx.now, timings):
        which = DirectedFilter(after=presence.cursor(tx, speaker))
        unread = [say for page in facts.walk_directed(tx, speaker.name, which) for say in page]
        origin = None if reply is None else origin_of(tx, reply)
        if origin and origin.question:  # It may have been read outside the square.
            unread = [say for say in unread if say.index != reply]
        admission.require_caught_up(speaker.name, unread, now=tx.now, timings=timings)


def _absent_author(tx: Transaction, say: Act) -> str | None:
    answered = None if say.reply is None else facts.activity_head(tx, say.reply)
    author = facts.participant(tx, answered.actor) if answered and answered.actor else None
    return author.name if author and not author.joined else None
