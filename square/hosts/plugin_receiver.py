"""A receiver that a host's plugin keeps running, and talks to in lines of JSON.

docs/guides/agent-hosts.md lists the lines. `end` gives up the session's names. The end of input alone keeps
them, for a plugin that is reloaded, and the session counts as dead until its receiver is back.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import msgspec

from journal.common.terminal import one_line
from square.delivery import brake, lifecycle, wording
from square.delivery.ledger import ACCESS_ERRORS, Ledger
from square.delivery.ownership import own_bindings
from square.delivery.receiver import Receiver
from square.delivery.session import Session
from square.delivery.state import state_of
from square.delivery.tool_calls import ToolCall
from square.delivery.turns import TurnTracker

_MAX_LINE_BYTES = 1 << 16
_MESSAGE_WIDTH = 160


class _Shown(msgspec.Struct, tag="shown"):
    id: str


class _Failed(msgspec.Struct, tag="failed"):
    id: str
    message: str = ""


class _Prompt(msgspec.Struct, tag="prompt"):
    """A person has given a prompt."""


class _Working(msgspec.Struct, tag="working"):
    """A turn has begun."""


class _Tool(msgspec.Struct, tag="tool"):
    """A tool has returned."""

    name: str
    command: str = ""
    background: bool = False
    output: str = ""


class _Idle(msgspec.Struct, tag="idle"):
    """The turn is over."""


class _Ask(msgspec.Struct, tag="ask"):
    """Answered once all earlier lines are dealt with."""


class _Cancel(msgspec.Struct, tag="cancel"):
    """The user interrupted the session."""


class _End(msgspec.Struct, tag="end"):
    """The session is over."""

    cleared: bool = False


_DECODER = msgspec.json.Decoder(_Shown | _Failed | _Prompt | _Working | _Tool | _Idle | _Ask | _Cancel | _End)


def serve(
    ledger: Ledger, session: Session, lines: BinaryIO, send: Callable[[object], object], *, is_one_job: bool
) -> None:
    """Offer a session that has started its mail, until its plugin ends it or goes away.

    With `is_one_job`, the session also ends when the plugin goes away.
    """
    receiver = Receiver(
        ledger, session, lambda offer: send({"type": "mail", "id": offer.id, "text": offer.page.text})
    )
    turns, enqueue = TurnTracker(ledger, session), receiver.mail_watcher.request
    endings: list[_End] = []

    def listen() -> None:
        try:
            while not endings and (line := lines.readline(_MAX_LINE_BYTES)):
                try:
                    handle(_DECODER.decode(line) if line.strip() else None)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    send({"type": "error", "message": f"a line was not understood, and was skipped: {error}"})
        finally:
            receiver.stop()

    def handle(request: object) -> None:
        match request:
            case _Shown(id):
                receiver.shown(id)
            case _Failed(id, message):
                receiver.failed(id, one_line(message, _MESSAGE_WIDTH))
            case _Prompt():
                receiver.prompted()
            case _Working():
                enqueue(lambda: turns.mark("working"))
            case _Tool(name, command, background, output):
                enqueue(lambda: turns.used_tools([ToolCall(name, command, background)], output))
            case _Idle():
                enqueue(turns.stopped)
            case _Ask():
                enqueue(
                    lambda: send(
                        {"type": "answer", "offer": receiver.offer_id, **_session_report(ledger, session)}
                    )
                )
            case _Cancel():
                receiver.cancel()
            case _End():
                endings.append(request)

    receiver.mail_watcher.claim()
    send({"type": "ready"})
    threading.Thread(target=listen, name="square-plugin", daemon=True).start()
    try:
        receiver.run()
    finally:
        if endings or is_one_job:
            lifecycle.end(ledger, session, is_cleared=any(one.cleared for one in endings))
        else:
            turns.mark("dead")


def _session_report(ledger: Ledger, session: Session) -> dict[str, object]:
    """Return what to tell the model of its names and the user of the brake, and whether it has a terminal."""
    with suppress(*ACCESS_ERRORS), ledger.journal.read() as tx:
        seats, state = [one.seat for one in own_bindings(tx, session.id)], state_of(tx, session.id)
        is_paused = state is not None and state.wakes >= ledger.timings.wake_limit
        names = wording.introduction(seats, state.inherited_name if state else None)
        notice = brake.notice(ledger) if is_paused else ""
        return {"names": names, "notice": notice, "terminal": bool(state and state.terminal)}
    return {}
