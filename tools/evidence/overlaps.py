"""Made-up histories of one schedule, with crashes, downtime, pauses and backfills, held to its policy.

The rules are checked against the log of the runs and what the trial itself did, not against any table.
"""

import logging
import random
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from flowkit import Node, Refused, action, done, fail, flow, sleep, wait_for
from flowkit.testing import START, TestEngine
from journal import Journal, ManualClock
from projections import flows, verify
from projections.flows import events as e

HOUR = 3_600_000
_POLICIES = ("allow", "skip", "queue", "cancel")
_KINDS = ("quick", "sleeps", "sleeps", "undoes", "fails", "child", "parks")


@action
async def work() -> None:
    pass


@action
async def slow_undo(_: None) -> None:
    await sleep(4000)


@flow
def job(kind: str, seconds: int) -> Node[None]:
    match kind:
        case "sleeps":
            return sleep(seconds)
        case "undoes":
            return work().undo(slow_undo).then(sleep(seconds))
        case "fails":
            return work().undo(slow_undo).then(fail(LookupError()))
        case "child":
            return job.child("undoes", seconds)
        case "parks":
            return wait_for("go").then(done())
    return work()


class _Trial:
    def __init__(self, seed, journal):
        self.seed, self.journal, self.clock = seed, journal, journal.clock
        self.chance = random.Random(seed)
        self.overlap = _POLICIES[seed % len(_POLICIES)]
        self.missed = self.chance.choice(["latest", "all", "skip"])
        self.concurrency = self.chance.randint(1, 3)
        self.workers = []
        self.outside = TestEngine(journal, worker=False)
        self.backfilled, self.triggered, self.pauses = set(), set(), []

    def play(self):
        self._open_workers()
        schedule = self.outside.schedule_handle("s")
        for _ in range(self.chance.randint(4, 14)):
            match self.chance.choice(["time"] * 5 + ["down", "pause", "trigger", "backfill", "signal"]):
                case "time":
                    self._pass(self.chance.randint(1, 6))
                case "down":
                    self.close_workers()
                    self.clock.advance(1800 * self.chance.randint(1, 8))
                    self._open_workers()
                case "pause" if schedule.pause():
                    self.pauses.append([self.clock.now(), None])
                case "pause":
                    self._resume(schedule)
                case "trigger":
                    self.triggered.add(schedule.trigger())
                case "backfill":
                    first = self.clock.now() - self.chance.randint(0, 12) * HOUR
                    ends = (datetime.fromtimestamp(at / 1000, UTC) for at in (first, first + 4 * HOUR))
                    with suppress(Refused):
                        self.backfilled.update(
                            self.outside.backfill("s", *ends, concurrency=self.concurrency).queued
                        )
                case "signal":
                    self._signal()
            self._settle()
        self._resume(schedule)
        self.until = self.clock.now()
        while (view := schedule.info()).waiting or view.backfilling or view.open_runs:
            if self.clock.now() > self.until + 2000 * HOUR:
                return ["it never finishes"]
            # A pause holds what waits, so the times that keep coming are ended in another way.
            self.workers[0].schedule("s", self._node, cron="0 0 1 12 *", overlap=self.overlap)
            self._signal()
            self._pass(2)
        return []

    def close_workers(self):
        while self.workers:
            self.workers.pop().close()

    def _node(self, at):
        chance = random.Random(f"{self.seed} {at}")
        return job(chance.choice(_KINDS), chance.randint(60, 9000))

    def _open_workers(self):
        for _ in range(self.chance.randint(1, 2)):
            crash_at = self.chance.choice([None, self.chance.randint(1, 20)])
            self.workers.append(worker := TestEngine(self.journal, crash_at=crash_at))
            worker.schedule("s", self._node, cron="0 * * * *", missed=self.missed, overlap=self.overlap)

    def _resume(self, schedule):
        if schedule.resume():
            self.pauses[-1][1] = self.clock.now()

    def _pass(self, half_hours):
        for _ in range(half_hours):
            self.clock.advance(1800)
            self._settle()

    def _settle(self):
        before = None
        while before != (before := self._position()):
            for worker in self.workers:
                worker.settle()

    def _position(self):
        with self.journal.read() as tx:
            return tx.position

    def _signal(self):
        for run in self.outside.runs(status="suspended"):
            if run.reason == "signal":
                self.outside.signal(run.id, "go")


def overlap_faults(seed, seen=None):
    """Play the history with this seed, and return the rules that it broke."""
    logging.disable(logging.ERROR)
    with Journal(":memory:", clock=ManualClock(START)) as journal:
        trial = _Trial(seed, journal)
        try:
            faults = trial.play()
        finally:
            trial.close_workers()
            logging.disable(logging.NOTSET)
        faults += map(str, verify(journal, projections=[flows.PROJECTION]).problems)
        records = list(journal.events())
    return [
        *faults,
        *_check_openings(trial, records),
        *_check_times(trial, records, Counter() if seen is None else seen),
    ]


def _check_openings(trial, records):
    """A run counts as open until its child has ended too."""
    roots, order = {}, []
    for record in records:
        id, event = e.run_of(record.stream), record.event
        if isinstance(event, e.ENDINGS):
            del roots[id]
        elif isinstance(event, e.RunStarted) and event.parent:
            roots[id] = event.parent
        elif isinstance(event, e.RunStarted):
            others, roots[id] = set(roots.values()), id
            order += [] if id in trial.backfilled else [id]
            tolerated = trial.backfilled if id in trial.backfilled else set()
            if trial.overlap != "allow" and others - tolerated:
                yield f"{id} overlapped {min(others - tolerated)}"
            if len(others & tolerated) >= trial.concurrency:
                yield f"{id} passed the concurrency of its backfill"
        elif isinstance(event, e.CancelRequested) and (trial.overlap != "cancel" or id in trial.backfilled):
            yield f"{id} was cancelled"
    by_clock = [id for id in order if id not in trial.triggered]
    if by_clock != sorted(by_clock):
        yield f"the times started out of order: {by_clock}"


def _check_times(trial, records, seen):
    started = {e.run_of(each.stream) for each in records if isinstance(each.event, e.RunStarted)}
    skips = [each.event for each in records if isinstance(each.event, e.ScheduleSkipped)]
    seen.update(f"skipped: {skip.reason}" for skip in skips)
    seen.update("cancelled" for each in records if isinstance(each.event, e.RunCancelled))
    allowed = {"missed"} if trial.missed != "all" else set()
    allowed |= {"overlap"} if trial.overlap in ("skip", "cancel") else set()
    yield from (f"a time was skipped: {skip}" for skip in skips if skip.reason not in allowed)
    replaced = {id for skip in skips for id in skip.queued if trial.overlap == "cancel"}
    yield from (f"{id} never ran" for id in trial.backfilled - started | trial.triggered - started - replaced)
    for at in range(START + HOUR, trial.until + 1, HOUR):
        id = f"s@{datetime.fromtimestamp(at / 1000, UTC).isoformat()}"
        if any(paused < at <= resumed for paused, resumed in trial.pauses):
            if id in started - trial.backfilled:
                yield f"{id} ran, though it came in a pause"
        elif id not in started and not any(skip.first <= at <= skip.last for skip in skips):
            yield f"{id} was lost in silence"
