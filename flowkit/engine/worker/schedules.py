"""Firing cron schedules: the times that have come are queued, and then those that may start are started.

All that is decided is decided from the journal, in the commit that acts on it. So any number of workers
may hold a schedule, and every time is taken once.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import islice, takewhile
from typing import Any, Literal, get_args

from flowkit.definition.declaration import Declaration
from flowkit.definition.nodes import Call, Node
from flowkit.definition.references import Known
from flowkit.engine.logs import log
from flowkit.engine.worker.triggers import Starter
from flowkit.errors import DeclarationError
from flowkit.runs import transitions
from flowkit.runs.admission import checked_priority
from flowkit.runs.labelling import checked_new_labels
from flowkit.runs.overlap import (
    TIMES_PER_COMMIT,
    OverlapDecision,
    blocking_run,
    decide_overlap,
    earlier_run,
)
from flowkit.runs.timetable import Timetable
from flowkit.runs.topics import SCHEDULES
from flowkit.values.masking import masked, refuse_secret
from journal import Journal, Transaction, WriteTransaction
from journal.common.names import name_fault
from journal.common.terminal import one_line
from journal.errors import StorageFailed
from projections.flows import events as e
from projections.flows import schedules
from projections.flows.schedules import StoredSchedule, Time

MAX_NAME_CHARACTERS = 200
LATE_MS = 60_000
"""How late a time must be to count as missed."""

_CORRECTION_MS = 3 * 3_600_000
"""A clock that goes back further than this was wrong before, and is not waited for."""

_EVENTS_PER_LOOK = 16
"""To look at one schedule costs about as much as to read this many events."""

_BlockedBy = Literal["nothing", "its runs", "anything"]
_Logs = list[Callable[[], None]]
"""Lines to log once the commit is durable."""


class Schedule:
    """One schedule's code and times. Its policies are read from the journal, where the newest stand."""

    def __init__(
        self,
        name: str,
        node: Node[Any] | Callable[[datetime], Node[Any]],
        cron: str,
        tz: str,
        missed: e.Missed,
        overlap: e.Overlap,
        labels: Mapping[str, str] | None,
        priority: int | None,
    ) -> None:
        if fault := name_fault(name, "a schedule's name", MAX_NAME_CHARACTERS):
            raise DeclarationError(fault)
        if missed not in get_args(e.Missed):
            raise DeclarationError(f"missed is 'latest', 'all' or 'skip', not {missed!r}")
        if overlap not in get_args(e.Overlap):
            raise DeclarationError(f"overlap is 'allow', 'skip', 'queue' or 'cancel', not {overlap!r}")
        self.name = name
        # These stay with the code. In the schedule's own stream, a label would outlast an erasure.
        self._labels = ({} if labels is None else checked_new_labels(labels)) | {"schedule": name}
        self._priority = 0 if priority is None else checked_priority(priority)
        self._timetable = Timetable(name, cron, tz)
        self._stream = schedules.stream_of(name)
        self._corrected_at: int | None = None
        self._node_for: Callable[[datetime], Node[Any]] = (lambda _: node) if isinstance(node, Node) else node
        sample = (
            None
            if isinstance(node, Declaration) and not node.contract.signature.parameters
            else self._node_for(datetime.now(self._timetable.zone))
        )
        if not isinstance(sample, Call):
            raise DeclarationError(
                f"a schedule starts one call of a flow or an action, as in `report()`, not {node!r}"
            )
        for argument in sample.arguments.values():
            if isinstance(argument, Known):
                refuse_secret(argument.data, f"the schedule {name}")
        self.flow = sample.target
        self._declared = e.ScheduleDeclared(self.flow.name, overlap, missed)

    def declare(self, tx: WriteTransaction) -> None:
        """Record whatever differs from what the journal has."""
        if self._stored(tx) is None:
            self._advance(tx, tx.now)
        stored = self._stored(tx)
        if stored and e.ScheduleDeclared(stored.flow, stored.overlap, stored.missed) != self._declared:
            tx.append(self._stream, self._declared)
            tx.ring(SCHEDULES)

    def look(self, tx: Transaction) -> tuple[int | None, _BlockedBy]:
        """Return when there is next something to do, and what else may let a waiting time start."""
        if (stored := self._stored(tx)) is None:
            return None, "nothing"
        decision = decide_overlap(tx, stored)
        if decision is not None and any(decision):
            return tx.now, "anything"
        due_at = next(self._times(stored, tx.now), None)
        if decision is None:
            return due_at, "nothing"
        behind = blocking_run(tx, stored)
        is_behind_own = stored.overlap != "cancel" and (behind is None or _name_in(behind) == self.name)
        return due_at, "its runs" if is_behind_own else "anything"

    def fire(self, tx: WriteTransaction, start: Starter) -> _Logs:
        if (stored := self._stored(tx)) is None:
            return []
        logs: _Logs = []
        queued = self._queue_times(tx, stored, logs)
        decision = decide_overlap(tx, stored) or OverlapDecision()
        if decision.drop:
            logs.append(
                self._skip(tx, decision.drop, "overlap", "a later time took its place", is_queued=True)
            )
        for id in decision.cancel:
            transitions.cancel(tx, id, by=f"the schedule {self.name}")
            logs.append(partial(log, "warning", "a run is cancelled for its schedule's next", run=id))
        for time in decision.start:
            try:
                node = self._node_for(self._timetable.moment(time.at))
                start(node, id=time.run, labels=self._labels, priority=self._priority)
            except StorageFailed:
                raise
            except (Exception, SystemExit) as error:
                logs.append(self._skip(tx, [time], "error", repr(error), is_queued=True))
            else:
                tx.append(self._stream, e.ScheduleFired(time.run))
        if queued and not any(decision):
            where = {"run": queued[-1].run, "behind": blocking_run(tx, stored) or "a backfill"}
            logs.append(partial(log, "warning", "a scheduled run waits for an earlier one", **where))
        return logs

    def _queue_times(self, tx: WriteTransaction, stored: StoredSchedule, logs: _Logs) -> list[Time]:
        """Take the times that have come, and return those that get a run."""
        passed = list(
            islice(takewhile(lambda at: at <= tx.now, self._times(stored, tx.now)), TIMES_PER_COMMIT + 1)
        )
        if not passed:
            return []
        missed: list[Time] = []
        overlapping: list[Time] = []
        queued: list[Time] = []
        earlier = earlier_run(tx, stored) if stored.overlap == "skip" else None
        for time in map(self._timetable.time, passed[:TIMES_PER_COMMIT]):
            is_late = tx.now - time.at > LATE_MS
            if schedules.is_taken(tx, time.run):
                continue
            if is_late and stored.missed != "all" and (stored.missed == "skip" or time.at != passed[-1]):
                missed.append(time)
            elif earlier and not (is_late and stored.missed == "all"):
                overlapping.append(time)
            else:
                queued.append(time)
                if stored.overlap == "skip":
                    earlier = earlier or time.run
        self._advance(tx, passed[:TIMES_PER_COMMIT][-1])
        self._corrected_at = None
        if missed:
            logs.append(self._skip(tx, missed, "missed", "no worker had the schedule"))
        if overlapping:
            logs.append(self._skip(tx, overlapping, "overlap", f"run {earlier!r} had not ended"))
        if queued:
            tx.append(self._stream, e.ScheduleQueued({time.run: time.at for time in queued}, "clock"))
        return queued

    def _skip(
        self,
        tx: WriteTransaction,
        times: Sequence[Time],
        reason: e.SkipReason,
        detail: str,
        *,
        is_queued: bool = False,
    ) -> Callable[[], None]:
        detail = one_line(masked(detail), 500)
        queued = tuple(time.run for time in times) if is_queued else ()
        tx.append(
            self._stream, e.ScheduleSkipped(times[0].at, times[-1].at, len(times), reason, detail, queued)
        )
        if reason == "error":
            line = "a scheduled run could not be started, and is skipped"
            return partial(log, "error", line, run=times[0].run, error=detail)
        line = "a scheduled time is skipped"
        return partial(log, "warning", line, run=times[-1].run, times=len(times), reason=detail)

    def _advance(self, tx: WriteTransaction, through: int) -> None:
        tx.append(self._stream, e.ScheduleAdvanced(self._timetable.cron, self._timetable.tz, through))

    def _stored(self, tx: Transaction) -> StoredSchedule | None:
        """Return the journal's schedule, unless a newer worker has given it other times."""
        stored = schedules.find(tx, self.name)
        return (
            stored
            if stored and (stored.cron, stored.tz) == (self._timetable.cron, self._timetable.tz)
            else None
        )

    def _times(self, stored: StoredSchedule, now: int) -> Iterator[int]:
        """Yield the times still to be taken."""
        # Kept in memory: written down, two workers whose clocks differ would correct each other for ever.
        if stored.through - now <= _CORRECTION_MS:
            self._corrected_at = None
        elif self._corrected_at is None:
            self._corrected_at = now
        if stored.paused_at is None:
            yield from self._timetable.after(
                stored.through if self._corrected_at is None else self._corrected_at
            )


class Schedules:
    """All of an engine's schedules, as one trigger, which reads only those that may have changed."""

    flows = ()
    topics = (SCHEDULES,)

    def __init__(self) -> None:
        self._by_name: dict[str, Schedule] = {}
        self._due: dict[str, int] = {}
        self._unsure: set[str] = set()
        """Those to read at the next look: they are new, were due, or wait for anything at all."""
        self._behind_own_runs: set[str] = set()
        self._position = self._looked_at = 0
        self._lock = threading.Lock()

    def add(self, schedule: Schedule) -> bool:
        """Return whether it is the first. Any thread may call this."""
        with self._lock:
            is_first = not self._by_name
            self._by_name[schedule.name] = schedule
            self._unsure.add(schedule.name)
            return is_first

    def prepare(self, journal: Journal) -> None:
        pass

    def due_at(self, tx: Transaction) -> int | None:
        with self._lock:
            has_gone_back = tx.now < self._looked_at
            self._unsure.update(
                self._by_name if has_gone_back else schedules.changed_after(tx, self._position)
            )
            self._unsure.update(self._released(tx))
            self._position, self._looked_at = tx.position, tx.now
            for name in list(self._unsure):
                due_at, blocked_by = (
                    self._by_name[name].look(tx) if name in self._by_name else (None, "nothing")
                )
                if due_at is None:
                    self._due.pop(name, None)
                else:
                    self._due[name] = due_at
                self._behind_own_runs.discard(name)
                if blocked_by == "its runs":
                    self._behind_own_runs.add(name)
                if blocked_by != "anything":
                    self._unsure.remove(name)
            return min(self._due.values(), default=None)

    def _released(self, tx: Transaction) -> set[str]:
        """Return those that were behind their own runs, of which one may have ended since."""
        if len(self._behind_own_runs) * _EVENTS_PER_LOOK <= tx.position - self._position:
            return self._behind_own_runs
        ended = tx.events(after=self._position, types=e.ENDINGS) if self._behind_own_runs else ()
        return self._behind_own_runs & {_name_in(e.run_of(record.stream)) for record in ended}

    def fire(self, tx: WriteTransaction, start: Starter) -> Callable[[Journal], None] | None:
        with self._lock:
            due = [name for name, at in self._due.items() if at <= tx.now][:TIMES_PER_COMMIT]
            self._unsure.update(due)
        logs = [line for name in due for line in self._by_name[name].fire(tx, start)]

        def log_each(_: Journal) -> None:
            for line in logs:
                line()

        return log_each if logs else None


def _name_in(run: str) -> str:
    return run.rpartition("@")[0]
