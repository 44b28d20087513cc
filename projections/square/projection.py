"""The square's projection: for each activity, read a few facts, derive its landing, write the effect."""

from journal import Tables
from projections.projection import Projection
from projections.square import (
    activity_index,
    attention_index,
    audience_index,
    head,
    participant_index,
    receipt_index,
    route_index,
)
from projections.square.events import ACTIVITY_EVENTS, Built, Landed, RoutesChanged, Seen, act_of
from projections.square.landing import LandingFacts, derive_landing
from projections.square.model import Act
from projections.square.text import unescape

_INDICES = (
    head,
    activity_index,
    participant_index,
    attention_index,
    audience_index,
    receipt_index,
    route_index,
)

PROJECTION = Projection("square", version=1, schema="".join(index.SCHEMA for index in _INDICES))


@PROJECTION.on(Built)
def _start_afresh(tx: Tables, event: Built) -> None:
    for table in PROJECTION.tables:
        tx.execute(f"DELETE FROM {table}")
    head.start(tx, event)


@PROJECTION.on(*ACTIVITY_EVENTS.values())
def _land(tx: Tables, event: Landed) -> None:
    act = act_of(event)
    effect = derive_landing(act, _facts_for(tx, act))
    activity_index.insert(tx, act, effect.ordinal, head.advance(tx, act))
    if effect.participant is not None:
        participant_index.put(tx, effect.participant)
        if effect.stops_listening:
            attention_index.stop_listening(tx, effect.participant.name)
    if effect.attention is not None:
        attention_index.put(tx, effect.attention)
    audience_index.insert(tx, act.index, effect.audience)


@PROJECTION.on(Seen)
def _record_receipts(tx: Tables, event: Seen) -> None:
    owner = unescape(event.owner)
    for index in event.indexes:
        receipt_index.insert(tx, owner, index, event.at)
        audience_index.settle(tx, owner, index)
    head.revise(tx)


@PROJECTION.on(RoutesChanged)
def _change_routes(tx: Tables, event: RoutesChanged) -> None:
    route_index.change(tx, event)
    head.revise(tx)


def _facts_for(tx: Tables, act: Act) -> LandingFacts:
    if act.actor is None:
        return LandingFacts()
    actor = participant_index.participant(tx, act.actor)
    if act.target is not None:
        return LandingFacts(actor, relation=attention_index.relation(tx, act.actor, act.target))
    if act.kind != "say":
        return LandingFacts(actor)
    if act.reach == "bell":
        return LandingFacts(actor, participant_index.standing_names(tx))

    incoming = attention_index.incoming_attention(tx, act.actor)
    answered = None if act.reply is None else activity_index.activity_head(tx, act.reply)
    author = None if answered is None else answered.actor
    concerned = {*(act.mentions or ()), *(fact.listener for fact in incoming), *filter(None, [author])}
    return LandingFacts(actor, participant_index.standing_among(tx, concerned), incoming, author)
