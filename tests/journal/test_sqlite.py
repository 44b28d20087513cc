"""What only a journal in a SQLite file does."""

import fcntl
import json
import shutil
import sqlite3
import stat
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from journal import Journal, JournalError, LockTimeout, ManualClock
from journal.errors import Damaged, Foreign, Missing, ReadOnly, TooNew
from tools.harness.bank import Noted, deposit, positions, tamper
from tools.harness.processes import eventually, output_of, python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a b?#%é.journal"


@pytest.fixture
def filled(path):
    with Journal(path) as journal:
        deposit(journal, "a", *range(500))
    shutil.rmtree(f"{path}-locks")
    return path


def contents(folder):
    return {entry.name: entry.is_file() and entry.read_bytes() for entry in folder.iterdir()}


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def other_database(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE theirs (x)")


@pytest.mark.parametrize("mode", ["create", "write", "read"])
@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda path: path.write_text("some notes\n" * 50), Foreign, "not a journal"),
        (lambda path: path.write_text("x"), Foreign, "not a journal"),
        (other_database, Foreign, "another program's file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4096]), Damaged, "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), Damaged, "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), Damaged, "truncated"),
        (lambda path: tamper(path, "PRAGMA user_version = 3"), TooNew, "format 3"),
        (lambda path: tamper(path, "DELETE FROM journal_head"), Damaged, "head row"),
        (lambda path: tamper(path, "DROP TABLE journal_head"), Damaged, "head row"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_left_untouched(filled, spoil, error, cause, mode):
    spoil(filled)
    before = contents(filled.parent)
    with pytest.raises(error, match=cause):
        Journal(filled, mode=mode)
    assert contents(filled.parent) == before


@pytest.mark.parametrize("mode", ["write", "read"])
def test_only_create_makes_a_file(path, mode):
    with pytest.raises(Missing, match="does not exist"):
        Journal(path, mode=mode)
    assert contents(path.parent) == {}
    path.touch()
    with pytest.raises(Foreign, match="is empty"):
        Journal(path, mode=mode)


def test_a_folder_and_a_missing_folder_are_named(tmp_path):
    with pytest.raises(Foreign, match="not a file"):
        Journal(tmp_path)
    with pytest.raises(Missing, match="make it first"):
        Journal(tmp_path / "absent" / "x")


@pytest.mark.parametrize("permissions", [0o400, 0o600])
def test_reading_leaves_the_folder_as_it_was(filled, permissions):
    filled.chmod(permissions)
    before = contents(filled.parent)
    with Journal(filled, mode="read") as journal, journal.watch("topic"):
        assert len(positions(journal)) == 500
    assert contents(filled.parent) == before


def test_a_read_only_file_refuses_a_writer(filled):
    filled.chmod(0o400)
    with pytest.raises(ReadOnly, match="read-only"):
        Journal(filled)


def test_new_files_are_private_and_follow_the_journal_once_it_is_shared(path):
    def modes():
        with Journal(path) as journal, journal.watch("topic"):
            deposit(journal, "a", 1)
            files = [entry for entry in path.parent.rglob("*") if not entry.is_dir()]
            return mode_of(f"{path}-locks"), set(map(mode_of, files))

    assert modes() == (0o700, {0o600})
    path.chmod(0o660)
    shutil.rmtree(f"{path}-locks")
    assert modes() == (0o770, {0o660})


def test_a_reader_can_be_written_from_the_format_alone(path):
    with Journal(path, clock=ManualClock(1_700_000_000_000)) as journal:
        deposit(journal, "é", 5)
    with closing(sqlite3.connect(path)) as connection:
        pragmas = ["application_id", "user_version", "journal_mode"]
        assert [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas] == [
            0x4653514A,
            2,
            "wal",
        ]
        [(*fields, checksum)] = connection.execute("SELECT * FROM events")
    assert fields[:7] == [1, 1, "account/é", 1, "bank.deposited", 1, 1_700_000_000_000]
    assert json.loads(fields[7]) == {"account": "é", "cents": 5}
    numbers = b"".join(number.to_bytes(8, "little") for number in (1, 1, 1, 1, 1_700_000_000_000))
    assert checksum == zlib.crc32(numbers + f"account/é\0bank.deposited\0{fields[7]}".encode())


def test_a_writer_who_has_just_finished_cannot_jump_the_queue(path, open_journal):
    busy, patient = open_journal(path), open_journal(path)

    def someone_holds_the_gate():
        with Path(f"{path}-locks/gate").open() as gate:
            try:
                fcntl.flock(gate, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        with busy.write():
            pool.submit(deposit, patient, "patient", 1)
            # Many times over: a writer also holds the gate for an instant before it starts to wait.
            eventually(lambda: all(someone_holds_the_gate() for _ in range(200)))
        deposit(busy, "busy", 1)
    assert [record.stream for record in busy.events()] == ["account/patient", "account/busy"]


def test_a_writer_who_gave_up_does_not_keep_the_lock(path, open_journal):
    holder, impatient = open_journal(path), open_journal(path, timeout=0.02)
    with ThreadPoolExecutor(1) as pool, holder.write():
        assert isinstance(pool.submit(deposit, impatient, "a", 1).exception(), LockTimeout)
    assert deposit(holder, "a", 1) == 1


def test_another_programs_lock_is_named(filled):
    source = """
        import sqlite3, sys
        connection = sqlite3.connect(sys.argv[1])
        connection.execute("BEGIN IMMEDIATE")
        print("locked"); input()
    """
    with Journal(filled, timeout=0.02) as journal, python(source, filled) as other:
        assert other.stdout.readline() == "locked\n"
        with pytest.raises(LockTimeout, match="another program holds"):
            deposit(journal, "a", 1)


@pytest.mark.parametrize("can_be_made", [True, False])
def test_losing_the_folder_costs_only_speed(path, open_journal, monkeypatch, can_be_made):
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 0.02)
    first = open_journal(path)
    lock = first.liveness_lock()
    shutil.rmtree(f"{path}-locks")
    if not can_be_made:
        Path(f"{path}-locks").touch()
    second, follower = open_journal(path), open_journal(path)
    with ThreadPoolExecutor(3) as pool, closing(follower.follow(after=39)) as records:
        last = pool.submit(next, records)
        versions = pool.map(lambda journal: deposit(journal, "a", 1), [first, second] * 20)
        assert sorted(versions) == list(range(1, 41))
        assert last.result().position == 40
    assert not second.has_died(lock.proof)
    lock.close()


def test_only_the_same_file_on_the_same_host_proves_a_death(path, open_journal):
    source = "import sys, journal; print(journal.Journal(sys.argv[1]).liveness_lock().proof)"
    proof = output_of(source, path)
    journal = open_journal(path)
    assert journal.has_died(proof)
    assert not journal.has_died(f"{proof}.elsewhere")
    life = Path(f"{path}-locks", proof.split()[0])
    life.rename(life.with_suffix(".old"))
    life.touch()
    assert not journal.has_died(proof)


def test_a_ring_leaves_no_fifo_behind(path, open_journal):
    journal = open_journal(path)
    journal.watch("topic").close()
    with journal.write() as tx:
        tx.ring("topic")
    assert {entry.name for entry in Path(f"{path}-locks").iterdir()} == {".gitignore", "gate", "write"}


def test_a_link_to_the_file_shares_its_locks(path, open_journal):
    journal = open_journal(path)
    link = path.with_name("link")
    link.symlink_to(path)
    linked = open_journal(link, timeout=0)
    with ThreadPoolExecutor(1) as pool, journal.write():
        assert "another writer" in str(pool.submit(deposit, linked, "a", 1).exception())


def test_compacting_gives_space_back_while_others_have_the_file_open(path, open_journal):
    journal, other = open_journal(path), open_journal(path)
    with journal.write() as tx:
        for number in range(1000):
            tx.append(f"s/{number}", Noted("x" * 1000))

    def size():
        return sum(file.stat().st_size for file in path.parent.iterdir() if file.is_file())

    before = size()
    assert len(positions(other)) == 1000
    with journal.write() as tx:
        tx.prune(f"s/{number}" for number in range(1000) if number % 20)
    journal.compact()
    assert size() < before / 5
    assert len(positions(other)) == 51
    assert deposit(other, "a", 1) == 1


def test_a_journal_in_memory_refuses_a_forked_child():
    source = """
        import os, journal
        opened = journal.Journal(":memory:")
        if os.fork() == 0:
            try:
                list(opened.events())
            except journal.JournalError as error:
                print(error)
        else:
            os.wait()
    """
    assert "use a file" in output_of(source)


@pytest.mark.parametrize(
    ("location", "advice"), [("~/a.journal", "only a shell expands ~"), ("sqlite:///a.db", "give a path")]
)
def test_a_location_written_for_another_tool_is_explained(location, advice, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "journal.stores.postgres", None)
    with pytest.raises(JournalError, match=advice):
        Journal(location)
    assert list(tmp_path.iterdir()) == []


def test_the_log_is_grown_ahead_of_many_commits_and_its_spare_room_hides_none(path, tmp_path):
    log, copy = Path(f"{path}-wal"), tmp_path / "copy"
    with Journal(path) as journal:
        deposit(journal, "a", 1)
        assert log.stat().st_size < 100_000
        sizes = set()
        for count in range(2, 600):
            deposit(journal, "a", 1)
            sizes.add(log.stat().st_size)
            if count == 40:
                for suffix in ("", "-wal"):
                    shutil.copy(f"{path}{suffix}", f"{copy}{suffix}")
    assert len(sizes) < 30
    assert max(sizes) < 5 << 20
    assert Path(f"{copy}-wal").read_bytes().endswith(bytes(100_000))
    with Journal(copy) as recovered:
        assert deposit(recovered, "a", 1) == 41
