"""A call that runs as a child is undone if it succeeds, even if its parent never reads the result."""

import pytest

from flowkit import Cancelled, Node, Stuck, action, fail, flow, gather, race, step, wait_for
from tests.support.running import calls, parked
from tools.harness.processes import PATIENCE, eventually


@action(tier="irreversible", pool="payments")
def charge(succeeds: bool = True) -> str:
    calls.append("began")
    eventually(lambda: step().interrupted)
    if not succeeds:
        raise ConnectionError
    return "receipt"


@action
def refund(receipt: str) -> None:
    calls.append(f"refund {receipt}")


@flow
def planned(succeeds: bool = True) -> Node[str]:
    return charge(succeeds).undo(refund)


@action
async def coded(succeeds: bool = True) -> str:
    return await charge(succeeds).undo(refund)


@flow
def with_a_sibling_that_fails() -> Node[object]:
    return gather(charge().undo(refund), wait_for("go", None).then(fail(LookupError())))


@action
async def fails_after_a_race() -> None:
    await race(charge().undo(refund), wait_for("go", None))
    raise LookupError


@flow
def racing() -> Node[object]:
    return race(charge().undo(refund), wait_for("go", None))


@flow
def fails_after_its_child() -> Node[None]:
    return racing.child().then(fail(LookupError()))


@pytest.fixture
def start(open_engine):
    """Start a run, and return once its payment is under way."""

    def start(node):
        engine = open_engine(pools=["", "payments"])
        handle = engine.start(node)
        eventually(lambda: "began" in calls)
        return engine, parked(handle)

    return start


@pytest.mark.parametrize("order", [planned, coded])
@pytest.mark.parametrize("succeeds", [True, False])
def test_an_action_of_another_pool_that_outlives_a_cancel_is_undone(start, order, succeeds):
    _, handle = start(order(succeeds))
    handle.cancel()
    with pytest.raises(Cancelled):
        handle.result(PATIENCE)
    assert calls == (["began", "refund receipt"] if succeeds else ["began"])


@pytest.mark.parametrize("order", [with_a_sibling_that_fails, fails_after_a_race])
def test_so_is_one_that_a_failing_run_has_given_up(start, order):
    engine, handle = start(order())
    engine.signal(handle.id, "go")
    with pytest.raises(LookupError):
        handle.result(PATIENCE)
    assert calls == ["began", "refund receipt"]


def test_so_is_one_that_lost_a_race_in_a_child(start):
    engine, handle = start(fails_after_its_child())
    engine.signal(engine.runs(flow="racing")[0].id, "go")
    with pytest.raises(LookupError):
        handle.result(PATIENCE)
    assert calls == ["began", "refund receipt"]


@flow(pool="payments")
def paying() -> Node[str]:
    return wait_for("paid", str)


def order_of(*, pays):
    @action(name="order")
    async def order() -> str:
        return await paying.child().undo(refund) if pays else await wait_for("free", str)

    return order


@pytest.fixture
def unread(open_engine):
    """A cancelled run, whose child completed while the run had no worker."""
    first = open_engine()
    parked(first.start(order_of(pays=True)(), id="order"))
    first.close()
    engine = open_engine(pools=["payments"], flows=[paying])
    [child] = engine.runs(flow="paying")
    engine.signal(child.id, "paid", "receipt")
    assert engine.handle(child.id).result(PATIENCE) == "receipt"
    engine.handle("order").cancel()


def test_so_is_a_child_whose_result_plain_code_has_yet_to_read(unread, open_engine):
    with pytest.raises(Cancelled):
        open_engine(flows=[order_of(pays=True), paying, refund]).handle("order").result(PATIENCE)
    assert calls == ["refund receipt"]


def test_code_that_no_longer_comes_to_the_child_leaves_the_undo_to_a_person(unread, open_engine):
    handle = open_engine(flows=[order_of(pays=False), paying, refund]).handle("order")
    with pytest.raises(Stuck, match="its undo is not known"):
        handle.result(PATIENCE)
    handle.settle("order/paying", error=RuntimeError("refunded by hand"))
    eventually(lambda: handle.status() == "cancelled")
    assert calls == []


def test_a_parent_with_no_undo_ends_without_its_child(start):
    @action
    async def careless() -> str:
        return await charge()

    _, handle = start(careless())
    handle.cancel()
    assert handle.status() == "cancelled"
