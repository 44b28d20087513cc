"""The console over plain HTTP, and just enough reading of HTML to say what a page shows."""

import json
import sys
from collections import defaultdict
from contextlib import closing, contextmanager
from html.parser import HTMLParser
from http.client import HTTPConnection
from http.cookies import SimpleCookie
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from tools.harness.processes import PATIENCE, eventually, started

MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script></textarea>\"'&amp;{{7*7}}"

_VOID = ("meta", "link", "img", "input")


class Html(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self.tags = set()
        self._open = []
        self._text = defaultdict(list)
        self._elements = defaultdict(list)
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        for id in self._open:
            self._elements[id].append((tag, attributes))
        if tag not in _VOID:
            self._open.append(attributes.get("id"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for id in self._open:
            self._text[id].append(data)

    def __contains__(self, id):
        return id in self._text or id in self._elements

    def __getitem__(self, id):
        """Return the words within an element."""
        assert id in self, f"no #{id} in: {self['main']}"
        return " ".join(" ".join(self._text[id]).split())

    def all(self, tag, within="main"):
        """Return the attributes of each element of a kind."""
        return [attributes for each, attributes in self._elements[within] if each == tag]

    def links(self, within="main"):
        return [each["href"] for each in self.all("a", within)]

    def hidden(self, within):
        return [
            (each["name"], each["value"])
            for each in self.all("input", within)
            if each.get("type") == "hidden"
        ]


class Reply(NamedTuple):
    status: int
    headers: object
    text: str


class Client:
    def __init__(self, root):
        self.root = root
        self.host, self.path = urlsplit(root)[1:3]
        self._cookies = SimpleCookie()

    def request(self, method, address, body=None, **headers):
        """Send a request as the console's own page would. A header given as None is left out."""
        cookie = "; ".join(f"{name}={each.value}" for name, each in self._cookies.items())
        headers = {"Host": self.host, "Origin": f"http://{self.host}", "Cookie": cookie, **headers}
        path = address if address.startswith("/") else self.path + address.partition("#")[0]
        with closing(HTTPConnection(self.host, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, {name: text for name, text in headers.items() if text})
            response = connection.getresponse()
            self._cookies.load(response.headers.get("set-cookie", ""))
            return Reply(response.status, response.headers, response.read().decode())

    def page(self, address, code=200, **fields):
        """Return a page once it has nothing more to fill in."""

        def settled():
            reply = self.request("GET", f"{address}?{urlencode(fields)}" if fields else address)
            while reply.status == 307:
                reply = self.request("GET", reply.headers["location"])
            assert reply.status == code, reply.text
            return "data-busy" not in reply.text and reply.text

        return Html(eventually(settled))

    def post(self, action, hidden=(), **fields):
        """Send a form that must be taken, and return what the person is told."""
        reply = self._send(action, hidden, fields)
        assert reply.status == 200, reply.text
        return json.loads(reply.text)["notice"]

    def refusal(self, action, hidden=(), **fields):
        """Send a form that must be refused and change nothing, and return why."""
        before = self.request("GET", "position").text
        reply = self._send(action, hidden, fields)
        assert 400 <= reply.status < 500, reply.text
        assert self.request("GET", "position").text == before
        return json.loads(reply.text)["fault"]

    def _send(self, action, hidden, fields):
        return self.request("POST", action, urlencode([*hidden, *fields.items()]), Accept="application/json")


@contextmanager
def serving(*arguments, **options):
    """Start `journal ui`, and give its process and a client."""
    with started(Path(sys.executable).with_name("journal"), "ui", *arguments, **options) as process:
        yield process, Client(process.stdout.readline().strip())
