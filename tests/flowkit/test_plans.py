"""What each combinator does, in an engine."""

import asyncio
from dataclasses import dataclass
from typing import Never

import pytest

from flowkit import (
    Defect,
    Graph,
    Node,
    PlanError,
    Secret,
    action,
    compute,
    done,
    each,
    fail,
    first_success,
    flow,
    gather,
    quorum,
    race,
    wait_for,
)
from flowkit.testing import TestEngine, interpret
from tests.support.running import calls, events_of, note, parked, statuses


async def until_noted(what):
    while what not in calls:
        await asyncio.sleep(0)


@action
async def after(earlier: str, what: str) -> str:
    await until_noted(earlier)
    calls.append(what)
    return what


@action
async def broken(what: str, earlier: str | None = None) -> str:
    if earlier:
        await until_noted(earlier)
    calls.append(what)
    raise KeyError(what)


@action
async def endless() -> str:
    calls.append("endless")
    try:
        return await asyncio.Future()
    finally:
        calls.append("interrupted")


@pytest.fixture
def run(virtual):
    return lambda body: virtual.run(flow(body, name="plan")(), id="run")


def test_each_function_that_makes_an_arm_is_called_once():
    def arm(name):
        return lambda value: calls.append(name) or done(name)

    def plan():
        tested = note("x").then(arm("next")).branch(bool, then=arm("then"), otherwise=arm("otherwise"))
        return each(gather(tested, note("y")).output, arm("item")).catch(KeyError, arm("handler"))

    Graph.build(flow(plan)())
    assert calls == ["next", "then", "otherwise", "item", "handler"]


def test_an_outer_reference_keeps_its_meaning_in_a_nested_arm(run):
    def recover(outer):
        return broken("inner").catch(
            KeyError,
            lambda inner: note("first").branch(
                bool,
                then=lambda first: note("second").branch(
                    bool,
                    then=lambda second: done([outer.args[0], inner.args[0], first, second]),
                    otherwise=done(),
                ),
                otherwise=done(),
            ),
        )

    assert run(lambda: broken("outer").catch(KeyError, recover)) == ["outer", "inner", "first", "second"]


def test_a_node_that_two_read_runs_once_and_two_equal_nodes_run_twice(run):
    def plan():
        shared = note("shared")
        return gather([shared.map(str.upper), shared.map(len), note("twin"), note("twin")])

    assert run(plan) == ["SHARED", 6, "twin", "twin"]
    assert sorted(calls) == ["shared", "twin", "twin"]


def test_gather_gives_its_results_in_the_shape_that_it_was_given(run):
    def plan():
        shapes = gather(note("a"), note("b")), gather([note("c")]), gather(key=note("d")), gather([])
        return gather(shapes).map(repr)

    assert run(plan) == "[('a', 'b'), ['c'], {'key': 'd'}, []]"


def test_a_failing_member_interrupts_its_sibling_and_reports_only_its_own_cause(run, virtual):
    with pytest.raises(KeyError, match="boom") as raised:
        run(lambda: gather([endless(), broken("boom", "endless")]))
    assert raised.value.__context__ is None
    assert calls == ["endless", "boom", "interrupted"]
    assert statuses(virtual.handle("run")) == {"endless": "abandoned", "broken": "failed"}


def test_a_recovery_arm_joins_work_that_the_failed_part_began(run):
    def plan():
        slow = after("recovering", "slow")
        return gather(slow, broken("boom")).catch(KeyError, gather([note("recovering"), slow]))

    assert run(plan) == ["recovering", "slow"]
    assert calls.count("slow") == 1


def test_of_two_failures_a_replay_takes_the_one_that_came_first(virtual):
    @flow
    def plan() -> Node[str]:
        late = broken("late", "early")
        first = gather(late, broken("early")).catch(KeyError, lambda error: done(error.args[0]))
        return gather(first, late.catch(KeyError, done())).then(wait_for("go")).then(first)

    handle = parked(virtual.start(plan()))
    virtual.signal(handle.id, "go")
    assert handle.result() == "early"


def test_an_error_that_an_inner_catch_does_not_take_reaches_the_outer(run):
    assert run(lambda: broken("x").catch(OSError, note("inner")).catch(LookupError, note("outer"))) == "outer"
    assert calls == ["x", "outer"]


def test_a_callbacks_failure_can_be_caught_and_a_defect_cannot(run):
    def plan():
        recovered = note("x").map(int).catch(ValueError, note("recovered"))
        return recovered.then(fail(Defect("verdict"))).catch(Exception, note("never"))

    with pytest.raises(Defect, match="verdict"):
        run(plan)
    assert calls == ["x", "recovered"]


def test_a_flow_that_only_fails_may_put_outputs_in_its_error(virtual):
    @flow
    def missing() -> Node[Never]:
        return fail(OSError(2, note("gone").output, note("a.txt").output))

    with pytest.raises(FileNotFoundError, match=r"\[Errno 2\] gone: 'a\.txt'"):
        virtual.run(missing())


def test_then_holds_back_all_of_its_right_side_and_output_holds_back_only_its_readers(run):
    def plan():
        first, shared = after("free", "first"), note("shared")
        behind = first.then(gather([note("a"), each(["b"], note), shared]))
        return gather([behind, note(shared.output), note("free")])

    run(plan)
    assert calls[:2] == ["free", "first"]
    assert sorted(calls[2:]) == ["a", "b", "shared", "shared"]


def test_two_barriers_that_wait_for_each_other_are_reported(run):
    def plan():
        a, b = note("a"), note("b")
        return gather([a.then(b), b.then(a)])

    with pytest.raises(PlanError) as raised:
        run(plan)
    assert raised.value.code == "dependency_cycle"


def test_a_failure_can_win_a_race(run):
    with pytest.raises(KeyError):
        run(lambda: race(endless(), broken("fast", "endless")))


def test_first_success_passes_over_failures_and_gives_the_last_if_all_fail(run, virtual):
    assert run(lambda: first_success(broken("fast"), after("fast", "slow"))) == "slow"
    with pytest.raises(KeyError, match="last"):
        virtual.run(flow(lambda: first_success(broken("last", "early"), broken("early")), name="other")())


def test_a_quorum_gives_its_first_successes_and_records_them(run, virtual):
    def plan():
        return quorum(2, slow=endless(), second=after("a", "b"), bad=broken("x"), first=after("x", "a"))

    assert list(run(plan).items()) == [("first", "a"), ("second", "b")]
    assert [(each.name, each.members) for each in events_of(virtual, "join.decided")] == [("quorum", (3, 1))]


def test_a_quorum_fails_with_the_failure_that_puts_it_out_of_reach(run):
    with pytest.raises(KeyError, match="second"):
        run(lambda: quorum(2, endless(), broken("second", "first"), broken("first")))


def test_a_defect_ends_a_join_and_records_no_winner(run, virtual):
    with pytest.raises(Defect):
        run(lambda: first_success(fail(Defect("verdict")), endless()))
    assert events_of(virtual, "join.decided") == []


def test_a_race_goes_on_past_a_waiting_member_and_waits_if_all_do(virtual):
    assert virtual.run(flow(lambda: race(wait_for("go", str), note("ran")), name="some")()) == "ran"
    handle = parked(virtual.start(flow(lambda: race(wait_for("a", str), wait_for("b", str)), name="all")()))
    assert events_of(virtual, "join.decided", handle.id) == []
    virtual.signal(handle.id, "b", "later")
    assert handle.result() == "later"


def test_a_loser_that_something_else_reads_is_spared(run):
    def plan():
        slow = after("decided", "slow")
        return gather([race(slow, note("fast")).then(note("decided")), slow])

    assert run(plan) == ["decided", "slow"]


@pytest.mark.parametrize("join", [race, first_success, lambda *members: quorum(1, *members).map(min)])
def test_after_a_restart_a_loser_that_would_now_win_never_starts(open_engine, join):
    @flow
    def contest() -> Node[str]:
        winner = join(after("restarted", "loser"), note("winner"))
        return winner.then(wait_for("go")).then(done(winner.output))

    first = open_engine()
    parked(first.start(contest(), id="run"))
    first.close()
    calls.append("restarted")
    second = open_engine(flows=[contest])
    second.signal("run", "go")
    assert second.handle("run").result() == "winner"
    assert calls == ["winner", "restarted"]


def test_each_keeps_the_order_of_its_items_and_to_its_concurrency(run):
    running, most = set(), []

    @action
    async def square(number: int) -> int:
        running.add(number)
        most.append(len(running))
        while len(most) < 3:
            await asyncio.sleep(0)
        running.remove(number)
        return number * number

    assert run(lambda: each(compute(range, 9).output, square, concurrency=3)) == [n * n for n in range(9)]
    assert max(most) == 3


def test_each_collects_failures_in_their_places_as_a_flows_result(virtual):
    @flow
    def parse(texts: list[str]) -> Node[list[int | Exception]]:
        return each(texts, lambda text: note(text).map(int), errors="collect")

    one, error, three = virtual.run(parse(["1", "two", "3"]))
    assert (one, type(error), three) == (1, ValueError, 3)


def test_an_each_within_an_each_reads_both_items_and_shares_what_is_outside(run):
    def plan():
        once = note("-")
        return each(
            ["a", "b"],
            lambda x: each(["1", "2"], lambda y: note(compute(str.join, once.output, [x, y]).output)),
        )

    assert run(plan) == [["a-1", "a-2"], ["b-1", "b-2"]]
    assert calls.count("-") == 1


def test_priority_is_inherited_and_orders_the_steps_that_compete():
    @action
    def queued(what: str) -> None:
        calls.append(what)

    @flow
    def plan() -> Node[list[object]]:
        return gather([queued("low").priority(-1), queued("plain"), gather([queued("high")]).priority(5)])

    with TestEngine(threads=1) as engine:
        engine.run(plan())
    assert calls == ["high", "plain", "low"]


def test_a_graph_lists_its_nodes_after_what_they_depend_on_with_the_reasons():
    first = note("a")
    graph = Graph.build(gather(note(first.output), broken("b").then(endless())))
    assert graph.diagnostics == []
    assert [(edge.source.name, edge.reason, edge.target.name) for edge in graph.edges] == [
        ("note", "value", "note"),
        ("broken", "after", "endless"),
        ("broken", "part", "then"),
        ("endless", "part", "then"),
        ("note", "part", "gather"),
        ("then", "part", "gather"),
    ]
    assert all(graph.nodes.index(edge.source) < graph.nodes.index(edge.target) for edge in graph.edges)
    assert calls == []


def test_a_plan_can_be_interpreted_with_no_engine():
    def perform(name, arguments):
        if name == "broken":
            raise KeyError(arguments["what"])
        return arguments["what"]

    walk = interpret(
        broken("x").catch(KeyError, note("ok")).branch(bool, then=note, otherwise=endless()), perform
    )
    assert walk.value == "ok"
    assert [vertex.name for vertex in walk.settled] == ["broken", "note", "note"]
    assert [vertex.name for vertex in walk.skipped] == ["endless"]
    assert [error.args for error in walk.recovered] == [("x",)]


@dataclass
class Account:
    names: list[str]
    key: Secret

    @property
    def first_name(self) -> str:
        return next(iter(self.names))

    @property
    def header(self) -> str:
        return self.key.reveal()


@action
async def account() -> Account:
    return Account([], Secret.env("PATH"))


def test_a_step_whose_argument_raises_stop_iteration_fails_the_run(run):
    with pytest.raises(RuntimeError, match="an argument of note raised StopIteration"):
        run(lambda: note(account().output.first_name).then(note("after")))
    assert calls == []


@pytest.mark.parametrize(
    "body",
    [
        lambda: note(account().output.header),
        lambda: compute(str.upper, account().output.header),
        lambda: account().branch(lambda it: it.header, then=done(), otherwise=done()),
    ],
)
def test_no_code_that_a_plan_calls_can_reveal_a_secret(run, body):
    with pytest.raises(PlanError, match="reveal it there"):
        run(body)
