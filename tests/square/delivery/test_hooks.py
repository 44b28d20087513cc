"""Claude Code and Codex, at their boundaries."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest

from flowkit import Node, flow
from flowkit.testing import TestEngine
from journal.errors import StorageFailed
from projections import square as facts
from projections.square.model import Act, CatchLease, LeaseFilter
from square.delivery.ledger import ledger_path
from square.delivery.presenter import Presenter
from square.flows import ask_in_square, task_in_square
from tests.support.agent_hosts import text_of, unseen
from tools.harness.processes import PATIENCE, python, started

BOUNDARIES = [
    *(("claude", event) for event in ("SessionStart", "UserPromptSubmit", "PostToolBatch", "Stop")),
    *(("codex", event) for event in ("SessionStart", "UserPromptSubmit", "PostToolUse", "Stop")),
]
HOOK = (sys.executable, "-P", "-m", "square", "claude-hook")


@pytest.mark.parametrize(("host", "event"), BOUNDARIES)
def test_a_boundary_shows_a_mention_once_and_the_next_one_signs_for_it(build, agent, host, event):
    square, rei = build("rei")
    aoi = agent(host, "aoi")
    rei.express("@aoi ready?")
    assert "act/2\nfrom @rei to @aoi (mention)\n\n@aoi ready?\n```" in aoi.hook(event)
    assert unseen(square, "aoi") == 1
    assert aoi.hook("Stop") is None
    assert square.snapshot().delivered("aoi", "act/2")


@pytest.mark.parametrize("shown_at", ["UserPromptSubmit", "PostToolBatch", "Stop"])
def test_what_an_interrupt_may_have_taken_back_is_shown_again(build, agent, shown_at):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    aoi.hook("UserPromptSubmit", prompt_id="first")
    rei.express("@aoi ready?")
    assert "ready?" in aoi.hook(shown_at, prompt_id="first")
    assert aoi.hook("UserPromptSubmit", prompt_id="first") is None  # A message that joins the same turn.
    assert "ready?" in aoi.hook("UserPromptSubmit", prompt_id="second")
    assert unseen(square, "aoi") == 1


@pytest.mark.parametrize("host", ["claude", "codex"])
def test_what_a_start_has_shown_is_kept_if_the_user_quits_and_is_not_doubled_by_a_prompt(build, agent, host):
    square, rei = build("rei")
    aoi = agent(host, "aoi")
    rei.express("@aoi ready?")
    assert "ready?" in aoi.hook("SessionStart", source="resume")
    aoi.hook("SessionEnd")
    assert "ready?" in aoi.hook("SessionStart", source="resume")
    assert (aoi.hook("UserPromptSubmit"), unseen(square, "aoi")) == (None, 1)
    assert (aoi.hook("Stop"), unseen(square, "aoi")) == (None, 0)


def test_codex_signs_only_when_a_request_that_held_the_say_has_been_answered(build, agent):
    square, rei = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("PreModelRequest", kind="sampling")
    rei.express("@aoi ready?")
    assert "ready?" in aoi.hook("PostToolUse")
    steps = [
        ("PostToolUse", {}),  # Another tool of the same answer.
        ("PostModelRequest", {"kind": "sampling", "status": "completed"}),  # Its tools ran while it streamed.
        ("PreModelRequest", {"kind": "foreground_compaction"}),
        ("PostModelRequest", {"kind": "foreground_compaction", "status": "completed"}),
        ("PreModelRequest", {"kind": "sampling"}),
        ("PostModelRequest", {"kind": "sampling", "status": "failed"}),
        ("PreModelRequest", {"kind": "sampling"}),
    ]
    assert {(aoi.hook(event, **fields), unseen(square, "aoi")) for event, fields in steps} == {(None, 1)}
    aoi.hook("PostModelRequest", kind="sampling", status="completed")
    assert unseen(square, "aoi") == 0


def test_an_agent_may_answer_an_old_say_that_it_has_just_been_shown(build, agent, clock):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    rei.express("@aoi ready?")
    clock.advance(timedelta(hours=1))
    assert "ready?" in aoi.hook("UserPromptSubmit")
    assert (aoi.run("express", "@rei yes").code, unseen(square, "aoi")) == (0, 0)


def test_mail_goes_neither_to_another_session_nor_to_a_subagent(build, agent):
    _, rei = build("rei")
    aoi, kai = agent("claude", "aoi"), agent("claude", "kai")
    rei.express("@aoi ready?")
    assert kai.hook() is aoi.hook(agent_id="helper") is aoi.hook("Notification") is None
    assert "ready?" in aoi.hook(tool_response="half an emoji: \ud83d")


def test_four_hooks_at_once_show_a_mention_once(build, agent):
    _, rei = build("rei")
    aoi = agent("claude", "aoi")
    rei.express("@aoi ready?")
    source = """
        import sys
        from square.cli import program
        from square.hosts import hooks
        hooks._LOCK_TIMEOUT_SECONDS = 60
        print(flush=True)
        sys.exit(program.run(["claude-hook"]))
    """
    with ExitStack() as stack:
        hooks = [stack.enter_context(python(source)) for _ in range(4)]
        for hook in hooks:
            hook.stdout.readline()
            hook.stdin.write(aoi.event())
        for hook in hooks:
            hook.stdin.close()
        answers = [hook.stdout.read() for hook in hooks]
    assert sum("ready?" in answer for answer in answers) == 1
    assert answers.count("") == 3


def test_a_hook_that_is_killed_before_it_prints_loses_nothing(build, agent):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    rei.express("@aoi ready?")
    source = """
        import signal, sys
        from journal import ManualClock
        from square.hosts import hooks
        def stall(answer):
            print("about to answer")
            signal.pause()
        hooks.run("claude-code", sys.stdin.buffer, stall, ManualClock(int(sys.argv[1])))
    """
    with python(source, square.journal.clock.now()) as hook:
        hook.stdin.write(aoi.event())
        hook.stdin.close()
        assert hook.stdout.readline() == "about to answer\n"
        assert aoi.hook() is None
    # The clock has not moved, so it is the death that ends the claim.
    assert "ready?" in aoi.hook()


def test_words_that_the_host_did_not_take_are_not_seen(build, agent, ledger):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    rei.express("@aoi ready?")

    def closed_pipe(text):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        Presenter(ledger, aoi.id).at_boundary(closed_pipe, prolongs=False)
    assert unseen(square, "aoi") == 1
    assert "ready?" in aoi.hook()


def test_words_whose_receipt_could_not_be_written_are_not_shown_twice(build, agent, monkeypatch):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    rei.express("@aoi ready?")

    def disk_full(*_):
        raise StorageFailed("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(facts, "mark_seen", disk_full)
        assert "ready?" in aoi.hook()
        assert aoi.hook() is None
    assert (unseen(square, "aoi"), aoi.hook(), unseen(square, "aoi")) == (1, None, 0)


def test_a_return_to_a_long_history_stays_in_budget_and_says_what_was_cut(build, agent):
    square, rei, _ = build("rei", "kai")
    aoi = agent("claude", "aoi")
    bodies = ["@aoi first", "@aoi " + "x" * 1_000_000, "@aoi second", "@aoi third"]
    ids = []
    for body in bodies:
        ids.append(rei.express(body).activity.id)
        with square.journal.write() as tx:
            for _ in range(1250):
                facts.land(tx, Act("say", "kai", tx.now, body="unrelated", mentions=()))

    text = aoi.hook("UserPromptSubmit")
    assert len(text) <= 4000
    assert "unrelated" not in text
    assert "Cut short. For all 1,000,005 characters:" in text
    shown_whole = [f"\n{body}\n```" in text for body in bodies]
    assert shown_whole[:3] == [True, False, True]
    assert shown_whole[3] or "1 more not shown" in text

    assert "xxx" not in (aoi.hook() or "")
    assert [square.snapshot().delivered("aoi", id) for id in ids] == shown_whole
    aoi.hook()
    assert unseen(square, "aoi") == 1
    command = re.search(r"^square (.* catch --id .*)$", text, re.MULTILINE)[1]
    assert bodies[1] in aoi.run(*shlex.split(command)).out
    assert unseen(square, "aoi") == 0


@pytest.mark.parametrize(
    "text", ["Do it. " * 9000, "`" * 9000, "\x1b" * 9000], ids=["words", "ticks", "escapes"]
)
@pytest.mark.parametrize("hand_out", [task_in_square, ask_in_square])
def test_how_to_finish_or_answer_is_shown_however_long_the_rest(
    build, agent, location, clock, hand_out, text
):
    build()
    aoi = agent("claude", "aoi")

    @flow
    def work() -> Node[str]:
        return hand_out("lead", text, to="aoi")

    with TestEngine(location, clock=clock) as engine:
        run = engine.start(work())
        engine.settle()
        shown = aoi.hook("UserPromptSubmit")
        assert "Cut short" in shown
        command = re.search(r"square ((finish|express --reply) act/\d+) '", shown)[1]
        assert aoi.run("--location", location, "--as", "aoi", *command.split(), "Fine.").code == 0
        assert run.result() == "Fine."


def test_a_backlog_comes_a_page_at_a_time_in_order(build, agent):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    for number in range(20):
        rei.express(f"@aoi item {number:02} " + "x" * 400)
    seen = []
    while text := aoi.hook():
        assert unseen(square, "aoi") == 20 - len(seen)
        seen += re.findall(r"item (\d+)", text)
        assert len(seen) == 20 or f"{20 - len(seen)} more not shown" in text
    assert list(map(int, seen)) == list(range(20))


def test_a_waiting_catch_keeps_what_it_will_take_until_its_lease_ends(build, agent, clock):
    square, rei, kai = build("rei", "kai")
    aoi = agent("claude", "aoi")
    with square.journal.write() as tx:
        facts.put_lease(tx, "aoi", CatchLease("id", tx.now, tx.now + 1000, LeaseFilter(("rei",), None)))
    rei.express("@aoi from rei")
    kai.express("@aoi from kai")
    assert re.findall("@aoi from (.*)", aoi.hook()) == ["kai"]
    clock.set(clock.now() + 1000)
    assert re.findall("@aoi from (.*)", aoi.hook()) == ["rei"]


@pytest.mark.sqlite_only
def test_one_broken_square_does_not_silence_another(build, agent, public, location):
    square, _ = build("rei")
    aoi = agent("claude", "aoi")
    aoi.run("--location", public.journal.location, "--as", "aoi", "join")
    public.join("kai").express("@aoi still here")
    square.close()
    Path(location).write_text("not a journal" * 1000)
    assert "still here" in aoi.hook()


@pytest.mark.parametrize("host", ["claude", "codex"])
class TestAHookIsSilent:
    def test_with_no_ledger_and_makes_none(self, agent, host, home):
        stranger = agent(host)
        assert [stranger.hook(event) for _, event in BOUNDARIES] == [None] * 8
        assert not (home / ".square").exists()

    def test_with_no_mail(self, build, agent, host):
        build("rei")
        aoi = agent(host, "aoi")
        assert [aoi.hook(event) for _, event in BOUNDARIES] == [None] * 8

    @pytest.mark.parametrize("locked", ["square", "ledger"])
    def test_while_a_journal_is_locked(self, build, agent, host, location, locked, monkeypatch):
        monkeypatch.setattr("square.hosts.hooks._LOCK_TIMEOUT_SECONDS", 0.05)
        _, rei = build("rei")
        aoi = agent(host, "aoi")
        rei.express("@aoi ready?")
        source = """
            import sys
            from journal import Journal
            with Journal(sys.argv[1]) as journal, journal.write():
                print("locked")
                input()
        """
        with python(source, location if locked == "square" else ledger_path(os.environ)) as holder:
            assert holder.stdout.readline() == "locked\n"
            assert aoi.hook() is aoi.hook("Stop") is None
            holder.communicate("\n", PATIENCE)
        assert "ready?" in aoi.hook()

    @pytest.mark.sqlite_only
    def test_when_its_square_is_missing(self, build, agent, host, location):
        square, rei = build("rei")
        aoi = agent(host, "aoi")
        rei.express("@aoi ready?")
        square.close()
        Path(location).unlink()
        assert aoi.hook() is aoi.hook("Stop") is aoi.hook("SessionEnd") is None
        assert not Path(location).exists()

    def test_on_bad_input(self, cli, host):
        for bad in (b"", b"{", b"[]", b"\xff\xfe", b'{"session_id": 1}', b"[" * 100_000):
            assert cli(f"{host}-hook", stdin=bad) == (0, "", "")

    def test_when_a_stop_hook_has_already_kept_the_turn_going(self, build, agent, host):
        square, rei = build("rei")
        aoi = agent(host, "aoi")
        rei.express("@aoi ready?")
        assert aoi.hook("Stop", stop_hook_active=True) is None
        assert unseen(square, "aoi") == 1


def test_a_hook_whose_input_never_ends_gives_up_by_itself(monkeypatch):
    monkeypatch.setenv("SQUARE_CODEX_HOOK_BUDGET_MS", "50")
    with started(*HOOK, stderr=subprocess.STDOUT) as hook:
        assert (hook.wait(PATIENCE), hook.stdout.read()) == (0, "")


@pytest.mark.sqlite_only
def test_a_hook_with_nothing_to_say_prints_nothing_and_loads_nothing_heavy(build, agent):
    _, rei = build("rei")
    aoi = agent("claude", "aoi")

    def hook():
        argv = [sys.executable, "-X", "importtime", *HOOK[1:]]
        return subprocess.run(argv, input=aoi.event(), capture_output=True, text=True, timeout=PATIENCE)

    ran = hook()
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert (ran.returncode, ran.stdout) == (0, "")
    assert "square.delivery.presenter" in loaded
    assert not loaded & {"asyncio", "flowkit", "structlog", "subprocess", "regex", "mcp", "psycopg"}
    rei.express("@aoi ready?")
    assert "ready?" in text_of("PostToolUse", json.loads(hook().stdout))
