"""Command hooks, which Claude Code and Codex call in the same way: an event in, perhaps an answer out.

At the end of a turn the session is first marked as idle and then asked for mail, while a sender
first commits and then asks whether the session is idle. So one of them always notices the other,
and a say that lands just then is shown or woken for.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from journal import Clock
from square.delivery import lifecycle, wake
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, ledger_path
from square.delivery.presenter import Presenter
from square.delivery.session import Session
from square.limits import Timings, read_variable

_MAX_INPUT_BYTES = 32 << 20
"""An event holds a tool's whole result."""

_IN_TURN = ("UserPromptSubmit", "PostToolUse", "PostToolBatch")
_EVENTS = ("SessionStart", *_IN_TURN, "Stop", "Interrupt", "SessionEnd")
_LOCK_TIMEOUT_SECONDS = 1
_BUDGET_MS = 4500
_MARGIN_SECONDS = 0.5


class HookEvent(msgspec.Struct, frozen=True):
    """What is used of a hook's input."""

    session_id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    hook_event_name: str
    cwd: str = "."
    stop_hook_active: bool = False
    """Whether a Stop hook has already kept this turn going."""
    agent_id: str | None = None
    """Set inside a subagent, which would take the mail with it when it ends."""


def run(channel: str, request: BinaryIO, answer: Callable[[object], object], clock: Clock) -> None:
    """Deal with one event, and call `answer` if there is something to tell the model.

    If that overruns, the process exits with 0. A host that has to kill a hook drops its answer, which
    may already count as seen.
    """
    budget = (read_variable(os.environ, "SQUARE_CODEX_HOOK_BUDGET_MS") or _BUDGET_MS) / 1000
    deadline = time.monotonic() + budget - _MARGIN_SECONDS
    watchdog = threading.Timer(budget, os._exit, [0])
    watchdog.start()
    try:
        # Unlike msgspec, json takes the lone surrogates that a tool's result may hold.
        event = msgspec.convert(json.loads(request.read(_MAX_INPUT_BYTES)), HookEvent)
        _handle(channel, event, answer, clock, deadline)
    finally:
        watchdog.cancel()


def _handle(
    channel: str, event: HookEvent, answer: Callable[[object], object], clock: Clock, deadline: float
) -> None:
    kind, folder, path = event.hook_event_name, Path(event.cwd), ledger_path(os.environ)
    may_enter = kind == "SessionStart" and lifecycle.public_square(folder)
    if event.agent_id or kind not in _EVENTS or not (may_enter or path.exists()):
        return

    session = Session.of(event.session_id, channel, os.environ)
    timings = Timings.from_environment(os.environ)
    with Ledger(path, clock=clock, timings=timings, timeout=_LOCK_TIMEOUT_SECONDS) as ledger:
        if kind == "SessionStart":
            lifecycle.start(ledger, session, folder, os.environ.get("SQUARE_PARTICIPANT_NAME", "").strip())
        elif kind == "Interrupt":
            lifecycle.cancel(ledger, session)
        elif kind == "SessionEnd":
            lifecycle.end(ledger, session)
        bindings = ledger.bindings(session.id)
        if session.can_be_woken:
            ledger.mark_turn(session.id, in_turn=kind in _IN_TURN and bool(bindings))
        if kind in ("Interrupt", "SessionEnd"):
            return
        lifecycle.renew(ledger, session, bindings)

        def show(text: str) -> None:
            context = {"hookSpecificOutput": {"hookEventName": kind, "additionalContext": text}}
            answer({"decision": "block", "reason": text} if kind == "Stop" else context)

        # Keeping a turn going twice could keep it going for ever. The sweep wakes the session instead.
        may_speak = not (kind == "Stop" and event.stop_hook_active)
        if may_speak and Presenter(ledger, session.id).at_boundary(show):
            # The host reads the answer once we exit, and drops it if we overrun, so nothing slow follows.
            if kind == "Stop" and session.can_be_woken:
                ledger.mark_turn(session.id, in_turn=True)
            return
        nearby = (canonical(str(path)) for path in (folder / lifecycle.SQUARES_FOLDER).glob("*.square"))
        locations = {*(binding.seat.location for binding in bindings), *nearby}
        # The end of a turn may be the last sweep for a long time, and a hook can often send what a
        # sandboxed command could not.
        _sweep(ledger, locations, deadline, back_off=kind != "Stop")


def _sweep(ledger: Ledger, locations: set[str], deadline: float, *, back_off: bool) -> None:
    limit = read_variable(os.environ, "SQUARE_NOTIFY_SWEEP_LIMIT") or wake.SWEEP_LIMIT
    deadline = min(deadline, time.monotonic() + ledger.timings.notify_delivery_wait_ms / 1000)
    for location in sorted(locations):
        with suppress(*ACCESS_ERRORS):
            if (left := deadline - time.monotonic()) > 0:
                journal = ledger.square_journal(location)
                wake.sweep(ledger, journal, limit=limit, back_off=back_off, seconds=left)
