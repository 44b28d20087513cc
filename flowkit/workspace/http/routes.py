"""The addresses to which a request may be sent, directly or through a proxy from the environment.

A name is resolved once, here. httpx is then given the address in place of the name, so the address
that was checked is the one that it connects to. TLS still verifies the name.
"""

import functools
import ipaddress
import os
import socket
import ssl
import urllib.request
from typing import Any, NamedTuple, Self

import httpcore
import httpx

from flowkit.workspace.errors import CapabilityDenied
from flowkit.workspace.http.grants import origin_of

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


class Route(NamedTuple):
    """One way to reach the host `name`. `address` is the name itself if the proxy is to resolve it."""

    name: str
    address: str
    proxy: httpx.URL | None = None
    proxy_address: str = ""

    def transport_options(self) -> dict[str, Any]:
        """Return the arguments for an httpx transport that takes this route."""
        trusted = _trusted_authorities(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        options: dict[str, Any] = {"verify": _ContextForName(trusted, self.name)}
        if self.proxy:
            context = None
            if self.proxy.scheme == "https":
                context = _ContextForName(httpcore.default_ssl_context(), self.proxy.raw_host.decode())
            options["proxy"] = httpx.Proxy(self.proxy.copy_with(host=self.proxy_address), ssl_context=context)
        return options


def find_routes(url: httpx.URL, *, public_only: bool) -> list[Route]:
    """Return the routes to a URL, in the order in which to try them. This blocks while it resolves names."""
    if url.scheme not in ("http", "https") or not url.host:
        raise httpx.UnsupportedProtocol("the URL must start with http:// or https:// and name a host")
    name, proxy = url.raw_host.decode(), _proxy_for(url)
    if proxy is None:
        return [Route(name, address) for address in (_public_addresses if public_only else _addresses)(url)]
    addresses = _addresses_to_ask_of_proxy(url) if public_only else [name]
    return [Route(name, address, proxy, via) for via in _addresses(proxy) for address in addresses]


def _proxy_for(url: httpx.URL) -> httpx.URL | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    # httpx accepts each of these spellings as an entry of NO_PROXY.
    spellings = (url.host, url.netloc.decode(), origin_of(url), "*")
    if not proxy or any(map(urllib.request.proxy_bypass, spellings)):
        return None
    return httpx.URL(proxy if "://" in proxy else f"http://{proxy}")


def _addresses_to_ask_of_proxy(url: httpx.URL) -> list[str]:
    """Return checked addresses, since a proxy that was given the name might resolve it to a private one."""
    try:
        addresses = _public_addresses(url)
    except httpx.ConnectError as error:
        raise _left_to_proxy(url, "the name does not resolve on this machine") from error
    if url.scheme == "http" and addresses != [url.host]:
        # A proxy replaces the Host header of a plain request, so an address would reach the wrong site.
        raise _left_to_proxy(url, "the request is not HTTPS")
    return sorted(addresses, key=lambda address: ":" in address)  # Many proxies cannot reach IPv6.


def _left_to_proxy(url: httpx.URL, reason: str) -> CapabilityDenied:
    fix = (
        f"{reason}, so the proxy would choose an address that cannot be checked; "
        "add this capability, or a grant that spells out the host, to each capabilities="
    )
    return CapabilityDenied("net:private", f"{origin_of(url)}/**", fix=fix)


def _public_addresses(url: httpx.URL) -> list[str]:
    addresses = _addresses(url)
    if not all(map(_is_public, addresses)):
        raise CapabilityDenied("net:private", f"{origin_of(url)}/**")
    return addresses


def _addresses(url: httpx.URL) -> list[str]:
    try:
        found = socket.getaddrinfo(url.raw_host.decode(), url.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise httpx.ConnectError(f"{url.host} could not be resolved: {error}") from error
    addresses = []
    for *_, (address, _port, *ipv6_fields) in found:
        zone = ipv6_fields[-1] if ipv6_fields else 0  # A link-local address needs its interface.
        addresses.append(f"{address}%{zone}" if zone else str(address))
    return list(dict.fromkeys(addresses))


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return False
        # These forms lead to the IPv4 address that they contain.
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not address.is_multicast and not address.is_reserved


class _ContextForName(ssl.SSLContext):
    """Has another context verify a given name, whichever host httpx believes that it is talking to.

    httpx's `sni_hostname` extension does this for direct connections, but not through a proxy.
    """

    def __new__(cls, context: ssl.SSLContext, name: str) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, context: ssl.SSLContext, name: str) -> None:
        self._context = context
        self._name = name

    def wrap_socket(self, sock: socket.socket, *_: Any, **__: Any) -> ssl.SSLSocket:
        return self._context.wrap_socket(sock, server_hostname=self._name)

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any) -> ssl.SSLObject:
        return self._context.wrap_bio(incoming, outgoing, server_hostname=self._name)


@functools.cache
def _trusted_authorities(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Load the certificates, which is slow, once for each value of the variables that httpx reads."""
    context = httpx.create_ssl_context()
    context.set_alpn_protocols(["http/1.1"])
    return context
