from typing import Annotated

import msgspec
import pytest

from flowkit import (
    AnswerSentBack,
    HumanTaskFailed,
    Node,
    QuestionTimeout,
    Refused,
    action,
    ask,
    ask_json,
    confirm,
    done,
    each,
    flow,
    gather,
    race,
    select,
    sleep,
)
from flowkit.testing import START, TestEngine
from tests.support.running import events_of, parked


@flow
def colour(attempts: int = 3, timeout: float = 3600) -> Node[str]:
    return select("Colour?", ["red", "blue"], max_attempts=attempts, timeout=timeout)


def only_question(engine):
    engine.settle()
    [question] = engine.questions()
    return question


def test_a_wrong_answer_is_sent_back_and_the_next_attempt_has_a_token_of_its_own(virtual):
    handle = virtual.start(colour())
    first = only_question(virtual)
    with pytest.raises(AnswerSentBack) as sent_back:
        virtual.answer(first.token, "green", by="rei")
    second = only_question(virtual)
    assert (second.attempt, second.token) == (2, sent_back.value.token)
    assert sent_back.value.reason == first.rejection_reason("green")
    with pytest.raises(Refused, match=second.token):
        virtual.answer(first.token, "red")
    virtual.answer(second.token, "blue")
    assert handle.result() == "blue"
    with pytest.raises(Refused, match="already been answered"):
        virtual.answer(second.token, "red")


def test_a_question_fails_with_every_reason_once_its_attempts_are_spent(virtual):
    handle = virtual.start(colour(attempts=2))
    for wrong in ("green", 7):
        with pytest.raises(AnswerSentBack) as sent_back:
            virtual.answer(only_question(virtual).token, wrong)
    with pytest.raises(HumanTaskFailed) as failure:
        handle.result()
    assert (sent_back.value.token, failure.value.code, failure.value.attempts) == (None, "rejected", 2)
    assert [reason[:10] for reason in failure.value.rejections] == ["attempt 1:", "attempt 2:"]


def test_one_deadline_covers_all_attempts(virtual):
    handle = virtual.start(colour())
    virtual.advance(3000)
    with pytest.raises(AnswerSentBack) as sent_back:
        virtual.answer(only_question(virtual).token, "green")
    with pytest.raises(QuestionTimeout) as failure:
        handle.result()
    assert (virtual.clock.now(), failure.value.attempts) == (START + 3_600_000, 2)
    with pytest.raises(Refused, match="closed"):
        virtual.answer(sent_back.value.token, "red")


def test_with_no_worker_an_answer_in_time_counts_and_a_late_one_is_refused(open_engine, clock):
    first = open_engine(clock=clock)
    for id in ("prompt", "late"):
        parked(first.start(colour(), id=id))
    first.close()
    client = open_engine(worker=False, clock=clock)
    prompt, late = client.questions()
    client.answer(prompt.token, "red")
    clock.advance(3600)
    assert client.questions() == []
    with pytest.raises(Refused, match="closed"):
        client.answer(late.token, "red")
    worker = open_engine(flows=[colour], clock=clock)
    assert worker.handle("prompt").result() == "red"
    with pytest.raises(QuestionTimeout):
        worker.handle("late").result()


def test_a_bad_token_or_an_unstorable_answer_changes_nothing(virtual):
    virtual.start(colour())
    token, before = only_question(virtual).token, list(virtual.journal.events())
    for bad in ("", "!", token[:-4], token[4:], "W10", "x" * 10_000, None):
        with pytest.raises(Refused, match="token"):
            virtual.answer(bad, "red")
    for value in ("x" * 200_000, [None] * 10_000, float("nan"), "\ud800", object()):
        with pytest.raises(Refused) as refusal:
            virtual.answer(token, value)
        assert refusal.value.code == "answer_invalid"
    assert list(virtual.journal.events()) == before
    virtual.answer(f" {token}\r\n", "red")


def test_a_typed_answer_is_sent_back_for_rules_that_its_schema_cannot_state(virtual):
    class Seats(msgspec.Struct):
        count: Annotated[int, msgspec.Meta(ge=1)]

    @flow
    def booking() -> Node[int]:
        return ask_json("How many?", Seats).map(lambda seats: seats.count)

    handle = virtual.start(booking())
    with pytest.raises(AnswerSentBack, match="count"):
        virtual.answer(only_question(virtual).token, {})
    virtual.answer(only_question(virtual).token, {"count": 0})
    assert only_question(virtual).attempt == 3
    virtual.answer(only_question(virtual).token, Seats(2))
    assert handle.result() == 2


def test_two_questions_in_one_run_each_get_their_own_answer_after_a_restart(open_engine):
    @flow
    def review() -> Node[tuple[bool, bool]]:
        return gather(confirm("Legal?"), confirm("Security?"))

    first = open_engine()
    parked(first.start(review(), id="review"))
    first.close()
    second = open_engine(flows=[review])
    legal, security = second.questions(run="review")
    assert (legal.prompt, security.prompt) == ("Legal?", "Security?")
    second.answer(security.token, False, by="aoi")
    second.answer(legal.token, True, by="rei")
    assert second.handle("review").result() == (True, False)
    assert [answer.by for answer in events_of(second, "question.answered")] == ["aoi", "rei"]


@action
async def loop_in_code(turns: int) -> list[bool]:
    return [await confirm("Again?") for _ in range(turns)]


@flow
def loop_of_rounds(turns: int, so_far: tuple[bool, ...] = ()) -> Node[list[bool]]:
    if len(so_far) == turns:
        return done(list(so_far))
    return loop_of_rounds.to(turns, (*so_far, confirm("Again?").output))


@flow
def loop_of_items(turns: int) -> Node[list[bool]]:
    return each([0] * turns, lambda _: confirm("Again?"), concurrency=1)


@pytest.mark.parametrize("loop", [loop_in_code, loop_of_rounds, loop_of_items], ids=lambda loop: loop.name)
def test_each_turn_of_a_loop_waits_for_its_own_answer(virtual, loop):
    handle = virtual.start(loop(3))
    for answer in (True, False, True):
        virtual.answer(only_question(virtual).token, answer)
    assert handle.result() == [True, False, True]


def test_calls_that_share_a_name_share_one_answer(virtual):
    @flow
    def greeting() -> Node[tuple[str, str, str]]:
        first, second = ask("Name?", name="who"), ask("Name?", name="who")
        return gather(first, second, first.then(ask("Name?", name="who")))

    handle = virtual.start(greeting())
    virtual.answer(only_question(virtual).token, "Rei")
    assert handle.result() == ("Rei", "Rei", "Rei")


def test_different_questions_may_not_share_a_name(virtual):
    @flow
    def muddled() -> Node[tuple[str, str]]:
        return gather(ask("Name?", name="it"), ask("Town?", name="it"))

    with pytest.raises(HumanTaskFailed, match="rename"):
        virtual.run(muddled())
    assert virtual.questions() == []


def test_a_question_closes_when_it_loses_a_race_or_its_run_is_cancelled(virtual):
    @flow
    def brief() -> Node[str]:
        return race(ask("Quick?"), sleep(100)).then(ask("Slow?"))

    handle = virtual.start(brief())
    quick = only_question(virtual)
    virtual.advance(100)
    slow = only_question(virtual)
    handle.cancel()
    assert (slow.prompt, virtual.questions()) == ("Slow?", [])
    for question in (quick, slow):
        with pytest.raises(Refused, match="closed"):
            virtual.answer(question.token, "late")


def test_questions_are_paged_and_a_parent_lists_those_of_its_children(virtual):
    @flow
    def survey() -> Node[list[str]]:
        return each([1, 2, 3], lambda attempts: colour.child(attempts))

    parent = virtual.start(survey())
    virtual.start(colour())
    virtual.settle()
    page = virtual.questions(limit=3)
    assert page + virtual.questions(after=page[-1]) == virtual.questions()
    assert (len(virtual.questions()), len(virtual.questions(run=parent.id))) == (4, 3)
    with pytest.raises(ValueError, match="limit"):
        virtual.questions(limit=-1)


def test_a_question_is_asked_once_wherever_the_worker_dies():
    for engine in TestEngine.crashing_at_every_commit():
        handle = engine.start(colour())
        engine.answer(only_question(engine).token, "red")
        assert (handle.result(), len(events_of(engine, "question.asked"))) == ("red", 1)
