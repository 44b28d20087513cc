"""If one of these fails, a journal that someone already has would no longer work. Mend the product."""

import re
import shutil

import pytest

from flowkit import RunNotFound, Status
from journal import Journal, ManualClock, UnknownEvent
from journal.core.store import FORMAT
from journal.transfer import import_log
from projections import flows, verify
from square import Square
from square.flows import on_mention
from tools.evidence import parked
from tools.evidence.parked import HOUR, JOURNAL, WAITS, WRITTEN_AT, Times, worker
from tools.evidence.workload import PROJECTIONS, says, unfinished
from tools.harness.bank import deposit, envelopes
from tools.harness.processes import eventually, output_of

RESULTS = {
    "timer": None,
    "moment": None,
    "backoff": 2,
    "ask": "Ada",
    "confirm": "yes",
    "select": "blue",
    "json": [1, 2],
    "nested": "thought acted",
    "signal": "gone",
    "message": "second",
    "deferred": "called",
    "race": "gone",
    "park": None,
    "child": "gone",
    "queue": "SCENE",
    "poll": "ready",
    "job": "job for docs",
    "square": "2.0",
    "rate": "second",
    "in_doubt": "by hand",
    "running": "holder",
    "concurrency": "waiter",
    "held": "it is out",
}
ANSWERS = {"ask": "Ada", "confirm": True, "select": "blue", "json": [1, 2], "nested": "acted"}


@pytest.fixture(params=range(1, FORMAT + 1))
def file(request):
    return JOURNAL.with_stem(f"format-{request.param}")


@pytest.fixture
def pinned(file, tmp_path):
    with Journal(shutil.copy(file, tmp_path), clock=ManualClock(WRITTEN_AT)) as journal:
        yield journal


def test_it_holds_a_run_parked_on_each_kind_of_wait(pinned):
    pinned.attach(projections=PROJECTIONS, events=flows.EVENTS)
    assert verify(pinned).clean
    with worker(pinned, Times(good=True), worker=False) as engine:
        reasons = {step.wait.reason for on in WAITS for step in engine.handle(on).steps() if step.wait}
    assert reasons >= {"timer", "backoff", "question", "signal", "message", "child", "concurrency", "rate"}
    assert reasons >= {"in_doubt", "an inspection", "square"}
    unknown = {record.type for record in pinned.events() if isinstance(record.event, UnknownEvent)}
    assert not any(tag.startswith("flow.") for tag in unknown)


def test_this_version_finishes_every_run_and_repeats_no_step(pinned):
    times, square = Times(good=True), Square.open(pinned)
    ops = square.participant("ops")
    assert [say.body for say in says(square)][:2] == ["@rei is it ready?", "Voilà, \0 and \ufdd0 too."]
    assert square.participant("rei").catch().activities[0].body == "@greeter hello"
    ops.resume()
    [_, question] = ops.catch().activities
    ops.express("2.0", reply=question.id)

    triggers = [on_mention("greeter", parked.greet)]
    with worker(pinned, times, parked.renders.worker(str.upper), triggers=triggers) as engine:
        for on, answer in ANSWERS.items():
            engine.answer(engine.questions(run=on)[0].token, answer)
        for run in ("signal", "race", "undo", engine.runs(flow=parked.inner)[0].id):
            engine.signal(run, "go", "gone")
        assert not engine.send("message", "inbox", "first again", key="1")
        engine.send("message", "inbox", "second")
        parked.callback.succeed(engine, parked.callback.token_for("waiting", "deferred"), "called")
        engine.handle("park").resume()
        engine.handle("in_doubt").settle("wire", "by hand")
        pinned.clock.advance(4 * HOUR)
        engine.schedule("nightly", parked.echo("night"), cron="0 3 * * *")

        def all_have_ended():
            runs = unfinished(engine)
            assert not [run for run in runs if run.status in (Status.PLAN_CHANGED, Status.IN_DOUBT)]
            return not runs and {"night", "@greeter hello"} <= set(times.echoed)

        eventually(all_have_ended)
        assert {on: engine.handle(on).result() for on in WAITS if on != "undo"} == RESULTS
        with pytest.raises(KeyError):
            engine.handle("undo").result()
        assert engine.run(parked.remembered("kept"), id="completed") == "kept"
        assert engine.run(parked.remembered("kept")) == "kept"
        with pytest.raises(RunNotFound, match="pruned"):
            engine.start(parked.echo("long ago"), id="pruned")
    assert sorted(times.echoed) == ["@greeter hello", "night", "undone", "yes"]
    assert verify(pinned).clean


def test_its_export_imports_as_the_same_log(pinned, file):
    with Journal(":memory:") as imported, file.with_suffix(".jsonl").open("rb") as export:
        import_log(export, imported)
        assert envelopes(imported) == envelopes(pinned)


def test_it_tells_nothing_of_the_machine_that_wrote_it(file):
    text = file.read_bytes().decode("latin-1")
    assert set(re.findall(r"([\w.-]+):\d+:[0-9a-f]{8}\b", file.with_suffix(".jsonl").read_text())) == {
        "fixture"
    }
    assert not re.findall(r'["\s]/\w+/\w+|site-packages', text)


def test_format_1_is_raised_by_the_first_commit_and_by_nothing_before_it(tmp_path):
    def formats():
        source = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(sys.argv[2]).fetchone())"
        return output_of(source, path, "SELECT format, user_version FROM journal_head, pragma_user_version")

    with Journal(path := shutil.copy(JOURNAL.with_stem("format-1"), tmp_path)) as journal:
        assert len(list(journal.events())) > 200
        with pytest.raises(KeyError), journal.write():
            raise KeyError
        assert formats() == "1 1"
        deposit(journal, "rei", 5)
        assert formats() == "2 2"
