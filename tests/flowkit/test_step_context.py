"""What an action reaches through `step()`: its transaction, resources and progress."""

import threading

import pytest

from flowkit import Node, PlanError, RetryPolicy, action, each, flow, step
from flowkit.errors import DeclarationError, InvalidValue
from flowkit.extending import Suspend, wake
from flowkit.testing import TestEngine
from projections.flows.events import StepProgressed
from tests.support.running import calls, events_of, note
from tools.harness.bank import BALANCES, Deposited, balances
from tools.harness.processes import eventually


def add(account, cents):
    step().tx.append(f"account/{account}", Deposited(account, cents))


def with_bank(engine):
    engine.journal.attach(projections=[BALANCES])
    return engine


@action(transactional=True, retry=RetryPolicy(max_attempts=2))
def transfer(cents: int) -> int:
    add("a", -cents)
    if cents > 100 or (cents == 2 and step().attempt == 1):
        raise OverflowError(cents)
    add("b", cents)
    return step().tx.execute("SELECT cents FROM balances WHERE account = 'b'")[0][0]


def test_a_transactional_actions_events_happen_once_wherever_the_worker_dies():
    @flow
    def transfers() -> Node[list[int]]:
        return each([1, 2, 4], transfer, concurrency=1)

    for engine in TestEngine.crashing_at_every_commit():
        assert with_bank(engine).run(transfers()) == [1, 3, 7]
        assert balances(engine.journal) == {"a": -7, "b": 7}


def test_its_events_share_a_commit_with_its_settlement(engine):
    with_bank(engine).run(transfer(1))
    records = list(engine.journal.events(types=["bank.deposited", "flow.step.completed"]))
    assert (len(records), len({record.transaction for record in records})) == (3, 1)


def test_one_that_fails_leaves_no_event_and_spares_those_that_share_its_commit(virtual):
    @flow
    def transfers() -> Node[list[int | Exception]]:
        return each([1, 500, 4], transfer, errors="collect")

    first, refused, last = with_bank(virtual).run(transfers())
    assert (first, type(refused), last) == (1, OverflowError, 5)
    assert balances(virtual.journal) == {"a": -5, "b": 5}


def test_one_whose_result_cannot_be_stored_leaves_no_event(virtual):
    @action(transactional=True)
    def careless() -> int:
        add("a", 1)
        return "one"

    with pytest.raises(InvalidValue, match="careless"):
        with_bank(virtual).run(careless())
    assert balances(virtual.journal) == {}


def test_what_follows_a_commit_sees_it_and_follows_no_failure(virtual):
    seen = []

    @action(transactional=True, retry=RetryPolicy(max_attempts=2))
    def deposit() -> None:
        add("a", step().attempt)
        step().after_commit(lambda journal: 1 / 0)
        step().after_commit(lambda journal: seen.append(balances(journal)))
        if step().attempt == 1:
            raise OSError

    with_bank(virtual).run(deposit())
    assert eventually(lambda: seen) == [{"a": 2}]


def test_one_may_not_run_nodes_and_no_other_has_a_transaction(virtual):
    @action(transactional=True)
    def nesting() -> str:
        return note("inner").run()

    @action
    def plain() -> None:
        add("a", 1)

    with pytest.raises(PlanError, match="note"):
        virtual.run(nesting())
    with pytest.raises(DeclarationError, match="transactional=True"):
        virtual.run(plain())
    assert calls == []


def test_one_may_wait_for_the_applications_own_tables(virtual):
    @action(transactional=True)
    def funded(cents: int) -> None:
        if not step().tx.execute("SELECT 1 FROM balances WHERE cents >= ?", (cents,)):
            raise Suspend("funds", topic="deposits")

    handle = with_bank(virtual).start(funded(10))
    for status in ("suspended", "completed"):
        with virtual.journal.write() as tx:
            tx.append("account/a", Deposited("a", 6))
            wake(tx, "deposits")
        virtual.settle()
        assert handle.status() == status


def test_a_resource_is_found_by_its_class_and_a_missing_one_says_how_to_give_it(open_engine):
    class Client:
        name = "real"

    class FakeClient(Client):
        name = "fake"

    @action
    def greet() -> str:
        return step().resource(Client).name

    assert open_engine(resources=["other", FakeClient()]).run(greet()) == "fake"
    with pytest.raises(DeclarationError, match=r"no Client.*resources="):
        open_engine().run(greet())


def test_progress_is_seen_from_outside_while_the_step_runs_and_a_burst_keeps_its_last(open_engine):
    seen = threading.Event()

    @action
    def upload() -> None:
        step().emit({"sent": 0})
        seen.wait()
        for sent in range(1, 1001):
            step().emit({"sent": sent})

    outside = open_engine(worker=False)
    handle = outside.handle(open_engine().start(upload()).id)
    for record in handle.follow():
        if isinstance(record.event, StepProgressed) and not seen.is_set():
            assert [(step.status, step.progress) for step in handle.steps()] == [("running", {"sent": 0})]
            seen.set()
    assert handle.steps()[0].progress == {"sent": 1000}
    assert len(events_of(outside, "step.progressed")) < 500


def test_the_traceback_of_a_transactional_step_begins_in_its_own_code(virtual):
    @action(transactional=True)
    def overdraw() -> None:
        raise LookupError("no such account")

    with pytest.raises(LookupError) as raised:
        virtual.run(overdraw())
    assert raised.value.__notes__[0].splitlines()[1].endswith("in overdraw")
