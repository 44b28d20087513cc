"""`FakeRuntime`: what runs the nodes that a bare function awaits in a test.

Behind it is one run on a `TestEngine`, whose action is sent each node's number and awaits it. So waits
and their timeouts are the engine's own, while the function under test stays in the test's thread or loop.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar

from flowkit.definition.action import action
from flowkit.definition.nodes import Node, use_runtime
from flowkit.engine.simulation import MAX_JUMPS
from flowkit.errors import DeclarationError, Stuck
from flowkit.runs import inbox
from flowkit.runs.views import describe_wait
from flowkit.testing.engine import TestEngine
from flowkit.waits.signals import receive
from journal import Duration
from journal.common.durations import checked_milliseconds

T = TypeVar("T")

_RUN = "test"
_REQUESTS = "FakeRuntime"
"""Names the messages to the run. The first with a number starts that node, and the second cancels it."""
_QUIET_TURNS = 50
"""For how many turns of the loop no task must have asked for a node, or got a result, before time passes."""


class FakeRuntime:
    """Within `with FakeRuntime(...)`, `await node` and `node.run()` work outside any action.

    Virtual time passes whenever the code waits for a node and nothing else can happen. If time would not
    help, the node raises `Stuck`. `fakes` and the other options are those of `TestEngine`.
    """

    def __init__(
        self, *, fakes: Mapping[Callable[..., Any], Callable[..., Any]] | None = None, **options: Any
    ) -> None:
        options.setdefault("warm_runs", 1)  # Or each node would replay all of those before it.
        self.engine = TestEngine(fakes=fakes, **options)
        """For all else, such as `questions()`, `answer` and `advance`."""
        self._began_at = self.engine.clock.now()
        self._asked: list[tuple[Node[Any], Future[Any]]] = []
        self._scheduled: list[tuple[int, Callable[[], object]]] = []
        self._activity_count = 0
        self._lock = threading.RLock()
        self._exits = ExitStack()
        self._is_open = False

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            exits.enter_context(self.engine)
            self.engine.start(action(self._serve, name=_REQUESTS)(), id=_RUN)
            exits.enter_context(use_runtime(self))
            self._exits, self._is_open = exits.pop_all(), True
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        self._exits.close()

    @property
    def elapsed(self) -> timedelta:
        """How much virtual time has passed."""
        return timedelta(milliseconds=self.engine.clock.now() - self._began_at)

    def signal(self, name: str, value: object = None, *, after: Duration = 0) -> None:
        """Complete `wait_for(name)`, now or once this much more virtual time has passed."""
        self._deliver(self.engine.signal, name, value, after)

    def send(self, name: str, value: object, *, after: Duration = 0) -> None:
        """Queue a message for `receive(name)`, now or once this much more virtual time has passed."""
        self._deliver(self.engine.send, name, value, after)

    def run(self, node: Node[T], /) -> T:
        """Return the result of a node, for `node.run()`."""
        with self._asking_for(node) as outcome:
            while not outcome.done():
                self._advance_until_settled(node, outcome)
        return outcome.result()

    async def arun(self, node: Node[T], /) -> T:
        """Give the result of a node, for `await node`."""
        with self._asking_for(node) as outcome:
            seen, quiet_turns = self._activity_count, 0
            while not outcome.done():
                await asyncio.sleep(0)
                seen, quiet_turns = (
                    self._activity_count,
                    quiet_turns + 1 if seen == self._activity_count else 0,
                )
                if quiet_turns >= _QUIET_TURNS:
                    self._advance_until_settled(node, outcome)
        return outcome.result()

    def _require_open(self) -> None:
        if not self._is_open:
            raise DeclarationError(
                "a FakeRuntime works only in its block: write `with FakeRuntime() as runtime:`"
            )

    def _deliver(self, how: Callable[..., object], name: str, value: object, after: Duration) -> None:
        self._require_open()
        if not (delay := checked_milliseconds(after, "after", zero=True)):
            how(_RUN, name, value)
            return
        inbox.stored(value, "the value")  # A bad one is refused here, and not in the code under test.
        with self._lock:
            self._scheduled.append((self.engine.clock.now() + delay, partial(how, _RUN, name, value)))
            self._scheduled.sort(key=lambda each: each[0])

    @contextmanager
    def _asking_for(self, node: Node[T]) -> Iterator["Future[T]"]:
        """Have the run start a node, and cancel it if the block ends first."""
        self._require_open()
        outcome: Future[T] = Future()
        with self._lock:
            self._asked.append((node, outcome))
            self._request(number := len(self._asked) - 1)
        try:
            yield outcome
        finally:
            if self._is_open and not outcome.done():
                self._request(number)

    def _request(self, number: int) -> None:
        self._activity_count += 1
        self.engine.send(_RUN, _REQUESTS, number)

    def _advance_until_settled(self, node: Node[Any], outcome: "Future[Any]") -> None:
        """Let the run work, and then time pass, until some node has settled."""
        with self._lock:
            self._activity_count += 1
            unsettled = [each for _, each in self._asked if not each.done()]
            for _ in range(MAX_JUMPS):
                if outcome.done() or not self._is_open:
                    break
                while self._scheduled and self._scheduled[0][0] <= self.engine.clock.now():
                    self._scheduled.pop(0)[1]()
                self.engine.settle()
                if any(each.done() for each in unsettled):
                    return
                times = [self.engine.embedded.next_timer(), *(at for at, _ in self._scheduled[:1])]
                if (soonest := min((at for at in times if at is not None), default=None)) is None:
                    break
                self.engine.clock.set(soonest)
            if not outcome.done():
                self._require_open()
                raise self._stuck(node)

    def _stuck(self, node: Node[Any]) -> Stuck:
        handle = self.engine.handle(_RUN)
        run, waits = handle.info(), (step.wait for step in handle.steps() if step.wait)
        needs = "; ".join(describe_wait(wait) for wait in waits if wait.detail != _REQUESTS) or run.reason
        message = (
            f"time alone will not settle {node.name} ({needs}): before it is awaited, give the runtime "
            "a `signal` or a message to `send`, or a fake that answers, as in `fakes={confirm: ...}`"
        )
        return Stuck(_RUN, run.status.value, run.reason, message)

    async def _serve(self) -> None:
        tasks: dict[int, asyncio.Task[None]] = {}
        while True:
            if (number := await receive(_REQUESTS, int)) in tasks:
                tasks[number].cancel()
            else:
                tasks[number] = asyncio.create_task(_settle(*self._asked[number]))


async def _settle(node: Node[T], outcome: "Future[T]") -> None:
    with suppress(InvalidStateError):  # A replay of the run comes to it again.
        try:
            value = await node
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(value)
