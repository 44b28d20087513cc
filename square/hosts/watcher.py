"""The hook that Claude Code and Codex leave running in the background, to wake their session when idle.

It runs outside the sandbox, so it wakes for any sender. It lives as long as its host, whose death closes
the pipe of its output. The host starts one at each chance, and all but the first end at once.
"""

import json
import os
import select
import signal
import sys
import threading
from contextlib import closing, suppress

from projections import host
from projections.host.events import Attempted
from projections.host.model import Binding, Evidence
from square.delivery import brake, wake, wording
from square.delivery.inbox import retry_at
from square.delivery.ledger import ACCESS_ERRORS, Ledger
from square.delivery.mail_watcher import RECHECK_MS, MailWatcher
from square.delivery.session import Session
from square.delivery.state import SILENT_TURN_MS, SessionState
from square.delivery.turns import TurnTracker
from square.environment import claude_home, is_claude_without_terminal

_STARTING_MS = 10_000
"""The hook that starts a session runs beside this one, and may not yet have undone its earlier end."""
_STATUS_POLL_MS = 500


def watch(ledger: Ledger, session: Session) -> str | None:
    """Wait until the session is over, or return the text with which Claude Code is to be woken."""
    if session.channel == "claude-code" and is_claude_without_terminal(os.environ):
        return None
    with closing(MailWatcher(ledger, session)) as mail_watcher:
        if not mail_watcher.claim():
            return None
        waker = _IdleWaker(ledger, session, mail_watcher)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # The host is quitting, and will say so.
        threading.Thread(target=waker.stop_when_host_dies, name="square-host", daemon=True).start()
        mail_watcher.run(waker.look)
        return waker.wake_text


class _IdleWaker:
    """Decides, each time that the mail watcher looks, whether to wake the session."""

    def __init__(self, ledger: Ledger, session: Session, mail_watcher: MailWatcher) -> None:
        self.wake_text: str | None = None
        self._ledger = ledger
        self._session = session
        self._mail_watcher = mail_watcher
        self._turns = TurnTracker(ledger, session)
        self._began = ledger.journal.clock.now()

    def stop_when_host_dies(self) -> None:
        output = select.poll()
        output.register(sys.stdout, select.POLLHUP)
        output.poll()
        self._mail_watcher.request(lambda: self._turns.mark("dead"))
        self._mail_watcher.stop()

    def look(self, bindings: list[Binding], state: SessionState | None, now: int) -> list[int]:
        if state is not None and state.is_over:
            if state.at > self._began or now >= self._began + _STARTING_MS:
                self._mail_watcher.stop()
            return [self._began + _STARTING_MS]
        is_claude = self._session.channel == "claude-code"
        if is_claude and bindings and state is not None and state.phase == "working":
            since = _claude_idle_since()
            if since is not None and since > state.at:
                self._turns.interrupted(since)
            elif since is None and now >= state.at + SILENT_TURN_MS:
                self._turns.stopped()
            return [now + _STATUS_POLL_MS]
        if not is_claude and state is not None and state.turn is None:
            return []  # Codex starts a session with a prompt, so a turn is about to begin.
        times = []
        for binding in bindings:
            try:
                times += self._wake_claude(binding, now) if is_claude else self._wake_codex(binding, now)
            except ACCESS_ERRORS:
                times.append(now + RECHECK_MS)
        return times

    def _wake_claude(self, binding: Binding, now: int) -> list[int]:
        target = wake.target_for(self._ledger, self._ledger.square_journal(binding.seat.location), binding)
        if target is None or self.wake_text is not None:
            return []
        mail = [one for one in target.mail if one.catch_until is None]
        if not mail:
            return [now + RECHECK_MS]
        with self._ledger.journal.write() as tx:
            evidence = Evidence("wake", "accepted", self._session.id, tx.now)
            host.record(tx, Attempted(binding.seat, tuple(one.say.index for one in mail), evidence))
        self.wake_text = wording.wake_message("claude-rewake", mail)
        self._mail_watcher.stop()
        brake.count(self._ledger, mail)
        return []

    def _wake_codex(self, binding: Binding, now: int) -> list[int]:
        journal = self._ledger.square_journal(binding.seat.location)
        if (target := wake.target_for(self._ledger, journal, binding)) is None:
            return []
        due = min(retry_at(one.wake) for one in target.mail)
        if due <= now:
            wake.dispatch(self._ledger, journal, [target])
        return [max(due, now + RECHECK_MS)]


def _claude_idle_since() -> int | None:
    """Return since when Claude Code has been idle: 0 if it is not, and None if it keeps no record.

    No hook tells of an interrupt, so this reads what `claude agents --json` would print.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(
            (claude_home(os.environ) / "sessions" / f"{os.environ['CLAUDE_PID']}.json").read_bytes()
        )
        return int(record["statusUpdatedAt"]) if record["status"] == "idle" else 0
    return None
