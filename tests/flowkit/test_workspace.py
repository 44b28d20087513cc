import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import product

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowkit.authority.effects import Effects
from flowkit.workspace import (
    CacheCorruptionDetected,
    CacheEnvironment,
    CachePolicy,
    Filegroup,
    Files,
    Glob,
    MissingDeclaredOutput,
    RestoreFailed,
    SurvivingDeclaredRemoval,
    Tree,
    UndeclaredWrite,
    Workspace,
)
from flowkit.workspace.boundary import Deviation, Evidence
from tools.harness.processes import output_of, python

BUILD = Files(reads=["src/*.c"], writes=[Tree("dist")], removes=["stale"])


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "work", {"src/a.c": "a", "src/b.c": "b", "stale/old": "old"})
    return tmp_path / "work"


@pytest.fixture
def workspace(root):
    return Workspace(root)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def contents(root):
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in root.rglob("*")
        if ".flowkit" not in path.parts
    }


def attempt(workspace, files, written):
    with workspace.boundary(files) as boundary:
        write(workspace.root, written)
        return boundary.finish()


def build(workspace):
    with workspace.boundary(BUILD) as boundary:
        write(workspace.root, {"dist/app": "binary", "dist/lib/x": "x"})
        (workspace.root / "dist/app").chmod(0o755)
        (workspace.root / "dist/latest").symlink_to("app")
        shutil.rmtree(workspace.root / "stale")
        return boundary.finish()


def blob(workspace, data):
    return workspace.store / "blobs" / hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("path", ["/a", "C:/a", "a//b", "a/", "", "./a", "a/../b", "a\n", "..\\a"])
def test_a_path_must_be_plainly_inside_the_workspace(path):
    with pytest.raises(ValueError, match="is not a workspace path"):
        Files(reads=[path])


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("*.c", "a.c", True),
        ("*.c", "d/a.c", False),
        ("**/*.c", "a.c", True),
        ("**/*.c", "d/e/.a.c", True),
        ("d/**", "d", False),
        ("d/**", "d/e/f", True),
        ("a/**/b", "a/b", True),
        ("a**b", "a/b", False),
        ("[a]?*", "[a]?", True),
        ("[a]?*", "ab", False),
        ("d\\caf\u00e9", "d/cafe\u0301", True),
        ("**/a/" * 30 + "b", "a/" * 90 + "c", False),
    ],
)
def test_pattern_rules(pattern, path, expected):
    assert (path in Files(writes=[pattern]).write_set) == expected


def test_contradictory_declarations_are_refused():
    with pytest.raises(ValueError, match="both writes and removes"):
        Files(writes=[Tree("dist")], removes=["dist/a"])
    with pytest.raises(ValueError, match="both writes and removes"):
        Files(writes=["dist/a"], removes=["dist"])
    with pytest.raises(TypeError, match="must be a list"):
        Files(reads="a.c")
    with pytest.raises(ValueError, match="ttl"):
        CachePolicy(ttl=0)


def test_declarations_flatten_hash_and_survive_encoding():
    group = Filegroup("all", ["z", Filegroup("inner", [Glob(["*.c"], exclude=["b.c"])])])
    files = Files(reads=[group, Tree("a")])
    assert files.reads == ("z", Glob(["*.c"], ["b.c"]), Tree("a"))
    for value in (
        files,
        group,
        CachePolicy(ttl=timedelta(hours=1)),
        CacheEnvironment(layers=["gcc"], capabilities={"os": ["linux"]}),
    ):
        assert {msgspec.json.decode(msgspec.json.encode(value), type=type(value))} == {value}


def test_a_result_exactly_as_old_as_its_ttl_is_fresh():
    assert [CachePolicy(ttl=2).is_fresh(age) for age in (2000, 2001)] == [True, False]


def test_another_process_restores_bytes_modes_links_and_folders(workspace, root):
    (root / "empty").mkdir()
    (root / "link").symlink_to("src/a.c")
    (root / "src/b.c").chmod(0o700)
    before, snapshot = contents(root), workspace.snapshot()
    (root / "empty").rmdir()
    (root / "link").unlink()
    (root / "src/b.c").chmod(0o644)
    shutil.rmtree(root / "stale")
    write(root, {"src/a.c": "A", "link/inner": "", "stale": "now a file", "new/deep/file": ""})
    (root / "src").chmod(0o555)
    changed = ["link", "link/inner", "new/deep/file", "src/a.c", "src/b.c", "stale", "stale/old"]
    assert workspace.diff(snapshot) == changed
    output_of(
        "import sys; from flowkit.workspace import Workspace; Workspace(sys.argv[1]).restore(sys.argv[2])",
        root,
        snapshot,
    )
    assert contents(root) == before
    assert workspace.snapshot() == snapshot


def test_a_scoped_restore_leaves_other_steps_work(workspace, root):
    snapshot = workspace.snapshot(Files(writes=["src/a.c", "out/*.a"]))
    write(root, {"src/a.c": "mine", "out/x.a": "mine", "src/b.c": "theirs", "out/x.b": "theirs"})
    workspace.restore(snapshot)
    assert [(root / name).read_text() for name in ("src/a.c", "src/b.c", "out/x.b")] == [
        "a",
        "theirs",
        "theirs",
    ]
    assert not (root / "out/x.a").exists()


def test_a_restore_never_writes_through_a_link(workspace, root, tmp_path):
    whole, scoped = workspace.snapshot(), workspace.snapshot(Files(writes=["src/a.c"]))
    shutil.rmtree(root / "src")
    write(tmp_path, {"outside/a.c": "precious"})
    (root / "src").symlink_to(tmp_path / "outside")
    with pytest.raises(RestoreFailed, match="src is not a folder"):
        workspace.restore(scoped)
    workspace.restore(whole)
    assert [(root / "src/a.c").read_text(), (tmp_path / "outside/a.c").read_text()] == ["a", "precious"]


def test_a_damaged_snapshot_changes_nothing(workspace, root):
    snapshot = workspace.snapshot()
    write(root, {"src/a.c": "A", "src/b.c": "B", "new": ""})
    blob(workspace, b"b").write_text("?")
    before = contents(root)
    with pytest.raises(RestoreFailed, match="missing or damaged"):
        workspace.restore(snapshot)
    assert contents(root) == before


def test_ignored_files_are_neither_blamed_nor_restored(root):
    workspace = Workspace(root, ignore=["*.log"])
    snapshot = workspace.snapshot()
    unseen = dict.fromkeys(["src/run.log", ".git/index", "src/__pycache__/a.pyc"], "x")
    attempt(workspace, Files(), unseen)
    workspace.restore(snapshot)
    assert all((root / name).exists() for name in unseen)
    assert list(workspace.measure(Files(reads=[".git/index"]))) == [".git/index"]


def test_reads_are_measured_through_links_and_within_folders(workspace, root):
    (root / "alias").symlink_to("src")
    (root / "src/loop").symlink_to(".")
    os.mkfifo(root / "src/pipe")
    files = Files(reads=[Glob(["alias/**"], exclude=["**/b.c"]), "stale", "absent"])
    digests = {"alias/a.c": hashlib.sha256(b"a").hexdigest(), "stale/old": hashlib.sha256(b"old").hexdigest()}
    assert workspace.measure(files) == digests


@pytest.mark.parametrize(
    ("files", "written", "defect", "path"),
    [
        ({}, {"src/a.c": "A"}, UndeclaredWrite, "src/a.c"),
        ({"writes": ["out"]}, {"out": "", "extra": ""}, UndeclaredWrite, "extra"),
        ({"writes": ["out", "*.map"]}, {}, MissingDeclaredOutput, "out"),
        ({"writes": [Tree("dist")]}, {}, MissingDeclaredOutput, "dist"),
        ({"removes": ["stale/old"]}, {}, SurvivingDeclaredRemoval, "stale/old"),
    ],
)
def test_a_departure_is_a_defect_if_hard_and_a_deviation_if_expected(workspace, files, written, defect, path):
    with pytest.raises(defect) as raised:
        attempt(workspace, Files(**files), written)
    assert raised.value.paths == [path]
    evidence = attempt(workspace, Files(**files, mode="expected"), written)
    assert evidence.deviations == (Deviation(defect.code, (path,)),)
    assert not workspace.reuse(Files(**files), evidence)


def test_an_undeclared_removal_is_a_defect(workspace, root):
    with workspace.boundary(Files()) as boundary:
        (root / "src/a.c").unlink()
        with pytest.raises(UndeclaredWrite, match=r"src/a\.c"):
            boundary.finish()


def test_a_hit_restores_outputs_prunes_strays_and_repeats_removals(workspace, root):
    evidence = msgspec.json.decode(msgspec.json.encode(build(workspace)), type=Evidence)
    built = contents(root)
    shutil.rmtree(root / "dist")
    write(root, {"dist/stray/file": "", "dist/app": "edited", "stale/again": ""})
    assert Workspace(root).reuse(BUILD, evidence)
    assert contents(root) == built


def test_a_hit_leaves_other_matches_of_a_pattern(workspace, root):
    files = Files(writes=["*.o"])
    evidence = attempt(workspace, files, {"a.o": ""})
    write(root, {"b.o": ""})
    assert workspace.reuse(files, evidence)
    assert (root / "b.o").exists()


@pytest.mark.parametrize("change", ["src/a.c", "src/new.c"])
def test_a_changed_or_added_read_is_a_miss(workspace, root, change):
    evidence = build(workspace)
    write(root, {change: "z"})
    assert not workspace.reuse(BUILD, evidence)


def test_corrupt_outputs_are_reported_once_and_then_miss(workspace, root):
    evidence = build(workspace)
    shutil.rmtree(root / "dist")
    blob(workspace, b"x").write_text("y")
    with pytest.raises(CacheCorruptionDetected):
        workspace.reuse(BUILD, evidence)
    assert not workspace.reuse(BUILD, evidence)
    assert not (root / "dist").exists()


def test_parallel_steps_and_hits_are_not_blamed_for_each_other(workspace):
    together = threading.Barrier(6)

    def compile_twice(number):
        files = Files(reads=["src/a.c"], writes=[f"out/{number}.o"])
        with workspace.boundary(files) as boundary:
            together.wait()
            write(workspace.root, {f"out/{number}.o": str(number)})
            evidence = boundary.finish()
            (workspace.root / f"out/{number}.o").unlink()
        return workspace.reuse(files, evidence)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(compile_twice, range(6)))


def test_a_step_that_came_and_went_is_not_held_against_a_longer_one(workspace, root):
    with workspace.boundary(Files()) as longer:
        attempt(workspace, Files(writes=["short"]), {"short": ""})
        with workspace.claim(Effects(writes=["gen*"])):
            write(root, {"generated/x": ""})
        write(root, {"stray": ""})
        with pytest.raises(UndeclaredWrite) as raised:
            longer.finish()
    assert raised.value.paths == ["stray"]


def test_a_claim_counts_in_other_processes_until_its_owner_dies(workspace):
    holder = """
        import sys
        from flowkit.workspace import Files, Workspace
        with Workspace(sys.argv[1]).claim(Files(writes=["theirs"])):
            print("claimed")
            input()
    """
    with python(holder, workspace.root) as process:
        process.stdout.readline()
        assert attempt(workspace, Files(), {"theirs": "1"}).deviations == ()
    with pytest.raises(UndeclaredWrite):
        attempt(workspace, Files(), {"theirs": "22"})


def test_a_neighbours_scratch_file_is_nobodys_fault(workspace, root):
    with workspace.boundary(Files(writes=["a.o"])) as neighbour:
        write(root, {"a.o.tmp": ""})
        with workspace.boundary(Files()) as boundary:
            (root / "a.o.tmp").rename(root / "a.o")
            assert boundary.finish().deviations == ()
        assert neighbour.finish().uncacheable is None


def test_an_attempt_whose_files_another_step_touched_is_not_cached(workspace):
    with (
        workspace.boundary(Files(reads=["src/a.c"])) as reader,
        workspace.boundary(Files(writes=["o"])) as writer,
    ):
        attempt(workspace, Files(writes=["src/a.c", "o"]), {"src/a.c": "new", "o": ""})
        assert "src/a.c changed" in reader.finish().uncacheable
        assert "also have written o" in writer.finish().uncacheable


def test_a_read_that_a_neighbour_has_rewritten_as_it_was_is_not_cached(workspace, root):
    with (
        workspace.boundary(Files(reads=["src/a.c"], writes=["a.o"])) as reader,
        workspace.boundary(Files(writes=["src/a.c"])) as generator,
    ):
        with (root / "src/a.c").open("w") as source:
            write(root, {"a.o": (root / "src/a.c").read_text()})  # It is empty for now.
            source.write("a")
        generator.finish()
        assert "src/a.c changed" in reader.finish().uncacheable


@pytest.mark.parametrize("ours", [Tree("dist"), "dist/*.js"])
@pytest.mark.parametrize("theirs", [Files(removes=["dist/a.js"]), Files(writes=["dist/a*"])])
def test_outputs_from_which_a_neighbour_may_have_removed_one_are_not_cached(workspace, root, ours, theirs):
    with workspace.boundary(Files(writes=[ours])) as builder, workspace.boundary(theirs) as cleaner:
        write(root, {"dist/a.js": "a", "dist/b.js": "b"})
        (root / "dist/a.js").unlink()
        cleaner.finish()
        assert "also have removed" in builder.finish().uncacheable


def test_neighbours_that_share_a_folder_by_an_exclusion_are_both_cached(workspace, root):
    with (
        workspace.boundary(Files(writes=[Glob(["dist/**"], exclude=["dist/css/**"])])) as scripts,
        workspace.boundary(Files(writes=[Tree("dist/css")])) as styles,
    ):
        write(root, {"dist/a.js": "a", "dist/css/a.css": "a"})
        assert scripts.finish().uncacheable is styles.finish().uncacheable is None


names = st.text("ab*", min_size=1, max_size=3)
patterns = st.lists(names | st.just("**"), min_size=1, max_size=3).map("/".join)
PATHS = ["/".join(parts) for depth in (1, 2, 3) for parts in product(["a", "b", "ab", "ba"], repeat=depth)]


@pytest.mark.slow
@given(patterns, patterns)
def test_sets_that_share_a_path_are_said_to_overlap(one, other):
    ones, others = (Files(writes=[pattern]).write_set for pattern in (one, other))
    assert ones.may_overlap(others) or not any(path in ones and path in others for path in PATHS)
