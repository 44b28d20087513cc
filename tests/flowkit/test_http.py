"""What `step().http` sends, where it connects, and how much time and memory it may take.

Nothing here leaves this machine: names are resolved from a table, and `connect` itself takes the one
public address to loopback and refuses every other.
"""

import asyncio
import gzip
import json
import os
import pickle
import select
import socket
import ssl
import subprocess
import threading
import tracemalloc
import zlib
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote, unquote

import httpx
import pytest

from flowkit import Ceiling, Secret, action, step
from flowkit.testing import TestEngine
from flowkit.workspace import CapabilityDenied, RedirectRefused, ResponseTooLarge
from flowkit.workspace.services import Services
from tools.harness.processes import PATIENCE

PUBLIC, PUBLIC_BUT_DOWN = "93.184.216.34", "93.184.216.35"
KEY = "made-up key/é+123456"
MIB = 1 << 20


@pytest.fixture(autouse=True)
def network(monkeypatch):
    """`names` gives each name's addresses, or a function that does. `dialled` lists the connections."""
    network = SimpleNamespace(names={"a.test": [PUBLIC], "b.test": [PUBLIC]}, dialled=[])
    real_resolve, real_connect = socket.getaddrinfo, socket.socket.connect

    def resolve(host, port, *_, **__):
        host = host.decode() if isinstance(host, bytes) else host
        answer = network.names.get(host, [host])
        return [
            real_resolve(address, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
            for address in (answer() if callable(answer) else answer)
        ]

    def connect(self, address):
        network.dialled.append(address[0])
        if address[0] not in (PUBLIC, "127.0.0.1"):
            raise ConnectionRefusedError(address[0])
        return real_connect(self, ("127.0.0.1", address[1]))

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "unused.test")  # With no such variable, macOS would use its own settings.
    return network


class Handler(BaseHTTPRequestHandler):
    """Notes each request, redirects `/<status>/<target>`, and gives other paths to the site's `answer`."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        status, _, target = self.path[1:].partition("/")
        if status.isdigit():
            self.reply(
                status=int(status), Location=unquote(target), Set_Cookie=f"from{self.server.port}=1; Path=/"
            )
        else:
            self.server.answer(self)

    do_POST = do_HEAD = do_GET

    def do_CONNECT(self):
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers))
        host, _, port = self.path.rpartition(":")
        self.close_connection = True
        try:
            far = socket.create_connection((host, int(port)))
        except OSError:
            self.reply(status=502)
            return
        with far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while ready := select.select([self.connection, far], [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(MIB)):
                    break
                (self.connection if ready[0] is far else far).sendall(data)

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(OSError):  # Clients hang up on purpose.
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=a.test -keyout key.pem -out cert.pem "
        "-addext subjectAltName=DNS:a.test,DNS:proxy.test"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture
def serve(certificate, monkeypatch):
    """Start sites, each of which is a proxy too."""

    def serve(answer=lambda handler: handler.reply(b"ok"), *, tls=False, host="a.test"):
        site = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            site.socket = context.wrap_socket(site.socket, server_side=True)
        site.answer, site.seen, site.port, site.ended = answer, [], site.server_port, threading.Event()
        site.url = f"{'https' if tls else 'http'}://{host}:{site.port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        cleanup.callback(site.shutdown)
        cleanup.callback(site.ended.set)
        return site

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    with ExitStack() as cleanup:
        yield serve


@pytest.fixture(params=["sync", "async"])
def form(request):
    return request.param


@pytest.fixture
def fetch(form, tmp_path):
    def fetch(url, method="GET", grants=("net:get:**", "net:post:**"), **options):
        http = Services(tmp_path, Ceiling().narrow(grants)).http
        if form == "sync":
            return http.request(method, url, **options)
        return asyncio.run(http.arequest(method, url, **options))

    return fetch


@pytest.fixture
def post_in_a_step(form, monkeypatch):
    """Post from a step that has revealed KEY as a Secret."""

    def post(url, **options):
        monkeypatch.setenv("DEMO_KEY", KEY)
        given = SimpleNamespace(url=url, options=options)

        def plain() -> int:
            Secret.env("DEMO_KEY").reveal()
            return step().http.post(given.url, **given.options).status_code

        async def awaited() -> int:
            Secret.env("DEMO_KEY").reveal()
            return (await step().http.apost(given.url, **given.options)).status_code

        with TestEngine() as engine:
            return engine.run(action(plain if form == "sync" else awaited)())

    return post


def redirect(site, target, status=302):
    return f"{site.url}/{status}/{quote(target, safe='')}"


def signed(request):
    request.headers["X-Signature"] = "hunter2"
    return request


def names_of(seen):
    return {name.lower() for name in seen.headers}


USUAL_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent"}


@pytest.mark.parametrize("change", ["host", "port", "scheme"])
@pytest.mark.parametrize(
    ("userinfo", "options"),
    [
        ("", {"headers": {"X-Api-Key": "k", "Authorization": "k", "Cookie": "k=k", "Referer": "k"}}),
        ("", {"auth": ("me", "hunter2")}),
        ("", {"auth": signed}),
        ("", {"cookies": {"session": "hunter2"}}),
        ("me:hunter2@", {}),
    ],
)
def test_another_origin_gets_no_credentials(serve, fetch, change, userinfo, options):
    first = serve()
    other = first if change == "host" else serve(tls=change == "scheme")
    target = other.url.replace("a.test", "b.test") if change == "host" else other.url
    response = fetch(redirect(first, target).replace("//", f"//{userinfo}"), **options)
    assert (response.text, len(response.history)) == ("ok", 1)
    assert names_of(first.seen[0]) > USUAL_HEADERS
    assert names_of(other.seen[-1]) == USUAL_HEADERS
    assert other.seen[-1].headers["Host"] == target.partition("//")[2]


def test_the_same_origin_keeps_credentials_and_another_keeps_harmless_headers(serve, fetch):
    first, other = serve(), serve()
    url = redirect(first, redirect(first, other.url))
    fetch(url, auth=("me", "hunter2"), headers={"X-Api-Key": "k", "Range": "bytes=0-1", "User-Agent": "mine"})
    assert names_of(first.seen[1]) >= {"x-api-key", "authorization", "cookie"}
    assert (other.seen[0].headers["Range"], other.seen[0].headers["User-Agent"]) == ("bytes=0-1", "mine")


def test_a_chain_that_comes_back_brings_only_the_cookies_that_the_origin_set(serve, fetch):
    first, other = serve(), serve()
    response = fetch(redirect(first, redirect(other, first.url)), headers={"X-Api-Key": "k"}, auth=signed)
    assert [each.url.port for each in response.history] == [first.port, other.port]
    assert names_of(first.seen[1]) == USUAL_HEADERS | {"cookie"}
    assert first.seen[1].headers["Cookie"] == f"from{first.port}=1"


def test_only_the_first_origin_has_its_challenge_answered(serve, fetch):
    def challenge(handler):
        status = 200 if "Authorization" in handler.headers else 401
        handler.reply(status=status, WWW_Authenticate='Digest realm="r", nonce="n"')

    first, other = serve(challenge), serve(challenge)
    assert fetch(redirect(first, "/in"), auth=httpx.DigestAuth("me", "hunter2")).status_code == 200
    assert fetch(redirect(first, other.url), auth=httpx.DigestAuth("me", "hunter2")).status_code == 401
    assert [names_of(seen) for seen in other.seen] == [USUAL_HEADERS]


def test_redirects_can_be_left_unfollowed_and_do_not_go_on_for_ever(serve, fetch):
    site = serve(lambda handler: handler.reply(status=302, Location="/again"))
    response = fetch(redirect(site, "http://b.test/"), follow_redirects=False, headers={"X-Api-Key": "k"})
    assert (response.status_code, response.next_request.url) == (302, "http://b.test/")
    assert "X-Api-Key" not in response.next_request.headers
    with pytest.raises(httpx.TooManyRedirects):
        fetch(site.url)


@pytest.mark.parametrize("status", [307, 308])
@pytest.mark.parametrize(
    "body",
    [
        {"json": {"key": KEY}},
        {"data": {"key": KEY}},
        {"content": KEY},
        {"content": json.dumps([KEY])},
        {"files": {"key": KEY.encode()}},
    ],
)
@pytest.mark.slow
def test_a_body_with_a_secret_stays_with_its_origin(serve, post_in_a_step, status, body):
    first, other = serve(), serve()
    assert post_in_a_step(redirect(first, "/here", status), **body) == 200
    with pytest.raises(RedirectRefused, match="follow_redirects=False"):
        post_in_a_step(redirect(first, other.url, status), **body)
    assert other.seen == []


def test_what_httpx_logs_is_masked(serve, post_in_a_step, caplog):
    caplog.set_level("DEBUG")
    post_in_a_step(serve().url.replace("://", "://me:hunter2xyz@"), params={"key": KEY})
    assert "HTTP Request: POST http://me:***@" in caplog.text
    assert "key=<secret" in caplog.text
    assert "hunter2xyz" not in caplog.text


def test_a_redirect_is_followed_where_the_secret_can_be_left_behind(serve, post_in_a_step):
    first, other = serve(), serve()
    post_in_a_step(redirect(first, other.url, 307), content="plain", headers={"User-Agent": KEY.encode()})
    post_in_a_step(redirect(first, other.url, 303), content=KEY)
    assert [seen.body for seen in other.seen] == [b"plain", b""]
    assert "User-Agent" not in other.seen[0].headers


@pytest.mark.parametrize("tls", [False, True])
def test_the_connection_goes_to_the_address_that_was_checked(serve, fetch, network, tls):
    site, answers = serve(tls=tls), iter([[PUBLIC]])
    network.names["a.test"] = lambda: next(answers, ["127.0.0.1"])
    assert fetch(f"{site.url}/page").url == f"{site.url}/page"
    assert network.dialled == [PUBLIC]
    assert site.seen[0].headers["Host"] == f"a.test:{site.port}"


def test_tls_verifies_each_name_although_two_share_an_address(serve, fetch):
    site = serve(tls=True)
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(redirect(site, site.url.replace("a.test", "b.test")))
    assert len(site.seen) == 1


def test_the_next_address_is_tried_when_one_is_down(serve, fetch, network):
    network.names["a.test"] = [PUBLIC_BUT_DOWN, PUBLIC]
    assert fetch(serve().url, "POST", content="once").text == "ok"
    assert network.dialled == [PUBLIC_BUT_DOWN, PUBLIC]


@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "::1", "::ffff:127.0.0.1", "::127.0.0.1", "64:ff9b::127.0.0.1", "2002:7f00:1::"],
)
def test_one_private_address_among_several_is_refused_in_any_form(fetch, network, address):
    network.names["a.test"] = [PUBLIC_BUT_DOWN, address]
    with pytest.raises(CapabilityDenied, match="net:private"):
        fetch("http://a.test/")
    assert network.dialled == []


def test_a_name_that_does_not_resolve_gets_no_second_chance(serve, fetch, network):
    answers = iter([["unknown.test"]])
    network.names["a.test"] = lambda: next(answers, ["127.0.0.1"])
    with pytest.raises(httpx.ConnectError, match="could not be resolved") as raised:
        fetch(serve().url)
    assert (network.dialled, raised.value.request.url.host) == ([], "a.test")


def test_the_target_extension_is_checked_like_a_path(serve, fetch):
    site = serve()
    with pytest.raises(CapabilityDenied, match="/closed"):
        fetch(f"{site.url}/open", grants=[f"net:get:{site.url}/open"], extensions={"target": b"/closed"})
    with pytest.raises(ValueError, match="must be a path"):
        fetch(site.url, extensions={"target": b"localhost:1"})
    assert site.seen == []


@pytest.fixture
def proxy(serve, network, monkeypatch):
    network.names["proxy.test"] = ["127.0.0.1"]
    proxy = serve(lambda handler: handler.reply(b"proxied"), host="me:pass@proxy.test")
    monkeypatch.setenv("ALL_PROXY", proxy.url)
    return proxy


@pytest.mark.parametrize("proxy_has_tls", [False, True])
def test_a_proxy_is_asked_for_the_checked_address(serve, fetch, network, proxy, monkeypatch, proxy_has_tls):
    if proxy_has_tls:
        proxy = serve(tls=True, host="me:pass@proxy.test")
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    site = serve(tls=True)
    network.names["a.test"] = [PUBLIC_BUT_DOWN, PUBLIC]
    assert fetch(site.url).text == "ok"
    assert [seen.path for seen in proxy.seen] == [f"{PUBLIC_BUT_DOWN}:{site.port}", f"{PUBLIC}:{site.port}"]
    assert proxy.seen[1].headers["Proxy-Authorization"] == "Basic bWU6cGFzcw=="
    assert site.seen[0].headers["Host"] == f"a.test:{site.port}"
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(site.url.replace("a.test", "b.test"))


@pytest.mark.parametrize("url", ["https://unknown.test/", "http://unknown.test/", "http://a.test/"])
def test_a_star_does_not_let_a_proxy_choose_the_address(fetch, proxy, url):
    with pytest.raises(CapabilityDenied, match="the proxy would choose") as raised:
        fetch(url)
    assert (raised.value.capability, proxy.seen) == (f"net:private:{url}**", [])


@pytest.mark.parametrize("grants", [None, ["net:*:**"], ["net:get:http://unknown.test/**"]])
def test_a_proxy_resolves_a_name_that_may_be_private(fetch, proxy, grants):
    assert fetch("http://unknown.test/page", grants=grants).text == "proxied"
    assert proxy.seen[0].path == "http://unknown.test/page"


@pytest.mark.parametrize(
    "exceptions", ["a.test", "b.test, .test", "b.test,*", "a.test:{}", "http://a.test:{}"]
)
def test_no_proxy_goes_by_the_name(serve, fetch, proxy, monkeypatch, exceptions):
    site = serve()
    monkeypatch.setenv("no_proxy", exceptions.format(site.port))
    assert (fetch(site.url).text, proxy.seen) == ("ok", [])


def dripping(start, drop):
    """Return an answer that is never silent for long, and that outlasts the timeouts of these tests."""

    def answer(handler):
        handler.close_connection = True
        handler.wfile.write(start)
        for _ in range(500):
            if not handler.server.ended.wait(0.02):
                handler.wfile.write(drop)
        handler.server.finished = True

    return answer


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize(
    ("start", "drop"),
    [
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"x"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n", b"x"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b"x"),
    ],
)
@pytest.mark.slow
def test_the_timeout_ends_a_response_that_drips(serve, fetch, start, drop, tls):
    site = serve(dripping(start, drop), tls=tls)
    with pytest.raises(httpx.TimeoutException, match=r"within 0\.3 s"):
        fetch(site.url, timeout=0.3)
    assert not hasattr(site, "finished")


def test_the_timeout_spans_redirects(serve, fetch):
    def slowly(handler):
        handler.server.ended.wait(0.1)
        handler.reply(status=302, Location="/again")

    with pytest.raises(httpx.TimeoutException):
        fetch(serve(slowly).url, timeout=httpx.Timeout(0.5, connect=0.4))


@pytest.mark.parametrize("grants", [None, ["net:get:**"]])
def test_the_timeout_ends_the_wait_for_a_resolver(fetch, network, grants):
    released, answered = threading.Event(), []

    def stuck():
        answered.append(released.wait(PATIENCE))
        return [PUBLIC_BUT_DOWN]

    network.names["a.test"] = stuck
    with pytest.raises(httpx.ConnectTimeout):
        fetch("http://a.test/", grants=grants, timeout=0.05)
    assert answered == []
    released.set()


def test_the_timeout_ends_slow_unpacking(serve, fetch):
    # zlib copies all that follows the end of a stream each time that it is given more.
    packed = gzip.compress(gzip.compress(b"") + bytes(48 * MIB))
    with pytest.raises(httpx.TimeoutException):
        fetch(serve(lambda handler: handler.reply(packed, Content_Encoding="gzip, gzip")).url, timeout=0.3)


@pytest.mark.slow
def test_a_silent_server_is_a_read_timeout(serve, fetch):
    with pytest.raises(httpx.ReadTimeout):
        fetch(serve(lambda handler: handler.server.ended.wait()).url, timeout=1)


ENCODINGS = {
    "identity": lambda data: data,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "deflate, GZIP": lambda data: gzip.compress(zlib.compress(data)),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_body_is_counted_after_decompression(serve, fetch, encoding):
    body = os.urandom(50_000).hex().encode()
    packed = ENCODINGS[encoding](body)
    site = serve(lambda handler: handler.reply(packed, Content_Encoding=encoding))
    response = fetch(site.url, max_bytes=len(body))
    assert response.content == b"".join(response.iter_bytes(7)) == body
    assert (response.headers["Content-Encoding"], response.num_bytes_downloaded) == (encoding, len(packed))
    with pytest.raises(ResponseTooLarge, match=r"99,999 bytes.*max_bytes="):
        fetch(site.url, max_bytes=len(body) - 1)


@pytest.mark.parametrize("encoding", ["gzip", "deflate, GZIP"])
@pytest.mark.slow
def test_a_body_that_unpacks_to_far_more_is_refused_in_little_memory(serve, fetch, encoding):
    packed = ENCODINGS[encoding](bytes(80 * MIB))
    site = serve(lambda handler: handler.reply(packed, Content_Encoding=encoding))
    with pytest.raises(ResponseTooLarge, match="67,108,864 bytes"):
        fetch(site.url)
    tracemalloc.start()
    try:
        with pytest.raises(ResponseTooLarge):
            fetch(site.url, max_bytes=MIB)
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def test_a_stated_length_is_refused_before_the_body_comes_but_may_be_asked_for(serve, fetch):
    site = serve(lambda handler: handler.reply(Content_Length=1 << 40))
    with pytest.raises(ResponseTooLarge):
        fetch(site.url)
    assert fetch(site.url, "HEAD").headers["Content-Length"] == str(1 << 40)


def test_bodies_of_unstated_length_and_of_redirects_count(serve, fetch):
    endless = serve(dripping(b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 600))
    circular = serve(lambda handler: handler.reply(b"x" * 600, status=302, Location="/again"))
    for site in (endless, circular):
        with pytest.raises(ResponseTooLarge):
            fetch(site.url, max_bytes=1000)
    assert not hasattr(endless, "finished")


@pytest.mark.parametrize(
    "timeout", [None, 60, (60, 60), httpx.Timeout(60, read=None), httpx.USE_CLIENT_DEFAULT]
)
def test_the_options_and_the_response_are_those_of_httpx(serve, fetch, form, timeout):
    events = []

    async def note(event, _):
        events.append(event)

    trace = note if form == "async" else lambda event, _: events.append(event)
    site = serve(lambda handler: handler.reply(b'{"a": 1}', Set_Cookie="c=d"))
    options = {"params": {"q": "é"}, "json": [1], "timeout": timeout, "extensions": {"trace": trace}}
    response = fetch(f"{site.url}/page", "POST", **options).raise_for_status()
    assert (site.seen[0].path, site.seen[0].body) == ("/page?q=%C3%A9", b"[1]")
    assert pickle.loads(pickle.dumps(response)).json() == {"a": 1}
    assert (response.json(), response.cookies["c"], response.http_version) == ({"a": 1}, "d", "HTTP/1.1")
    assert response.elapsed.total_seconds() > 0
    assert "connection.connect_tcp.complete" in events


def test_mistaken_options_are_named(fetch):
    with pytest.raises(ValueError, match="max_bytes must be"):
        fetch("http://a.test/", max_bytes="1 MB")
    with pytest.raises(TypeError, match="heders"):
        fetch("http://a.test/", heders={})
    with pytest.raises(httpx.UnsupportedProtocol):
        fetch("a.test/page")
