"""asyncio's timers in an action's code: `timeout`, `wait_for`, `wait`, `as_completed` and `sleep`.

What such code does may depend on whether a timer or a step came first, and a timer in memory would be lost
when its run parks. So a timer becomes a step when it fires among the code's nodes, and when the run
has nothing left to do but wait. It then fires in the order of the log, at once in a replay.

A task that keeps sleeping and awaits no node is ticking. It must neither keep its run awake nor fill the log.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Protocol

from flowkit.definition.action import Action
from flowkit.definition.built_in import wait_action
from flowkit.definition.callbacks import is_library_file
from flowkit.definition.nodes import Node
from flowkit.definition.runtime import Suspend, step
from flowkit.definition.scope import current_scope
from flowkit.engine.steps.awaits import Await, Awaiter
from flowkit.engine.steps.callers import Caller, CallerPosition
from flowkit.engine.steps.loop_hooks import SLEEP_MODULE
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.run import ActiveRun
from flowkit.plan.graph import keyed_base
from journal.common.durations import LONGEST_SECONDS
from projections.flows.events import SLEEP, TIMEOUT

_DURABLE_SLEEPS = 10
_RECORDED_SLEEPS = 1000
_RECHECK_SECONDS = 0.05
_OVERSLEEP_SECONDS = 0.25
_PATIENCE_SECONDS = 4.0
"""Less than the time after which a replay that has stalled is given up."""
_ASYNC_LIBRARIES = ("asyncio", "anyio", "async_timeout", "contextlib")


class TimedCode(Protocol):
    """The run of an action's code that sets the timers."""

    gate: ReplayGate
    is_closed: bool

    @property
    def awaits_nodes(self) -> bool: ...
    @property
    def has_run_nodes(self) -> bool: ...
    def has_busy_steps(self) -> bool: ...
    def await_timer(self, node: Node[None], awaiter: Awaiter, fire: Callable[[], None]) -> Await: ...


class CodeTimer:
    """What the code gets in place of an `asyncio.TimerHandle`."""

    handle: asyncio.TimerHandle
    caller: Caller

    def __init__(
        self, when: float, fire: "partial[object]", context: Context, live: "dict[CodeTimer, None]"
    ) -> None:
        self.is_sleep = fire.func.__module__ == SLEEP_MODULE
        self.name = ""
        """The key of its step. A library's timer has none, unless a node is awaited under it."""
        self.is_ticking = False
        """Whether it is a sleep that is recorded only while steps are at work, and that parking ends."""
        self.is_named_after_node = False
        self.is_among_nodes = False
        """Whether it is a timeout in code that has run nodes. Those are recorded whenever they fire."""
        self.awaited: Await | None = None
        """Its step, if it has become one."""
        self.context = context
        self._when = when
        self._callback = fire
        self._live = live
        self._is_cancelled = False

    def when(self) -> float:
        return self._when

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True
        self._live.pop(self, None)
        self.handle.cancel()
        if self.awaited is not None:
            self.awaited.future.cancel()

    def fire(self) -> None:
        if self in self._live:
            del self._live[self]
            scope: Any = getattr(self._callback.func, "__self__", None)
            if type(scope).__name__ == "CancelScope":  # anyio looks at the clock, and would wait on.
                scope.deadline = min(scope.deadline, asyncio.get_running_loop().time())
            else:
                self._callback()


class CodeTimers:
    """The timers of one run of the code. `home` is its author's package."""

    def __init__(self, run: ActiveRun, code: TimedCode, home: str) -> None:
        self._run = run
        self._loop = run.services.loop
        self._code = code
        self._home = home
        self._live: dict[CodeTimer, None] = {}
        self._names: Counter[str] = Counter()

    def in_memory(self) -> list[CodeTimer]:
        """Return the timers that parking would lose."""
        return [
            timer for timer in self._live if timer.name and timer.awaited is None and not timer.is_ticking
        ]

    def are_all_steps(self) -> bool:
        return all(timer.awaited is not None for timer in self._live)

    def set(
        self, when: float, fire: "partial[object]", context: Context | None, position: CallerPosition
    ) -> CodeTimer | None:
        """Return a timer, or nothing if an ordinary one will do."""
        if when - self._loop.time() >= LONGEST_SECONDS / 2:  # It stands for "never".
            return None
        timer = CodeTimer(when, fire, context or copy_context(), self._live)
        is_authors, caller = _is_set_by_author(self._home), position.caller
        if not timer.is_sleep:
            position._replace(
                timers=(*(each for each in position.timers if each in self._live), timer)
            ).enter()
        elif is_authors and caller.sleeps < _RECORDED_SLEEPS:
            caller.sleeps += 1
            timer.is_ticking = caller.sleeps > _DURABLE_SLEEPS
        else:
            return None
        self._live[timer], timer.caller = None, caller
        timer.handle = self._loop.call_at(when, self._on_due, timer, context=timer.context)
        if is_authors:
            kind = f"sleep {caller.awaits} {caller.sleeps}" if timer.is_sleep else "timeout"
            timer.name = self._new_name(f"{kind} {caller.lineage} {position.arguments} {position.after}")
            timer.is_among_nodes = self._code.has_run_nodes and not timer.is_sleep
            self._resume(timer, timer.name)
        return timer

    def note_await(self, awaited: Await) -> None:
        """A timeout is known best by the first node that its own task awaits under it."""
        caller = awaited.position.caller
        for depth, timer in enumerate(awaited.position.timers):
            if timer not in self._live or timer.awaited is not None:
                continue
            timer.is_among_nodes = True
            if timer.caller in (caller, caller.on_behalf_of):
                name = self._new_name(f"{awaited.root.key} {depth}")
                if not timer.is_named_after_node:
                    timer.name, timer.is_named_after_node = name, True
                self._resume(timer, name)
            elif not timer.name:
                timer.name = self._new_name(f"{timer.caller.lineage} {awaited.position.after}")
                self._resume(timer, timer.name)

    def make_durable(self) -> None:
        for timer in self.in_memory():
            left = max(0, round((timer.when() - self._loop.time()) * 1000))
            self._become_step(timer, timer.name, self._run.services.clock.now() + left)

    def _new_name(self, kind: str) -> str:
        self._names[kind] += 1
        return f"{kind} {self._names[kind]}"

    def _resume(self, timer: CodeTimer, name: str) -> None:
        """If the timer became a step before, that step fires it."""
        if (gate := self._code.gate).past:
            key = keyed_base(_timer_action(timer), "step", name)
            record = self._run.history.steps.get(f"{gate.address}/{key}")
            if record and record.status in ("waiting", "completed") and not record.was_given_up:
                self._become_step(timer, name, (record.wait and record.wait.until) or 0)
                if timer.is_sleep and record.settled:
                    latest = min(timer.when() + _OVERSLEEP_SECONDS, self._loop.time() + _PATIENCE_SECONDS)
                    timer.handle = self._loop.call_at(latest, self._end_sleep_if_stalled, timer)

    def _end_sleep_if_stalled(self, timer: CodeTimer) -> None:
        """Code may sleep in one pass and not in the next, so the record may be later than what follows it."""
        if self._code.gate.is_delivering:
            timer.handle = self._loop.call_later(_RECHECK_SECONDS, self._end_sleep_if_stalled, timer)
        elif timer.awaited is not None and timer.awaited.future.cancel():
            timer.fire()

    def _on_due(self, timer: CodeTimer) -> None:
        code, gate = self._code, self._code.gate
        is_racing = code.awaits_nodes and (not timer.is_ticking or code.has_busy_steps())
        if code.is_closed or not (timer.name and (timer.is_among_nodes or is_racing)):
            timer.fire()
        elif not gate.unclaimed:
            self._become_step(timer, timer.name, 0)
        elif self._fired_only_for_a_slow_replay(timer):
            timer.handle = self._loop.call_later(_RECHECK_SECONDS, self._on_due, timer)
        else:
            timer.fire()

    def _fired_only_for_a_slow_replay(self, timer: CodeTimer) -> bool:
        """A timeout that had fired the first time would be a step, except in a run of the first release."""
        if timer.is_sleep or not self._code.gate.is_in_order or self._run.history.is_of_first_release:
            return False
        is_recent = self._loop.time() < timer.when() + _PATIENCE_SECONDS
        return self._code.gate.has_outcomes_waiting or (timer.is_among_nodes and is_recent)

    def _become_step(self, timer: CodeTimer, name: str, due: int) -> None:
        timer.handle.cancel()
        context = timer.context.copy()
        context.run(current_scope.set, None)
        node = context.run(lambda: _timer_action(timer)(due).key(name))
        awaiter = Awaiter.SLEEP if timer.is_sleep else Awaiter.TIMEOUT
        timer.awaited = context.run(self._code.await_timer, node, awaiter, timer.fire)
        timer.awaited.future.add_done_callback(lambda _: self._outlive_code(timer))

    def _outlive_code(self, timer: CodeTimer) -> None:
        """A task that interrupted code has left behind must not wait for ever."""
        if timer in self._live:
            timer.handle = self._loop.call_at(timer.when(), timer.fire, context=timer.context)


def _timer_action(timer: CodeTimer) -> Action[..., Any]:
    return wait_action(SLEEP if timer.is_sleep else TIMEOUT, _wait_until)


def _wait_until(_: object, due: int) -> None:
    if step().tx.now < due:
        raise Suspend("timer", until=due)


def _is_set_by_author(home: str) -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals["__name__"].startswith("flowkit."):
        frame = frame.f_back
    while frame and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in _ASYNC_LIBRARIES:
        if module == "asyncio.events":  # A task was made of the sleep or the wait itself.
            return True
        frame = frame.f_back
    return frame is not None and not is_library_file(frame.f_code.co_filename, module, home)
