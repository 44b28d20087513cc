"""Mail for the absent, what senders are told of each agent, and the brake."""

import json

import pytest

from flowkit import Node, flow
from flowkit.testing import TestEngine
from square.delivery.tool_calls import ToolCall
from square.flows import task_in_square
from tests.support.agent_hosts import unseen

WAKE = '<system-reminder source="square" wake="codex-queue">'


def doing(square):
    return {one.name: one.availability for one in square.participants()}


@pytest.mark.parametrize("host", ["claude", "codex"])
def test_a_chosen_name_is_away_until_a_session_takes_it_or_it_is_done(build, agent, cli, codex, host):
    square, _, kai = build("rei", "kai")
    aoi = agent(host, "aoi")
    aoi.run("listen", "kai")
    aoi.hook("SessionEnd")
    told = cli("--as", "rei", "express", "@aoi @kai while you were out").out
    assert "✓ reached @kai · kept for @aoi" in told
    assert "@aoi: away" in told
    assert "@aoi · away" in cli("participants").out
    assert kai.express("overheard").availability == {"aoi": "away"}
    assert (cli("harness", "doctor", "delivery").code, codex.calls) == (0, [])

    back = agent(host, "aoi", id="next")
    text = back.hook("UserPromptSubmit")
    assert ("while you were out" in text, "overheard" in text, doing(square)["aoi"]) == (
        True,
        True,
        "working",
    )
    back.hook("SessionEnd")
    cli("--as", "aoi", "done")
    back.hook("SessionStart", source="resume")
    assert [one.state for one in square.participants() if one.name == "aoi"] == ["done"]


def test_away_is_known_without_the_ledger(build, agent, monkeypatch, home):
    square, _ = build("rei")
    agent("claude", "aoi").hook("SessionEnd")
    agent("claude", "kai").hook("Stop")
    assert doing(square) == {"aoi": "away", "kai": "idle", "rei": None}
    monkeypatch.setenv("SQUARE_HOST_LEDGER_ROOT", str(home / "another user's"))
    assert doing(square) == {"aoi": "away", "kai": None, "rei": None}


def test_a_name_under_which_someone_catches_is_no_longer_away(build, agent, clock):
    square, rei = build("rei")
    agent("claude", "aoi").hook("SessionEnd")
    clock.advance(1)
    rei.express("@aoi ready?")
    square.participant("aoi").catch()
    assert doing(square)["aoi"] is None


def test_a_generated_name_leaves_with_its_session_and_returns_with_it(public, agent):
    session = agent("claude")
    states = []
    for event in ("SessionStart", "SessionEnd", "SessionStart"):
        session.hook(event)
        states += [one.state for one in public.participants()]
    assert states == ["active", "done", "active"]


@pytest.fixture
def thanking(build, agent, codex):
    """Two agents of which one has thanked the other until it was paused."""
    square, rei = build("rei")
    aoi, kai = agent("codex", "aoi"), agent("claude", "kai")
    aoi.hook("Stop")
    for _ in range(10):
        kai.run("express", "--force", "@aoi thanks")
        assert "thanks" in aoi.hook("UserPromptSubmit", prompt=WAKE)
        aoi.tool("cd /tmp && echo '@kai thanks; really' | square express - 2>&1")
        notice = aoi.hook("Stop")
    assert notice.startswith("To the user: Other agents have woken this one 10 times in a row")
    told = kai.run("express", "--force", "@aoi the eleventh").out
    assert ("kept for @aoi" in told, "@aoi: paused" in told, "wake\n" in told) == (True, True, True)
    assert (len(codex.calls), doing(square)["aoi"], unseen(square, "aoi")) == (10, "paused", 1)
    return square, rei, aoi, kai


def test_a_prompt_lifts_the_brake(thanking, codex):
    _, _, aoi, kai = thanking
    assert "the eleventh" in aoi.hook("UserPromptSubmit", prompt="Go on.")
    assert aoi.hook("Stop") is None
    kai.run("express", "--force", "@aoi again")
    assert len(codex.calls) == 11


def test_a_persons_say_lifts_the_brake(thanking, codex):
    square, rei, aoi, _ = thanking
    assert rei.express("@aoi how is it going?").delivery.accepted == 1
    assert "the eleventh" in aoi.hook("UserPromptSubmit", prompt=WAKE)
    assert (aoi.hook("Stop"), doing(square)["aoi"]) == (None, "idle")


def test_a_flows_task_lifts_the_brake(thanking, codex, location, clock):
    @flow
    def work() -> Node[str]:
        return task_in_square("lead", "Count the files.", to="aoi")

    with TestEngine(location, clock=clock) as engine:
        engine.start(work())
        engine.settle()
    assert len(codex.calls) == 11


def test_a_person_can_lift_the_brake_by_command_and_an_agent_cannot(thanking, codex, cli):
    *_, kai = thanking
    assert ("nobody is waiting" in kai.run("wake").out, len(codex.calls)) == (True, 10)
    assert (
        "run `square wake`"
        in json.loads(cli("harness", "doctor", "delivery", "--json").out)["waiting"][0]["why"]
    )
    assert ("@aoi can be woken again" in cli("wake").out, len(codex.calls)) == (True, 11)


@pytest.mark.parametrize("host", ["claude", "codex"])
@pytest.mark.parametrize(("command", "pages"), [("square express '@kai thanks'", 10), ("pytest -q", 14)])
@pytest.mark.slow
def test_a_turn_that_only_talks_is_not_kept_going_for_ever(build, agent, host, command, pages):
    build()
    aoi, kai = agent(host, "aoi"), agent("claude", "kai")
    aoi.hook("UserPromptSubmit")
    shown = []
    for _ in range(14):
        kai.run("express", "--force", "@aoi thanks")
        shown.append(aoi.tool(command))
    assert len(list(filter(None, shown))) == pages


@pytest.mark.parametrize(
    ("call", "is_work"),
    [
        (ToolCall("Edit"), True),
        (ToolCall("mcp__square__express"), False),
        (ToolCall("Bash", "A=1 .venv/bin/square --as aoi express 'a && b | c'"), False),
        (ToolCall("Bash", "square express - <<'EOF'\nrm it, it's old\nEOF"), False),
        (ToolCall("Bash", "square express \\\n  'thanks' > /dev/null 2>&1"), False),
        (ToolCall("Bash", "square catch --now\nmake"), True),
        (ToolCall("Bash", "pytest && square express done"), True),
        (ToolCall("Bash", "grep -r square ."), True),
    ],
)
def test_work_is_anything_but_using_a_square(call, is_work):
    assert call.is_work is is_work
