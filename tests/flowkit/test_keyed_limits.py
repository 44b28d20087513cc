"""`Limit`: limits by key, on actions and on whole runs."""

import asyncio
import enum
from collections import Counter
from dataclasses import dataclass

import pytest

from flowkit import (
    DeclarationError,
    Defect,
    Engine,
    Limit,
    Node,
    PlanError,
    Queue,
    Secret,
    action,
    each,
    flow,
    prune,
    sleep,
    step,
    wait_for,
)
from flowkit.errors import DeadlineExceeded, InvalidValue
from flowkit.runs.lookup import existing
from flowkit.runs.views import why_waiting
from flowkit.testing import START, TestEngine
from tests.support.counting import counted_sql
from tests.support.running import appears, calls, events_of, note, parked
from tools.harness.processes import eventually


def by_customer(customer, *_):
    return customer


@flow(concurrency=Limit(1, key=by_customer))
def order(customer: str, name: str) -> Node[str]:
    return note(name).then(wait_for("go", str))


def why(engine, handle):
    with engine.journal.read() as tx:
        return why_waiting(tx, existing(tx, handle.id))


def start_orders(engine, *names, **options):
    """The first letter of a name is the customer."""
    return [engine.start(order(name[0], name), id=name, **options) for name in names]


def test_each_key_has_the_slots_of_an_action_to_itself(open_engine, tmp_path):
    @action(concurrency=Limit(2, key=by_customer))
    async def export(customer: str) -> None:
        calls.append(customer)
        await appears(tmp_path / "go")

    engines = [open_engine(), open_engine()]
    handles = [engines[number % 2].start(export(customer)) for number, customer in enumerate("aaaaabbb")]
    eventually(lambda: len(calls) == 4 and len(engines[0].runs(status="suspended")) == 4)
    assert Counter(calls) == {"a": 2, "b": 2}
    assert why(engines[0], handles[4]) == "export waits for a free slot of its concurrency limit for 'a'"
    (tmp_path / "go").touch()
    assert [handle.result() for handle in handles] == [None] * 8


@pytest.mark.parametrize("is_flow", [False, True])
def test_each_key_has_a_rate_to_itself(virtual, is_flow):
    rate = Limit(2, per=60, key=by_customer)

    @action(**{} if is_flow else {"rate": rate})
    async def send(customer: str) -> int:
        return (virtual.clock.now() - START) // 1000

    @flow(**{"rate": rate} if is_flow else {})
    def campaign(customer: str) -> Node[int]:
        return send(customer)

    handles = [virtual.start(campaign(customer)) for customer in "aaaaabb"]
    virtual.settle()
    assert "rate limit" in why(virtual, handles[4])
    assert [handle.result() for handle in handles] == [0, 0, 60, 60, 120, 0, 0]


@pytest.mark.parametrize(
    "limits",
    [
        {"concurrency": 1, "rate": Limit(1, per=600, key=by_customer)},
        {"concurrency": Limit(1, key=by_customer), "rate": (3, 600)},
    ],
)
def test_a_backlog_for_one_key_does_not_hold_the_limit_that_all_share(virtual, limits):
    @flow(**limits)
    def job(customer: str) -> Node[None]:
        return note(customer).then(sleep(1))

    for customer in "aaaaaaaab":
        virtual.start(job(customer))
    virtual.advance(5)
    assert "b" in calls


def test_a_run_keeps_its_slot_while_it_is_parked_and_the_next_says_so(virtual):
    _, second, _ = start_orders(virtual, "a1", "a2", "b1")
    virtual.settle()
    assert (calls, second.poll().reason, second.steps()) == (["a1", "b1"], "concurrency", [])
    assert why(virtual, second) == (
        "it waits for a free slot of the concurrency limit of order for 'a', "
        "whose holders include 'a1' (suspended)"
    )
    second.resume()
    virtual.settle()
    assert (calls, second.poll().reason) == (["a1", "b1"], "concurrency")


def test_a_run_keeps_its_slot_across_rounds(virtual):
    @flow(concurrency=1)
    def countdown(name: str, left: int) -> Node[None]:
        return note(name).then(countdown.to(name, left - 1) if left else sleep(100))

    for handle in [virtual.start(countdown(name, 2)) for name in "ab"]:
        handle.result()
    assert "".join(calls) == "aaabbb"


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled", "expired"])
def test_every_ending_frees_the_slot_and_pruning_frees_no_second_one(virtual, ending):
    @action
    async def check(word: str) -> None:
        assert word == "completed"

    @flow(concurrency=1)
    def gated(name: str) -> Node[None]:
        return note(name).then(check(wait_for("go", str).output))

    first = virtual.start(gated("first"), deadline=100)
    virtual.start(gated("second"))
    virtual.start(gated("third"))
    virtual.settle()
    if ending == "cancelled":
        first.cancel()
    elif ending != "expired":
        virtual.signal(first.id, "go", ending)
    virtual.advance(200)
    assert prune(virtual.journal, before=1).runs == 1
    virtual.settle()
    assert calls == ["first", "second"]


def test_a_run_that_expires_or_is_cancelled_in_line_runs_nothing(virtual):
    start_orders(virtual, "a1")
    late, unwanted = start_orders(virtual, "a2", "a3", deadline=10)
    start_orders(virtual, "a4")
    unwanted.cancel()
    with pytest.raises(DeadlineExceeded):
        late.result()
    virtual.signal("a1", "go", "")
    virtual.settle()
    assert calls == ["a1", "a4"]


def test_a_retried_run_queues_again_even_by_an_engine_without_its_code(open_engine):
    engine = open_engine()
    first, second = start_orders(engine, "a1", "a2")
    parked(first).cancel()
    eventually(lambda: calls == ["a1", "a2"])
    open_engine(worker=False).handle("a1").retry()
    assert (first.status(), first.poll().reason) == ("suspended", "concurrency")
    for id in ("a1", "a2"):
        engine.signal(id, "go", id)
    assert (first.result(), second.result()) == ("a1", "a2")
    ended = [record.stream for record in engine.journal.events(types=["flow.completed"])]
    assert ended == ["run/a2", "run/a1"]


def test_no_slot_of_a_run_is_lost_or_doubled_wherever_the_worker_dies():
    @flow(concurrency=Limit(1, key=by_customer), rate=Limit(2, per=600, key=by_customer))
    def job(customer: str) -> Node[None]:
        return sleep(10)

    for engine in TestEngine.crashing_at_every_commit():
        handles = [engine.start(job("a")) for _ in range(3)]
        engine.advance(1000)
        assert [(handle.info().updated_at - START) // 1000 for handle in handles] == [10, 20, 610]


def test_children_and_scheduled_runs_are_limited_too(virtual):
    @flow
    def batch() -> Node[list[str]]:
        return each(["a1", "a2"], lambda name: order.child("a", name))

    virtual.start(batch())
    virtual.schedule("tick", order("a", "scheduled"), cron="0 * * * *")
    virtual.advance(3700)
    assert calls == ["a1"]
    assert [run.reason for run in virtual.runs(flow=order)] == ["concurrency", "concurrency", "signal"]


def test_a_limited_flow_cannot_be_called_in_a_way_that_would_skip_its_limit(virtual):
    @flow
    def inline() -> Node[str]:
        return order("a", "inline")

    @action
    async def in_code() -> str:
        return await order("a", "in code")

    @flow
    def handing_off() -> Node[str]:
        return order.to("a", "handed")

    for caller, error in ((inline, PlanError), (in_code, PlanError), (handing_off, Defect)):
        with pytest.raises(error, match=r"order has a limit on its runs.*\.child"):
            virtual.run(caller())
    assert calls == []


def test_awaiting_a_run_in_ones_own_line_fails_even_while_there_is_room(engine):
    @flow(concurrency=Limit(5, key=by_customer))
    def crawl(customer: str, how: str) -> Node[object]:
        ways = {"own": lambda: between.child(customer), "other": lambda: crawl.child("b", "leaf")}
        ways |= {"detached": lambda: crawl.detached(customer, "leaf"), "run": lambda: by_hand(customer)}
        return ways.get(how, lambda: note("leaf"))()

    @flow
    def between(customer: str) -> Node[object]:
        return crawl.child(customer, "leaf")

    @action
    async def by_hand(customer: str) -> object:
        return await engine.arun(crawl(customer, "leaf"))

    for how in ("own", "run"):
        with pytest.raises(
            Defect, match=f"run '{how}' holds a slot of the concurrency limit of crawl for 'a'"
        ):
            engine.run(crawl("a", how), id=how)
    assert calls == []
    assert engine.run(crawl("a", "other")) == "leaf"
    assert engine.handle(engine.run(crawl("a", "detached"))).result() == "leaf"


def test_of_two_runs_that_await_each_others_line_one_fails_and_the_other_ends(virtual):
    @flow(concurrency=Limit(1, key=by_customer))
    def transfer(customer: str, to: str) -> Node[str]:
        return sleep(1).then(transfer.child(to, "")) if to else note(customer)

    handles = [virtual.start(transfer("a", "b")), virtual.start(transfer("b", "a"))]
    virtual.advance(10)
    assert sorted(handle.status() for handle in handles) == ["completed", "failed"]
    assert any("would wait for ever" in str(handle.poll().error) for handle in handles)


class Plan(enum.StrEnum):
    GOLD = "7"


def test_equal_numbers_and_texts_are_one_key(virtual):
    @flow(concurrency=Limit(1, key=lambda which: [7, 7.0, "7", Plan.GOLD, 7.5][which]))
    def job(which: int) -> Node[None]:
        return wait_for("never", None)

    handles = [virtual.start(job(which)) for which in range(5)]
    virtual.settle()
    assert [handle.poll().reason for handle in handles] == ["signal", *["concurrency"] * 3, "signal"]


@pytest.mark.parametrize(
    ("key", "said"),
    [
        (lambda: {}["customer"], r"raised KeyError\('customer'\)"),
        (lambda: None, "must be text or a number, not None"),
        (lambda: True, "must be text or a number, not True"),
        (lambda: float("nan"), "must be text or a number, not nan"),
        (lambda: ("a", 1), "must be text or a number, not a tuple"),
        (lambda: "", "is printable text of 1 to 256 characters"),
        (lambda: "a\0b", "is printable text of 1 to 256 characters"),
        (lambda: "x" * 257, "is printable text of 1 to 256 characters"),
        (lambda: "x" * 300 + Secret("LIMIT_TOKEN").reveal(), "would record the secret LIMIT_TOKEN"),
        (lambda: int(Secret("LIMIT_TOKEN").reveal()), "raised ValueError"),
    ],
)
def test_a_bad_key_gets_one_line_and_changes_nothing(open_engine, monkeypatch, key, said):
    monkeypatch.setenv("LIMIT_TOKEN", token := "sk-limit-51c0ffee51c0ffee")

    @action(name="job", rate=Limit(1, per=60, key=key))
    async def job() -> None:
        calls.append("ran")

    @flow(name="whole", concurrency=Limit(1, key=key))
    def whole() -> Node[str]:
        return note("ran")

    @flow
    def caller(is_child: bool) -> Node[object]:
        return whole.child() if is_child else job()

    engine = open_engine()
    for starter in (engine, open_engine(worker=False)):
        for call in (job, whole):
            with pytest.raises(InvalidValue, match=f"^the key of a limit of {call.name} {said}") as raised:
                starter.start(call())
            assert "\n" not in str(raised.value)
            assert token not in str(raised.value)
    assert list(engine.journal.events()) == []
    for is_child in (False, True):
        with pytest.raises(InvalidValue, match=said):
            engine.run(caller(is_child))
    assert (calls, len(engine.runs()), events_of(engine, "slot.requested")) == ([], 2, [])
    assert token not in repr(list(engine.journal.events()))


@pytest.mark.parametrize("declare", [action, flow])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"concurrency": Limit(0)}, "a whole number from 1"),
        ({"concurrency": Limit(2, per=60)}, "concurrency has no period"),
        ({"concurrency": Limit(2, key="customer")}, "a plain function of the arguments"),
        ({"concurrency": Limit(2, key=asyncio.sleep)}, "a plain function of the arguments"),
        ({"concurrency": Limit(2, key=lambda: 1)}, r"must take \(customer\)"),
        ({"rate": Limit(100)}, r"Limit\(10, per=60\)"),
        ({"rate": 100}, r"Limit\(10, per=60\)"),
    ],
)
def test_a_bad_limit_is_refused_where_it_is_declared(declare, options, said):
    def job(customer: str) -> Node[None]: ...

    with pytest.raises(DeclarationError, match=said):
        declare(job, **options)


def test_a_queue_takes_a_rate_by_key(private_location):
    mail = Queue("mail", str, int, rate=Limit(1, per=60, key=lambda item: item))

    @flow
    def send_all() -> Node[list[int]]:
        return each(["a", "a", "b"], mail.process)

    handler = mail.worker(lambda item: (step().started_at - START) // 1000)
    with TestEngine(private_location, implementations=[handler]) as engine:
        assert engine.run(send_all()) == [0, 60, 0]


@action(concurrency=Limit(1, key=by_customer))
async def slow_for_a(customer: str) -> str:
    await asyncio.Event().wait() if customer == "a" else None
    return customer


@flow(concurrency=Limit(1, key=by_customer))
def run_slow_for_a(customer: str) -> Node[str]:
    return wait_for("never", str) if customer == "a" else note(customer)


@pytest.mark.parametrize("job", [slow_for_a, run_slow_for_a])
def test_a_worker_never_takes_up_the_backlog_of_one_key_on_its_way_to_another(open_engine, job):
    client = open_engine(worker=False)
    for _ in range(300):
        client.start(job("a"))
    last = client.start(job("b"))
    open_engine(flows=[job], max_runs=2)
    assert last.result() == "b"
    assert len(events_of(client, "claimed")) == 2


@pytest.mark.parametrize(
    "limits", [{"rate": (2, 600)}, {"concurrency": 2}, {"concurrency": 1, "rate": (2, 600)}]
)
@pytest.mark.parametrize("is_flow", [False, True])
@pytest.mark.slow
def test_a_waiter_costs_the_same_events_in_a_long_line(limits, is_flow):
    @action(**{} if is_flow else limits)
    async def work() -> None:
        await asyncio.sleep(0.001)

    @flow(**limits if is_flow else {})
    def job() -> Node[None]:
        return work()

    def events_for_each(runs):
        with TestEngine() as engine:
            with Engine(engine.journal, worker=False) as client:
                handles = [client.start(job()) for _ in range(runs)]
            engine.registry.learn([job])
            engine.settle()
            engine.clock.advance(600 * runs)  # As after an outage, every turn is overdue.
            engine.advance(600 * runs)
            assert {handle.status() for handle in handles} == {"completed"}
            return len(list(engine.journal.events())) / runs

    assert events_for_each(200) <= 1.15 * events_for_each(20)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("customer_of", [lambda number: "a", lambda number: f"a{number // 2}"])
@pytest.mark.slow
def test_a_run_costs_the_same_beside_a_long_line_or_many_lines(tmp_path, customer_of):
    def instructions(queued):
        with counted_sql() as sql, TestEngine(tmp_path / f"{queued}.journal") as engine:
            for number in range(queued):
                engine.start(order(customer_of(number), "queued"))
            engine.settle()
            with sql.counting() as counted:
                for handle in start_orders(engine, "b1", "b2"):
                    engine.settle()
                    engine.signal(handle.id, "go", "")
                    handle.result()
            return counted.instructions

    assert instructions(600) < 1.5 * instructions(6)


def test_what_a_rate_remembers_of_a_key_does_not_show_it_and_is_cleared_away():
    @action(rate=Limit(1, per=1, key=by_customer))
    async def greet(customer: str) -> None: ...

    @flow
    def greet_all(day: int) -> Node[list[None]]:
        return each([f"person-{day}-{number}" for number in range(1000)], greet)

    with TestEngine() as engine:
        for day in range(2):
            engine.run(greet_all(day))
            engine.advance(86_400)
        with engine.journal.read() as tx:
            remembered = tx.leases("rate").all()
    assert len(remembered) == 1000
    assert "person" not in repr(remembered)


@dataclass
class Ticket:
    customer: str


@action(concurrency=Limit(1, key=lambda customer, rows: customer))
async def export(customer: str, rows: str) -> str:
    calls.append(customer)
    return customer


@flow
def exports_first(who: str) -> Node[str]:
    return export(who, "")


@flow
def exports_later(ticket: Ticket) -> Node[str]:
    return export(ticket.customer, note("fetched").output)


@action
async def exports_in_code(report: str, customer: str) -> str:
    return await export(customer, report)


@action
def exports_under_another_name(count: int, who: str) -> str:
    return export(who, "").run()


@flow
def exports_in_a_step(ticket: Ticket) -> Node[str]:
    return exports_in_code("sales", ticket.customer)


@pytest.mark.parametrize(
    "job",
    [
        exports_first,
        lambda who: exports_later(Ticket(who)),
        lambda who: exports_in_code("sales", who),
        lambda who: exports_under_another_name(1, who),
        lambda who: exports_in_a_step(Ticket(who)),
    ],
)
def test_runs_that_only_call_a_limited_action_get_a_worker_key_by_key(open_engine, job):
    handles = open_engine(worker=False).start_many(job(who) for who in "a" * 20 + "bb" + "a" * 5 + "c")
    worker = open_engine(flows=[job("a").target], max_runs=1)
    assert [handle.result() for handle in handles][-1] == "c"
    assert [each for each in calls if each != "fetched"] == [*"abcab", *"a" * 23]
    first_claims = [record.stream for record in worker.journal.events(types=["flow.claimed"])]
    of_a = [f"run/{handle.id}" for handle in handles if handle.result() == "a"]
    assert [stream for stream in first_claims if stream in of_a] == of_a


@pytest.mark.parametrize("of_action", [False, True])
def test_children_get_a_worker_key_by_key(private_location, of_action):
    mail = Queue("mail", Ticket, rate=Limit(100, per=1, key=lambda item: item.customer))

    @flow
    def parent() -> Node[object]:
        tickets = list(map(Ticket, "aaaaab"))
        return each(tickets, mail.process if of_action else exports_later.child)

    handler = mail.worker(lambda item: calls.append(item.customer))
    with TestEngine(private_location, implementations=[handler], max_runs=1) as engine:
        engine.run(parent())
    assert [each for each in calls if each != "fetched"] == [*"abaaaa"]


@pytest.mark.parametrize("capacity", [64, 65, 150])
def test_a_large_rate_holds_exactly_and_forgets_old_starts(capacity):
    @action(rate=(capacity, 60))
    async def stamp(_: int) -> int:
        return step().started_at

    @flow
    def stamps(count: int) -> Node[list[int]]:
        return each(list(range(count)), stamp)

    with TestEngine() as engine:
        handles, asked = [], []
        for count, pause in [(50, 7), (70, 11), (90, 100), (30, 1), (200, 500), (1, 0)]:
            asked += [engine.clock.now()] * count
            handles.append(engine.start(stamps(count)))
            engine.advance(pause)
        times = sorted(at for handle in handles for at in handle.result())
        with engine.journal.read() as tx:
            assert len(tx.leases("rate").all()) <= 4
    earliest = [0] * capacity + [at + 60_000 for at in times]
    assert times == list(map(max, asked, earliest))


def test_a_large_rate_waits_for_one_period_after_the_clock_has_gone_back(virtual):
    @action(rate=(150, 60))
    async def stamp(_: int) -> int:
        return step().started_at

    for handle in virtual.start_many(map(stamp, range(150))):
        handle.result()
    virtual.clock.set(earlier := START - 3_600_000)
    assert virtual.run(stamp(0)) == earlier + 60_000
