"""Names of the greatest length, in characters of four bytes that do not compress, fit in every index."""

import random

import pytest

from flowkit import Engine, Node, action, ask, flow, receive, wait_for
from journal import Journal
from projections import rebuild, verify
from square import Square
from tools.harness.processes import eventually


def longest(seed):
    return "".join(map(chr, random.Random(seed).choices(range(0x20000, 0x2A6D0), k=256)))


ID, NAME, KEY, POOL = map(longest, range(4))


@pytest.fixture(params=["file", "server"])
def where(request, location, tmp_path):
    return location if request.param == "server" else tmp_path / "test.journal"


@action(name=longest("action"), concurrency=1, rate=(100, 1), cache=True, idempotency_key=KEY)
def limited() -> int:
    return 1


@action(name=longest("remote"), pool=POOL)
def remote() -> int:
    return 2


@flow(name=longest("flow"))
def everything() -> Node[str]:
    return (
        limited()
        .then(remote())
        .then(receive(NAME, int))
        .then(wait_for(NAME, int))
        .then(ask("Why?", name=KEY[:250]))
    )


def test_a_run_with_its_messages_signals_limits_and_children(where):
    with Engine(where, flows=[everything], pools=[POOL]) as engine:
        handle = engine.start(everything(), id=ID)
        keys = [KEY, KEY, KEY[:-1] + "a", KEY[:100], KEY[:100]]
        assert [engine.send(ID, NAME, 1, key=key) for key in keys] == [True, False, True, True, False]
        assert engine.signal(ID, NAME, 2)
        [question] = eventually(engine.questions)
        engine.answer(question.token, "Because.")
        assert handle.result() == "Because."
        assert verify(engine.journal).clean
        rebuild(engine.journal)
        assert not engine.send(ID, NAME, 1, key=KEY)


def test_participants_who_listen_and_speak_to_each_other(where):
    with Journal(where) as journal, Square.build(journal, "A project.") as square:
        one, other = square.join(ID), square.join(NAME)
        one.listen(NAME)
        other.catch()
        other.express(f"@{ID} hello")
        assert [activity.actor for activity in one.catch().activities] == [NAME]
        assert verify(journal).clean
