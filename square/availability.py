"""Whether each agent is working, idle, paused, away or dead."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from journal import Journal, JournalError
from square.errors import SquareError
from square.limits import Timings
from square.reading import agents
from square.results import Availability, ParticipantStatus


def availability_of(journal: Journal, names: Iterable[str], timings: Timings) -> dict[str, Availability]:
    """Return what is known of standing names. Only `away` is known of agents of other users and machines."""
    found: dict[str, Availability] = {}
    # This follows a say that has landed, so an error here must not look like a failure to send it.
    with suppress(JournalError, SquareError, OSError):
        with journal.read() as tx:
            marks = {name: agents.mark_of(tx, name) for name in names} if agents.has_marks(tx) else {}
            found = {name: "away" for name in marks if marks[name] == "away" and agents.is_away(tx, name)}
        if here := [name for name, mark in marks.items() if mark == "here"]:
            from square.delivery import health, ledger  # A square without agents should not pay for these.

            if (path := ledger.ledger_path(os.environ)).exists():
                with ledger.Ledger(path, clock=journal.clock, timings=timings, timeout=5) as opened:
                    found |= health.availabilities(opened, journal, here)
    return found


def with_availability(
    journal: Journal, statuses: Sequence[ParticipantStatus], timings: Timings
) -> list[ParticipantStatus]:
    """Return these statuses, each with its availability if that is known."""
    known = availability_of(journal, (one.name for one in statuses if one.state == "active"), timings)
    return [replace(one, availability=known[one.name]) if one.name in known else one for one in statuses]
