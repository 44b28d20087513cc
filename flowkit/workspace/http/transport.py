"""The httpx transports through which every request of a call passes, those made by `auth=` included."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

import httpx

from flowkit.authority.capabilities import Ceiling
from flowkit.workspace.http.body import BodyLimit, LimitedResponse
from flowkit.workspace.http.deadline import Deadline
from flowkit.workspace.http.grants import may_go_private, require_grant
from flowkit.workspace.http.routes import Route, find_routes

# Nothing of the request has been sent when one of these is raised, so the next route may be tried.
_UNREACHABLE = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_LEAST_SECONDS_TO_CONNECT = 2


class _Guarded:
    """What the blocking and the async transport share. Each serves one call, on one connection at a time."""

    def __init__(self, ceiling: Ceiling, deadline: Deadline, limit: BodyLimit) -> None:
        self._ceiling = ceiling
        self._deadline = deadline
        self._limit = limit
        self._destination: tuple[Route, str, int | None] | None = None

    def _authorize(self, request: httpx.Request) -> Future[list[Route]]:
        """Check a request, and start to find its routes."""
        require_grant(self._ceiling, request)
        public_only = not may_go_private(self._ceiling, request)
        self._deadline.remaining()
        self._deadline.connecting = True
        routes: Future[list[Route]] = Future()
        routes.set_running_or_notify_cancel()

        def find() -> None:
            try:
                found = find_routes(request.url, public_only=public_only)
            except Exception as error:
                routes.set_exception(error)
            else:
                name = request.extensions.get("sni_hostname")
                routes.set_result([route._replace(name=name or route.name) for route in found])

        # A resolver cannot be interrupted, and a pool's thread that waited for one would hold up exit.
        threading.Thread(target=find, name="flowkit-resolver", daemon=True).start()
        return routes

    def _needs_new_connection(self, request: httpx.Request, route: Route) -> bool:
        previous, self._destination = self._destination, (route, request.url.scheme, request.url.port)
        return previous != self._destination

    def _addressed(self, request: httpx.Request, route: Route, routes_left: int, trace: Any) -> httpx.Request:
        """Return a copy of the request that takes a route, and leaves time to try the routes after it."""
        timeouts = dict(request.extensions.get("timeout", {}))
        if (left := self._deadline.remaining()) is not None:
            share = max(left / routes_left, _LEAST_SECONDS_TO_CONNECT)
            timeouts["connect"] = min(share, left, timeouts.get("connect") or left)
        return httpx.Request(
            request.method,
            request.url.copy_with(host=route.address),
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "timeout": timeouts, "trace": trace},
        )

    def _note_progress(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(".send_request_headers.started") and details["request"].method != b"CONNECT":
            self._deadline.connecting = False


class GuardedTransport(_Guarded, httpx.BaseTransport):
    """Sends granted requests to checked addresses."""

    _inner: httpx.BaseTransport = httpx.BaseTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        def trace(event: str, details: dict[str, Any]) -> None:
            self._note_progress(event, details)
            if event.endswith(".connect_tcp.started"):
                self._deadline.watch(None)
            elif event.endswith(".connect_tcp.complete"):
                self._deadline.watch(details["return_value"].get_extra_info("socket"))
            if callers_trace := request.extensions.get("trace"):
                callers_trace(event, details)

        routes = self._authorize(request).result(self._deadline.remaining())
        while True:
            route = routes.pop(0)
            if self._needs_new_connection(request, route):
                self.close()
                self._inner = httpx.HTTPTransport(**route.transport_options())
            try:
                response = self._inner.handle_request(self._addressed(request, route, len(routes) + 1, trace))
                return LimitedResponse(response, self._limit, self._deadline)
            except _UNREACHABLE:
                if not routes:
                    raise

    def close(self) -> None:
        self._inner.close()


class AsyncGuardedTransport(_Guarded, httpx.AsyncBaseTransport):
    """Like `GuardedTransport`."""

    _inner: httpx.AsyncBaseTransport = httpx.AsyncBaseTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        async def trace(event: str, details: dict[str, Any]) -> None:
            self._note_progress(event, details)
            if callers_trace := request.extensions.get("trace"):
                await callers_trace(event, details)

        routes = await asyncio.wrap_future(self._authorize(request))
        while True:
            route = routes.pop(0)
            if self._needs_new_connection(request, route):
                await self.aclose()
                self._inner = httpx.AsyncHTTPTransport(**route.transport_options())
            try:
                addressed = self._addressed(request, route, len(routes) + 1, trace)
                response = await self._inner.handle_async_request(addressed)
                return LimitedResponse(response, self._limit, self._deadline)
            except _UNREACHABLE:
                if not routes:
                    raise

    async def aclose(self) -> None:
        await self._inner.aclose()
