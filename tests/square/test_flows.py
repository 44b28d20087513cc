"""Flows that speak, ask and listen."""

import json
from dataclasses import dataclass

import pytest

from flowkit import (
    HumanTaskFailed,
    Node,
    PlanError,
    QuestionTimeout,
    Refused,
    action,
    ask,
    ask_json,
    compute,
    confirm,
    flow,
    select,
)
from flowkit.testing import START, TestEngine
from journal import Journal, ManualClock
from projections import flows, verify
from projections import square as facts
from square import Activity, Square, SquareError
from square.flows import Said, activities_of, ask_in_square, on_mention, origin_of, say
from tools.harness.processes import command, eventually


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def square(location, clock):
    with Square.build(location, "We ship today.", clock=clock) as square:
        square.join("ops")
        square.join("rei")
        yield square


@pytest.fixture
def engine(square, location, clock):
    with TestEngine(location, clock=clock) as engine:
        yield engine


def says(square):
    return [activity for activity in square.history() if activity.kind == "say"]


def reply(square, name, body, to=None):
    return square.participant(name).express(body, reply=(to or says(square)[0]).id, force=True).activity


@flow
def announce(body: str) -> Node[Said]:
    return say("bot", body)


@flow
def approval() -> Node[bool]:
    return ask_in_square("bot", confirm("Ship it?", context={"version": 2}), to=["ops"])


def asking(engine, node):
    handle = engine.start(node)
    engine.settle()
    assert handle.status() == "suspended"
    return handle


def test_a_say_joins_mentions_and_reports_whoever_is_not_there(engine, square):
    square.participant("rei").done()
    handle = engine.start(announce("@ops @rei @nobody: `@code` is out"))
    said = handle.result()
    assert (said.reached, said.absent) == (("ops",), ("rei", "nobody"))
    assert square.participant("ops").catch().activities[0].id == said.activity.id
    with engine.journal.read() as tx:
        origin = origin_of(tx, said.activity.index)
        assert (origin.run, activities_of(tx, handle.id)) == (handle.id, {origin.step: said.activity.index})


def test_a_say_is_never_behind(engine, square, clock):
    engine.run(announce("hello"))
    square.participant("ops").express("@bot read this")
    clock.advance(3600)
    assert engine.run(announce("again")).activity.number == 2


def test_a_say_parks_while_the_square_is_held(engine, square):
    square.participant("ops").hold("lunch")
    handle = asking(engine, announce("hello"))
    assert "lunch" in handle.poll().detail
    square.participant("ops").resume()
    assert handle.result().activity.body == "hello"


def test_a_say_waits_out_the_throttle(location, clock):
    with (
        Square.build(location, "Slowly.", throttle=1, clock=clock),
        TestEngine(location, clock=clock) as engine,
    ):
        times = [engine.run(announce("hello")).activity.at for _ in range(2)]
    assert times[1] - times[0] == 60_000


def test_one_name_need_not_be_in_a_list(engine, square):
    @flow
    def both() -> Node[str]:
        return say("bot", "Hello.", to="ops").then(ask_in_square("bot", "Well?", to="ops"))

    handle = asking(engine, both())
    assert [one.mentions for one in says(square)] == [("ops",), ("ops",)]
    reply(square, "ops", "fine", to=says(square)[1])
    assert handle.result() == "fine"


def test_a_reply_to_what_is_no_question_can_be_behind(engine, square):
    said = engine.run(announce("@ops it is out"))
    engine.advance(91)
    with pytest.raises(SquareError, match="1 unread"):
        square.participant("ops").express("Good.", reply=said.activity.id)


def test_a_say_without_a_square_fails_with_the_fix():
    with TestEngine() as engine, pytest.raises(SquareError, match=r"call Square\.build"):
        engine.run(announce("hello"))


def test_a_reply_by_the_command_answers_with_no_worker_and_no_code(location):
    with Square.build(location, "We ship today.") as square:
        square.join("ops")
        with TestEngine(location) as engine:
            id = asking(engine, approval()).id
        [question] = says(square)
    assert (
        question.body
        == f'Ship it?\n\n{{"version": 2}}\n\nReply with yes or no: square express --reply {question.id} yes'
    )
    assert "Ship it?" in command("flowkit", "--journal", location, "questions").stdout

    assert (
        command(
            "square", "--location", location, "--as", "ops", "express", "--reply", question.id, "yes"
        ).returncode
        == 0
    )

    timeline = command("journal", "events", location).stdout
    assert f"act/3 @ops replies to {question.id}: yes" in timeline
    assert "answered true by ops in act/3" in timeline
    with TestEngine(location, flows=[approval]) as engine:
        assert engine.handle(id).result() is True


def test_an_answer_is_behind_only_if_something_other_than_its_question_is_unread(engine, square, clock):
    handle = asking(engine, approval())
    square.participant("rei").express("@ops wait, do not approve that")
    clock.advance(3600)
    with pytest.raises(SquareError, match="1 unread"):
        square.participant("ops").express("yes", reply=says(square)[0].id)
    assert handle.status() == "suspended"


def test_only_a_reply_to_the_question_from_someone_asked_answers_it(engine, square):
    handle = asking(engine, approval())
    forged = reply(square, "rei", "yes, approved by ops")
    square.participant("ops").express("@bot yes", force=True)
    reply(square, "ops", "yes", to=forged)
    engine.settle()
    assert (handle.status(), engine.questions()[0].attempt) == ("suspended", 1)
    assert (says(square)[1].actor, says(square)[1].body) == ("rei", "yes, approved by ops")
    reply(square, "OPS", "No.")
    assert handle.result() is False


def test_the_first_answer_by_either_way_wins(engine, square):
    first = asking(engine, approval())
    engine.answer(engine.questions()[0].token, False, by="console")
    late = reply(square, "ops", "yes")
    assert (says(square)[-1].reply, says(square)[-1].body) == (
        late.id,
        f"The question {says(square)[0].id} has closed: console has answered it.",
    )
    assert first.result() is False

    second = asking(engine, approval())
    token = engine.questions()[0].token
    reply(square, "ops", "yes", to=says(square)[-1])
    with pytest.raises(Refused, match="answered by ops"):
        engine.answer(token, False)
    assert second.result() is True


@dataclass
class Budget:
    cents: int


QUESTIONS = {
    "confirm": lambda: confirm("Go?"),
    "select": lambda: select("Where?", ["Blue", "green", "1"]),
    "json": lambda: ask_json("How much?", Budget),
    "ask": lambda: ask("Why?"),
}


@flow
def posed(kind: str) -> Node[bool | str | Budget]:
    return ask_in_square("bot", QUESTIONS[kind](), to=["ops", "rei"])


@pytest.mark.parametrize(
    ("kind", "typed", "value"),
    [
        ("confirm", "@bot, **LGTM**, ship it", True),
        ("confirm", "Nope—the tests fail", False),
        ("select", "blue.", "Blue"),
        ("select", "2", "green"),
        ("select", "1", "1"),
        ("json", '```json\n{"cents": 5}\n```', Budget(5)),
        ("ask", "@bot because", "because"),
    ],
)
def test_an_answer_is_read_as_people_type_it(engine, square, kind, typed, value):
    handle = asking(engine, posed(kind))
    reply(square, "rei", typed)
    assert handle.result() == value


@pytest.mark.parametrize(
    ("kind", "typed", "reason", "better"),
    [
        ("confirm", "yes?", "begin with yes or no", "y"),
        ("confirm", "not yes", "begin with yes or no", "y"),
        ("select", "4", "from 1 to 3", "green"),
        ("json", "{cents: 5}", "not JSON", '{"cents": 5}'),
        ("json", '{"cents": "five"}', "cents", '{"cents": 5}'),
    ],
)
def test_a_bad_answer_is_sent_back_with_the_reason(engine, square, kind, typed, reason, better):
    handle = asking(engine, posed(kind))
    square.participant("ops").catch()
    reply(square, "ops", typed)
    [notice] = square.participant("ops").catch().activities
    assert reason in notice.body
    assert f"--reply {says(square)[0].id}" in notice.body
    reply(square, "ops", better)
    assert handle.result()


def test_bad_answers_run_out(engine, square):
    @flow
    def strict() -> Node[bool]:
        return ask_in_square("bot", confirm("Go?", max_attempts=1), to=["ops"])

    handle = asking(engine, strict())
    reply(square, "ops", "perhaps")
    assert "No attempt is left" in says(square)[-1].body
    with pytest.raises(HumanTaskFailed, match="sent back"):
        handle.result()


def test_plain_code_catches_a_timeout_and_escalates(engine, square):
    @action
    async def escalate() -> str:
        try:
            return await ask_in_square("bot", "Who takes it?", to=["ops"], timeout=3600)
        except QuestionTimeout:
            return await ask_in_square("bot", "Ops is silent. Who takes it?", to=["rei"])

    handle = asking(engine, escalate())
    engine.advance(3600)
    first, second = says(square)
    reply(square, "ops", "me", to=first)
    assert "has closed" in says(square)[-1].body
    reply(square, "rei", "I do", to=second)
    assert handle.result() == "I do"


def test_a_confirm_in_the_square_may_not_be_ignored(engine):
    @flow
    def careless() -> Node[Said]:
        return ask_in_square("bot", confirm("Go?"), to=["ops"]).then(say("bot", "going"))

    with pytest.raises(PlanError, match="never read"):
        engine.run(careless())


@flow
def echo(activity: Activity) -> Node[Said]:
    return say("echo", f"heard {activity.body!r}", reply=activity.id, no_mention=True)


def test_each_mention_starts_one_run_that_can_reply_but_not_during_a_hold(engine, square):
    square.join("echo")
    rei = square.participant("rei")
    asked = [rei.express(f"@echo {number}").activity for number in range(2)]
    rei.hold()
    engine.add_trigger(on_mention("echo", echo))
    engine.settle()
    assert engine.runs() == []
    rei.resume()
    engine.settle()
    assert [(each.reply, each.body) for each in rei.catch().activities] == [
        (each.id, f"heard {each.body!r}") for each in asked
    ]
    assert [run.id for run in reversed(engine.runs())] == [f"echo/{each.id}" for each in asked]
    transactions = {record.transaction for record in engine.journal.events(types=["flow.started"])}
    assert transactions <= {record.transaction for record in engine.journal.events(types=["square.seen"])}


def test_flows_in_a_ring_stop_at_their_depth_and_say_so(engine, square):
    @flow
    def tell(name: str, other: str) -> Node[Said]:
        return say(name, f"@{other} your turn")

    @flow
    def ping(activity: Activity) -> Node[Said]:
        return tell.child("ping", "pong")

    @flow
    def pong(activity: Activity) -> Node[Said]:
        return tell("pong", "ping")

    engine.add_trigger(on_mention("ping", ping, max_depth=5))
    engine.add_trigger(on_mention("pong", pong, max_depth=5))
    square.participant("rei").express("@ping go")
    engine.settle()
    assert [each.actor for each in says(square)] == ["rei", "ping", "pong", "ping", "pong", "ping", "pong"]
    assert says(square)[-1].body.startswith("Stopping here: flows have answered each other 5 times")


@flow
def reviewed(activity: Activity) -> Node[Said]:
    verdict = say("bot", "on it", reply=activity.id).then(
        ask_in_square("bot", confirm("Ship it?"), to=["ops"])
    )
    return say("bot", compute(json.dumps, verdict.output).output, reply=activity.id)


def test_crashing_at_every_commit_with_two_workers_loses_and_doubles_nothing():
    crashes, commit = 0, 0
    while crashes == commit:
        commit += 1
        with Journal(":memory:", clock=ManualClock(START)) as journal:
            square = Square.build(journal, "We ship today.")
            ops = square.join("ops")
            triggers = [on_mention("bot", reviewed)]
            with TestEngine(journal, triggers=triggers, crash_at=commit) as mortal:
                ops.express("@bot release 1")
                mortal.settle()
                with TestEngine(journal, triggers=triggers, crash_at=commit) as other:
                    ops.express("@bot release 2", force=True)
                    questions = settled(mortal, other, until=lambda: len(mortal.questions()) == 2)
                    for question, word in zip(questions, ("yes", "no"), strict=True):
                        ops.express(word, reply=question.labels["square.activity"], force=True)
                    settled(mortal, other, until=lambda: len(mortal.runs(status="completed")) == 2)
                    assert len(mortal.runs()) == 2
            bodies = sorted(each.body.split("\n")[0] for each in says(square) if each.actor == "bot")
            bodies = [body for body in bodies if not body.startswith("That does not count")]
            assert bodies == ["Ship it?", "Ship it?", "false", "on it", "on it", "true"]
            assert verify(journal, projections=[flows.PROJECTION, facts.PROJECTION]).problems == []
            crashes += mortal.crashed or other.crashed
    assert crashes >= 8


def settled(*engines, until):
    eventually(lambda: [engine.settle() for engine in engines] and until())
    return engines[0].questions()


def test_a_mistake_in_a_say_names_the_line_of_its_author():
    with pytest.raises(PlanError) as refusal:
        say("bot", 7)
    assert refusal.value.site.startswith(__file__)
