"""examples/fastapi_app.py, behind a real server, with its worker in another process."""

import json
import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from flowkit import Engine, action, step, wait_for
from tools.harness.processes import PATIENCE, ROOT, eventually, started


def worker(location):
    program = Path(sys.executable).with_name("flowkit")
    return started(program, "worker", ROOT / "examples/fastapi_app.py", "--quiet", "--journal", location)


@contextmanager
def serving(location):
    env = {**os.environ, "FLOWKIT_JOURNAL": location}
    server = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "fastapi_app:app"]
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        started(
            *server, "--fd", port.fileno(), "--no-access-log", env=env, pass_fds=[port.fileno()]
        ) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port.getsockname()[1]}", timeout=PATIENCE, trust_env=False
        ) as web,
    ):
        yield process, web


def events_of(response):
    """Yield the id and the value of each server-sent event, or the name of one that has a name."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            yield fields.get("event") or (int(fields["id"]), json.loads(fields["data"])["value"])
            fields = {}


@pytest.mark.slow
def test_the_app_starts_and_answers_runs_that_only_the_worker_runs(location):
    with serving(location) as (_, web):
        for _ in range(2):
            assert web.post("/refunds", json={"order": "7", "cents": 1250}).json() == {"id": "refund-7"}
        assert web.post("/refunds", json={"order": "7", "cents": 99}).status_code == 409
        assert web.get("/refunds/refund-8").status_code == 404
        assert web.get("/questions").json() == []

        with worker(location):
            [question] = eventually(lambda: web.get("/questions").json())
            assert question["context"] == "12.50 for order 7"
            answers = [
                web.post(f"/questions/{question['token']}", json={"value": each})
                for each in ("ok", True, True)
            ]
            assert [each.status_code for each in answers] == [422, 204, 409]
            assert eventually(lambda: web.get("/refunds/refund-7").json()["result"]) == "refunded 7"


@pytest.mark.slow
def test_a_reply_is_served_as_events_that_resume(location):
    with serving(location) as (_, web):
        web.post("/replies", json={"order": "7", "cents": 1250})
        with web.stream("GET", "/replies/reply-7/text") as response, worker(location):
            assert response.headers["content-type"].startswith("text/event-stream")
            *events, last = events_of(response)
        text = "Dear customer,\n\nwe are looking into order 7, and will write again soon."
        assert ("".join(value for _, value in events), last) == (text, "end")

        resumed = web.get("/replies/reply-7/text", headers={"Last-Event-ID": str(events[4][0])})
        assert list(events_of(resumed)) == [*events[5:], "end"]
        for bad, status in [("five", 422), ("1.5", 422), ("-1", 400), ("9" * 30, 400)]:
            assert web.get("/replies/reply-7/text", headers={"Last-Event-ID": bad}).status_code == status
        assert web.get("/replies/reply-8/text").status_code == 404


@pytest.mark.slow
def test_a_server_that_is_stopped_ends_its_streams_and_the_next_goes_on(location):
    awkward = "a\r\n\nid: 99\nevent: end\u2028data: x\n\n"

    @action
    async def halting() -> None:
        step().stream("text").write(awkward)
        await wait_for("go")
        step().stream("text").write("b")

    with Engine(location) as engine:
        engine.start(halting(), id="r")
        with serving(location) as (server, web), web.stream("GET", "/replies/r/text") as response:
            events = events_of(response)
            assert next(events) == (1, awkward)
            server.terminate()
            assert list(events) == []
            server.wait(PATIENCE)
        engine.signal("r", "go")
        with serving(location) as (_, web):
            resumed = web.get("/replies/r/text", headers={"Last-Event-ID": "1"})
            assert list(events_of(resumed)) == [(2, "b"), "end"]
