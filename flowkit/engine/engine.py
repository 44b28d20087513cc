"""The engine, as its users see it."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.action import Implementation
from flowkit.definition.declaration import (
    Declaration,
    checked_capabilities,
)
from flowkit.definition.nodes import Node
from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.handle import Handle
from flowkit.engine.plans import root_call
from flowkit.engine.registry import Registry, refuse_namesakes
from flowkit.engine.requests import request_for
from flowkit.engine.settings import Settings
from flowkit.engine.worker.triggers import Trigger
from flowkit.errors import AnswerSentBack, DeclarationError
from flowkit.runs import inbox, questions
from flowkit.runs.admission import id_for_key, with_earlier_id
from flowkit.runs.lookup import existing
from flowkit.runs.questions import Question
from flowkit.values.details import details_of
from flowkit.values.numbers import checked_count
from flowkit.waits.queue import QueueWorker
from journal import Clock, Duration, Journal, Location, WriteTransaction
from journal.common.durations import checked_milliseconds, seconds
from journal.common.terminal import one_line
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

    # `TestEngine` has its own of both.
    registry_class = Registry
    worker_class = EmbeddedWorker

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
            ids=ids,
            pools=frozenset(("", *limits, *([pools] if isinstance(pools, str) else pools))),
            pool_limits={
                pool: checked_count(most, f"the limit of the pool {pool!r}") for pool, most in limits.items()
            },
            threads=checked_count(threads, "threads"),
            max_runs=checked_count(max_runs, "max_runs"),
            max_crashes=checked_count(max_crashes, "max_crashes"),
            lease=checked_milliseconds(lease, "lease"),
            park_after=checked_milliseconds(park_after, "park_after", zero=True),
            grace=checked_milliseconds(grace, "grace", zero=True),
            on_plan_change=on_plan_change,
            ceiling=Ceiling().narrow(checked_capabilities(capabilities, "the engine")),
            resources=tuple(resources),
            faults=faults,
            workspace=_workspace_at(workspace),
            cache_environment=cache_environment,
        )
        self.registry = self.registry_class(implementations)
        flows = _listed(
            flows, Declaration, "flows= takes a list of flows and actions, decorated and not called"
        )
        refuse_namesakes(flows)
        self.registry.learn(flows)
        self._owns_journal = not isinstance(journal, Journal)
        self.journal = journal if isinstance(journal, Journal) else Journal(journal, clock=clock)
        self.embedded = self.worker_class(self.journal, self.registry, self._settings)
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
        handle: Handle[T] = self._start(node, id, deadline, keyed=True)
        return handle.result()

    async def arun(self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None) -> T:
        """Like `run`, without blocking the event loop."""
        handle: Handle[T] = await self._astart(node, id, deadline, keyed=True)
        return await handle

    def start(self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None) -> Handle[T]:
        """Start a run, or join the one with this `id`, and return at once. No id means new work."""
        return self._start(node, id, deadline, keyed=False)

    async def astart(
        self, node: Node[T], *, id: str | None = None, deadline: Duration | None = None
    ) -> Handle[T]:
        """Like `start`, without blocking the event loop."""
        return await self._astart(node, id, deadline, keyed=False)

    def ensure(self, node: Node[T], *, key: str) -> Handle[T]:
        """Start or join the one run of this flow that has `key`."""
        return self.start(node, id=id_for_key(root_call(node).name, key))

    async def aensure(self, node: Node[T], *, key: str) -> Handle[T]:
        """Like `ensure`, without blocking the event loop."""
        return await self.astart(node, id=id_for_key(root_call(node).name, key))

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
        from flowkit.engine.worker.schedules import Schedule  # cronsim and zoneinfo are slow to import.

        replaced = [
            each for each in self.embedded.triggers if isinstance(each, Schedule) and each.name == name
        ]
        self.add_trigger(Schedule(name, node, cron, tz, missed))
        for each in replaced:
            self.embedded.triggers.remove(each)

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
        self.registry.learn(trigger.flows)
        self.embedded.triggers.append(trigger)
        self.embedded.look_again()

    async def aadd_trigger(self, trigger: Trigger) -> None:
        """Like `add_trigger`, without blocking the event loop."""
        await asyncio.to_thread(self.add_trigger, trigger)

    # Looking at runs

    def handle(self, id: str) -> Handle[Any]:
        """Return a handle on an existing run."""
        with self.journal.read() as tx:
            return Handle(self.embedded, existing(tx, id).id)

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

    # Answers, signals and messages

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

        def hear(number: int, _: object) -> None:
            self.embedded.hear_stop_signal()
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
            self.embedded.hear_stop_signal()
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
        if self._settings.works:
            self.embedded.open(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self.embedded.open(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _start(self, node: Node[T], id: str | None, deadline: Duration | None, *, keyed: bool) -> Handle[T]:
        request, graph = request_for(node, self.registry, self._settings, id, deadline, keyed=keyed)
        request = with_earlier_id(self.journal, request)
        self.embedded.call(self.embedded.start, request, graph)
        return Handle(self.embedded, request.id)

    async def _astart(
        self, node: Node[T], id: str | None, deadline: Duration | None, *, keyed: bool
    ) -> Handle[T]:
        request, graph = request_for(node, self.registry, self._settings, id, deadline, keyed=keyed)
        request = with_earlier_id(self.journal, request)
        await self.embedded.acall(self.embedded.start, request, graph)
        return Handle(self.embedded, request.id)

    def _write(self, work: Callable[[WriteTransaction], T]) -> T:
        with self.journal.write() as tx:
            return work(tx)

    def _require_worker(self, what: str) -> None:
        if not self._settings.works:
            raise DeclarationError(f"only a worker {what}: drop worker=False")

    def _close_journal(self) -> None:
        if self._owns_journal:
            self.journal.close()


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
        from flowkit.workspace import Workspace  # Most programs never pay for it.

        return Workspace(workspace)
    return workspace


def _answer(token: str, plain: object, by: str, tx: WriteTransaction) -> AnswerSentBack | None:
    return questions.answer(tx, questions.find_open(tx, token), plain, by=by)


def _signalled(name: str, value: object) -> Signalled:
    return Signalled(name, inbox.stored(value, "the signal's value"), details=details_of(value))


def _message(name: str, value: object, key: str | None) -> MessageSent:
    return MessageSent(name, inbox.stored(value, "the message"), key, details_of(value))
