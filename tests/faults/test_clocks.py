"""Clocks that jump both ways."""

import random
import threading
from datetime import timedelta
from itertools import count

import pytest

from flowkit import Engine, Node, Status, action, flow, sleep, step
from flowkit.testing import TestEngine
from journal import Clock, Journal, ManualClock
from square import Square, SquareError
from tools.evidence.workload import World, audit, play
from tools.harness.processes import PATIENCE, eventually

NOON = 1_767_268_800_000
MINUTE, HOUR, YEAR = 60_000, 3_600_000, 365 * 86_400_000


class Wandering(Clock):
    """Runs as the system's clock does, and is moved as that is: without telling anyone."""

    offset = 0

    def now(self):
        return super().now() + self.offset


@action
def tick() -> None:
    step().resource(list).append(step().run_id)


@action(rate=(1, 60))
def scarce() -> None:
    pass


@action(tier="irreversible")
def launch() -> None:
    step().resource(list).append("launched")
    assert step().resource(threading.Event).wait(PATIENCE)


@flow
def alarm() -> Node[None]:
    return sleep(timedelta(hours=1)).then(tick())


@pytest.fixture
def ticks():
    return []


@pytest.fixture
def engine(ticks):
    with TestEngine(resources=[ticks], clock=ManualClock(NOON)) as engine:
        yield engine


def jump(engine, to):
    engine.journal.clock.set(to)
    engine.advance(0)


@pytest.mark.parametrize("seed", range(2))
def test_the_workload_keeps_its_promises_while_the_clock_lurches(tmp_path, seed):
    chance, clock, turns = random.Random(seed), ManualClock(NOON), count()

    def lurch_and(call):
        # Back at each of the first calls, which all write. After that more forth than back, so timers end.
        clock.set(clock.now() + chance.randint(-2 * HOUR, -1 if next(turns) < 4 else 3 * HOUR))
        return call()

    with Journal(":memory:", clock=clock) as journal:
        play(journal, world := World(tmp_path / "world", journal), lurch_and)
        assert audit(journal, world) == []
        times = [record.at for record in journal.events()]
    assert times != sorted(times)


def test_a_timer_fires_once_and_never_before_its_time(engine, ticks):
    engine.start(alarm(), id="alarm")
    engine.advance(0)
    for now, expected in [(-YEAR, 0), (HOUR - 1, 0), (YEAR, 1), (0, 1), (HOUR, 1)]:
        jump(engine, NOON + now)
        assert len(ticks) == expected


def test_a_timer_notices_a_jump_that_nobody_announces(ticks):
    with Engine(":memory:", resources=[ticks], clock=(clock := Wandering())) as engine:
        run = engine.start(alarm(), id="alarm")
        eventually(lambda: run.status() is Status.SUSPENDED)
        clock.offset = HOUR
        run.result(PATIENCE)
    assert ticks == ["alarm"]


def test_a_schedule_repeats_no_time_and_catches_up_with_one_run(engine, ticks):
    engine.schedule("hourly", tick(), cron="0 * * * *")
    for now in (HOUR, -HOUR, 0, HOUR, 5 * HOUR + 30 * MINUTE, 4 * HOUR, 6 * HOUR):
        jump(engine, NOON + now)
    assert ticks == [f"hourly@2026-01-01T{hour}:00:00+00:00" for hour in (13, 17, 18)]


def test_a_schedule_goes_on_after_a_clock_that_was_a_year_fast_is_put_right(engine, ticks):
    engine.schedule("daily", tick(), cron="0 13 * * *")
    for now in (YEAR + 2 * HOUR, 0, 24 * HOUR, 25 * HOUR):
        jump(engine, NOON + now)
    assert ticks[-1] == "daily@2026-01-02T13:00:00+00:00"


def test_a_rate_limit_holds_new_work_for_no_longer_because_the_clock_went_back(engine):
    for id in ("first", "second"):
        engine.start(scarce(), id=id)
    engine.advance(0)
    jump(engine, NOON - YEAR)
    late = engine.start(scarce(), id="late")
    engine.advance(0)
    assert late.status() is Status.SUSPENDED
    engine.advance(timedelta(minutes=3))
    assert late.status() is Status.COMPLETED


def test_a_worker_whose_clock_runs_ahead_takes_a_live_run_and_repeats_nothing(location, ticks):
    landed = threading.Event()
    options = {"flows": [launch], "resources": [ticks, landed]}
    with Engine(location, clock=ManualClock(NOON), **options) as slow:
        run = slow.start(launch(), id="launch")
        eventually(lambda: ticks)
        with Engine(location, clock=ManualClock(NOON + HOUR), **options):
            eventually(lambda: run.status() is Status.IN_DOUBT)
            landed.set()
    with Engine(location, worker=False) as reader:
        assert (reader.handle("launch").status(), ticks) == (Status.IN_DOUBT, ["launched"])


def test_a_lone_worker_keeps_its_run_however_the_clock_jumps(location, ticks):
    landed, clock = threading.Event(), ManualClock(NOON)

    def last_renewal():
        with engine.journal.read() as tx:
            return [lease.renewed_at for lease in tx.leases("worker").all()]

    with Engine(location, resources=[ticks, landed], clock=clock) as engine:
        run = engine.start(launch())
        eventually(lambda: ticks)
        for now in (NOON + YEAR, NOON - YEAR):
            clock.set(now)
            eventually(lambda now=now: last_renewal() == [now])
        landed.set()
        run.result(PATIENCE)
    assert ticks == ["launched"]


@pytest.mark.parametrize("set_back", [0, HOUR])
def test_the_throttle_opens_just_when_it_says_that_it_will(set_back):
    with Square.in_memory("Quiet.", throttle=1, clock=(clock := ManualClock(NOON))) as square:
        rei = square.join("rei")
        rei.express("one")
        clock.set(NOON + YEAR)
        rei.express("two")
        for now, wait in [(NOON + YEAR - set_back, MINUTE + set_back), (NOON + YEAR + MINUTE - 1, 1)]:
            clock.set(now)
            with pytest.raises(SquareError) as refused:
                rei.express("three")
            assert refused.value.facts["retry_after_ms"] == wait
        clock.set(NOON + YEAR + MINUTE)
        assert rei.express("three").activity.number == 3
