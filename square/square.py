"""`Square`, which builds or opens a square and reads it.

Every command loads this module, so what only a build, a history or a stream needs is imported there.
"""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack
from typing import Literal, Self

from msgspec.structs import replace

from journal import Clock, Journal, Location
from journal.journal import Mode
from projections import square as facts
from projections.square.model import VISIBLE_KINDS
from square import holds
from square.availability import with_availability
from square.errors import SquareError, invalid
from square.limits import DEFAULT_TIMINGS, Timings, check_count
from square.participant import Participant
from square.reading import views
from square.reading.opening import attach_square, open_journal
from square.results import Activity, ParticipantStatus, Snapshot, Status, activity_of
from square.rules import roster
from square.writing import operations


class Square:
    """A conversation in a journal. Get one from `build`, `open` or `in_memory`.

    Those take a location or an open `Journal`, which flows may share and which stays the caller's to
    close. Threads may share a square, and any number of processes may open the same one.
    """

    def __init__(self, journal: Journal, timings: Timings, cleanup: ExitStack) -> None:
        self.journal = journal
        self.timings = timings
        self._cleanup = cleanup

    @classmethod
    def build(
        cls,
        location: Location | Journal,
        context: str,
        *,
        cap: int | None = None,
        throttle: int | None = None,
        template: str | None = None,
        force: bool = False,
        clock: Clock | None = None,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> Self:
        """Start a square, with Markdown that tells newcomers what it is for.

        `cap` limits each participant's says, and `throttle` everyone's in a minute. `force` starts
        afresh where there is a square already; the old one's events stay in the log.
        """
        from square.guides import compose

        for what, limit in (("cap", cap), ("throttle", throttle)):
            if limit is not None:
                check_count(limit, what)
        text = compose(context, template)
        with ExitStack() as cleanup:
            try:
                journal = _journal_at(location, "create", clock, cleanup)
            except SquareError as refusal:
                if refusal.facts.get("reason") == "not_a_square" and not force:
                    raise SquareError("conflict", refusal.message, refusal.facts) from None
                raise
            journal.attach(projections=[facts.PROJECTION])
            with journal.write() as tx:
                operations.build(tx, text, cap=cap, throttle=throttle, force=force)
                holds.wake_held_flows(tx)
            return cls(journal, timings, cleanup.pop_all())

    @classmethod
    def open(
        cls,
        location: Location | Journal,
        *,
        read_only: bool = False,
        clock: Clock | None = None,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> Self:
        """Open a square that has been built. Nothing is created, and a refused file is left as it was."""
        with ExitStack() as cleanup:
            journal = _journal_at(location, "read" if read_only else "write", clock, cleanup)
            return cls(attach_square(journal), timings, cleanup.pop_all())

    @classmethod
    def in_memory(
        cls,
        context: str,
        *,
        cap: int | None = None,
        throttle: int | None = None,
        template: str | None = None,
        clock: Clock | None = None,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> Self:
        """Start a square that lasts until it is closed, and that only this process sees."""
        return cls.build(
            ":memory:", context, cap=cap, throttle=throttle, template=template, clock=clock, timings=timings
        )

    def join(self, name: str, *, takeover: bool = False) -> Participant:
        """Join under a name, unless it is standing already, and return its handle."""
        participant = self.participant(name)
        participant.join(takeover=takeover)
        return participant

    def participant(self, name: str) -> Participant:
        """Return a name's handle without joining."""
        return Participant(self.journal, name, self.timings)

    def history(
        self,
        *,
        limit: int | None = None,
        order: Literal["asc", "desc"] = "asc",
        before: str | None = None,
        after: str | None = None,
        from_: str | Iterable[str] | None = None,
        mention: str | None = None,
        grep: str | None = None,
        fixed: str | None = None,
    ) -> list[Activity]:
        """Return the last `limit` activities that pass every filter, or the first ones `after` an id.

        `mention` keeps the says that reached a participant. `grep` is a regular expression and `fixed`
        a plain text, sought in the id, actor and body of says and dones, ignoring case.
        """
        from square.reading.history import Query, history

        senders = None if from_ is None else roster.as_names(from_)
        with self.journal.read() as tx:
            return history(tx, Query(limit, order, before, after, senders, mention, grep, fixed)).activities

    def thread(self, id: str) -> list[Activity]:
        """Return the say that began an activity's thread and every reply under it, oldest first."""
        from square.reading.threads import thread

        with self.journal.read() as tx:
            return thread(tx, id).activities

    def stream(
        self, *, for_: str | None = None, last: int = 0, after: str | None = None
    ) -> Iterator[Activity]:
        """Yield each activity from now until the square is closed, or only the says that reach `for_`.

        `last` starts so many back, and `after` starts after an id. Nothing is marked as seen.
        """
        from square.reading.stream import ActivityStream

        activities = ActivityStream(self.journal, recipient=for_, last=last, after=after)
        return (activity_of(act) for act, _ in activities if act.kind in VISIBLE_KINDS)

    def astream(
        self, *, for_: str | None = None, last: int = 0, after: str | None = None
    ) -> AsyncIterator[Activity]:
        """Like `stream`, without blocking the event loop."""
        from square.reading.stream import ActivityStream

        activities = ActivityStream(self.journal, recipient=for_, last=last, after=after)
        return (activity_of(act) async for act, _ in activities if act.kind in VISIBLE_KINDS)

    def status(self) -> Status:
        """Return the square at a glance."""
        with self.journal.read() as tx:
            status = views.status(tx, self.timings)
        return replace(
            status, participants=tuple(with_availability(self.journal, status.participants, self.timings))
        )

    def participants(self) -> list[ParticipantStatus]:
        """Return the status of every participant, the most recently active first."""
        with self.journal.read() as tx:
            statuses = views.participants(tx, self.timings)
        return with_availability(self.journal, statuses, self.timings)

    def snapshot(self) -> Snapshot:
        """Return a detached copy of the square's state. Its cost grows with the number of receipts."""
        with self.journal.read() as tx:
            return views.snapshot(tx, self.timings)

    def close(self) -> None:
        """Close the journal, if the square opened it. Closing twice is harmless."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Square({self.journal.location!r})"


def _journal_at(location: Location | Journal, mode: Mode, clock: Clock | None, cleanup: ExitStack) -> Journal:
    if not isinstance(location, Journal):
        return cleanup.enter_context(open_journal(location, mode, clock))
    if clock is not None and clock is not location.clock:
        raise invalid("an open journal has its own clock: give the clock to Journal(...)")
    return location
