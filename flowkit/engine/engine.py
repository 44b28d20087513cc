"""The engine, as its users see it."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.action import Implementation
from flowkit.definition.declaration import (
    Declaration,
    checked_capabilities,
)
from flowkit.definition.nodes import Node
from flowkit.definition.variables import Incidental, Propagation
from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.handle import Handle
from flowkit.engine.notices import Notices
from flowkit.engine.observing.observer import Observer
from flowkit.engine.observing.observers import Observers
from flowkit.engine.plans import root_call
from flowkit.engine.registry import Registry, refuse_namesakes
from flowkit.engine.requests import request_for, with_ids
from flowkit.engine.schedule_handle import ScheduleHandle
from flowkit.engine.selection import Selection
from flowkit.engine.settings import Settings
from flowkit.engine.worker.schedules import Schedule
from flowkit.engine.worker.triggers import Trigger
from flowkit.errors import AnswerSentBack, DeclarationError
from flowkit.runs import inbox, questions, schedules
from flowkit.runs.admission import Request, id_for_key
from flowkit.runs.backfills import Backfill, backfill
from flowkit.runs.filters import Filters, filter_of
from flowkit.runs.lookup import existing, existing_or_queued
from flowkit.runs.questions import Question
from flowkit.runs.schedules import ScheduleView
from flowkit.runs.stats import Stats, stats_of
from flowkit.values.details import details_of, details_of_answer
from flowkit.values.numbers import MAX_SAFE_INTEGER, checked_count
from flowkit.waits.queue import QueueWorker
from journal import Clock, Duration, Journal, Location, WriteTransaction
from journal.common.durations import checked_milliseconds, seconds
from journal.common.terminal import one_line
from journal.common.times import Moment
from projections.flows import EVENTS, PROJECTION, Run, search
from projections.flows.events import MessageSent, Missed, Overlap, Signalled

if TYPE_CHECKING:
    from flowkit.fault import FaultTable
    from flowkit.workspace import CacheEnvironment, Workspace

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LISTEN_SECONDS = 0.1


class Engine:
    """Runs flows on a journal. Use it as `with Engine(...)`, or as `async with` to share the caller's loop.

    While it is open it is a worker for the `flows` that it was given, those that it has run, and all
    that they reach. Closing it releases their runs, and never cancels them.

    Args:
        journal: A location, or an open journal, which is then left open.
        flows: Flows and actions whose unfinished runs to pick up.
        implementations: Code for actions, from `action.implement(fn)`.
        triggers: Other things that start runs.
        worker: If false, it only starts, reads and answers.
        pools: The pools that it serves, beside what names no pool. A dict says how many runs of each at once.
        resources: Live objects, such as clients, for `step().resource(Type)`.
        propagate: Context variables to store with each run, and to give back on any worker.
        observers: They hear of the runs and attempts that this engine commits.
        capabilities: The most that any step's guarded services allow.
        workspace: The folder that `files=` and compensable steps work in.
        cache_environment: All else that cached results depend on.
        faults: The kinds of fault of other people's exception classes.
        ids: What a run with no id and no key gets: a `fresh` id, or one `derived` from its input.
        on_plan_change: `adopt` goes on under changed code whenever that loses no step.
        threads: How many synchronous actions may work at once.
        processes: How many actions with `process=True` may. The default is the number of cores.
        max_runs: How many runs it drives at once. Parked runs do not count.
        warm_runs: How many parked runs stay in memory, to go on without a replay. With 0, none does.
        warm_for: For how long one stays.
        max_crashes: A run that has lost this many workers with no step settled between is left to a person.
        lease: How long after its last heartbeat a worker that cannot be proved dead loses its runs.
        park_after: A backoff, or a sleep in an action's code, parks its run only if it is longer.
        grace: How long closing waits for irreversible steps and for observers, and `serve` for all steps.
    """

    # `TestEngine` has its own of these.
    registry_class = Registry
    worker_class = EmbeddedWorker
    says_what_runs_wait_for = True

    def __init__(
        self,
        journal: Location | Journal,
        *,
        flows: Iterable[Declaration[..., Any]] = (),
        implementations: Iterable[Implementation] = (),
        triggers: Iterable[Trigger] = (),
        worker: bool = True,
        pools: Iterable[str] | Mapping[str, int | None] = (),
        resources: Sequence[object] = (),
        propagate: Iterable[ContextVar[Any] | Incidental] = (),
        observers: Iterable[Observer] = (),
        capabilities: Sequence[str] | None = None,
        workspace: "Workspace | str | os.PathLike[str] | None" = None,
        cache_environment: "CacheEnvironment | None" = None,
        faults: "FaultTable | None" = None,
        ids: Literal["fresh", "derived"] = "fresh",
        on_plan_change: Literal["decline", "adopt"] = "decline",
        threads: int = 32,
        processes: int | None = None,
        max_runs: int = 1000,
        warm_runs: int = 500,
        warm_for: Duration = 600,
        max_crashes: int = 10,
        lease: Duration = 30,
        park_after: Duration = 60,
        grace: Duration = 30,
        clock: Clock | None = None,
    ) -> None:
        if ids not in ("fresh", "derived") or on_plan_change not in ("decline", "adopt"):
            raise ValueError("ids is 'fresh' or 'derived', and on_plan_change is 'decline' or 'adopt'")
        if isinstance(journal, Journal) and clock not in (None, journal.clock):
            raise ValueError("an open journal has its own clock: give the clock to the Journal")
        implementations = _listed(
            implementations,
            Implementation,
            "implementations= takes a flat list of what `action.implement(fn)` gives",
        )
        given = pools.items() if isinstance(pools, Mapping) else ()
        limits = {pool: most for pool, most in given if most is not None}
        limits |= {
            each.action.pool: each.concurrency for each in implementations if isinstance(each, QueueWorker)
        }
        variables = Propagation(
            _listed(propagate, ContextVar | Incidental, "propagate= takes a list of ContextVars")
        )
        observers = _listed(
            observers, Observer, "observers= takes a list of instances of Observer's subclasses"
        )
        self._settings = Settings(
            is_worker=worker,
            ids=ids,
            pools=frozenset(("", *limits, *([pools] if isinstance(pools, str) else pools))),
            pool_limits={
                pool: checked_count(most, f"the limit of the pool {pool!r}") for pool, most in limits.items()
            },
            threads=checked_count(threads, "threads"),
            processes=None if processes is None else checked_count(processes, "processes"),
            max_runs=checked_count(max_runs, "max_runs"),
            warm_runs=checked_count(warm_runs, "warm_runs", zero=True),
            warm_for=checked_milliseconds(warm_for, "warm_for"),
            max_crashes=checked_count(max_crashes, "max_crashes"),
            lease=checked_milliseconds(lease, "lease"),
            park_after=checked_milliseconds(park_after, "park_after", zero=True),
            grace=checked_milliseconds(grace, "grace", zero=True),
            on_plan_change=on_plan_change,
            ceiling=Ceiling().narrow(checked_capabilities(capabilities, "the engine")),
            resources=tuple(resources),
            observers=Observers(observers, variables),
            faults=faults,
            workspace=_workspace_at(workspace),
            cache_environment=cache_environment,
        )
        self.registry = self.registry_class(implementations, variables)
        flows = _listed(
            flows, Declaration, "flows= takes a list of flows and actions, decorated and not called"
        )
        refuse_namesakes(flows)
        self.registry.learn(flows)
        self._owns_journal = not isinstance(journal, Journal)
        self.journal = journal if isinstance(journal, Journal) else Journal(journal, clock=clock)
        self.embedded = self.worker_class(self.journal, self.registry, self._settings)
        self._notices = Notices(self.embedded, is_wanted=self.says_what_runs_wait_for)
        try:
            self.journal.attach(projections=[PROJECTION], events=EVENTS)
            for trigger in triggers:
                self.add_trigger(trigger)
        except BaseException:
            self._close_journal()
            raise

    # Starting runs

    def run(
        self,
        node: Node[T],
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> T:
        """Run a call of a flow or an action, and return its result.

        The same `id` is the same run: one that has ended runs nothing, and one that has not goes on.
        Without an id, the flow's `idempotency_key` gives one, or else the engine's `ids`.
        `deadline` bounds a new run as its flow's own does, and the shorter of the two holds.
        `labels` are for finding it again, and its children inherit them.
        A new run with a higher `priority` goes first in every line, and so do its steps and its children.
        If standard error is a terminal, it says there what the run waits for, and how to answer.
        """
        request = self._request(node, id, deadline, labels, priority, is_awaited=True)
        with self.embedded.waiting_callers.waiting_for(request):
            handle: Handle[T] = self._start(request)[0]
            with self._notices.about(handle.id):
                return handle.result()

    async def arun(
        self,
        node: Node[T],
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> T:
        """Like `run`, without blocking the event loop."""
        request = self._request(node, id, deadline, labels, priority, is_awaited=True)
        with self.embedded.waiting_callers.waiting_for(request):
            handle: Handle[T] = (await self._astart(request))[0]
            with self._notices.about(handle.id):
                return await handle

    def start(
        self,
        node: Node[T],
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> Handle[T]:
        """Start a run, or join the one with this `id`, and return at once. No id means new work."""
        return self._start(self._request(node, id, deadline, labels, priority, is_awaited=False))[0]

    async def astart(
        self,
        node: Node[T],
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> Handle[T]:
        """Like `start`, without blocking the event loop."""
        return (await self._astart(self._request(node, id, deadline, labels, priority, is_awaited=False)))[0]

    def start_many(
        self,
        nodes: Iterable[Node[T]],
        *,
        ids: Iterable[str] | None = None,
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> list[Handle[T]]:
        """Like `start` for each call, in one commit. If any is refused, none is started.

        `ids` has one for each call, and makes it safe to repeat. The other options hold for all.
        """
        return self._start(*self._requests(nodes, ids, deadline, labels, priority))

    async def astart_many(
        self,
        nodes: Iterable[Node[T]],
        *,
        ids: Iterable[str] | None = None,
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> list[Handle[T]]:
        """Like `start_many`, on the caller's loop."""
        return await self._astart(*self._requests(nodes, ids, deadline, labels, priority))

    def ensure(
        self, node: Node[T], *, key: str, labels: Mapping[str, str] | None = None, priority: int | None = None
    ) -> Handle[T]:
        """Start or join the one run of this flow that has `key`."""
        return self.start(node, id=id_for_key(root_call(node).name, key), labels=labels, priority=priority)

    async def aensure(
        self, node: Node[T], *, key: str, labels: Mapping[str, str] | None = None, priority: int | None = None
    ) -> Handle[T]:
        """Like `ensure`, without blocking the event loop."""
        return await self.astart(
            node, id=id_for_key(root_call(node).name, key), labels=labels, priority=priority
        )

    def schedule(
        self,
        name: str,
        node: Node[Any] | Callable[[datetime], Node[Any]],
        *,
        cron: str,
        tz: str = "UTC",
        missed: Missed = "latest",
        overlap: Overlap = "allow",
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> ScheduleHandle:
        """Start a run at each time of a cron expression, once, however many workers have the schedule.

        `node` may be a function of that time. `missed` says which of the times that passed while no
        worker had the schedule get a run, and `overlap` what a time does while an earlier run is open.
        Each run gets the `labels` and the `priority`, also those of a trigger or a backfill.
        Giving a name again replaces this engine's schedule of that name.
        """
        schedule = Schedule(name, node, cron, tz, missed, overlap, labels, priority)
        self._require_worker("fires schedules and triggers")
        self._write(schedule.declare)
        self.registry.learn([schedule.flow])
        self.embedded.add_schedule(schedule)
        return ScheduleHandle(self.embedded, name)

    async def aschedule(
        self,
        name: str,
        node: Node[Any] | Callable[[datetime], Node[Any]],
        *,
        cron: str,
        tz: str = "UTC",
        missed: Missed = "latest",
        overlap: Overlap = "allow",
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> ScheduleHandle:
        """Like `schedule`, without blocking the event loop."""
        schedule = partial(self.schedule, name, node, cron=cron, tz=tz, missed=missed, overlap=overlap)
        return await asyncio.to_thread(schedule, labels=labels, priority=priority)

    def schedules(self) -> list[ScheduleView]:
        """Return every schedule that the journal knows, by name, whether or not this engine has it."""
        with self.journal.read() as tx:
            return schedules.listed(tx)

    def schedule_handle(self, name: str) -> ScheduleHandle:
        """Return a handle on an existing schedule, to pause, resume or trigger it."""
        with self.journal.read() as tx:
            return ScheduleHandle(self.embedded, schedules.existing(tx, name).name)

    def backfill(
        self, name: str, start: Moment, end: Moment, *, concurrency: int = 1, dry_run: bool = False
    ) -> Backfill:
        """Give a run to each past time of a schedule from `start` through `end`, unless it has had one.

        This only queues them. Workers that have the schedule start them in order, `concurrency` at a time.
        A date is a whole day, and whatever has no zone is in the schedule's.
        """
        return backfill(self.journal, name, start, end, concurrency=concurrency, dry_run=dry_run)

    async def abackfill(
        self, name: str, start: Moment, end: Moment, *, concurrency: int = 1, dry_run: bool = False
    ) -> Backfill:
        """Like `backfill`, without blocking the event loop."""
        return await asyncio.to_thread(
            self.backfill, name, start, end, concurrency=concurrency, dry_run=dry_run
        )

    def add_trigger(self, trigger: Trigger) -> None:
        """Let a trigger start runs, from now until the engine closes."""
        self._require_worker("fires schedules and triggers")
        trigger.prepare(self.journal)
        self.registry.learn(trigger.flows)
        self.embedded.triggers.append(trigger)
        self.embedded.look_again()

    async def aadd_trigger(self, trigger: Trigger) -> None:
        """Like `add_trigger`, without blocking the event loop."""
        await asyncio.to_thread(self.add_trigger, trigger)

    # Looking at runs

    def handle(self, id: str) -> Handle[Any]:
        """Return a handle on an existing run. One that a schedule has only queued can be waited for."""
        with self.journal.read() as tx:
            existing_or_queued(tx, id)
        return Handle(self.embedded, id)

    def runs(
        self, *, before: Run | str | None = None, limit: int | None = None, **filters: Unpack[Filters]
    ) -> list[Run]:
        """Return the runs that pass the filters of `select`, newest first, without their payloads.

        It gives them all, or `limit` of them. For the next page, give the last, or its id, as `before`.
        """
        with self.journal.read() as tx:
            before = existing(tx, before) if isinstance(before, str) else before
            return search.page(
                tx,
                filter_of(tx.now, **filters),
                before=search.place_of(before) if before else None,
                limit=None if limit is None else checked_count(limit, "limit"),
            )

    def select(self, **filters: Unpack[Filters]) -> Selection:
        """Return the runs that pass every filter, to go through, count, mend or erase.

        They are of a `flow`, have a `status` or one of several, have all these `labels`, have an `id` or an
        `id_prefix`, and started at or after `since`, and before `until`.
        """
        wanted = filter_of(int(self.journal.clock.now()), **filters)
        return Selection(self.journal, wanted, self._settings.workspace, self._settings.observers)

    def stats(self) -> Stats:
        """Return the runs by status, the oldest pending one, the lines for slots and the live workers."""
        return stats_of(self.journal)

    def questions(
        self, *, run: str | None = None, after: Question | None = None, limit: int | None = None
    ) -> list[Question]:
        """Return open questions, oldest first: all, or those of a run and its descendants."""
        most = MAX_SAFE_INTEGER if limit is None else checked_count(limit, "limit")
        with self.journal.read() as tx:
            return questions.listed(tx, run=run, after=after.place if after else 0, limit=most)

    def question(self, token: str) -> Question:
        """Return the open question that a token addresses."""
        with self.journal.read() as tx:
            return questions.describe(tx, questions.find_open(tx, token))

    # Answers, signals and messages

    def answer(self, token: str, value: object, *, by: str = "") -> None:
        """Answer a question. One that does not fit uses up an attempt, and raises `AnswerSentBack`."""
        if sent_back := self._write(_answering(token, value, by)):
            raise sent_back

    async def aanswer(self, token: str, value: object, *, by: str = "") -> None:
        """Like `answer`, without blocking the event loop."""
        if sent_back := await self.journal.awrite(_answering(token, value, by)):
            raise sent_back

    def signal(self, id: str, name: str, value: object = None) -> bool:
        """Complete a run's `wait_for(name)`, reached or not. The first wins: a later one returns false."""
        return self._write(partial(inbox.signal, run=id, signalled=_signalled(name, value)))

    async def asignal(self, id: str, name: str, value: object = None) -> bool:
        """Like `signal`, without blocking the event loop."""
        return await self.journal.awrite(partial(inbox.signal, run=id, signalled=_signalled(name, value)))

    def send(self, id: str, name: str, value: object, *, key: str | None = None) -> bool:
        """Queue a message for a run's `receive(name)`. One whose `key` was sent before returns false."""
        return self._write(partial(inbox.send, run=id, message=_message(name, value, key)))

    async def asend(self, id: str, name: str, value: object, *, key: str | None = None) -> bool:
        """Like `send`, without blocking the event loop."""
        return await self.journal.awrite(partial(inbox.send, run=id, message=_message(name, value, key)))

    # Its life

    def serve(self) -> None:
        """Work until SIGTERM or Ctrl-C, then let steps in flight finish, and close."""
        self._require_worker("runs anything")
        heard: list[int] = []

        def hear(number: int, _: object) -> None:
            self.embedded.on_stop_signal()
            heard.append(number)

        before = {each: signal.signal(each, hear) for each in _STOP_SIGNALS}
        try:
            self.embedded.open(None)
            # A signal that the system gives to another thread would never end a wait without a timeout.
            while not heard:
                self.embedded.worker.check_serving()
                time.sleep(_LISTEN_SECONDS)
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)
        self.close(drain=self._settings.grace / 1000)

    async def aserve(self) -> None:
        """Like `serve`, on the caller's loop."""
        self._require_worker("runs anything")
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        self.embedded.open(loop)
        self.embedded.worker.services.serving.add_done_callback(lambda _: loop.call_soon_threadsafe(stop.set))

        def hear() -> None:
            self.embedded.on_stop_signal()
            stop.set()

        for each in _STOP_SIGNALS:
            loop.add_signal_handler(each, hear)
        try:
            await stop.wait()
            self.embedded.worker.check_serving()
        finally:
            for each in _STOP_SIGNALS:
                loop.remove_signal_handler(each)
        await self.aclose(drain=self._settings.grace / 1000)

    def close(self, *, drain: Duration = 0) -> None:
        """Release every run. Async steps are interrupted after `drain`, and threads are waited for."""
        self.embedded.close(seconds(drain))
        self._close_journal()

    async def aclose(self, *, drain: Duration = 0) -> None:
        """Like `close`, without blocking the event loop."""
        await self.embedded.aclose(seconds(drain))
        self._close_journal()

    def __enter__(self) -> Self:
        if self._settings.is_worker:
            self.embedded.open(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self.embedded.open(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _request(
        self,
        node: Node[Any],
        id: str | None,
        deadline: Duration | None,
        labels: Mapping[str, str] | None,
        priority: int | None,
        *,
        is_awaited: bool,
    ) -> Request:
        return request_for(
            node, self.registry, self._settings, id, deadline, labels, priority, is_awaited=is_awaited
        )

    def _requests(
        self,
        nodes: Iterable[Node[Any]],
        ids: Iterable[str] | None,
        deadline: Duration | None,
        labels: Mapping[str, str] | None,
        priority: int | None,
    ) -> list[Request]:
        return [
            self._request(node, id, deadline, labels, priority, is_awaited=False)
            for node, id in with_ids(nodes, ids)
        ]

    def _start(self, *requests: Request) -> list[Handle[Any]]:
        self.registry.learn({request.target: None for request in requests})
        return [Handle(self.embedded, id) for id in self.embedded.call(self.embedded.start, requests)]

    async def _astart(self, *requests: Request) -> list[Handle[Any]]:
        self.registry.learn({request.target: None for request in requests})
        return [Handle(self.embedded, id) for id in await self.embedded.acall(self.embedded.start, requests)]

    def _write(self, work: Callable[[WriteTransaction], T]) -> T:
        with self.journal.write() as tx:
            return work(tx)

    def _require_worker(self, what: str) -> None:
        if not self._settings.is_worker:
            raise DeclarationError(f"only a worker {what}: drop worker=False")

    def _close_journal(self) -> None:
        if self._owns_journal:
            self.journal.close()


def _listed(given: Iterable[T], kind: type | UnionType, rule: str) -> list[T]:
    if not isinstance(given, Iterable):
        raise DeclarationError(f"{rule}: write [...] around {given!r}")
    members = list(given)
    for member in members:
        if not isinstance(member, kind):
            raise DeclarationError(f"{rule}, not {one_line(repr(member), 200)}")
    return members


def _workspace_at(workspace: "Workspace | str | os.PathLike[str] | None") -> "Workspace | None":
    if isinstance(workspace, str | os.PathLike):
        from flowkit.workspace import Workspace  # Most programs never pay for it.

        return Workspace(workspace)
    return workspace


def _answering(token: str, value: object, by: str) -> Callable[[WriteTransaction], AnswerSentBack | None]:
    plain, details = questions.plain_answer(value), details_of_answer(value)
    return lambda tx: questions.answer(tx, questions.find_open(tx, token), plain, by=by, details=details)


def _signalled(name: str, value: object) -> Signalled:
    return Signalled(name, inbox.stored(value, "the signal's value"), details=details_of(value))


def _message(name: str, value: object, key: str | None) -> MessageSent:
    return MessageSent(name, inbox.stored(value, "the message"), key, details_of(value))
