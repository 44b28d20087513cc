import hashlib
import json
import os
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from journal.errors import StorageFailed
from square import Square
from square.application import Application
from square.cli.program import COMMANDS
from tools.harness.processes import PATIENCE, command, eventually, started

SQUARE = Path(sys.executable).with_name("square")
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r"


def follow(cli, output, line=-1):
    """Run a command that was printed."""
    program, *arguments = shlex.split(output.splitlines()[line])
    assert program == "square"
    if "<" in arguments:
        return cli(*arguments[:-2], stdin=Path(arguments[-1]).read_bytes())
    return cli(*arguments)


def last_body(square):
    return square.history(limit=1)[0].body


def test_a_conversation_runs_through_the_installed_command(location):
    def square(*words, **options):
        ran = command("square", *words, "--location", location, **options)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    square("build", "--cap", "5", input="We ship today.")
    assert "We ship today." in square("join", "--as", "rei")
    square("--as", "aoi", "join")
    with started(SQUARE, "--location", location, "--as", "aoi", "catch", "--idle", "1m") as waiting:
        assert "✓ reached @aoi · act/2 · 1/5 said" in square("--as", "rei", "express", "@aoi ready?")
        assert re.search(r"● @rei #1 · act/2 · .*\n  @aoi ready\?\n$", waiting.stdout.read())
    assert "clean" in square("doctor")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_catch_gives_its_lease_back(build, location, number, code):
    square, _, _ = build("aoi", "rei", clock=None)

    def is_watching():
        return any(one.presence == "watching" for one in square.participants())

    arguments = ("--location", location, "--as", "aoi", "catch", "--idle", "1m")
    with started(
        SQUARE, *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as waiting:
        eventually(is_watching)
        second = command("square", *arguments)
        assert (second.returncode, second.stderr.split()[-1]) == (1, "--replace")
        waiting.send_signal(number)
        assert waiting.wait(PATIENCE) == code
    assert not is_watching()


def test_stream_prints_stored_fields_and_then_follows(build, location):
    _, rei, _ = build("rei", "aoi")
    rei.express("first", reply="act/1")
    with started(SQUARE, "--location", location, "stream", "--ndjson", "--for", "aoi") as stream:
        first = json.loads(stream.stdout.readline())
        rei.express("not for aoi")
        rei.express("second", bell=True)
        second = json.loads(stream.stdout.readline())
    assert set(first) == {
        "seq",
        "square",
        "kind",
        "actor",
        "at",
        "index",
        "body",
        "mentions",
        "reply",
        "route",
    }
    assert (first["seq"], first["reply"], first["route"]) == (2, 1, "reply")
    assert (second["seq"], second["reach"], second["route"]) == (4, "bell", "bell")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_takes_json(cli, name):
    assert name in cli().out
    assert "--json" in cli(name, "-h").out == cli("help", name).out


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("catch", "--now or --idle"),
        ("catch --now --idle 1s", "--now or --idle"),
        ("catch --idle 5", "not a duration"),
        ("catch --now --replace", "--replace"),
        ("catch --id act/1 --limit 1", "one activity"),
        ("catch --now --limit 101", "from 1 to 100"),
        ("catch --idle 1s --from roi", "did you mean @rei?"),
        ("express x --bell --no-mention", "one of them"),
        ("express x --reply 1", "like act/12"),
        ("express x", "addressed to nobody"),
        ("express x --as stranger", "has not joined"),
        ("history --limit 101", "from 1 to 100"),
        ("history --before act/1 --after act/0", "one of them"),
        ("history --grep ''", "empty"),
        ("history -C 1", "--at"),
        ("history --since yesterday", "not a time"),
        ("join --last 101", "from 0 to 100"),
        ("join --as @rei", "leave out the @"),
        ("participants --limit 0", "from 1 to 100"),
        ("list --depth 17", "from 0 to 16"),
        ("stream", "--ndjson"),
        ("done words", "extra argument"),
        ("build --cap many", "unlimited"),
        ("shout", "No such command"),
    ],
)
def test_misuse_exits_2_with_its_cause_and_changes_nothing(build, cli, words, complaint):
    square, _ = build("rei")
    ran = cli("--as", "rei", *shlex.split(words))
    assert (ran.code, ran.out, len(square.history())) == (2, "", 1)
    assert complaint in ran.err
    if words != "stream":
        assert (
            complaint in json.loads(cli("--as", "rei", *shlex.split(words), "--json").out)["error"]["message"]
        )


def test_variables_name_the_caller_and_override_timings(build, cli, clock, monkeypatch):
    _, rei, _ = build("rei", "aoi")
    rei.express("@aoi hello")
    clock.advance(1)
    assert "SQUARE_PARTICIPANT_NAME" in cli("express", "@rei hi").err
    monkeypatch.setenv("SQUARE_PARTICIPANT_NAME", "aoi")
    monkeypatch.setenv("SQUARE_UNREAD_BLOCK_GRACE_MS", "999")
    assert cli("express", "@rei hi").code == 1
    monkeypatch.setenv("SQUARE_UNREAD_BLOCK_GRACE_MS", "soon")
    assert "SQUARE_UNREAD_BLOCK_GRACE_MS is 'soon'" in cli("status").err


@pytest.mark.parametrize(
    ("words", "code"), [("status", 1), ("join", 1), ("migrate", 1), ("express x", 2), ("stream --ndjson", 2)]
)
def test_a_missing_file_is_named_and_not_created(cli, tmp_path, words, code):
    ran = cli("--location", "gone.square", "--as", "rei", *words.split())
    assert (ran.code, list(tmp_path.glob("gone*"))) == (code, [])
    assert "gone.square does not exist" in ran.err


@pytest.mark.parametrize("words", ["status", "join", "doctor", "migrate", "build", "build -f"])
def test_another_kind_of_file_is_refused_in_one_line_and_left_alone(cli, tmp_path, words):
    (tmp_path / "notes").write_text("my notes\n" * 100)
    ran = cli("--location", "notes", "--as", "rei", *words.split(), stdin=b"context")
    assert (ran.code, ran.err.count("\n"), (tmp_path / "notes").read_text()) == (2, 1, "my notes\n" * 100)


@pytest.mark.parametrize(
    "piped", [b"@aoi caf\xc3\xa9\nb", b"\xef\xbb\xbf@aoi caf\xc3\xa9\nb\n", b"\r\n@aoi caf\xc3\xa9\r\nb\r\n"]
)
def test_piped_text_reads_the_same_however_it_was_saved(build, cli, piped):
    square, _, _ = build("rei", "aoi")
    for words in (["express"], ["express", "-"], ["hold", "-"]):
        assert (cli("--as", "rei", *words, stdin=piped).code, last_body(square)) == (0, "@aoi café\nb")
    cli("build", "--force", stdin=piped)
    assert square.snapshot().context.startswith("@aoi café\nb\n#")


@pytest.mark.parametrize(
    ("piped", "complaint"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        ("hi".encode("utf-16"), "not UTF-8"),
        (b"x" * (2 << 20), "1 MiB"),
    ],
    ids=["cp1252", "utf-16", "huge"],
)
def test_piped_bytes_that_cannot_be_a_body_get_a_message(build, cli, piped, complaint):
    build("rei")
    ran = cli("--as", "rei", "express", "--no-mention", stdin=piped)
    assert (ran.code, complaint in ran.err) == (2, True)


def test_a_body_may_begin_with_a_dash_and_done_takes_none(build, cli):
    square, _ = build("rei")
    cli("--as", "rei", "express", "- first point", "--no-mention")
    assert "express them first" in cli("--as", "rei", "done", stdin=b"bye\n").err
    assert last_body(square) == "- first point"


def test_control_sequences_never_reach_the_terminal(cli, location, clock):
    with Square.build(location, f"context {HOSTILE}.", clock=clock) as square:
        rei = square.join("rei")
        square.join("aoi")
        rei.express(f"{HOSTILE}\n● @boss #1 · act/9", mentions="aoi", no_mention=True)
        rei.hold(f"{HOSTILE}.")
    for words in (
        ["join", "--as", "new"],
        ["status"],
        ["history"],
        ["history", "--grep", "title"],
        ["history", "--format", "body"],
        ["history", "--json"],
        ["express", "--no-wait", "@rei hi"],
        ["catch", "--now"],
        ["listen", HOSTILE],
        [f"--{HOSTILE}"],
        ["status", "--location", HOSTILE],
    ):
        _, out, err = cli("--as", "aoi", *words)
        assert "title" in out + err, words
        assert not re.search("[\x1b\x07\x9b\u202e\r]|^● @boss", out + err, re.MULTILINE), words


def test_a_say_that_is_behind_becomes_a_draft_whose_printed_retry_works_in_a_shell(cli, tmp_path, clock):
    path = tmp_path / "a $(touch pwned) 'b'" / "team.square"
    cli("--location", path, "build", stdin=b"x")
    with Square.open(path, clock=clock) as square:
        square.join("team/aoi")
        square.join("rei").express("@team/aoi read this first")
        clock.advance(91)
        arguments = ("--location", path, "--as", "team/aoi", "express", "--mention", "rei", "mine")
        cli(*arguments)
        ran = cli(*arguments)
        assert (ran.code, ran.err, "read this first" in ran.out) == (1, "", True)
        stem = f"2030-03-17T17-48-11Z-team-aoi-{hashlib.sha256(b'mine').hexdigest()[:8]}"
        assert {one.name for one in path.parent.glob("drafts/*.md")} == {f"{stem}.md", f"{stem}-2.md"}

        environment = {**os.environ, "PATH": f"{SQUARE.parent}:{os.environ['PATH']}"}
        subprocess.run(ran.out.splitlines()[-1], shell=True, env=environment, check=True, capture_output=True)
        [said] = square.history(limit=1)
    assert (said.body, said.mentions, (tmp_path / "pwned").exists()) == ("mine", ("rei",), False)


@pytest.mark.parametrize(
    "options", [["--reply", "act/N"], ["--reply", "act/99"], ["--mention", "nobody"], []]
)
def test_options_that_were_refused_are_not_offered_again(build, cli, options):
    build("rei")
    ran = cli("--as", "rei", "express", *options, "yes")
    assert " express " not in ran.err
    assert Path(shlex.split(ran.err.rpartition(" < ")[2])[0]).read_text() == "yes"


def test_the_index_of_commands_cuts_no_summary_short(cli):
    assert "...\n" not in cli("--help").out.partition("Commands:")[2]


def test_a_say_that_may_have_landed_offers_the_history_and_no_retry(build, cli, monkeypatch):
    build("rei")

    def fail(*_, **__):
        raise StorageFailed("the disk failed")

    monkeypatch.setattr("square.application.express", fail)
    ran = cli("--as", "rei", "express", "--no-mention", "x")
    assert (ran.code, "history" in shlex.split(ran.err.splitlines()[-1])) == (1, True)
    assert " express " not in ran.err


def test_express_brings_back_a_name_that_left_unless_it_is_refused(build, cli):
    square, rei, _ = build("rei", "aoi")
    rei.done()
    assert cli("--as", "rei", "express", "@nobody hi").code == 2
    assert square.status().active_count == 1
    assert "has joined again" in cli("--as", "rei", "express", "@aoi back").out


def test_express_waits_under_a_hold_for_its_budget(build, cli, monkeypatch):
    build("rei")
    cli("--as", "boss", "hold", " lunch ")
    monkeypatch.setenv("SQUARE_HELD_WAIT_BUDGET_MS", "20")
    ran = cli("--as", "rei", "express", "@boss hi", "--json")
    facts = json.loads(ran.out)["error"]["facts"]
    assert (ran.code, facts["holdReason"], facts["activityUnsent"]) == (1, "lunch", True)
    assert "waiting" in ran.err


@pytest.mark.parametrize(("idle", "ms"), [("1.5h", 5_400_000), ("1d", 86_400_000), ("2w", 1_209_600_000)])
def test_idle_takes_fractions_days_and_weeks(build, cli, monkeypatch, idle, ms):
    _, rei, _ = build("rei", "aoi")
    rei.express("@aoi ready?")
    waits, catch_idle = [], Application.catch_idle

    def noting(app, wanted, idle_ms, **options):
        waits.append(idle_ms)
        return catch_idle(app, wanted, idle_ms, **options)

    monkeypatch.setattr(Application, "catch_idle", noting)
    ran = cli("--as", "aoi", "catch", "--idle", idle)
    assert (ran.code, waits) == (0, [ms])
    assert "ready?" in ran.out


@pytest.mark.parametrize(("since", "ms"), [("-1.5h", 5_400_000), ("-1d", 86_400_000), ("-1w", 604_800_000)])
def test_since_takes_fractions_days_and_weeks(build, cli, clock, since, ms):
    _, rei = build("rei")
    rei.express("just too old")
    clock.set(clock.now() + 1)
    rei.express("just in time")
    clock.set(clock.now() - 1 + ms)
    assert cli("history", "--since", since, "--format", "body").out == "just in time\n"


def test_catch_pages_and_then_tells_that_the_conversation_is_over(build, cli):
    _, rei, aoi = build("rei", "aoi", cap=2)
    rei.express("@aoi one")
    rei.express("@aoi two")
    assert "nothing for you\n● @rei" in cli("--as", "aoi", "catch", "--now", "--from", "aoi").out
    assert json.loads(cli("--as", "aoi", "catch", "--idle", "1ms", "--from", "aoi", "--json").out)[
        "idleExpired"
    ]
    first = cli("--as", "aoi", "catch", "--now", "--limit", 1)
    assert ("@aoi one" in first.out, "@aoi two" in first.out, "1 more" in first.out) == (True, False, True)
    assert cli("--as", "rei", "catch", "--now").code == 1
    rei.done()
    second = follow(cli, first.out)
    assert (second.code, "@aoi two\n✓ everyone else has left" in second.out) == (0, True)
    follow(cli, second.out)
    assert aoi.history(limit=1)[0].actor == "aoi"


def test_join_shows_each_kind_of_entry_what_it_needs(build, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("SQUARE_SESSION_ID", "one")  # Only a session can take a name over.
    monkeypatch.setenv("SQUARE_HOST_LEDGER_ROOT", str(tmp_path / "ledger"))
    _, rei, _ = build("rei", "aoi")
    rei.express("@aoi just for you")
    parts = ("How this square works", "We ship today.", "@rei #1", "just for you")
    outputs = [cli("--as", "kai", "join", *flags).out for flags in ([], [], ["--kick"])]
    assert [tuple(part for part in parts if part in out) for out in outputs] == [parts[:3], (), parts[:1]]


def test_history_pages_both_ways_with_its_filters_kept(build, cli):
    _, rei, aoi = build("rei", "aoi")
    for number in range(5):
        rei.express(f"r{number}")
        aoi.express(f"a{number}")

    def pages(*words):
        found = [cli("history", "--from", "rei", "--limit", 2, *words).out]
        while found[-1].splitlines()[-1].startswith("square "):
            found.append(follow(cli, found[-1]).out)
        return [re.findall(r"^  (\w\d)$", page, re.MULTILINE) for page in found]

    assert pages() == [["r3", "r4"], ["r1", "r2"], ["r0"]]
    assert pages("--after", "act/2", "--order", "desc") == [["r2", "r1"], ["r4", "r3"]]


def test_history_cuts_long_bodies_finds_snippets_and_marks_presence(build, cli):
    _, rei, aoi = build("rei", "aoi")
    rei.express(f"@aoi {'x' * 1500} needle {'y' * 500}")
    aoi.catch()
    rei.express("needle again")
    page = cli("history").out
    assert "needle y" not in page
    assert "↳ @aoi got this far\n● @rei #2" in page
    assert "y" * 500 in follow(cli, page).out
    assert re.search(r"2 of 2 matches\n.*\n  …x+ needle y+…\n", cli("history", "--fixed", "NEEDLE").out)
    assert "1 of 2 matches" in cli("history", "--grep", "ne+dle", "--limit", 1).out


def test_history_has_the_fields_that_scripts_read(build, cli, clock):
    _, rei = build("rei")
    clock.advance(3600)
    rei.express("two\n lines", reply="act/0")
    joined, said = map(json.loads, cli("history", "--json").out.splitlines())
    assert joined | {"ts": ""} == {
        "id": "act/0",
        "index": 0,
        "kind": "join",
        "author": "rei",
        "at": clock.now() - 3_600_000,
        "ts": "",
        "body": "",
        "number": None,
        "mentions": [],
        "reach": None,
        "reply": None,
    }
    for since in ("-30m", joined["ts"], "2030-03-17T18:00Z"):
        found = cli("history", "--since", since, "--format", "id,actor,body,number,reply,colour").out
        assert found == "act/1\trei\ttwo lines\t1\tact/0\t\n"
    assert cli("history", "--since", said["ts"], "--json").out == ""


def test_status_tells_who_is_here_and_only_the_viewers_own_mail(build, cli, clock):
    square, _, gone = build("idle", "gone", throttle=9)
    gone.done()
    clock.advance(1801)
    rei, _, _ = map(square.join, ("rei", "aoi", "kai"))
    rei.express("@aoi @kai private")
    for name in ("a", "b", "c", "gone"):
        square.join(name)
    everyone, own = cli("status").out, cli("--as", "aoi", "status").out
    assert "7 here · 1 lingering · 0 done · cap unlimited · throttle 9/min" in everyone
    assert (everyone.count("1 waiting"), own.count("1 waiting")) == (2, 1)
    assert ("private" in everyone, "private" in own) == (False, True)
    assert re.search(r"1 more joined.*\n○ @b joined.*\n○ @c joined.*\n○ @gone joined again", own)
    assert json.loads(cli("status", "--json").out)["latestAct"]["body"] == "@aoi @kai private"
    listed = json.loads(cli("participants", "--limit", 2, "--json").out)
    assert ([one["name"] for one in listed["participants"]], listed["total"]) == (["a", "aoi"], 8)


def test_list_finds_squares_in_order_and_passes_over_the_rest(cli, tmp_path, monkeypatch):
    for path in ("b.square", "a/deep/c.square", "node_modules/d.square"):
        cli("--location", path, "build", stdin=f"About {path}{HOSTILE}.".encode())
    (tmp_path / "junk.square").write_text("junk")
    (tmp_path / "link.square").symlink_to("b.square")

    def paths(*words):
        return [one["path"] for one in json.loads(cli("ls", "--json", *words).out)["squares"]]

    assert (paths(), paths("--depth", 1)) == (["a/deep/c.square", "b.square"], ["b.square"])
    second = follow(cli, cli("list", "--limit", 1).out).out
    assert ("About b.square" in second, "\x1b" in second) == (True, False)
    monkeypatch.setattr("square.reading.listing.MAX_ENTRIES", 2)
    assert "stopped after" in cli("list").out


def test_doctor_names_a_changed_row_and_changes_nothing(cli, tmp_path):
    path = tmp_path / "a.square"
    with Square.build(path, "x") as square:
        square.join("rei").express("one")
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("UPDATE square_participants SET say_count = 7")
    before = path.read_bytes()
    ran = cli("--location", path, "doctor")
    assert (ran.code, path.read_bytes()) == (2, before)
    assert "square_participants, row name_key='rei': say_count is 7" in ran.out


def test_the_command_that_is_printed_after_a_mistyped_mention_reaches_whoever_was_meant(build, cli):
    square, *_ = build("rei", "kaori")
    ran = cli("--as", "rei", "express", "@kaory, see `@kaori`")
    assert "To send it to @kaori instead:" in ran.err
    _, *arguments, _, draft = shlex.split(ran.err.splitlines()[-1])
    assert cli(*arguments, stdin=Path(draft).read_bytes()).code == 0
    [said] = square.history(limit=1)
    assert (said.body, said.mentions) == ("@kaori, see `@kaori`", ("kaori",))


@pytest.mark.parametrize("body", ["@zzzzzz hello", "@kaory, see `@kaory`", "@kaory and @zzzzzz"])
def test_a_body_that_was_refused_is_not_offered_again_as_it_is(build, cli, body):
    build("rei", "kaori")
    hint = cli("--as", "rei", "express", body).err.splitlines()[-1]
    assert hint.startswith("To send it, mend the draft, and then run: square ")
    _, *arguments, _, draft = shlex.split(hint.partition("run: ")[2])
    assert Path(draft).read_text() == body
    assert cli(*arguments, stdin=b"@kaori hello").code == 0
