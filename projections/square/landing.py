"""How one activity changes the square's state, which is called its *landing*.

Live writes, rebuilds, migration and the doctor all come through `derive_landing`. It checks no
rules. Whether an activity was allowed is decided before it is recorded, and a migrated history may
hold what nobody would be allowed today, such as a say before any join.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from projections.square.model import Act, AttentionFact, ParticipantFact, Reach, Recipient, name_key


class LandingFacts(Struct, frozen=True):
    """The parts of the square's state, before an activity, that its landing depends on."""

    actor: ParticipantFact | None = None
    standing: Sequence[str] = ()
    """For a say: those standing whom it might reach, in roster order."""
    incoming: Sequence[AttentionFact] = ()
    """For a say: who listens to or ignores its actor."""
    reply_author: str | None = None
    relation: AttentionFact | None = None
    """For a listen or an ignore: whether its actor already listens to or ignores its target."""


class LandingEffect(Struct, frozen=True):
    """The changes that an activity makes to the tables."""

    participant: ParticipantFact | None = None
    ordinal: int | None = None
    audience: Sequence[Recipient] = ()
    attention: AttentionFact | None = None
    stops_listening: bool = False
    unlistens: str | None = None


def derive_landing(act: Act, facts: LandingFacts) -> LandingEffect:
    """Return the effect of an activity on the square that `facts` describes."""
    if act.actor is None:
        return LandingEffect()
    before = facts.actor or ParticipantFact(act.actor, act.index, act.index, act.at)
    actor = replace(before, last_index=act.index, last_active_at=max(before.last_active_at, act.at))
    match act.kind:
        case "say":
            actor = replace(actor, say_count=actor.say_count + 1)
            if act.reach == "bell" and (actor.last_bell_at is None or actor.last_bell_at < act.at):
                actor = replace(actor, last_bell_at=act.at)
            return LandingEffect(actor, actor.say_count, _audience(act, actor.name, facts))
        case "join":
            joins = actor.join_count + 1
            actor = replace(
                actor, joined=True, done=False, join_count=joins, last_join_index=act.index, pending_count=0
            )
            return LandingEffect(actor, joins)
        case "done":
            actor = replace(actor, joined=False, done=True, pending_count=0)
            return LandingEffect(actor, stops_listening=True)
        case "listen" | "ignore" if facts.relation is None or facts.relation.kind != act.kind:
            assert act.target is not None
            return LandingEffect(actor, attention=AttentionFact(actor.name, act.target, act.kind, act.index))
        case "unlisten":
            return LandingEffect(actor, unlistens=act.target)
        case _:
            return LandingEffect(actor)


def _audience(say: Act, speaker: str, facts: LandingFacts) -> list[Recipient]:
    if not facts.standing:
        return []
    reachable = {name_key(name): name for name in facts.standing if name != speaker}
    if say.reach == "bell":
        return [Recipient(name, "bell") for name in reachable.values()]

    attention = {name_key(fact.listener): fact.kind for fact in facts.incoming}
    candidates: list[tuple[str, Reach]] = [(name_key(name), "mention") for name in say.mentions or ()]
    if facts.reply_author is not None:
        candidates.append((name_key(facts.reply_author), "reply"))
    candidates += [(key, "attention") for key in reachable if attention.get(key) == "listen"]
    # Taking a name out of `reachable` leaves its first route, which is its strongest, as the only one.
    return [
        Recipient(reachable.pop(key), route)
        for key, route in candidates
        if key in reachable and attention.get(key) != "ignore"
    ]
