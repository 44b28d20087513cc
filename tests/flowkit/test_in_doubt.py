"""An irreversible step whose worker stopped before recording how it ended."""

import asyncio
import signal
import threading

import pytest

from flowkit import Node, Refused, Stuck, action, done, flow, step
from tests.support.running import calls, events_of, lines_of, note, parked, worker_process, write_line
from tools.harness.processes import eventually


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
