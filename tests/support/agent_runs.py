"""Scripts and steps that the tests of durable agents share."""

import itertools
from typing import Any

from flowkit import action, confirm
from tests.support.running import parked
from tools.harness.processes import eventually


def in_turns(*calls):
    """Make each batch of calls in turn, and then answer with the results."""
    starts = list(itertools.accumulate(map(len, calls), initial=0))
    batches = dict(zip(starts, calls, strict=False))
    return lambda turn: (
        batches.get(len(turn.results)) or " | ".join(turn.results) or f"re: {turn.prompts[-1]}"
    )


def answer_all(engine, handle):
    """Wait until a run has parked on its questions, and say yes to each."""
    eventually(lambda: engine.questions() or handle.status() not in ("pending", "running", "suspended"))
    assert handle.status() in ("running", "suspended"), handle.poll()
    parked(handle)
    questions = engine.questions()
    for question in questions:
        engine.answer(question.token, True)
    return questions


def then_confirm(engine, function, **options):
    """Return what a function gives in an action that then parks, having checked that its replay agrees."""
    results = []

    @action(name="then_confirm")
    async def parks() -> Any:
        results.append(await function())
        return await confirm("Go on?")

    answer_all(engine, handle := engine.start(parks(), **options))
    assert handle.result(30)
    assert results == [results[0]] * (1 if engine.embedded.settings.warm_runs else 2)
    return results[0]
