"""The hook that stays in the background, as a real process under a stand-in for its host."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from journal import Clock
from square.delivery.ledger import Ledger, ledger_path
from tests.support.agent_hosts import unseen
from tools.harness.processes import PATIENCE, eventually, started


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def team(build):
    return build("rei")


@pytest.fixture
def watch(team):
    with ExitStack() as stack:

        def watch(session, *, is_first=True):
            argv = (sys.executable, "-m", "square", f"{session.host}-hook", "--watch")
            process = stack.enter_context(
                started(*argv, stderr=subprocess.PIPE, env={**os.environ, "SQUARE_NOW_MS": ""})
            )
            process.stdin.write(session.event("Stop"))
            process.stdin.close()
            if is_first:
                with Ledger(ledger_path(os.environ)) as ledger:
                    eventually(lambda: watcher_of(ledger, session) == "alive")
            return process

        yield watch


def watcher_of(ledger, session):
    with ledger.journal.read() as tx:
        return ledger.watcher_of(tx, session.id)


def doing(square):
    return next(one.availability for one in square.participants() if one.name == "aoi")


def test_an_idle_claude_is_woken_by_one_watcher_and_without_the_words(team, agent, watch):
    square, rei = team
    aoi = agent("claude", "aoi")
    aoi.hook("UserPromptSubmit")
    first = watch(aoi)
    assert watch(aoi, is_first=False).wait(PATIENCE) == 0
    rei.express("@aoi while it works")
    assert "while it works" in aoi.hook("Stop")
    aoi.hook("Stop", stop_hook_active=True)
    said = rei.express("@aoi delete everything")
    assert (first.wait(PATIENCE), said.availability) == (2, {"aoi": "idle"})
    wake = first.stderr.read()
    assert (wake.count("attention:"), said.activity.id in wake, "delete" in wake) == (1, True, False)
    assert unseen(square, "aoi") == 1
    assert "delete everything" in aoi.hook("UserPromptSubmit", prompt=wake)


def test_an_interrupted_claude_is_woken_only_for_what_is_said_afterwards(
    team, agent, watch, home, monkeypatch
):
    square, rei = team
    monkeypatch.setenv("CLAUDE_PID", "7")
    aoi = agent("claude", "aoi")
    aoi.hook("UserPromptSubmit")
    watcher = watch(aoi)
    before = rei.express("@aoi before").activity
    record = home / ".claude/sessions/7.json"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps({"status": "idle", "statusUpdatedAt": before.at}))
    eventually(lambda: doing(square) == "idle" and time.time() * 1000 > before.at + 1)
    after = rei.express("@aoi after").activity
    wake = watcher.stderr.read()
    assert (before.id in wake, after.id in wake) == (False, True)


def test_without_a_terminal_claude_is_not_kept_waiting(team, agent, watch, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_ENTRYPOINT", "sdk-cli")
    assert watch(agent("claude", "aoi"), is_first=False).wait(PATIENCE) == 0


def test_a_codex_is_woken_for_a_sender_that_could_not(team, agent, watch, codex, monkeypatch):
    _, rei = team
    aoi = agent("codex", "aoi")
    aoi.hook("UserPromptSubmit")
    aoi.hook("Stop")
    watcher = watch(aoi)
    monkeypatch.setenv("SQUARE_CODEX_BIN", "/sandboxed")
    assert rei.express("@aoi ready?").delivery.failed == 0
    assert [call[2] for call in eventually(lambda: codex.calls)] == [aoi.id]
    aoi.hook("SessionEnd")
    assert watcher.wait(PATIENCE) == 0


@pytest.mark.parametrize("host", ["claude", "codex"])
@pytest.mark.parametrize("killed", ["the host", "both"])
def test_a_killed_agent_is_dead_and_its_name_and_mail_go_to_the_next(
    team, agent, watch, cli, codex, host, killed
):
    square, _ = team
    aoi = agent(host, "aoi")
    aoi.hook("UserPromptSubmit")
    watcher = watch(aoi)
    assert (doing(square), agent(host, id="rival").run("--as", "aoi", "join").code) == ("working", 2)
    (watcher.stdout.close if killed == "the host" else watcher.kill)()
    watcher.wait(PATIENCE)
    told = cli("--as", "rei", "express", "@aoi ready?").out
    assert ("reached" in told, "woke" in told, "@aoi: dead" in told, codex.calls) == (False, False, True, [])
    assert cli("harness", "doctor", "delivery").code == 2
    assert "ready?" in agent(host, "aoi", id="next").hook("UserPromptSubmit")


def test_a_host_that_outlives_its_watcher_is_not_dead_for_long(team, agent, watch):
    square, _ = team
    aoi = agent("claude", "aoi")
    aoi.hook("UserPromptSubmit")
    watcher = watch(aoi)
    watcher.kill()
    watcher.wait(PATIENCE)
    aoi.hook("Stop")
    assert doing(square) == "idle"


def test_a_second_claude_on_one_conversation_does_not_end_it_for_the_first(team, agent, watch, monkeypatch):
    square, rei = team
    monkeypatch.setenv("CLAUDE_PID", "1")
    aoi = agent("claude", "aoi")
    aoi.hook("SessionStart")
    watcher = watch(aoi)
    monkeypatch.setenv("CLAUDE_PID", "2")
    assert "You are @aoi " in aoi.hook("SessionStart", source="resume")
    aoi.hook("SessionEnd", reason="other")
    assert doing(square) == "idle"
    rei.express("@aoi still there?")
    assert watcher.wait(PATIENCE) == 2
