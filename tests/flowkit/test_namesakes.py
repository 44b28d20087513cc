"""Functions of one name never stand in for each other, and each stays itself through edits and moves."""

import functools
import importlib
import linecache
import os
import re
import sys
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pydantic
import pytest

from flowkit import DeclarationError, IdentityConflict, Node, Stuck, action, fail, flow, gather, wait_for
from flowkit.testing import TestEngine
from tests.support.running import calls, parked
from tools.harness.processes import started


@dataclass
class Config:
    percent: int


class Region:
    def __init__(self, percent):
        self.percent, self.lock, self.count = percent, threading.Lock(), 0

    def price(self, cents: int) -> int:
        self.count += 1
        return cents + self._tax()

    def _tax(self):
        return self.percent

    @action
    def declared(self, cents: int) -> int:
        return cents + self.percent

    @flow
    def twice(self, cents: int) -> Node[int]:
        return self.declared(self.declared(cents - self.percent).output)


class Slotted:
    __slots__ = ("percent", "token")

    def __init__(self, percent):
        self.percent, self.token = percent, None

    @action
    def log_in(self) -> None:
        self.token = "token"

    @action
    def declared(self, cents: int) -> int:
        return cents + self.percent + 0 * len(self.token or "")

    @action
    async def session(self) -> int:
        await self.log_in()
        price = await self.declared(100)
        await wait_for("go")
        return price


class Model(pydantic.BaseModel):
    percent: int

    @action
    def declared(self, cents: int) -> int:
        return cents + self.percent


def plain_price(cents: int, *, percent: int, lock: object) -> int:
    return cents + percent


def bare_price(cents: int) -> int:
    return cents


def closure(percent, **options):
    @action(**options)
    def price(cents: int) -> int:
        return cents + percent

    return price


def closure_over(make, read):
    def factory(percent, **options):
        config = make(percent)

        @action(**options)
        def price(cents: int) -> int:
            return cents + read(config)

        return price

    return factory


def wrapping(percent, **options):
    return action(functools.wraps(bare_price)(lambda cents: bare_price(cents) + percent), **options)


FACTORIES = {
    "closure": closure,
    "dict": closure_over(lambda percent: {"percent": percent}, lambda config: config["percent"]),
    "dataclass": closure_over(Config, lambda config: config.percent),
    "namespace": closure_over(
        lambda percent: SimpleNamespace(percent=percent), lambda config: config.percent
    ),
    "slots": closure_over(Slotted, lambda config: config.percent),
    "pattern": closure_over(lambda percent: re.compile(str(percent)), lambda config: int(config.pattern)),
    "url": closure_over(
        lambda percent: pydantic.HttpUrl(f"http://localhost:{percent}"), lambda url: url.port
    ),
    "function": closure_over(lambda percent: lambda: percent, lambda config: config()),
    "method": lambda percent, **options: action(Region(percent).price, **options),
    "partial": lambda percent, **options: action(
        functools.partial(plain_price, percent=percent, lock=threading.Lock()), **options
    ),
    "wrapper": wrapping,
}
every_factory = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)


@every_factory
def test_two_products_keep_their_own_runs_across_workers(open_engine, make):
    web = open_engine(worker=False)
    for percent in (7, 19):
        web.start(make(percent)(100), id=f"run {percent}")
    high = open_engine(flows=[make(19)])
    assert high.handle("run 19").result() == 119
    with pytest.raises(Stuck, match=r"belongs to a namesake: .* has captured another value for `\w+"):
        high.handle("run 7").result()
    assert open_engine(flows=[make(7), make(19)]).handle("run 7").result() == 107


@every_factory
def test_two_products_share_neither_the_cache_nor_a_key(open_engine, make):
    engine, low, high = open_engine(), make(7, cache=True), make(19, cache=True)
    handles = [engine.start(each(100)) for each in (low, high)]
    assert [handle.result() for handle in handles] == [107, 119]
    again = [engine.start(each(100)) for each in (low, high)]
    assert [(handle.result(), handle.steps()[0].cached) for handle in again] == [(107, True), (119, True)]
    engine.ensure(low(100), key="order")
    with pytest.raises(IdentityConflict, match="needs its own `name=`"):
        engine.ensure(high(100), key="order")


def test_methods_declared_in_their_class_belong_to_their_objects(virtual):
    low, high = Region(7), Region(19)
    assert [virtual.run(each) for each in (low.declared(100), high.declared(100), low.twice(100))] == [
        107,
        119,
        107,
    ]
    assert low.declared is low.declared


@pytest.mark.parametrize("kind", [Slotted, Model])
def test_a_slotted_class_and_a_model_may_declare_methods(virtual, kind):
    assert [virtual.run(kind(percent=percent).declared(100)) for percent in (7, 19)] == [107, 119]


def test_what_one_method_sets_is_not_held_against_another(open_engine):
    parked_by(open_engine, Slotted(7).session())
    assert open_engine(flows=[Slotted(7).session]).handle("run").result() == 107


DECORATED = """
import functools
from flowkit import action

def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(number):
            return function(number) * factor + 0
        return wrapper
    return decorate

@functools.cache
def remembered():
    return 10

class Helpers:
    @staticmethod
    def static():
        return 100

@action(cache=True)
@scaled(2)
def load(number: int) -> int:
    return number + remembered() + Helpers.static()
"""


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [("scaled(2)", "scaled(3)", 333), ("+ 0", "+ 5", 227), ("10\n", "20\n", 242), ("100", "200", 422)],
)
def test_the_cache_misses_after_an_edit_of_a_decorator_or_a_decorated_helper(
    virtual, module, old, new, result
):
    texts = [DECORATED, DECORATED.replace(old, new)]
    assert [virtual.run(module("edited", "", note=text).load(1)) for text in texts] == [222, result]


def test_what_a_function_changes_is_not_held_against_it(open_engine):
    def counting(region, log, counts):
        @action
        async def count() -> int:
            log.append("ran")
            counts["ran"] += 1
            await wait_for("go")
            return region.price(100)

        return count

    state = Region(7), [], {"ran": 0}
    first = open_engine()
    parked(first.start(counting(*state)(), id="run"))
    first.close()
    state[0].price(0)
    second = open_engine(flows=[counting(*state)])
    second.signal("run", "go")
    assert second.handle("run").result() == 107


def test_a_captured_environment_is_not_held_against_a_function(open_engine, monkeypatch):
    def reading(environment):
        @action
        def read() -> str:
            return environment["WORD"]

        return read

    open_engine(worker=False).start(reading(os.environ)(), id="run")
    monkeypatch.setenv("WORD", "later")
    assert open_engine(flows=[reading(os.environ)]).handle("run").result() == "later"


def test_products_that_differ_only_in_a_live_object_are_refused_in_one_engine(virtual):
    def using(lock, **options):
        @action(**options)
        def is_locked() -> bool:
            return lock.locked()

        return is_locked

    one, other = threading.Lock(), threading.Lock()
    assert [virtual.run(using(one)()), virtual.run(using(one)())] == [False, False]
    with pytest.raises(DeclarationError, match="`name=`"):
        virtual.run(using(other)())
    assert virtual.run(using(other, name="other")()) is False


upload = None


@flow
def publish() -> Node[int]:
    return wait_for("go").then(upload(100))


@action
async def publish_in_code() -> int:
    await wait_for("go")
    return await upload(100)


@pytest.mark.parametrize("program", [publish, publish_in_code])
def test_a_worker_with_another_configuration_does_not_go_on_with_a_run(open_engine, monkeypatch, program):
    def deployed(percent):
        monkeypatch.setitem(globals(), "upload", closure(percent))
        return (flow if program is publish else action)(program.code)

    staging = open_engine()
    parked(staging.start(deployed(7)(), id="run"))
    staging.close()
    production = open_engine(flows=[deployed(19)])
    production.signal("run", "go")
    with pytest.raises(Stuck, match="another value for `percent`"):
        production.handle("run").result()
    production.handle("run").adopt()
    assert production.handle("run").result() == 119


MODULE = """
from flowkit import Node, action, flow, wait_for
from tests.support.running import calls

def verb():
    return "{verb}"

@action(cache={cache})
def load(order: int) -> str:
    calls.append(verb())
    return f"{{verb()}} {{order}}"

@flow
def main(order: int) -> Node[str]:
    return load(order).then(wait_for("go")).then(load(order + 1))
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Write a module, and import it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def module(name, verb, *, cache=False, note=""):
        (tmp_path / f"{name}.py").write_text(MODULE.format(verb=verb, cache=cache) + note)
        importlib.invalidate_caches()
        linecache.clearcache()
        names.add(name)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    yield module
    for name in names:
        del sys.modules[name]


def test_two_modules_each_have_a_load_in_one_engine(open_engine, module):
    invoices, parcels = module("invoices", "billed", cache=True), module("parcels", "shipped", cache=True)

    @flow
    def both() -> Node[list[str]]:
        loads = [invoices.load(1).undo(invoices.load(8)), parcels.load(1).undo(parcels.load(9))]
        return gather(loads).then(fail(LookupError()))

    web = open_engine(worker=False)
    for each in (invoices, parcels):
        web.start(each.load(2), id=each.__name__)
    worker = open_engine(flows=[invoices.load, parcels.load])
    assert [worker.handle(id).result() for id in ("invoices", "parcels")] == ["billed 2", "shipped 2"]
    with pytest.raises(LookupError):
        (handle := worker.start(both())).result()
    assert {step.value for step in handle.steps()} == {"billed 1", "shipped 1", "billed 8", "shipped 9"}


def test_a_fake_stands_only_for_its_own_action(module):
    invoices, parcels = module("invoices", "billed"), module("parcels", "shipped")
    with TestEngine(fakes={invoices.load: lambda order: "fake"}) as engine:
        assert [engine.run(each.load(1)) for each in (invoices, parcels)] == ["fake", "shipped 1"]


def test_two_flows_of_one_name_cannot_both_be_given(module):
    with pytest.raises(DeclarationError, match=r"invoices.py:\d+ and at .*parcels.py"):
        TestEngine(flows=[module("invoices", "billed").main, module("parcels", "shipped").main])


def parked_by(open_engine, node):
    engine = open_engine()
    parked(engine.start(node, id="run"))
    engine.close()
    open_engine(worker=False).signal("run", "go")


def test_another_modules_flow_leaves_the_run_to_its_own(open_engine, module):
    invoices = module("invoices", "billed")
    parked_by(open_engine, invoices.main(1))
    with pytest.raises(Stuck, match="it used main of invoices, and the main here is main of parcels"):
        open_engine(flows=[module("parcels", "shipped").main]).handle("run").result()
    assert open_engine(flows=[invoices.main]).handle("run").result() == "billed 2"


@pytest.mark.parametrize("name", ["invoices", "billing"])
def test_an_edited_and_a_moved_module_go_on(open_engine, module, tmp_path, name):
    parked_by(open_engine, module("invoices", "billed").main(1))
    (tmp_path / "invoices.py").unlink()
    assert open_engine(flows=[module(name, "charged").main]).handle("run").result() == "charged 2"
    assert calls == ["billed", "charged"]


@pytest.mark.parametrize(("verb", "goes_on"), [("billed", True), ("shipped", False)])
def test_on_another_machine_only_the_same_text_counts_as_moved(
    open_engine, module, tmp_path, monkeypatch, verb, goes_on
):
    parked_by(open_engine, module("invoices", "billed").main(1))
    (tmp_path / "invoices.py").unlink()
    monkeypatch.setattr("os.uname", lambda: SimpleNamespace(nodename="elsewhere"))
    parked(
        open_engine(flows=[module("other", verb).main]).handle("run"),
        "completed" if goes_on else "plan_changed",
    )


def test_a_step_of_plain_code_is_not_reused_for_its_namesake(virtual, module):
    table = {"load": module("invoices", "billed").load}

    @action(name="loading")
    async def loading() -> str:
        loaded = await table["load"](1)
        await wait_for("go")
        return loaded

    handle = virtual.start(loading())
    virtual.settle()
    table["load"] = module("parcels", "shipped").load
    virtual.signal(handle.id, "go")
    with pytest.raises(Stuck, match="loading/load was a namesake's step"):
        handle.result()
    handle.adopt()
    assert handle.result() == "shipped 1"


def test_the_cache_misses_after_an_edit_of_the_code_or_its_helper_and_not_of_a_comment(virtual, module):
    versions = [("billed", ""), ("billed", "# A comment.\n"), ("charged", "")]
    results = [
        virtual.run(module("invoices", verb, cache=True, note=note).load(1)) for verb, note in versions
    ]
    assert (results, calls) == (["billed 1", "billed 1", "charged 1"], ["billed", "charged"])


PROMPT, RATES, RUNS = "Be brief.", {"eu": 2}, []


class Models:
    SMALL = "s-1"


def rate():
    return RATES["eu"]


@action(cache=True)
def quote() -> str:
    RUNS.append("quote")
    return f"{PROMPT} {Models.SMALL} {rate()}"


def test_the_cache_misses_after_a_constant_has_changed_and_not_for_what_the_code_changes(
    virtual, monkeypatch
):
    RUNS.clear()
    assert [virtual.run(quote()), virtual.run(quote()), len(RUNS)] == ["Be brief. s-1 2"] * 2 + [1]
    monkeypatch.setitem(globals(), "PROMPT", "Be kind.")
    assert virtual.run(quote()) == "Be kind. s-1 2"
    monkeypatch.setattr(Models, "SMALL", "s-2")
    assert virtual.run(quote()) == "Be kind. s-2 2"
    monkeypatch.setitem(RATES, "eu", 3)
    assert virtual.run(quote()) == "Be kind. s-2 3"


LARGE = {"text": "x" * (2 << 20), "rate": 1}


@action(cache=True)
def large_rate() -> int:
    return LARGE["rate"]


def test_the_cache_misses_after_a_large_constant_has_changed(virtual, monkeypatch):
    assert virtual.run(large_rate()) == 1
    monkeypatch.setitem(globals(), "LARGE", LARGE | {"rate": 2})
    assert virtual.run(large_rate()) == 2


@pytest.mark.parametrize("key", ["text", 0])
def test_products_that_captured_large_tables_share_no_cached_result(open_engine, key):
    def make(table):
        @action(cache=True)
        def look_up() -> int:
            return table["rate"]

        return look_up

    for rate in (1, 2):
        with open_engine() as engine:
            assert engine.run(make({key: LARGE["text"], "rate": rate})()) == rate


CELL = """
import threading
from flowkit import action, wait_for

def make(lock):
    @action
    async def answer() -> str:
        await wait_for("go")
        return "{text}" if lock else ""
    return answer

answer = make(threading.Lock())
"""


def test_a_notebooks_cell_may_be_edited_and_run_again(virtual, monkeypatch):
    notebook, handles = {"__name__": "__main__"}, []
    for text in ("old", "new"):
        source, name = CELL.format(text=text), f"<cell {text}>"
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(keepends=True), name))
        exec(compile(source, name, "exec"), notebook)
        handles.append(virtual.start(notebook["answer"]()))
        virtual.settle()
    for handle in handles:
        virtual.signal(handle.id, "go")
    assert [handle.result() for handle in handles] == ["new", "new"]


SCRIPT = """
import sys
from flowkit import Engine, Stuck, action

@action
def main() -> str:
    return "{verb}"

with Engine(sys.argv[1], flows=[main], worker=sys.argv[2] == "work") as engine:
    if sys.argv[2] == "start":
        engine.start(main(), id="run")
    else:
        try:
            print(engine.handle("run").result())
        except Stuck as stuck:
            print(stuck.status)
"""


def test_two_scripts_with_a_main_keep_their_own_runs(location, tmp_path):
    def run(verb, what):
        (script := tmp_path / f"{verb}.py").write_text(SCRIPT.format(verb=verb))
        with started(sys.executable, script, location, what) as process:
            return process.communicate()[0].strip()

    outputs = [run("billed", "start"), run("shipped", "work"), run("billed", "work")]
    assert outputs == ["", "plan_changed", "billed"]
