"""The guarded HTTP service. Each request is checked as it is about to be sent, redirects included."""

import asyncio
import functools
import ipaddress
import posixpath
import re
import socket
import ssl
from typing import Any
from urllib.parse import unquote

from flowkit.authority.capabilities import Pattern
from flowkit.workspace.errors import CapabilityDenied
from flowkit.workspace.guard import Guard
from journal.extras import needs_extra

try:
    import httpx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(needs_extra("step().http", "http"), name="httpx") from error

DEFAULT_TIMEOUT = 30

_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_ORIGIN = re.compile("[^/]*://[^/]*")


class Http:
    """Requests, under `net:get` for GET, HEAD and OPTIONS and `net:post` for every other method.

    The resource is the URL without credentials or fragment. A host that is not on the public internet
    also needs `net:private`, unless the grant spells it out. Options are those of httpx's
    `Client.request`, except that redirects are followed by default.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def request(self, method: str, url: str, **options: Any) -> httpx.Response:
        """Send a request, and return the response whatever its status."""
        with httpx.Client(event_hooks={"request": [self._check]}, **_settings()) as client:
            return client.request(method, url, **options)

    async def arequest(self, method: str, url: str, **options: Any) -> httpx.Response:
        """Like `request`."""
        async with httpx.AsyncClient(event_hooks={"request": [self._acheck]}, **_settings()) as client:
            return await client.request(method, url, **options)

    def get(self, url: str, **options: Any) -> httpx.Response:
        """Send a GET."""
        return self.request("GET", url, **options)

    async def aget(self, url: str, **options: Any) -> httpx.Response:
        """Like `get`."""
        return await self.arequest("GET", url, **options)

    def post(self, url: str, **options: Any) -> httpx.Response:
        """Send a POST."""
        return self.request("POST", url, **options)

    async def apost(self, url: str, **options: Any) -> httpx.Response:
        """Like `post`."""
        return await self.arequest("POST", url, **options)

    def _check(self, request: httpx.Request) -> None:
        self._require_grant(request)
        if not self._may_go_private(request):
            _require_public(request.url)

    async def _acheck(self, request: httpx.Request) -> None:
        self._require_grant(request)
        if not self._may_go_private(request):
            await asyncio.to_thread(_require_public, request.url)

    def _may_go_private(self, request: httpx.Request) -> bool:
        """A star in a host is meant for the internet. Whoever spells a host out means it, wherever it is."""
        origin, target = _origin_of(request.url), request.url.raw_path.decode()

        def grants(pattern: Pattern) -> bool:
            return _grants("net:private", origin, target, pattern) or (
                pattern.resource.startswith(f"{origin}/")
                and _grants(_operation_of(request), origin, target, pattern)
            )

        return self._guard.ceiling.satisfies(grants)

    def _require_grant(self, request: httpx.Request) -> None:
        operation = _operation_of(request)
        path, mark, query = request.url.raw_path.decode().partition("?")
        paths = [path]
        if ".." in (decoded := unquote(path).replace("\\", "/")).split("/"):
            paths.append(posixpath.normpath(decoded))  # Where a server that decodes first would end up.
        # A Host header picks the site on a shared server, so it is as much a destination as the URL.
        for host in dict.fromkeys([request.url.netloc.decode(), *request.headers.get_list("host")]):
            origin = f"{request.url.scheme}://{host}"
            for path in paths:
                grants = functools.partial(_grants, operation, origin, path + mark + query)
                if not self._guard.ceiling.satisfies(grants):
                    # A query often holds a key, and errors are recorded.
                    raise CapabilityDenied(operation, origin + path + ("?*" if mark else ""))


def _operation_of(request: httpx.Request) -> str:
    return "net:get" if request.method in _READING_METHODS else "net:post"


def _origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _require_public(url: httpx.URL) -> None:
    try:
        found = socket.getaddrinfo(url.raw_host, None)
    except socket.gaierror:
        return  # Either a proxy knows the name, or the request will fail and say so.
    if not all(ipaddress.ip_address(address[0]).is_global for *_, address in found):
        raise CapabilityDenied("net:private", f"{_origin_of(url)}/**")


def _grants(operation: str, origin: str, target: str, pattern: Pattern) -> bool:
    # Origins must match by themselves, or `https://*.a.test/**` would grant `https://b.test/.a.test/`.
    site = _ORIGIN.match(pattern.resource)
    on_site = site is None or Pattern(operation, site[0]).matches(operation, origin)
    return on_site and pattern.matches(operation, origin + target)


def _settings() -> dict[str, Any]:
    return {"follow_redirects": True, "timeout": DEFAULT_TIMEOUT, "verify": _trusted_authorities()}


@functools.cache
def _trusted_authorities() -> ssl.SSLContext:
    # Loading certificates is most of the cost of making a client.
    return httpx.create_ssl_context()
