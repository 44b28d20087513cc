"""Spans and metrics of runs and attempts, through OpenTelemetry's API.

A span cannot stay open while its run is parked or moves to another process. So a run begins with a short
span, `start FLOW`, whose context is stored with it. On any worker that is the parent of each `step ACTION`,
and of the `run FLOW` that is made when the run has ended, and covers all of it.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

from flowkit import AttemptReport, Engine, ErrorRecord, PlanError, RunReport, Stats, step
from flowkit.extending import Instrumentation
from journal.common.extras import needs_extra
from journal.errors import Closed

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation
    from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise ImportError(needs_extra("flowkit.integrations.opentelemetry", "opentelemetry")) from error

__all__ = ["OpenTelemetry", "ReplaySafeTracerProvider"]

_SCOPE = "flowkit"
_NS_PER_MS = 1_000_000
_MOST_STARTING = 100_000
"""The span of a start whose commit fails is never ended. Only so many are kept."""
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 30, 60, 300, 1800, 3600, 21_600, 86_400, 604_800)
"""The histograms' buckets. A step may take a millisecond, and a run a week."""
_NO_TRACING = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_W3C = TraceContextTextMapPropagator()


class _Entered(NamedTuple):
    """The span of the code that runs in this context. A wait that the code awaits inherits it."""

    run: str
    address: str
    span: Span
    start_time: int


class OpenTelemetry(Instrumentation):
    """Give it to `Engine(observers=[...])`. With no providers it uses the global ones."""

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, meter_provider: MeterProvider | None = None
    ) -> None:
        self._provider = tracer_provider
        self._tracer = trace.get_tracer(_SCOPE, tracer_provider=tracer_provider)
        self._meter = meter = metrics.get_meter(_SCOPE, meter_provider=meter_provider)
        self._starting: dict[str, tuple[Span, int]] = {}
        self._entered: ContextVar[_Entered | None] = ContextVar("flowkit_span", default=None)
        self._started = meter.create_counter("flowkit.runs.started", "{run}", "Runs that were admitted")
        self._stuck = meter.create_counter("flowkit.runs.stuck", "{run}", "Times that a run needed a repair")
        self._runs = meter.create_histogram(
            "flowkit.run.duration", "s", "From a run's start to its end",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )  # fmt: skip
        self._attempts = meter.create_histogram(
            "flowkit.attempt.duration", "s", "From an attempt's start to its outcome",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )  # fmt: skip

    def export_stats(self, engine: Engine) -> None:
        """Export `engine.stats()` as gauges. They are of the whole journal, so one process is enough."""
        for name, (unit, description, read) in _GAUGES.items():
            self._meter.create_observable_gauge(name, [_gauge(engine, read)], unit, description)

    # Runs

    def save_context(self, run: str, flow: str) -> Mapping[str, str]:
        """Open the run's first span, and return its W3C trace context."""
        attributes = {"flowkit.run.id": run, "flowkit.flow": flow}
        span = self._tracer.start_span(f"start {flow}", kind=SpanKind.PRODUCER, attributes=attributes)
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        if span.is_recording():
            if len(self._starting) >= _MOST_STARTING:
                self._starting.pop(next(iter(self._starting.copy())), None)
            self._starting[headers["traceparent"]] = span, time.time_ns()
        return headers

    def restore_context(self, run: RunReport) -> None:
        """Make the run's first span the parent of its steps' spans."""
        context.attach(trace.set_span_in_context(self._first_span(run)))

    def run_started(self, run: RunReport) -> None:
        """End the run's first span, now that the run exists."""
        self._started.add(1, {"flowkit.flow": run.flow})
        if starting := self._starting.pop(run.headers.get("traceparent", ""), None):
            starting[0].end(starting[1])

    def run_stuck(self, run: RunReport) -> None:
        """Mark the trace, since the run's own span may be long in coming."""
        self._stuck.add(1, {"flowkit.flow": run.flow, "flowkit.reason": run.reason})
        self._span_of_run(f"stuck {run.flow}", run, run.at)

    def run_ended(self, run: RunReport) -> None:
        """Make the span that covers the whole run."""
        attributes = {"flowkit.flow": run.flow, "flowkit.status": run.status.value}
        self._runs.record(max(0, run.at - run.started_at) / 1000, attributes | _error_type(run.error))
        self._span_of_run(f"run {run.flow}", run, run.started_at)

    # Attempts

    def enter_attempt(self, attempt: AttemptReport) -> None:
        """Open the attempt's span, as the parent of those that its code opens."""
        span = self._span_of_attempt(attempt, start_time := time.time_ns())
        self._entered.set(_Entered(attempt.run, attempt.address, span, start_time))
        context.attach(trace.set_span_in_context(span))

    def attempt_interrupted(self, attempt: AttemptReport) -> None:
        """End the attempt's span. If its code is resumed, that has a span of its own."""
        self._end_span(attempt)

    def attempt_ended(self, attempt: AttemptReport) -> None:
        """End the attempt's span, or make one for a step that ran no code."""
        is_timed = attempt.seconds and not attempt.resumed
        seconds = attempt.seconds if is_timed else max(0, (attempt.ended_at or 0) - attempt.started_at) / 1000
        attributes = {
            "flowkit.flow": attempt.flow,
            "flowkit.action": attempt.action,
            "flowkit.status": attempt.status,
        }
        self._attempts.record(seconds, attributes | _error_type(attempt.error))
        self._end_span(attempt)

    def _end_span(self, attempt: AttemptReport) -> None:
        entered = self._entered.get()
        if entered and (entered.run, entered.address) == (attempt.run, attempt.address):
            span, end_time = entered.span, entered.start_time + round(attempt.seconds * 1e9)
        else:
            span = self._span_of_attempt(attempt, attempt.started_at * _NS_PER_MS)
            end_time = max(attempt.started_at, attempt.ended_at or 0) * _NS_PER_MS
        span.set_attributes({"flowkit.status": attempt.status, "flowkit.cached": attempt.cached})
        _record_error(span, attempt.error, end_time)
        span.end(end_time)

    def _span_of_attempt(self, attempt: AttemptReport, start_time: int) -> Span:
        return self._tracer.start_span(
            f"{'resume' if attempt.resumed else 'step'} {attempt.action}",
            start_time=start_time,
            attributes={
                "flowkit.run.id": attempt.run,
                "flowkit.flow": attempt.flow,
                "flowkit.action": attempt.action,
                "flowkit.step.address": attempt.address,
                "flowkit.attempt": attempt.number,
            },
        )

    def _span_of_run(self, name: str, run: RunReport, since: int) -> None:
        attributes = {"flowkit.run.id": run.id, "flowkit.flow": run.flow, "flowkit.status": run.status.value}
        parent = trace.set_span_in_context(self._first_span(run))
        span = self._tracer.start_span(name, parent, attributes=attributes, start_time=since * _NS_PER_MS)
        end_time = max(since, run.at) * _NS_PER_MS
        _record_error(span, run.error, end_time)
        if run.reason:
            span.set_attribute("flowkit.reason", run.reason)
            span.set_status(StatusCode.ERROR, run.detail)
        span.end(end_time)

    def _first_span(self, run: RunReport) -> Span:
        """A run that was started with no tracing gets ids, and a sampling, that every worker agrees on."""
        stored = trace.get_current_span(_W3C.extract(run.headers))
        provider = self._provider or trace.get_tracer_provider()
        if stored.get_span_context().is_valid or isinstance(provider, _NO_TRACING):
            return stored
        digest = blake2b(f"{run.started_at} {run.id}".encode(), digest_size=24).digest()
        trace_id, span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:])
        sampler = getattr(provider, "sampler", None)
        sampling = sampler and sampler.should_sample(context.Context(), trace_id, f"start {run.flow}")
        flags = TraceFlags.DEFAULT if sampling and not sampling.decision.is_sampled() else TraceFlags.SAMPLED
        return NonRecordingSpan(SpanContext(trace_id, span_id, is_remote=True, trace_flags=TraceFlags(flags)))


class ReplaySafeTracerProvider(trace.TracerProvider):
    """Wraps a provider, and leaves out the spans that an action's code opens while it repeats its past."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._provider = provider

    def get_tracer(self, *arguments: Any, **options: Any) -> trace.Tracer:
        """Return the wrapped provider's tracer, made safe for replays."""
        return _ReplaySafeTracer(self._provider.get_tracer(*arguments, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_provider"), name)  # Such as the SDK's `force_flush`.


class _ReplaySafeTracer(trace.Tracer):
    """A span that is left out passes its parent on, so what follows the replay within it is still traced."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def start_span(
        self, name: str, context: context.Context | None = None, *more: Any, **options: Any
    ) -> Span:
        if _is_replaying():
            return NonRecordingSpan(trace.get_current_span(context).get_span_context())
        return self._tracer.start_span(name, context, *more, **options)

    @contextmanager
    def start_as_current_span(  # type: ignore[override]
        self, name: str, context: context.Context | None = None, *more: Any, **options: Any
    ) -> Iterator[Span]:
        opening: Any = (
            trace.use_span(self.start_span(name, context))
            if _is_replaying()
            else self._tracer.start_as_current_span(name, context, *more, **options)
        )
        with opening as span:
            yield span


def _is_replaying() -> bool:
    try:
        return step().replaying
    except PlanError:  # No step is running.
        return False


def _error_type(error: ErrorRecord | None) -> dict[str, str]:
    return {"error.type": error.name} if error else {}


def _record_error(span: Span, error: ErrorRecord | None, at: int) -> None:
    """The record is used, and never the exception itself, because the record's secrets are masked."""
    if error is not None:
        facts = {
            "exception.type": error.name,
            "exception.message": error.message,
            "exception.stacktrace": error.traceback,
        }
        span.add_event("exception", facts, at)
        span.set_attributes(_error_type(error))
        span.set_status(StatusCode.ERROR, str(error))


_Reading = Callable[[Stats], list[Observation]]

_GAUGES: dict[str, tuple[str, str, _Reading]] = {
    "flowkit.runs": (
        "{run}",
        "The runs that the journal holds",
        lambda stats: [
            Observation(count, {"flowkit.status": each.value}) for each, count in stats.runs.items()
        ],
    ),
    "flowkit.pending.age": (
        "s",
        "How long the oldest pending run has waited for a worker",
        lambda stats: [
            Observation(max(0, stats.at - run.updated_at) / 1000 if (run := stats.oldest_pending) else 0)
        ],
    ),
    "flowkit.slots.waiting": (
        "{step}",
        "The steps or runs in line for a limit's slots, under any key",
        lambda stats: [
            Observation(sum(line.waiting for line in lines), {"flowkit.limit": limit})
            for limit, lines in groupby(stats.lines, key=lambda line: line.limit)
        ],
    ),
    "flowkit.workers": ("{worker}", "The live workers", lambda stats: [Observation(len(stats.workers))]),
}


def _gauge(engine: Engine, read: _Reading) -> Callable[[CallbackOptions], list[Observation]]:
    def observe(_: CallbackOptions) -> list[Observation]:
        with suppress(Closed):  # The last collection often comes after the engine has closed.
            return read(engine.stats())
        return []

    return observe
