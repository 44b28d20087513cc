"""Who may use the console, and what its pages may load.

Loopback keeps out other machines, but not other users of this one, nor other sites in the same
browser. The token stops both. It is the first segment of every path, and not a cookie, because a
browser would hand a cookie to every other server on loopback. Host and Origin are checked too, so
that a site which has learnt the token can neither rebind its name to loopback nor post a form.
"""

import re
from secrets import compare_digest

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_FORM_BYTES = 4 << 20

# Any port, since a tunnel may give the console another.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    """ASGI middleware that checks every request, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_guarded)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        reads = scope["method"] in ("GET", "HEAD")
        if not _LOOPBACK_HOST.fullmatch(host):
            return PlainTextResponse("The console answers only as 127.0.0.1 or localhost.", 403)
        if not compare_digest(scope["path"][1:].partition("/")[0].encode(), self._token):
            return PlainTextResponse(
                "This address lacks the console's token: open the one that `journal ui` printed. "
                "Each start makes a new one.",
                403,
            )
        if origin != f"http://{host}" and not (reads and origin is None):
            return PlainTextResponse("The console takes this request only from its own pages.", 403)
        length = headers.get("content-length", "")
        if not reads and ("transfer-encoding" in headers or not length.isdecimal()):
            return PlainTextResponse("A form must state its length.", 411)
        if not reads and int(length) > MAX_FORM_BYTES:
            return PlainTextResponse(f"A form holds at most {MAX_FORM_BYTES:,} bytes: send less.", 413)
        return None
