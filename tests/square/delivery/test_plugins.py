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

    def start_turn(self, **event):
        """Return what Pi's extension adds to a turn."""
        self.emit("start_turn", **event)
        return self.asked()

    def call(self, hook, given, output):
        """Run a hook of OpenCode 1, and return its output."""
        self.emit("call", hook=hook, given=given, output=output)
        return self.asked()

    def kill(self):
        self._process.kill()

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

        def load(host, *, name="aoi", version="", terminal=False, arguments=(), receiver=None):
            path = Path(json.loads(cli("install", host, "--json").out)[host]["path"])
            if receiver:
                command = f"const COMMAND = {json.dumps([sys.executable, '-c', receiver])};"
                path.write_text(re.sub(r"const COMMAND = .*", lambda _: command, path.read_text()))
            if terminal:
                host, path = "terminal", path.with_name("square-terminal") / "tui.js"
            monkeypatch.delenv("SQUARE_NOW_MS")
            monkeypatch.setenv("SQUARE_PARTICIPANT_NAME", name)
            script = Path(__file__).with_name("stand_in_host.mjs")
            return Host(stack.enter_context(started(NODE, script, f"{host}{version}", path, *arguments)))

        yield load


def states(square):
    return {one.name: one.state for one in square.participants()}


def mention(square, words):
    eventually(lambda: states(square).get("aoi") == "active")
    square.participant("rei").express(f"@aoi {words}")


def reasons(square):
    with Ledger(ledger_path(os.environ)) as ledger:
        return " ".join(one.why for one in health.unseen_says(ledger, square.journal))


def doing(square):
    return {one.name: one.availability for one in square.participants()}.get("aoi")


def test_pi_is_steered_and_only_an_answer_after_its_echo_counts_as_seen(public, load):
    pi = load("pi")
    pi.emit("session_start", reason="startup")
    mention(public, "ready? 😀")
    asked = pi.asked()
    text = asked.pop("content")
    assert asked == {"customType": "square", "display": False, "deliverAs": "steer", "triggerTurn": True}
    assert "from @rei to @aoi (mention)\n\n@aoi ready? 😀" in text
    pi.emit("message_update")  # An answer to an earlier request.
    pi.emit("message_end", message={"role": "custom", "customType": "square", "content": text})
    assert "You are @aoi" in pi.start_turn(messageType="custom")["sections"]["square"]
    assert unseen(public, "aoi") == 1
    pi.emit("message_update")
    eventually(lambda: unseen(public, "aoi") == 0)

    mention(public, "dropped")
    text = pi.asked()["content"]
    pi.emit("message_end", message={"role": "toolResult", "content": [{"type": "text", "text": text}]})
    pi.emit("agent_settled")
    eventually(lambda: "Pi settled without showing it" in reasons(public))
    pi.emit("message_end", message={"role": "assistant", "stopReason": "aborted", "content": []})
    assert "dropped" in pi.start_turn(messageType="user")["message"]["content"]
    pi.emit("session_shutdown", reason="quit")
    pi.exit()
    assert doing(public) == "away"


@pytest.mark.parametrize("how", ["new", "fork"])
def test_pi_keeps_its_name_over_a_new_session_and_is_dead_once_killed(public, load, monkeypatch, cli, how):
    pi = load("pi", name="")
    pi.emit("session_start", reason="startup")
    pi.start_turn(messageType="user")
    monkeypatch.setenv("PI_SESSION_ID", "session")
    cli("--location", public.journal.location, "--as", "aoi", "join")
    pi.emit("session_shutdown", reason=how)
    pi.emit("switch", id="next")
    pi.emit("session_start", reason=how)
    assert "You are @aoi" in pi.start_turn(messageType="user")["sections"]["square"]
    eventually(lambda: doing(public) == "working")
    pi.kill()
    eventually(lambda: doing(public) == "dead")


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


def test_opencode_is_steered_and_only_an_answer_to_a_context_that_holds_it_counts_as_seen(public, load):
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
    publish("session.text.started")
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
    eventually(lambda: doing(public) == "away")


def test_opencode_gets_no_page_that_an_interrupt_could_leave_in_its_inbox(public, load):
    def publish(type, **data):
        opencode.emit("event", type=type, data={"sessionID": "session", **data})

    def begin_a_tool():
        publish("session.execution.started")
        opencode.emit("execute.before", sessionID="session")
        eventually(lambda: doing(public) == "working")

    opencode = load("opencode")
    opencode.emit("prompt", sessionID="session")
    begin_a_tool()
    mention(public, "before the interrupt")
    opencode.emit("execute.after", sessionID="session", tool="shell", status="error")
    publish("session.execution.interrupted", reason="user")
    eventually(lambda: "the user interrupted" in reasons(public))

    opencode.emit("prompt", sessionID="session", prompt={"text": "Go on."})
    asked = opencode.asked()
    assert ("before the interrupt" in asked["text"], asked["resume"]) == (True, False)
    opencode.emit("context", sessionID="session", messages=[{"role": "user", "content": asked["text"]}])
    publish("session.tool.called")
    begin_a_tool()
    mention(public, "during a tool")
    opencode.emit("execute.after", sessionID="session", tool="shell", status="completed")
    publish("session.execution.succeeded")
    assert re.findall("@aoi (before|during)", opencode.asked()["text"]) == ["during"]


ANSWERS_AT_ONCE = """
import os, pathlib, sys

for line in sys.stdin:
    if '"cancel"' in line:
        (pathlib.Path.home() / "interrupted").touch()
    if '"prompt"' in line:
        break
os.write(1, b'''{"type": "answer", "offer": null}
{"type": "mail", "id": "new", "text": "A page."}
{"type": "answer", "offer": "new"}
''')
sys.stdin.read()
"""


def test_a_page_that_is_read_together_with_the_answer_to_an_interrupt_is_kept(home, load):
    opencode = load("opencode", receiver=ANSWERS_AT_ONCE)
    opencode.emit("prompt", sessionID="session")
    interrupt = {"sessionID": "session", "reason": "user"}
    opencode.emit("event", type="session.execution.interrupted", data=interrupt)
    eventually((home / "interrupted").exists)
    opencode.emit("prompt", sessionID="session", prompt={"text": "Go on."})
    opencode.emit("unload")
    assert [json.loads(line)["text"] for line in opencode.exit().splitlines()] == ["A page."]


def test_opencode_1_names_its_shell_and_is_prompted_with_its_users_model(public, load):
    opencode = load("opencode", version=1)
    assert opencode.call("shell.env", {"sessionID": "session"}, {"env": {}}) == {
        "env": {"OPENCODE_SESSION_ID": "session"}
    }
    opencode.call(
        "chat.message", {"sessionID": "session", "model": {"modelID": "m"}}, {"parts": [{"text": "Hi."}]}
    )
    mention(public, "ready?")
    body = opencode.asked()["body"]
    assert (body["model"], "ready?" in body["parts"][0]["text"]) == ({"modelID": "m"}, True)
    messages = [{"info": {"role": "user", "sessionID": "session"}, "parts": body["parts"]}]
    opencode.call("experimental.chat.messages.transform", {}, {"messages": messages})
    opencode.emit("event", event={"type": "message.part.delta", "properties": {"sessionID": "session"}})
    eventually(lambda: unseen(public, "aoi") == 0)


def test_opencode_1_wakes_a_reopened_session_as_the_agent_that_it_last_was(public, load):
    opencode = load("opencode", version=1)
    shown = {"type": "tui.command.execute", "properties": {"command": "square.shown.session"}}
    opencode.emit("event", event=shown)
    mention(public, "ready?")
    assert opencode.asked()["body"]["agent"] == "plan"


def test_the_session_of_opencode_run_ends_with_it(public, load):
    opencode = load("opencode", version=1, arguments=["run"])
    opencode.call("chat.message", {"sessionID": "session"}, {"parts": [{"text": "Hi."}]})
    opencode.kill()
    eventually(lambda: doing(public) == "away")


def test_opencodes_service_ends_a_session_with_no_terminal_after_each_turn(public, load):
    opencode = load("opencode", arguments=["--service"])
    for _ in range(2):
        opencode.emit("prompt", sessionID="session", prompt={"text": "Hi."})
        eventually(lambda: list(states(public).values()).count("active") == 2)
        opencode.emit("event", type="session.execution.succeeded", data={"sessionID": "session"})
        eventually(lambda: list(states(public).values()).count("done") == 1)


def test_a_session_that_opencodes_terminal_stops_showing_is_away(public, load):
    terminal = load("opencode", terminal=True)
    terminal.emit("route", type="session", sessionID="session")
    eventually(lambda: doing(public) == "idle")
    terminal.emit("route", type="home")
    eventually(lambda: doing(public) == "away")
    terminal.emit("route", type="session", sessionID="next")
    eventually(lambda: doing(public) == "idle")
    terminal.kill()
    eventually(lambda: doing(public) == "away")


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
    monkeypatch.setattr("square.hosts.setup.plugins.COMMAND", (str(python.path), "-P", "-m", "square"))
    pi = load("pi")
    pi.emit("session_start", reason="startup")
    mention(public, "ready?")
    assert "ready?" in pi.asked()["content"]
    pi.emit("session_shutdown", reason="quit")
    assert pi.exit() == ""
