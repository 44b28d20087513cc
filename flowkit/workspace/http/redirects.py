"""Following redirects without taking one origin's credentials to another."""

import json
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote_to_bytes

import httpx

from flowkit.values.masking import any_revealed, secret_in
from flowkit.workspace.errors import RedirectRefused
from flowkit.workspace.http.grants import origin_of

_MOST_REDIRECTS = 20
_JSON_ESCAPES = re.compile(rb"(?:\\u[0-9a-fA-F]{4})+")

# Any header can be a credential, so only these go to another origin.
_HARMLESS_HEADERS = frozenset(
    {
        "accept",
        "accept-charset",
        "accept-encoding",
        "accept-language",
        "cache-control",
        "connection",
        "content-encoding",
        "content-language",
        "content-length",
        "content-type",
        "host",
        "if-match",
        "if-modified-since",
        "if-none-match",
        "if-range",
        "if-unmodified-since",
        "pragma",
        "range",
        "transfer-encoding",
        "user-agent",
    }
)


class RedirectChain:
    """The redirects of one call. Credentials that were dropped stay dropped, even if the chain comes back."""

    def __init__(self, auth: Any, *, enabled: bool) -> None:
        self.auth = auth
        """The `auth=` with which to send the next request."""
        self._enabled = enabled
        self._history: list[httpx.Response] = []
        # httpx's one jar would share a host's cookies among all its ports and schemes.
        self._cookies: defaultdict[str, httpx.Cookies] = defaultdict(httpx.Cookies)

    def follow(self, response: httpx.Response) -> httpx.Request | None:
        """Return the request that a response leads to, or None if the response is the one to return."""
        for each in (*response.history, response):
            self._cookies[origin_of(each.url)].extract_cookies(each)
        response.history = [*self._history, *response.history]
        request = response.next_request
        if request is None:
            return None
        leaves_origin = origin_of(request.url) != origin_of(response.url)
        request.extensions = {name: value for name, value in request.extensions.items() if name != "target"}
        request.headers.pop("cookie", None)
        if leaves_origin:
            _drop_credentials(request)
        self._cookies[origin_of(request.url)].set_cookie_header(request)
        if not self._enabled:
            return None
        if leaves_origin:
            _refuse_secret_in_body(request)
        if leaves_origin or self.auth is None:
            self.auth = httpx.Auth()  # Adds nothing, whereas None would use a password in the new URL.
        self._history = [*response.history, response]
        if len(self._history) > _MOST_REDIRECTS:
            raise httpx.TooManyRedirects(f"there were more than {_MOST_REDIRECTS} redirects", request=request)
        return request


def _drop_credentials(request: httpx.Request) -> None:
    request.headers = httpx.Headers(
        [
            (name, value)
            for name, value in request.headers.raw
            if name.decode().lower() in _HARMLESS_HEADERS and not _secret_in(value)
        ]
    )
    request.headers["Host"] = request.url.netloc.decode()
    request.extensions = {name: value for name, value in request.extensions.items() if name != "sni_hostname"}


def _refuse_secret_in_body(request: httpx.Request) -> None:
    if not any_revealed():
        return
    origin = origin_of(request.url)
    if not isinstance(request.stream, httpx.ByteStream):
        raise RedirectRefused(origin, "it is a stream or a file, and may hold a revealed secret")
    if secret := _secret_in(request.read()):
        raise RedirectRefused(origin, f"it holds the secret {secret}")


def _secret_in(data: bytes) -> str | None:
    """Return the name of a revealed secret that is in some text, JSON or form."""
    if not any_revealed():
        return None
    as_form = unquote_to_bytes(data.replace(b"+", b" "))
    as_json = _JSON_ESCAPES.sub(lambda found: json.loads(b'"%b"' % found[0]).encode(errors="replace"), data)
    return secret_in(b"\n".join((data, as_form, as_json)).decode(errors="replace"))
