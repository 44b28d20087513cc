"""A restore undoes its own step's work and nobody else's, and nothing in a workspace touches a journal."""

import asyncio
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from flowkit import Engine, Files, Node, RetryPolicy, action, each, flow, gather, step
from flowkit.testing import TestEngine
from flowkit.workspace import CapabilityDenied, Tree, Workspace
from journal import Journal
from projections import backup
from square import Square
from tests.support.running import appears, calls
from tools.harness.bank import deposit, positions
from tools.harness.processes import PATIENCE, eventually, python

AT_ONCE = RetryPolicy(max_attempts=2, initial=0.001)


@pytest.fixture
def root(tmp_path, monkeypatch):
    (root := tmp_path / "work").mkdir()
    monkeypatch.chdir(root)
    Path("page.txt").write_text("hello")
    return root


@pytest.fixture
def engine(open_engine, root):
    return open_engine(workspace=root)


def files():
    found = (path for path in Path().rglob("*") if path.is_file() and ".flowkit" not in path.parts)
    return {str(path): path.read_text() for path in found}


def set_aside():
    found = Path().glob(".flowkit/replaced/*/**/*")
    return {str(Path(*path.parts[3:])): path.read_text() for path in found if path.is_file()}


@action
def write(path: str) -> None:
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("finished")


async def edit_and_fail_once(folder="."):
    Path(folder).mkdir(exist_ok=True)
    if step().attempt == 1:
        Path(folder, "debris").write_text("half")
        for _ in range(200):  # Gives any neighbour that is let in the time to finish.
            await asyncio.sleep(0.0005)
        raise ConnectionError


flaky = action(edit_and_fail_once, name="flaky", tier="compensable", retry=AT_ONCE)


@action(tier="compensable")
def edit() -> None:
    Path("page.txt").write_text(f"{Path('page.txt').read_text()}!")
    if not calls:
        calls.append("edit")
        Path("out").mkdir()
        Path("out/debris").write_text("half")
        raise ConnectionError


@pytest.mark.parametrize("order", [1, -1])
def test_a_retry_spares_what_a_neighbour_wrote(engine, order):
    engine.run(flow(lambda order: gather([flaky(), write("report")][::order]), name="both")(order))
    assert files() == {"page.txt": "hello", "report": "finished"}
    assert set_aside() == {"debris": "half"}


def test_a_retry_spares_what_another_process_wrote(engine, root):
    source = f"""
        import asyncio
        from flowkit import Engine
        from {__name__} import appears, write
        with Engine(":memory:", workspace=".") as engine:
            print("ready")
            asyncio.run(appears("debris", "over"))
            engine.run(write("report"))
    """
    with python(source) as other:
        assert other.stdout.readline() == "ready\n"
        engine.run(flaky())
        Path("over").touch()
        assert other.wait(PATIENCE) == 0
    assert files() == {"page.txt": "hello", "report": "finished", "over": ""}


def test_steps_whose_declared_files_overlap_take_turns(engine):
    flaky = action(edit_and_fail_once, tier="compensable", retry=AT_ONCE, files=Files(writes=[Tree("out")]))
    report = action(write.code, files=Files(writes=["out/*.txt"]))
    engine.run(flow(lambda: gather(flaky("out"), report("out/report.txt")), name="both")())
    assert files() == {"page.txt": "hello", "out/report.txt": "finished"}


def test_steps_whose_declared_files_differ_run_side_by_side(engine):
    together = threading.Barrier(3, timeout=PATIENCE)

    @action(tier="compensable", files=lambda kind: Files(writes=[f"out/*.{kind}"]))
    def render(kind: str) -> None:
        together.wait()

    @action
    def think() -> None:
        together.wait()

    assert (
        engine.run(flow(lambda: gather([render("html"), render("pdf"), think()]), name="all")()) == [None] * 3
    )


def test_many_steps_that_need_the_whole_workspace_each_keep_their_work(engine):
    @action(tier="compensable", retry=AT_ONCE)
    def add(number: int) -> None:
        Path("page.txt").write_text(f"{Path('page.txt').read_text()}!")
        if step().attempt == 1:
            raise ConnectionError

    engine.run(flow(lambda: each(list(range(8)), add), name="all")())
    assert files() == {"page.txt": "hello!!!!!!!!"}


def test_a_retry_days_later_spares_all_that_came_between(engine):
    handle = engine.start(edit())
    with pytest.raises(ConnectionError):
        handle.result()
    engine.run(write("out/report"))
    Path("notes").write_text("by hand")
    handle.retry()
    handle.result()
    assert files() == {"page.txt": "hello!", "out/report": "finished", "notes": "by hand"}


def test_a_file_that_has_been_changed_since_is_left_as_it_is(engine):
    handle = engine.start(edit())
    with pytest.raises(ConnectionError):
        handle.result()
    Path("page.txt").write_text("mended")
    handle.retry()
    handle.result()
    assert files() == {"page.txt": "mended!"}


@action(tier="compensable")
def edit_and_die() -> None:
    Path("page.txt").write_text(f"{Path('page.txt').read_text()}!")
    if os.environ.get("DIE"):
        Path("debris").write_text("half")
        os._exit(1)


def test_after_a_kill_only_the_killed_steps_work_is_undone(root, tmp_path):
    source = f"""
        from flowkit import Engine
        from {__name__} import edit_and_die
        Engine("../app.journal", workspace=".").run(edit_and_die(), id="edit")
    """
    with python(source, env={**os.environ, "DIE": "1"}) as worker:
        assert worker.wait(PATIENCE) == 1
    with Engine(tmp_path / "app.journal", workspace=root) as engine:
        engine.run(write("report"))
        engine.run(edit_and_die(), id="edit")
    assert files() == {"page.txt": "hello!", "report": "finished"}


def test_a_step_whose_changes_were_not_tracked_is_restored_whole_and_loses_nothing(engine):
    handle = engine.start(edit())
    with pytest.raises(ConnectionError):
        handle.result()
    shutil.rmtree(".flowkit/changes")  # As the first release left its store.
    Path("notes").write_text("by hand")
    handle.retry()
    handle.result()
    assert files() == {"page.txt": "hello!"}
    assert set_aside()["notes"] == "by hand"


def test_code_that_waits_for_a_compensable_step_lends_it_the_workspace(engine):
    @action
    def blocking() -> None:
        Path("before").write_text("finished")
        flaky().run()
        engine.run(flaky("again"))

    @action
    async def awaiting() -> None:
        await asyncio.gather(flaky("one"), blocking())

    engine.run(awaiting())
    assert files() == {"page.txt": "hello", "before": "finished"}


def test_a_compensable_step_does_not_undo_a_run_that_it_waited_for(engine):
    @action(tier="compensable", retry=AT_ONCE)
    def outer() -> None:
        if step().attempt == 1:
            Path("early").write_text("half")
            engine.run(write("report"))
            Path("late").write_text("half")
            raise ConnectionError

    engine.run(outer())
    assert files() == {"page.txt": "hello", "report": "finished"}


def test_a_step_in_line_does_not_hold_back_one_that_a_running_step_waits_for(engine):
    @action
    async def wait_for_report() -> None:
        calls.append("waiting")
        await appears("report")

    waiting = engine.start(wait_for_report())
    eventually(lambda: calls)
    in_line = engine.start(flaky())
    eventually(lambda: any(Path().glob(".flowkit/turns/*")))
    engine.run(write("report"))
    assert (waiting.result(), in_line.result()) == (None, None)


def test_a_step_in_line_can_be_cancelled(engine):
    @action
    async def stay() -> None:
        calls.append("staying")
        await appears("leave")

    staying = engine.start(stay())
    eventually(lambda: calls)
    in_line = engine.start(flaky())
    eventually(lambda: any(Path().glob(".flowkit/turns/*")))
    in_line.cancel()
    eventually(lambda: in_line.status() == "cancelled")
    Path("leave").touch()
    staying.result()
    assert in_line.steps() == []


def test_neighbours_are_spared_wherever_the_worker_dies(root):
    @flow
    def both() -> Node[tuple[None, None]]:
        return gather(edit_and_die(), write("report"))

    for engine in TestEngine.crashing_at_every_commit(workspace=root):
        Path("page.txt").write_text("hello")
        Path("report").unlink(missing_ok=True)
        engine.run(both())
        assert files() == {"page.txt": "hello!", "report": "finished"}


def test_a_restore_by_hand_says_where_the_lost_files_are(root):
    snapshot = (workspace := Workspace(root)).snapshot()
    Path("page.txt").write_text("edited")
    assert (workspace.restore(snapshot) / "page.txt").read_text() == "edited"
    assert workspace.restore(snapshot) is None


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("declared", [None, Files(writes=["data/state.db", "data/state.db-wal"])])
def test_a_snapshot_and_a_restore_pass_over_a_journal_of_any_name(root, open_journal, declared, is_open):
    Path("data").mkdir()
    deposit(journal := open_journal(root / "data/state.db"), "a", 1)
    if not is_open:
        journal.close()
    snapshot = (workspace := Workspace(root)).snapshot(declared)
    deposit(journal := open_journal(root / "data/state.db"), "a", 1)
    Square.build("data/team", "Made since.").close()
    assert workspace.diff(snapshot) == []
    workspace.restore(snapshot)
    assert deposit(journal, "a", 1) == 3
    Square.open("data/team").close()
    assert not any(blob.read_bytes().startswith(b"SQLite") for blob in Path(".flowkit/blobs").iterdir())


def test_a_file_that_has_become_a_journal_is_not_restored(root):
    Path("state").touch()
    snapshot = (workspace := Workspace(root)).snapshot()
    with Journal("state") as journal:
        deposit(journal, "a", 1)
    workspace.restore(snapshot)
    with Journal("state") as journal:
        assert positions(journal) == [1]


def test_a_step_that_declares_a_journal_runs_each_time(engine):
    @action(cache=True, files=Files(reads=["source.db"], writes=["copy.db"]))
    def copy() -> int:
        Path("copy.db").unlink(missing_ok=True)
        with Journal("source.db", mode="read") as source:
            return backup(source, "copy.db").position

    for count in (1, 2):
        with Journal("source.db") as journal:
            deposit(journal, "a", 1)
        assert engine.run(copy()) == count


@pytest.mark.parametrize(
    "use",
    [
        lambda fs: fs.read_bytes("data/team"),
        lambda fs: fs.read_bytes("link"),
        lambda fs: fs.read_bytes("data/team-wal"),
        lambda fs: fs.write_text("data/team-journal", ""),
        lambda fs: fs.remove("data/team-locks/gate"),
        lambda fs: fs.remove("data", recursive=True),
        lambda fs: fs.rename("data", "other"),
        lambda fs: fs.rename("page.txt", "data/team"),
    ],
)
def test_the_file_service_leaves_journals_alone(engine, use):
    @action
    def meddle() -> list[str]:
        with pytest.raises(CapabilityDenied, match="belongs to a journal"):
            use(step().fs)
        return step().fs.listdir("data")

    Path("data").mkdir()
    Path("data/team-notes").touch()
    Path("link").symlink_to("data/team")
    with Square.build("data/team", "Ours.") as square:
        assert engine.run(meddle()) == ["team-notes"]
        square.join("rei")


@action
def use_jj(method: str, target: str = "") -> str | None:
    return getattr(step().jj, method)(*filter(None, [target]))


def jj(*arguments):
    return subprocess.run(["jj", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture(params=["--colocate", "--no-colocate"])
def repository(request, root, monkeypatch):
    if not shutil.which("jj"):
        pytest.skip("jj is not on PATH")
    monkeypatch.setenv("JJ_USER", "Test")
    monkeypatch.setenv("JJ_EMAIL", "test@example.com")
    jj("git", "init", request.param)


@pytest.mark.parametrize("tracked_by_hand", [False, True])
@pytest.mark.slow
def test_jj_neither_tracks_nor_rolls_back_a_journal(repository, root, tracked_by_hand):
    (root / "sub").mkdir()
    with Engine('the "state"', workspace="sub") as engine:
        if tracked_by_hand:
            assert jj("file", "list").splitlines() == ["page.txt", 'the "state"']
        earlier = jj("log", "--ignore-working-copy", "-r@", "--no-graph", "-Tcommit_id")
        revision, operation = engine.run(use_jj("snapshot")), engine.run(use_jj("operation"))
        assert jj("file", "list", "--ignore-working-copy").splitlines() == ["page.txt"]
        for way_back in (("restore", earlier), ("restore", revision), ("op_restore", operation)):
            Path("page.txt").write_text("edited")
            engine.run(use_jj(*way_back))
        assert Path("page.txt").read_text() == "hello"
    with Engine('the "state"', worker=False) as engine:
        assert [run.status for run in engine.runs()] == ["completed"] * 5


def test_jj_refuses_to_go_back_to_where_a_journal_was_tracked(repository):
    with Engine("app.journal", workspace=".") as engine:
        jj("commit", "--message=Everything")
        operation = jj("operation", "log", "--ignore-working-copy", "-n1", "--no-graph", "-Tid")
        for way_back in (("op_restore", operation), ("revert", "@-")):
            with pytest.raises(CapabilityDenied, match=r"would roll back app\.journal"):
                engine.run(use_jj(*way_back))
        Path("page.txt").write_text("edited")
        engine.run(use_jj("status"))
        jj("commit", "--message=Edit", "page.txt")
        engine.run(use_jj("revert", "@-"))
    assert Path("page.txt").read_text() == "hello"


def test_a_jj_snapshot_holds_large_files(repository, engine):
    Path("large").write_bytes(bytes(3 << 20))
    revision = engine.run(use_jj("snapshot"))
    Path("large").unlink()
    engine.run(use_jj("restore", revision))
    assert Path("large").stat().st_size == 3 << 20
