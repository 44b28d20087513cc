"""Everything that the ledger records, with its text escaped as the square's is.

Each day has a stream of its own, so forgetting is pruning the oldest. For that to work no event
depends on an earlier one: `Bound` holds a whole binding, and the others do nothing without one.
"""

from journal import Event
from projections.host.model import DAY_MS, Binding, Ending, Evidence, Seat


def stream_at(at: int) -> str:
    """Return the stream for the events of a time."""
    return f"host/day/{at // DAY_MS}"


class Bound(Event, tag="host.bound"):
    """A session took a name, or showed that it still has it."""

    binding: Binding


class Cancelled(Event, tag="host.cancelled"):
    """The user interrupted the session, and nothing said so far should start it again."""

    seat: Seat
    through: int


class Unbound(Event, tag="host.unbound"):
    """The session no longer has the name."""

    seat: Seat
    ending: Ending


class Attempted(Event, tag="host.attempted"):
    """Something was tried to bring these says to a session."""

    seat: Seat
    indexes: tuple[int, ...]
    evidence: Evidence
