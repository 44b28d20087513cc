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
from projections.square.batch import Batch
from projections.square.events import ACTIVITY_EVENTS, Built, Landed, RoutesChanged, Seen, act_of
from projections.square.landing import LandingFacts, derive_landing
from projections.square.model import Act, Receipt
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
    tx.buffer(Batch).flush()
    for table in PROJECTION.tables:
        tx.execute(f"DELETE FROM {table}")
    head.start(tx, event)


@PROJECTION.on(*ACTIVITY_EVENTS.values())
def _land(tx: Tables, event: Landed) -> None:
    batch, act = tx.buffer(Batch), act_of(event)
    effect = derive_landing(act, _facts_for(tx, batch, act))
    batch.add_activity(act, effect.ordinal)
    if effect.participant is not None:
        batch.put(effect.participant)
        if effect.stops_listening:
            batch.stop_listening(effect.participant.name)
        if effect.unlistens is not None:
            batch.stop_listening(effect.participant.name, effect.unlistens)
    if effect.attention is not None:
        batch.set_attention(effect.attention)
    for place, recipient in enumerate(effect.audience):
        batch.add_recipient(act.index, place, recipient)


@PROJECTION.on(Seen)
def _record_receipts(tx: Tables, event: Seen) -> None:
    batch, owner = tx.buffer(Batch), unescape(event.owner)
    for index in event.indexes:
        batch.add_receipt(Receipt(owner, index, event.at))
    batch.head.revise()


@PROJECTION.on(RoutesChanged)
def _change_routes(tx: Tables, event: RoutesChanged) -> None:
    route_index.change(tx, event)
    tx.buffer(Batch).head.revise()


def _facts_for(tx: Tables, batch: Batch, act: Act) -> LandingFacts:
    if act.actor is None:
        return LandingFacts()
    actor = batch.participant(act.actor)
    if act.target is not None:
        return LandingFacts(actor, relation=attention_index.relation(tx, act.actor, act.target))
    if act.kind != "say":
        return LandingFacts(actor)
    if act.reach == "bell":
        return LandingFacts(actor, batch.standing())

    incoming = batch.incoming_attention(act.actor)
    author = None if act.reply is None else batch.actor_of(act.reply)
    if not (act.mentions or incoming or author):
        return LandingFacts(actor)
    concerned = [*(act.mentions or ()), *(fact.listener for fact in incoming), *filter(None, [author])]
    return LandingFacts(actor, batch.standing_among(concerned), incoming, author)
