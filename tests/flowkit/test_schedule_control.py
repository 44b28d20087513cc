"""Overlap, pauses, triggers and backfills."""

import asyncio
from datetime import UTC, date, datetime, timedelta

import pytest

from flowkit import (
    Engine,
    Node,
    Refused,
    RunNotFound,
    Secret,
    action,
    done,
    flow,
    prune,
    sleep,
    step,
    wait_for,
)
from flowkit.testing import START, TestEngine
from journal import ManualClock
from projections import flows, verify
from tests.support.counting import counted_sql

HOUR = 3600


@action
async def report(at: str) -> str:
    return at


@action
async def slow_undo(_: str) -> None:
    await wait_for("undone")


@action(tier="irreversible")
async def wire() -> None:
    pass


@flow
def parks() -> Node[None]:
    return wait_for("go").then(done())


@flow
def takes(seconds: int) -> Node[None]:
    return sleep(seconds)


@flow
def undoes() -> Node[None]:
    return report("x").undo(slow_undo).then(parks())


@flow
def has_child() -> Node[None]:
    return undoes.child()


@flow(suspend_on_failure=True)
def gets_stuck() -> Node[None]:
    return broken()


@action
async def broken() -> None:
    raise OSError("no disk")


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def worker(location, clock):
    def worker(node, cron="0 * * * *", **options):
        engine = TestEngine(location, clock=clock)
        engine.schedule("s", node, cron=cron, **options)
        return engine

    return worker


@pytest.fixture
def outside(location, clock):
    """An engine with no worker, and none of the code."""
    with Engine(location, clock=clock, worker=False) as engine:
        yield engine


def at(hour):
    return f"s@2026-01-01T{hour:02}:00:00+00:00"


def hours(engine):
    """The hour and the status of each of the schedule's runs, in the order in which they started."""
    return [(int(run.id[13:15]), run.status) for run in reversed(engine.runs()) if run.parent is None]


def info(engine):
    return engine.schedule_handle("s").info()


@pytest.mark.parametrize(
    ("options", "expected", "waiting", "skipped"),
    [
        ({}, [(1, "suspended"), (2, "suspended"), (3, "suspended")], 0, 0),
        ({"overlap": "skip"}, [(1, "suspended")], 0, 2),
        ({"overlap": "queue"}, [(1, "suspended")], 2, 0),
        ({"overlap": "cancel"}, [(1, "cancelled"), (2, "cancelled"), (3, "suspended")], 0, 0),
    ],
)
@pytest.mark.parametrize("node", [parks, gets_stuck])
def test_two_workers_keep_to_the_policy_behind_a_parked_or_stuck_run(
    worker, clock, node, options, expected, waiting, skipped
):
    with worker(node(), **options) as first, worker(node(), **options) as second:
        for _ in range(3):
            clock.advance(HOUR)
            for engine in (first, second, first):
                engine.settle()
        assert (hours(first), info(first).waiting, info(second).skipped) == (expected, waiting, skipped)


def test_a_skipped_time_is_logged_and_listed_and_the_next_runs(worker, caplog):
    with worker(takes(5400), overlap="skip") as engine:
        engine.advance(3 * HOUR)
        skip = info(engine).last_skip
        assert hours(engine) == [(1, "completed"), (3, "suspended")]
    assert (skip.first, skip.reason, skip.detail) == (
        START + 2000 * HOUR,
        "overlap",
        f"run {at(1)!r} had not ended",
    )
    assert f"a scheduled time is skipped run={at(2)!r}" in caplog.text


def test_queued_times_outlive_their_worker_and_run_in_order(worker, outside, caplog):
    with worker(parks(), overlap="queue", missed="skip") as engine:
        engine.advance(3.5 * HOUR)
    assert f"waits for an earlier one run={at(2)!r} behind={at(1)!r}" in caplog.text
    outside.handle(at(1)).cancel()
    with worker(parks(), overlap="queue", missed="skip") as engine:
        engine.settle()
        engine.signal(at(2), "go")
        engine.settle()
        assert hours(engine) == [(1, "cancelled"), (2, "completed"), (3, "suspended")]


@pytest.mark.parametrize("node", [undoes, has_child])
def test_cancel_waits_for_the_undos_and_starts_only_the_newest_time(worker, node):
    with worker(node(), overlap="cancel") as engine:
        engine.advance(3 * HOUR)
        assert ([hour for hour, _ in hours(engine)], info(engine).waiting, info(engine).skipped) == (
            [1],
            1,
            1,
        )
        engine.signal(engine.runs(flow=undoes)[0].id, "undone")
        engine.settle()
        assert hours(engine) == [(1, "cancelled"), (3, "suspended")]


def test_cancel_leaves_a_run_in_doubt_to_a_person(location, clock):
    with TestEngine(location, clock=clock, fakes={wire: wire.fn}, crash_at=4) as engine:
        engine.schedule("s", wire(), cron="0 * * * *", overlap="cancel")
        engine.advance(2 * HOUR)
        assert hours(engine) == [(1, "in_doubt")]
        engine.handle(at(1)).settle("wire", None)
        engine.settle()
        assert [hour for hour, _ in hours(engine)] == [1, 2]


def test_a_retried_run_is_open_again(worker, outside):
    with worker(parks(), overlap="skip") as engine:
        engine.advance(HOUR)
        outside.handle(at(1)).cancel()
        outside.handle(at(1)).retry()
        engine.advance(HOUR)
        assert (hours(engine), info(engine).skipped) == ([(1, "suspended")], 1)


@pytest.mark.parametrize(
    ("overlap", "missed", "ran"),
    [
        *((overlap, "skip", []) for overlap in ("allow", "skip", "queue", "cancel")),
        *((overlap, "latest", [3]) for overlap in ("allow", "skip", "queue", "cancel")),
        *((overlap, "all", [1, 2, 3]) for overlap in ("allow", "skip", "queue")),
        ("cancel", "all", [3]),
    ],
)
def test_after_downtime_each_time_runs_or_is_counted(worker, clock, overlap, missed, ran):
    worker(takes(60), overlap=overlap, missed=missed).close()
    clock.advance(3.5 * HOUR)
    with worker(takes(60), overlap=overlap, missed=missed) as engine:
        engine.settle()
        assert len(hours(engine)) == (len(ran) if overlap == "allow" else len(ran[:1]))
        engine.advance(600)
        assert (hours(engine), info(engine).skipped) == ([(hour, "completed") for hour in ran], 3 - len(ran))


def test_the_newest_policy_holds_for_a_worker_that_was_given_another(worker):
    with worker(parks()) as old:
        worker(parks(), overlap="skip").close()
        old.advance(2 * HOUR)
        assert hours(old) == [(1, "suspended")]


def test_a_pause_outlives_restarts_and_a_resume_does_not_catch_up(worker, outside, clock):
    worker(report("x"), missed="all").close()
    schedule = outside.schedule_handle("s")
    assert [schedule.pause(by="rei"), schedule.pause()] == [True, False]
    with worker(report("x"), missed="all") as engine:
        engine.advance(3 * HOUR + 1)
        assert (hours(engine), info(engine).paused, info(engine).next_at) == ([], True, None)
        assert [schedule.resume(), schedule.resume()] == [True, False]
        engine.advance(HOUR)
        assert hours(engine) == [(4, "completed")]


def test_a_trigger_waits_for_a_worker_and_for_its_turn_even_in_a_pause(worker, outside, clock):
    worker(parks(), overlap="skip").close()
    schedule = outside.schedule_handle("s")
    schedule.pause()
    first, second = schedule.trigger(), schedule.trigger()
    clock.advance(10 * HOUR)
    with worker(parks(), overlap="skip") as engine:
        engine.settle()
        assert (info(engine).open_runs, info(engine).waiting) == ([first], 1)
        engine.signal(first, "go")
        engine.settle()
        assert info(engine).open_runs == [second] == ["s@2026-01-01T00:00:00.002+00:00"]


def test_a_queued_run_can_be_waited_for_until_it_is_dropped(worker, outside):
    worker(parks()).close()
    [id] = outside.backfill("s", "2025-01-01 0:00", "2025-01-01 0:00").queued
    handle = outside.handle(id)
    with pytest.raises(TimeoutError, match="still queued"):
        handle.result(0.01)
    with pytest.raises(RunNotFound, match="is queued, and has not started"):
        handle.status()
    outside.schedule_handle("s").cancel_backfill()
    with pytest.raises(RunNotFound, match="no run with the id"):
        handle.result()


def test_a_time_whose_function_raises_is_skipped_without_its_secret(worker, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-0f-the-schedule")

    def node(moment):
        if moment.year == 2026 and moment.timestamp() == START / 1000 + HOUR:
            raise OSError(Secret("TOKEN").reveal())
        return report("x")

    with worker(node, overlap="queue") as engine:
        engine.advance(2 * HOUR)
        assert (hours(engine), info(engine).last_skip.reason) == ([(2, "completed")], "error")
        assert "s3cr3t" not in repr(list(engine.journal.events()))


def test_a_backfill_keeps_to_its_concurrency_across_restarts_and_repeats(worker, outside, clock):
    clock.advance(12.5 * HOUR)
    worker(takes(60)).close()
    assert outside.backfill("s", "2026-01-01 1:00", "2026-01-01 5:00", concurrency=2).queued == [
        *map(at, range(1, 6))
    ]
    with worker(takes(60)) as engine:
        engine.advance(60)
        assert hours(engine) == [(1, "completed"), (2, "completed"), (3, "suspended"), (4, "suspended")]
    prune(outside.journal, before=0)
    again = outside.backfill("s", "2026-01-01 0:00", "2026-01-01 6:00", concurrency=2)
    assert (again.queued, again.existing) == ([at(0), at(6)], [*map(at, range(1, 6))])
    with worker(takes(60)) as engine:
        engine.advance(600)
        assert hours(engine) == [(hour, "completed") for hour in (3, 4, 0, 5, 6)]
    assert verify(outside.journal, projections=[flows.PROJECTION]).clean


def test_a_backfill_runs_each_time_once_whichever_commit_crashes():
    for engine in TestEngine.crashing_at_every_commit():
        engine.schedule("s", lambda moment: report(f"{moment:%F}"), cron="0 3 * * *")
        ids = engine.backfill("s", date(2025, 3, 1), date(2025, 3, 3)).queued
        assert [engine.handle(id).result() for id in ids] == ["2025-03-01", "2025-03-02", "2025-03-03"]


@pytest.mark.parametrize("overlap", ["skip", "queue", "cancel"])
def test_a_time_that_comes_during_a_backfill_goes_next_and_alone(worker, clock, overlap):
    clock.advance(12 * HOUR - 30)
    with worker(takes(60), overlap=overlap) as engine:
        engine.backfill("s", "2026-01-01 01:00", "2026-01-01 02:00")
        engine.advance(90)
        assert hours(engine) == [(1, "completed"), (12, "suspended")]
        engine.advance(90)
        assert hours(engine) == [(1, "completed"), (12, "completed"), (2, "completed")]


def test_a_backfill_can_be_tried_and_cancelled(worker):
    with worker(parks()) as engine:
        assert len(engine.backfill("s", "yesterday", "yesterday", dry_run=True).queued) == 24
        assert info(engine).backfilling == 0
        engine.backfill("s", "yesterday", "yesterday")
        engine.settle()
        assert engine.schedule_handle("s").cancel_backfill() == 23
        engine.signal(info(engine).open_runs[0], "go")
        engine.settle()
        assert hours(engine) == [(0, "completed")]


@pytest.mark.parametrize(
    ("cron", "start", "end", "times"),
    [
        ("30 2 * * *", date(2025, 3, 8), date(2025, 3, 9), ["03-08T02:30:00-05:00", "03-09T03:00:00-04:00"]),
        ("30 2 * * *", "2025-03-09 2:30", "2025-03-09 02:30", ["03-09T03:00:00-04:00"]),
        ("30 1 * * *", "2025/11/2", " 2025-11-02 ", ["11-02T01:30:00-04:00"]),
        (
            "0 * * * *",
            "2025-11-02 01:00",
            "2025-11-02 01:00",
            ["11-02T01:00:00-04:00", "11-02T01:00:00-05:00"],
        ),
        (
            "0 0 * * *",
            datetime(2025, 6, 1),
            datetime(2025, 6, 2),
            ["06-01T00:00:00-04:00", "06-02T00:00:00-04:00"],
        ),
        ("0 0 * * *", datetime(2025, 6, 1, tzinfo=UTC), "2025-06-02T00:00Z", ["06-01T00:00:00-04:00"]),
        ("0 0 * * *", "20250601", "2025-06-02 03:59 UTC", ["06-01T00:00:00-04:00"]),
        ("0 18,20 * * *", "today", "2062-01-01", ["12-31T18:00:00-05:00"]),
    ],
)
def test_a_range_includes_its_ends_and_is_in_the_schedules_zone(worker, cron, start, end, times):
    with worker(report("x"), cron=cron, tz="America/New_York") as engine:
        assert engine.backfill("s", start, end).queued == [f"s@2025-{time}" for time in times]


@pytest.mark.parametrize(
    ("name", "start", "end", "message"),
    [
        ("s", "2025-03-02", "2025-03-01", "ends before it starts"),
        ("s", "2027-01-01", "2027-01-02", "is in the future"),
        ("s", "2025-03-01 10:10", "2025-03-01 10:20", "no time of"),
        (
            "s",
            "1970-01-01",
            "now",
            "more than 10,000 times: backfill it in parts, the first up to 1971-02-21T15",
        ),
        ("s", "03/04/2025", "now", "start: '03/04/2025' is not a time"),
        ("s", "2025-01-01", "2025-02-30", "end: '2025-02-30' is not a time"),
        ("s", "2025-01-01 25:00", "now", "is not a time"),
        ("s", "", "now", "is not a time"),
        ("s", None, "now", "is not a time"),
        ("s", 1_700_000_000, "now", "is not a time"),
        ("s", timedelta(days=-1), "now", "is not a time"),
        ("s", datetime.min, datetime.max, "is not a time"),
        ("nightly\0", "today", "now", "there is no schedule named .*: there is 's'"),
    ],
)
def test_a_bad_backfill_gets_one_line_and_changes_nothing(worker, name, start, end, message):
    with worker(report("x")) as engine:
        before = list(engine.journal.events())
        with pytest.raises(Refused, match=message) as raised:
            engine.backfill(name, start, end)
        assert str(raised.value).isprintable()
        assert list(engine.journal.events()) == before


def test_a_running_worker_hears_of_it_all_from_a_loop(location):
    @action
    async def note() -> None:
        step().resource(list).append(step().run_id)

    async def main(ran):
        async with Engine(location, resources=[ran]) as engine, Engine(location, worker=False) as outside:
            await engine.aschedule("s", note(), cron="0 0 1 1 *", overlap="queue")
            schedule = outside.schedule_handle("s")
            assert await schedule.apause()
            ids = [
                await schedule.atrigger(),
                *(await outside.abackfill("s", "2020-01-01", "2022-01-01")).queued,
            ]
            await outside.handle(ids[-1])
            assert (ran, await schedule.acancel_backfill(), await schedule.aresume()) == (ids, 0, True)

    asyncio.run(main([]))


def test_a_look_for_work_reads_no_schedule_that_has_not_changed():
    def cost(count):
        with counted_sql() as counter, TestEngine() as engine:
            for number in range(count):
                engine.schedule(f"s{number}", report("x"), cron="30 2 1 1 *")
            engine.settle()
            with counter.counting() as statements:
                engine.settle()
            return len(statements)

    assert cost(200) < 5 * cost(2)  # The worker may look once or twice by itself meanwhile.


def test_every_run_of_a_schedule_has_its_labels_and_its_priority(virtual):
    schedule = virtual.schedule("s", report("x"), cron="0 * * * *", labels={"customer": "acme"}, priority=7)
    virtual.advance(HOUR)
    schedule.trigger()
    virtual.backfill("s", "2025-03-01 10:00", "2025-03-01 10:00")
    virtual.settle()
    found = virtual.runs(labels={"customer": "acme", "schedule": "s"})
    assert [(run.status, run.priority) for run in found] == [("completed", 7)] * 3
    virtual.select(labels={"customer": "acme"}).erase()
    assert "acme" not in repr(list(virtual.journal.events()))


@pytest.mark.parametrize("options", [{"labels": {"schedule": "t"}}, {"labels": {"a": 1}}, {"priority": 1001}])
def test_a_schedule_with_a_bad_label_or_priority_is_not_stored(virtual, options):
    with pytest.raises(Refused, match=r"label|priority"):
        asyncio.run(virtual.aschedule("s", report("x"), cron="0 * * * *", **options))
    assert virtual.schedules() == []


@pytest.mark.parametrize("start", ["3h", "3 hours ago", timedelta(hours=3), START - 3000 * HOUR])
def test_a_backfill_takes_times_as_a_filter_does(virtual, start):
    virtual.schedule("s", report("x"), cron="30 * * * *")
    assert len(virtual.backfill("s", start, "now").queued) == 3


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_scheduled_run_costs_the_same_however_many_schedules_have_times_waiting(tmp_path):
    def statements_for_each(count):
        with counted_sql() as sql, TestEngine(tmp_path / f"{count}.journal") as engine:
            for n in range(count):
                engine.schedule(f"s@{n}", takes(100 + n), cron="30 2 1 1 *")
                engine.backfill(f"s@{n}", "2020-01-01", "2021-06-01")
            with sql.counting() as counted:
                engine.advance(1000)
            assert engine.select(status="completed").count() == 2 * count
            return len(counted) / count

    assert statements_for_each(40) < 1.2 * statements_for_each(4)
