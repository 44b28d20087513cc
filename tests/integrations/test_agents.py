"""What holds in both frameworks. An approval parks the run, so all that came before it is replayed."""

import asyncio
import itertools
import threading
import uuid
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from flowkit import Engine, PlanError, RetryPolicy, Stuck, action, confirm, step
from flowkit.errors import InvalidValue
from flowkit.testing import TestEngine
from square import Square
from square.flows import ask_in_square
from tests.support.agent_frameworks import OpenAIAgents, PydanticAI
from tests.support.agent_runs import answer_all, in_turns, then_confirm
from tests.support.running import parked
from tests.support.scripted_model import Error
from tools.harness.processes import PATIENCE, eventually, output_of


@pytest.fixture(params=[PydanticAI, OpenAIAgents])
def framework(request):
    return request.param


def converse_with(agent):
    @action(name="converse")
    async def converse(prompt: str) -> str:
        return await agent.run(prompt)

    return converse


@pytest.mark.parametrize("warm_runs", [0, 1])
def test_an_approval_is_a_question_and_nothing_before_it_is_repeated(framework, model, engine):
    done = []

    def look_up(order: int) -> str:
        done.append("look_up")
        return f"order {order} cost 30"

    async def refund(order: int, amount: int) -> str:
        done.append("refund")
        return f"refunded {amount}"

    model.script = in_turns([("look_up", {"order": 7})], [("refund", {"order": 7, "amount": 30})])
    agent = framework(model.url, [look_up], approve=[refund], instructions=lambda: f"It is {uuid.uuid4()}.")
    handle = engine.start(converse_with(agent)("Refund order 7"))
    assert parked(handle).info().owner is None
    assert done == ["look_up"]
    [question] = answer_all(engine, handle)
    assert (question.prompt, question.context) == ("May clerk call refund?", {"order": 7, "amount": 30})
    assert handle.result(30) == "order 7 cost 30 | refunded 30"
    assert (done, len(model.turns)) == (["look_up", "refund"], 3)
    assert {"clerk.model", "clerk.tool.look_up", "clerk.tool.refund"} <= {
        each.action for each in handle.steps()
    }


def test_a_reply_without_text_voids_the_text_of_a_request_that_was_cut_off(framework, model, location):
    def look_up() -> str:
        return "found"

    def cut_off():
        yield "Let me"
        has_closed.wait(PATIENCE)

    has_closed, replies = threading.Event(), iter([cut_off(), [("look_up", {})], "Done"])
    model.script = lambda turn: next(replies)
    converse = converse_with(framework(model.url, [look_up], stream="text"))
    with Engine(location, grace=0) as engine:
        assert next(engine.start(converse("Go"), id="run").stream("text")).value == "Let me"
    has_closed.set()
    with Engine(location, flows=[converse]) as engine:
        items = list(engine.handle("run").stream("text"))
    assert [(item.value, item.restarts) for item in items] == [("Let me", False), ("", True), ("Done", False)]


@pytest.mark.parametrize("warm_runs", [0, 1])
def test_each_of_several_approvals_gets_its_own_answer(framework, model, engine):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    one, two = ("pay", {"amount": 1}), ("pay", {"amount": 2})
    model.script = in_turns([one, two, two], [one])
    handle = parked(engine.start(converse_with(framework(model.url, approve=[pay]))("Pay")))
    first, *others = sorted(engine.questions(), key=lambda question: question.context["amount"])
    for question, answer in zip([first, *others], [False, True, False], strict=True):
        engine.answer(question.token, answer)
    [again] = eventually(engine.questions)
    engine.answer(again.token, True)
    assert handle.result(30).count("paid") == 2
    assert (paid, len(model.turns)) == ([2, 1], 3)


def test_an_approval_is_answered_in_the_square(framework, model, location):
    def ship() -> str:
        return "shipped"

    model.script = in_turns([("ship", {})])
    agent = framework(model.url, approve=[ship], ask=lambda asked: ask_in_square("clerk", asked, to=["ops"]))
    with Square.build(location, "Shipping.") as square, Engine(location) as engine:
        ops = square.join("ops")
        handle = parked(engine.start(converse_with(agent)("Ship")))
        [question] = ops.catch().activities
        assert question.body.startswith("May clerk call ship?")
        ops.express("yes, go", reply=question.id)
        assert handle.result(30) == "shipped"


def test_equal_calls_in_one_turn_run_at_once_and_keep_their_results(framework, model, engine):
    both, rolls = threading.Barrier(2, timeout=30), itertools.count(1)

    @action(name="roll")
    def roll(sides: int) -> int:
        """Roll a die."""
        both.wait()
        return next(rolls)

    def stop() -> str:
        return "stopped"

    model.script = in_turns([("roll", {"sides": 6})] * 2, [("stop", {})])
    handle = engine.start(converse_with(framework(model.url, [roll], approve=[stop]))("Roll"))
    answer_all(engine, handle)
    handle.result(30)
    assert sorted(model.turns[1].results) == ["1", "2"]
    assert model.turns[2].results == [*model.turns[1].results, "stopped"]


def test_an_action_keeps_its_retry_and_its_limit(framework, model, engine):
    running, seen = set(), []

    @action(name="fetch", retry=RetryPolicy(max_attempts=2, initial=0.001), concurrency=1)
    async def fetch(page: int, language: str = "en") -> str:
        running.add(page)
        await asyncio.sleep(0.01)
        seen.append(len(running))
        running.remove(page)
        if step().attempt == 1:
            raise ConnectionError
        return f"{language} {page}"

    model.script = in_turns([("fetch", {"page": page}) for page in range(3)])
    assert engine.run(converse_with(framework(model.url, [fetch]))("Fetch")) == "en 0 | en 1 | en 2"
    assert seen == [1] * 6


@action
def reserve(trip: "Trip") -> str:
    """Reserve a trip."""
    return f"{trip.nights} nights in {trip.city}"


@dataclass
class Trip:
    city: str
    nights: int


def test_an_action_may_name_a_class_that_is_defined_after_it(framework, model, engine):
    fields = {"city": "Kyoto", "nights": 2}  # pydantic-ai spreads a lone record's fields.
    model.script = in_turns([("reserve", fields if framework is PydanticAI else {"trip": fields})])
    assert engine.run(converse_with(framework(model.url, [reserve]))("Go")) == "2 nights in Kyoto"


def test_an_irreversible_action_that_was_cut_off_is_in_doubt_and_not_repeated(framework, model, location):
    started = []

    @action(name="charge", tier="irreversible")
    async def charge(cents: int) -> str:
        started.append(cents)
        await asyncio.Event().wait()

    model.script = in_turns([("charge", {"cents": 5})])
    converse = converse_with(framework(model.url, [charge]))
    with Engine(location, grace=0.01) as engine:
        engine.start(converse("Charge"), id="order")
        eventually(lambda: started)
    with Engine(location, flows=[converse_with(framework(model.url, [charge]))]) as engine:
        handle = parked(engine.handle("order"), "in_doubt")
        [doubted] = [each.name for each in handle.steps() if each.action == "charge"]
        handle.settle(doubted, value="charged")
        assert handle.result(30) == "charged"
    assert (started, len(model.turns)) == ([5], 2)


def test_retry_after_is_waited_out_with_the_run_parked(framework, model):
    replies = iter([Error(429, {"Retry-After": "7200"}), Error(503), "at last"])
    model.script = lambda turn: next(replies)
    with TestEngine() as engine:
        handle = engine.start(converse_with(framework(model.url))("Hello"))
        engine.advance(timedelta(seconds=7199))
        assert (handle.status(), len(model.turns)) == ("suspended", 1)
        engine.advance(1)
        assert len(model.turns) == 2
        assert handle.result() == "at last"


@pytest.mark.parametrize(("error", "requests"), [(Error(400), 1), (Error(429, {"Retry-After": "9"}), 6)])
def test_a_request_that_keeps_failing_raises_the_providers_error(framework, model, error, requests):
    model.script = lambda turn: error
    with TestEngine() as engine, pytest.raises(framework.StatusError) as raised:
        engine.run(converse_with(framework(model.url))("Hello"))
    assert (raised.value.status_code, len(model.turns)) == (error.status, requests)


@pytest.mark.slow
def test_an_agent_survives_a_crash_at_every_commit(framework, model):
    done, crashes = [], 0

    def look_up(order: int) -> str:
        done.append("look_up")
        return f"order {order} cost 30"

    @action(name="refund", tier="irreversible", idempotency_key=lambda order: f"refund-{order}")
    async def refund(order: int) -> str:
        raise AssertionError("the real thing ran")

    fakes = {refund: lambda order: done.append(step().idempotency_key) or "refunded", confirm: lambda _: True}
    model.script = in_turns([("look_up", {"order": 7})], [("refund", {"order": 7})])
    converse = converse_with(framework(model.url, [look_up], approve=[refund]))
    for engine in TestEngine.crashing_at_every_commit(fakes=fakes):
        done.clear()
        model.turns.clear()
        assert engine.run(converse("Refund order 7")) == "order 7 cost 30 | refunded"
        assert set(done) == {"look_up", "refund-7"}
        assert len(done) + len(model.turns) <= 5 + engine.crashed  # Only the step under way is repeated.
        crashes += engine.crashed
    assert crashes > 5


def test_a_run_whose_rate_limit_outlasted_its_attempts_can_be_retried(framework, model):
    model.script = lambda turn: Error(429, {"Retry-After": "9"})
    with TestEngine() as engine:
        handle = engine.start(converse_with(framework(model.url, retry=RetryPolicy(max_attempts=2)))("Hello"))
        with pytest.raises(framework.StatusError):
            handle.result()
        model.script = in_turns()
        handle.retry()
        assert (handle.result(), len(model.turns)) == ("re: Hello", 3)


@dataclass
class Line:
    item: str
    count: int = 1


@dataclass
class Basket:
    lock: object = field(default_factory=threading.Lock)
    lines: list[Line] = field(default_factory=lambda: [Line("bag"), Line("string")])
    offers: dict[str, int] = field(default_factory=lambda: {"welcome": 5})
    tags: set[str] = field(default_factory=set)
    address: str | None = None


def test_what_tools_change_in_their_context_is_there_after_a_replay(framework, model, engine):
    calls = itertools.count()

    async def add(context: framework.Context[Basket], item: str) -> str:
        basket = framework.state(context)
        basket.lines[0].count += 1
        basket.lines.append(Line(item))
        basket.tags.add(item)
        return str(next(calls))

    def finish(context: framework.Context[Basket]) -> str:
        basket = framework.state(context)
        del basket.lines[1], basket.offers["welcome"]
        basket.address = "Kyoto"
        return str(next(calls))

    agent = framework(model.url, [add, finish])

    @action(name="shop")
    async def shop() -> str:
        lines = (basket := Basket()).lines
        await agent.run("Shop", basket)
        before = repr((lines, basket.offers, sorted(basket.tags), basket.address))
        return before if await confirm("Buy?") else ""

    model.script = in_turns([("add", {"item": "tea"}), ("add", {"item": "rice"})], [("finish", {})])
    answer_all(engine, handle := engine.start(shop()))
    expected = [Line("bag", 3), Line("tea"), Line("rice")], {}, ["rice", "tea"], "Kyoto"
    assert (handle.result(30), next(calls)) == (repr(expected), 3)


class Till:
    def __init__(self, engine):
        self.engine = engine
        self.cents = 0
        self.log = []


def test_changes_of_hooks_and_of_parallel_tools_come_out_the_same_in_a_replay(framework, model, engine):
    async def ring_up(context: framework.Context[dict], cents: int) -> str:
        till = framework.state(context)["till"]
        till.cents += cents
        till.log.append(cents)
        framework.state(context)["connection"] = threading.Lock()
        return "ok"

    def after_tool(state):
        state["till"].cents *= 2
        state["till"].log.append("hook")

    agent = framework(model.url, [ring_up], after_tool=after_tool)

    async def shop():
        await agent.run("Shop", {"till": (till := Till(engine))})
        return till.cents, till.log

    model.script = in_turns([("ring_up", {"cents": cents}) for cents in (1, 20, 300)])
    assert len(then_confirm(engine, shop)[1]) == 6


def test_a_change_that_a_replay_could_not_make_is_refused(framework, model, engine):
    def open_till(context: framework.Context[dict]) -> str:
        framework.state(context)["tills"].append(Till(None))
        return "ok"

    agent = framework(model.url, [open_till])

    async def shop():
        await agent.run("Shop", {"tills": []})

    model.script = in_turns([("open_till", {})])
    with pytest.raises(InvalidValue, match=r"a tool has changed \w+\.tills\.0, .*dataclass"):
        engine.run(action(shop)())


@pytest.mark.parametrize("option", ["tools", "approve"])
def test_an_agent_with_an_action_for_a_tool_is_refused_outside_a_run(framework, model, option):
    with pytest.raises(PlanError, match="the tool reserve is an action"):
        asyncio.run(framework(model.url, **{option: [reserve]}).run("Go"))
    assert model.turns == []


def test_an_object_that_runs_share_is_not_set_back_by_a_replay(framework, model, engine):
    stock = {"tea": 9, "sold": []}

    def sell(context: framework.Context[dict]) -> str:
        framework.state(context)["tea"] -= 1
        framework.state(context)["sold"].append("tea")
        return "sold"

    agent = framework(model.url, [sell])

    @action(name="shop")
    async def shop() -> bool:
        await agent.run("Sell", stock)
        return await confirm("Done?")

    model.script = in_turns([("sell", {})])
    handle = parked(engine.start(shop()))
    stock["tea"] = 3
    answer_all(engine, handle)
    assert (handle.result(30), stock) == (True, {"tea": 3, "sold": ["tea"]})


def test_runs_at_once_keep_their_own_results(framework, model, engine):
    agent, numbers, first_pass = framework(model.url), itertools.count(), []

    @action(name="poll")
    async def poll() -> list[str]:
        answers = await asyncio.gather(*(agent.run(prompt) for prompt in ["a", "b", "a", "a"]))
        first_pass.append(answers)
        return answers if await confirm("Done?") else []

    model.script = lambda turn: f"{turn.prompts[0]}{next(numbers)}"
    answer_all(engine, handle := engine.start(poll()))
    assert handle.result(30) == first_pass[0]
    assert ([answer[0] for answer in first_pass[0]], len(model.turns)) == (list("abaa"), 4)


@pytest.mark.parametrize(
    ("first", "then"), [([("a", None)], [("b", None)]), ([("a", [1]), ("a", [2])], [("a", [2]), ("a", [1])])]
)
def test_a_replay_with_another_prompt_or_order_stops(framework, model, engine, first, then, monkeypatch):
    monkeypatch.setattr("flowkit.engine.execution.parking._UNCLAIMED_SECONDS", 0.1)
    agent, passes = framework(model.url), itertools.chain([first], itertools.repeat(then))

    @action(name="poll")
    async def poll() -> bool:
        await asyncio.gather(*itertools.starmap(agent.run, next(passes)))
        return await confirm("Done?")

    model.script = in_turns()
    answer_all(engine, handle := engine.start(poll()))
    with pytest.raises(Stuck, match=r"clerk\.start"):
        handle.result(30)
    assert len(model.turns) == len(first)


@pytest.mark.slow
def test_a_synchronous_action_can_run_an_agent(framework, model):
    source = f"""
        import sys
        from flowkit import Engine, action
        from tests.support.agent_frameworks import {framework.__name__} as framework
        from tests.support.agent_runs import answer_all

        def ship() -> str:
            return "shipped"

        agent = framework(sys.argv[1], approve=[ship])

        @action
        def converse() -> str:
            return agent.run_sync("Ship")

        with Engine(":memory:") as engine:
            answer_all(engine, handle := engine.start(converse()))
            print(handle.result())
    """
    model.script = in_turns([("ship", {})])
    assert (output_of(source, model.url), len(model.turns)) == ("shipped", 2)


def test_outside_a_sealed_action_the_agent_runs_as_it_would(framework, model, engine):
    model.script = in_turns()
    assert asyncio.run(framework(model.url, stream="text").run("a")) == "re: a"

    @action(name="once", tier="irreversible")
    async def once() -> str:
        return await framework(model.url).run("b")

    handle = engine.start(once())
    assert (handle.result(30), len(handle.steps())) == ("re: b", 1)


def test_a_failed_run_is_retried_from_the_request_that_failed(framework, model, engine):
    looked = []

    def look() -> str:
        looked.append(1)
        return "seen"

    replies = iter([[("look", {})], Error(401), "fine"])
    model.script = lambda turn: next(replies)
    handle = parked(engine.start(converse_with(framework(model.url, [look]))("Look")), "failed")
    handle.retry()
    assert (handle.result(30), looked, model.turns[-1].results) == ("fine", [1], ["seen"])
