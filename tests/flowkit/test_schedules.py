from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from flowkit import action
from flowkit.testing import TestEngine
from journal import ManualClock

NEW_YORK = ZoneInfo("America/New_York")


@action
async def report(day: str) -> str:
    return day


def clock_at(*moment):
    return ManualClock(int(datetime(*moment, tzinfo=NEW_YORK).timestamp() * 1000))


def worker(location, clock, **options):
    engine = TestEngine(location, clock=clock)
    for name, cron in (("early", "30 1 * * *"), ("late", "30 2 * * *")):
        engine.schedule(name, lambda at: report(f"{at:%m-%d}"), cron=cron, tz="America/New_York", **options)
    return engine


def days_of(engine, name):
    runs = [run for run in reversed(engine.runs()) if run.id.startswith(name)]
    return [engine.handle(run.id).poll().value for run in runs]


@pytest.mark.parametrize(
    ("start", "days"),
    [((2026, 3, 7), ["03-07", "03-08", "03-09"]), ((2026, 10, 31), ["10-31", "11-01", "11-02"])],
)
def test_two_workers_start_one_run_a_day_across_a_clock_change(location, start, days):
    clock = clock_at(*start)
    with worker(location, clock) as first, worker(location, clock) as second:
        for _ in range(2 * 66):
            clock.advance(timedelta(minutes=30))
            first.settle()
            second.settle()
        first.settle()
        assert days_of(first, "early") == days_of(first, "late") == days


@pytest.mark.parametrize(
    ("missed", "caught_up"), [("latest", ["06-04"]), ("all", ["06-02", "06-03", "06-04"]), ("skip", [])]
)
def test_times_missed_during_downtime_follow_the_stated_rule(location, missed, caught_up):
    clock = clock_at(2026, 6, 1)
    with worker(location, clock, missed=missed) as engine:
        engine.advance(timedelta(hours=12))
    clock.advance(timedelta(days=3))
    with worker(location, clock, missed=missed) as engine:
        engine.advance(timedelta(days=1))
        assert days_of(engine, "early") == ["06-01", *caught_up, "06-05"]


@pytest.mark.parametrize(("hours", "days"), [(2, ["06-01"]), (48, ["05-31", "06-01"])])
def test_a_clock_set_back_repeats_no_run(location, hours, days):
    clock = clock_at(2026, 6, 1)
    with worker(location, clock) as engine:
        engine.advance(timedelta(hours=2))
        clock.advance(timedelta(hours=-hours))
        engine.advance(timedelta(hours=hours + 1))
        assert days_of(engine, "early") == days


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, "not a cron expression"),
        ({"cron": "* * * * *", "tz": "Mars/Olympus"}, "not a time zone"),
        ({"cron": "* * * * *", "missed": "some"}, "missed is"),
    ],
)
def test_a_bad_schedule_is_refused_and_records_nothing(options, message):
    with TestEngine() as engine:
        with pytest.raises(TypeError, match=message):
            engine.schedule("bad", report("x"), **options)
        assert list(engine.journal.events()) == []


def test_a_name_that_is_given_again_replaces_its_schedule_and_no_other():
    with TestEngine(clock=clock_at(2026, 6, 1)) as engine:
        for name, day in (("daily", "old"), ("other", "kept"), ("daily", "new")):
            engine.schedule(name, report(day), cron="0 12 * * *")
        engine.advance(timedelta(days=1))
        assert (days_of(engine, "daily"), days_of(engine, "other")) == (["new"], ["kept"])
