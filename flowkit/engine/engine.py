"""The engine, as its users see it."""

import asyncio
import os
import signal
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from msgspec.structs import replace

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.action import Implementation
from flowkit.definition.contract import digest_of
from flowkit.definition.declaration import (
    Declaration,
    checked_capabilities,
)
from flowkit.definition.nodes import Call, Node
from flowkit.definition.runtime import step_in_progress
from flowkit.engine.catalog import Catalog
from flowkit.engine.context import StepContext
from flowkit.engine.handle import Handle
from flowkit.engine.hosting import Host
from flowkit.engine.outcomes import Stop
from flowkit.engine.plans import build, planned
from flowkit.engine.settings import Settings
from flowkit.engine.triggers import Starter, Trigger
from flowkit.engine.worker import Worker
from flowkit.errors import AnswerSentBack, DeclarationError, PlanError, RunPruned
from flowkit.plan.graph import Graph
from flowkit.runs import inbox, questions
from flowkit.runs.admission import Request, admit, checked_id, declared_id, id_for_key
from flowkit.runs.questions import Question
from flowkit.runs.waking import existing
from flowkit.sites import caller_site
from flowkit.values.numbers import checked_count
from flowkit.waits.queue import QueueWorker
from journal import Clock, Duration, Journal, Location, WriteTransaction
from journal.common.durations import checked_milliseconds, seconds
from journal.common.terminal import one_line
from journal.core.group_commit import GroupCommit
from journal.errors import Closed
from projections.flows import EVENTS, PROJECTION, Run, Status, runs
from projections.flows.events import MessageSent, Signalled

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
        capabilities: The most that any step's guarded services allow.
        workspace: The folder that `files=` and compensable steps work in.
        cache_environment: All else that cached results depend on.
        faults: The kinds of fault of other people's exception classes.
        ids: What a run with no id and no key gets: a `fresh` id, or one `derived` from its input.
        on_plan_change: `adopt` goes on under changed code whenever that loses no step.
        threads: How many synchronous actions may work at once.
        max_runs: How many runs it drives at once. Parked runs do not count.
        max_crashes: A run that has lost this many workers with no step settled between is left to a person.
        lease: How long after its last heartbeat a worker that cannot be proved dead loses its runs.
        park_after: A backoff, or a sleep in an action's code, parks its run only if it is longer.
        grace: How long closing waits for irreversible steps, and `serve` for all.
    """

    def __init__(
        self,
        journal: Location | Journal,
        *,
        flows: Iterable[Declaration[..., Any]] = (),
        implementations: Iterable[Implementation] = (),
        triggers: Iterable[Trigger] = (),
        worker: bool = True,
        pools: Iterable[str] | Mapping[str, int] = (),
        resources: Sequence[object] = (),
        capabilities: Sequence[str] | None = None,
        workspace: "Workspace | str | os.PathLike[str] | None" = None,
        cache_environment: "CacheEnvironment | None" = None,
        faults: "FaultTable | None" = None,
        ids: Literal["fresh", "derived"] = "fresh",
        on_plan_change: Literal["decline", "adopt"] = "decline",
        threads: int = 32,
        max_runs: int = 1000,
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
        limits = dict(pools) if isinstance(pools, Mapping) else {}
        limits |= {
            each.action.pool: each.concurrency for each in implementations if isinstance(each, QueueWorker)
        }
        self._settings = Settings(
            works=worker,
            pools=frozenset(("", *limits, *([pools] if isinstance(pools, str) else pools))),
            pool_limits={
                pool: checked_count(most, f"the limit of the pool {pool!r}") for pool, most in limits.items()
            },
            threads=checked_count(threads, "threads"),
            max_runs=checked_count(max_runs, "max_runs"),
            max_crashes=checked_count(max_crashes, "max_crashes"),
            lease=checked_milliseconds(lease, "lease"),
            park_after=_span(park_after, "park_after"),
            grace=_span(grace, "grace"),
            on_plan_change=on_plan_change,
            ceiling=Ceiling().narrow(checked_capabilities(capabilities, "the engine")),
            resources=tuple(resources),
            faults=faults,
            workspace=_workspace_at(workspace),
            cache_environment=cache_environment,
        )
        self._ids = ids
        self._host: Host | None = None
        self._worker: Worker | None = None
        self._opening = threading.Lock()
        self._closed = False
        self._triggers: list[Trigger] = []
        self._catalog = self._new_catalog(implementations)
        self._catalog.learn(
            _listed(flows, Declaration, "flows= takes a list of flows and actions, decorated and not called")
        )
        self._owns_journal = not isinstance(journal, Journal)
        self.journal = journal if isinstance(journal, Journal) else Journal(journal, clock=clock)
        try:
            self.journal.attach(projections=[PROJECTION], events=EVENTS)
            for trigger in triggers:
                self.add_trigger(trigger)
        except BaseException:
            self._close_journal()
            raise

    # Starting runs

    def run(self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None) -> T:
        """Run a call of a flow or an action, and return its result.

        The same `id` is the same run: one that has ended runs nothing, and one that has not goes on.
        Without an id, the flow's `idempotency_key` gives one, or else the engine's `ids`.
        `deadline` bounds a new run as its flow's own does, and the shorter of the two holds.
        """
        handle: Handle[T] = self._start(*self._request(node, id, deadline, keyed=True))
        return handle.result()

    async def arun(self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None) -> T:
        """Like `run`, without blocking the event loop."""
        handle: Handle[T] = await self._astart(*self._request(node, id, deadline, keyed=True))
        return await handle

    def start(self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None) -> Handle[T]:
        """Start a run, or join the one with this `id`, and return at once. No id means new work."""
        return self._start(*self._request(node, id, deadline))

    async def astart(
        self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None
    ) -> Handle[T]:
        """Like `start`, without blocking the event loop."""
        return await self._astart(*self._request(node, id, deadline))

    def ensure(self, node: Node[T], *, key: str) -> Handle[T]:
        """Start or join the one run of this flow that has `key`."""
        return self.start(node, id=id_for_key(_root_call(node).name, key))

    async def aensure(self, node: Node[T], *, key: str) -> Handle[T]:
        """Like `ensure`, without blocking the event loop."""
        return await self.astart(node, id=id_for_key(_root_call(node).name, key))

    def schedule(
        self,
        name: str,
        node: Node[Any] | Callable[[datetime], Node[Any]],
        *,
        cron: str,
        tz: str = "UTC",
        missed: Literal["latest", "all", "skip"] = "latest",
    ) -> None:
        """Start a run at each time of a cron expression, once, however many workers have the schedule.

        `node` may be a function of that time. `missed` says which of the times that passed while no
        worker had the schedule get a run. Giving a name again replaces this engine's schedule of that name.
        """
        from flowkit.engine.schedules import Schedule

        replaced = [each for each in self._triggers if isinstance(each, Schedule) and each.name == name]
        self.add_trigger(Schedule(name, node, cron, tz, missed))
        for each in replaced:
            self._triggers.remove(each)

    async def aschedule(
        self,
        name: str,
        node: Node[Any] | Callable[[datetime], Node[Any]],
        *,
        cron: str,
        tz: str = "UTC",
        missed: Literal["latest", "all", "skip"] = "latest",
    ) -> None:
        """Like `schedule`, without blocking the event loop."""
        await asyncio.to_thread(self.schedule, name, node, cron=cron, tz=tz, missed=missed)

    def add_trigger(self, trigger: Trigger) -> None:
        """Let a trigger start runs, from now until the engine closes."""
        self._require_worker("fires schedules and triggers")
        trigger.prepare(self.journal)
        self._catalog.learn(trigger.flows)
        self._triggers.append(trigger)
        self._look_again()

    async def aadd_trigger(self, trigger: Trigger) -> None:
        """Like `add_trigger`, without blocking the event loop."""
        await asyncio.to_thread(self.add_trigger, trigger)

    # Looking at runs

    def handle(self, id: str) -> Handle[Any]:
        """Return a handle on an existing run."""
        with self.journal.read() as tx:
            return Handle(self, existing(tx, id).id)

    def runs(
        self, *, flow: str | Declaration[..., Any] | None = None, status: Status | str | None = None,
        before: Run | None = None, limit: int = 100,
    ) -> list[Run]:  # fmt: skip
        """Return runs, newest first, without their payloads. For the next page, give the last as `before`."""
        if status not in (None, *Status):
            raise ValueError(f"status is one of {', '.join(Status)}, not {status!r}")
        name = flow.name if isinstance(flow, Declaration) else flow
        with self.journal.read() as tx:
            return runs.page(
                tx,
                flow=name,
                status=status,
                before=before.position if before else None,
                limit=checked_count(limit, "limit"),
            )

    def questions(
        self, *, run: str | None = None, after: Question | None = None, limit: int = 100
    ) -> list[Question]:
        """Return open questions, oldest first: all, or those of a run and its descendants."""
        with self.journal.read() as tx:
            return questions.listed(
                tx, run=run, after=after.place if after else 0, limit=checked_count(limit, "limit")
            )

    def question(self, token: str) -> Question:
        """Return the open question that a token addresses."""
        with self.journal.read() as tx:
            return questions.describe(tx, questions.find_open(tx, token))

    # Word from outside

    def answer(self, token: str, value: object, *, by: str = "") -> None:
        """Answer a question. One that does not fit uses up an attempt, and raises `AnswerSentBack`."""
        if sent_back := self._write(partial(_answer, token, questions.plain_answer(value), by)):
            raise sent_back

    async def aanswer(self, token: str, value: object, *, by: str = "") -> None:
        """Like `answer`, without blocking the event loop."""
        if sent_back := await self.journal.awrite(partial(_answer, token, questions.plain_answer(value), by)):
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
        before = {each: signal.signal(each, lambda number, _: heard.append(number)) for each in _STOP_SIGNALS}
        try:
            self._open(None)
            # A signal that the system gives to another thread would never end a wait without a timeout.
            while not heard:
                time.sleep(_LISTEN_SECONDS)
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)
        self.close(drain=self._settings.grace / 1000)

    async def aserve(self) -> None:
        """Like `serve`, on the caller's loop."""
        self._require_worker("runs anything")
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        self._open(loop)
        for each in _STOP_SIGNALS:
            loop.add_signal_handler(each, stop.set)
        try:
            await stop.wait()
        finally:
            for each in _STOP_SIGNALS:
                loop.remove_signal_handler(each)
        await self.aclose(drain=self._settings.grace / 1000)

    def close(self, *, drain: Duration = 0) -> None:
        """Release every run. Async steps are interrupted after `drain`, and threads are waited for."""
        if self._host is not None and not self._closed:
            self._host.call(self._stop(drain))
            self._host.close()
        self._close_journal()

    async def aclose(self, *, drain: Duration = 0) -> None:
        """Like `close`, without blocking the event loop."""
        if self._host is not None and not self._closed:
            await self._host.acall(self._stop(drain), asyncio.get_running_loop())
            self._host.close()
        self._close_journal()

    def __enter__(self) -> Self:
        if self._settings.works:
            self._open(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._open(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    # For the engine's other parts

    @property
    def _open_worker(self) -> Worker:
        assert self._worker is not None
        return self._worker

    def _call(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        return self._open(None).call(function(*arguments))

    def _acall(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> Awaitable[T]:
        loop = asyncio.get_running_loop()
        return self._open(loop).acall(function(*arguments), loop)

    def _outcome(self, id: str) -> Awaitable[Stop | None]:
        return self._open_worker.outcome(id)

    def _write(self, work: Callable[[WriteTransaction], T]) -> T:
        with self.journal.write() as tx:
            return work(tx)

    def _open(self, loop: asyncio.AbstractEventLoop | None) -> Host:
        with self._opening:
            if self._closed:
                raise Closed("this engine has been closed: open another")
            if self._host is None:
                host = Host(loop)
                self._worker = self._new_worker() if loop else host.call(self._anew_worker())
                self._host = host
            return self._host

    def _require_worker(self, what: str) -> None:
        if not self._settings.works:
            raise DeclarationError(f"only a worker {what}: drop worker=False")

    def _new_catalog(self, implementations: Iterable[Implementation]) -> Catalog:
        return Catalog(implementations, self._look_again)

    def _new_worker(self) -> Worker:
        return Worker(
            self.journal, self._writes(), self._catalog, self._settings, self._triggers, self._starter
        )

    def _writes(self) -> GroupCommit:
        return self.journal.group_commit()

    async def _anew_worker(self) -> Worker:
        return self._new_worker()

    async def _stop(self, drain: Duration) -> None:
        await self._open_worker.close(seconds(drain))

    def _close_journal(self) -> None:
        self._closed = True
        if self._owns_journal:
            self.journal.close()

    def _look_again(self) -> None:
        if self._worker is not None:
            self._worker.rescan(code_changed=True)

    def _request(
        self, node: Node[Any], id: str | None, deadline: Duration | None, *, keyed: bool = False
    ) -> tuple[Request, Graph]:
        call = _root_call(node)
        target, arguments = call.target, call.arguments
        graph = Graph.build(call).checked() if call.scope is None else build(target, arguments)
        if self._settings.works and target.pool in self._settings.pools:
            self._catalog.preflight(graph.nodes, target.pool)
        self._catalog.learn([target])
        if id is None and keyed:
            id = declared_id(target, arguments)
            if id is None and self._ids == "derived":
                id = id_for_key(target.name, digest_of(arguments))
        # A run started by a step is a detached child of that step's run, and has no more authority.
        caller = step_in_progress.get()
        parent = caller if isinstance(caller, StepContext) and caller.catalog is self._catalog else None
        ceiling = parent.ceiling if parent else self._settings.ceiling
        given = str(uuid.uuid4()) if id is None else checked_id(id)
        request = Request(given, target, arguments, ceiling, planned(graph), made_up=id is None)
        if deadline is not None:
            request = replace(request, deadline_ms=checked_milliseconds(deadline, "deadline"))
        if parent is not None:  # An address within the step, since the step itself is no child.
            request = replace(request, parent=parent.run_id, step=f"{parent.address}/")
        return request, graph

    def _start(self, request: Request, graph: Graph) -> Handle[Any]:
        self._call(self._admit, request, graph)
        return Handle(self, request.id)

    async def _astart(self, request: Request, graph: Graph) -> Handle[Any]:
        await self._acall(self._admit, request, graph)
        return Handle(self, request.id)

    async def _admit(self, request: Request, graph: Graph) -> None:
        await self._open_worker.start(request, graph)

    def _starter(self, tx: WriteTransaction) -> Starter:
        def start(node: Node[Any], *, id: str, labels: Mapping[str, str] | None = None) -> bool:
            call = _root_call(node)
            request = Request(id, call.target, call.arguments, self._settings.ceiling, labels=labels)
            try:
                return admit(tx, request) is None
            except RunPruned:
                return False

        return start


def _span(duration: Duration, what: str) -> int:
    """Return a length of time that may be zero, in milliseconds."""
    return 0 if seconds(duration) == 0 else checked_milliseconds(duration, what)


def _root_call(node: Node[Any]) -> Call[Any]:
    # In an action's code, a call of a poll or a job is planned as a child.
    ways = ("step", "inline", "child") if getattr(node, "scope", None) else ("step", "inline")
    if not isinstance(node, Call) or node.target.built_in or node.via not in ways or node.reads:
        fix = f"call it, as in `{node.name}(...)`" if isinstance(node, Declaration) else "put it in a @flow"
        message = (
            "a run is one call of a flow or an action, so that any worker can resume it by name; "
            f"for {node!r}, {fix}"
        )
        raise PlanError("invalid_root", message, caller_site())
    node.use()
    return node


def _listed(given: Iterable[T], kind: type, rule: str) -> list[T]:
    if not isinstance(given, Iterable):
        raise DeclarationError(f"{rule}: write [...] around {given!r}")
    members = list(given)
    for member in members:
        if not isinstance(member, kind):
            raise DeclarationError(f"{rule}, not {one_line(repr(member), 200)}")
    return members


def _workspace_at(workspace: "Workspace | str | os.PathLike[str] | None") -> "Workspace | None":
    if isinstance(workspace, str | os.PathLike):
        from flowkit.workspace import Workspace

        return Workspace(workspace)
    return workspace


def _answer(token: str, plain: object, by: str, tx: WriteTransaction) -> AnswerSentBack | None:
    return questions.answer(tx, questions.find_open(tx, token), plain, by=by)


def _signalled(name: str, value: object) -> Signalled:
    return Signalled(name, inbox.stored(value, "the signal's value"))


def _message(name: str, value: object, key: str | None) -> MessageSent:
    return MessageSent(name, inbox.stored(value, "the message"), key)
