"""An irreversible step whose worker stopped before recording how it ended."""

import asyncio
import signal
import threading

import pytest

from flowkit import (
    Cancelled,
    Engine,
    Node,
    Refused,
    Stuck,
    action,
    done,
    fail,
    flow,
    gather,
    race,
    step,
    wait_for,
)
from flowkit.errors import InDoubt
from tests.support.running import (
    appears,
    calls,
    events_of,
    lines_of,
    note,
    parked,
    statuses,
    worker_process,
    write_line,
)
from tools.harness.processes import PATIENCE, eventually


@action(tier="irreversible")
async def wire(trace: str) -> int:
    write_line(trace, step().idempotency_key)
    if len(lines_of(trace)) == 1:
        signal.raise_signal(signal.SIGKILL)
    return 7


keyed_wire = action(name="keyed_wire", tier="irreversible", idempotency_key="invoice-1")(wire.fn)


def killed_in(declaration, location, tmp_path, open_engine):
    handle = open_engine(worker=False).start(declaration(str(tmp_path / "trace")), id="pay")
    with worker_process(location, declaration) as worker:
        assert worker.wait() == -signal.SIGKILL
    return open_engine(flows=[declaration]).handle(handle.id)


def test_with_a_key_it_is_run_again_under_that_key(location, tmp_path, open_engine):
    assert killed_in(keyed_wire, location, tmp_path, open_engine).result() == 7
    assert lines_of(tmp_path / "trace") == ["invoice-1"] * 2


def test_without_a_key_only_a_settlement_moves_it(location, tmp_path, open_engine):
    handle = killed_in(wire, location, tmp_path, open_engine)
    for nudge in (handle.resume, lambda: None):
        with pytest.raises(Stuck, match="flowkit settle pay wire --rerun") as stuck:
            handle.result()
        assert (stuck.value.status, len(lines_of(tmp_path / "trace"))) == ("in_doubt", 1)
        nudge()
    handle.settle("wire", rerun=True)
    assert handle.result() == 7
    first, second = lines_of(tmp_path / "trace")
    assert first == second


@action(tier="irreversible", concurrency=1)
async def send(what: str) -> int:
    calls.append(what)
    while calls[-1] != "go":
        await asyncio.sleep(0.005)
    return 1


@flow
def mailing() -> Node[int | str]:
    return note("before").then(send("letter").catch(ConnectionError, done("bounced")))


@pytest.fixture
def doubtful(open_engine):
    first = open_engine(grace=0)
    first.start(mailing(), id="mail")
    eventually(lambda: "letter" in calls)
    first.close()
    engine = open_engine(flows=[mailing])
    return engine, parked(engine.handle("mail"), "in_doubt")


@pytest.mark.parametrize(
    ("verdict", "result"), [({"value": 5}, 5), ({"error": ConnectionError()}, "bounced")]
)
def test_a_settlement_stands_for_the_step_and_says_who_gave_it(doubtful, verdict, result):
    engine, handle = doubtful
    handle.settle("send", by="ops", **verdict)
    assert (handle.result(), calls) == (result, ["before", "letter"])
    assert [event.by for event in events_of(engine, "step.resolved")] == ["ops"]


def test_a_bad_settlement_changes_nothing(doubtful):
    engine, handle = doubtful
    before = list(engine.journal.events())
    for name, verdict, cause in [
        ("sned", {"rerun": True}, "there are note, send"),
        ("note", {"rerun": True}, "not in doubt"),
        ("send", {}, "just one"),
        ("send", {"value": 1, "rerun": True}, "just one"),
        ("send", {"error": "bounced"}, "takes an exception"),
        ("send", {"value": "five"}, "int"),
    ]:
        with pytest.raises(Refused, match=cause):
            handle.settle(name, **verdict)
    assert list(engine.journal.events()) == before


def test_a_wrong_value_from_someone_without_the_code_leaves_it_in_doubt(doubtful, open_engine):
    _, handle = doubtful
    open_engine(worker=False).handle("mail").settle("send", "five")
    with pytest.raises(Stuck, match="it was settled, but"):
        handle.result()
    handle.settle("send", 5)
    assert handle.result() == 5


def test_leave_to_rerun_is_kept_while_the_step_queues_for_a_slot(doubtful):
    engine, handle = doubtful
    engine.start(send("parcel"))
    eventually(lambda: "parcel" in calls)
    handle.settle("send", rerun=True)
    parked(handle)
    calls.append("go")
    eventually(lambda: calls.count("letter") == 2)
    calls.append("go")
    assert handle.result() == 1


def test_closing_waits_for_an_irreversible_step_so_that_it_is_not_in_doubt(open_engine):
    @action
    async def bystander() -> None:
        calls.append("bystander")
        await asyncio.Event().wait()

    engine, outside = open_engine(), open_engine(worker=False)
    other = outside.handle(engine.start(bystander()).id)
    eventually(lambda: calls)
    handle = outside.handle(engine.start(send("letter")).id)
    eventually(lambda: "letter" in calls)
    closing = threading.Thread(target=engine.close)
    closing.start()
    parked(other, "pending")
    calls.append("go")
    closing.join()
    assert handle.result() == 1


@action(tier="irreversible")
async def charge() -> str:
    calls.append("charge")
    if calls == ["charge"]:
        raise InDoubt("the bank did not answer")
    return "r-2"


@action
async def refund(receipt: str) -> None:
    calls.append(f"refund {receipt}")


@flow
def out_of_stock() -> Node[None]:
    return wait_for("stock", int).then(fail(LookupError()))


@flow
def failing_plan() -> Node[object]:
    return gather(charge().undo(refund), out_of_stock())


@action
async def failing_code() -> None:
    await failing_plan()


@action
def failing_thread() -> None:
    failing_plan().run()


@action
async def failing_tasks() -> None:
    await asyncio.gather(charge().undo(refund), out_of_stock())


@action
async def loses_a_race() -> None:
    await race(charge().undo(refund), wait_for("stock", int))


@action
async def fails_later() -> None:
    await loses_a_race()
    raise LookupError


@action
async def fails_around() -> None:
    await failing_tasks()


@action
async def pays() -> None:
    await charge().undo(refund)


@flow
def drops_code() -> Node[None]:
    return race(pays(), wait_for("stock", int)).then(fail(LookupError()))


@action
async def drops_code_in_code() -> None:
    await drops_code()


@pytest.mark.parametrize(
    "order",
    [
        *(failing_plan, failing_code, failing_thread, failing_tasks, fails_later, fails_around),
        *(drops_code, drops_code_in_code),
    ],
)
@pytest.mark.parametrize("verdict", [{"value": "r-1"}, {"error": OSError()}, {"rerun": True}])
@pytest.mark.parametrize("warm_runs", [0, 1])
def test_a_step_that_was_given_up_in_doubt_is_undone_if_it_succeeded(open_engine, order, verdict):
    engine = open_engine()
    handle = parked(engine.start(order()), "in_doubt")
    engine.signal(handle.id, "stock", 0)
    eventually(lambda: "completed" in statuses(handle).values())
    parked(handle, "in_doubt")
    handle.settle(next(each.name for each in handle.steps() if each.action == "charge"), **verdict)
    with pytest.raises(LookupError):
        handle.result(PATIENCE)
    if "value" in verdict:
        assert calls == ["charge", "refund r-1"]
    else:  # The code may come to it again before it fails.
        assert calls in (["charge"], ["charge", "charge", "refund r-2"])


@pytest.mark.parametrize("order", [pays, drops_code])
def test_a_cancel_just_after_a_verdict_of_success_undoes_the_step(open_engine, order):
    first = open_engine()
    id = parked(first.start(order()), "in_doubt").id
    first.close()
    handle = open_engine(worker=False).handle(id)
    handle.settle(next(each.name for each in handle.steps() if each.action == "charge"), "r-1")
    handle.cancel()
    with pytest.raises(Cancelled):
        open_engine(flows=[order]).handle(id).result(PATIENCE)
    assert calls == ["charge", "refund r-1"]


@action(tier="irreversible")
def slow_charge(trace: str, location: str) -> str:
    write_line(trace, "charged")
    with Engine(location, worker=False) as client:
        eventually(lambda: events_of(client, "join.decided"))
    signal.raise_signal(signal.SIGKILL)
    return "r-1"


@action
async def once_charged(trace: str) -> None:
    await appears(trace)


@action
async def pays_slowly(trace: str, location: str) -> None:
    await slow_charge(trace, location).undo(refund)


@flow
def loses_a_step(trace: str, location: str) -> Node[None]:
    return race(slow_charge(trace, location).undo(refund), once_charged(trace)).then(fail(LookupError()))


@flow
def loses_code(trace: str, location: str) -> Node[None]:
    return race(pays_slowly(trace, location), once_charged(trace)).then(fail(LookupError()))


@pytest.mark.parametrize("order", [loses_a_step, loses_code])
@pytest.mark.slow
def test_a_step_that_was_killed_after_it_lost_a_race_is_in_doubt(location, tmp_path, open_engine, order):
    open_engine(worker=False).start(order(str(tmp_path / "trace"), str(location)), id="pay")
    with worker_process(location, wire) as worker:
        assert worker.wait(PATIENCE) == -signal.SIGKILL
    handle = open_engine(flows=[order]).handle("pay")
    with pytest.raises(Stuck, match="in doubt"):
        handle.result(PATIENCE)
    handle.settle(next(each.name for each in handle.steps() if each.action == "slow_charge"), "r-1")
    with pytest.raises(LookupError):
        handle.result(PATIENCE)
    assert calls == ["refund r-1"]
