"""What operations return. As JSON their fields are in camel case, and absent ones are left out."""

from typing import Literal, TypeAlias

from msgspec import Struct

from projections.square.model import Act, Kind, Recipient, Time, name_key
from square.rules.names import activity_id, parse_id

Perception: TypeAlias = Literal["full", "presence"]
Availability: TypeAlias = Literal["working", "idle", "paused", "away", "dead"]
"""An agent is `paused` by the brake, `away` once its session has ended, and `dead` if its host was killed."""


class Result(Struct, frozen=True, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    """The base of every result."""


class Activity(Result, frozen=True):
    """Something that happened in the square."""

    id: str
    at: Time
    kind: Kind
    actor: str | None
    mentions: tuple[str, ...]
    body: str | None = None
    reach: Literal["bell"] | None = None
    reply: str | None = None
    target: str | None = None
    number: int | None = None
    """Which of its speaker's says this is."""
    perception: Perception | None = None
    """Set where there is a viewer. With `presence` they see that it was said, and not the body."""

    @property
    def index(self) -> int:
        """The number in its id."""
        return parse_id(self.id)


def activity_of(act: Act, perception: Perception | None = None) -> Activity:
    """Return the public form of a stored activity."""
    return Activity(
        activity_id(act.index),
        act.at,
        "read" if act.kind == "unlisten" else act.kind,  # Both are marks that history leaves out.
        act.actor,
        act.mentions or (),
        None if perception == "presence" else act.body,
        act.reach,
        None if act.reply is None else activity_id(act.reply),
        act.target,
        act.ordinal if act.kind == "say" else None,
        perception,
    )


class Acted(Result, frozen=True):
    """The activity that was recorded, or None if the square already was as asked."""

    activity: Activity | None


class Entered(Result, frozen=True):
    """The result of a join. `participant_count` counts those who are standing or done."""

    participant: str
    activity: Activity | None
    kind: Literal["joined", "reconnected", "taken-over"]
    participant_count: int


class Delivery(Result, frozen=True):
    """How waking went, counted in sessions. Whatever it says, the words are stored and can be caught."""

    attempted: int
    accepted: int
    failed: int
    unknown: int
    """The host did not answer in time, so it may or may not have been woken."""
    not_capable: int
    """Their routes are of a kind that this process cannot use."""


NOBODY_WOKEN = Delivery(0, 0, 0, 0, 0)


class Expressed(Result, frozen=True):
    """A say, and whom it reached."""

    activity: Activity
    audience: tuple[Recipient, ...]
    reply_author_not_here: str | None = None
    waited: bool = False
    """Whether a hold or the throttle had to pass first."""
    rejoined: bool = False
    """Whether the speaker had left, and was brought back to say this."""
    delivery: Delivery | None = None
    """Set once the say has committed."""
    notice: "Expressed | None" = None
    """What a flow said back in the same commit, if this did not count as the answer that it waits for."""
    reminder: str | None = None
    """How to finish, if this reported progress on a task. Only the speaker is told."""
    availability: dict[str, Availability] | None = None
    """What each agent of the audience was doing, where that is known."""


class Caught(Result, frozen=True):
    """Says that were directed at the viewer, and now count as seen."""

    activities: tuple[Activity, ...]
    consumed_through: str | None
    """The last activity before the first say, since their latest join, that the viewer has not seen."""
    remaining: int
    idle_expired: bool


class ParticipantStatus(Result, frozen=True):
    """The state of one participant. `activity_count` counts their says."""

    name: str
    state: Literal["active", "done", "not joined"]
    presence: Literal["watching", "active", "done", "never-joined"]
    activity_count: int
    last_active_at: Time
    unread_activity_count: int
    """How many says reached them from the first unseen one on, including any later ones that they saw."""
    pending_mention_count: int
    """Says for them that they have not seen, since their latest join."""
    listening: tuple[str, ...]
    availability: Availability | None = None
    """What an agent is doing, where that is known."""


class Status(Result, frozen=True):
    """The square at a glance. `latest_act` is the last say or done."""

    now: int
    hard_cap: int | None
    active_count: int
    done_count: int
    hold_active: bool
    participants: tuple[ParticipantStatus, ...]
    throttle_per_minute: int | None = None
    hold_reason: str | None = None
    hold_actor: str | None = None
    hold_at: Time | None = None
    latest_act: Activity | None = None


class Hold(Result, frozen=True):
    """Who holds the square, and why."""

    by: str | None
    reason: str | None = None


class Member(Result, frozen=True):
    """A participant in a snapshot."""

    name: str
    state: Literal["joined", "done"]
    consumed_through: str | None
    watching: bool
    listening: tuple[str, ...]


class Snapshot(Result, frozen=True):
    """The square at one moment. It copies every receipt, and stays usable after the square is closed."""

    context: str
    act_count: int
    hard_cap: int | None
    held: Hold | None
    participants: tuple[Member, ...]
    receipts: frozenset[tuple[str, int]]
    throttle_per_minute: int | None = None

    def delivered(self, name: str, id: str) -> bool:
        """Return whether a participant had seen an activity."""
        owner = next((one.name for one in self.participants if name_key(one.name) == name_key(name)), name)
        return (owner, parse_id(id)) in self.receipts
