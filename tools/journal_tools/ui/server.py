"""Listening on loopback until the process is told to stop."""

import gc
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from journal.errors import Unavailable
from journal_tools.ui.app import application
from journal_tools.ui.console import Console

LOOPBACK = "127.0.0.1"


def serve(console: Console, port: int, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` gets the address as soon as it takes connections."""
    token = secrets.token_hex(16)
    config = uvicorn.Config(
        application(console, token),
        log_level="warning",  # An access log would hold the token.
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise Unavailable(f"port {port} cannot be used ({reason}): give another, or none") from None
    # asyncio leaves Nagle's delay on for a socket that it did not make, which costs a page 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Once it has stopped, uvicorn raises the signal again. It must unwind, so that the journal closes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _keep_pages_responsive()
    with listener, suppress(KeyboardInterrupt):
        announce(f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(config).run([listener])


def _keep_pages_responsive() -> None:
    """Keep the doctor and long reads, which have threads of their own, from holding pages up."""
    # A page gives up the interpreter at every row that it reads, and would wait 5 ms to get it back.
    sys.setswitchinterval(0.0001)
    # A full collection stops every thread, for a tenth of a second once a large run has been read.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
