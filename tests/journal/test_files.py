"""Whatever else happens to a journal's files, a commit that returned is kept, or the call raised."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from unittest import mock

import apsw
import pytest

from flowkit import Engine, action
from journal import Journal, Lease, LockTimeout
from journal.errors import Displaced, Unavailable
from journal.stores.sqlite.opening import open_sqlite
from projections import backup, verify
from square import Square
from tools.harness.bank import BALANCES, Noted, balances, deposit, positions
from tools.harness.processes import PATIENCE, command, eventually, output_of, python, started

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that survive a close")

VISIT = "import sys, journal; journal.Journal(sys.argv[1]).close()"
CHURN = """
    import sys, journal
    from tools.harness.bank import BALANCES, Noted, deposit
    with journal.Journal(sys.argv[1], projections=[BALANCES]) as opened:
        for _ in range(12):
            deposit(opened, "a", 1)
            with opened.write() as tx:
                tx.append("notes", Noted("x" * 1_000_000))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.journal"


def read_every_file(path):
    for file in path.parent.iterdir():
        with suppress(IsADirectoryError, FileNotFoundError):
            file.read_bytes()


def zip_the_folder(path):
    shutil.make_archive(f"{path.parent}-archive", "zip", path.parent)


def query_with_sqlite3(path, options=""):
    with closing(sqlite3.connect(f"{path.as_uri()}{options}", uri=True)) as connection:
        connection.execute("SELECT count(*) FROM events").fetchall()


def query_read_only(path):
    query_with_sqlite3(path, "?mode=ro")


def open_and_close_again(path):
    Journal(path).close()


def count_events(path):
    with Journal(path) as journal:
        assert verify(journal).clean
        return len(positions(journal))


@linux_only
@pytest.mark.parametrize(
    "meddle", [read_every_file, zip_the_folder, query_with_sqlite3, query_read_only, open_and_close_again]
)
@pytest.mark.slow
def test_commits_survive_a_kill_whatever_the_process_has_read(path, meddle):
    source = f"""
        import os, pathlib, subprocess, sys, journal
        from tools.harness.bank import deposit
        from {__name__} import VISIT, {meddle.__name__} as meddle
        opened = journal.Journal(path := pathlib.Path(sys.argv[1]))
        for _ in range(2):
            deposit(opened, "a", 1)
            meddle(path)
            subprocess.run([sys.executable, "-c", VISIT, path], check=True)
        deposit(opened, "a", 1)
        os._exit(0)
    """
    output_of(source, path)
    assert count_events(path) == 3


@linux_only
@pytest.mark.parametrize("log_is_empty", [False, True])
def test_a_snapshot_holds_after_its_process_has_read_the_files(path, open_journal, log_is_empty):
    journal = open_journal(path, projections=[BALANCES])
    deposit(journal, "a", 1)
    if log_is_empty:
        journal.close()
        journal = open_journal(path, projections=[BALANCES])
    else:
        with journal.write() as tx:  # Fills the cache, so that the balances must be read from the files.
            tx.append("notes", Noted("x" * 3_000_000))
    with journal.read() as tx:
        read_every_file(path)
        output_of(CHURN, path)
        assert tx.execute("SELECT cents FROM balances") == [(1,)]
    assert balances(journal) == {"a": 13}


@linux_only
def test_a_writer_stays_alone_without_its_folder_and_after_reading_the_files(path, open_journal):
    source = """
        import sys, journal
        from tools.harness.bank import deposit
        try:
            deposit(journal.Journal(sys.argv[1], timeout=0.05), "b", 1)
        except journal.LockTimeout:
            print("kept out")
    """
    with open_journal(path).write():
        shutil.rmtree(f"{path}-locks")
        read_every_file(path)
        assert output_of(source, path) == "kept out"


def test_two_journals_of_one_process_take_turns_without_their_folder(path, open_journal):
    first, second = open_journal(path), open_journal(path, timeout=0.01)
    with ThreadPoolExecutor(1) as pool, first.write():
        shutil.rmtree(f"{path}-locks")
        assert isinstance(pool.submit(deposit, second, "a", 1).exception(), LockTimeout)
    assert deposit(second, "a", 1) == 1


def test_a_journal_that_nobody_closes_is_still_folded_into_one_file(path):
    output_of(
        "import sys, journal, tools.harness.bank as b; b.deposit(j := journal.Journal(sys.argv[1]), 'a', 1)",
        path,
    )
    assert not Path(f"{path}-wal").exists()
    assert count_events(path) == 1


@pytest.mark.slow
def test_threads_and_processes_that_come_and_go_lose_nothing(path):
    source = f"""
        import concurrent.futures, pathlib, sys, journal
        from tools.harness.bank import deposit
        from {__name__} import read_every_file

        def visit(number):
            with journal.Journal(path := pathlib.Path(sys.argv[1])) as opened:
                deposit(opened, "a", 1)
            if sys.platform == "linux":
                read_every_file(path)

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(visit, range(100)))
    """
    Journal(path).close()
    with python(source, path) as one, python(source, path) as other:
        assert (one.wait(PATIENCE), other.wait(PATIENCE)) == (0, 0)
    assert count_events(path) == 200


def test_the_log_stays_short_while_others_read(path, open_journal):
    journal, reader = open_journal(path), open_journal(path)
    for _ in range(40):
        with reader.read(), journal.write() as tx:
            tx.append("notes", Noted("x" * 300_000))
        deposit(journal, "a", 1)
    assert Path(f"{path}-wal").stat().st_size < 6 << 20


def delete(file):
    file.unlink()


def move(file):
    file.rename(file.with_name("moved"))


def replace(file):
    shutil.copy(file, file.with_name("copy"))
    file.with_name("copy").replace(file)


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("side", ["", "-wal", "-shm"])
@pytest.mark.parametrize("displace", [delete, move, replace])
def test_no_commit_is_acknowledged_into_a_displaced_file(path, open_journal, displace, side, during):
    journal = open_journal(path)
    deposit(journal, "a", 1, 2)

    def commit():
        if not during:
            displace(Path(f"{path}{side}"))
        with journal.write() as tx:
            tx.append("notes", Noted())
            if during:
                displace(Path(f"{path}{side}"))

    with pytest.raises(Displaced, match=f"app.journal{side} was deleted, moved or replaced"):
        commit()
    with pytest.raises(Displaced):
        deposit(journal, "a", 3)
    if side or displace is replace:
        assert count_events(path) == 2
    elif displace is move:
        assert count_events(path.with_name("moved")) == 2


@pytest.mark.parametrize("displace", [delete, move, replace])
def test_a_displaced_log_is_noticed_without_proc(path, open_journal, displace, monkeypatch):
    journal = open_journal(path)
    monkeypatch.setattr(os, "readlink", mock.Mock(side_effect=FileNotFoundError))
    deposit(journal, "a", 1)
    displace(Path(f"{path}-wal"))
    with pytest.raises(Displaced, match="-wal was deleted, moved or replaced"):
        deposit(journal, "a", 2)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is no other way to check its name")
def test_no_commit_asks_for_the_times_of_the_log(path, open_journal, monkeypatch):
    journal = open_journal(path)
    monkeypatch.setattr(os, "stat", stat := mock.Mock(wraps=os.stat))
    for _ in range(40):
        deposit(journal, "a", 1)
    asked = {str(call.args[0]) for call in stat.call_args_list}
    assert str(path) in asked
    assert f"{path}-wal" not in asked


def test_a_moved_folder_takes_every_commit_along(tmp_path):
    (tmp_path / "old").mkdir()
    with Journal(tmp_path / "old/app.journal") as journal:
        deposit(journal, "a", 1)
        (tmp_path / "old").rename(tmp_path / "new")
        with pytest.raises(Displaced):
            deposit(journal, "a", 1)
    assert count_events(tmp_path / "new/app.journal") == 1


def test_closing_saves_a_deleted_log(path):
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        Path(f"{path}-wal").unlink()
    assert count_events(path) == 1


def test_a_backup_moved_into_place_does_not_inherit_the_log(path, tmp_path):
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        deposit(journal, "a", *range(500))
        (tmp_path / "backup").replace(path)
    assert count_events(path) == 1


def test_a_backup_copied_over_an_open_journal_is_noticed_and_kept(path, tmp_path):
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        deposit(journal, "a", 1)
        shutil.copyfile(tmp_path / "backup", path)
        with pytest.raises(Displaced, match=r"app\.journal was overwritten"):
            deposit(journal, "a", 1)
    assert path.read_bytes() == (tmp_path / "backup").read_bytes()


def test_a_backup_copied_over_during_a_commit_is_noticed_and_kept(path, tmp_path, monkeypatch):
    to_copy = []

    def on_commit():
        if to_copy:
            shutil.copyfile(to_copy.pop(), path)
        return False

    monkeypatch.setattr(apsw, "connection_hooks", [lambda connection: connection.set_commit_hook(on_commit)])
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        to_copy.append(tmp_path / "backup")
        with pytest.raises(Displaced, match=r"app\.journal was overwritten"):
            deposit(journal, "a", 1)
    assert path.read_bytes() == (tmp_path / "backup").read_bytes()


@pytest.mark.parametrize("opens_late", [False, True])
@pytest.mark.parametrize("commits", [False, True])
def test_a_process_that_has_slept_through_checkpoints_notices_a_backup(path, tmp_path, opens_late, commits):
    source = f"""
        import sys, journal
        from tools.harness.bank import deposit
        print("started")
        {"input()" if opens_late else ""}
        with journal.Journal(sys.argv[1]) as opened:
            print("open"); input()
            try:
                {"deposit(opened, 'b', 1)" if commits else "pass"}
            except journal.errors.Displaced as error:
                print(error)
    """
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        with python(source, path) as sleeper:
            assert sleeper.stdout.readline() == "started\n"
            assert opens_late or sleeper.stdout.readline() == "open\n"
            output_of(CHURN, path)
            deposit(journal, "a", 1)
            deposit(journal, "a", 1)
            if opens_late:
                shutil.copyfile(tmp_path / "backup", path)
                print(file=sleeper.stdin, flush=True)
                assert sleeper.stdout.readline() == "open\n"
            else:
                journal.close()
                shutil.copyfile(tmp_path / "backup", path)
            said = sleeper.communicate("\n", timeout=PATIENCE)[0]
    assert ("app.journal was overwritten" in said) == commits
    assert path.read_bytes() == (tmp_path / "backup").read_bytes()
    assert count_events(path) == 1


def test_a_backup_copied_over_after_another_programs_checkpoint_is_noticed(path, tmp_path):
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        deposit(journal, "a", 1)
        output_of("import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('PRAGMA wal_checkpoint')", path)
        shutil.copyfile(tmp_path / "backup", path)
        with pytest.raises(Displaced, match=r"app\.journal was overwritten"):
            deposit(journal, "a", 1)
    assert count_events(path) == 1


def test_a_backup_copied_over_while_a_checkpoint_syncs_is_noticed(path, tmp_path):
    to_copy, real = [], apsw.vfs_names()[0]

    class Database(apsw.VFSFile):
        def xSync(self, flags):
            if to_copy:
                shutil.copyfile(to_copy.pop(), path)

    class Disk(apsw.VFS):
        def xOpen(self, name, flags):
            return (Database if flags[0] & apsw.SQLITE_OPEN_MAIN_DB else apsw.VFSFile)(real, name, flags)

    with closing(Journal(path)) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
    disk = Disk("overwriting", real)
    with Journal(open_sqlite(str(path), vfs="overwriting")) as journal:
        to_copy.append(tmp_path / "backup")
        with pytest.raises(Displaced, match=r"app\.journal was overwritten"), journal.write() as tx:
            tx.append("notes", Noted("x" * 5_000_000))
    disk.unregister()
    assert count_events(path) == 1


def test_a_scrub_that_waits_for_a_reader_spares_a_backup(path, tmp_path, monkeypatch):
    monkeypatch.setattr("journal.stores.sqlite.wal._CHECKPOINT_TIMEOUT_MS", 1)
    with Journal(path) as journal, ExitStack() as reading:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        deposit(journal, "a", 1)
        reading.enter_context(journal.read())

        def instead_of_a_pause(seconds):
            reading.close()
            shutil.copyfile(tmp_path / "backup", path)

        monkeypatch.setattr("time.sleep", instead_of_a_pause)
        with pytest.raises(Displaced, match=r"app\.journal was overwritten"):
            journal.scrub()
    assert path.read_bytes() == (tmp_path / "backup").read_bytes()


def test_compacting_spares_a_backup_that_was_copied_over(path, tmp_path):
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        deposit(journal, "a", 1)
        shutil.copyfile(tmp_path / "backup", path)
        with pytest.raises(Displaced, match=r"app\.journal was overwritten"):
            journal.compact()
    assert path.read_bytes() == (tmp_path / "backup").read_bytes()


@pytest.mark.parametrize("side", ["", "-wal", "-shm"])
def test_compacting_notices_a_deleted_file(path, open_journal, side):
    deposit(journal := open_journal(path), "a", 1)
    Path(f"{path}{side}").unlink()
    with pytest.raises(Displaced, match="was deleted"):
        journal.compact()


def test_a_backup_copied_over_an_idle_journal_opens_as_it_is(path, tmp_path):
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        backup(journal, tmp_path / "backup")
        deposit(journal, "a", *range(500))
        shutil.copyfile(tmp_path / "backup", path)
    assert count_events(path) == 1


@pytest.mark.parametrize("pops_while_open", [False, True])
def test_a_journal_that_git_stashes_and_brings_back_keeps_its_commits(path, tmp_path, pops_while_open):
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "--message=Start")
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        git(tmp_path, "stash", "--include-untracked")
        if pops_while_open:
            git(tmp_path, "stash", "pop")
    if not pops_while_open:
        git(tmp_path, "stash", "pop")
    assert count_events(path) == 1


def test_a_step_that_opens_whatever_it_finds_gets_past_the_fifos(path, monkeypatch):
    @action
    def read_all() -> int:
        found = [Path(folder, name) for folder, _, names in os.walk(path.parent) for name in names]
        fifos = [file for file in found if file.is_fifo()]
        for file in found:
            with suppress(FileNotFoundError):
                file.read_bytes()
        return len(fifos)

    output_of("import os, sys, journal; kept = journal.Journal(sys.argv[1]).watch('left'); os._exit(0)", path)
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 0.05)
    with Engine(path) as engine:
        eventually(lambda: engine.start(read_all()).result(PATIENCE))
    assert not any(file.is_fifo() for file in path.parent.rglob("*"))


def test_an_emptied_log_takes_no_commit(path, open_journal):
    deposit(journal := open_journal(path), "a", 1)
    os.truncate(f"{path}-wal", 0)
    with pytest.raises(Displaced, match="-wal was overwritten"):
        deposit(journal, "a", 1)


def test_touching_the_files_is_no_change(path, open_journal):
    deposit(journal := open_journal(path), "a", 1)
    for side in ("", "-wal", "-shm"):
        os.utime(f"{path}{side}", (0, 0))
    assert deposit(journal, "a", 1) == 2


@pytest.mark.parametrize("notes", [3, 9])
def test_a_checkpoint_that_a_reader_cuts_short_is_no_overwrite(path, notes):
    with Journal(path, durability="normal") as journal:
        for _ in range(notes):
            with journal.write() as tx:
                tx.append("notes", Noted("x" * 1500))
        for _ in range(2):  # These add no page, so the checkpoint copies the header with the new length.
            deposit(journal, "a", 1)
        with journal.read():
            deposit(journal, "a", 1)  # The checkpoint must now skip the database's last page.
            for beat in range(1100):
                with journal.write() as tx:
                    tx.leases("worker").put(Lease("one", "me", beat, beat))
    assert count_events(path) == notes + 3


@linux_only
@pytest.mark.parametrize("sides", [["-wal"], ["-shm"], ["-wal", "-shm"]])
def test_nobody_starts_a_second_log_while_the_first_is_open(path, sides):
    source = """
        import sys, journal, tools.harness.bank
        with journal.Journal(sys.argv[1]) as opened:
            print(tools.harness.bank.deposit(opened, "a", 1)); input()
    """
    with python(source, path) as holder:
        assert holder.stdout.readline() == "1\n"
        for side in sides:
            Path(f"{path}{side}").unlink()
        with pytest.raises(Displaced, match="close it there first"):
            Journal(path)
        holder.communicate("\n", timeout=PATIENCE)
    assert count_events(path) == 1


def test_a_follower_of_a_deleted_journal_hears_of_it(path, open_journal, monkeypatch):
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 0.02)
    following = open_journal(path).follow()
    path.unlink()
    with pytest.raises(Displaced):
        next(following)


def test_a_run_whose_journal_vanishes_says_so_and_does_no_more(path):
    @action
    def tidy() -> None:
        for file in path.parent.glob("app.journal*"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()

    with Engine(path) as engine:
        with pytest.raises(Displaced):
            engine.run(tidy())
        with pytest.raises(Displaced):
            engine.start(tidy())


@pytest.mark.parametrize("mode", ["create", "read"])
def test_a_second_hard_link_is_refused(path, mode):
    Journal(path).close()
    path.with_name("other").hardlink_to(path)
    with pytest.raises(Unavailable, match="another hard link"):
        Journal(path.with_name("other"), mode=mode)
    path.with_name("other").unlink()
    assert count_events(path) == 0


if shutil.which("unshare") and subprocess.run(["unshare", "-rm", "true"], check=False).returncode == 0:

    def test_a_mount_of_the_file_alone_is_refused_and_one_of_its_folder_is_not(tmp_path):
        for name in ("host", "alone", "whole"):
            (tmp_path / name).mkdir()
        Journal(tmp_path / "host/a b").close()
        script = """
            touch 'alone/a b' && mount --bind 'host/a b' 'alone/a b' && mount --bind host whole &&
            "$0" doctor 'whole/a b' && ! "$0" doctor 'alone/a b' 2>&1
        """
        program = Path(sys.executable).with_name("journal")
        with started("unshare", "-rm", "sh", "-c", script, program, cwd=tmp_path) as process:
            assert "mount its folder instead" in process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 0


@pytest.mark.parametrize("notes", [0, 9])
def test_a_copy_without_its_log_is_not_called_clean(path, tmp_path, open_journal, notes):
    journal = open_journal(path)
    for _ in range(notes):  # Enough for some checkpoints.
        with journal.write() as tx:
            tx.append("notes", Noted("x" * 1_000_000))
    deposit(journal, "a", 1)
    shutil.copy(path, tmp_path / "alone")
    for side in ("", "-wal"):
        shutil.copy(f"{path}{side}", f"{tmp_path}/both{side}")

    for _ in range(2):
        doctor = command("journal", "doctor", tmp_path / "alone")
        assert (doctor.returncode, "without its -wal file" in doctor.stdout) == (1, True)
    assert not verify(open_journal(tmp_path / "alone", projections=[BALANCES])).clean
    assert command("journal", "doctor", path).returncode == 0
    assert count_events(tmp_path / "both") == notes + 1
    journal.close()
    assert count_events(shutil.copy(path, tmp_path / "closed")) == notes + 1


def test_a_log_that_another_program_folds_in_leaves_a_clean_file(path):
    source = """
        import os, sys, journal, tools.harness.bank
        tools.harness.bank.deposit(opened := journal.Journal(sys.argv[1]), "a", 1)
        os._exit(0)
    """
    output_of(source, path)
    query_with_sqlite3(path)
    assert not Path(f"{path}-wal").exists()
    assert count_events(path) == 1


@pytest.fixture
def reader_who_may_not_write(path, open_journal):
    with Journal(path, projections=[BALANCES]) as journal:
        deposit(journal, "a", 1)
    path.chmod(0o400)
    reader = open_journal(path, mode="read", projections=[BALANCES])
    path.chmod(0o600)
    return reader


@linux_only
def test_a_reader_who_may_not_write_keeps_its_snapshot(path, reader_who_may_not_write):
    with reader_who_may_not_write.read() as tx:
        output_of(CHURN, path)
        assert tx.execute("SELECT cents FROM balances") == [(1,)]
    assert balances(reader_who_may_not_write) == {"a": 13}
    assert count_events(path) == 25
    assert not Path(f"{path}-wal").exists()


def test_such_a_reader_raises_if_another_program_changes_the_file(path, reader_who_may_not_write):
    with reader_who_may_not_write.read() as tx:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.executescript("CREATE TABLE theirs (x); PRAGMA wal_checkpoint")
        with pytest.raises(Unavailable, match="during this read"):
            tx.execute("SELECT cents FROM balances")


if os.geteuid() == 0:  # Nobody else can act as another user.

    def test_another_user_reads_whole_snapshots_while_writers_come_and_go():
        source = """
            import os, sys, journal
            from tools.harness.bank import BALANCES, balances, positions
            with journal.Journal(sys.argv[1], mode="read", projections=[BALANCES]) as opened:
                positions(opened)
            os.setuid(65534)
            with journal.Journal(sys.argv[1], mode="read", projections=[BALANCES]) as opened:
                print("reading")
                while balances(opened) != {"a": 200}:
                    with opened.read() as tx:
                        assert tx.execute("SELECT cents FROM balances") == [(tx.position,)]
        """
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            Path(folder).chmod(0o755)
            path = Path(folder, "app.journal")

            def visit():
                with Journal(path, projections=[BALANCES]) as journal:
                    deposit(journal, "a", 1)

            visit()
            path.chmod(0o644)
            with python(source, path) as reader:
                assert reader.stdout.readline() == "reading\n"
                for _ in range(199):
                    visit()
                assert reader.wait(PATIENCE) == 0


def git(folder, *arguments):
    options = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.run(
        ["git", *options, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("name", ["app.journal", "sub/[state] #1"])
@pytest.mark.parametrize("linked", [False, True])
def test_side_files_keep_themselves_out_of_git(tmp_path, open_journal, name, linked):
    git(tmp_path, "init", "main")
    git(root := tmp_path / "main", "commit", "--allow-empty", "--message=Start")
    if linked:
        git(root, "worktree", "add", root := tmp_path / "linked")
    (root / "sub").mkdir()
    deposit(journal := open_journal(root / name), "a", 1)
    excluded = (tmp_path / "main/.git/info/exclude").read_text()
    open_journal(root / name)
    assert git(root, "ls-files", "--others", "--exclude-standard", "-z") == f"{name}\0"
    assert (tmp_path / "main/.git/info/exclude").read_text() == excluded
    assert deposit(journal, "a", 1) == 2


@pytest.mark.parametrize("pointer", [b"", bytes(64), b"gitdir: .\n", None])
def test_a_dot_git_that_is_no_repository_is_left_alone(path, tmp_path, open_journal, pointer):
    if pointer is None:
        (tmp_path / ".git").mkdir()
    else:
        (tmp_path / ".git").write_bytes(pointer)
    assert deposit(open_journal(path), "a", 1) == 1
    assert list(tmp_path.rglob("info")) == []


def test_drafts_keep_themselves_out_of_git_and_spare_a_folder_of_that_name(tmp_path):
    git(tmp_path, "init")
    (tmp_path / "drafts").mkdir()
    (tmp_path / "drafts/essay.md").write_text("mine")
    Square.build(tmp_path / "team.square", "Ours.").close()
    command("square", "--location", "team.square", "--as", "nobody", "express", "hello", cwd=tmp_path)
    assert len(list(tmp_path.glob("drafts/*.md"))) == 2
    assert git(tmp_path, "ls-files", "--others", "--exclude-standard").split() == [
        "drafts/essay.md",
        "team.square",
    ]
