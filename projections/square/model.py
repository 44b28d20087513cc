"""The facts that the square's reads return. All are detached and immutable; times are epoch ms."""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import UNSET, Struct

T = TypeVar("T")

Time: TypeAlias = int | float
"""Whole milliseconds, except in a migrated square, which may hold fractions."""

Kind: TypeAlias = Literal["join", "done", "say", "hold", "resume", "read", "listen", "ignore"]
"""The kinds of a public `Activity`. They are part of the keys of recorded steps, so none can be added."""
StoredKind: TypeAlias = Kind | Literal["unlisten"]
Reach: TypeAlias = Literal["bell", "mention", "reply", "attention"]
RouteKind: TypeAlias = Literal["opencode-server", "codex-queue", "claude-native", "paseo"]

MAX_INDEX = 2**53 - 1
"""The greatest integer that every JSON reader holds exactly."""

PUBLIC_KINDS: tuple[Kind, ...] = ("say", "done")
VISIBLE_KINDS: tuple[Kind, ...] = ("join", "done", "say", "hold", "resume", "listen", "ignore")


def name_key(name: str) -> str:
    """Return a name's identity: its lower case, with no folding or normalisation."""
    return name.lower()


def as_time(number: float) -> Time:
    """Return a whole time as an integer, whichever way it was stored."""
    return int(number) if number % 1 == 0 and abs(number) <= MAX_INDEX else float(number)


class Header(Struct, frozen=True):
    """The square's limits and running totals."""

    built: int
    """The stream version of the event that built the square. It changes when the square is reset."""
    revision: int
    """Rises by one with each transaction that changes the square."""
    next_index: int
    hard_cap: int | None
    throttle: int | None
    last_index: int = -1
    last_public: int = -1
    """The latest say or done."""
    last_hold_change: int = -1
    """The latest hold or resume."""
    activity_count: int = 0
    """Every activity but `read`."""
    say_count: int = 0
    peak_at: float | None = None
    """The greatest time of any activity, which need not be the last one's."""


class Context(Struct, frozen=True):
    """What a newcomer is told: the builder's own lines, and the guides."""

    preamble: tuple[str, ...]
    warmup: tuple[str, ...]


class Act(Struct, frozen=True):
    """An activity as it is stored. A field that its kind lacks, or that was absent, is `None`."""

    kind: StoredKind
    actor: str | None
    at: Time
    index: int = -1
    body: str | None = None
    mentions: tuple[str, ...] | None = None
    reach: Literal["bell"] | None = None
    reply: int | None = None
    target: str | None = None
    through: int | None = None
    ordinal: int | None = None
    """Which of its actor's says, or joins, this is. It is derived when the activity lands."""


class ActivityHead(Struct, frozen=True):
    """An activity without its text."""

    index: int
    at: Time
    kind: StoredKind
    actor: str | None
    reach: Literal["bell"] | None
    reply: int | None
    ordinal: int | None
    last_public: int
    """The latest say or done up to and including this activity, or -1."""
    version: int
    """Where its event is in the square's stream."""


class ParticipantFact(Struct, frozen=True):
    """Anyone who has ever acted, under the spelling that they first used."""

    name: str
    first_index: int
    last_index: int
    last_active_at: Time
    joined: bool = False
    done: bool = False
    say_count: int = 0
    join_count: int = 0
    last_join_index: int = -1
    last_bell_at: Time | None = None
    directed_count: int = 0
    """How many says have ever reached them."""
    unseen_count: int = 0
    """How many of those have no receipt."""
    pending_count: int = 0
    """How many since their latest join have no receipt. It is zero once they have left."""


class Headcount(Struct, frozen=True):
    """How many names are on the roster, and in which state."""

    known: int
    standing: int
    done: int


class AttentionFact(Struct, frozen=True):
    """A record that one participant listens to, or ignores, a name."""

    listener: str
    target: str
    kind: Literal["listen", "ignore"]
    since_index: int


class Recipient(Struct, frozen=True):
    """Someone whom a say reached, and how."""

    name: str
    route: Reach


class DirectedHead(Struct, frozen=True):
    """A say as one recipient got it, without its text."""

    index: int
    at: Time
    actor: str
    route: Reach
    seen: bool
    ordinal: int
    """Which of the says that reached this recipient it is."""


class PendingGroup(Struct, frozen=True):
    """A say, with everyone standing who has yet to see it."""

    index: int
    at: Time
    actor: str
    recipients: tuple[Recipient, ...]


class Receipt(Struct, frozen=True):
    """A record that `owner`, in exactly this spelling, has seen the activity at `index`."""

    owner: str
    index: int
    at: Time


class ReceiptFacts(Struct, frozen=True):
    """When one owner last saw something, and the furthest activity that they have seen."""

    latest_at: Time | None = None
    latest_index: int = -1
    """The greatest index seen that holds an activity with an actor."""


class LeaseFilter(Struct, frozen=True, omit_defaults=True):
    """What a waiting catch will take."""

    participants: tuple[str, ...] | None = None
    mention: str | None = None


class CatchLease(Struct, frozen=True, omit_defaults=True):
    """A lease that shows that a catch is waiting."""

    lease_id: str
    heartbeat_at: Time
    expires_at: Time
    filter: LeaseFilter | None = None


class Route(Struct, frozen=True):
    """A way to wake a participant's session. Only a migrated one has `extra` or an odd `epoch`."""

    location: str
    participant: str
    session_id: str
    channel: str
    kind: RouteKind
    address: dict[str, str]
    updated_at: Time
    epoch: Any = UNSET
    extra: dict[str, Any] = {}


class ActivityFilter(Struct, frozen=True):
    """Every field given must hold. A sequence matches any of its items, so an empty one matches nothing."""

    after: int = -1
    before: int | None = None
    indexes: Sequence[int] | None = None
    kinds: Sequence[Kind] | None = None
    actors: Sequence[str] | None = None
    exact_actors: bool = False
    has_actor: bool = False
    after_at: Time | None = None


class DirectedFilter(Struct, frozen=True):
    """Which of the says that reached one recipient to read."""

    after: int = -1
    before: int | None = None
    unseen_only: bool = False
    senders: Sequence[str] | None = None
    addressed_only: bool = False
    """Leave out what arrived only because the recipient listens."""


class Page(Struct, Generic[T], frozen=True):
    """Items in ascending order, and whether more match in the direction of reading."""

    items: list[T]
    has_more: bool
