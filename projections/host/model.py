"""The facts that the ledger's reads return. Times are epoch ms."""

from typing import Literal, TypeAlias

from msgspec import Struct

DAY_MS = 86_400_000
RETENTION_MS = 7 * DAY_MS

Ending: TypeAlias = Literal["left", "retired"]
"""A name `left` by choice, or was `retired` because its session ended."""

Means: TypeAlias = Literal["wake", "presentation"]
Outcome: TypeAlias = Literal[
    "dispatching", "accepted", "unknown", "presented", "clipped", "failed", "released"
]


class Seat(Struct, frozen=True):
    """A name in a square, for one stay: from a join until the next done.

    Indexes start again in a rebuilt square, so whatever is known about an index is kept under a seat.
    """

    location: str
    participant: str
    stay: str


class Binding(Struct, frozen=True):
    """A record that a session has a seat. A name has at most one, and each new one has a higher epoch."""

    seat: Seat
    session_id: str
    channel: str
    epoch: int
    updated_at: int
    after: int
    """The session is shown the says beyond this index."""
    cancelled_through: int = -1
    """Says up to this index wake nobody, because the user interrupted."""
    ended: Ending | None = None


class Evidence(Struct, frozen=True, omit_defaults=True):
    """The outcome of the latest attempt to bring a say to a session by a wake or a presentation."""

    means: Means
    outcome: Outcome
    session_id: str
    at: int
    attempt: int = 1
    claim: str = ""
    """The name of the claim under which a wake is being sent."""
    message: str = ""
