"""What a test puts in place of actions, flows and the people who answer questions."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from flowkit.definition.action import Action, Fake, Implementation, is_async
from flowkit.definition.contract import Contract
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.definition.nodes import Node
from flowkit.definition.runtime import step
from flowkit.engine.steps.context import StepContext
from flowkit.errors import DeclarationError
from flowkit.runs import questions
from flowkit.runs.questions import Question
from flowkit.waits.human import ask, ask_json, confirm, select
from journal import Journal
from journal.common.terminal import one_line

_KINDS: dict[Callable[..., Any], str] = {ask: "ask", confirm: "confirm", select: "select", ask_json: "json"}


async def hang(*arguments: object, **named: object) -> NoReturn:
    """A fake that never returns, so that the clock skips to its timeout at once. A fake may await it too."""
    if not isinstance(running := step(), StepContext):
        raise DeclarationError("only a TestEngine can end a hang: give it one in `fakes=`")
    running.hangs = True
    try:
        while True:
            await asyncio.Event().wait()
    finally:
        running.hangs = False


class Fakes:
    """A `TestEngine`'s `fakes=`, checked and sorted by kind."""

    def __init__(self, given: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
        self.actions: list[Implementation] = []
        self.flows: dict[tuple[str, Callable[..., Any]], Action[..., Any]] = {}
        answerers: dict[str, Callable[[Question], object]] = {}
        for real, fake in given.items():
            if not (isinstance(real, Declaration) or real in _KINDS):
                raise DeclarationError(
                    f"{one_line(repr(real), 80)} cannot be faked: a key of fakes= is an action, a flow, "
                    "or one of ask, confirm, select and ask_json, itself and not a call or a name"
                )
            if not callable(fake) or isinstance(fake, Declaration):
                name = real.name if isinstance(real, Declaration) else real.__name__
                raise DeclarationError(
                    f"the fake of {name} must be a plain function, such as a lambda that gives the result, "
                    f"not {one_line(repr(fake), 80)}"
                )
            if isinstance(real, Action):
                real.contract.check_fit(fake, "the fake")
                self.actions.append(Fake(real, real.implement(fake).fn, override=True))
            elif isinstance(real, Flow):
                self.flows[real.name, real.body] = _step_in_place_of(real, fake)
            else:
                answerers[_KINDS[real]] = _checked_answerer(real.__name__, fake)
        self.people = FakePeople(answerers)


class FakePeople:
    """Answer questions from outside the worker, as people do, so an answer meets every real check."""

    def __init__(self, answerers: Mapping[str, Callable[[Question], object]]) -> None:
        self._answerers = answerers
        self._left_open: set[str] = set()

    def answer(self, journal: Journal) -> bool:
        """Put the oldest question that is new to its fake, and say whether there was one."""
        if not self._answerers:
            return False
        with journal.read() as tx:
            open_questions = questions.listed(tx, limit=len(self._left_open) + 1)
        for question in open_questions:
            if question.token in self._left_open:
                continue
            answerer = self._answerers.get(question.kind)
            value = answerer(question) if answerer else None
            if answerer is None or (value is None and question.rejection_reason(None)):
                self._left_open.add(question.token)
            else:
                with journal.write() as tx:
                    asked = questions.find_open(tx, question.token)
                    questions.answer(tx, asked, questions.plain_answer(value), by="fake")
            return True
        return False


def _step_in_place_of(flow: Flow[..., Any], fake: Callable[..., Any]) -> Action[..., Any]:
    """Return an action that runs a flow's fake.

    It must be a step, to get the values of other steps' outputs.
    """
    real = flow.contract
    real.check_fit(fake, "the fake")

    def types() -> dict[str, Any]:
        return {name: real.annotation_of(name) for name in (*real.signature.parameters, "return")}

    def code(*arguments: object, **named: object) -> object:
        result = fake(*arguments, **named)
        return result.run() if isinstance(result, Node) else result

    return Action(Contract(f"{flow.name}/fake", real.signature, types), code)


def _checked_answerer(name: str, fake: Callable[..., Any]) -> Callable[[Question], object]:
    try:
        inspect.signature(fake).bind(None)
    except (TypeError, ValueError):
        pass
    else:
        if not is_async(fake):
            return fake
    raise DeclarationError(
        f"the fake of {name} must be synchronous and take just the question, as in `lambda question: ...`"
    )
