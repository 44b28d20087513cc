"""An oversized or deeply nested value is refused before it is built, whichever way it comes in."""

import json
from functools import reduce

import msgspec
import pytest

from flowkit import action, done, flow, wait_for
from flowkit.errors import InvalidValue
from projections.flows.events import Signalled, Typed, stream_of
from tests.support.running import parked
from tools.harness.processes import command, output_of

EVERY_WAY_IN = """
    import dataclasses, functools, json, resource
    from typing import Any
    import msgspec, pydantic
    from flowkit import *
    from flowkit.values.canonical import canonical_json
    from tools.harness.bank import Noted
    from tools.harness.processes import eventually

    @dataclasses.dataclass
    class Data:
        part: Any

    class Struct(msgspec.Struct):
        part: Any

    class Model(pydantic.BaseModel):
        part: Any

    def nested(depth, wrap):
        return functools.reduce(lambda inner, _: wrap(inner), range(depth), 0)

    wide, loop = ["x" * 10**6] * 5000, []
    loop += [loop, loop]
    values = {
        "wide": (wide, "limit"),
        "escaped": (["\\0" * 10**6] * 60, "limit"),
        "numbers": ([10**4000] * 10**6, "limit"),
        "doubled": (nested(40, lambda inner: [inner, inner]), "limit"),
        "doubled dict": (nested(40, lambda inner: {"a": inner, "b": inner}), "limit"),
        "dataclass": (Data(wide), "limit"),
        "struct": (Struct(wide), "limit"),
        "model": (Model(part=wide), "limit"),
        "deep": (nested(900, lambda inner: [inner]), "200"),
        "deep models": (nested(900, lambda inner: Model(part=inner)), "200"),
        "cycle": (loop, "contains itself"),
    }
    current, later = [], Deferred("later")

    @action
    def take(value: Any) -> None: ...
    @action
    def give() -> Any: return current[0]
    @action
    def report() -> None: step().emit(current[0])
    @action(idempotency_key=lambda: {"of": current[0]})
    def keyed() -> None: ...
    @action
    def throw() -> None:
        error = ValueError(current[0])
        error.body = current[0]
        raise error
    @flow(version="1")
    def mapped() -> Any: return done(0).map(lambda _: current[0])
    @flow
    def asking() -> Any: return ask_json("What?", {})

    def attribute():
        try:
            engine.run(throw())
        except ValueError as error:
            error.body

    def append(value):
        with engine.journal.write() as tx:
            tx.append("notes", Noted(value))

    ways = {
        "argument": lambda value: take(value),
        "constant": lambda value: done(value),
        "item": lambda value: Queue("jobs", Any).process(value),
        "result": lambda value: engine.run(give()),
        "flow's result": lambda value: engine.run(mapped()),
        "progress": lambda value: engine.run(report()),
        "key": lambda value: engine.run(keyed()),
        "attribute": lambda value: attribute(),
        "signal": lambda value: engine.signal("run", "go", value),
        "message": lambda value: engine.send("run", "go", value),
        "deferred": lambda value: later.succeed(engine, later.token_for(asking.name, "run"), value),
        "answer": lambda value: engine.answer(engine.questions()[0].token, value),
        "context": lambda value: ask("What?", context=value),
        "digest": canonical_json,
        "event": append,
    }
    resource.setrlimit(resource.RLIMIT_AS, (1200 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
    said = {}
    with Engine(":memory:") as engine:
        engine.start(asking(), id="run")
        eventually(engine.questions)
        for name, (value, expected) in values.items():
            for way, attempt in ways.items():
                current[:] = [value]
                try:
                    attempt(value)
                    message = "accepted"
                except Exception as error:
                    message = f"{type(error).__name__}: {error}"
                is_clear = expected in message and len(message) < 500
                said[f"{name} as {way}"] = "refused" if is_clear else message[:200]
    print(json.dumps(said))
"""


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


@pytest.mark.slow
def test_every_way_in_refuses_in_little_memory_and_names_the_limit():
    said = json.loads(output_of(EVERY_WAY_IN))
    assert len(said) == 11 * 15
    assert {case: message for case, message in said.items() if message != "refused"} == {}


def test_a_callback_that_reads_a_huge_constant_is_refused():
    source = """
        import functools, resource
        from flowkit import Graph, PlanError, done, flow
        resource.setrlimit(resource.RLIMIT_AS, (1200 << 20,) * 2)
        doubled = functools.reduce(lambda inner, _: [inner, inner], range(40), 0)

        @flow
        def reading() -> int:
            return done(0).map(functools.partial(max, doubled))

        try:
            Graph.build(reading()).checked()
        except PlanError as error:
            print(error)
    """
    assert "256 MiB" in output_of(source)


def test_a_shared_part_counts_at_its_deepest_place(virtual):
    shared = nested(150)

    @action
    def give(depth: int) -> object:
        return [shared, reduce(lambda inner, _: [inner], range(depth - 151), shared)]

    assert virtual.run(give(200))[0] == shared
    with pytest.raises(InvalidValue, match="200 levels: flatten it"):
        virtual.run(give(201))


def test_a_deeper_value_that_is_already_recorded_is_read_and_passed_on(engine):
    @action
    def measure(value: object) -> int:
        return len(json.dumps(value))

    @flow
    def waiting() -> object:
        signal = wait_for("deep")
        return wait_for("go").then(measure(signal.output)).then(done(signal.output))

    handle = engine.start(waiting())
    parked(handle)
    data = msgspec.Raw(msgspec.json.encode(nested(400)))
    with engine.journal.write() as tx:
        tx.append(stream_of(handle.id), Signalled("deep", Typed(data)))
    engine.signal(handle.id, "go", None)
    handle.resume()
    assert handle.result() == nested(400)


@pytest.mark.parametrize("depth", [201, 900, 20_000])
def test_deep_json_at_the_command_line_is_refused_with_the_limit(engine, location, depth):
    @flow
    def waiting() -> object:
        return wait_for("go")

    parked(engine.start(waiting(), id="run"))
    ran = command("flowkit", "signal", "run", "go", "[" * depth + "0" + "]" * depth, "--journal", location)
    assert "200 levels: flatten it" in ran.stderr
