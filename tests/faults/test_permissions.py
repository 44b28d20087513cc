"""New files are private to their owner, and the docs' way to share one with a group works."""

import os
import re
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from flowkit.runs.pruning import prune
from journal import Journal
from journal.maintenance.copying import new_journal
from projections import backup, replay
from square import Square
from square.legacy import export
from tools.evidence.workload import World, play
from tools.harness.processes import ROOT, command, python

# Numbers that need no account.
OWNER, COLLEAGUE, STRANGER, TEAM = 61_001, 61_002, 61_003, 61_000


@pytest.fixture(autouse=True)
def careless_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    """Return the permissions in a folder by name, with the random part of each name left out."""
    found = {}
    for path in folder.rglob("*"):
        name = re.sub(r"-[0-9a-f]{8,}.*", "", str(path.relative_to(folder)))
        found[name] = found.get(name, 0) | stat.S_IMODE(path.stat().st_mode) & 0o777
    return found


def beside(name, file, folder):
    """Return the permissions that a journal in use must have, with all that is beside it."""
    files = (
        "",
        "-wal",
        "-shm",
        "-locks/gate",
        "-locks/write",
        "-locks/bell",
        "-locks/life",
        "-locks/checksum",
        "-locks/.gitignore",
    )
    return {f"{name}{suffix}": file for suffix in files} | {f"{name}-locks": folder}


def modes_in_use(path):
    with Journal(path) as journal:
        Square.build(journal, "Private.", force=True)
        lifeline = journal.liveness_lock()
        with journal.watch("topic") as watch:
            watch.sleep(timeout=0)
            found = modes(path.parent)
        lifeline.close()
    return found


def share(folder, group):
    page = (ROOT / "docs" / "guides" / "journal-operations.md").read_text()
    recipe = re.search(r"## Sharing with a group.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    subprocess.run(["sh", "-ec", recipe.replace("team", str(group))], cwd=folder, check=True)


def test_a_journal_and_all_beside_it_are_private(tmp_path):
    assert modes_in_use(tmp_path / "app.journal") == beside("app.journal", 0o600, 0o700)


def test_every_kind_of_copy_is_private_even_if_the_original_is_not(tmp_path):
    path, copies = tmp_path / "app.journal", tmp_path / "copies"
    copies.mkdir()
    with Journal(path, durability="normal") as journal:
        path.chmod(0o666)
        play(journal, World(tmp_path / "world", journal))
        backup(journal, copies / "backup")
        with new_journal(copies / "replay") as copy:  # Import and salvage make theirs in the same way.
            replay(journal, copy)
        export(Square.open(journal), copies / "old square")
        prune(journal, before=0, archive=copies / "archive")
    assert command("journal", "export", path, "--into", copies / "export").returncode == 0
    assert modes(copies) == dict.fromkeys(["backup", "replay", "old square", "archive", "export"], 0o600)


def test_once_a_journal_is_shared_all_beside_it_is_too_whatever_the_umask(tmp_path):
    os.umask(0o077)
    modes_in_use(path := tmp_path / "app.journal")
    share(tmp_path, os.getgid())
    assert modes_in_use(path) == beside("app.journal", 0o660, 0o770)


@pytest.fixture
def public_code():
    """A copy of the square's code and guides that every user can read, as the checkout may be private."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # TMPDIR may be private too.
        for package in ("journal", "projections", "square"):
            shutil.copytree(ROOT / package, Path(folder, package))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield folder


def as_user(user, groups, code, path, work):
    """Start a process that loads the libraries that it needs, and then gives up root."""
    source = f"""
        import os, sys
        sys.path.insert(0, {code!r})
        from square import Square, SquareError
        with Square.in_memory("Loads the code.") as square:
            rei = square.join("rei")
            square.join("aoi").express("@rei hello")
            rei.catch(idle=0.001), rei.catch(idle=0.001), square.history()
        os.setgroups({groups}), os.setgid({user}), os.setuid({user}), os.umask(0o077)
        try:
            {work}
        except SquareError as refusal:
            print(refusal)
    """
    return python(source, path)


if os.geteuid() == 0:  # Nobody else can act as several users, and a skip would fail CI.

    def test_two_users_of_a_group_talk_in_a_shared_square_and_a_stranger_cannot(public_code):
        def says(user, groups, work):
            with as_user(user, groups, public_code, path, work) as process:
                output, _ = process.communicate()
            assert process.returncode == 0
            return output

        read = "print(len(Square.open(sys.argv[1], read_only=True).history()))"
        wait = (
            "aoi = Square.open(sys.argv[1]).join('aoi'); print(); "
            "print(aoi.catch(idle=50).activities[0].body)"
        )
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chown(folder, OWNER, OWNER)
            Path(folder).chmod(0o755)
            path = Path(folder, "app.journal")
            says(OWNER, [TEAM], "s = Square.build(sys.argv[1], 'Ours.'); s.join('rei'); s.close()")
            assert "permissions" in says(COLLEAGUE, [TEAM], read)
            share(folder, TEAM)
            with as_user(COLLEAGUE, [TEAM], public_code, path, wait) as colleague:
                assert colleague.stdout.readline() == "\n"
                assert "permissions" in says(STRANGER, [], read)
                assert not says(OWNER, [TEAM], "Square.open(sys.argv[1]).join('rei').express('@aoi welcome')")
                assert colleague.stdout.readline() == "@aoi welcome\n"
