"""Reuse across runs, compensable steps, and the upkeep of the workspace's store."""

import asyncio
import os
import shutil
from datetime import timedelta

import pytest

from flowkit import CachePolicy, Files, RetryPolicy, action, flow, gather, step, sweep, wait_for
from flowkit.testing import TestEngine
from flowkit.workspace import (
    CacheConflict,
    CacheEnvironment,
    SnapshotBoundaryRequired,
    Tree,
    UndeclaredWrite,
    Workspace,
    WorkspaceFailed,
)
from tests.support.running import calls, events_of, parked


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/page.txt").write_text("hello")
    return tmp_path / "work"


@pytest.fixture
def builder(root):
    with TestEngine(workspace=root) as engine:
        yield engine


def counter(**options):
    """Return an action whose result says how many calls have really run."""

    @action(**options)
    async def count(what: str = "") -> int:
        calls.append(what)
        return len(calls)

    return count


def render_page() -> int:
    calls.append("render")
    text = step().fs.read_text("page.txt")
    step().fs.write_text("site/page.html", text.upper())
    return len(text)


PAGE = Files(reads=["page.txt"], writes=[Tree("site")])
render = action(render_page, cache=True, files=PAGE)


def test_a_hit_does_not_set_back_another_steps_file_under_the_same_pattern(builder, root):
    @action(cache=True, files=lambda name: Files(reads=[f"{name}.txt"], writes=["site/*.html"]))
    def publish(name: str) -> None:
        step().fs.write_text(f"site/{name}.html", step().fs.read_text(f"{name}.txt"))

    (root / "other.txt").write_text("other")
    for text in ("first", "second"):
        (root / "page.txt").write_text(text)
        for name in ("page", "other"):
            builder.run(publish(name), id=f"{name} {text}")
        assert (root / "site/page.html").read_text() == text


def test_a_cached_result_serves_later_runs_and_engines_with_the_same_input(open_engine):
    count = counter(cache=True)
    assert [open_engine().run(count(what)) for what in "aab"] == [1, 1, 2]
    engine = open_engine()
    engine.run(count("a"), id="hit")
    assert engine.handle("hit").steps()[0].cached
    assert engine.run(counter(cache=True, version=2)("a")) == 3
    assert engine.run(counter()("a")) == 4


def test_a_failure_is_never_shared(virtual):
    @action(cache=True)
    async def second_time_lucky() -> int:
        calls.append("try")
        return 1 // (len(calls) - 1)

    with pytest.raises(ZeroDivisionError):
        virtual.run(second_time_lucky())
    assert virtual.run(second_time_lucky()) == 1


def test_a_result_as_old_as_its_ttl_hits_and_an_older_one_is_replaced(virtual):
    count = counter(cache=CachePolicy(ttl=60))
    results = []
    for wait in (0, 60, 0.001, 60):
        virtual.advance(wait)
        results.append(virtual.run(count()))
    assert results == [1, 1, 2, 2]


def test_a_hit_stands_on_replay_after_its_entry_has_expired(virtual):
    count = counter(cache=CachePolicy(ttl=60))
    virtual.run(count())
    waits = flow(lambda: gather([count(), wait_for("go")]), name="waits")
    handle = parked(virtual.start(waits()))
    virtual.advance(3600)
    virtual.signal(handle.id, "go")
    assert handle.result() == [1, None]


@pytest.mark.parametrize(
    ("scope", "results"), [("run", [1, 2, 3]), ("flow", [1, 1, 2]), ("shared", [1, 1, 1])]
)
def test_a_scope_says_how_far_a_result_reaches(virtual, scope, results):
    count = counter(cache=CachePolicy(scope=scope))
    one, other = (flow(lambda: count().then(count()), name=name) for name in ("one", "other"))
    assert [virtual.run(node) for node in (one(), one(), other())] == results


def test_a_result_is_not_shared_across_ceilings(virtual):
    count = counter(cache=True)
    assert [virtual.run(node) for node in (count(), flow(lambda: count(), name="f", capabilities=[])())] == [
        1,
        2,
    ]


def test_reordering_layers_changes_cache_keys_and_never_a_steps_own_key(open_engine):
    @action
    async def own_key() -> str:
        return step().idempotency_key

    count = counter(cache=True)
    environments = [
        CacheEnvironment(layers=layers) for layers in (["gcc", "libc"], ["libc", "gcc"], ["gcc", "libc"])
    ]
    assert [open_engine(cache_environment=each).run(count()) for each in environments] == [1, 2, 1]
    keys = set()
    for environment in environments:
        with TestEngine(cache_environment=environment) as engine:
            keys.add(engine.run(own_key(), id="run"))
    assert len(keys) == 1


def test_a_text_key_belongs_to_its_action_and_an_object_key_survives_a_new_name(virtual):
    def run(name, key):
        return virtual.run(counter(name=name, cache=True, idempotency_key=key)(f"ignored {name}"))

    assert [run("old", "k"), run("new", "k"), run("old", "k")] == [1, 2, 1]
    assert [run("old", {"a": 1, "b": 2}), run("new", {"b": 2, "a": 1})] == [3, 3]
    assert run("old", '{"a":1,"b":2}') == 4


def test_a_key_alone_is_shared_within_a_run_and_across_runs_only_when_all_is_declared(open_engine, root):
    keyed = counter(idempotency_key="k")
    twice = flow(lambda: keyed("a").then(keyed("b")), name="twice")
    engine = open_engine(workspace=root, cache_environment=CacheEnvironment(layers=["v1"]))
    assert [engine.run(twice()), engine.run(twice())] == [1, 2]
    declared = counter(name="declared", idempotency_key="k", files=Files(reads=["page.txt"]))
    assert [engine.run(declared()), engine.run(declared())] == [3, 3]
    engine.close()
    bare = open_engine(workspace=root)
    assert [bare.run(declared()), bare.run(declared())] == [4, 5]


@pytest.mark.parametrize("nondeterministic", [False, True])
def test_two_results_under_one_key_conflict_unless_the_first_may_stand(virtual, nondeterministic):
    @action(cache=CachePolicy(nondeterministic=nondeterministic))
    async def roll() -> str:
        calls.append("roll")
        while len(calls) < 2:
            await asyncio.sleep(0)
        return step().address

    both = flow(lambda: gather([roll(), roll()]), name="both")
    if nondeterministic:
        assert len(set(virtual.run(both()))) == 1
    else:
        with pytest.raises(CacheConflict, match="nondeterministic=True"):
            virtual.run(both())


def test_a_step_that_is_retried_by_hand_really_runs_and_renews_the_entry(virtual):
    count = counter(cache=True)
    virtual.run(count(), id="run")
    virtual.handle("run").retry(from_step="count")
    assert [virtual.handle("run").result(), virtual.run(count())] == [2, 2]


def test_a_hit_restores_outputs_and_a_changed_read_is_a_miss(builder, root):
    builder.run(render())
    (root / "site/page.html").write_text("edited")
    (root / "site/stray").touch()
    assert builder.run(render()) == 5
    assert {path.name: path.read_text() for path in (root / "site").iterdir()} == {"page.html": "HELLO"}
    for text in ("changed", "hello"):
        (root / "page.txt").write_text(text)
        assert builder.run(render()) == len(text)
        assert (root / "site/page.html").read_text() == text.upper()
    assert calls == ["render", "render"]


@pytest.mark.parametrize("harm", [lambda blob: blob.write_text("rot"), lambda blob: blob.unlink()])
def test_damaged_or_missing_outputs_are_built_again_and_then_serve(builder, root, harm):
    builder.run(render())
    harm(next(blob for blob in (root / ".flowkit/blobs").iterdir() if blob.read_text() == "HELLO"))
    for _ in range(2):
        shutil.rmtree(root / "site")
        builder.run(render())
        assert (root / "site/page.html").read_text() == "HELLO"
    assert calls == ["render", "render"]


def test_a_step_that_has_succeeded_is_not_rerun_when_the_store_is_lost(builder, root):
    handle = parked(builder.start(flow(lambda: gather([render(), wait_for("go")]), name="waits")()))
    shutil.rmtree(root / ".flowkit")
    builder.signal(handle.id, "go")
    assert (handle.result(), calls) == ([5, None], ["render"])


def test_a_cached_build_is_right_wherever_the_worker_dies(root):
    for engine in TestEngine.crashing_at_every_commit(workspace=root):
        engine.run(render())
        shutil.rmtree(root / "site")
        assert engine.run(render()) == 5
        assert (root / "site/page.html").read_text() == "HELLO"
        assert len(events_of(engine, "cached")) == 1


def test_an_undeclared_write_fails_a_hard_step_and_is_recorded_for_an_expected_one(builder, root):
    def scribble() -> None:
        calls.append("scribble")
        (root / f"stray{len(calls)}").touch()

    with pytest.raises(UndeclaredWrite, match="stray1"):
        builder.run(action(scribble, cache=True, files=Files(), retry=RetryPolicy())())
    for _ in range(2):
        builder.run(action(scribble, cache=True, files=Files(mode="expected"))())
    deviations = [event.deviations for event in events_of(builder, "step.completed")]
    assert deviations == [("undeclared_write: stray2",), ("undeclared_write: stray3",)]


def appender(root, *, failures=0, **options):
    @action(tier="compensable", **options)
    def append() -> None:
        calls.append((root / "page.txt").read_text())
        (root / "page.txt").write_text(f"{calls[-1]}!")
        if len(calls) <= failures:
            (root / "debris").touch()
            raise ConnectionError

    return append


def test_each_retry_of_a_compensable_step_starts_from_its_first_snapshot(builder, root):
    builder.run(appender(root, failures=2, retry=RetryPolicy())())
    assert calls == ["hello"] * 3
    assert not (root / "debris").exists()
    assert events_of(builder, "step.completed")[0].changed == ("page.txt",)


def test_a_compensable_step_takes_effect_once_wherever_the_worker_dies(root):
    reruns = 0
    for engine in TestEngine.crashing_at_every_commit(workspace=root):
        calls.clear()
        (root / "page.txt").write_text("hello")
        engine.run(appender(root)())
        assert (root / "page.txt").read_text() == "hello!"
        reruns += len(calls) - 1
    assert reruns == 1


def test_a_compensable_step_needs_a_workspace(virtual, root):
    with pytest.raises(SnapshotBoundaryRequired, match="workspace="):
        virtual.run(appender(root, retry=RetryPolicy())())
    assert calls == []


def test_a_failing_snapshot_stops_the_code(root):
    (root / ".flowkit").mkdir()
    (root / ".flowkit/blobs").touch()
    with TestEngine(workspace=root) as engine, pytest.raises(WorkspaceFailed, match="could not snapshot"):
        engine.run(appender(root, failures=1, retry=RetryPolicy())())
    assert calls == []


def test_a_failing_comparison_ends_the_retries(builder, root):
    @action(tier="compensable", retry=RetryPolicy())
    def spoil_the_store() -> None:
        calls.append("spoil")
        shutil.rmtree(root / ".flowkit/blobs")
        raise ConnectionError

    with pytest.raises(WorkspaceFailed, match="could not compare"):
        builder.run(spoil_the_store())
    assert calls == ["spoil"]


def age(root, days):
    for mark in [*root.glob(".flowkit/used/*"), *root.glob(".flowkit/replaced/*")]:
        os.utime(mark, (mark.stat().st_mtime - days * 86400,) * 2)


def stored(root):
    return {blob.read_text() for blob in (root / ".flowkit/blobs").iterdir()}


def test_a_sweep_drops_the_outputs_that_no_hit_has_wanted_lately(builder, root):
    assert sweep(builder.journal, Workspace(root)).files == 0
    for text in ("old", "reused"):
        (root / "page.txt").write_text(text)
        builder.run(render())
    age(root, 31)
    builder.run(render())
    swept = sweep(builder.journal, Workspace(root))
    assert (swept.files, "OLD" in stored(root), "REUSED" in stored(root)) == (2, False, True)
    assert swept.bytes > len("OLD")
    calls.clear()
    for text in ("reused", "old"):
        (root / "page.txt").write_text(text)
        builder.run(render())
    assert (calls, (root / "site/page.html").read_text()) == (["render"], "OLD")


def test_a_sweep_keeps_a_snapshot_for_as_long_as_its_step_could_be_retried(builder, root):
    handle = builder.start(appender(root, failures=1)())
    with pytest.raises(ConnectionError):
        handle.result()
    age(root, 365)
    assert sweep(builder.journal, Workspace(root)).files == 0
    handle.retry()
    handle.result()
    assert (root / "page.txt").read_text() == "hello!"
    age(root, 31)
    sweep(builder.journal, Workspace(root))
    assert stored(root) == set()
    assert [*root.glob(".flowkit/changes/*"), *root.glob(".flowkit/replaced/*")] == []


def test_a_sweep_refuses_an_age_at_which_a_starting_step_could_lose_its_snapshot(builder, root):
    with pytest.raises(ValueError, match="at least 60 seconds"):
        sweep(builder.journal, Workspace(root), unused_for=timedelta(0))
