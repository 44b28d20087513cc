"""Writing a say: check it against the rules, record it, and ring the topics of those it reaches."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from journal import Transaction, WriteTransaction
from projections import square as facts
from projections.square.model import Act, ActivityFilter, DirectedFilter, ParticipantFact
from projections.square.origins import origin_of
from square import admission
from square.admission import Utterance
from square.errors import SquareError, invalid
from square.limits import DEFAULT_TIMINGS, Timings
from square.reading import presence
from square.results import Expressed, activity_of
from square.rules import roster, topics
from square.rules.names import parse_id
from square.tasks import question_origin

React: TypeAlias = Callable[[WriteTransaction, Expressed, list[str]], Expressed]
"""Called with a say that concerns a flow, and the flows that it mentions. It adds what they say back."""


def admit_say(tx: Transaction, name: str, utterance: Utterance, timings: Timings = DEFAULT_TIMINGS) -> Act:
    """Return the say that an utterance asks for, or raise a refusal that has `activity_unsent`."""
    try:
        return _admit(tx, name, utterance, timings)
    except SquareError as refusal:
        refusal.facts["activity_unsent"] = True
        raise


def land_say(tx: WriteTransaction, say: Act, react: React) -> Expressed:
    """Record a say that has been admitted. If it answers a flow's question, that takes effect too."""
    say = facts.land(tx, say)
    audience = facts.audience(tx, say.index)
    tx.ring(topics.ACTIVITY, *(topics.inbox(recipient.name) for recipient in audience))
    if say.ordinal == facts.header(tx).hard_cap:
        tx.ring(topics.inbox(say.actor or ""))  # The speaker's own waiting catch is now over.
    said = Expressed(activity_of(say), tuple(audience), _absent_author(tx, say))
    flows = _flows_among(tx, say.mentions or ())
    return react(tx, said, flows) if flows or (say.reply is not None and origin_of(tx, say.reply)) else said


def _flows_among(tx: Transaction, names: Sequence[str]) -> list[str]:
    """Return the names whose latest say was made by a flow."""
    if not names or "flows" not in tx.catalog():
        return []
    filters = {name: ActivityFilter(kinds=["say"], actors=[name]) for name in names}
    latest = {name: facts.activity_heads(tx, which, newest=True, limit=1) for name, which in filters.items()}
    return [name for name, page in latest.items() if page.items and origin_of(tx, page.items[0].index)]


def _admit(tx: Transaction, name: str, utterance: Utterance, timings: Timings) -> Act:
    reply = None if utterance.reply is None else parse_id(utterance.reply, reason="invalid_reply")
    speaker = roster.require_actor(tx, name)
    mentions = admission.resolve_mentions(utterance, facts.standing_names(tx), roster.has_left(tx))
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
        if reply is not None and (
            asked := question_origin(tx, reply)
        ):  # It may have been read outside the square.
            unread = [say for say in unread if say.index not in (reply, asked.index)]
        admission.require_caught_up(speaker.name, unread, now=tx.now, timings=timings)


def _absent_author(tx: Transaction, say: Act) -> str | None:
    answered = None if say.reply is None else facts.activity_head(tx, say.reply)
    author = facts.participant(tx, answered.actor) if answered and answered.actor else None
    return author.name if author and not author.joined else None
