"""Spans and metrics, as the real SDK's exporters get them."""

import asyncio
import json
import threading
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased, TraceIdRatioBased

from flowkit import Engine, Node, RetryPolicy, Secret, Stuck, action, fail, flow, sleep, step, wait_for
from flowkit.integrations.opentelemetry import OpenTelemetry, ReplaySafeTracerProvider
from flowkit.testing import TestEngine
from tests.support.running import lines_of, parked
from tools.harness.processes import PATIENCE, eventually, output_of, python


class Tracing:
    def __init__(self, **options):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("app")

    def options(self):
        return {"observers": [OpenTelemetry(self.provider)], "resources": [self.tracer]}

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def edges(self):
        """Count each span as its name and its parent's."""
        return edges_of([json.loads(span.to_json()) for span in self.spans])


def edges_of(spans):
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    return Counter((span["name"], span["parent_id"] and names.get(span["parent_id"], "?")) for span in spans)


@pytest.fixture
def tracing():
    return Tracing()


def span(name):
    return step().resource(trace.Tracer).start_as_current_span(name)


@action
def reserve() -> None:
    with span("query"):
        pass


@action(transactional=True)
def book() -> None:
    with span("insert"):
        pass


@action
async def pack() -> None:
    with span("label"):
        pass


@flow
def shipping() -> Node[None]:
    return pack().then(last_round.to())


@flow
def last_round() -> Node[None]:
    return book()


@flow
def checkout() -> Node[None]:
    return reserve().then(wait_for("paid", bool)).then(shipping.child())


CHECKOUT = Counter(
    [
        ("request", None),
        ("start checkout", "request"),
        ("step reserve", "start checkout"),
        ("query", "step reserve"),
        ("step wait_for", "start checkout"),
        ("step shipping", "start checkout"),
        ("start shipping", "start checkout"),
        ("step pack", "start shipping"),
        ("label", "step pack"),
        ("step book", "start shipping"),
        ("insert", "step book"),
        ("run shipping", "start shipping"),
        ("run checkout", "start checkout"),
    ]
)


def pay(engine):
    handle = parked(engine.start(checkout(), id="order"))
    engine.signal("order", "paid", True)
    handle.result()


def test_one_trace_covers_a_park_a_child_and_a_round_under_the_caller_s_span(tracing, location):
    with Engine(location, **tracing.options()) as engine, tracing.tracer.start_as_current_span("request"):
        pay(engine)
        engine.run(checkout(), id="order")
    assert tracing.edges() == CHECKOUT
    [inner], [outer] = tracing.named("query"), tracing.named("step reserve")
    assert outer.start_time <= inner.start_time <= inner.end_time <= outer.end_time
    assert outer.attributes["flowkit.run.id"] == "order"
    assert outer.attributes["flowkit.status"] == "completed"


WORKER = f"""
    import sys
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
    from flowkit import Engine
    from flowkit.integrations.opentelemetry import OpenTelemetry
    from {__name__} import checkout

    tracer = trace.get_tracer("app")
    engine = Engine(sys.argv[1], flows=[checkout], observers=[OpenTelemetry()], resources=[tracer])
    provider = TracerProvider()
    exporter = ConsoleSpanExporter(out=open(sys.argv[2], "a"), formatter=lambda s: s.to_json(None) + "\\n")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    engine.serve()
"""


def test_one_trace_covers_a_client_a_worker_that_is_killed_and_the_next(tracing, location, tmp_path):
    exported = tmp_path / "spans"
    with Engine(location, worker=False, **tracing.options()) as client:
        with tracing.tracer.start_as_current_span("request"):
            handle = client.start(checkout())
        with python(WORKER, location, exported):
            parked(handle)
            eventually(lambda: len(lines_of(exported)) == 2)
        client.signal(handle.id, "paid", True)
        with python(WORKER, location, exported) as second:
            handle.result(PATIENCE)
            second.terminate()
            assert second.wait(PATIENCE) == 0
    spans = [*(span.to_json() for span in tracing.spans), *lines_of(exported)]
    assert edges_of([json.loads(span) for span in spans]) == CHECKOUT


@action
async def agent() -> None:
    with span("think"):
        await pack()
    with span("act"):
        await sleep(86_400)
        with span("go on"):
            await reserve()


def test_plain_code_that_is_resumed_repeats_no_span(tracing):
    tracer = ReplaySafeTracerProvider(tracing.provider).get_tracer("app")
    with TestEngine(**tracing.options() | {"resources": [tracer]}) as engine:
        engine.run(agent())
    assert tracing.edges() == Counter(
        [
            ("start agent", None),
            ("step agent", "start agent"),
            ("think", "step agent"),
            ("step pack", "think"),
            ("label", "step pack"),
            ("act", "step agent"),
            ("resume agent", "start agent"),
            ("step sleep", "resume agent"),
            ("go on", "resume agent"),
            ("step reserve", "go on"),
            ("query", "step reserve"),
            ("run agent", "start agent"),
        ]
    )
    assert tracing.named("step agent")[0].attributes["flowkit.status"] == "interrupted"
    assert {span.status.status_code for span in tracing.spans} == {trace.StatusCode.UNSET}


def test_no_crash_splits_the_trace_or_ends_anything_twice(tracing):
    for engine in TestEngine.crashing_at_every_commit(**tracing.options()):
        tracing.exporter.clear()
        engine.run(agent())
        engine.settle()
        assert "?" not in {parent for _, parent in tracing.edges()}
        done = Counter(span.attributes.get("flowkit.action") for span in tracing.spans if is_completed(span))
        assert done == Counter(["pack", "sleep", "reserve", "agent", None])
        assert len(tracing.named("start agent")) == 1


def is_completed(span):
    return span.attributes.get("flowkit.status") == "completed"


def test_concurrent_callers_and_each_scheduled_run_have_traces_of_their_own(tracing):
    async def request(engine):
        with tracing.tracer.start_as_current_span("request"):
            await engine.arun(pack())

    async def main():
        with tracing.tracer.start_as_current_span("boot"):
            engine = await TestEngine(**tracing.options()).__aenter__()
            await engine.aschedule("hourly", pack(), cron="0 * * * *")
        await asyncio.gather(*(request(engine) for _ in range(5)))
        await engine.aadvance(7200)
        await engine.aclose()

    asyncio.run(main())
    assert sorted(Counter(span.context.trace_id for span in tracing.spans).values()) == [1, 4, 4, *[5] * 5]


@action(retry=RetryPolicy(initial=1, max_attempts=2))
def leaks() -> None:
    raise PermissionError(f"the key {Secret.env('SHOP_KEY').reveal()} was refused")


def test_errors_are_recorded_without_secrets(tracing, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-7be20c4f91d6a358")
    with TestEngine(**tracing.options()) as engine, pytest.raises(PermissionError):
        engine.run(leaks())
    failed = [*tracing.named("step leaks"), *tracing.named("run leaks")]
    assert [span.attributes["flowkit.status"] for span in failed] == ["retrying", "failed", "failed"]
    for each in failed:
        assert each.parent.span_id == tracing.named("start leaks")[0].context.span_id
        assert each.status.description == "PermissionError: the key <secret SHOP_KEY> was refused"
        assert "in leaks" in each.events[0].attributes["exception.stacktrace"]
    assert not any("7be20c4f" in each.to_json() for each in tracing.spans)


def test_an_exporter_that_hangs_holds_up_no_run():
    class Hanging(InMemorySpanExporter):
        def export(self, spans):
            released.wait(PATIENCE)
            return super().export(spans)

    @action
    async def quiet() -> int:
        return 1

    released, exporter, provider = threading.Event(), Hanging(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with Engine(":memory:", observers=[OpenTelemetry(provider)]) as engine:
        assert engine.run(quiet()) == 1
        assert exporter.get_finished_spans() == ()
        released.set()
    assert len(exporter.get_finished_spans()) == 3


@pytest.mark.parametrize("is_start_traced", [True, False])
def test_with_sampling_off_nothing_is_exported(location, is_start_traced):
    tracing = Tracing(sampler=ParentBased(ALWAYS_OFF))
    with Engine(location, worker=False, **tracing.options() if is_start_traced else {}) as client:
        client.start(checkout(), id="order")
    with Engine(location, **tracing.options()) as engine:
        pay(engine)
    assert tracing.spans == ()


def test_a_worker_follows_the_caller_s_choice_not_to_sample(tracing, location):
    with Engine(location, worker=False, **Tracing(sampler=ALWAYS_OFF).options()) as client:
        client.start(checkout(), id="order")
    with Engine(location, **tracing.options()) as engine:
        pay(engine)
    assert tracing.spans == ()


def test_a_run_that_was_started_with_no_tracing_is_sampled_whole_or_not_at_all(private_location):
    tracing = Tracing(sampler=ParentBased(TraceIdRatioBased(0.5)))
    with TestEngine(private_location, flows=[checkout], **tracing.options()) as engine:
        with Engine(engine.journal, worker=False) as client:
            ids = [client.start(checkout(), id=f"order-{number}").id for number in range(12)]
        engine.settle()
        for id in ids:
            engine.signal(id, "paid", True)
        engine.settle()
    sizes = Counter(span.context.trace_id for span in tracing.spans)
    assert set(sizes.values()) == {CHECKOUT.total() - 2}
    assert 0 < len(sizes) < len(ids)


def test_with_no_provider_runs_go_on_and_nothing_is_stored_or_logged():
    source = f"""
        import logging, sys
        from opentelemetry import trace
        from flowkit import Engine
        from flowkit.integrations.opentelemetry import OpenTelemetry
        from {__name__} import pay

        logging.basicConfig(stream=sys.stdout)
        with Engine(":memory:", observers=[OpenTelemetry()], resources=[trace.get_tracer("app")]) as engine:
            pay(engine)
            print([each.event.headers for each in engine.journal.events(types=["flow.started"])])
    """
    assert output_of(source) == "[{}, {}]"


def test_a_missing_extra_says_how_to_get_it():
    source = """
        import sys
        sys.modules["opentelemetry"] = None
        try:
            import flowkit.integrations.opentelemetry
        except ImportError as error:
            print(error)
    """
    assert "needs the extra `opentelemetry`: run " in output_of(source)


def points_of(reader):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {
        (metric.name, *point.attributes.values()): point
        for metric in scope.metrics
        for point in metric.data.data_points
    }


def test_metrics_count_each_run_and_attempt_once(tracing):
    @flow(suspend_on_failure=True)
    def careful() -> Node[None]:
        return fail(ValueError("no stock"))

    reader = InMemoryMetricReader()
    telemetry = OpenTelemetry(tracing.provider, MeterProvider([reader], shutdown_on_exit=False))
    with TestEngine(observers=[telemetry], resources=[tracing.tracer]) as engine:
        telemetry.export_stats(engine)
        engine.run(agent())
        with pytest.raises(Stuck):
            engine.run(careful())
        with Engine(engine.journal, worker=False) as client:
            client.start(checkout())
        engine.advance(5)
        engine.settle()
        points = points_of(reader)
    assert points["flowkit.runs.started", "agent"].value == 1
    assert points["flowkit.runs.stuck", "careful", "failure"].value == 1
    whole = points["flowkit.run.duration", "agent", "completed"]
    assert (whole.count, whole.sum) == (1, 86_400)
    attempts = {key[2]: point.count for key, point in points.items() if key[0] == "flowkit.attempt.duration"}
    assert attempts == {"pack": 1, "sleep": 1, "reserve": 1, "agent": 1}
    assert points["flowkit.runs", "completed"].value == points["flowkit.runs", "pending"].value == 1
    assert points["flowkit.pending.age",].value == 5
    assert tracing.named("stuck careful")[0].status.status_code is trace.StatusCode.ERROR
    assert ("flowkit.workers",) not in points_of(reader)
