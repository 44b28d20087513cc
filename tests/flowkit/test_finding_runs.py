"""Labels, filters and what they cost."""

import asyncio
import enum
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowkit import (
    Engine,
    IdentityConflict,
    Node,
    Refused,
    Secret,
    Status,
    action,
    confirm,
    done,
    flow,
    step,
    wait_for,
)
from flowkit.errors import InvalidValue
from flowkit.testing import TestEngine
from journal import Event, ManualClock
from tests.support.counting import counted_sql
from tests.support.running import note, parked
from tools.harness.made_up_runs import add_run
from tools.harness.processes import eventually

ACME = {"customer": "acme"}


class Noted(Event, tag="finding_runs.noted"):
    pass


@flow
def waiting() -> Node[None]:
    return wait_for("go", None)


@flow
def waiting_parent() -> Node[None]:
    return waiting.child()


def ids(runs):
    return [run.id for run in runs]


def test_every_way_to_start_a_run_takes_labels(location):
    class Tier(enum.StrEnum):
        GOLD = "gold"

    async def main():
        async with Engine(location) as engine:
            await engine.arun(note("a"), labels={"by": "arun"})
            await engine.astart(note("b"), labels={"by": "astart"})
            await engine.aensure(note("c"), key="c", labels={"by": "aensure"})

    asyncio.run(main())
    with Engine(location) as engine:
        engine.run(note("d"), labels={"by": "run"})
        engine.start(note("e"), labels={"by": "start"})
        engine.ensure(note("f"), key="f", labels={"by": "ensure", "tier": Tier.GOLD, "név": "a=b, 100% 🙂"})
        assert [run.labels["by"] for run in engine.runs()] == [
            "ensure",
            "start",
            "run",
            "aensure",
            "astart",
            "arun",
        ]
        [found] = engine.runs(labels={"tier": Tier.GOLD, "név": "a=b, 100% 🙂"})
    assert found in {found}
    assert found.labels["by"] == "ensure"


def test_children_rounds_and_the_children_of_undos_inherit_labels(open_engine):
    @action(pool="billing")
    async def refund(what: str) -> None: ...

    @action
    async def start_another() -> None:
        await step().resource(list)[0].astart(note("started"), labels={"part": "own"})

    @flow
    def job(round: int) -> Node[None]:
        if round == 0:
            return job.to(1)
        return start_another().then(note("booked").undo(refund)).then(waiting_parent.child())

    engines = []
    engines.append(engine := open_engine(resources=[engines]))
    handle = engine.start(job(0), labels=ACME)
    eventually(lambda: engine.runs(flow=waiting, status="suspended"))
    handle.cancel()
    eventually(lambda: engine.runs(flow=refund))
    assert {run.flow: run.labels for run in engine.runs(labels=ACME)} == {
        **dict.fromkeys(["job", "waiting_parent", "waiting", "refund"], ACME),
        "note": ACME | {"part": "own"},
    }


def test_the_label_of_a_schedule_is_only_on_the_runs_that_it_started(virtual):
    virtual.schedule("hourly", waiting_parent(), cron="0 * * * *")
    virtual.advance(timedelta(hours=1))
    assert [run.flow for run in virtual.runs(labels={"schedule": "hourly"})] == ["waiting_parent"]
    assert virtual.runs(flow=waiting)[0].labels == {}


def test_joining_a_run_adds_the_labels_that_it_lacks_and_refuses_another_value(engine):
    handle = parked(engine.start(waiting_parent(), id="old"))
    engine.start(waiting_parent(), id="old", labels=ACME)
    engine.start(waiting_parent(), id="old")
    with pytest.raises(IdentityConflict, match=r"customer=acme.*customer=other"):
        engine.start(waiting_parent(), id="old", labels={"new": "1", "customer": "other"})
    child, parent = engine.runs(labels=ACME)
    assert child.labels == parent.labels == ACME
    engine.signal(child.id, "go")
    handle.result()
    ended = handle.info().updated_at
    engine.run(waiting_parent(), id="old", labels={"late": "yes"})
    assert engine.select(labels={"late": "yes"}, status="completed").count() == 2
    assert handle.info().updated_at == ended


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ("customer=acme", "labels are a dict"),
        ({"customer": 42}, "text of 1 to 256 characters, not 42"),
        ({"customer": None}, "not None"),
        ({"customer": ""}, "not ''"),
        ({"customer": "acme\r"}, "printable"),
        ({"customer": "acme "}, "a space at one end"),
        ({"customer": "\ud800"}, "printable"),
        ({"customer": "x" * 257}, "1 to 256"),
        ({"x" * 65: "a"}, "1 to 64"),
        ({"a=b": "c"}, "has = in its name"),
        ({str(n): "a" for n in range(17)}, "the limit is 16"),
        ({"schedule": "mine"}, "reserved"),
        ({"square.depth": "0"}, "reserved"),
    ],
)
def test_a_bad_label_gets_one_line_and_starts_nothing(virtual, labels, complaint):
    with pytest.raises(Refused, match=complaint) as refusal:
        virtual.start(note("a"), labels=labels)
    assert (refusal.value.code, virtual.runs()) == ("invalid_label", [])
    assert str(refusal.value).isprintable()


def test_the_longest_labels_fit_either_store(engine):
    labels = {
        chr(0x20000 + n) * 64: "".join(chr(0x20000 + 97 * k + n) for k in range(256)) for n in range(16)
    }
    engine.run(note("a"), id="🙂" * 256, labels=labels)
    assert engine.runs(labels=labels, id_prefix="🙂" * 256)[0].labels == labels


def test_a_revealed_secret_is_no_label(virtual, monkeypatch):
    monkeypatch.setenv("LABEL_KEY", "sk-4f9a1c0d77e2b6a8-label")
    with pytest.raises(InvalidValue, match="would record the secret"):
        virtual.start(note("a"), labels={"key": Secret("LABEL_KEY").reveal()})


@pytest.mark.parametrize(
    ("filters", "complaint"),
    [
        ({"labels": {}}, "labels is empty"),
        ({"labels": {"customer": ""}}, "not ''"),
        ({"labels": {"customer": None}}, "not None"),
        ({"status": []}, "status is one of"),
        ({"status": ""}, "status is one of"),
        ({"status": ["failed", "faild"]}, "not 'faild'"),
        ({"flow": ""}, "a flow's name"),
        ({"id_prefix": ""}, "an id prefix"),
        ({"id": "a\0"}, "printable"),
        ({"id": "a", "id_prefix": "a"}, "not both"),
        ({"since": ""}, "since: '' is not a time"),
        ({"since": 3600}, "is not a time"),
        ({"since": 1_800_000_000.5}, "is not a time"),
        ({"until": "1800000000"}, "is not a time"),
        ({"until": "01/02/2026"}, "with the year first"),
        ({"until": "2026-02-30"}, "is not a time"),
        ({"since": "3M"}, "is not a time"),
        ({"since": "3 months"}, "is not a time"),
        ({"since": timedelta(hours=-2)}, "is not a time"),
        ({"since": "1h", "until": "2h"}, "make until the later one"),
        ({"since": date(2026, 3, 1), "until": date(2026, 3, 1)}, "A date means its first moment"),
    ],
)
def test_a_bad_filter_gets_one_line(virtual, filters, complaint):
    for find in (virtual.runs, virtual.select):
        with pytest.raises(Refused, match=complaint) as refusal:
            find(**filters)
        assert str(refusal.value).isprintable()


def test_a_misspelt_filter_is_not_ignored(virtual):
    with pytest.raises(TypeError, match="there is no filter 'label'"):
        virtual.select(status="failed", label=ACME)


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()


MIDNIGHT = int(datetime(2026, 2, 28, 15, tzinfo=UTC).timestamp() * 1000)
"""When 1 March began in Tokyo."""


@pytest.mark.parametrize(
    "moment",
    [
        *(date(2026, 3, 1), datetime(2026, 3, 1), datetime(2026, 2, 28, 15, tzinfo=UTC), MIDNIGHT),
        *(datetime(2026, 2, 28, 10, tzinfo=timezone(timedelta(hours=-5))), timedelta(hours=2), str(MIDNIGHT)),
        *("2h", " 2 h ", "120m", "2 hours ago", "120 min", "7200 seconds", "today", "Today"),
        *("2026-03-01", "2026-3-1", "2026/03/01", "2026.03.01", "20260301", "2026-03-01\r\n"),
        *("2026-03-01 0:00", "2026-03-01 00:00:00", "2026-03-01T00:00:00.000", "2026-03-01T00:00+09:00"),
        *("2026-02-28T15:00Z", "2026-02-28t15:00z", "2026-02-28 15:00 UTC", "2026-03-01 00:00:00 +0900"),
    ],
    ids=repr,
)
def test_a_time_means_the_same_however_it_is_written(in_tokyo, moment):
    with TestEngine(clock=ManualClock(MIDNIGHT - 1)) as engine:
        engine.run(note("a"), id="before")
        engine.advance(0.001)
        engine.run(note("b"), id="at")
        engine.advance(timedelta(hours=2))
        assert (ids(engine.runs(since=moment)), ids(engine.runs(until=moment))) == (["at"], ["before"])


@pytest.mark.slow
def test_filters_agree_with_a_plain_loop_whichever_way_the_clock_jumps(location):
    start, statuses = 1_800_000_000_000, ["completed", "failed", "suspended", "pending"]
    made = [
        {
            "id": f"{'ab'[n % 5 == 0 and n < 900]}-{n}",
            "flow": "xy"[n % 7 == 0],
            "status": statuses[n * n % 11 % 4],
            "labels": {"two": str(n % 2), "three": str(n % 3), "many": str(n % 40)} if n % 9 else {},
            "at": start + n // 100 * 7 % 13,
        }
        for n in range(1300)
    ]
    with Engine(location, worker=False) as engine:
        with engine.journal.write() as tx:
            for run in made:
                tx.now = run["at"]
                add_run(tx, run["id"], run["flow"], run["status"], run["labels"])
                tx.append("others", *[Noted()] * 14)  # These spread the runs over several blocks of the log.
        newest_first = sorted(made, key=lambda run: run["at"])[::-1]
        values = st.sampled_from("01")
        options = {
            "flow": st.sampled_from("xyz"),
            "status": st.lists(st.sampled_from(statuses), min_size=1),
            "labels": st.dictionaries(st.sampled_from(["two", "three", "many"]), values, min_size=1),
            "id_prefix": st.sampled_from(["a", "b", "a-1", "b-10", "a-1299", "c", "A", "%", "_"]),
            "since": st.integers(start, start + 6),
            "until": st.integers(start + 7, start + 14),
        }

        @settings(max_examples=120)
        @given(st.fixed_dictionaries({}, optional=options))
        def check(filters):
            expected = [
                run["id"]
                for run in newest_first
                if filters.get("flow", run["flow"]) == run["flow"]
                and run["status"] in filters.get("status", statuses)
                and filters.get("labels", {}).items() <= run["labels"].items()
                and run["id"].startswith(filters.get("id_prefix", ""))
                and filters.get("since", start) <= run["at"] < filters.get("until", 2 * start)
            ]
            selection = engine.select(**filters)
            assert ids(engine.runs(**filters)) == ids(selection) == expected
            assert (selection.count(), bool(selection)) == (len(expected), bool(expected))
            if page := engine.runs(limit=7, **filters):
                assert ids(page + engine.runs(before=page[-1], limit=7, **filters)) == expected[:14]

        check()
        assert ids(engine.runs(id="a-1")) == ["a-1"]


@pytest.mark.parametrize("find", [Engine.runs, Engine.select])
def test_the_obvious_loop_meets_every_run_once_while_it_changes_them(open_engine, find):
    engine = open_engine(worker=False)
    with engine.journal.write() as tx:
        for n in range(520):
            add_run(tx, f"run-{n}", "job", "failed", {})
    met = []
    for run in find(engine, status="failed"):
        engine.handle(run.id).retry()
        met.append(run.id)
    assert met == [f"run-{n}" for n in reversed(range(520))]
    assert engine.select(status=Status.PENDING).count() == 520


def test_every_open_question_is_listed_unless_a_limit_is_given(virtual):
    @flow
    def asking() -> Node[bool]:
        return confirm("Sure?")

    for _ in range(120):
        virtual.start(asking())
    virtual.settle()
    assert (len(virtual.questions()), len(virtual.questions(limit=5))) == (120, 5)


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_filter_reads_the_same_among_few_runs_and_many(location, clock):
    began = int(clock.now())
    filters = [
        {"labels": {"customer": "rare"}},
        {"labels": {"env": "prod"}},
        {"labels": {"customer": "nobody"}},
        {"labels": {"env": "prod", "customer": "rare"}},
        {"labels": {"env": "prod", "half": "1"}},
        {"labels": {"half": "1"}, "status": "failed"},  # Each is common, and no run has both.
        {"labels": {"env": "prod"}, "status": ["failed", "cancelled"], "flow": "job"},
        {"labels": {"env": "prod"}, "until": began + 50},
        {"since": began + 10, "until": began + 15},
        {"labels": {"half": "1", "other half": "1"}},
        {"labels": {"half": "1", "other half": "1", "env": "prod"}, "status": ["failed", "completed"]},
        {"labels": {"half": "0", "third": "1"}},  # Among completed runs they are never together.
        {"labels": {"half": "0", "third": "1"}, "status": "completed"},
        {"id_prefix": "run-"},
        {"id_prefix": "run-0001", "labels": {"env": "prod"}},
    ]

    def costs_with(numbers):
        with engine.journal.write() as tx:
            for n in numbers:
                labels = {"env": "prod", "half": str(n % 2), "customer": "rare" if n < 3 else str(n)}
                labels |= {"other half": str(1 - n % 2), "third": str(n % 3)}
                tx.now = began + n
                add_run(tx, f"run-{n:05}", "job", ["failed", "completed"][n % 2], labels)
        for each in [*filters, None]:
            with sql.counting() as counted:
                engine.runs(limit=20, **each) if each else engine.select().count()
            yield counted.instructions

    with counted_sql() as sql, Engine(location, worker=False, clock=clock) as engine:
        *few, all_of_few = costs_with(range(204))
        *many, all_of_many = costs_with(range(204, 5004))
    assert all_of_many > 10 * all_of_few
    assert many == pytest.approx(few, rel=0.4)  # Among few, the last batch is cut short.


@pytest.mark.sqlite_only
def test_the_prefix_of_old_runs_costs_the_same_however_many_runs_have_come_since(location):
    def cost_after(numbers, prefix):
        with engine.journal.write() as tx:
            for n in numbers:
                add_run(tx, f"{prefix}-{n}", "job", "completed", {})
        with sql.counting() as counted:
            assert ids(engine.runs(id_prefix="old-", limit=20)) == [f"old-{n}" for n in range(499, 479, -1)]
        return counted.instructions

    with counted_sql() as sql, Engine(location, worker=False) as engine:
        cost_after(range(500), "old")
        assert cost_after(range(500), "new") == pytest.approx(cost_after(range(500, 8000), "new"), rel=0.05)


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_prefix_costs_about_the_same_however_many_old_runs_have_it(tmp_path):
    def costs_with(runs):
        with counted_sql() as sql, Engine(tmp_path / f"{runs}.journal", worker=False) as engine:
            with engine.journal.write() as tx:
                for age in ("old", "new"):
                    for n in range(runs):
                        add_run(tx, f"{age}-{n}", "job", "completed", {"age": age})
            newest = [f"old-{runs - n}" for n in range(1, 21)]
            for filters, expected in [
                ({"id_prefix": "old-"}, newest),
                ({"id_prefix": "old-", "labels": {"age": "new"}}, []),
                ({"id_prefix": "new-", "labels": {"age": "old"}}, []),
            ]:
                with sql.counting() as counted:
                    assert ids(engine.runs(limit=20, **filters)) == expected
                yield counted.instructions

    assert list(costs_with(6 * 2048)) == pytest.approx(list(costs_with(2 * 2048)), rel=0.2)


def test_no_index_keeps_the_labels_of_an_erased_run(engine):
    engine.run(note("a"), id="a", labels={"customer": "acme"})
    engine.run(note("a"), id="a", labels={"late": "yes", "later": "too"})
    assert ids(engine.runs(labels={"late": "yes", "customer": "acme"})) == ["a"]
    engine.select(id="a").erase()
    with engine.journal.read() as tx:
        assert tx.execute("SELECT * FROM flow_labels") == tx.execute("SELECT * FROM flow_label_pairs") == []


def test_a_handle_gives_its_input_and_steps_give_their_times(virtual):
    @dataclass
    class Order:
        placed: date

    @flow
    def ship(order: Order, rounds: int = 1) -> Node[None]:
        return ship.to(order, 0) if rounds else note("a").then(wait_for("go", None)).then(done(None))

    began = virtual.clock.now()
    handle = virtual.start(ship(Order(date(2026, 3, 1))))
    virtual.advance(5)
    assert [(each.started_at, each.ended_at) for each in handle.steps()] == [(began, began), (began, None)]
    virtual.signal(handle.id, "go")
    handle.result()
    assert handle.steps()[1].ended_at == began + 5000
    assert handle.input() == {"order": Order(date(2026, 3, 1)), "rounds": 1}
    with Engine(virtual.journal, worker=False) as without_code:
        assert without_code.handle(handle.id).input() == {"order": {"placed": "2026-03-01"}, "rounds": 1}
