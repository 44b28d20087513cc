import pytest

from flowkit import Node, action, fail, flow, park
from tests.support.console_flows import echo, reached
from tools.harness.processes import eventually

charged = []


@pytest.fixture(autouse=True)
def afresh():
    charged.clear()


@action(tier="irreversible")
async def charge(what: str) -> str:
    charged.append(what)
    raise ConnectionError("the line dropped")


@action(tier="irreversible", idempotency_key=lambda what: what)
async def charge_once(what: str) -> str:
    raise ConnectionError("the line dropped")


@flow
def order() -> Node[str]:
    return echo("mug").then(charge("mug"))


@flow(suspend_on_failure=True)
def patient_order() -> Node[str]:
    return charge("mug")


@flow
def shop() -> Node[str]:
    return order.child()


@flow
def refund() -> Node[None]:
    return echo("mug").undo(charge).then(fail(LookupError("no mug")))


def stopped(run, charges):
    eventually(lambda: len(charged) == charges)
    eventually(lambda: run.status() == "failed" or run.info().reason in ("failure", "undo_failed"))
    return run


def boxes(page, within):
    return [("repeat", each["value"]) for each in page.all("input", within) if each["name"] == "repeat"]


@pytest.mark.parametrize(
    ("job", "form", "action"),
    [
        (order, "retry", "retry"),
        (order, "step", "retry"),
        (shop, "retry", "retry"),
        (shop, "step", "retry"),
        (patient_order, "resume", "resume"),
        (refund, "resume", "resume"),
    ],
)
def test_a_failed_irreversible_step_needs_a_tick_which_is_good_for_one_repeat(
    console, engine, job, form, action
):
    run = stopped(engine.start(job(), id="job"), 1)
    page = console.page(console.page("run", id="job").links("plan")[0])
    [box] = boxes(page, form)
    assert "charge: tick each one" in console.refusal(action, page.hidden(form))

    console.post(action, [*page.hidden(form), box])

    stopped(run, 2)
    assert "has changed since" in console.refusal(action, [*page.hidden(form), box])


def test_a_failed_step_with_a_key_needs_no_tick(console, engine):
    reached(engine.start(charge_once("mug"), id="job"), "failed")
    assert console.post("retry", console.page("run", id="job").hidden("retry")) == "Retrying."


def test_consent_lapses_when_a_child_is_retried_alone(console, engine):
    run = stopped(engine.start(shop(), id="job"), 1)
    page, child = console.page("run", id="job"), engine.handle(engine.runs(flow="order")[0].id)

    child.retry()

    stopped(child, 2)
    assert "has changed since" in console.refusal("retry", [*page.hidden("retry"), *boxes(page, "retry")])
    run.retry()  # A call names no step that failed, in a child either.
    stopped(run, 3)


def test_a_resume_lifts_no_later_park(console, engine):
    @flow
    def audits() -> Node[None]:
        return park("first").then(park("second"))

    run = reached(engine.start(audits(), id="job"))
    form = console.page("run", id="job").hidden("resume")
    console.post("resume", form)
    reached(run)
    assert "has changed since" in console.refusal("resume", form)


def test_a_retry_in_bulk_leaves_a_run_that_has_changed_and_its_figures_add_up(console, engine):
    jobs = (order, order, shop)
    runs = [stopped(engine.start(job(), id=f"job{number}"), number) for number, job in enumerate(jobs, 1)]
    page = console.page("bulk", change="retry", status="failed")
    assert [label for _, label in boxes(page, "confirm")] == ["charge", "order/charge"]
    runs[0].retry()
    stopped(runs[0], 4)

    notice = console.post("change-all", page.hidden("confirm"), repeat="charge", by="rei")

    assert notice.startswith("1 of 3 runs retried. 1 refused, for an irreversible step")
    assert "1 left alone, such as this: run 'job1' has changed" in notice
    stopped(runs[1], 5)
