"""Starting many runs in one commit."""

import asyncio
import signal

import pytest

from flowkit import Engine, IdentityConflict, Limit, Node, PlanError, Refused, action, flow, wait_for
from flowkit.testing import TestEngine
from tests.support.running import calls, note
from tools.harness.processes import python


@flow(concurrency=Limit(1, key=lambda what: what))
def limited(what: str) -> Node[str]:
    return note(what)


@pytest.mark.parametrize("max_runs", [3, 1000])
def test_they_share_a_commit_and_their_handles_are_in_order(open_engine, max_runs):
    engine, words = open_engine(max_runs=max_runs), [*"abcab" * 4]
    nodes = ((limited if n % 2 else note)(word) for n, word in enumerate(words))
    handles = engine.start_many(nodes, labels={"batch": "1"}, priority=3, deadline=3600)
    assert [handle.result() for handle in handles] == words
    assert len({record.transaction for record in engine.journal.events(types=["flow.started"])}) == 1
    found = engine.runs(labels={"batch": "1"})
    assert [(run.priority, run.deadline - run.started_at) for run in found] == [(3, 3_600_000)] * 20
    assert engine.start_many([]) == []


def test_with_ids_it_is_safe_to_repeat(location):
    async def main():
        async with Engine(location) as engine:
            for words in ("ab", "abca"):
                handles = await engine.astart_many(map(note, words), ids=list(words))
                assert await asyncio.gather(*handles) == [handle.id for handle in handles] == list(words)

    asyncio.run(main())
    assert calls == [*"abc"]


@pytest.mark.parametrize(
    ("nodes", "ids", "error", "said"),
    [
        (lambda: note("a"), None, PlanError, "takes a list of calls"),
        (lambda: note, None, PlanError, "takes a list of calls"),
        (lambda: [note("a"), note], None, PlanError, "call it"),
        (lambda: [note("a"), note("b")], ["a"], Refused, "2 calls and 1 ids"),
        (lambda: [note("a"), note("b")], "ab", Refused, "takes a list"),
        (lambda: [note("a"), note("b")], {"a", "b"}, Refused, "in the order of the calls"),
        (lambda: [note("a"), note("b")], ["a", None], Refused, "an id"),
        (lambda: [note("a"), note("b")], ["a", "a"], IdentityConflict, "'a'"),
        (lambda: [note("a"), note("b")], ["a", "taken"], IdentityConflict, "'taken'"),
    ],
)
def test_if_one_is_refused_none_is_started(open_engine, nodes, ids, error, said):
    engine = open_engine(max_runs=2)
    engine.run(note("first"), id="taken")
    with pytest.raises(error, match=said):
        engine.start_many(nodes(), ids=ids)
    assert [handle.result() for handle in engine.start_many(map(note, "yz"))] == ["y", "z"]
    assert (calls, len(engine.runs())) == (["first", "y", "z"], 3)


@pytest.mark.parametrize("starting", ["engine.start_many(nodes)", "list(map(engine.start, nodes))"])
def test_what_has_been_started_survives_a_kill_that_follows_at_once(location, starting):
    source = f"""
        import os, signal, sys
        from flowkit import Engine
        from tests.support.running import note

        engine, nodes = Engine(sys.argv[1]), [note(str(n)) for n in range(50)]
        {starting}
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with python(source, location) as process:
        assert process.wait() == -signal.SIGKILL
    with Engine(location, flows=[note]) as engine:
        assert [engine.handle(run.id).result() for run in engine.runs()][::-1] == list(map(str, range(50)))


def test_a_crash_at_any_commit_leaves_each_run_once():
    for engine in TestEngine.crashing_at_every_commit():
        assert [handle.result() for handle in engine.start_many(map(limited, "aba"))] == [*"aba"]
        assert len(engine.runs()) == 3


def test_those_that_a_step_starts_are_its_children(engine):
    @flow
    def waiting() -> Node[None]:
        return wait_for("go", None)

    @action
    def spawn() -> list[str]:
        return [handle.id for handle in engine.start_many(waiting() for _ in range(3))]

    children = engine.run(spawn(), id="parent")
    assert [engine.handle(id).info().parent for id in children] == ["parent"] * 3
