"""Each session keeps its own name and mail: over a clearing, in a subfolder, and beside its children."""

import json
import os
import re
import sys
import uuid

import pytest

from projections import square as facts
from tests.support.agent_hosts import unseen
from tools.harness.processes import PATIENCE, eventually, started


def names(square):
    return sorted(one.name for one in square.participants() if one.state == "active")


def test_each_of_two_cleared_claudes_keeps_its_own_name_and_is_told_it(build, agent, monkeypatch):
    _, rei = build("rei")
    for name, process in (("aoi", "1"), ("kai", "2")):
        monkeypatch.setenv("CLAUDE_PID", process)
        old = agent("claude", name)
        old.hook("SessionStart")
        old.hook("SessionEnd", reason="clear")
    rei.express("@aoi still there?")
    monkeypatch.setenv("CLAUDE_PID", "1")
    new = agent("claude", id="new")
    text = new.hook("SessionStart", source="clear")
    assert ("You are @aoi " in text, "still there?" in text, "@kai" in text) == (True, True, False)
    assert "You are @aoi " in new.hook("SessionStart", source="compact")
    # Its MCP server still has the id from before.
    assert agent("claude", id="claude-aoi").run("express", "--force", "@rei yes").code == 0


@pytest.mark.parametrize(("made_after", "is_its_own"), [(100, True), (60_000, False)])
def test_a_cleared_codex_takes_only_the_name_that_was_given_up_as_it_was_made(
    build, agent, clock, made_after, is_its_own
):
    build()
    old = agent("codex", "aoi")
    old.hook("SessionStart")
    old.hook("SessionEnd", reason="other")
    thread = uuid.UUID(int=(clock.now() + made_after) << 80 | 7 << 76 | 2 << 62)
    clock.set(clock.now() + 3_600_000)  # Its first hook waits for a prompt.
    text = agent("codex", id=str(thread)).hook("SessionStart", source="clear")
    assert ("You are @aoi " in text, "--as aoi join" in text) == (is_its_own, not is_its_own)


def test_a_cleared_codex_in_doubt_is_told_first_of_the_names_given_up_nearest_to_its_making(
    build, agent, clock
):
    build()
    made = clock.now() + 600_000
    gaps = {"ann": -300_000, "ben": -200_000, "cho": -100_000, "dev": -3000, "aoi": -100, "eve": 60_000}
    for name, gap in gaps.items():
        clock.set(made + gap)
        old = agent("codex", name)
        old.hook("SessionStart")
        old.hook("SessionEnd", reason="other")
    thread = uuid.UUID(int=made << 80 | 7 << 76 | 2 << 62)
    text = agent("codex", id=str(thread)).hook("SessionStart", source="clear")
    assert "You are @aoi " not in text
    assert re.findall(r"--as (\w+) join", text) == ["aoi", "dev", "eve"]


@pytest.mark.parametrize(("made_after", "is_told"), [(100, True), (60_000, False)])
def test_a_new_codex_thread_is_told_of_a_name_that_was_given_up_as_it_was_made(
    public, agent, clock, monkeypatch, made_after, is_told
):
    monkeypatch.setenv("SQUARE_LOCATION", public.journal.location)
    old = agent("codex", "aoi")
    old.hook("SessionStart")
    old.hook("SessionEnd", reason="other")
    thread = uuid.UUID(int=(clock.now() + made_after) << 80 | 7 << 76 | 2 << 62)
    text = agent("codex", id=str(thread)).hook("SessionStart", source="startup")
    assert ("You are @codex-" in text, "--as aoi join" in text) == (True, is_told)


def test_a_prompt_opens_a_session_again_after_its_other_terminal_has_quit(build, agent):
    _, rei = build("rei")
    aoi = agent("claude", "aoi")
    aoi.hook("SessionStart")
    aoi.hook("SessionEnd", reason="other")
    rei.express("@aoi still there?")
    assert aoi.hook("UserPromptSubmit", prompt='<system-reminder source="square">') is None
    assert "still there?" in aoi.hook("UserPromptSubmit", prompt="Hello.")


def test_a_command_with_no_location_goes_to_the_sessions_only_square(build, agent, monkeypatch):
    square, _ = build("rei")
    aoi = agent("claude", "aoi")
    monkeypatch.delenv("SQUARE_LOCATION")
    assert aoi.run("express", "@rei here").code == 0
    assert [one.body for one in square.history(from_="aoi") if one.kind == "say"] == ["@rei here"]


def test_a_session_in_two_squares_must_say_where_it_finishes_a_task(build, public, agent, monkeypatch):
    square, _ = build("rei")
    aoi = agent("claude", "aoi")
    monkeypatch.delenv("SQUARE_LOCATION")
    aoi.hook("SessionStart")
    ran = aoi.run("finish", "act/1", "3")
    assert (ran.code, "pass --location" in ran.err) == (2, True)
    assert (square.journal.location in ran.err, public.journal.location in ran.err) == (True, True)


@pytest.mark.parametrize("inner", ["claude", "codex"])
@pytest.mark.parametrize("has_hooks", [True, False])
def test_a_host_started_from_anothers_shell_takes_neither_its_name_nor_its_mail(
    public, agent, monkeypatch, inner, has_hooks
):
    monkeypatch.delenv("SQUARE_LOCATION")
    monkeypatch.setenv("SQUARE_PARTICIPANT_NAME", "aoi")
    parent = agent("claude", id="parent")
    parent.hook("SessionStart")
    public.join("rei").express("@aoi for the parent")
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", parent.id)
    child = agent(inner, id="child")
    if has_hooks:
        assert f"You are @{inner}-" in child.hook("SessionStart")
    assert ("for the parent" in child.run("catch", "--now").out, unseen(public, "aoi")) == (False, 1)
    assert child.run("--as", "kai", "join").code == 0
    public.participant("rei").express("@kai for the child")
    assert "for the child" not in parent.hook("UserPromptSubmit")
    assert "for the child" in child.hook("UserPromptSubmit")


def test_only_the_first_session_of_codexs_server_has_the_name_in_its_variables(
    public, agent, monkeypatch, home
):
    monkeypatch.delenv("SQUARE_LOCATION")
    monkeypatch.setenv("SQUARE_PARTICIPANT_NAME", "aoi")
    record = home / ".codex/app-server-daemon/daemon.pid"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps({"pid": os.getppid()}))
    first, second = agent("codex", id="first"), agent("codex", id="second")
    assert "You are @aoi " in first.hook("SessionStart")
    first.hook("SessionEnd")
    assert "says @aoi, but that was set for another session" in second.hook("SessionStart")
    second.run("--as", "kai", "join")
    second.tool("square --as kai join")
    assert names(public) == ["aoi", "kai"]
    assert json.loads(second.run("express", "@aoi hi", "--json").out)["activity"]["actor"] == "kai"


def test_a_subagent_is_kept_from_its_parents_name_and_has_its_own_mail(build, agent, cli):
    def before(command):
        event = aoi.event("PreToolUse", agent_id="sub", tool_name="Bash", tool_input={"command": command})
        return cli("claude-hook", stdin=event.encode()).out

    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    aoi.hook("UserPromptSubmit")
    for command in ("square catch --now", "cd x; square --as AOI done", "square express hi"):
        assert json.loads(before(command))["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert before("square history") == before("square --as=scout join && sleep 9") == ""
    aoi.run("--as", "scout", "join")
    rei.express("@scout for the subagent")
    assert aoi.hook("PostToolBatch") is aoi.hook("Stop") is None
    assert "for the subagent" in aoi.run("--as", "scout", "catch", "--now").out
    assert json.loads(aoi.run("express", "@rei hi", "--json").out)["activity"]["actor"] == "aoi"
    assert rei.express("@scout and now?", force=True).availability is None

    aoi.hook("PreToolUse", tool_name="Bash", tool_input={"command": "square --as scout join"})
    assert "and now?" in aoi.hook("PostToolBatch")
    assert unseen(square, "scout") == 1


def test_a_session_that_takes_two_names_itself_gets_the_mail_of_both(build, agent):
    _, rei = build("rei")
    aoi = agent("claude", "aoi")
    aoi.run("--as", "kai", "join")
    rei.express("@kai ready?")
    assert "ready?" in aoi.hook()


def test_a_subfolder_has_its_projects_square_but_another_repository_does_not(
    public, agent, home, monkeypatch
):
    monkeypatch.delenv("SQUARE_LOCATION")
    for folder in ("src/deep/.git", "other/.git"):
        (home / folder).mkdir(parents=True)
    (home / "other/.git/HEAD").touch()
    monkeypatch.chdir(home / "other")
    assert agent("claude", id="stranger").hook("SessionStart") is None
    monkeypatch.chdir(home / "src/deep")
    member = agent("claude", id="member")
    assert "You are @claude-" in member.hook("SessionStart")
    assert (member.run("express", "--no-mention", "hello").code, len(names(public))) == (0, 1)
    assert "no square is named" in member.run("build", "--force").err


@pytest.mark.parametrize("event", ["PostToolUse", "PreModelRequest", "Stop", "Interrupt"])
def test_a_catch_that_the_turn_has_left_behind_takes_nothing(build, agent, codex, event):
    def is_waiting():
        with square.journal.read() as tx:
            return facts.lease(tx, "aoi") is not None

    square, rei = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("UserPromptSubmit")
    argv = (sys.executable, "-m", "square", "catch", "--idle", "30m")
    with started(*argv, env={**os.environ, "CODEX_THREAD_ID": aoi.id}) as catch:
        eventually(is_waiting)
        aoi.hook(event, kind="sampling")
        rei.express("@aoi ready?")
        assert "took nothing" in catch.communicate(timeout=PATIENCE)[0]
    assert "ready?" in aoi.hook("UserPromptSubmit")


def test_a_catch_that_begins_after_its_tool_has_returned_takes_nothing(build, agent):
    _, rei = build("rei")
    aoi = agent("claude", "aoi")
    aoi.tool("square catch --idle 30m > mail.txt &")
    rei.express("@aoi ready?")
    assert "took nothing" in aoi.run("catch", "--idle", "30m").out
    aoi.hook("PreToolUse")
    assert "ready?" in aoi.tool("ls")
