"""The `journal` command, and through it the operations."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import apsw
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from flowkit import Engine, Node, action, flow, wait_for
from journal import Journal, JournalError, ManualClock
from journal.transfer import export_log, import_log
from journal_tools.cli import main
from square import Square
from tests.support.running import parked
from tests.support.terminals import terminal
from tools.harness.bank import BALANCES, Noted, balances, deposit, envelopes, positions, tamper
from tools.harness.processes import command, python, started

BANK = "--projections tools.harness.bank"
READERS = ["events", "doctor", "stats", "export", "prune --before 1d --dry-run", "ui --read-only"]
COPIERS = [f"{name} --into new" for name in ("replay", "backup", "export", "salvage")]
WRITERS = ["rebuild", "compact", "prune --before 1d --archive new", "ui"]


@action
def double(number: int) -> int:
    return 2 * number


@flow
def waits() -> Node[int]:
    return double(wait_for("go", int).output)


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def run(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def fill(location):
    """Commit positions 1, 2 to 3, 4 and 5 at seconds 10, 30, 20 and 40, and prune the first at 6."""
    clock = ManualClock(10_000)
    with Journal(location, projections=[BALANCES], clock=clock) as journal:
        deposit(journal, "old", 1)
        clock.set(30_000)
        deposit(journal, "a", 2, 3)
        clock.set(20_000)
        deposit(journal, "b", 4)
        clock.set(40_000)
        with journal.write() as tx:
            tx.append("\x1b[2J\n", Noted("é\x9b\u2028"))
            tx.prune(["account/old"])
        export_log(journal, lines := io.BytesIO())
        return envelopes(journal), lines.getvalue()


LOG, EXPORT = fill(":memory:")


@pytest.fixture(autouse=True)
def bank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    fill("bank")


def test_events_are_filtered_and_safe_for_a_terminal():
    assert [line.isprintable() for line in run("events bank").splitlines()] == [True] * 5
    assert json.loads(run("events bank --prefix account/ --after 3 --json"))["data"]["cents"] == 4


def test_follow_prints_events_as_they_commit(open_journal):
    with started(Path(sys.executable).with_name("journal"), "events", "bank", "-f", "--after=5") as follower:
        assert "journal.pruned" in follower.stdout.readline()
        deposit(open_journal("bank"), "new", 1)
        assert "account/new@1" in follower.stdout.readline()


def test_doctor_and_rebuild():
    assert "unchecked: projection balances" in run("doctor bank")
    tamper("bank", "UPDATE balances SET cents = 0 WHERE account = 'a'")
    assert "table balances, row account='a'" in run(f"doctor bank {BANK}", 1)
    assert "no backup was made" in run(f"backup bank --into new {BANK}", 1)
    assert "--projections" in run("rebuild bank", 2)
    Path("projections.py").write_text("from tools.harness.bank import BALANCES")
    run("rebuild bank --projections projections.py")
    assert "is clean" in run(f"doctor bank {BANK}")


def test_the_lists_of_commands_below_are_whole():
    assert {line.split()[0] for line in READERS + COPIERS + WRITERS} | {"import"} == set(main.commands)


@pytest.mark.parametrize("command", READERS + COPIERS + WRITERS)
def test_a_bad_file_gets_one_line_and_is_left_as_it_was(command):
    whole = Path("bank").read_bytes()
    Path("notes").write_text("hello")
    Path("empty").touch()
    Path("folder").mkdir()
    with closing(apsw.Connection("foreign")) as theirs:
        theirs.execute("CREATE TABLE theirs (a)")
    for name, data in {"newer": whole, "locked": whole, "cut": whole[: len(whole) // 2]}.items():
        Path(name).write_bytes(data)
    tamper("newer", "PRAGMA user_version = 99")
    Path("locked").chmod(0o400)
    causes = {
        "absent": "does not exist",
        "notes": "not a journal",
        "empty": "is empty",
        "folder": "is not a file",
        "foreign": "another program's file",
        "newer": "format 99",
        **({"locked": "read-only"} if command in WRITERS else {}),
        **({} if command.startswith("salvage") else {"cut": "truncated"}),
    }
    before = files()
    for name, cause in causes.items():
        [line] = run(f"{command} {name}", 1 if name == "cut" else 2).splitlines()
        assert line.startswith(f"Error: {name} ")
        assert cause in line
        assert files() == before


@pytest.mark.parametrize("mode", [0o600, 0o400])
def test_a_command_that_reads_makes_no_file(mode):
    shutil.rmtree("bank-locks")
    Path("bank").chmod(mode)
    before = files()
    for line in READERS + COPIERS:
        if not line.startswith("ui"):
            run(f"{line} bank")
            if line in COPIERS:
                Path("new").unlink()
            assert files() == before, line


@pytest.mark.parametrize("line", ["events bank --after %", "% bank", "stats bank %", "import % --into new"])
def test_a_password_in_the_wrong_place_is_not_repeated(line):
    assert "hunter2" not in run(line.replace("%", "postgresql://me:hunter2@/db"), 2)


def test_long_work_shows_bars_on_a_terminal_and_nowhere_else():
    source = """
        from journal.cli import progress_bars
        from journal_tools import cli
        progress_bars._QUIET_SECONDS = 0
        cli.main(["doctor", "bank", "--json", "--projections", "tools.harness.bank"])
    """
    with terminal() as screen, python(source, stderr=screen.device) as doctor:
        seen = screen.rest()
        assert json.loads(doctor.stdout.read())["problems"] == []
    for stage in ("checking the log", "checking balances"):
        assert re.search(rf"{stage}  \[#+\] +100%", seen)
    assert seen.rstrip().endswith("\x1b[?25h"), "the cursor is shown again"
    with python(source, stderr=subprocess.PIPE) as doctor:
        assert doctor.communicate()[1] == ""


def test_an_export_is_not_poured_onto_a_terminal():
    with terminal() as screen:
        refused = command("journal", "export", "bank", capture_output=False, stdout=screen.device)
        assert (refused.returncode, screen.rest()) == (2, "")


def test_salvage_trusts_gaps_only_when_told_to(open_journal):
    tamper("bank", "UPDATE events SET data = '{}' WHERE type = 'journal.pruned'")
    assert "the event at position 1 is missing" in run("salvage bank --into wary")
    assert balances(open_journal("wary", projections=[BALANCES])) == {}
    with Journal("bank", projections=[BALANCES]) as journal:
        deposit(journal, "late", 1)
    assert "left behind, though intact: 1 of bank.deposited" in run(
        f"salvage bank --into new --trust-gaps {BANK}"
    )
    assert balances(open_journal("new")) == {"a": 5, "b": 4}
    run(f"doctor new {BANK}")


def test_a_copy_of_the_past_works_for_every_command(monkeypatch):
    clock = ManualClock(86_400_000)
    with Engine("app", clock=clock) as engine, Square.build(engine.journal, "Deploys.") as square:
        square.join("rei").express("before", no_mention=True)
        engine.run(double(1), id="ended")
        waiting = parked(engine.start(waits(), id="waiting"))
        clock.advance(3600)
        square.participant("rei").express("after", no_mention=True)
        engine.signal("waiting", "go", 1)
        assert waiting.result() == 2

    in_tokyo = {"env": {**os.environ, "TZ": "JST-9"}}
    assert command(
        "journal", "replay", "app", "--into", "past", "--to", "1970-01-02 09:30", **in_tokyo
    ).stdout
    for line in (*READERS, *COPIERS, *WRITERS, "doctor"):
        if not line.startswith("ui"):
            run(f"{line} past")
            Path("new").unlink(missing_ok=True)
    said = command("square", "--location", "past", "history").stdout
    assert ("before" in said, "after" in said) == (True, False)
    assert command("flowkit", "-j", "past", "signal", "waiting", "go", "21").returncode == 0
    with Engine("past", flows=[waits]) as engine:
        assert engine.handle("waiting").result() == 42
    assert "neither a position nor a time" in run("replay app --into new --to yesterday", 2)
    assert "there is no position 9999" in run("replay app --into new --to 9999", 2)


@pytest.mark.parametrize(
    ("to", "expected"),
    [("2", {"a": 5}), ("1970-01-01T00:00:25Z", {}), ("1970-01-01T00:00:30Z", {"a": 5, "b": 4})],
)
def test_replay_stops_at_a_whole_commit(to, expected, open_journal):
    run(f"replay bank --into past --to {to} {BANK}")
    run(f"doctor past {BANK}")
    assert balances(open_journal("past")) == expected
    assert "already exists" in run("replay bank --into past", 2)


@pytest.mark.parametrize(
    ("sql", "kept"),
    [
        ("UPDATE events SET at = 1 WHERE position = 4", [2, 3, 4]),
        ("UPDATE events SET txn = 3 WHERE position = 3", []),
        ("DELETE FROM events WHERE position = 3", []),
    ],
)
def test_a_damaged_log_is_not_replayed_and_salvage_keeps_whole_commits(sql, kept, open_journal):
    tamper("bank", sql)
    run("replay bank --into new", 1)
    assert {path.name for path in Path().iterdir()} == {"bank", "bank-locks"}
    assert "lost positions" in run("salvage bank --into new")
    assert positions(open_journal("new")) == kept
    run("doctor new")


def test_salvage_reads_a_truncated_file(open_journal):
    with Journal("bank") as journal:
        for _ in range(40):
            deposit(journal, "c", *range(20))
    Path("bank").write_bytes(Path("bank").read_bytes()[:-20_000])
    assert "truncated" in run("doctor bank", 1)
    run(f"salvage bank --into new {BANK}")
    assert balances(open_journal("new"))["c"] in range(190 * 10, 190 * 40, 190)


def test_a_backup_under_a_writer_is_consistent_and_private():
    source = """
        from tools.harness.bank import *
        from journal import Journal
        journal = Journal("bank", projections=[BALANCES])
        while True:
            print(deposit(journal, "c", 1, -1))
    """
    with python(source) as writer:
        writer.stdout.readline()
        run("backup bank --into copy")
    assert "balances" in run(f"doctor copy {BANK}").splitlines()[-1]
    assert Path("copy").stat().st_mode & 0o777 == 0o600


def test_stats_and_compact():
    stats = json.loads(run("stats bank --json"))
    assert (stats["events"], {row["name"]: row["count"] for row in stats["tables"]}["balances"]) == (5, 2)
    assert "bank.deposited" in run("stats bank")
    assert "compacted" in run("compact bank")


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: "\n".join(json.dumps(json.loads(line)) for line in data.splitlines()).encode(),
    ],
)
def test_export_and_import_lose_nothing(save, open_journal):
    run("export bank --into lines")
    Path("lines").write_bytes(save(Path("lines").read_bytes()))
    run("import lines --into new")
    assert envelopes(open_journal("new")) == LOG


@pytest.mark.parametrize(
    ("old", "new"), [(b'"cents":3', b'"cents":9'), (b":3}", b":"), (b":3}", b':"\xff"}')]
)
def test_a_bad_line_is_named_and_nothing_is_imported(old, new):
    Path("lines").write_bytes(EXPORT.replace(old, new))
    assert "line 3:" in run("import lines --into new", 1)
    assert not Path("new").exists()


@given(st.integers(0, len(EXPORT)), st.integers(0, 400), st.binary(max_size=4))
def test_a_mangled_export_is_imported_whole_or_not_at_all(start, length, noise):
    with Journal(":memory:") as target:
        with suppress(JournalError):
            import_log(io.BytesIO(EXPORT[:start] + noise + EXPORT[start + length :]), target)
        assert envelopes(target) in ([], LOG)


@pytest.mark.parametrize("line", ["--bad doctor", "doctr app", "doctor"])
def test_a_line_that_cannot_be_parsed_gets_one_line_that_leads_to_the_help(line):
    [error] = run(line, 2).splitlines()
    assert error.endswith("--help`)")
