"""Command hooks, which Claude Code and Codex call in the same way: an event in, perhaps an answer out.

A host may take back what a hook gave it, as Claude Code does with a prompt that is interrupted before
any output. So a say gets its receipt only at a later event of the same turn, which shows that the model
has answered since. If another turn begins first, the say is shown again.

At the end of a turn the session is marked as idle and then swept for mail, while a sender first commits
and then asks whether the session is idle. So one of them always notices the other.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from journal import Clock
from square.delivery import brake, lifecycle, wake, wording
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, ledger_path
from square.delivery.ownership import own_bindings
from square.delivery.presenter import Presenter
from square.delivery.session import Session
from square.delivery.state import SessionState, all_states, read_state, update_state
from square.delivery.turns import TurnTracker
from square.environment import SQUARES_FOLDER, public_square
from square.hosts import hook_events, subagents
from square.hosts.hook_events import HookEvent
from square.limits import Timings, read_variable

_LOCK_TIMEOUT_SECONDS = 1
_BUDGET_MS = 4500
_MARGIN_SECONDS = 0.5
_CLEARING_MS = 5000
"""Within this time of one session's end, the next that the same host makes has taken its place."""


def run(channel: str, request: BinaryIO, answer: Callable[[object], object], clock: Clock) -> None:
    """Deal with one event, and call `answer` if there is something to tell the model or its user.

    If that overruns, the process exits with 0, since a host that has to kill a hook drops its answer.
    """
    budget = (read_variable(os.environ, "SQUARE_CODEX_HOOK_BUDGET_MS") or _BUDGET_MS) / 1000
    deadline = time.monotonic() + budget - _MARGIN_SECONDS
    watchdog = threading.Timer(budget, os._exit, [0])
    watchdog.start()
    try:
        event = hook_events.read_event(request)
        if is_in_use(event):
            timings = Timings.from_environment(os.environ)
            with Ledger(
                ledger_path(os.environ), clock=clock, timings=timings, timeout=_LOCK_TIMEOUT_SECONDS
            ) as ledger:
                _Hook(ledger, channel, event, answer, deadline).handle()
    finally:
        watchdog.cancel()


def is_in_use(event: HookEvent) -> bool:
    """Return whether the square concerns this user at all. If not, a hook makes no file."""
    is_starting = event.hook_event_name == "SessionStart"
    return ledger_path(os.environ).parent.exists() or (
        is_starting and public_square(Path(event.cwd)) is not None
    )


class _Hook:
    """The handling of one event."""

    def __init__(
        self,
        ledger: Ledger,
        channel: str,
        event: HookEvent,
        answer: Callable[[object], object],
        deadline: float,
    ) -> None:
        self._ledger = ledger
        self._event = event
        self._answer = answer
        self._deadline = deadline
        self._session = Session.of(event.session_id, channel, os.environ)
        self._terminal = hook_events.terminal_of(channel, event, os.environ)
        self._turns = TurnTracker(ledger, self._session)
        self._presenter = Presenter(ledger, event.session_id)
        self._state = read_state(ledger, event.session_id) or self._session.first_state(
            ledger.journal.clock.now()
        )

    def handle(self) -> None:
        event, kind = self._event, self._event.hook_event_name
        if event.agent_id:
            refusal = (
                subagents.note_names(self._ledger, event) if self._session.channel == "claude-code" else None
            )
            if refusal and kind == "PreToolUse":
                decision = {"permissionDecision": "deny", "permissionDecisionReason": refusal}
                self._answer({"hookSpecificOutput": {"hookEventName": kind, **decision}})
            return
        self._ledger.forget_dead_watcher(event.session_id)
        if read_state(self._ledger, event.session_id) is None:
            self._update_state()
        match kind:
            case "SessionStart":
                self._start()
            case "UserPromptSubmit":
                self._prompt()
            case "PreToolUse":
                subagents.take_back_names(self._ledger, event)
                self._presenter.confirm()
            case "PostToolUse" | "PostToolBatch":
                self._tools()
            case "PreModelRequest" | "PostModelRequest" if event.kind == "sampling":
                self._request()
            case "Stop":
                self._stop()
            case "StopFailure":
                self._turns.stopped()
            case "Interrupt":
                self._turns.interrupted()
            case "SessionEnd" if not self._is_open_elsewhere():
                lifecycle.end(self._ledger, self._session, is_cleared=event.reason == "clear")

    def _start(self) -> None:
        event, session = self._event, self._session
        before, inherited, predecessor = self._ledger.bindings(session.id), self._state.inherited_name, None
        if event.source == "compact":
            self._update_state(offered=())
        elif not self._is_open_elsewhere():
            predecessor = self._predecessor() if event.source == "clear" else None
            self._begin(predecessor)
            inherited = (read_state(self._ledger, session.id) or self._state).inherited_name
        with self._ledger.journal.read() as tx:
            bindings = own_bindings(tx, session.id)
            opening = ""
            if event.source in ("clear", "compact", "resume") or any(one not in before for one in bindings):
                opening = wording.introduction([one.seat for one in bindings], inherited)
            if predecessor is None and all(map(lifecycle.is_generated, bindings)):
                left = [
                    one
                    for id in self._possible_predecessors()
                    for one in own_bindings(tx, id, ended="retired")
                ]
                hint = wording.names_left_behind(
                    [one.seat for one in filterfalse(lifecycle.is_generated, left)]
                )
                opening = "\n".join(filter(None, [opening, hint]))
        if self._show(prolongs=False, opening=opening):
            self._update_state(stage="before_prompt")
        elif opening:
            self._tell(opening)
        else:
            self._sweep()

    def _begin(self, predecessor: str | None = None) -> None:
        lifecycle.start(
            self._ledger,
            self._session,
            Path(self._event.cwd),
            os.environ.get("SQUARE_PARTICIPANT_NAME", "").strip() or None,
            is_name_inherited=self._is_name_inherited_from_server(),
            terminal=self._terminal,
            predecessor=predecessor,
        )

    def _is_open_elsewhere(self) -> bool:
        """Return whether another Claude Code has this session, as under `claude -p --continue`."""
        if self._session.channel != "claude-code" or self._state.terminal in ("", self._terminal):
            return False
        with self._ledger.journal.read() as tx:
            return not self._state.is_over and self._ledger.watcher_of(tx, self._session.id) == "alive"

    def _predecessor(self) -> str | None:
        """Return the session that was cleared to make this one, unless there is doubt."""
        ended = self._ended_in_this_host()
        if cleared := [id for id, state in ended.items() if state.phase == "cleared"]:
            return max(cleared, key=lambda id: ended[id].at)
        near = self._ended_as_this_began()
        return near[0] if len(near) == 1 else None

    def _possible_predecessors(self) -> list[str]:
        """Return the sessions whose place this one may have taken. Codex reports `/new` as a fresh start."""
        if self._event.source == "clear":
            return list(self._ended_in_this_host())
        return self._ended_as_this_began() if self._event.source == "startup" else []

    def _ended_as_this_began(self) -> list[str]:
        ended = self._ended_in_this_host() if self._session.channel == "codex" else {}
        return [id for id, state in ended.items() if self._ms_from_beginning(state) <= _CLEARING_MS]

    def _ms_from_beginning(self, other: SessionState) -> int:
        return abs(other.at - (hook_events.created_at(self._event) or self._ledger.journal.clock.now()))

    def _ended_in_this_host(self) -> dict[str, SessionState]:
        """Return them nearest to this session's beginning first, since an agent is told of only a few."""
        with self._ledger.journal.read() as tx:
            states = all_states(tx)
        host = self._session.channel, self._terminal
        return {
            id: state
            for id, state in sorted(states.items(), key=lambda item: self._ms_from_beginning(item[1]))
            if state.is_over and state.successor is None and (state.channel, state.terminal) == host
        }

    def _is_name_inherited_from_server(self) -> bool:
        """Codex's shared server gives every session its first one's variables, and so that one's name."""
        server = self._session.channel == "codex" and hook_events.codex_server(os.environ)
        if not server:
            return False
        with self._ledger.journal.read() as tx:
            states = all_states(tx)
        return any(
            state.terminal.startswith(f"{server} ") for id, state in states.items() if id != self._session.id
        )

    def _prompt(self) -> None:
        event, state = self._event, self._state
        by_person = not wording.is_wake(event.prompt or "")
        if by_person and state.is_over:  # It was open in two terminals, and the other has quit.
            self._begin()
        if state.stage == "before_prompt":
            self._update_state(stage="given")
        elif not event.turn or event.turn != state.turn:  # A message can also join a turn that is running.
            self._update_state(offered=())
        self._turns.prompted(by_person=by_person, turn=event.turn)
        if not self._show(prolongs=False):
            self._sweep()

    def _tools(self) -> None:
        # Codex reports each of several parallel tools, with no request between them.
        if not self._state.reports_requests:
            self._presenter.confirm()
        self._turns.used_tools(self._event.calls, self._event.tool_output)
        if not self._show(prolongs=True):
            self._sweep()

    def _request(self) -> None:
        if self._event.hook_event_name == "PreModelRequest":
            self._turns.end_background_catches()
            self._turns.mark("working", stage="sent", reports_requests=True)
        elif self._event.status == "failed":  # No Stop follows. If Codex tries again, it says so.
            self._turns.mark("idle")
        elif self._event.status == "completed" and self._state.stage == "sent":
            self._presenter.confirm()

    def _stop(self) -> None:
        self._presenter.confirm()
        self._turns.end_background_catches()
        # Keeping a turn going twice could keep it going for ever. It is woken instead.
        if not self._event.stop_hook_active and self._show(prolongs=True):
            self._turns.mark("working")
            return
        self._turns.stopped()
        state = read_state(self._ledger, self._session.id)
        if state and state.wakes >= self._ledger.timings.wake_limit:
            self._answer({"systemMessage": brake.notice(self._ledger)})
        # This may be the last sweep for a long time.
        self._sweep(back_off=False)

    def _show(self, *, prolongs: bool, opening: str = "") -> bool:
        """Show what is waiting. The host reads the answer only once we exit, so nothing slow may follow."""
        lifecycle.renew(self._ledger, self._session, self._ledger.bindings(self._session.id))
        return self._presenter.at_boundary(self._tell, prolongs=prolongs, opening=opening)

    def _tell(self, text: str) -> None:
        kind = self._event.hook_event_name
        if kind == "Stop" and self._session.channel == "codex":
            self._answer({"decision": "block", "reason": text})
        else:
            self._answer({"hookSpecificOutput": {"hookEventName": kind, "additionalContext": text}})

    def _update_state(self, **changes: object) -> None:
        update_state(
            self._ledger, self._session.id, lambda state: replace(state, **changes), first=self._state
        )

    def _sweep(self, *, back_off: bool = True) -> None:
        """Wake others. A hook can often send what a sandboxed command could not."""
        ledger = self._ledger
        nearby = (canonical(str(path)) for path in Path(self._event.cwd, SQUARES_FOLDER).glob("*.square"))
        locations = {*(binding.seat.location for binding in ledger.bindings(self._session.id)), *nearby}
        limit = read_variable(os.environ, "SQUARE_NOTIFY_SWEEP_LIMIT") or wake.SWEEP_LIMIT
        deadline = min(self._deadline, time.monotonic() + ledger.timings.notify_delivery_wait_ms / 1000)
        for location in sorted(locations):
            with suppress(*ACCESS_ERRORS):
                if (left := deadline - time.monotonic()) > 0:
                    wake.sweep(
                        ledger, ledger.square_journal(location), limit=limit, back_off=back_off, seconds=left
                    )
