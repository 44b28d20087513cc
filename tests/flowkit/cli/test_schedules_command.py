"""`flowkit schedules`, which has none of the code, while no worker runs."""

import pytest

from flowkit import Node, done, flow, wait_for
from flowkit.testing import TestEngine
from journal import ManualClock

NEW_YEAR = 1_735_689_600_000  # 2025


@flow
def nightly() -> Node[None]:
    return wait_for("go").then(done())


def worker(location, now=NEW_YEAR):
    engine = TestEngine(location, clock=ManualClock(now))
    engine.schedule("nightly", nightly(), cron="0 3 * * *", overlap="skip")
    return engine


@pytest.fixture
def scheduled(location):
    with worker(location) as engine:
        engine.advance(2 * 86_400)


def test_a_journal_with_no_schedules_says_so(flowkit):
    flowkit("run app.py:rests --no-wait", 3)
    assert (flowkit("schedules").stdout, flowkit.json("schedules list")) == ("no schedules\n", [])
    assert "engine.schedule" in flowkit.refusal("schedules pause nightly")


def test_the_list_says_what_was_skipped_and_why_and_that_no_worker_has_it(flowkit, scheduled):
    before = flowkit.events()
    _, row, *notes = flowkit("schedules").stdout.splitlines()
    first = "nightly@2025-01-01T03:00:00+00:00"
    assert (row.split()[:2], row.split()[-1]) == (["nightly", "nightly"], first)
    assert "no running worker has it" in notes[0]
    assert notes[1] == f"nightly: run {first!r} is suspended: wait_for waits for the signal go"
    assert notes[2].startswith("nightly: skipped 1 time")
    [listed] = flowkit.json("schedules")
    assert (listed["open_runs"], listed["last_skip"]["reason"]) == ([first], "overlap")
    assert flowkit.events() == before


def test_pause_resume_and_trigger(flowkit, scheduled, location):
    assert flowkit("schedules pause nightly").stdout == "paused 'nightly'\n"
    assert flowkit.json("schedules pause nightly") == {"schedule": "nightly", "changed": False}
    assert " paused " in flowkit("schedules").stdout
    id = flowkit.json("schedules trigger nightly")["run"]
    flowkit("cancel nightly@2025-01-01T03:00:00+00:00")
    assert flowkit("schedules resume nightly").stdout == "resumed 'nightly'\n"
    with worker(location) as engine:
        engine.settle()
        assert engine.handle(id).status() == "suspended"


def test_backfill(flowkit, scheduled):
    line = "schedules backfill nightly 2024-12-30 2025-01-02 --concurrency 2"
    assert flowkit(f"{line} --dry-run").stdout.startswith("would queue 3 runs, from nightly@2024-12-30T03")
    assert "2 at a time; left out 1 time" in flowkit(line).stdout
    assert flowkit.json(line)["queued"] == []
    assert "3 times yet to start, 3 of them for a backfill" in flowkit("schedules").stdout
    assert flowkit("schedules cancel-backfill nightly").stdout == "dropped 3 times of 'nightly'\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("backfill nightly 2025-01-02 2025-01-01", "ends before it starts"),
        ("backfill nightly 1/2/2025 now", "with the year first"),
        ("backfill nightly 1900-01-01 now", "more than 10,000 times"),
        ("backfill nightly 2024-01-01 now --concurrency 0", "--concurrency"),
        ("backfill nightly 2024-01-01", "END"),
        ("trigger nigthly", "there is 'nightly'"),
        ("stop nightly", "No such command"),
    ],
)
def test_a_bad_request_gets_one_line_and_changes_nothing(flowkit, scheduled, line, message):
    assert message in flowkit.refusal(f"schedules {line}")
