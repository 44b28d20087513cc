"""Declaring actions and flows, and giving them code."""

import asyncio
import functools
import socket
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from flowkit import (
    Action,
    Effects,
    ExternalJob,
    Graph,
    Node,
    PlanError,
    Poll,
    Queue,
    Secret,
    Stall,
    action,
    confirm,
    done,
    flow,
    id_for_key,
    prompt_flow,
    step,
    use_runtime,
    wait_for,
)
from flowkit.errors import DeclarationError
from flowkit.testing import TestEngine, interpret
from tests.support.running import calls, note, parked
from tools.harness.processes import output_of

charge = Action.declare("charge", payload={"cents": int}, success=str)


@action
def pay(order: "Order") -> str:
    """Take the money."""
    return f"paid {order.cents}"


@dataclass
class Order:
    cents: int


def test_an_action_without_code_gets_it_from_each_engine():
    with (
        TestEngine(implementations=[charge.implement(lambda cents: f"card {cents}")]) as one,
        TestEngine(implementations=[charge.implement(lambda cents: f"cash {cents}")]) as other,
    ):
        assert (one.run(charge(5)), other.run(charge(cents=5))) == ("card 5", "cash 5")


def test_code_is_replaced_only_by_an_override():
    free = pay.implement(lambda order: "free", override=True)
    with TestEngine(implementations=[free]) as engine:
        assert engine.run(pay(Order(5))) == "free"
    assert pay.fn(Order(5)) == "paid 5"
    for given in (
        [pay.implement(lambda order: "")],
        [free, pay.implement(lambda order: "", override=True)],
        [charge.implement(lambda cents: "a"), charge.implement(lambda cents: "b")],
    ):
        with pytest.raises(DeclarationError, match="two implementations"):
            TestEngine(implementations=given)


def test_two_declarations_of_one_name_are_refused_with_both_places():
    @action(name="pay")
    def impostor() -> None: ...

    with pytest.raises(DeclarationError, match=f"{pay.site} and at {impostor.site}"):
        TestEngine(flows=[pay, impostor])


def test_code_whose_parameters_are_crossed_is_refused():
    move = Action.declare("move", payload={"source": str, "target": str})
    with pytest.raises(DeclarationError, match=r"must take \(source, target\)"):
        move.implement(lambda target, source: None)


def test_a_wrapper_reports_the_place_of_the_original_and_changes_no_key():
    wrapped = action(pay.fn, declared_from=pay, description="Pays.", annotations={"owner": "billing"})
    assert wrapped.site == pay.site
    assert pay.site.file == __file__
    assert (pay.description, wrapped.description) == ("Take the money.", "Pays.")
    assert wrapped.annotations == {"owner": "billing"}
    assert Graph.build(wrapped(Order(1))).digest == Graph.build(pay(Order(1))).digest


def test_decorated_functions_methods_and_every_kind_of_parameter_work(virtual):
    def logged(function):
        return functools.wraps(function)(lambda *given, **named: function(*given, **named))

    @action
    @logged
    async def mixed(a: int, /, b: int = 2, *, c: int = 3) -> list[int]:
        return [a, b, c]

    class Till:
        def total(self, cents: int) -> int:
            return cents + 1

    assert virtual.run(mixed(1, c=4)) == [1, 2, 4]
    assert virtual.run(action(Till().total)(1)) == 2


@pytest.mark.parametrize("kind", [socket.socket, Callable[[], int], list[complex], dict[str, Node[int]]])
def test_an_annotation_that_cannot_be_stored_is_refused_where_it_is_declared(kind):
    def connect(to: kind) -> None: ...

    with pytest.raises(DeclarationError, match="the parameter to of connect cannot be stored") as raised:
        action(connect)
    assert str(raised.value).startswith(f"{__file__}:{raised.tb.tb_lineno}: ")
    assert "Engine(resources=" in str(raised.value)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": " "}, "printable text"),
        ({"tier": "safe"}, "sealed, compensable, irreversible"),
        ({"retry": 3}, r"RetryPolicy\(max_attempts=3\)"),
        ({"retries": 3}, "no option 'retries'"),
        ({"capabilities": "fs:read:**"}, "list of patterns"),
        ({"capabilities": ["fs:raed:**"]}, "operations of fs"),
        ({"cache": True, "tier": "irreversible"}, "only a sealed action"),
        ({"files": ["a.txt"]}, r"Files\("),
        ({"idempotency_key": 7}, "text, a dict"),
        ({"idempotency_key": lambda: "x"}, r"must take \(order\)"),
        ({"transactional": True, "timeout": 1}, "takes no timeout"),
        ({"rate": 10}, r"\(10, 60\)"),
    ],
)
def test_a_bad_option_is_refused_with_its_line_and_the_right_form(options, said):
    with pytest.raises(DeclarationError, match=said) as raised:
        action(pay.fn, **options)
    assert str(raised.value).startswith(f"{__file__}:{raised.tb.tb_lineno}: ")


def test_functions_that_could_not_work_are_refused():
    def streams():
        yield 1

    async def awaits(): ...

    for declare, function, said in (
        (action, streams, "step\\(\\).emit"),
        (action, lambda: None, "name="),
        (action(name="any"), lambda *values: None, "take a list"),
        (flow, awaits, "@action to await"),
    ):
        with pytest.raises(DeclarationError, match=said):
            declare(function)


def test_a_prompt_is_rendered_by_its_host_and_never_by_planning_or_replay(open_engine):
    @prompt_flow(success=int, model="large", effort="low", flows=["pay"], system="Be brief.", version=2)
    def count(text: str) -> str:
        calls.append("rendered")
        return f"Count the words: {text}"

    @flow
    def review() -> Node[int]:
        words = count("one two")
        return words.then(wait_for("go")).then(words)

    host = count.action.implement(lambda text: len(count.prompt(text).split()))
    assert (count.action.name, count.action.tier, count.action.version) == (
        "count/prompt",
        "irreversible",
        "2",
    )
    assert (count.host.model, count.host.flows, count.model_invocable) == ("large", ("pay",), True)
    first = open_engine()
    with pytest.raises(PlanError, match="count/prompt has no code"):
        first.start(review())
    assert calls == []
    first.close()
    second = open_engine(implementations=[host])
    parked(second.start(review(), id="run"))
    second.signal("run", "go")
    assert second.handle("run").result() == 5
    assert calls == ["rendered"]


def test_a_prompt_takes_its_tier_from_its_effects():
    @prompt_flow(success=str, effects=Effects(tier="sealed"))
    def greet(name: str) -> str: ...

    assert greet.action.tier == "sealed"
    assert Graph.build(greet("you")).diagnostics == []


def test_a_prompt_whose_effects_name_no_tier_is_irreversible_and_can_be_planned():
    @prompt_flow(success=str, effects=Effects(reads=["src/**"]))
    def greet(name: str) -> str: ...

    assert greet.action.tier == "irreversible"
    assert Graph.build(greet("you")).diagnostics == []


def test_a_fixture_can_stand_in_for_the_engine():
    class Scripted:
        def run(self, node):
            return interpret(node, lambda name, arguments: {"note": "draft", "confirm": True}[name]).value

        async def arun(self, node):
            return self.run(node)

    @action
    async def publish() -> str:
        draft = await note("write").map(str.upper)
        return draft if await confirm("Publish?") else ""

    with use_runtime(Scripted()):
        assert asyncio.run(publish.fn()) == "DRAFT"
        assert note("sync").run() == "draft"
    assert calls == []
    with pytest.raises(PlanError, match=r"engine\.run"):
        asyncio.run(publish.fn())


def test_a_step_finds_the_engines_resources_and_its_progress_is_kept():
    @action
    def count() -> int:
        step().emit({"done": 1})
        return step().resource(Order).cents

    with TestEngine(resources=[Order(7)]) as engine:
        assert engine.run(count(), id="run") == 7
        assert engine.handle("run").steps()[0].progress == {"done": 1}
    with TestEngine() as engine, pytest.raises(DeclarationError, match="resources="):
        engine.run(count())


def test_declaring_and_planning_load_no_engine_and_no_store():
    source = """
        import sys
        from flowkit import (
            Action, CachePolicy, Checked, Deferred, ExternalJob, Files, Graph, Poll, Queue,
            confirm, flow, gather, receive, sleep, wait_for,
        )

        build = Action.declare("build", files=Files(writes=["out"]), cache=CachePolicy(ttl=60))
        poll = Poll("poll", Action.declare("check", success=Checked[int]), interval=1, max_attempts=3)
        job = ExternalJob("job", payload=int, handle=str, success=int, probe_every=1, probe_max=2, timeout=9)

        @flow
        def everything():
            waits = sleep(1), wait_for("go"), receive("mail"), confirm("Sure?"), Deferred("later").wait()
            return gather(build(), poll(), job(1), Queue("items", int).process(1), *waits)

        for node in (everything(), poll(), job(1)):
            Graph.build(node).checked()
        heavy = ("flowkit.engine", "journal.stores", "apsw", "asyncio", "structlog")
        print([name for name in sys.modules if name.startswith(heavy)])
    """
    assert output_of(source) == "[]"


def test_an_annotated_copy_is_the_same_work():
    listed = pay.annotate({"team": "billing"}).annotate({"tier": 1})
    assert (dict(listed.annotations), dict(pay.annotations)) == ({"team": "billing", "tier": 1}, {})
    assert Graph.build(listed(Order(5))).digest == Graph.build(pay(Order(5))).digest
    with TestEngine(flows=[pay]) as engine:
        assert engine.run(listed(Order(5))) == "paid 5"


def test_the_id_of_a_keyed_run_is_known_before_it_starts():
    with TestEngine() as engine:
        assert engine.ensure(pay(Order(5)), key="order-1").id == id_for_key("pay", "order-1")


JOB = {"payload": str, "handle": int, "success": str, "probe_every": 1, "probe_max": 1}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: action(retries=3)(pay.fn), "no option 'retries': there are .* retry,"),
        (lambda: flow(name="f", idempotency_key=3)(lambda: done()), "text or a function, not 3"),
        (lambda: Queue("q", str).worker(lambda: None), r"must take \(item\)"),
        (lambda: Poll("p", pay.fn, interval=1, max_attempts=2), "is an @action or a @flow"),
        (lambda: Poll("p", pay, interval="1s", max_attempts=2), "finite seconds, not '1s'$"),
        (lambda: Poll("p", pay, interval=1, max_attempts=2), r"^\S+ pay must be annotated to return Checked"),
        (lambda: ExternalJob("j", **JOB, timeout=None), "timeout must be .* not None"),
        (lambda: wait_for("paid", {"type": "integer"}), "takes the type of the value"),
        (lambda: TestEngine(flows=pay), r"write \[...\] around <action pay>"),
        (lambda: TestEngine(implementations=[pay]), "implement.* gives, not <action pay>"),
        (lambda: Secret.env(None), "the name of an environment variable"),
        (lambda: Stall(2).observe(checks="lint"), r"write \['lint'\]"),
    ],
)
def test_a_declaration_that_cannot_work_says_what_to_write(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()
