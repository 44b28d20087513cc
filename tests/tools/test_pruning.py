"""Pruning finished runs, through the library and the `journal` command."""

import json
import os
import re
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from flowkit import (
    CachePolicy,
    Engine,
    Node,
    PruneReport,
    Refused,
    RunPruned,
    action,
    confirm,
    done,
    each,
    flow,
    prune,
    receive,
    wait_for,
)
from journal import Journal, ManualClock
from journal.errors import Damaged
from journal.stats import stats
from journal_tools.cli import main
from projections import Projection, rebuild, verify
from projections.flows import PROJECTION
from projections.flows.events import RunStarted
from projections.flows.tombstones import RunsPruned
from square import Activity, Square
from square.flows import ask_in_square, on_mention
from tests.support.running import parked
from tools.harness.bank import tamper
from tools.harness.processes import command, eventually

DAY = timedelta(days=1)

calls = []


@action
async def work(text: str) -> str:
    calls.append(text)
    if text == "bad":
        raise ValueError(text)
    return text


@action(cache=CachePolicy(scope="run"))
async def remembered_in_run(text: str) -> str:
    return text


@action(cache=True)
async def remembered(text: str) -> str:
    calls.append(text)
    return text


@flow
def waits() -> Node[str]:
    return wait_for("go").then(done("went"))


@flow
def uses_everything() -> Node[str]:
    heard = wait_for("go").then(receive("mail", str)).then(confirm("Sure?"))
    return heard.branch(
        lambda yes: yes, then=remembered_in_run("own").then(remembered("all")), otherwise=done("")
    )


@flow(idempotency_key="the one")
def shared() -> Node[str]:
    return work("shared")


@flow
def joins(then_wait: bool = False) -> Node[str]:
    return shared.child().then(waits() if then_wait else done("joined"))


@flow
def leaf(number: int) -> Node[int]:
    return done(number)


@flow
def brood(size: int) -> Node[list[int]]:
    return each(list(range(size)), lambda number: leaf.child(number))


@pytest.fixture
def clock():
    return ManualClock(1_700_000_000_000)


@pytest.fixture
def engine(open_any, clock):
    """An engine on each kind of store. At the end the tables must be what a replay gives."""
    calls.clear()
    with Engine(open_any(clock=clock)) as engine:
        yield engine
        report = verify(engine.journal)
        assert (report.problems, report.unchecked) == ([], {})


@pytest.fixture
def on_file(tmp_path, monkeypatch, clock):
    monkeypatch.chdir(tmp_path)
    with Engine("app", clock=clock) as engine:
        yield engine


def ids(engine):
    return {run.id for run in engine.runs(limit=10_000)}


def journal_command(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.slow
def test_old_runs_go_waiting_ones_finish_and_no_id_runs_twice(engine, clock, monkeypatch, store_kind):
    monkeypatch.setattr("flowkit.runs.pruning.RUNS_PER_COMMIT", 16)
    waiting = [parked(engine.start(waits())) for _ in range(10)]
    for handle in [engine.start(work(os.urandom(2000).hex()), id=f"old-{n}") for n in range(50)]:
        handle.result()
    clock.advance(30 * DAY)
    engine.run(work("young"), id="young")
    before, calls[:] = stats(engine.journal), []

    foreseen = prune(engine.journal, before=7 * DAY, dry_run=True)
    assert stats(engine.journal).position == before.position
    assert prune(engine.journal, before=7 * DAY) == foreseen
    assert (foreseen.runs, foreseen.kept) == (50, 0)
    after = stats(engine.journal)
    commits = {record.transaction for record in engine.journal.events(after=before.position)}
    assert len(commits) == 4
    assert after.events == before.events - foreseen.events + after.position - before.position
    if store_kind == "postgres":  # Another test's snapshot of the database may hold the rows for a while.
        eventually(lambda: engine.journal.compact() or stats(engine.journal).bytes < before.bytes - 200_000)
    else:
        assert after.bytes < before.bytes - 200_000

    rebuild(engine.journal)
    assert ids(engine) == {"young", *(handle.id for handle in waiting)}
    for handle in waiting:
        engine.signal(handle.id, "go")
    assert [handle.result() for handle in waiting] == ["went"] * 10
    with pytest.raises(
        RunPruned, match=r"'old-7' of work ended as completed at 2023-11-.* pruned at 2023-12-"
    ):
        engine.run(work("again"), id="old-7")
    assert calls == []
    assert prune(engine.journal, before=7 * DAY) == PruneReport()


def test_nothing_of_a_run_is_left_but_its_tombstone_and_what_it_cached_for_all(engine):
    handle = engine.start(uses_everything(), id="a")
    engine.signal("a", "go")
    for key in "12":
        engine.send("a", "mail", "hello", key=key)
    [question] = eventually(engine.questions)
    engine.answer(question.token, True)
    handle.result()
    engine.run(brood(2))
    with pytest.raises(ValueError, match="bad"):
        engine.run(work("bad"), id="failed")
    parked(engine.start(uses_everything(), id="cancelled")).cancel()

    assert prune(engine.journal, before=0).runs == 6
    left = {table.name: table.count for table in stats(engine.journal).tables if table.count}
    assert {name: left[name] for name in PROJECTION.tables if name in left} == {"flow_tombstones": 6}
    streams = {record.stream.partition("/")[0] for record in engine.journal.events()}
    assert streams == {"cache", "flows", "journal"}
    engine.run(remembered("all"))
    assert calls.count("all") == 1
    for refused in (
        handle.result,
        handle.cancel,
        lambda: engine.handle("failed"),
        lambda: engine.signal("cancelled", "go"),
        lambda: engine.answer(question.token, True),
    ):
        with pytest.raises(RunPruned):
            refused()


def test_a_run_keeps_its_cache_when_one_whose_id_begins_like_it_goes(on_file, clock):
    on_file.run(remembered_in_run("x"), id="a")
    clock.advance(DAY)
    on_file.run(remembered_in_run("x"), id="a/b")
    prune(on_file.journal, before=DAY)
    [entry] = on_file.journal.events(stream_prefix="run-cache/")
    assert entry.stream.startswith("run-cache/a/b/")


def test_a_family_goes_only_when_all_of_it_is_old(engine, clock, monkeypatch):
    monkeypatch.setattr("flowkit.runs.pruning.RUNS_PER_COMMIT", 2)
    for id in "abc":
        engine.run(joins(), id=id)
    late = parked(engine.start(joins(then_wait=True)))
    clock.advance(2 * DAY)
    assert prune(engine.journal, before=DAY) == PruneReport(kept=4)
    engine.signal(late.id, "go")
    late.result()
    assert prune(engine.journal, before=DAY) == PruneReport(kept=4)
    clock.advance(DAY)
    position = stats(engine.journal).position
    assert prune(engine.journal, before=DAY, dry_run=True).runs == 5
    assert prune(engine.journal, before=DAY).runs == 5
    assert len({record.transaction for record in engine.journal.events(after=position)}) == 1
    with pytest.raises(RunPruned, match="of shared"):
        engine.run(joins())
    assert calls == ["shared"]


def test_what_changes_during_a_prune_stays(engine, clock, tmp_path):
    with pytest.raises(ValueError, match="bad"):
        engine.run(work("bad"), id="retried")
    engine.run(joins(), id="joined")
    engine.run(work("x"), id="untouched")
    meddled = []

    def meddle(stage, done, total):
        if done == total and not meddled:  # All four have been copied, and none removed.
            meddled.append(stage)
            engine.handle("retried").retry()
            eventually(lambda: engine.handle("retried").status() == "failed")
            engine.run(joins(), id="newcomer")

    assert prune(engine.journal, before=0, archive=tmp_path / "old", progress=meddle).runs == 1
    assert len(ids(engine)) == 4
    assert "untouched" not in ids(engine)


def test_a_run_that_is_retried_between_finding_and_removing_stays(on_file, monkeypatch):
    with pytest.raises(ValueError, match="bad"):
        on_file.run(work("bad"), id="a")
    with Journal("app", clock=on_file.journal.clock) as journal:
        write = journal.write
        monkeypatch.setattr(journal, "write", lambda: on_file.handle("a").retry() or write())
        assert prune(journal, before=0).runs == 0
    assert ids(on_file) == {"a"}


def test_the_archive_is_a_journal_of_just_what_went(engine, tmp_path):
    engine.run(brood(3), id="-it's old")
    parked(engine.start(waits()))
    engine.run(remembered_in_run("x"))
    before = list(engine.journal.events())
    archive = tmp_path / "old runs"
    prune(engine.journal, before=0, archive=archive)
    kept = {record.position for record in engine.journal.events()}

    with Engine(archive, worker=False) as old:
        assert list(old.journal.events(through=before[-1].position)) == [
            record for record in before if record.position not in kept
        ]
        assert old.handle("-it's old").result() == [0, 1, 2]
        assert verify(old.journal).clean
    assert archive.stat().st_mode & 0o777 == 0o600
    with pytest.raises(RunPruned) as pruned:
        engine.handle("-it's old")
    printed = shlex.split(str(pruned.value).rpartition("archive: ")[2])
    assert "[0,1,2]" in command(*printed).stdout
    with pytest.raises(Refused, match="only copy"):
        prune(engine.journal, before=0, archive=archive)


def test_nothing_goes_unless_the_archive_is_whole(on_file):
    for id in "ab":
        on_file.run(work(id), id=id)
    assert "does not exist" in journal_command("prune app --before 1d --archive absent/old", 2).stderr
    assert (
        "hunter2"
        not in journal_command("prune app --before 1d --archive postgresql://u:hunter2@/d", 2).stderr
    )
    tamper("app", "UPDATE events SET at = 1 WHERE stream = 'run/b' AND version = 2")
    with pytest.raises(Damaged, match="version 2 of stream 'run/b'"):
        prune(on_file.journal, before=0, archive="old")
    assert ids(on_file) == {"a", "b"}
    assert {path.name for path in Path().iterdir() if not path.name.startswith("app")} == set()


def test_a_trigger_passes_over_a_pruned_id(on_file):
    class Once:
        flows, topics, started = (work,), (), []

        def prepare(self, journal):
            pass

        def due_at(self, tx):
            return None if self.started else tx.now

        def fire(self, tx, start):
            self.started += [start(work(id), id=id) for id in ("pruned", "new")]

    on_file.run(work("pruned"), id="pruned")
    prune(on_file.journal, before=0)
    on_file.add_trigger(Once())
    eventually(lambda: ids(on_file) == {"new"})
    assert Once.started == [False, True]


@flow
def checks_with_ops(said: Activity) -> Node[str]:
    return ask_in_square("bot", "Which one?", to=["ops"])


def test_the_conversation_outlives_the_runs_that_took_part(on_file):
    with Square.build(on_file.journal, "Deploys.") as square:
        ops = square.join("ops")
        on_file.add_trigger(on_mention("bot", checks_with_ops))
        ops.express("@bot deploy", force=True)
        [question] = eventually(on_file.questions)
        asked = ops.catch().activities[-1]
        ops.express("that one", reply=asked.id, force=True)
        assert on_file.handle(question.run).result() == "that one"
        assert prune(on_file.journal, before=0).runs == 1
        ops.express("or the other", reply=asked.id, force=True)
        assert "has closed" in ops.catch().activities[-1].body
    assert ids(on_file) == set()
    assert "flows, square" in journal_command("doctor app").stdout


SCHEMA = "CREATE TABLE {} (run TEXT PRIMARY KEY)"
TIDY, UNTIDY = (Projection(name, version=1, schema=SCHEMA.format(name)) for name in ("tidy", "untidy"))
TIDY.on(RunStarted)(lambda tx, _: tx.execute("INSERT INTO tidy VALUES (?)", (tx.record.stream[4:],)))
UNTIDY.on(RunStarted)(lambda tx, _: tx.execute("INSERT INTO untidy VALUES (?)", (tx.record.stream[4:],)))


@TIDY.on(RunsPruned)
def forget(tx, event):
    for run in event.runs:
        tx.execute("DELETE FROM tidy WHERE run = ?", (run.id,))


def test_a_users_projections_follow(on_file):
    on_file.journal.attach(projections=[TIDY, UNTIDY])
    on_file.run(work("x"))
    parked(on_file.start(waits(), id="open"))
    journal_command(f"prune app --before 1d --projections {__name__}")
    doctor = json.loads(journal_command(f"doctor app --json --projections {__name__}").stdout)
    assert (doctor["checked"], list(doctor["unchecked"])) == (["flows", "tidy"], ["untidy"])
    with on_file.journal.read() as tx:
        assert tx.execute("SELECT run FROM tidy") == tx.execute("SELECT run FROM untidy") == [("open",)]


def test_the_command_says_what_it_would_do_and_what_it_did(on_file, clock):
    on_file.run(work("x" * 100_000), id="old")
    on_file.run(shared())
    parked(on_file.start(joins(then_wait=True)))
    ended = datetime.fromtimestamp(clock.now() / 1000, UTC)
    earlier = (ended - timedelta(milliseconds=1)).isoformat()
    assert "would prune 0 runs" in journal_command(f"prune app --before {earlier} --dry-run").stdout
    foreseen = journal_command(f"prune app --before {ended.isoformat()} --archive old --dry-run").stdout
    assert re.match(r"would prune 1 run: .*\n1 run of that age must stay", foreseen)
    assert not Path("old").exists()

    size = sum(path.stat().st_size for path in (Path("app"), Path("app-wal")))
    said = journal_command("prune app --before '2 w' --archive old").stdout
    assert said.startswith(foreseen.replace("would prune", "pruned"))
    assert Path("app").stat().st_size + Path("app-wal").stat().st_size < size - 200_000
    assert json.loads(journal_command("prune app --before 0s --json").stdout)["kept"] == 1
    journal_command("export old --into lines")
    journal_command("import lines --into again")
    assert "old" in command("flowkit", "list", "--journal", "again").stdout
    shown = command("flowkit", "show", "old", "--journal", "app")
    assert (shown.returncode, "was pruned at" in shown.stderr) == (2, True)


@pytest.mark.parametrize("age", ["30", "1M", "-1d", "soon", "''", "1e9d"])
def test_an_unclear_age_is_refused(age, on_file):
    on_file.run(work("x"), id="a")
    [line] = journal_command(f"prune app --before {age}", 2).output.splitlines()
    assert "--before" in line
    assert "such as 30d" in line
    assert ids(on_file) == {"a"}


def test_a_journal_without_runs_gains_nothing(open_journal, location):
    journal = open_journal()
    assert prune(journal, before=0) == PruneReport()
    with pytest.raises(Refused, match="how long ago"):
        prune(journal, before=-DAY)
    with journal.read() as tx:
        assert (tx.catalog(), tx.position) == ({}, 0)
