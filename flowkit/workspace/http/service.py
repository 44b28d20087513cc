"""The methods of `step().http`."""

import logging
from typing import Any

import httpx

from flowkit.values.masking import masked
from flowkit.workspace.guard import Guard
from flowkit.workspace.http.body import MAX_RESPONSE_BYTES, BodyLimit
from flowkit.workspace.http.deadline import Deadline
from flowkit.workspace.http.redirects import RedirectChain
from flowkit.workspace.http.transport import AsyncGuardedTransport, GuardedTransport

DEFAULT_TIMEOUT = 30

# httpx would also offer Brotli where that is installed, which is slow to unpack in bounded memory.
_HEADERS = {"Accept-Encoding": "gzip, deflate"}


def _mask(record: logging.LogRecord) -> bool:
    if (safe := masked(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    return True


# httpx logs each URL, with its password and its query, and httpcore the headers that it refuses.
for _name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_name).addFilter(_mask)


class Http:
    """Requests, under `net:get` for GET, HEAD and OPTIONS and `net:post` for every other method.

    The resource is the URL without credentials or fragment. A host that is not on the public internet
    also needs `net:private`, unless the grant spells it out. Options are those of httpx's
    `Client.request`, except that redirects are followed by default, `timeout` bounds the whole call,
    and `max_bytes` bounds the response's body.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def request(self, method: str, url: str, **options: Any) -> httpx.Response:
        """Send a request, and return the response whatever its status."""
        deadline, limit, chain = _take_controls(options)
        transport = GuardedTransport(self._guard.ceiling, deadline, limit)
        with httpx.Client(transport=transport, headers=_HEADERS) as client:
            request = client.build_request(method, url, **options)
            with deadline.enforced(request):
                while True:
                    response = client.send(request, auth=chain.auth)
                    if (following := chain.follow(response)) is None:
                        return response
                    request = following

    async def arequest(self, method: str, url: str, **options: Any) -> httpx.Response:
        """Like `request`."""
        deadline, limit, chain = _take_controls(options)
        transport = AsyncGuardedTransport(self._guard.ceiling, deadline, limit)
        async with httpx.AsyncClient(transport=transport, headers=_HEADERS) as client:
            request = client.build_request(method, url, **options)
            async with deadline.aenforced(request):
                while True:
                    response = await client.send(request, auth=chain.auth)
                    if (following := chain.follow(response)) is None:
                        return response
                    request = following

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


def _take_controls(options: dict[str, Any]) -> tuple[Deadline, BodyLimit, RedirectChain]:
    """Take the options that govern a whole call, and leave those that build its first request."""
    if options.get("timeout", httpx.USE_CLIENT_DEFAULT) is httpx.USE_CLIENT_DEFAULT:
        options["timeout"] = DEFAULT_TIMEOUT
    return (
        Deadline(httpx.Timeout(options["timeout"])),
        BodyLimit(options.pop("max_bytes", MAX_RESPONSE_BYTES)),
        RedirectChain(options.pop("auth", None), enabled=bool(options.pop("follow_redirects", True))),
    )
