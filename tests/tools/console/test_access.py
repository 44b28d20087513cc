import signal
import socket
import subprocess
from itertools import product
from urllib.parse import urlencode, urlsplit

import pytest

from journal import Journal
from journal_tools.ui.app import ACTIONS, PAGES
from journal_tools.ui.guard import MAX_FORM_BYTES
from tests.support.console_client import serving
from tests.support.console_flows import approval, reached
from tools.harness.processes import PATIENCE, command, python

CANCEL = urlencode({"id": "post", "by": "rei"})


@pytest.fixture
def run(engine):
    return reached(engine.start(approval("text"), id="post"))


def test_nothing_is_served_without_the_token(console, run):
    for root in ("/", "/toke/", "/tokens/", "/TOKEN/", "/%C3%A9/", "/x/token/"):
        for page in (*PAGES, "static/console.js"):
            reply = console.request("GET", root + page)
            assert (reply.status, "lacks the console's token" in reply.text) == (403, True)
        assert console.request("POST", f"{root}cancel", CANCEL).status == 403
    assert run.status() == "suspended"


def test_only_a_loopback_host_is_answered(console):
    for host in ("example.test", "127.0.0.1.example.test", "localhost.example.test:80", "a@localhost"):
        assert console.request("GET", "runs", Host=host, Origin=None).status == 403
    for host in ("localhost:9000", "127.0.0.1", "[::1]:9000"):
        assert console.request("GET", "runs", Host=host, Origin=None).status == 200


def test_a_form_is_taken_only_from_the_consoles_own_origin(console, run):
    for origin in (None, "null", "http://example.test", "http://127.0.0.1:1", f"https://{console.host}"):
        assert console.request("POST", "cancel", CANCEL, Origin=origin).status == 403
    assert console.request("GET", "runs", Origin="http://example.test").status == 403
    assert run.status() == "suspended"

    reply = console.request("POST", "cancel", CANCEL)

    assert (reply.status, reply.headers["location"]) == (303, "run?id=post")
    reached(run, "cancelled")
    again = console.request("POST", "cancel", CANCEL)
    assert (again.status, "<p>This run has ended already</p>" in again.text) == (409, True)


def test_only_a_post_changes_anything(console, run, square):
    square.join("rei"), square.join("aoi").express("@rei hello")
    console.post("join", name="rei")
    position = console.request("GET", "position").text
    for action in ACTIONS:
        for method in ("GET", "HEAD", "PUT", "DELETE"):
            assert console.request(method, f"{action}?{CANCEL}", "").status == 405
    for page in PAGES:
        assert console.request("GET", f"{page}?{CANCEL}").status < 500
    assert console.request("GET", "position").text == position


def test_a_form_past_the_limit_is_refused_before_it_is_read(console):
    reply = console.request("POST", "say", **{"Content-Length": str(MAX_FORM_BYTES + 1)})
    assert (reply.status, f"{MAX_FORM_BYTES:,} bytes" in reply.text) == (413, True)
    assert console.request("POST", "say", **{"Transfer-Encoding": "chunked"}).status == 411


def test_pages_may_load_nothing_from_elsewhere_and_keep_their_address_to_themselves(console):
    headers = console.request("GET", "runs").headers
    assert "default-src 'none'; script-src 'self';" in headers["content-security-policy"]
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert (headers["referrer-policy"], headers["cache-control"]) == ("same-origin", "no-store")


@pytest.mark.slow
def test_any_address_gets_a_page_or_a_reason(console, run, square):
    fields = {
        "runs": "flow status before label prefix since until",
        "bulk": "change status label since",
        "schedules": "after",
        "run": "id round step steps within children status stream",
        "questions": "run after",
        "square": "before after at from reply",
        "origin": "at",
        "journal": "stream prefix type before",
        "event": "position",
    }
    for page, names in fields.items():
        for name, value in product(names.split(), ("\0", "-1", "0", "9" * 18, "9" * 5000, "²", b"\xff")):
            query = urlencode({"id": "post", "change": "cancel", name: value})
            assert console.request("GET", f"{page}?{query}").status < 500, query
    assert "whole number" in console.page("runs", 400, before="soon")["main"]
    assert "no such page" in console.page("nowhere", 404)["main"]
    assert console.request("GET", "static/../app.py").status == 404


@pytest.mark.slow
def test_a_read_only_console_shows_everything_and_changes_nothing(location, engine, run, square):
    square.join("rei").express("Hello.")
    with serving(location, "--read-only") as (_, console):
        for page in ("runs", "run?id=post", "square"):
            assert console.page(page)["read-only"] == "Read-only"
        assert "Hello." in console.page("square")["talk"]
        assert console.page("square").all("form") == []
        shown = console.page("run?id=post")
        assert [form["action"] for form in shown.all("form")] == ["answer"]
        assert all("disabled" in fieldset for fieldset in shown.all("fieldset"))
        fields = {"id": "post", "by": "rei", "name": "rei", "body": "x", "input0": "0"}
        for action in ACTIONS:
            assert "read-only" in console.refusal(action, question=engine.questions()[0].token, **fields)
        assert "Clean" in console.page("journal")["doctor"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_the_command_prints_a_loopback_address_and_stops_cleanly(location, stop):
    Journal(location).close()
    with serving(location, stderr=subprocess.PIPE) as (process, console):
        token = console.path.strip("/")
        assert (urlsplit(console.root).hostname, len(bytes.fromhex(token))) == ("127.0.0.1", 16)
        assert "This journal is empty" in console.page("")["main"]
        process.send_signal(stop)
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output, len(errors.splitlines())) == (0, "", 1)
    assert token not in errors


def test_looking_adds_neither_flows_nor_a_square_and_finds_them_when_they_come(console, location, request):
    assert "No runs yet" in console.page("runs")["main"]
    assert "Nothing waits" in console.page("questions")["main"]
    assert "holds no square" in console.page("square")["main"]
    assert "holds no runs" in console.refusal("resume", id="post")
    assert "holds no square" in console.refusal("join", name="rei")
    with Journal(location) as journal, journal.read() as tx:
        assert tx.catalog() == {}

    request.getfixturevalue("square")
    assert console.page("")["purpose"].endswith("We ship today.")
    request.getfixturevalue("run")
    assert "post" in console.page("")["list"]


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_a_missing_journal_is_not_made_and_a_busy_port_is_named(location, tmp_path):
    refused = command("journal", "ui", location)
    assert (refused.returncode, list(tmp_path.iterdir())) == (2, [])
    Journal(location).close()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = command("journal", "ui", location, "--port", port)
    assert (refused.returncode, f"port {port} cannot be used" in refused.stderr) == (2, True)


def test_without_the_extra_the_command_says_how_to_install_it():
    source = """
        import sys
        sys.modules.update(starlette=None, uvicorn=None, jinja2=None)
        from journal_tools.cli import main
        main(["ui", "any.journal"])
    """
    with python(source, stderr=subprocess.PIPE) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "pip install" in errors, "starlette" in errors) == (2, True, True)
