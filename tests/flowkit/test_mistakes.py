"""Each mistake is refused before anything runs, with its file, its line and the fix."""

import json
from dataclasses import dataclass
from pathlib import Path

import pydantic
import pytest

from flowkit import (
    Action,
    Effects,
    Graph,
    Node,
    PlanError,
    Secret,
    action,
    compute,
    confirm,
    done,
    each,
    fail,
    flow,
    gather,
    quorum,
    race,
    step,
)
from flowkit.errors import InvalidValue
from tests.support.running import calls, note


@dataclass
class Page:
    links: list[str]


class User(pydantic.BaseModel):
    name: str


@action
async def fetch() -> Page:
    calls.append("fetch")
    return Page([])


@action
async def log_in() -> User: ...


@action
async def anything(value: object) -> None: ...


@action(effects=Effects(writes=["elsewhere/**"]))
async def stray() -> None: ...


@action(effects=Effects(mode="expected"))
async def vague() -> None: ...


@action(effects=Effects(), tier="compensable")
async def lasting() -> None: ...


@flow
def again() -> Node[None]:
    return done()


@flow(pool="gpu")
def remote() -> Node[None]:
    return done()


codeless = Action.declare("codeless")


def text():
    return note("x").output


def kept(reference):
    calls.append(reference)
    return done(reference)


def kept_output(item):
    return kept(note(item).output)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cyclic():
    value = []
    value.append(value)
    return value


MISTAKES = [
    ("planned_value_computed", ".branch", lambda: note("a") if text() else note("b")),
    ("planned_value_computed", ".branch", lambda: done(text() == "x")),
    ("planned_value_computed", ".branch", lambda: done(text() in ("x", "y"))),
    ("planned_value_computed", ".branch", lambda: done(text() < "y")),
    ("planned_value_computed", ".map", lambda: note(f"{text()}!")),
    ("planned_value_computed", ".map", lambda: note(f"{text()!r}!")),
    ("planned_value_computed", ".map", lambda: note("!" + text())),
    ("planned_value_computed", ".map", lambda: note(text().upper())),
    ("planned_value_computed", ".map", lambda: done(len(text()))),
    ("planned_value_computed", ".map", lambda: done(int(text()))),
    ("planned_value_computed", ".map", lambda: done({text(): 1})),
    ("planned_value_computed", ".map", lambda: done(Path(text()))),
    ("planned_value_computed", ".map", lambda: note(", ".join([text()]))),
    ("planned_value_computed", ".map", lambda: note(json.dumps({"a": text()}))),
    ("planned_value_computed", "compute(", lambda: done(User(name=text()))),
    ("planned_value_computed", "compute(", lambda: done(fetch().output.links[1:])),
    ("planned_value_computed", "each(", lambda: gather([note(link) for link in fetch().output.links])),
    ("planned_value_computed", "compute(", lambda: done(1).then(lambda y: done(2).map(lambda z: y + z))),
    ("node_as_value", ".output", lambda: note(note("x"))),
    ("node_as_value", ".output", lambda: anything({"within": [note("x")]})),
    ("node_as_value", ".output", lambda: each(fetch(), note)),
    ("node_as_value", ".branch", lambda: note("a") if confirm("Go?") else note("b")),
    ("node_as_value", "await", lambda: note(f"{note('x')}")),
    ("node_as_value", "each(", lambda: gather([note(link) for link in fetch()])),
    ("node_as_value", ".output.links", lambda: each(fetch().links, note)),
    ("node_as_value", ".output[0]", lambda: note(gather([note("x")])[0])),
    ("unused_node", "return it", lambda: [note("forgotten"), note("kept")][1]),
    ("discarded_answer", ".branch", lambda: confirm("Go?").then(note("goes either way"))),
    ("discarded_answer", ".branch", lambda: gather(confirm("A?"), note("b")).then(note("c"))),
    ("discarded_answer", ".branch", lambda: each(["A?", "B?"], confirm).then(note("c"))),
    ("invalid_continuation", "done(", lambda: note("x").then(lambda x: 1)),
    ("invalid_continuation", "drop `.output`", lambda: note("x").branch(bool, then=text(), otherwise=done())),
    ("invalid_continuation", ".then", lambda: note("x").map(note)),
    ("invalid_continuation", "exception class", lambda: note("x").catch(KeyError("x"), done())),
    ("invalid_continuation", "ValueError(", lambda: fail("oops")),
    ("invalid_all_member", "drop `.output`", lambda: gather(text(), note("y"))),
    ("invalid_all_member", "not both", lambda: gather(note("x"), named=note("y"))),
    ("invalid_join", "from 1 to all", lambda: race()),
    ("invalid_join", "from 1 to all", lambda: quorum(3, note("x"), note("y"))),
    ("invalid_join", "done(", lambda: race(note("x"), 1)),
    ("invalid_priority", "whole number", lambda: note("x").priority(1.5)),
    ("invalid_each", "sorted(", lambda: each({"a", "b"}, note)),
    ("invalid_each", "at least 1", lambda: each(["a"], note, concurrency=0)),
    ("invalid_each", "function of the item", lambda: each(["a"], note("x"))),
    ("invalid_undo", "@flow", lambda: note("x").undo(race(note("y")))),
    ("invalid_payload", "missing a required argument", lambda: note()),
    ("invalid_payload", "the argument what of note", lambda: note(1)),
    ("invalid_payload", "cannot be stored", lambda: anything((1, 2))),
    ("invalid_payload", "cannot be stored", lambda: anything(open)),
    ("cyclic_payload", "contains itself", lambda: anything(cyclic())),
    ("payload_too_deep", "flatten", lambda: anything(nested(201))),
    ("payload_too_deep", "flatten", lambda: anything(nested(20_000))),
    ("misplaced_handoff", ".child", lambda: again.to().then(note("x"))),
    ("placement_requires_boundary", ".child", lambda: remote()),
    ("unresolved_action", "implementations=", lambda: fetch().branch(id, then=done(), otherwise=codeless())),
    ("unresolved_reference", "links", lambda: each(fetch().output.lnks, note)),
    ("unresolved_reference", "has name", lambda: note(log_in().output.nmae)),
    ("unresolved_reference", "each's own", lambda: each(["a"], kept).then(note(calls.pop()))),
    ("unresolved_reference", "each's own", lambda: each(["a"], kept_output).then(note(calls.pop()))),
    ("unstable_callback", "capture(", lambda: note("x").map(eval("lambda x: x"))),
    ("effect_outside_envelope", "add them there", lambda: stray()),
    ("effect_mode_widening", "the same mode", lambda: vague()),
    ("effect_tier_widening", 'tier="compensable"', lambda: lasting()),
    ("outside_step", "engine.run", lambda: done(note("x").run())),
    ("outside_step", "inside an action", lambda: done(step().attempt)),
    ("secret_in_plan", "reveal it there", lambda: note(Secret.env("PATH").reveal())),
]  # fmt: skip


@pytest.mark.parametrize(("code", "fix", "body"), MISTAKES)
@pytest.mark.slow
def test_a_mistake_in_a_flow_is_refused_with_its_line_and_its_fix(virtual, code, fix, body):
    with pytest.raises(PlanError) as raised:
        virtual.run(flow(body, name="mistaken", effects=Effects())())
    assert raised.value.code == code
    assert str(raised.value).startswith(f"{__file__}:{body.__code__.co_firstlineno}: ")
    assert fix in str(raised.value)
    assert (calls, virtual.runs()) == ([], [])


@pytest.mark.parametrize(("body", "fix"), [(lambda: "plain", r"done\(\.\.\.\)"), (text, r"drop `\.output`")])
def test_a_flow_that_returns_no_node_is_refused_where_it_is_declared(body, fix):
    mistaken = flow(body, name="mistaken")
    with pytest.raises(PlanError, match=f"{mistaken.site}: mistaken returned .*{fix}"):
        Graph.build(mistaken())


def test_a_library_can_pass_the_blame_to_its_caller():
    library = {"__name__": "helpers", "__flowkit_library__": True, "note": note}
    with pytest.raises(PlanError) as raised:
        eval("note(1)", library)
    assert raised.value.site == f"{__file__}:{raised.tb.tb_lineno}"


def test_a_flow_that_calls_itself_by_way_of_another_needs_a_boundary():
    @flow
    def ping() -> Node[None]:
        return pong()

    @flow
    def pong() -> Node[None]:
        return ping()

    with pytest.raises(PlanError, match=r"ping\.to\(") as raised:
        Graph.build(ping())
    assert raised.value.code == "recursion_requires_boundary"


def test_nesting_has_a_limit_and_no_stack_overflows_on_the_way(virtual):
    @flow
    def deep(levels: int) -> Node[str]:
        node = note("core")
        for _ in range(levels):
            node = race(node)
        return node

    assert virtual.run(deep(999)) == "core"
    with pytest.raises(PlanError) as raised:
        virtual.run(deep(1000))
    assert raised.value.code == "graph_too_deep"


def test_a_value_at_the_limit_of_depth_is_taken(virtual):
    assert virtual.run(anything(nested(200))) is None


def test_a_graph_shows_all_of_its_diagnostics_and_only_one_kind_is_advice():
    @action(capabilities=["net:get:**"])
    async def greedy() -> None: ...

    @flow(capabilities=["fs:read:**"], effects=Effects())
    def faulty() -> Node[object]:
        note("forgotten")
        return confirm("Go?").then(gather([greedy(), stray(), vague()]))

    graph = Graph.build(faulty())
    assert [(found.code, found.fatal) for found in graph.diagnostics] == [
        ("capability_outside_grant", False),
        ("effect_outside_envelope", True),
        ("effect_mode_widening", True),
        ("unused_node", True),
        ("discarded_answer", True),
    ]
    assert {found.site.file for found in graph.diagnostics} == {__file__}
    assert len([vertex for vertex in graph.nodes if vertex.is_step]) == 4


def test_a_refused_envelope_does_not_widen_what_it_encloses():
    @flow(effects=Effects(writes=["elsewhere/**"]))
    def claims_more() -> Node[None]:
        return stray()

    graph = Graph.build(
        flow(lambda: gather(claims_more(), claims_more.child()), name="f", effects=Effects())()
    )
    assert [found.code for found in graph.diagnostics] == ["effect_outside_envelope"] * 3


@pytest.mark.parametrize(
    ("code", "body"),
    [
        ("node_as_value", lambda: note("x").map(lambda x: done(x))),
        ("unresolved_reference", lambda: note(note("x").map(list).output[5])),
        ("invalid_each", lambda: each(note("x").output, note)),
        ("secret_in_plan", lambda: compute(lambda secret: secret.reveal(), Secret.env("PATH"))),
    ],
)
def test_a_mistake_that_only_a_real_value_shows_fails_the_run_and_cannot_be_caught(virtual, code, body):
    with pytest.raises(PlanError) as raised:
        virtual.run(flow(lambda: body().catch(Exception, done()), name="mistaken")())
    assert raised.value.code == code
    assert raised.value.site == f"{__file__}:{body.__code__.co_firstlineno}"


def test_an_error_that_has_nothing_to_do_with_references_is_left_as_it_is():
    with pytest.raises(ValueError, match="Reference"):
        Graph.build(flow(lambda: done(int("Reference")), name="wrong")())


@pytest.mark.parametrize(
    ("node", "fix"), [(note, r"call it"), (note("x").map(len), "@flow"), (again.child(), "@flow")]
)
def test_a_run_is_one_call(virtual, node, fix):
    with pytest.raises(PlanError, match=fix):
        virtual.run(node)


@pytest.mark.parametrize(
    "use",
    [lambda node: node + 1, lambda node: 2 * node, lambda node: node > 0, len, lambda node: node.result()],
)
def test_a_call_that_is_taken_for_its_result_says_how_to_run_it(use):
    with pytest.raises((PlanError, AttributeError), match=r"is a plan, not its result.*`engine.run`"):
        use(note("x"))


@pytest.mark.parametrize("pack", [list, tuple, lambda nodes: dict(enumerate(nodes))])
def test_a_flow_that_returns_several_nodes_is_told_to_gather_them(pack):
    with pytest.raises(PlanError, match="join them with `gather"):
        Graph.build(flow(name="several")(lambda: pack([note("a"), note("b")]))())


def test_a_method_needs_its_object():
    class Client:
        @action
        def fetch(self, url: str) -> str: ...

    with pytest.raises(TypeError, match=r"fetch is a method, so call it on an object"):
        Client.fetch("url")


@pytest.mark.parametrize(
    ("result", "fix"), [("1", "its annotation agree"), (object(), "dataclass, Struct or pydantic model")]
)
def test_a_result_that_cannot_be_stored_says_what_to_return(virtual, result, fix):
    @action
    def count() -> int:
        return result

    with pytest.raises(InvalidValue, match=fix):
        virtual.run(count())
