"""Retrying, cancelling and resuming all the runs that match."""

import asyncio

import pytest

from flowkit import Cancelled, Engine, Node, Refused, action, each, flow, park, sleep, wait_for
from tests.support.running import calls, note, parked
from tools.harness.made_up_runs import add_run
from tools.harness.processes import eventually

ACME = {"customer": "acme"}


@action
async def fragile(what: str) -> str:
    if "mended" not in calls:
        raise ValueError("down")
    calls.append(what)
    return what


@flow
def job(what: str) -> Node[str]:
    return fragile(what)


@flow
def waiting() -> Node[None]:
    return wait_for("go", None)


@pytest.mark.slow
def test_all_250_are_retried_after_a_dry_run_that_changes_nothing(virtual):
    for n in range(250):
        virtual.start(job(str(n)), labels=ACME)
    virtual.start(job("other"), labels={"customer": "other"})
    virtual.settle()
    calls.append("mended")
    failed, before, heard = virtual.select(labels=ACME, status="failed"), list(virtual.journal.events()), []
    planned = failed.retry(dry_run=True)
    assert list(virtual.journal.events()) == before
    report = failed.retry(progress=lambda *news: heard.append(news))
    virtual.settle()
    assert dict(planned) == dict(report) | {"dry_run": True}
    assert (report.matched, report.done, report.refused) == (250, 250, 0)
    assert heard == [("retrying", 100, 250), ("retrying", 200, 250), ("retrying", 250, 250)]
    assert sorted(calls[1:], key=int) == [str(n) for n in range(250)]
    assert failed.retry().matched == 0


def test_it_can_be_interrupted_and_repeated_and_passes_over_what_has_changed_meanwhile(open_engine):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    def meddle(stage, done, total):
        if done == 100:
            engine.handle("run-249").retry()

    engine = open_engine(worker=False)
    with engine.journal.write() as tx:
        for n in range(250):
            add_run(tx, f"run-{n}", "job", "failed", ACME)
    failed = engine.select(status="failed")
    with pytest.raises(KeyboardInterrupt):
        failed.retry(progress=interrupt)
    report = failed.retry(progress=meddle)
    assert (report.matched, report.done, report.reasons) == (150, 149, {"changed": 1})
    assert len(list(engine.journal.events(types=["flow.resumed"]))) == 250


def test_an_irreversible_step_is_repeated_only_by_name(virtual):
    @action(tier="irreversible")
    async def charge(amount: str) -> None:
        calls.append(f"charge {amount}")

    @flow
    def batch() -> Node[None]:
        prices = each(["a"], fragile, errors="collect")
        return charge(prices.map(str).output).then(fragile("ship"))

    with Engine(virtual.journal) as engine:
        for handle in (engine.start(batch(), id="risky"), engine.start(job("safe"))):
            with pytest.raises(ValueError, match="down"):
                handle.result()
    report = virtual.select(status="failed").retry()
    assert (report.done, report.reasons) == (1, {"would_repeat": 1})
    assert report.refusals[0].run == "risky"
    assert "irreversible charge" in report.refusals[0].message
    assert virtual.handle("risky").status() == "failed"
    assert virtual.select(status="failed").retry(repeat=["charge"]).done == 1


def test_a_child_is_retried_only_by_a_parent_that_still_wants_it(virtual):
    @flow
    def needs() -> Node[str]:
        return job.child("needed")

    @flow
    def does_without() -> Node[str]:
        return job.child("replaced").catch(ValueError, lambda _: note("fallback"))

    @flow
    def detaches() -> Node[str]:
        return job.detached("detached")

    for parent in (needs, does_without, detaches):
        virtual.start(parent(), labels=ACME)
    virtual.settle()
    calls[:] = ["mended"]
    report = virtual.select(labels=ACME, status="failed").retry()
    virtual.settle()
    assert (report.matched, report.done, report.left_to_parents, report.reasons) == (4, 2, 1, {"child": 1})
    assert sorted(calls) == ["detached", "mended", "needed"]


def test_a_cancelled_run_is_retried_only_if_its_status_is_named(virtual):
    virtual.start(waiting(), labels=ACME).cancel()
    virtual.run(note("a"), labels=ACME)
    virtual.settle()
    assert virtual.select(labels=ACME).retry().reasons == {"not_failed": 2}
    assert virtual.select(labels=ACME, status="cancelled").retry().done == 1


def test_a_parent_is_cancelled_before_it_can_react_to_its_child(virtual, monkeypatch):
    @flow
    def guarded() -> Node[object]:
        return waiting.child().catch(Exception, lambda _: note("fallback"))

    monkeypatch.setattr("flowkit.runs.bulk.RUNS_PER_COMMIT", 1)
    virtual.start(guarded(), labels=ACME)
    virtual.run(note("earlier"), labels=ACME)
    other = virtual.start(waiting())
    virtual.settle()
    planned = virtual.select(labels=ACME).cancel(dry_run=True)
    report = virtual.select(labels=ACME).cancel(by="rei", progress=lambda *_: virtual.settle())
    assert (report.done, report.reasons) == (planned.done, planned.reasons) == (2, {"ended": 1})
    assert (calls, other.status()) == (["earlier"], "suspended")
    assert {each.event.by for each in virtual.journal.events(types=["flow.cancel_requested"])} == {"rei"}


def test_cancelling_again_spares_the_runs_that_undo(engine):
    @action(pool="billing")
    async def refund(what: str) -> None: ...

    @flow
    def booking() -> Node[None]:
        return note("flight").undo(refund).then(wait_for("paid", None))

    parked(engine.start(booking(), labels=ACME))
    still_open = engine.select(labels=ACME, status=["pending", "running", "suspended"])
    assert still_open.cancel().done == 1
    eventually(lambda: engine.runs(flow=refund))
    assert still_open.cancel().reasons == {"cancelling": 1, "undoing": 1}
    assert engine.runs(flow=refund)[0].status == "pending"


def test_resume_takes_parks_and_failures_and_says_why_not_the_rest(virtual):
    @flow(suspend_on_failure=True)
    def careful() -> Node[str]:
        return fragile("careful")

    @flow
    def parent() -> Node[str]:
        return careful.child()

    @flow
    def resting(by_hand: bool) -> Node[None]:
        return park("review") if by_hand else sleep(3600)

    for node in (parent(), resting(True), resting(False)):
        virtual.start(node, labels=ACME)
    virtual.settle()
    calls.append("mended")
    report = virtual.select(labels=ACME).resume()
    virtual.settle()
    assert (report.done, report.reasons) == (2, {"nothing_to_resume": 2})
    assert "sleeps until" in "".join(each.message for each in report.refusals)
    assert virtual.select(status="completed").count() == 3


@pytest.mark.parametrize("verb", ["retry", "cancel", "resume", "erase"])
def test_nothing_is_done_to_every_run_unless_that_is_asked_for(virtual, verb):
    virtual.start(waiting())
    virtual.run(note("a"))
    virtual.advance(1)
    before = list(virtual.journal.events())
    for everything in (virtual.select(), virtual.select(labels=None, status=None)):
        with pytest.raises(Refused, match=f"would {verb} every run"):
            getattr(everything, verb)()
    assert list(virtual.journal.events()) == before
    assert virtual.select(until="now").count() == 2


def test_the_twins_for_an_event_loop(location):
    @flow
    def paused() -> Node[str]:
        return park("review").then(fragile("a")).then(wait_for("go", str))

    async def main():
        async with Engine(location) as engine:
            handle, runs = await engine.astart(paused(), labels=ACME), engine.select(labels=ACME)
            while not (await runs.aresume()).done:
                await asyncio.sleep(0)
            with pytest.raises(ValueError, match="down"):
                await handle
            calls.append("mended")
            assert (await runs.aretry()).done == (await runs.acancel()).done == 1
            with pytest.raises(Cancelled):
                await handle
            assert (await runs.aerase()).erased == (handle.id,)

    asyncio.run(main())
