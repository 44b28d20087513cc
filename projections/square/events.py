"""Everything that can happen in a square. All of it goes to one stream, with its text escaped."""

from typing import Literal

from msgspec.structs import asdict

from journal import Event
from projections.square.model import Act, Kind, Route, StoredKind, Time
from projections.square.text import escape, has_escapes, unescape

STREAM = "square"


class Built(Event, tag="square.built", omit_defaults=True):
    """An empty square, in place of any before it. A migration starts it at the old file's counters."""

    hard_cap: int | None
    throttle: int | None
    preamble: tuple[str, ...]
    warmup: tuple[str, ...]
    revision: int = 0
    next_index: int = 0


class Landed(Event, omit_defaults=True):
    """What all activities have. Only a migrated hold or resume lacks an actor."""

    index: int
    at: Time
    actor: str | None


class Joined(Landed, tag="square.joined"):
    """Someone came in, or came back."""


class Left(Landed, tag="square.left"):
    """Someone is done. Only a migrated one has a body."""

    body: str | None = None


class Said(Landed, tag="square.said"):
    """Someone spoke. Whom it reached follows from the square as it then stood."""

    body: str
    mentions: tuple[str, ...] | None = None
    reach: Literal["bell"] | None = None
    reply: int | None = None


class Held(Landed, tag="square.held"):
    """Nobody may speak until someone resumes. The body is the reason."""

    body: str | None = None


class Resumed(Landed, tag="square.resumed"):
    """The hold is over."""


class Listened(Landed, tag="square.listened"):
    """The actor gets all that the target says from now on, or with `stop` no longer does."""

    target: str
    stop: bool = False
    """An event of its own would make every older square rebuild its tables before it could be read."""


class Ignored(Landed, tag="square.ignored"):
    """The actor gets nothing but bells from the target from now on."""

    target: str


class Read(Landed, tag="square.read"):
    """A mark that old files hold. It is kept, and acknowledges nothing."""

    through: int


class Seen(Event, tag="square.seen"):
    """Receipts: the owner has been shown these activities for the first time."""

    owner: str
    indexes: tuple[int, ...]
    at: Time


class RoutesChanged(Event, tag="square.routes_changed", omit_defaults=True):
    """Routes were dropped, by their slot, and others were put at the end."""

    removed: tuple[int, ...] = ()
    added: tuple[Route, ...] = ()


ACTIVITY_EVENTS: dict[Kind, type[Landed]] = {
    "join": Joined,
    "done": Left,
    "say": Said,
    "hold": Held,
    "resume": Resumed,
    "listen": Listened,
    "ignore": Ignored,
    "read": Read,
}
_KINDS: dict[type[Event], Kind] = {event: kind for kind, event in ACTIVITY_EVENTS.items()}


def event_of(act: Act) -> Landed:
    """Return the event that records an activity."""
    if act.kind == "listen" or act.kind == "unlisten":
        return escape(Listened(act.index, act.at, act.actor, act.target or "", stop=act.kind == "unlisten"))
    event = ACTIVITY_EVENTS[act.kind]
    return event(*[escape(getattr(act, field)) for field in event.__struct_fields__])


def act_of(event: Event, ordinal: int | None = None) -> Act:
    """Return the activity that an event records."""
    fields = asdict(unescape(event) if has_escapes(event) else event)
    kind: StoredKind = "unlisten" if fields.pop("stop", False) else _KINDS[type(event)]
    return Act(kind, ordinal=ordinal, **fields)
