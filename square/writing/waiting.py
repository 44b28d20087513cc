"""Operations that wait, written once for both threads and event loops.

Each is a *script*: a generator that yields whenever it would block. It yields a function to have it
run in a write transaction, or a `Sleep` to wait. It reads the journal directly, since a read blocks
nobody. `run` and `arun` drive a script. A sleep may end early, so a script always checks again, and
it checks in a read first, so that idle waiters never queue for the write lock.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from journal import Journal, LockTimeout, WriteTransaction
from journal.common.durations import backoff
from journal.core.watch import Watch
from square import catch
from square.catch import Take, Wanted
from square.errors import SquareError
from square.results import Caught, Expressed
from square.rules import topics

T = TypeVar("T")

_FIRST_LOCK_WAIT_SECONDS = 0.005
_LONGEST_LOCK_WAIT_SECONDS = 0.25


class Sleep(Struct, frozen=True):
    """Wait until a topic rings, the journal's clock reaches `until`, or `timeout` seconds pass."""

    topics: Sequence[str]
    until: int | None
    timeout: float | None = None


Script: TypeAlias = Generator[Callable[[WriteTransaction], Any] | Sleep, Any, T]

Guard: TypeAlias = Callable[[WriteTransaction], object]
"""Called first in each of a script's write transactions, which it may refuse."""


def run(journal: Journal, script: Script[T], guard: Guard | None = None) -> T:
    """Drive a script in this thread."""
    with _Driver(journal, script, guard) as driver:
        while step := driver.next_step():
            if not isinstance(step, Sleep):
                try:
                    with journal.write() as tx:
                        driver.reply = driver.perform(step, tx)
                except SquareError as refusal:
                    driver.reply = refusal
            elif watch := driver.watch_for(step):
                watch.sleep(until=step.until, timeout=step.timeout)
        return cast(T, driver.reply)


async def arun(journal: Journal, script: Script[T], guard: Guard | None = None, *, takes: bool = False) -> T:
    """Drive a script without blocking the event loop. One that `takes` mail takes none if cancelled."""
    write = partial(_write_without_yielding, journal) if takes else journal.awrite
    with _Driver(journal, script, guard) as driver:
        while step := driver.next_step():
            if not isinstance(step, Sleep):
                try:
                    driver.reply = await write(partial(driver.perform, step))
                except SquareError as refusal:
                    driver.reply = refusal
            elif watch := driver.watch_for(step):
                await watch.asleep(until=step.until, timeout=step.timeout)
        return cast(T, driver.reply)


async def _write_without_yielding(journal: Journal, work: Callable[[WriteTransaction], T]) -> T:
    """Commit with no `await` afterwards, at which a cancellation could lose what the commit has taken."""
    for attempt in count():
        lock_wait = (
            backoff(_FIRST_LOCK_WAIT_SECONDS, attempt, longest=_LONGEST_LOCK_WAIT_SECONDS) if attempt else 0
        )
        with suppress(LockTimeout), journal.write(timeout=lock_wait) as tx:
            return work(tx)
        await journal.awrite(lambda _: None)  # This waits for the lock, and leaves the loop free.
    raise AssertionError


class _Driver(ExitStack):
    """A script in progress. `reply` is what it gets next: a result, or a refusal to raise."""

    def __init__(self, journal: Journal, script: Script[Any], guard: Guard | None) -> None:
        super().__init__()
        self.reply: Any = None
        self._journal = journal
        self._script = self.enter_context(closing(script))
        self._guard = guard
        self._watch: Watch | None = None

    def next_step(self) -> Callable[[WriteTransaction], Any] | Sleep | None:
        """Run the script up to its next step. At its end, leave its result in `reply`."""
        reply, self.reply = self.reply, None
        try:
            return self._script.throw(reply) if isinstance(reply, SquareError) else self._script.send(reply)
        except StopIteration as end:
            self.reply = end.value
            return None

    def perform(self, work: Callable[[WriteTransaction], Any], tx: WriteTransaction) -> Any:
        """Do a step's work, unless the guard refuses."""
        if self._guard is not None:
            self._guard(tx)
        return work(tx)

    def watch_for(self, sleep: Sleep) -> Watch | None:
        """Return the watch to sleep on. The first time, only open it: a ring may already have passed."""
        if self._watch is not None:
            return self._watch
        self._watch = self.enter_context(self._journal.watch(*sleep.topics))
        return None


def express_script(
    journal: Journal,
    speak: Callable[[WriteTransaction], Expressed],
    *,
    held_ms: float,
    throttled_ms: float,
    on_wait: Callable[[SquareError], object] | None = None,
) -> Script[Expressed]:
    """Try to speak. Retry for up to `held_ms` during a hold, and `throttled_ms` under the throttle."""
    started = journal.clock.now()
    waited = False
    while True:
        try:
            said: Expressed = yield speak
            return replace(said, waited=waited)
        except SquareError as refusal:
            now = journal.clock.now()
            if refusal.code == "held" and now < started + held_ms:
                until = math.ceil(started + held_ms)
            elif refusal.code == "throttled" and throttled_ms:
                until = now + math.ceil(refusal.facts["retry_after_ms"])
                if until > started + throttled_ms:
                    raise
            else:
                raise
            if on_wait is not None and not waited:
                on_wait(refusal)
        waited = True
        yield Sleep([topics.EVERYONE], until)


def catch_script(
    journal: Journal, name: str, wanted: Wanted, idle_ms: int | None, take: Take = catch.catch
) -> Script[Caught]:
    """Catch what is there, or wait up to `idle_ms` for the first say that matches."""
    deadline = journal.clock.now() + (idle_ms or 0)
    while True:
        with journal.read() as tx:
            viewer = catch.checked_viewer(tx, name, wanted, waits=idle_ms is not None)
            ready = wanted.id is not None or catch.has_mail(tx, viewer, wanted)
            if not ready and (not idle_ms or tx.now >= deadline):
                return catch.result(tx, name, wanted, idle_expired=bool(idle_ms))
        if not ready:
            yield Sleep([topics.inbox(name)], deadline)
            continue
        caught: Caught = yield lambda tx: take(tx, name, wanted)
        if caught.activities:  # Otherwise another catch got there first.
            return caught
