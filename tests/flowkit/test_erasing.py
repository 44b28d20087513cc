"""Erasing a person, judged by the bytes that are left."""

import asyncio
import shutil
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

import pytest

from flowkit import (
    CachePolicy,
    Engine,
    Files,
    Node,
    Refused,
    RunPruned,
    action,
    ask,
    flow,
    gather,
    prune,
    receive,
    step,
    wait_for,
)
from journal import Journal
from projections import Projection, rebuild, verify
from projections.flows import PROJECTION
from projections.flows.events import RunStarted
from square import Square
from square.flows import Said, say
from tests.support.running import calls, note, parked, worker_process
from tools.evidence.parked import JOURNAL
from tools.harness.made_up_runs import add_run
from tools.harness.processes import eventually, output_of

ADA, BOB = {"customer": "ada-lovelace"}, {"customer": "bob-babbage"}
PLACES = [
    "input",
    "label",
    "variable",
    "answer",
    "signal",
    "message",
    "stream",
    "progress",
    "error",
    "cached",
    "keyed",
    "child",
    "detached",
]

speaker: ContextVar[str] = ContextVar("speaker", default="")


@action(cache=True)
async def enrich(who: str) -> str:
    calls.append(f"enrich {who}")
    return f"{who}~cached " * 2000  # Long enough for overflow pages.


@action(cache=CachePolicy(scope="run"))
async def look_up(who: str) -> str:
    return f"{who}~keyed"


@action
async def narrate(who: str) -> None:
    step().emit(f"{who}~progress")
    step().stream("tokens").write(f"{who}~stream")
    raise ValueError(f"{who}~error")


@flow
def errand(text: str) -> Node[str]:
    return note(text)


@flow
def onboard(who: str, text: str) -> Node[object]:
    return gather(
        enrich(who),
        look_up(who),
        narrate(who).catch(ValueError, lambda _: note("caught")),
        errand.child(f"{who}~child"),
        errand.detached(f"{who}~detached"),
        ask(f"Who is {who}?"),
        wait_for("signal", str),
        receive("message", str),
    )


@flow
def waiting() -> Node[None]:
    return wait_for("go", None)


def onboard_fully(engine, who, labels):
    token = speaker.set(f"{who}~variable")
    handle = engine.start(onboard(who, f"{who}~input"), labels=labels | {"note": f"{who}~label"})
    speaker.reset(token)
    eventually(lambda: engine.questions(run=handle.id))
    engine.answer(engine.questions(run=handle.id)[0].token, f"{who}~answer")
    engine.signal(handle.id, "signal", f"{who}~signal")
    engine.send(handle.id, "message", f"{who}~message", key=f"{who}~key")
    handle.result()
    eventually(lambda: engine.select(labels=labels, status="completed").count() == 3)
    return handle


def stored_bytes(location):
    """Read the journal's own files, or on PostgreSQL its rows. `test_scrubbing.py` reads a server's files."""
    if "://" not in location:
        file = Path(location)
        paths = [*file.parent.glob(f"{file.name}*"), *file.parent.glob(f"{file.name}*/**/*")]
        return b"".join(path.read_bytes() for path in paths if path.is_file())
    with Journal(location) as journal, journal.read() as tx:
        return repr([tx.execute(f"SELECT * FROM {table}") for table in tx.session.space().tables]).encode()


def places_left(location, who):
    data = stored_bytes(location)
    return [place for place in PLACES if f"{who}~{place}".encode() in data]


@pytest.mark.slow
def test_no_byte_is_left_while_a_worker_and_other_readers_have_the_journal_open(
    open_engine, open_journal, location
):
    engine, reader = open_engine(propagate=[speaker]), open_journal(mode="read")
    ada = onboard_fully(engine, "ada-lovelace", ADA)
    bob = onboard_fully(engine, "bob-babbage", BOB)
    assert places_left(location, "ada-lovelace") == PLACES
    with worker_process(location, waiting):
        other = parked(open_engine(worker=False).start(waiting()))
        assert next(reader.events())
        planned = engine.select(labels=ADA).erase(dry_run=True)
        assert places_left(location, "ada-lovelace") == PLACES
        report = engine.select(labels=ADA).erase()
        assert b"ada-lovelace" not in stored_bytes(location)
        assert places_left(location, "bob-babbage") == PLACES
        engine.signal(other.id, "go")
        other.result()
    assert (len(report.erased), report.cache_entries, report.scrubbed) == (3, 2, True)
    assert dict(planned) == dict(report) | {"dry_run": True, "scrubbed": False}
    assert report.open == report.held == report.relatives == report.says == report.archives == ()
    assert ["write-ahead log" in each for each in report.notes] == [True] * ("://" in location)
    assert [item.value for item in bob.stream("tokens")] == ["bob-babbage~stream"]
    calls.clear()
    token = speaker.set("bob-babbage~variable")
    engine.run(enrich("bob-babbage"))
    speaker.reset(token)
    assert calls == []
    with pytest.raises(RunPruned):
        engine.start(note("again"), id=ada.id)


def test_a_busy_worker_loses_nothing_and_does_not_keep_the_bytes(open_engine, location):
    engine, busy = open_engine(propagate=[speaker]), open_engine()
    onboard_fully(engine, "ada-lovelace", ADA)

    async def main():
        erasing, made = asyncio.create_task(engine.select(labels=ADA).aerase()), 0
        while not erasing.done():
            made += len(await asyncio.gather(*(busy.arun(errand("busy"), labels=BOB) for _ in range(5))))
        return erasing.result(), made

    report, made = asyncio.run(main())
    assert report.scrubbed
    assert b"ada-lovelace" not in stored_bytes(location)
    assert engine.select(labels=BOB, status="completed").count() == made


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_snapshot_that_keeps_the_bytes_is_reported_and_a_second_erasure_takes_them(open_journal, location):
    with Engine(open_journal(timeout=0.1)) as engine:
        engine.run(errand("ada-lovelace"), labels=ADA)
        with open_journal(mode="read").read():
            first = engine.select(labels=ADA).erase()
            assert b"ada-lovelace" in stored_bytes(location)
        assert (len(first.erased), first.scrubbed) == (1, False)
        assert "erase again" in first.notes[0]
        eventually(lambda: engine.select(labels=ADA).erase().scrubbed)
        assert b"ada-lovelace" not in stored_bytes(location)


@pytest.mark.parametrize("stage", ["looking", "erasing", "scrubbing"])
@pytest.mark.slow
def test_an_erasure_that_is_killed_is_finished_by_the_next(open_engine, location, stage):
    engine = open_engine(propagate=[speaker])
    onboard_fully(engine, "ada-lovelace", ADA)
    with engine.journal.write() as tx:
        for n in range(300):
            add_run(tx, f"run-{n}", "job", "completed", ADA)
    dying = f"""
        import os, sys
        from flowkit import Engine

        def die(stage, done, total):
            if stage == {stage!r}:
                os._exit(0)

        Engine(sys.argv[1], worker=False).select(labels={ADA!r}).erase(progress=die)
    """
    output_of(dying, location)
    assert engine.select(labels=ADA).count() == {"looking": 303, "erasing": 103, "scrubbing": 0}[stage]
    assert engine.select(labels=ADA).erase().scrubbed
    assert b"ada-lovelace" not in stored_bytes(location)


def test_a_cached_result_goes_with_a_run_that_only_used_it(engine, location):
    engine.run(enrich("ada-lovelace"), id="maker")
    prune(engine.journal, before=timedelta(0))
    engine.run(enrich("ada-lovelace"), labels=ADA)
    assert engine.select(labels=ADA).erase().cache_entries == 1
    assert b"ada-lovelace" not in stored_bytes(location)


def test_open_runs_stay_with_the_finished_ones_that_they_need(virtual):
    @flow
    def starts_another() -> Node[str]:
        return waiting.detached()

    child = virtual.run(starts_another(), id="starter", labels=ADA)
    virtual.start(waiting(), id="open", labels=ADA)
    virtual.settle()
    report = virtual.select(labels=ADA).erase()
    assert (report.erased, set(report.open), report.held) == ((), {child, "open"}, ("starter",))
    virtual.select(labels=ADA).cancel()
    assert len(virtual.select(labels=ADA).erase().erased) == 3


def test_a_result_that_a_parent_has_yet_to_read_stays(open_engine):
    @flow(pool="other")
    def remote() -> Node[None]:
        return wait_for("go", None)

    @flow
    def parent() -> Node[None]:
        return remote.child()

    first = open_engine()
    parked(first.start(parent(), id="parent"))
    first.close()
    second = open_engine(flows=[remote], pools=["other"])
    [child] = second.runs(flow=remote)
    second.signal(child.id, "go")
    second.handle(child.id).result()
    assert second.select(flow=remote).erase().held == (child.id,)
    assert second.run(parent(), id="parent") is None


def test_a_parent_that_serves_many_people_stays_is_named_and_still_works(engine):
    @action(tier="irreversible")
    async def mail(who: str) -> str:
        return who

    @flow
    def letter(who: str) -> Node[str]:
        return mail(who)

    @flow
    def nightly() -> Node[object]:
        return letter.child("ada").then(letter.child("bob")).then(wait_for("go", None))

    handle = engine.start(nightly(), id="nightly")
    eventually(lambda: handle.info().reason == "signal")
    bob, ada = engine.runs(flow=letter)
    report = engine.select(id=ada.id).erase()
    assert (report.erased, report.relatives) == ((ada.id,), ("nightly",))
    assert handle.steps()[0].value == "ada"
    with pytest.raises(Refused, match="may repeat the irreversible letter,"):
        handle.retry(from_step="letter")
    assert handle.cancel()
    assert [run.id for run in engine.runs()] == [bob.id, "nightly"]
    rebuild(engine.journal, projections=[PROJECTION])
    assert prune(engine.journal, before=timedelta(0)).runs == 2


def test_says_archives_and_projections_that_it_cannot_reach_are_named(
    open_engine, open_journal, location, tmp_path
):
    @flow
    def greet(who: str) -> Node[Said]:
        return say("bot", f"Hello, {who}.", no_mention=True)

    inputs = Projection("inputs", version=1, schema="CREATE TABLE inputs (input TEXT)")
    inputs.on(RunStarted)(lambda tx, event: tx.execute("INSERT INTO inputs VALUES (?)", [str(event.labels)]))
    with Square.build(location, "We ship today."):
        engine = open_engine()
        engine.run(note("old"), labels=ADA)
        prune(engine.journal, before=timedelta(0), archive=tmp_path / "old.archive")
        said = engine.run(greet("Ada"), labels=ADA)
        engine.run(greet("Bob"), labels=BOB)
    with_its_code = open_journal(projections=[inputs])
    report = engine.select(labels=ADA).erase()
    assert (report.says, report.archives) == ((said.activity.id,), (str(tmp_path / "old.archive"),))
    assert "'inputs' keeps its rows" in report.notes[-1]
    Engine(with_its_code, worker=False).select(labels=ADA).erase()
    assert b"ada-lovelace" not in stored_bytes(location)
    with Engine(report.archives[0], worker=False) as archive:
        assert len(archive.select(labels=ADA).erase().erased) == 1
    assert b"ada-lovelace" not in stored_bytes(report.archives[0])


def test_cached_files_go_and_snapshots_for_restoring_are_named(open_engine, tmp_path):
    @action(cache=True, files=Files(writes=["letter.txt"]))
    def write_letter(who: str) -> None:
        calls.append(who)
        step().fs.write_text("letter.txt", f"Dear {who}")

    @action(tier="compensable", files=Files(writes=["list.txt"]))
    def list_it() -> None:
        step().fs.write_text("list.txt", "one more")

    (root := tmp_path / "work").mkdir()
    engine = open_engine(workspace=root)
    engine.run(write_letter("ada"), labels=ADA)
    engine.run(list_it(), labels=ADA)
    engine.run(write_letter("bob"), labels=BOB)
    assert len(open_engine().select(labels=ADA).erase(dry_run=True).snapshots) == 2
    assert len(engine.select(labels=ADA).erase().snapshots) == 1
    stored = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())
    assert b"Dear ada" not in stored
    engine.run(write_letter("bob"))
    assert calls == ["ada", "bob"]


def test_the_runs_of_the_first_release_are_found_and_erased(tmp_path):
    with Engine(shutil.copy(JOURNAL.with_stem("format-1"), tmp_path), worker=False) as engine:
        assert [run.id for run in engine.runs(status="suspended", id_prefix="tim")] == ["timer"]
        assert list(engine.journal.events(types=["flow.cached"]))
        everything = engine.select(since="2000-01-01")
        assert everything.erase().erased
        assert list(engine.journal.events(types=["flow.cached"])) == []
        assert verify(engine.journal, projections=[PROJECTION]).problems == []
