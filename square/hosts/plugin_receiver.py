"""A receiver that a host's plugin keeps running, and talks to in lines of JSON.

    to the plugin      {"type": "ready"}, {"type": "mail", "id", "text"}, {"type": "error", "message"}
    from the plugin    {"type": "shown", "id"}, {"type": "failed", "id", "message"},
                       {"type": "cancel"}, {"type": "end"}

`end` makes the session's names leave. The end of input only stops the receiver, so a plugin that is
reloaded, or a host that crashes, keeps them.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from journal.common.terminal import one_line
from square.delivery import lifecycle
from square.delivery.ledger import Ledger
from square.delivery.receiver import Receiver
from square.delivery.session import Session

_MAX_LINE_BYTES = 1 << 16
_MESSAGE_WIDTH = 160


class _Shown(msgspec.Struct, tag="shown"):
    id: str


class _Failed(msgspec.Struct, tag="failed"):
    id: str
    message: str = ""


class _Cancel(msgspec.Struct, tag="cancel"):
    """The user interrupted the session."""


class _End(msgspec.Struct, tag="end"):
    """The session is over, so its names leave."""


_DECODER = msgspec.json.Decoder(_Shown | _Failed | _Cancel | _End)


def serve(
    ledger: Ledger,
    session: Session,
    folder: Path,
    name: str | None,
    lines: BinaryIO,
    send: Callable[[object], object],
) -> None:
    """Start a session, and offer it its mail until its plugin ends it or goes away."""
    lifecycle.start(ledger, session, folder, name)
    receiver = Receiver(
        ledger, session, lambda offer: send({"type": "mail", "id": offer.id, "text": offer.page.text})
    )
    has_ended = threading.Event()

    def listen() -> None:
        try:
            while not has_ended.is_set() and (line := lines.readline(_MAX_LINE_BYTES)):
                try:
                    obey(_DECODER.decode(line) if line.strip() else None)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    send({"type": "error", "message": f"a line was not understood, and was skipped: {error}"})
        finally:
            receiver.stop()

    def obey(request: object) -> None:
        match request:
            case _Shown(id):
                receiver.shown(id)
            case _Failed(id, message):
                receiver.failed(id, one_line(message, _MESSAGE_WIDTH))
            case _Cancel():
                receiver.cancel()
            case _End():
                has_ended.set()

    send({"type": "ready"})
    threading.Thread(target=listen, name="square-plugin", daemon=True).start()
    receiver.run()
    if has_ended.is_set():
        lifecycle.end(ledger, session)
