"""Retrying, cancelling or resuming all the runs that match a filter.

The runs are listed first, and then taken oldest first, so that a parent comes before its children. Each is
judged again in the short transaction that changes it. A dry run does the same work, and rolls it back.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import get_args

from msgspec import Struct

from flowkit.errors import Refused, RunNotFound
from flowkit.runs import repair, transitions
from flowkit.runs.lookup import existing
from flowkit.runs.topics import ending_topic
from flowkit.runs.views import is_resumable, why_waiting
from journal import Journal, Transaction, WriteTransaction
from journal.maintenance.progress import Progress
from projections.flows import Run, Status, links, schedules, search, waits
from projections.flows.events import ChildLinked, QueuedBy, stream_of
from projections.flows.json_view import JsonView
from projections.flows.search import Filter

RUNS_PER_COMMIT = 100


class Refusal(JsonView, Struct, frozen=True):
    """A run that was left as it was, with the code and the message of its `Refused`."""

    run: str
    code: str
    message: str


class BulkReport(JsonView, Struct, frozen=True):
    """What became of the runs that matched, or in a dry run, what would."""

    json_fields = ("matched", "done", "left_to_parents", "refused", "reasons", "refusals", "dry_run")

    matched: int
    done: int
    left_to_parents: int
    """Children of runs that were retried. A parent retries those that it still needs."""
    refusals: tuple[Refusal, ...]
    dry_run: bool

    @property
    def refused(self) -> int:
        """How many were left as they were."""
        return len(self.refusals)

    @property
    def reasons(self) -> dict[str, int]:
        """How many were refused with each code, the commonest first."""
        return dict(Counter(each.code for each in self.refusals).most_common())

    def __repr__(self) -> str:
        return f"<{self.done:,} of {self.matched:,} runs done; refused: {self.reasons or 'none'}>"


class _RollBack(Exception):
    pass


class BulkChange:
    """One pass over the runs that match. A subclass says what is done to each."""

    stage = ""

    def __init__(self, wanted: Filter, by: str) -> None:
        self.taken: list[str] = []
        """The runs that were done or left to their parents, oldest first."""
        self._wanted = wanted
        self._by = by
        self._done: set[str] = set()
        self._left_to_parents: set[str] = set()
        self._refusals: list[Refusal] = []
        self._start_position = 0

    def apply(
        self, journal: Journal, *, dry_run: bool, progress: Progress, only: Sequence[str] | None = None
    ) -> BulkReport:
        """Change the runs that match, or `only` those that an earlier pass has taken, if they still do."""
        with journal.read() as tx:
            self._start_position, ids = tx.position, oldest_first(tx, self._wanted) if only is None else only
        for start in range(0, len(ids), RUNS_PER_COMMIT):
            with suppress(_RollBack), journal.write() as tx:
                for id in ids[start : start + RUNS_PER_COMMIT]:
                    self._try(tx, id)
                if dry_run:
                    raise _RollBack
            progress(self.stage, min(start + RUNS_PER_COMMIT, len(ids)), len(ids))
        return BulkReport(
            len(ids), len(self._done), len(self._left_to_parents), tuple(self._refusals), dry_run
        )

    def _try(self, tx: WriteTransaction, id: str) -> None:
        try:
            tx.isolated(lambda _: self._change(tx, existing(tx, id)))
        except (Refused, RunNotFound) as refusal:
            self._refusals.append(Refusal(id, refusal.code, str(refusal)))
        else:
            self.taken.append(id)
            if id not in self._left_to_parents:
                self._done.add(id)

    def _change(self, tx: WriteTransaction, run: Run) -> None:
        raise NotImplementedError

    def _require_match(self, run: Run) -> None:
        if not self._wanted.matches(run):
            raise Refused("changed", f"run {run.id!r} has become {run.status} since it was listed")


class BulkRetry(BulkChange):
    stage = "retrying"

    def __init__(self, wanted: Filter, by: str, repeat: Collection[str]) -> None:
        super().__init__(wanted, by)
        self._repeat = repeat
        self._awaited_by: dict[str, set[str]] = {}

    def _change(self, tx: WriteTransaction, run: Run) -> None:
        # Alone, such a child could do what its parent has given up, or has since done in another way.
        if run.parent and run.id in self._awaited(tx, run.parent):
            if run.parent in self._done or run.parent in self._left_to_parents:
                self._left_to_parents.add(run.id)
                return
            if run.status.ended or not waits.waiting_on(tx, ending_topic(run.id)):
                raise Refused("child", f"run {run.id!r} is a step of run {run.parent!r}: retry that one")
        self._require_match(run)
        if run.status in (Status.COMPLETED, Status.CANCELLED) and not self._wanted.statuses:
            raise Refused("not_failed", f"run {run.id!r} is {run.status}: to retry it, select that status")
        if run.status.ended and (other := _overlapping_run(tx, run)):
            message = (
                f"its schedule allows no overlap, and run {other!r} is open: retry again when that has ended"
            )
            raise Refused("overlap", message)
        self._retry(tx, run)

    def _retry(self, tx: WriteTransaction, run: Run) -> None:
        repair.retry(tx, run.id, repeat=self._repeat, by=self._by)

    def _awaited(self, tx: Transaction, parent: str) -> set[str]:
        if parent not in self._awaited_by:  # The table of links forgets this at each new round.
            linked = (each.event for each in tx.events(stream=stream_of(parent), types=[ChildLinked]))
            self._awaited_by[parent] = {
                link.child for link in linked if isinstance(link, ChildLinked) and link.awaited
            }
        return self._awaited_by[parent]


class BulkCancel(BulkChange):
    stage = "cancelling"

    def _change(self, tx: WriteTransaction, run: Run) -> None:
        if run.cancelling and run.resumed > self._start_position:  # It has gone with its parent.
            return
        if run.status.ended:
            raise Refused("ended", f"run {run.id!r} had ended already: it is {run.status}")
        if run.cancelling:
            raise Refused("cancelling", f"run {run.id!r} is being cancelled already")
        if _serves_an_undo(tx, run):
            raise Refused("undoing", f"run {run.id!r} does the work of an undo: cancel it by its id")
        self._require_match(run)
        if others := [id for id in sorted(transitions.awaiting(tx, run.id)) if id != run.parent]:
            raise Refused(
                "shared", f"run {others[0]!r} awaits run {run.id!r} too: cancel that one, or this by its id"
            )
        transitions.cancel(tx, run.id, by=self._by)


class BulkResume(BulkChange):
    stage = "resuming"

    def _change(self, tx: WriteTransaction, run: Run) -> None:
        self._require_match(run)
        if not is_resumable(tx, run):
            why = why_waiting(tx, run) or f"it is {run.status}"
            raise Refused("nothing_to_resume", f"resuming would not help run {run.id!r}: {why}")
        repair.resume(tx, run.id, by=self._by)


def oldest_first(tx: Transaction, wanted: Filter) -> list[str]:
    """Return the ids of the runs that match, in the order of the log."""
    return [id for _, id in sorted((run.position, run.id) for run in search.matching(tx, wanted))]


def _overlapping_run(tx: Transaction, run: Run) -> str | None:
    schedule = schedules.find(tx, run.labels["schedule"]) if "schedule" in run.labels else None
    if schedule is None or schedule.overlap == "allow":
        return None
    return next(iter(schedules.open_runs(tx, schedule.name, get_args(QueuedBy), 1)), None)


def _serves_an_undo(tx: Transaction, run: Run) -> bool:
    while run.parent is not None:
        if links.is_by_undo(tx, run.parent, run.id):
            return True
        run = existing(tx, run.parent)
    return False
