"""Work that runs somewhere else and outlives every worker: start it, probe it, collect it.

A job is a run whose rounds each do one thing: start a generation, or probe it once. Every round that
holds a handle arms the provider's `cancel` as its undo. So however the run ends short of success,
whether it is cancelled, times out, or loses its last generation, the work outside is stopped. A start
that was cut short has left no handle, so its undo starts the same key again to find one.
"""

import math
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec

from flowkit.definition.action import Action, Implementation, is_async
from flowkit.definition.built_in import wait_action
from flowkit.definition.combinators import done, fail, race
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow, call_with_rounds
from flowkit.definition.nodes import Node
from flowkit.definition.raises import Raises
from flowkit.definition.runtime import step
from flowkit.errors import ExternalJobLost, ExternalJobTimedOut, FlowError
from flowkit.retry import RetryPolicy
from flowkit.runs.lookup import existing
from flowkit.values.numbers import is_count
from flowkit.waits.time import sleep
from journal import Duration
from journal.common.durations import checked_milliseconds
from projections.flows import History

__all__ = ["Again", "Exited", "ExternalJob", "Lost", "Running"]

T = TypeVar("T")
U = TypeVar("U")


class Running(msgspec.Struct, frozen=True, tag="running"):
    """The job is still at work."""


class Exited(msgspec.Struct, frozen=True, tag="exited"):
    """The job has ended, well or not."""

    exit_code: int


class Lost(msgspec.Struct, frozen=True, tag="lost"):
    """The job is gone, and left no result."""


class Again(FlowError):
    """Raise this in `collect` to have the job replaced, as if it had been lost."""

    code = "external_job_again"
    fault = "dependency"


class _Progress(msgspec.Struct, frozen=True):
    job: str
    deadline: int
    generation: int = 1
    probe: int = 1

    @property
    def key(self) -> str:
        return f"{self.job}#g{self.generation}"


class ExternalJob(Flow[[T], U]):
    """A flow that runs a kind of job. Its provider's four functions come from `implement`.

    The first probe is made at once. The wait between probes doubles from `probe_every` to `probe_max`.
    `timeout` covers all generations, of which `restarts` may follow the first. `raises` declares the
    provider's errors.
    """

    is_undone_with_parent = False  # Its undo only stops a job that is still running.

    def __init__(
        self,
        name: str,
        *,
        payload: type[T],
        handle: Any,
        success: type[U],
        probe_every: Duration,
        probe_max: Duration,
        timeout: Duration,
        restarts: int = 0,
        retry: RetryPolicy | None = None,
        raises: Raises | None = None,
    ) -> None:
        self._every = checked_milliseconds(probe_every, "probe_every")
        self._longest = checked_milliseconds(probe_max, "probe_max")
        self._timeout = checked_milliseconds(timeout, "timeout")
        if self._longest < self._every:
            raise ValueError(f"probe_max must be at least probe_every ({probe_every}), not {probe_max}")
        if restarts != 0 and not is_count(restarts):
            raise ValueError(f"restarts must be a whole number from 0, not {restarts!r}")
        self._restarts = restarts
        shared: Any = {} if retry is None else {"retry": retry}

        def effect(operation: str, fields: dict[str, Any], result: Any) -> Action[..., Any]:
            key = partial(_key_of, operation, list(fields).index("key"))
            options: Any = {"tier": "irreversible", "idempotency_key": key, **shared}
            return Action.declare(f"{name}/{operation}", payload=fields, success=result, **options)

        probed = {"handle": handle, "key": str}
        self._start = effect("start", {"payload": payload, "key": str}, handle)
        self._status = Action.declare(
            f"{name}/status", payload=probed, success=Running | Exited | Lost, **shared
        )
        self._collect = effect("collect", {**probed, "exited": Exited}, success)
        self._cancel = effect("cancel", probed, None)
        carried = {"payload": payload, "progress": _Progress}
        declared: Any = {"raises": raises}
        super().__init__(Contract.of_fields(name, {"payload": payload}, success), self._begin, **declared)
        self._launching = _JobFlow(self, Contract.of_fields(f"{name}/launch", carried, success), self._launch)
        self._cleanup = _JobFlow(self, Contract.of_fields(f"{name}/recall", carried, None), self._clean_up)
        self._probing = _JobFlow(
            self, Contract.of_fields(f"{name}/probe", {**carried, "handle": handle}, success), self._probe
        )

    def __call__(self, payload: T) -> Node[U]:
        """Run a job, as a child with an id of its own, and give what `collect` returns."""
        return call_with_rounds(self, (payload,), {})

    def reaches(self) -> Iterator[Declaration[..., Any]]:
        """Yield the provider's actions and the flows of the later rounds."""
        yield from (value for value in vars(self).values() if isinstance(value, Declaration))

    def implement(
        self,
        *,
        start: Callable[[T, str], Any],
        status: Callable[[Any, str], Any],
        collect: Callable[[Any, str, Exited], Any],
        cancel: Callable[[Any, str], Any],
    ) -> list[Implementation]:
        """Attach a provider, for `Engine(implementations=...)`. Each function gets the generation's key.

        `start(payload, key)` creates the job or finds the one with that key, and returns its handle.
        `status(handle, key)` only looks. `collect(handle, key, exited)` and `cancel(handle, key)` must
        be safe to repeat.
        """
        probe = status if is_async(status) else partial(_in_thread, status)
        pairs = (
            (self._start, start),
            (self._status, probe),
            (self._collect, collect),
            (self._cancel, cancel),
        )
        return [action.implement(function) for action, function in pairs]

    def _begin(self, payload: T) -> Node[U]:
        return self._launching.to(payload, wait_action("begin", _begin, _Progress)(self._timeout).output)

    def _launch(self, payload: T, progress: _Progress) -> Node[U]:
        in_time = _in_time(progress).undo(self._cleanup(payload, progress))
        started = in_time.then(self._start(payload, progress.key))
        held = started.undo(lambda handle: self._cancel(handle, progress.key))
        return self._probing.to(payload, progress, held.output)

    def _clean_up(self, payload: T, progress: _Progress) -> Node[None]:
        """If a start was cut short, start the same key again to learn its handle, and cancel that."""
        cancelled = self._cancel(self._start(payload, progress.key).output, progress.key)
        cut_short = wait_action("cut_short", _was_cut_short, bool)(self._start.name)
        return cut_short.branch(bool, then=cancelled, otherwise=done(None))

    def _probe(self, payload: T, progress: _Progress, handle: Any) -> Node[U]:
        key = progress.key
        held = done(handle).undo(self._cancel(handle, key))
        status = race(self._status(handle, key), _deadline_of(progress))
        seen = held.then(_in_time(progress)).then(status).then(_in_time(progress)).then(done(status.output))

        def replaced() -> Node[U]:
            if progress.generation > self._restarts:
                return fail(ExternalJobLost(key, f"the job {key} was lost, and no restart is left"))
            following = _Progress(progress.job, progress.deadline, progress.generation + 1)
            return (
                self._cancel(handle, key)
                .then(self._pause(progress))
                .then(self._launching.to(payload, following))
            )

        again = self._probing.to(payload, msgspec.structs.replace(progress, probe=progress.probe + 1), handle)
        ended = seen.branch(
            _has_exited,
            then=self._collect(handle, key, seen.output).catch(Again, replaced()),
            otherwise=replaced(),
        )
        return seen.branch(_is_running, then=self._pause(progress).then(again), otherwise=ended)

    def _pause(self, progress: _Progress) -> Node[None]:
        delay = min(self._longest, math.ldexp(self._every, min(progress.probe - 1, 64)))
        return race(sleep(delay / 1000), _deadline_of(progress))


class _JobFlow(Flow[..., Any]):
    """A later round of a job. A worker that knows one knows them all."""

    def __init__(
        self, job: ExternalJob[Any, Any], contract: Contract, body: Callable[..., Node[Any]]
    ) -> None:
        super().__init__(contract, body)
        self._job = job

    def reaches(self) -> Iterator[Declaration[..., Any]]:
        yield self._job


# The names of these two functions, and of `_Progress`, are part of stored keys.
def _is_running(status: object) -> bool:
    return isinstance(status, Running)


def _has_exited(status: object) -> bool:
    return isinstance(status, Exited)


def _key_of(operation: str, place: int, *arguments: Any) -> str:
    return f"{arguments[place]}/{operation}"


async def _in_thread(function: Callable[..., Any], *arguments: object) -> Any:
    # A thread of the engine's would be waited for, and a probe that hangs must not delay the timeout.
    import asyncio  # It is slow to import, and declaring a job does not need it.

    return await asyncio.to_thread(function, *arguments)


def _deadline_of(progress: _Progress) -> Node[None]:
    return sleep(until=datetime.fromtimestamp(progress.deadline / 1000, UTC))


def _in_time(progress: _Progress) -> Node[None]:
    return wait_action("in_time", _require_time_left)(progress)


def _begin(_: object, timeout: int) -> _Progress:
    return _Progress(step().run_id, step().tx.now + timeout)


def _was_cut_short(_: object, action: str) -> bool:
    history = History.read(step().tx, existing(step().tx, step().run_id))
    return any(record.name == action and record.unsettled for record in history.steps.values())


def _require_time_left(_: object, progress: _Progress) -> None:
    if step().tx.now >= progress.deadline:
        raise ExternalJobTimedOut(progress.key, f"the job {progress.key} had not ended by its deadline")
