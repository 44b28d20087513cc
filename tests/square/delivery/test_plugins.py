"""The installed plugins, run by Node in a stand-in for each host, over real receivers."""

import json
import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from square import Square
from square.delivery import health
from square.delivery.ledger import Ledger, ledger_path
from tests.support.agent_hosts import Program, unseen
from tools.harness.processes import PATIENCE, eventually, started

NODE = shutil.which("node")
pytestmark = pytest.mark.skipif(NODE is None, reason="Node.js is not installed")


class Host:
    def __init__(self, process):
        self._process = process

    def emit(self, name, **event):
        print(json.dumps([name, event]), file=self._process.stdin, flush=True)

    def asked(self):
        return json.loads(self._process.stdout.readline())

    def exit(self):
        """Require that nothing keeps the host running, and return whatever else it was asked."""
        rest, _ = self._process.communicate(timeout=PATIENCE)
        assert self._process.returncode == 0
        return rest


@pytest.fixture
def public(home):
    (home / ".square").mkdir()
    with Square.build(home / ".square" / "PUBLIC.square", "Everyone.") as square:
        square.join("rei")
        yield square


@pytest.fixture
def load(cli, monkeypatch):
    with ExitStack() as stack:

        def load(name):
            path = json.loads(cli("install", name, "--json").out)[name]["path"]
            monkeypatch.delenv("SQUARE_NOW_MS")
            monkeypatch.setenv("SQUARE_PARTICIPANT_NAME", "aoi")
            script = Path(__file__).with_name("stand_in_host.mjs")
            return Host(stack.enter_context(started(NODE, script, name, path)))

        yield load


def states(square):
    return {one.name: one.state for one in square.participants()}


def mention(square, words):
    eventually(lambda: states(square).get("aoi") == "active")
    square.participant("rei").express(f"@aoi {words}")


def reasons(square):
    with Ledger(ledger_path(os.environ)) as ledger:
        return " ".join(one.why for one in health.unseen_says(ledger, square.journal))


def test_pi_is_steered_and_only_its_echo_counts_as_seen(public, load):
    pi = load("pi")
    pi.emit("session_start", reason="startup")
    mention(public, "ready? 😀")
    asked = pi.asked()
    text = asked.pop("content")
    assert asked == {"customType": "square", "display": False, "deliverAs": "steer", "triggerTurn": True}
    assert "from @rei to @aoi (mention)\n\n@aoi ready? 😀" in text
    pi.emit("message_end", message={"role": "custom", "customType": "square", "content": text})
    eventually(lambda: unseen(public, "aoi") == 0)

    mention(public, "dropped")
    text = pi.asked()["content"]
    pi.emit("message_end", message={"role": "toolResult", "content": [{"type": "text", "text": text}]})
    pi.emit("agent_settled")
    eventually(lambda: "Pi settled without showing it" in reasons(public))
    pi.emit("message_end", message={"role": "assistant", "stopReason": "aborted", "content": []})
    pi.emit("session_shutdown", reason="quit")
    pi.exit()
    assert states(public)["aoi"] == "done"


def test_pi_keeps_its_name_over_a_reload_and_stays_quiet_after_an_abort(public, load):
    pi = load("pi")
    pi.emit("session_start", reason="startup")
    mention(public, "one")
    pi.asked()
    pi.emit("message_end", message={"role": "assistant", "stopReason": "aborted", "content": []})
    pi.emit("session_shutdown", reason="reload")
    pi.emit("session_start", reason="reload")
    eventually(lambda: "the user interrupted" in reasons(public))
    mention(public, "two")
    assert re.findall("@aoi (one|two)", pi.asked()["content"]) == ["two"]
    assert [one.kind for one in public.history(from_="aoi")] == ["join"]
    pi.emit("session_shutdown", reason="quit")
    pi.exit()


def test_opencode_is_steered_and_only_the_models_context_counts_as_seen(public, load):
    def context(role, text):
        messages = [{"role": role, "content": [{"type": "media"}, {"type": "text", "text": text}]}]
        opencode.emit("context", sessionID="session", messages=messages)

    def publish(type, **data):
        opencode.emit("event", type=type, data={"sessionID": "session", **data})

    opencode = load("opencode")
    opencode.emit("prompt", sessionID="child")
    opencode.emit("event", type="server.connected")
    opencode.emit("prompt", sessionID="session")
    mention(public, "ready?")
    asked = opencode.asked()
    text = asked.pop("text")
    assert asked == {"sessionID": "session", "delivery": "steer", "resume": True}
    context("user", text)
    eventually(lambda: unseen(public, "aoi") == 0)

    mention(public, "interrupted")
    context("assistant", opencode.asked()["text"])
    publish("session.execution.interrupted", reason="user")
    eventually(lambda: "the user interrupted" in reasons(public))

    mention(public, "in a run that fails")
    opencode.asked()
    publish("session.execution.failed")
    eventually(lambda: "the run failed" in reasons(public))
    publish("session.deleted")
    eventually(lambda: states(public)["aoi"] == "done")


def test_a_host_that_refuses_a_page_is_reported_and_unloading_keeps_the_name(public, load):
    opencode = load("opencode")
    opencode.emit("refuse", why="no model is set \ud83d")
    opencode.emit("prompt", sessionID="session")
    mention(public, "ready?")
    eventually(lambda: "no model is set" in reasons(public))
    opencode.emit("unload")
    opencode.exit()
    assert states(public)["aoi"] == "active"


def test_a_receiver_that_dies_is_started_again(public, load, monkeypatch, home):
    python = Program("python").does(f"""
        [ -e '{home}/crashed' ] && exec '{sys.executable}' "$@"
        : > '{home}/crashed'; exit 1""")
    monkeypatch.setattr("square.hosts.setup._COMMAND", (str(python.path), "-P", "-m", "square"))
    pi = load("pi")
    pi.emit("session_start", reason="startup")
    mention(public, "ready?")
    assert "ready?" in pi.asked()["content"]
    pi.emit("session_shutdown", reason="quit")
    assert pi.exit() == ""
