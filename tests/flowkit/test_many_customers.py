"""What is done for one customer leaves the others alone, across limits, labels, children and schedules."""

import asyncio
from contextvars import ContextVar
from datetime import date

import pandas as pd
import pytest

from flowkit import Engine, Limit, Node, action, fail, flow, sleep, step, wait_for

tenant = ContextVar("tenant", default="nobody")


@flow(concurrency=Limit(1, key=lambda number: tenant.get()))
def sync(number: int) -> Node[None]:
    return wait_for("go", None)


def test_a_key_reads_the_variables_of_its_own_run(location):
    async def start(engine, number):
        tenant.set(f"t{number % 5}")
        await engine.astart(sync(number))

    async def main():
        async with Engine(location, propagate=[tenant], worker=False) as engine:
            await asyncio.gather(*(start(engine, number) for number in range(20)))
            return {line.key: line.waiting for line in engine.stats().lines}

    assert asyncio.run(main()) == {f"t{number}": 3 for number in range(5)}


@flow(idempotency_key=lambda day: day)
def rates(day: str) -> Node[None]:
    return sleep(60)


@flow
def bill(customer: str) -> Node[None]:
    return rates.child("monday")


@pytest.mark.parametrize("cancelled", [["acme"], ["globex"], ["acme", "globex"]])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_shared_child_is_cancelled_only_with_the_last_run_that_awaits_it(virtual, cancelled, in_bulk):
    for customer in ("acme", "globex"):
        virtual.start(bill(customer), id=customer, labels={"customer": customer})
        virtual.settle()
    for customer in cancelled:
        (virtual.select(labels={"customer": customer}) if in_bulk else virtual.handle(customer)).cancel()
    virtual.advance(100)
    [child] = virtual.runs(flow=rates)
    assert child.status == ("cancelled" if len(cancelled) == 2 else "completed")
    assert {run.id for run in virtual.runs(flow=bill, status="completed")} == {"acme", "globex"} - {
        *cancelled
    }


@action
def welcome() -> None: ...


@action
def refer() -> None:
    step().resource(list)[0].run(welcome(), id="referred", labels={"customer": "globex"})


def test_erasing_by_label_takes_no_run_that_is_labelled_as_anothers(open_engine):
    engines = []
    engines.append(engine := open_engine(resources=[engines]))
    engine.run(refer(), id="referrer", labels={"customer": "acme"})
    report = engine.select(labels={"customer": "acme"}).erase()
    assert (report.erased, report.held) == ((), ("referrer",))
    assert "erase it by its id" in report.notes[0]
    assert set(engine.select(id="referrer").erase().erased) == {"referrer", "referred"}
    assert "no run matches" in engine.select(labels={"custmer": "acme"}).erase().notes[0]


@flow
def night(day: str) -> Node[None]:
    return fail(ValueError(day))


@pytest.mark.parametrize(("overlap", "reasons"), [("allow", {}), ("queue", {"overlap": 2})])
def test_a_bulk_retry_keeps_a_schedules_runs_apart(virtual, overlap, reasons):
    virtual.schedule("nightly", lambda at: night(f"{at:%F}"), cron="0 2 * * *", overlap=overlap)
    virtual.backfill("nightly", date(2025, 3, 1), date(2025, 3, 3))
    virtual.settle()
    report = virtual.select(labels={"schedule": "nightly"}, status="failed").retry()
    assert (report.matched, report.reasons) == (3, reasons)


@action
def totals() -> pd.DataFrame:
    orders = pd.DataFrame({"customer": ["a", "a", "b"], "cents": [1, 2, 4], "paid": pd.NaT})
    return orders.groupby("customer").agg({"cents": "sum", "paid": "max"})


def test_a_frame_keeps_its_index_as_json(engine):
    (handle := engine.start(totals())).result()
    assert dict(handle.poll())["value"] == [
        {"customer": "a", "cents": 3, "paid": None},
        {"customer": "b", "cents": 4, "paid": None},
    ]


def test_a_page_of_runs_may_begin_before_an_id(engine):
    for id in "abc":
        engine.run(welcome(), id=id)
    assert [run.id for run in engine.runs(before="c")] == ["b", "a"]
