"""Whether a ceiling grants an HTTP request, judged by its method, its URL and its Host header."""

import functools
import posixpath
import re
from urllib.parse import unquote

import httpx

from flowkit.authority.capabilities import Ceiling, Pattern
from flowkit.workspace.errors import CapabilityDenied

_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_ORIGIN = re.compile("[^/]*://[^/]*")


def origin_of(url: httpx.URL) -> str:
    """Return a URL's scheme, host and port. httpx leaves out a port that is the scheme's default."""
    return f"{url.scheme}://{url.netloc.decode()}"


def require_grant(ceiling: Ceiling, request: httpx.Request) -> None:
    """Raise `CapabilityDenied` unless the request is granted."""
    operation = _operation_of(request)
    path, mark, query = _target_of(request).partition("?")
    paths = [path]
    if ".." in (decoded := unquote(path).replace("\\", "/")).split("/"):
        paths.append(posixpath.normpath(decoded))  # Where a server that decodes first would end up.
    # A Host header picks the site on a shared server, so it is as much a destination as the URL.
    for host in dict.fromkeys([request.url.netloc.decode(), *request.headers.get_list("host")]):
        origin = f"{request.url.scheme}://{host}"
        for path in paths:
            if not ceiling.satisfies(functools.partial(_grants, operation, origin, path + mark + query)):
                # A query often holds a key, and errors are recorded.
                raise CapabilityDenied(operation, origin + path + ("?*" if mark else ""))


def may_go_private(ceiling: Ceiling, request: httpx.Request) -> bool:
    """Say whether the request may reach an address that is not on the public internet.

    A star in a host is meant for the internet. Whoever spells a host out means it, wherever it is.
    """
    origin, target = origin_of(request.url), _target_of(request)

    def grants(pattern: Pattern) -> bool:
        return _grants("net:private", origin, target, pattern) or (
            pattern.resource.startswith(f"{origin}/")
            and _grants(_operation_of(request), origin, target, pattern)
        )

    return ceiling.satisfies(grants)


def _operation_of(request: httpx.Request) -> str:
    return "net:get" if request.method in _READING_METHODS else "net:post"


def _target_of(request: httpx.Request) -> str:
    """Return the path and query that will be sent, which httpx's `target` extension can replace."""
    given = request.extensions.get("target", request.url.raw_path)
    target: str = given.decode() if isinstance(given, bytes) else given
    if not target.startswith("/") and target != "*":  # A proxy would read a host from anything else.
        raise ValueError("the target extension must be a path that starts with /: put the host in the URL")
    return target


def _grants(operation: str, origin: str, target: str, pattern: Pattern) -> bool:
    # Origins must match by themselves, or `https://*.a.test/**` would grant `https://b.test/.a.test/`.
    site = _ORIGIN.match(pattern.resource)
    on_site = site is None or Pattern(operation, site[0]).matches(operation, origin)
    return on_site and pattern.matches(operation, origin + target)
