"""What a key depends on, what it does not, and where a run's id comes from."""

import hashlib
import json
import linecache
import os
import runpy
import sys
import textwrap
import types

import msgspec
import pytest

from flowkit import (
    Graph,
    IdentityConflict,
    Node,
    RetryPolicy,
    action,
    capture,
    compute,
    flow,
    gather,
    step,
)
from flowkit.errors import UncanonicalIdempotencyKey
from flowkit.testing import TestEngine
from tests.support.running import calls, note, parked
from tools.harness.processes import PATIENCE, ROOT, started

PROGRAM = """
from flowkit import Node, RetryPolicy, action, flow

LIMIT = 10

@action
def fetch(url: str) -> str:
    return url

@action(version=1)
def save(text: str) -> int:
    return len(text)

def tidy(text):
    return text.strip()

@flow
def main() -> Node[int]:
    return save(fetch("a").map(lambda page: tidy(page)[:LIMIT]).output)
"""


def keys_of(node):
    return [vertex.key for vertex in Graph.build(node).checked().nodes if vertex.is_step]


def load(path, source):
    path.write_bytes(source.encode())
    return runpy.run_path(str(path))["main"]


@pytest.mark.parametrize("seed", ["0", "4242"])
def test_keys_and_ids_are_the_pinned_ones_under_any_hash_seed(seed):
    script = ROOT / "tests/support/key_vectors.py"
    with started(sys.executable, script, env={**os.environ, "PYTHONHASHSEED": seed}) as process:
        printed, _ = process.communicate(timeout=PATIENCE)
    assert json.loads(printed) == json.loads(script.with_suffix(".json").read_text())


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("\n", "\r\n", [True, True]),
        ("\nfrom", "\ufeff# A comment\n\n\nfrom", [True, True]),
        ("return url", "print('fetching'); return url * 2", [True, True]),
        ("def tidy(text):", 'def tidy(text: str) -> str:\n    """Trim it."""', [True, True]),
        (
            "lambda page: tidy(page)[:LIMIT]",
            "lambda page: (\n tidy( page )  # trim\n [:LIMIT])",
            [True, True],
        ),
        ("version=1", "version=1, retry=RetryPolicy(), timeout=5, concurrency=2", [True, True]),
        ('fetch("a")', 'fetch(url="a").priority(3)', [True, True]),
        ("[:LIMIT]", "[LIMIT:]", [True, False]),
        ("LIMIT = 10", "LIMIT = 11", [True, False]),
        ("text.strip()", "text.lower()", [True, False]),
        ("version=1", "version=2", [True, False]),
        ("version=1", "version=1, tier='irreversible'", [True, False]),
        ("(text: str) -> int", "(text: str) -> int | None", [True, False]),
        ('fetch("a")', 'fetch("b")', [False, False]),
        ("@flow", "@flow(capabilities=[])", [False, False]),
    ],
)
def test_an_edit_changes_the_keys_of_what_follows_from_it_and_no_others(tmp_path, old, new, kept):
    assert old in PROGRAM
    before = keys_of(load(tmp_path / "before.py", PROGRAM)())
    after = keys_of(load(tmp_path / "moved.py", PROGRAM.replace(old, new))())
    assert [one == other for one, other in zip(before, after, strict=True)] == kept


def test_a_callback_is_known_by_its_source_as_it_was_at_import(tmp_path):
    expected = keys_of(load(tmp_path / "copy.py", PROGRAM)())
    main = load(tmp_path / "app.py", PROGRAM)
    (tmp_path / "app.py").write_text(
        "# Deployed over a running worker.\n" + PROGRAM.replace("strip", "lower")
    )
    linecache.clearcache()
    assert keys_of(main()) == expected


class Point(msgspec.Struct):
    x: int


class Other(msgspec.Struct):
    x: int


class Name(str):
    __slots__ = ()


class Suffix:
    def __init__(self, text):
        self.text = text

    def __call__(self, value):
        return value + self.text


def adding(value):
    return lambda text: [text, value]


@pytest.mark.parametrize(
    ("wire", "one", "other"),
    [
        (lambda node, value: node.map(adding(value)), 1, True),
        (lambda node, value: node.map(adding(value)), {"a": [1]}, {"a": [1.0]}),
        (lambda node, value: node.map(adding(value)), Name("a"), Name("b")),
        (lambda node, value: node.map(adding(value)), Point, Other),
        (lambda node, value: node.map(Suffix(value)), "a", "b"),
        (lambda node, value: node.map(capture({"model": value}, eval("lambda x: x"))), "v1", "v2"),
        (lambda node, value: compute(msgspec.convert, node.output, value), Point, Other),
        (lambda node, value: compute(sorted, node.output, key=value), lambda x: x[0], lambda x: x[1]),
    ],
)
def test_all_that_a_callback_is_given_or_reads_is_part_of_its_key(wire, one, other):
    first, again, second = (keys_of(note(wire(note("x"), value).output))[-1] for value in (one, one, other))
    assert first == again != second


def test_a_callback_may_name_a_struct_class(virtual):
    @flow
    def locate() -> Node[tuple[Point, Point]]:
        number = note("7").map(int)
        return gather(number.map(lambda x: Point(x)), compute(msgspec.convert, {"x": number.output}, Point))

    assert virtual.run(locate()) == (Point(7), Point(7))


def test_a_callback_without_source_is_known_by_its_flows_version():
    def plan():
        return note(note("x").map(eval("lambda text: text")).output)

    assert keys_of(flow(plan, version=1)())[-1] != keys_of(flow(plan, version=2)())[-1]


@pytest.fixture
def notebook(monkeypatch):
    """Return a function that starts a kernel. As in IPython, a cell's text is only in the line cache."""

    def kernel():
        module = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", module)

        def run_cell(source):
            source, name = textwrap.dedent(source), f"<ipython-input-{os.urandom(6).hex()}>"
            monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
            exec(compile(source, name, "exec"), vars(module))
            return module

        return run_cell

    return kernel


def test_a_run_from_a_notebook_survives_running_the_cell_again_and_a_new_kernel(notebook, open_engine):
    cell = """
        from dataclasses import dataclass
        from flowkit import Node, action, flow, wait_for
        from tests.support.running import calls

        @dataclass
        class Row:
            size: int

        @action
        def measure(text: str) -> Row:
            calls.append(text)
            return Row(len(text))

        @flow
        def study(text: str) -> Node[Row]:
            doubled = measure(text).map(lambda row: Row(row.size * 2))
            return doubled.then(wait_for("go")).then(doubled)
    """
    run_cell, engine = notebook(), open_engine()
    for id in ("first", "second"):
        parked(engine.start(run_cell(cell).study("abc"), id=id))
    engine.signal("first", "go")
    assert engine.handle("first").result().size == 6
    edited = run_cell(cell.replace("* 2", "* 3"))
    parked(engine.start(edited.study("abc"), id="edited"))
    engine.signal("edited", "go")
    assert engine.handle("edited").result() == edited.Row(9)
    engine.close()

    restarted = notebook()(cell)
    engine = open_engine(flows=[restarted.study])
    engine.signal("second", "go")
    assert engine.handle("second").result() == restarted.Row(6)
    assert len(calls) == 3


@flow(idempotency_key=lambda order, remark: f"order-{order}")
def ship(order: int, remark: str) -> Node[str]:
    return note(remark)


def test_an_id_comes_from_the_caller_then_the_flows_key_then_the_engine(virtual):
    for id in ("named", None, None):
        virtual.run(ship(7, "keyed"), id=id)
    for _ in range(2):
        virtual.run(note("fresh"))
    assert calls == ["keyed", "keyed", "fresh", "fresh"]
    keyed = hashlib.sha256(b'["ship","order-7"]').hexdigest()
    assert [run.id for run in virtual.runs(flow=ship)] == [keyed, "named"]
    assert virtual.ensure(ship(7, "keyed"), key="order-7").id == keyed
    assert virtual.start(ship(7, "keyed")).id != keyed


def test_a_derived_id_is_the_same_for_equal_input_in_any_order():
    @action
    async def total(prices: dict[str, int]) -> int:
        calls.append(prices)
        return sum(prices.values())

    with TestEngine(ids="derived") as engine:
        for prices in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1}):
            engine.run(total(prices))
    assert len(calls) == 2


@pytest.mark.parametrize(("node", "field"), [(note("x"), "flow"), (ship(7, "other"), "payload")])
def test_an_id_cannot_be_used_for_other_work(virtual, node, field):
    virtual.run(ship(7, "x"), id="run")
    with pytest.raises(IdentityConflict, match="choose a new id") as raised:
        virtual.run(node, id="run")
    assert (raised.value.id, raised.value.field, raised.value.status) == ("run", field, "completed")
    assert calls == ["x"]


def test_a_steps_own_key_is_the_same_in_each_attempt_and_no_other_steps(virtual):
    @action(retry=RetryPolicy())
    async def send() -> None:
        calls.append(step().idempotency_key)
        if step().attempt == 1:
            raise ConnectionError

    twice = flow(lambda: send().then(gather(send(), send())), name="twice")
    for _ in range(2):
        virtual.run(twice())
    assert [calls.count(key) for key in set(calls)] == [2] * 6


def test_the_key_with_which_a_step_first_started_stands_when_the_code_gives_another(virtual):
    @action(idempotency_key=lambda: f"key-{len(calls)}", retry=RetryPolicy(initial=3600, max_delay=3600))
    async def send() -> None:
        calls.append(step().idempotency_key)
        if step().attempt == 1:
            raise ConnectionError

    virtual.run(send())
    assert calls == ["key-0", "key-0"]


@pytest.mark.parametrize(
    ("key", "said"),
    [({"at": {"when": b"x"}}, r"\$\.at\.when"), ({"n": 2**60}, r"\$\.n"), (7, "text or a dict")],
)
def test_a_key_that_is_not_plain_json_fails_its_step_once_with_the_path(virtual, key, said):
    @action(idempotency_key=lambda: key, retry=RetryPolicy())
    async def send() -> None:
        calls.append("sent")

    with pytest.raises(UncanonicalIdempotencyKey, match=said):
        virtual.run(send())
    assert calls == []
