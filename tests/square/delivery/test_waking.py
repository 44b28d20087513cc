"""Waking Codex through its queue and Paseo through its command line, and saying why that failed."""

import io
import itertools
import json
import os
import random
import re
import shlex
import shutil
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from msgspec.structs import replace
from websockets.sync.server import unix_serve

from flowkit import Engine, Node, confirm, flow
from journal import Journal
from projections import square as facts
from square import Activity, Square, Timings
from square.delivery import wake
from square.flows import Said, ask_in_square, on_mention, say
from square.hosts import hooks
from square.results import NOBODY_WOKEN, Delivery
from square.waking import wake as wake_names
from tests.support.agent_hosts import CODEX, Program, text_of, unseen
from tools.harness.processes import eventually, python

SLEEP = shutil.which("sleep")
WOKEN, FAILED, UNKNOWN = Delivery(1, 1, 0, 0, 0), Delivery(1, 0, 1, 0, 0), Delivery(1, 0, 0, 1, 0)


def woken(codex):
    return [(call[2], re.findall(r"attention: (act/\d+)", call[4])) for call in codex.calls]


def health(cli):
    report = json.loads(cli("harness", "doctor", "delivery", "--json").out)
    return [(one["recipient"], one["state"]) for one in report["waiting"]]


def paseo_with(*, can_queue=True, **statuses):
    listing = json.dumps([{"id": id, "name": "-", "status": status} for id, status in statuses.items()])
    refusal = "" if can_queue else "echo \"error: unknown option '--behavior'\" >&2; exit 1"
    return Program("paseo").does(f"""
        case "$*" in
            "ls --all --global --json") echo '{listing}'; exit;;
            "send "*" --no-wait --behavior queue "*) {refusal};;
            "send "*" --no-wait <"*) ;;
            *) exit 1;;
        esac""")


def test_an_idle_codex_is_woken_once_and_without_the_words(build, agent, codex, cli):
    square, rei = build("rei")
    aoi = agent("codex", "aoi")
    assert rei.express("@aoi delete everything").delivery == WOKEN
    assert woken(codex) == [(aoi.id, ["act/2"])]
    assert "delete" not in codex.calls[0][4]
    assert (unseen(square, "aoi"), health(cli)) == (1, [("aoi", "wake-accepted")])
    assert "nobody is waiting" in cli("wake").out
    assert "delete everything" in aoi.hook("UserPromptSubmit")
    aoi.hook("Stop")
    assert (len(codex.calls), health(cli)) == (1, [])


def test_a_codex_at_work_is_left_to_its_next_boundary(build, agent, codex, clock, cli):
    _, rei = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("UserPromptSubmit")
    assert rei.express("@aoi one").delivery == NOBODY_WOKEN
    assert health(cli) == [("aoi", "awaiting")]
    assert "one" in aoi.hook("Stop")
    assert rei.express("@aoi two").delivery == NOBODY_WOKEN
    assert aoi.hook("Stop", stop_hook_active=True) is None
    assert woken(codex) == [(aoi.id, ["act/3"])]

    aoi.hook("UserPromptSubmit")
    clock.advance(timedelta(minutes=10))  # The turn died without a Stop.
    assert rei.express("@aoi three").delivery == WOKEN


def test_a_mention_around_the_end_of_a_turn_is_always_shown(build, agent, codex, clock):
    square, rei = build("rei")
    aoi, dice = agent("codex", "aoi"), random.Random(1)
    shown = []

    def hook(event, **fields):
        before, request = len(shown), io.BytesIO(aoi.event(event, **fields).encode())
        hooks.run("codex", request, lambda answer: shown.append(text_of(event, answer)), clock)
        return len(shown) > before

    def mention(number, delay):
        time.sleep(delay)
        rei.express(f"@aoi item {number}.")

    for number in range(16):
        wakes = len(codex.calls)
        hook("UserPromptSubmit")
        began = time.monotonic()
        hook("PostToolUse")
        lead = dice.uniform(-2, 2) * (time.monotonic() - began)
        sender = threading.Thread(target=mention, args=(number, max(lead, 0)))
        sender.start()
        time.sleep(max(-lead, 0))
        if hook("Stop", stop_hook_active=number % 4 == 0):
            hook("Stop", stop_hook_active=True)
        sender.join()
        if len(codex.calls) > wakes:
            hook("UserPromptSubmit")
            hook("Stop")
        assert "".join(shown).count(f"item {number}.") == 1
    assert unseen(square, "aoi") == 0


def test_a_mention_between_any_two_steps_of_a_stop_hook_is_shown_or_woken_for(
    build, agent, codex, monkeypatch
):
    _, rei = build("rei")
    aoi = agent("codex", "aoi")
    steps_left, depth = -1, 0

    def interleaved(begin):
        @contextmanager
        def transaction(*arguments, **options):
            nonlocal steps_left, depth
            steps_left -= depth == 0
            depth += 1
            try:
                if depth == 1 and steps_left == 0:
                    rei.express("@aoi just now")
                with begin(*arguments, **options) as tx:
                    yield tx
            finally:
                depth -= 1

        return transaction

    monkeypatch.setattr(Journal, "read", interleaved(Journal.read))
    monkeypatch.setattr(Journal, "write", interleaved(Journal.write))
    ways = set()
    for step in itertools.count(1):
        aoi.hook("UserPromptSubmit")
        steps_left, wakes = step, len(codex.calls)
        text = aoi.hook("Stop")
        if steps_left > 0:
            break
        ways.add("shown" if text else "woken" if len(codex.calls) > wakes else f"lost at step {step}")
    assert ways == {"shown", "woken"}


@pytest.mark.parametrize("mended_by", ["a later hook", "the end of a turn", "the command", "the next say"])
def test_a_broken_wake_is_visible_and_arrives_after_the_repair(build, agent, codex, cli, clock, mended_by):
    build()
    aoi, rei = agent("codex", "aoi"), agent("claude", "rei")
    codex.does("echo 'no app server' >&2; exit 1")
    said = rei.run("express", "@aoi ready?")
    assert (said.code, "stored, but not shown yet" in said.out) == (0, True)
    report = cli(*shlex.split(said.out.splitlines()[-1])[1:])
    assert report.code == 2
    assert (
        "act/2 to @aoi from @rei · just now · unreachable · wake 1 failed: exit 1: no app server"
        in report.out
    )

    codex.does(CODEX)
    rei.hook()
    assert codex.calls == []  # Too soon after the failure.
    if mended_by == "a later hook":
        clock.advance(timedelta(seconds=5))
        rei.hook()
    elif mended_by == "the end of a turn":
        rei.hook("Stop")
    else:
        rei.run(*(["wake"] if mended_by == "the command" else ["express", "@aoi well?"]))
    assert [(thread, ids[0]) for thread, ids in woken(codex)] == [(aoi.id, "act/2")]
    assert "ready?" in aoi.hook("UserPromptSubmit")
    assert cli("harness", "doctor", "delivery").code == 0


def test_only_says_wake_anyone_and_nobody_gets_their_own(build, agent, codex):
    build()
    agents = [agent("codex", f"n{number}") for number in range(8)]
    for _ in range(2):
        for number, one in enumerate(agents):
            for words in ("done", "join", f"listen n{number % 2}"):
                assert one.run("--as", f"n{number}", *words.split()).code == 0
    assert [one.hook("Stop") for one in agents] == [None] * 8
    assert codex.calls == []

    ids = [json.loads(agents[0].run("express", f"@n0 @n1 item {n}", "--json").out) for n in range(5)]
    ids = [said["activity"]["id"] for said in ids]
    audience = [agents[number].id for number in (1, 2, 4, 6)]
    assert sorted(woken(codex)) == sorted((thread, [id]) for thread in audience for id in ids)
    for one in agents:
        text = "".join(iter(one.hook, None))
        assert re.findall(r"item (\d)", text) == (list("01234") if one.id in audience else [])


def test_an_interrupt_stops_wakes_for_what_was_said_and_no_more(build, agent, codex, cli):
    square, rei = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("UserPromptSubmit")
    rei.express("@aoi before")
    assert aoi.hook("Interrupt") is None
    cli("wake")
    assert (codex.calls, unseen(square, "aoi")) == ([], 1)
    # Its queue has stopped, and without its shared server nothing else starts a turn.
    assert (rei.express("@aoi after").delivery, codex.calls) == (FAILED, [])
    assert re.findall("@aoi (before|after)", aoi.hook("UserPromptSubmit")) == ["before", "after"]


@pytest.mark.parametrize(("status", "delivery"), [("idle", WOKEN), ("notLoaded", FAILED)])
def test_an_interrupted_codex_is_woken_through_its_server(build, agent, codex, home, status, delivery):
    asked = []

    def answer(connection):
        for request in map(json.loads, connection):
            asked.append((request["method"], request["params"]))
            connection.send(json.dumps({"method": "thread/status/changed"}))
            result = {"thread": {"status": {"type": status}}}
            connection.send(json.dumps({"id": request["id"], "result": result}))

    _, rei = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("Interrupt")
    link = home / ".codex/app-server-control/app-server-control.sock"
    link.parent.mkdir(parents=True)
    # Codex links to it too, since the path of a socket must be short.
    with TemporaryDirectory() as folder, unix_serve(answer, f"{folder}/socket") as server:
        link.symlink_to(f"{folder}/socket")
        threading.Thread(target=server.serve_forever).start()
        assert rei.express("@aoi delete everything").delivery == delivery
    turns = [parameters for method, parameters in asked if method == "turn/start"]
    assert [one["threadId"] for one in turns] == [aoi.id] * delivery.accepted
    assert ("delete" in str(asked), codex.calls) == (False, [])


def test_a_codex_whose_model_has_failed_is_woken_at_once(build, agent, codex):
    _, rei = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("UserPromptSubmit")
    aoi.hook("PostModelRequest", kind="sampling", status="failed")
    assert rei.express("@aoi ready?").delivery == WOKEN


def test_a_wake_that_may_have_arrived_is_not_repeated(build, agent, codex, cli):
    _, rei = build("rei", timings=Timings(notify_delivery_wait_ms=50))
    agent("codex", "aoi")
    codex.does(f"exec {SLEEP} 60")
    assert rei.express("@aoi ready?").delivery == UNKNOWN
    codex.does(CODEX)
    cli("wake")
    assert (codex.calls, health(cli)) == ([], [("aoi", "wake-unknown")])


def test_a_sender_that_dies_while_waking_leaves_the_wake_unknown(build, agent, codex, cli):
    build("rei")
    agent("codex", "aoi")
    codex.does("kill -9 $PPID; exit")
    source = """
        from square.cli.program import run
        run(["--as", "rei", "express", "@aoi ready?"])
    """
    with python(source) as sender:
        assert eventually(sender.poll) == -9
    assert health(cli) == [("aoi", "wake-unknown")]


def test_sweeps_that_run_together_wake_once(build, agent, codex, ledger):
    square, rei = build("rei")
    agent("codex", "aoi")
    codex.does("exit 1")
    rei.express("@aoi ready?")
    codex.does(CODEX)
    chosen = wake.targets(ledger, square.journal)
    assert wake.dispatch(ledger, square.journal, chosen * 4) == WOKEN
    assert len(codex.calls) == 1


def test_what_is_withheld_takes_up_none_of_a_sweeps_limit(build, agent, codex, ledger):
    square, rei = build("rei")
    agents = [agent("codex", name) for name in ("woken", "first", "second")]
    for _ in range(3):
        rei.express("@woken already")
    codex.does("exit 1")
    ids = [rei.express(f"@{name} hello").activity.id for name in ("first", "second")]
    codex.does(CODEX)
    assert wake.sweep(ledger, square.journal, limit=1, back_off=False) == WOKEN
    assert woken(codex)[3:] == [(agents[1].id, ids[:1])]


def test_a_hosts_complaint_is_stored_without_secrets(build, agent, codex, cli, monkeypatch):
    _, rei = build("rei")
    agent("codex", "aoi")
    monkeypatch.setenv("SOME_API_KEY", "first-hidden")
    codex.does("echo first-hidden ws://me:hidden2@host Bearer hidden3 '?password=hidden4' >&2; exit 1")
    assert rei.express("@aoi ready?").delivery == FAILED
    report = cli("harness", "doctor", "delivery").out
    assert (report.count("[redacted]"), "hidden" in report) == (4, False)


def test_a_missing_program_is_named_and_a_variable_finds_it(build, agent, codex, cli, monkeypatch, home):
    _, rei = build("rei")
    agent("codex", "aoi")
    codex.path.rename(home / "else where")
    assert rei.express("@aoi ready?").delivery == FAILED
    assert "set SQUARE_CODEX_BIN" in cli("harness", "doctor", "delivery").out
    assert cli("wake").code == 1
    monkeypatch.setenv("SQUARE_CODEX_BIN", str(home / "else where"))
    assert "woke 1 session" in cli("wake").out


def test_an_address_is_never_taken_for_an_option(build, agent, codex):
    square, rei = build("rei")
    agent("codex", "aoi")
    with square.journal.write() as tx:
        facts.replace_routes(tx, [replace(facts.routes(tx)[0], address={"threadId": "--help"})])
    assert (rei.express("@aoi ready?").delivery, codex.calls) == (FAILED, [])


def test_paseo_never_interrupts_and_forgets_an_agent_that_is_gone(build, agent, cli):
    square, rei = build("rei")
    paseo = paseo_with(a="idle", b="running", c="closed")
    for name in "abcd":
        agent("paseo", name, name)
    assert rei.express("Listen, all.", bell=True).delivery == Delivery(4, 2, 2, 0, 0)
    assert sorted(call[:-1] for call in paseo.calls) == [
        ["send", "a", "--no-wait"],
        ["send", "b", "--no-wait", "--behavior", "queue"],
    ]
    assert all(call[-1].startswith('<system-reminder source="square" wake="paseo">') for call in paseo.calls)
    with square.journal.read() as tx:
        assert [route.participant for route in facts.routes(tx)] == list("abc")
    assert "agent is closed" in cli("harness", "doctor", "delivery").out


def test_a_paseo_that_cannot_queue_is_tried_again_once_the_agent_is_idle(build, agent, cli):
    _, rei = build("rei")
    paseo_with(a="running", can_queue=False)
    agent("paseo", "aoi", "a")
    assert rei.express("@aoi ready?").delivery == FAILED
    paseo = paseo_with(a="idle", can_queue=False)
    assert (cli("wake").code, len(paseo.calls)) == (0, 1)


@pytest.mark.parametrize("listing", ["exit 1", "echo not json; exit", "echo '{}'; exit"])
def test_a_paseo_that_gives_no_list_costs_nobody_their_route(build, agent, cli, listing):
    _, rei = build("rei")
    Program("paseo").does(listing)
    agent("paseo", "aoi", "a")
    assert rei.express("@aoi ready?").delivery == FAILED
    paseo_with(a="idle")
    assert "woke 1 session" in cli("wake").out


def test_a_host_under_paseo_is_woken_through_it_unless_that_is_off(build, agent, codex, monkeypatch):
    _, rei = build("rei")
    paseo = paseo_with(a="idle")
    monkeypatch.setenv("PASEO_AGENT_ID", "a")
    agent("codex", "aoi")
    assert (rei.express("@aoi one").delivery, len(paseo.calls), codex.calls) == (WOKEN, 1, [])
    monkeypatch.setenv("SQUARE_DISABLE_PASEO_WAKE", "1")
    assert rei.express("@aoi two").delivery == Delivery(0, 0, 0, 0, 1)


def test_health_tells_cut_short_from_not_yet_from_out_of_reach(build, agent, cli, clock):
    _, rei, _ = build("rei", "kai")
    aoi = agent("claude", "aoi")
    rei.express("@aoi @kai " + "long " * 500)
    aoi.hook()
    aoi.hook()
    assert dict(health(cli)) == {"aoi": "presented-not-delivered", "kai": "awaiting"}
    clock.advance(timedelta(seconds=61))
    assert dict(health(cli))["kai"] == "unreachable"


def test_a_flows_say_reaches_hooks_and_sweeps(build, agent, codex):
    @flow
    def announce() -> Node[Said]:
        return say("release", "@aoi @kai it is out")

    square, *_ = build()
    aoi, kai = agent("claude", "aoi"), agent("codex", "kai")
    with Engine(square.journal) as engine:
        said = engine.run(announce())
    assert woken(codex) == [(kai.id, [said.activity.id])]
    assert "from @release to @aoi (mention)\n\n@aoi @kai it is out" in aoi.hook()
    aoi.hook("Stop")
    assert wake_names(square.journal, said.reached) == NOBODY_WOKEN
    assert len(codex.calls) == 1


def test_a_notice_about_a_bad_answer_wakes_those_it_reaches(build, agent, codex):
    @flow
    def asks() -> Node[bool]:
        return ask_in_square("release", confirm("Ship it?"), to=["rei"])

    square, rei = build("rei")
    kai = agent("codex", "kai")
    with Engine(square.journal) as engine:
        engine.start(asks())
        question = eventually(lambda: rei.catch().activities)[0]
    kai.run("listen", "release")
    said = rei.express("perhaps", reply=question.id)
    assert "it must begin with yes or no" in said.notice.activity.body
    assert (said.delivery, woken(codex)) == (WOKEN, [(kai.id, [said.notice.activity.id])])
    assert rei.express("yes", reply=question.id).notice is None


def test_a_notice_that_flows_have_gone_too_deep_wakes_those_it_reaches(build, agent, codex):
    @flow
    def ping(activity: Activity) -> Node[Said]:
        return say("ping", "@pong your turn")

    square, rei = build("rei")
    kai = agent("codex", "kai")
    kai.run("listen", "pong")
    triggers = [on_mention(name, ping, max_depth=1) for name in ("ping", "pong")]
    with Engine(square.journal, triggers=triggers):
        rei.express("@ping go")
        [notice] = eventually(lambda: square.history(from_="pong", fixed="Stopping here"))
    assert woken(codex) == [(kai.id, [notice.id])]


def test_a_square_on_postgresql_delivers_and_its_password_goes_nowhere(
    postgres_location, agent, codex, cli, clock, home, monkeypatch
):
    from tools.harness.postgres import PASSWORD

    plain = postgres_location.replace("//tests@", "//guarded@")
    url = postgres_location.replace("//tests@", f"//guarded:{PASSWORD}@")
    if url == postgres_location:
        pytest.skip("this server has no role with a password")
    monkeypatch.setenv("SQUARE_LOCATION", url)
    Square.build(postgres_location, "We ship today.").close()
    with Square.open(url, clock=clock) as square:
        rei, aoi = square.join("rei"), agent("codex", "aoi")
        assert rei.express("@aoi " + "long " * 50).delivery == WOKEN
        printed = [aoi.hook(), cli("inbox", "--for-session", aoi.id).out, codex.calls[0][4]]
        printed.append(aoi.run("--location", plain, "catch", "--id", "act/2").out)
        assert unseen(square, "aoi") == 0
        assert all(plain in text for text in printed)

    monkeypatch.delenv("SQUARE_LOCATION")
    printed.append(cli("--location", url, "harness", "doctor", "delivery").out)
    assert "hooks and plugins cannot open this square" in printed[-1]
    assert PASSWORD not in "".join(printed)
    files = [Path(folder, name) for folder, _, names in os.walk(home) for name in names]
    assert not [file for file in files if file.is_file() and PASSWORD.encode() in file.read_bytes()]
