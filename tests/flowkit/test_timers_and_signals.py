import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from flowkit import (
    Node,
    PlanError,
    Refused,
    RunNotFound,
    WaitTimeout,
    action,
    done,
    each,
    flow,
    gather,
    park,
    race,
    receive,
    sleep,
    step,
    wait_for,
)
from flowkit.runs import inbox
from flowkit.testing import START, TestEngine
from journal import ManualClock
from projections.flows.events import MessageSent, Signalled
from tests.support.running import appears, calls, events_of, note, parked, statuses
from tools.harness.processes import PATIENCE, eventually


@flow
def paid() -> Node[int]:
    return note("invoice").then(wait_for("paid", int))


@flow
def two_messages() -> Node[list[str]]:
    first = receive("inbox", str)
    second = receive("inbox", str)
    return first.then(second).then(done([first.output, second.output]))


def test_two_equal_sleeps_wait_twice(virtual):
    @flow
    def naps() -> Node[None]:
        return sleep(100).then(sleep(timedelta(seconds=100)))

    virtual.run(naps())
    assert virtual.clock.now() == START + 200_000


def test_a_sleep_that_is_already_over_does_not_park(virtual):
    @flow
    def late() -> Node[None]:
        return sleep(0).then(sleep(until=datetime(2001, 1, 1, tzinfo=UTC)))

    virtual.run(late())
    assert (virtual.clock.now(), events_of(virtual, "parked")) == (START, [])


@pytest.mark.parametrize(("seconds", "status"), [(60, "running"), (60.001, "suspended")])
def test_a_sleep_in_code_parks_only_past_the_threshold(virtual, seconds, status):
    @action
    async def nap(seconds: float) -> None:
        await sleep(seconds)

    handle = virtual.start(nap(seconds))
    virtual.settle()
    assert handle.status() == status
    handle.result()
    assert virtual.clock.now() == START + round(seconds * 1000)


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        (lambda: sleep(), "missing_deadline"),
        (lambda: sleep(1, until=datetime.now(UTC)), "ambiguous_deadline"),
        (lambda: sleep(-1), "invalid_deadline"),
        (lambda: sleep(float("nan")), "invalid_deadline"),
        (lambda: sleep(float("inf")), "invalid_deadline"),
        (lambda: sleep("5"), "invalid_deadline"),
        (lambda: sleep(until=datetime(2030, 1, 1)), "invalid_deadline"),
        (lambda: wait_for("go", timeout=-1), "invalid_deadline"),
        (lambda: park("backoff"), "invalid_reason"),
        (lambda: wait_for(""), "invalid_name"),
        (lambda: receive("two\nlines"), "invalid_name"),
    ],
)
def test_a_wait_that_could_not_work_is_refused_when_it_is_planned(mistake, code):
    with pytest.raises(PlanError) as refusal:
        mistake()
    assert (refusal.value.code, __file__ in str(refusal.value)) == (code, True)


def test_a_timer_keeps_its_due_time_however_often_the_run_is_driven(virtual):
    @flow
    def nap() -> Node[None]:
        return sleep(1000)

    handle = virtual.start(nap())
    for _ in range(3):
        virtual.advance(200)
        handle.resume()
        virtual.settle()
        assert handle.poll().until == START + 1_000_000
    handle.result()
    assert virtual.clock.now() == START + 1_000_000


def test_a_timer_that_has_lost_its_race_does_nothing_when_its_time_comes(virtual):
    @flow
    def impatient() -> Node[str]:
        return race(wait_for("go", str), sleep(1000)).then(wait_for("end", str))

    handle = virtual.start(impatient())
    virtual.settle()
    virtual.signal(handle.id, "go", "now")
    virtual.settle()
    before = list(virtual.journal.events())
    virtual.advance(2000)
    assert list(virtual.journal.events()) == before
    assert statuses(handle)["sleep"] == "abandoned"


def test_a_race_goes_on_past_a_parked_member(virtual):
    @flow
    def hurried() -> Node[str]:
        return race(wait_for("never", str), note("a").then(note("b")))

    assert virtual.run(hurried()) == "b"
    assert events_of(virtual, "parked") == []


def test_a_park_waits_out_a_siblings_whole_chain(virtual):
    @flow
    def both() -> Node[tuple[int, str]]:
        return gather(wait_for("go", int), note("a").then(note("b")).then(note("c")))

    handle = virtual.start(both())
    virtual.settle()
    assert (handle.status(), calls, len(events_of(virtual, "parked"))) == ("suspended", ["a", "b", "c"], 1)


def test_a_signal_that_comes_before_its_wait_is_delivered_without_parking(open_engine):
    client = open_engine(worker=False)
    client.start(paid(), id="order")
    assert client.signal("order", "paid", 500)
    assert open_engine(flows=[paid]).handle("order").result() == 500
    assert events_of(client, "parked") == []


def test_of_signals_sent_at_once_exactly_one_wins(open_engine):
    handle = parked(open_engine().start(paid()))
    clients = [open_engine(worker=False) for _ in range(4)]
    together = threading.Barrier(len(clients))

    def send(amount):
        together.wait()
        return clients[amount].signal(handle.id, "paid", amount)

    with ThreadPoolExecutor(len(clients)) as pool:
        won = list(pool.map(send, range(len(clients))))
    assert (won.count(True), won.index(True)) == (1, handle.result())


def test_a_signal_of_the_wrong_type_is_set_aside_and_another_may_follow(virtual):
    handle = virtual.start(paid())
    virtual.signal(handle.id, "paid", "five")
    virtual.settle()
    assert "int" in handle.poll().detail
    assert virtual.signal(handle.id, "paid", 5)
    assert handle.result() == 5


@pytest.mark.parametrize("wait", [wait_for, receive])
def test_a_wait_that_times_out_fails_in_a_way_that_can_be_caught(virtual, wait):
    @flow
    def patient() -> Node[str]:
        return wait("go", str, timeout=3600).catch(WaitTimeout, done("gave up"))

    assert virtual.run(patient()) == "gave up"
    assert virtual.clock.now() == START + 3_600_000


def test_messages_arrive_in_order_once_for_each_key_and_past_those_of_the_wrong_type(virtual):
    handle = virtual.start(two_messages())
    sent = [
        virtual.send(handle.id, "inbox", "first", key="1"),
        virtual.send(handle.id, "inbox", "first again", key="1"),
        virtual.send(handle.id, "inbox", 17),
        virtual.send(handle.id, "other", "elsewhere", key="1"),
        virtual.send(handle.id, "inbox", "second", key="2"),
    ]
    assert (sent, handle.result()) == ([True, False, True, True, True], ["first", "second"])
    assert not virtual.send(handle.id, "inbox", "second again", key="2")


def test_a_receive_that_loses_a_race_gives_its_message_back_whenever_the_worker_dies():
    @flow
    def tie() -> Node[tuple[str, str]]:
        first = race(receive("a", str), receive("b", str))
        return gather(first, first.then(race(receive("a", str), receive("b", str))))

    for engine in TestEngine.crashing_at_every_commit():
        handle = engine.start(tie())
        engine.send(handle.id, "a", "a")
        engine.send(handle.id, "b", "b")
        assert sorted(handle.result()) == ["a", "b"]


def test_a_message_that_is_given_back_reaches_a_receive_that_already_waits(virtual):
    @flow
    def both() -> Node[tuple[str, str]]:
        later = note("first").then(receive("inbox", str))
        return gather(race(wait_for("stop", str), receive("inbox", str)), later)

    handle = virtual.start(both())
    virtual.settle()
    with virtual.journal.write() as tx:  # In one commit, so that a receive can both take and lose.
        inbox.signal(tx, handle.id, Signalled("stop", inbox.stored("stopped", "")))
        inbox.send(tx, handle.id, MessageSent("inbox", inbox.stored("hello", "")))
    assert (handle.result(), len(events_of(virtual, "message.returned"))) == (("stopped", "hello"), 1)


def test_word_that_nothing_could_receive_is_refused_and_changes_nothing(virtual):
    handle = virtual.start(paid())
    virtual.settle()
    finished = virtual.start(note("x"))
    finished.result()
    before = list(virtual.journal.events())
    for give in (virtual.signal, virtual.send):
        for id in ("nobody", "", "nul\0", None):
            with pytest.raises(RunNotFound):
                give(id, "paid", 1)
        with pytest.raises(Refused, match="completed"):
            give(finished.id, "paid", 1)
        with pytest.raises(Refused, match="name"):
            give(handle.id, "", 1)
        with pytest.raises(Refused, match="cannot be stored"):
            give(handle.id, "paid", object())
    assert list(virtual.journal.events()) == before


def test_only_a_resume_lifts_a_park_and_each_park_needs_its_own(virtual):
    @flow
    def careful() -> Node[str]:
        return park("first look").then(park("second look")).then(note("done"))

    handle = virtual.start(careful())
    virtual.signal(handle.id, "unrelated")
    virtual.advance(timedelta(days=365))
    for reason in ("first look", "second look"):
        virtual.settle()
        assert (handle.poll().reason, calls) == (reason, [])
        assert handle.resume()
    assert (handle.result(), handle.resume()) == ("done", False)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_message_costs_the_same_events_however_many_steps_wait_for_one(at_once):
    @flow
    def collect(count: int) -> Node[list[int]]:
        return each(list(range(count)), lambda _: receive("m", int))

    def events_for_each(count):
        with TestEngine() as engine:
            handle = engine.start(collect(count))
            for number in range(count):
                if not (at_once and number):
                    engine.settle()
                engine.send(handle.id, "m", number)
            assert handle.result() == list(range(count))
            return len(list(engine.journal.events())) / count

    assert events_for_each(40) <= events_for_each(4)


@pytest.mark.parametrize("gives_up", ["by its timeout", "in a race"])
def test_a_message_goes_on_to_the_next_step_while_its_run_is_busy(open_engine, clock, tmp_path, gives_up):
    @action
    async def stay() -> None:
        await appears(tmp_path / "received")

    @action
    async def leave(_: int) -> None:
        (tmp_path / "received").touch()

    @flow
    def two() -> Node[object]:
        if gives_up == "in a race":
            first = race(receive("m", int).key("first"), wait_for("stop", None))
        else:
            first = receive("m", int, timeout=60).catch(WaitTimeout, done(None))
        return gather(first, note("later").then(leave(receive("m", int).output)), stay())

    engine = open_engine(clock=clock)
    handle = engine.start(two())
    eventually(lambda: [each.name for each in handle.steps() if each.wait][-1:] == ["receive#2"])
    with engine.journal.write() as tx:  # In one commit, so that the first is woken for the message.
        if gives_up == "in a race":
            inbox.signal(tx, handle.id, Signalled("stop", inbox.stored(None, "")))
        else:
            clock.advance(61)
            tx.now = clock.now()
        inbox.send(tx, handle.id, MessageSent("m", inbox.stored(1, "")))
    assert handle.result(timeout=PATIENCE) == [None] * 3


def test_a_receive_that_is_woken_while_others_are_held_does_not_take_their_messages(open_engine):
    @action(transactional=True)
    def send_third(_: None) -> None:
        inbox.send(step().tx, step().run_id, MessageSent("m", inbox.stored(2, "")))

    @flow
    def collect() -> Node[object]:
        return gather(send_third(sleep(60).output), each([0, 1, 2], lambda _: receive("m", int)))

    clock = ManualClock(START)
    first = open_engine(clock=clock)
    id = parked(first.start(collect())).id
    first.close()
    client = open_engine(clock=clock, worker=False)
    client.send(id, "m", 0)  # The timer is not yet overdue, so this wakes only one.
    clock.set(START + 61_000)
    client.send(id, "m", 1)
    assert open_engine(clock=clock, flows=[collect]).handle(id).result() == [None, [0, 1, 2]]
