"""The `journal` command, and through it the operations."""

import io
import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from journal import Journal, JournalError, ManualClock
from journal.transfer import export_log, import_log
from journal_tools.cli import main
from tests.bank import BALANCES, Noted, balances, deposit, envelopes, positions, tamper
from tests.processes import python, started

BANK = "--projections tests.bank"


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
    Path("projections.py").write_text("from tests.bank import BALANCES")
    run("rebuild bank --projections projections.py")
    assert "is clean" in run(f"doctor bank {BANK}")


@pytest.mark.parametrize("command", ["events", "doctor", "rebuild", "stats", "export", "salvage --into new"])
def test_a_missing_or_foreign_file_gets_one_line(command):
    Path("notes").write_text("hello")
    for name in ("absent", "notes"):
        assert run(f"{command} {name}", 2).count("\n") == 1
    assert {path.name for path in Path().iterdir()} == {"bank", "bank-locks", "notes"}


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
        from tests.bank import *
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
