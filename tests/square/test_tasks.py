"""Tasks that flows hand out, and what a speaker is told when a say does not count."""

import json

import pydantic
import pytest

from flowkit import Node, QuestionTimeout, action, ask_json, confirm, flow
from flowkit.testing import TestEngine
from square import SquareError
from square.flows import ask_in_square, task_in_square


class Review(pydantic.BaseModel):
    score: int

    @pydantic.field_validator("score")
    @classmethod
    def in_range(cls, score):
        if score > 5:
            raise ValueError("five at most")
        return score


@pytest.fixture
def square(build):
    return build("aoi", "rei")[0]


@pytest.fixture
def aoi(square):
    return square.participant("aoi")


@pytest.fixture
def engine(square, location, clock):
    with TestEngine(location, clock=clock) as engine:
        yield engine


@pytest.fixture
def start(engine, square):
    """Start a run, and return it with the id of what it said last."""

    def start(node):
        run = engine.start(node)
        engine.settle()
        return run, square.history(limit=1)[0].id

    return start


@flow
def work(to: str = "aoi", text: str = "Mend the build.") -> Node[str]:
    return task_in_square("lead", text, to=to)


@flow
def review() -> Node[Review]:
    return task_in_square("lead", "Review it.", to="aoi", returns=Review)


@flow
def approval(to: str = "aoi") -> Node[bool]:
    return ask_in_square("lead", confirm("Ship it?"), to=[to])


def test_progress_is_not_the_result_and_uses_no_attempt(engine, start, aoi):
    run, task = start(work())
    for body in ["On it.", "Done with the first half.", "The result: soon", "Results follow"] * 3:
        said = aoi.express(body, reply=task)
        assert (said.notice, f"square finish {task}" in said.reminder) == (None, True)
    engine.settle()
    assert run.status() == "suspended"
    assert aoi.finish(task, "Mended: it was @nobody's typo.").notice is None
    assert run.result() == "Mended: it was @nobody's typo."
    assert (
        aoi.finish(task, "Again.").notice.activity.body == f"The task {task} has closed: aoi has finished it."
    )


@pytest.mark.parametrize(
    "mark",
    [
        "Result: ",
        "RESULT:\r\n",
        "**Result:** ",
        "**Result**: ",
        "@lead, result: ",
        "## Result:\n",
        "Result\uff1a",
    ],
)
def test_a_reply_that_is_marked_as_the_result_finishes_it(start, aoi, mark):
    run, task = start(work())
    aoi.express(f"{mark}*all* green", reply=task)
    assert run.result() == "*all* green"


def test_the_command_finishes_a_long_task_whose_every_preview_says_how(start, cli, clock):
    run, task = start(work(text="Mend the build.\n" * 3000))
    clock.advance(30)
    for words in (["history"], ["status"], ["express", "@rei hello"], ["catch", "--now"]):
        assert (
            f"`square finish {task} 'RESULT'`, or start a reply with \"Result:\"."
            in cli("--as", "aoi", *words).out
        )
    assert "is still open" in cli("--as", "aoi", "express", "--reply", task, "On it.").out
    assert cli("--as", "aoi", "finish", task, stdin=b"\xef\xbb\xbf- one\r\n- two\r\n").code == 0
    assert run.result() == "- one\n- two"


def test_a_result_that_does_not_fit_is_sent_back_by_the_command_or_by_the_worker(
    engine, start, aoi, cli, clock
):
    run, task = start(review())
    ran = cli("--as", "aoi", "finish", task, "Looks fine.")
    assert (ran.code, "That is not the result: it is not JSON" in ran.out) == (1, True)
    aoi.catch()
    too_high = aoi.finish(task, '{"score": 9}')
    engine.settle()
    clock.advance(3600)
    [notice] = aoi.catch().activities
    assert (notice.reply, "five at most" in notice.body) == (too_high.activity.id, True)
    aoi.finish(notice.id, '```json\r\n{"score": 4}\r\n```')
    assert run.result() == Review(score=4)


def test_an_answer_from_outside_that_the_worker_sends_back_is_reported_to_those_asked(engine, start, aoi):
    @flow
    def scored() -> Node[Review]:
        return ask_in_square("lead", ask_json("Score?", Review, max_attempts=1), to=["aoi"])

    run, question = start(scored())
    engine.answer(engine.questions()[0].token, {"score": 9})
    engine.settle()
    notice = aoi.catch().activities[-1]
    assert (notice.reply, "five at most" in notice.body, run.status()) == (question, True, "failed")
    assert notice.body.endswith("No attempt is left.")


def test_only_the_assignee_finishes_and_only_a_task(engine, start, square, aoi, cli):
    run, task = start(work())
    _, question = start(approval())
    for name, id, result, cause in [
        ("rei", task, "Mine.", "a task for @aoi"),
        ("aoi", question, "yes", "not a task"),
        ("aoi", "act/99", "Fine.", "not a task"),
        ("aoi", "7", "Fine.", "act/12"),
        ("aoi", task, " ", "blank"),
    ]:
        ran = cli("--as", name, "finish", id, result)
        assert (ran.code, cause in ran.err) == (2, True)
    assert (
        "a task for aoi" in square.participant("rei").express("Result: mine", reply=task).notice.activity.body
    )
    assert "nothing follows" in aoi.express("Result:", reply=task).notice.activity.body
    engine.settle()
    assert run.status() == "suspended"


def test_plain_code_hands_a_task_on_when_its_time_is_up(engine, start, square, aoi):
    @action
    async def escalate() -> list[int]:
        try:
            return await task_in_square("lead", "List them.", to="aoi", returns=list[int], timeout=60)
        except QuestionTimeout:
            return await task_in_square("lead", "List them.", to="rei", returns=list[int])

    run, task = start(escalate())
    engine.advance(60)
    assert "has closed" in aoi.finish(task, "[1]").notice.activity.body
    rei = square.participant("rei")
    rei.finish(rei.catch().activities[0].id, "[2]")
    assert run.result() == [2]


def test_in_a_plan_one_result_can_be_the_next_task(engine, start, square, aoi):
    @flow
    def relay() -> Node[str]:
        return task_in_square("lead", task_in_square("lead", "Plan it.", to="aoi").output, to="rei")

    run, task = start(relay())
    aoi.finish(task, "Build it.")
    engine.settle()
    [second] = square.participant("rei").catch().activities
    assert second.body.endswith("\n\nBuild it.")
    square.participant("rei").finish(second.id, "Built.")
    assert run.result() == "Built."


@pytest.mark.parametrize(
    ("to", "cause"),
    [("aio", "did you mean @aoi"), ("rei", "has left"), ("aoi", "ignores"), ("lead", "hands it")],
)
def test_a_task_that_would_not_reach_its_assignee_fails_at_once(engine, square, aoi, to, cause):
    square.participant("rei").done()
    aoi.ignore("lead")
    with pytest.raises(SquareError, match=cause):
        engine.run(work(to))
    assert [one for one in square.history() if one.kind == "say"] == []


def test_a_question_for_a_misspelt_name_says_so(start, square):
    start(approval("aio"))
    assert "aio (a misspelling of aoi?)" in square.history(limit=1)[0].body


def test_a_mention_of_the_flow_is_told_what_to_reply_to(start, square, aoi, cli):
    (run, task), (approved, question) = start(work()), start(approval())
    assert square.participant("rei").express("@lead hello").notice is None
    notice = json.loads(cli("--as", "aoi", "--json", "express", "@lead yes").out)["notice"]["activity"]
    assert f"square finish {task}" in notice["body"]
    assert f"--reply {question} yes" in notice["body"]
    assert aoi.express("yes", reply=notice["id"]).notice.activity.body == notice["body"]
    aoi.finish(task, "Mended.")
    aoi.express("yes", reply=question)
    assert (run.result(), approved.result()) == ("Mended.", True)
    assert aoi.express("@lead thanks").notice is None


def test_a_reply_to_a_notice_counts_however_late(start, aoi, clock):
    run, question = start(approval())
    notice = aoi.express("perhaps", reply=question).notice.activity
    clock.advance(3600)
    assert aoi.express("yes", reply=notice.id).notice is None
    assert run.result() is True
