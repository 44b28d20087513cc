"""Waking the idle agents that a say reached, once it has committed."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from journal import Journal, JournalError
from projections import square as facts
from projections.square.model import name_key
from square.availability import availability_of
from square.limits import DEFAULT_TIMINGS, Timings
from square.reading import agents
from square.results import NOBODY_WOKEN, Delivery, Expressed


def wake(journal: Journal, names: Iterable[str], *, timings: Timings = DEFAULT_TIMINGS) -> Delivery:
    """Wake these participants for what they have not seen. Call it outside any write transaction.

    It waits for the hosts' programs, is harmless to repeat, and counts a failure instead of raising it.
    """
    if not (routed := _routed(journal, names)):
        return NOBODY_WOKEN
    from square.delivery.wake import after_say  # Most says wake nobody, and should not pay to load it.

    return after_say(journal, routed, timings)


def wake_audience(journal: Journal, said: Expressed, timings: Timings) -> Expressed:
    """Wake those whom a committed say or its notice reached, and return it with how that went."""
    availability = availability_of(journal, (one.name for one in said.audience), timings) or None
    return replace(said, delivery=wake(journal, _reached(said), timings=timings), availability=availability)


async def awake_audience(journal: Journal, said: Expressed, timings: Timings) -> Expressed:
    """Like `wake_audience`, without blocking the event loop."""
    import asyncio  # Costs a short command more than its work does.

    has_agents = False
    with suppress(JournalError), journal.read() as tx:
        has_agents = agents.has_marks(tx)
    if not has_agents and not _routed(journal, _reached(said)):
        return replace(said, delivery=NOBODY_WOKEN)
    return await asyncio.to_thread(wake_audience, journal, said, timings)


def _reached(said: Expressed) -> list[str]:
    return [one.name for one in (*said.audience, *(said.notice.audience if said.notice else ()))]


def _routed(journal: Journal, names: Iterable[str]) -> set[str]:
    if keys := set(map(name_key, names)):
        # The say has landed, so an error here must not look like a failure to send it.
        with suppress(JournalError), journal.read() as tx:
            return keys.intersection(name_key(route.participant) for route in facts.routes(tx))
    return set()
