"""Asking a person: typed questions, with re-asking and a deadline."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict, TypeVar, Unpack, overload

import msgspec

from flowkit.definition.built_in import wait_action
from flowkit.definition.combinators import compute
from flowkit.definition.entry_forms import question_form
from flowkit.definition.identity import digest
from flowkit.definition.nodes import Call, Node
from flowkit.definition.references import Known, Reference, Template, fill, freeze
from flowkit.definition.runtime import FailAfterAppending, Suspend, step
from flowkit.errors import AnswerSentBack, HumanTaskFailed, InvalidValue, PlanError, QuestionTimeout
from flowkit.runs.lookup import existing
from flowkit.runs.questions import send_back
from flowkit.sites import caller_site
from flowkit.values.answers import DEFAULT_MAX_ATTEMPTS, request_fault, size_fault, summarize_rejections
from flowkit.values.codec import ValueCodec, store_undeclared
from flowkit.values.details import class_in
from flowkit.values.forms import json_schema_of
from flowkit.waits.arguments import planned_duration
from journal import Duration
from journal.common.durations import milliseconds
from projections.flows import questions
from projections.flows.events import QuestionAsked, QuestionClosed, QuestionKind, stream_of
from projections.flows.questions import Asked

T = TypeVar("T")


class QuestionOptions(TypedDict, total=False):
    """The options of every kind of question."""

    name: str
    """Calls in one round that give the same name share one answer. Otherwise each is its own question."""
    context: Any
    """Data to show beside the prompt."""
    timeout: Duration
    """How long it stays open, across all attempts."""
    max_attempts: int
    """How many answers may be sent back before it fails. Ten unless stated."""


class Request(msgspec.Struct, frozen=True):
    """A question as a plan states it. Any field may come from another node."""

    kind: QuestionKind
    prompt: str
    options: list[str] | None = None
    schema: dict[str, Any] | None = None
    name: str | None = None
    context: Any = None
    timeout: timedelta | float | None = None
    max_attempts: int = DEFAULT_MAX_ATTEMPTS

    @property
    def __matched_as__(self) -> dict[str, object]:
        """What a replay compares: a new optional field is no change, nor is a named question's new prompt."""
        return {"schema": _required_part(self.schema)} | ({} if self.name is None else {"prompt": ""})

    def fault(self) -> str | None:
        """Say why it cannot be asked."""
        timeout = None if self.timeout is None else milliseconds(self.timeout)
        return size_fault(self.context, "context") or request_fault(
            kind=self.kind,
            prompt=self.prompt,
            name=self.name,
            options=self.options,
            schema=self.schema,
            max_attempts=self.max_attempts,
            timeout_ms=timeout,
        )


def ask(prompt: str, **options: Unpack[QuestionOptions]) -> Node[str]:
    """Ask for a text."""
    return _question("ask", str, prompt, options)


def confirm(prompt: str, **options: Unpack[QuestionOptions]) -> Node[bool]:
    """Ask for a yes or a no. A plan that would go on without reading the answer is refused."""
    return _question("confirm", bool, prompt, options)


def select(prompt: str, options: Sequence[str], **more: Unpack[QuestionOptions]) -> Node[str]:
    """Ask for one of some options."""
    return _question("select", str, prompt, more, choices=options)


@overload
def ask_json(prompt: str, type: type[T], **options: Unpack[QuestionOptions]) -> Node[T]: ...
@overload
def ask_json(prompt: str, type: Any, **options: Unpack[QuestionOptions]) -> Node[Any]: ...
def ask_json(prompt: str, type: Any, **options: Unpack[QuestionOptions]) -> Node[Any]:
    """Ask for a value of a type, or for JSON data that fits a schema given as a dict."""
    if isinstance(type, Mapping):
        return _question("json", Any, prompt, options, schema=dict(type))
    return _question("json", type, prompt, options, schema=json_schema_of(type))


def _question(
    kind: QuestionKind,
    result: Any,
    prompt: str,
    options: QuestionOptions,
    *,
    choices: Any = None,
    schema: dict[str, Any] | None = None,
) -> Node[Any]:
    """Plan a question, and refuse it now if it is wholly known and cannot be answered."""
    if unknown := options.keys() - QuestionOptions.__annotations__.keys():
        raise PlanError("request_invalid", f"a question has no option {min(unknown)!r}", caller_site())
    request = Request(
        kind=kind,
        prompt=prompt,
        options=list(choices) if isinstance(choices, tuple) else choices,
        schema=schema,
        name=options.get("name"),
        context=_as_data(options.get("context")),
        timeout=planned_duration(options.get("timeout"), "timeout"),
        max_attempts=options.get("max_attempts", DEFAULT_MAX_ATTEMPTS),
    )
    if not isinstance(freeze(request), Template) and (fault := request.fault()):
        raise PlanError("request_invalid", fault, caller_site())
    name = "ask_json" if kind == "json" else kind
    return wait_action(name, _pose, result, must_use=kind == "confirm")(request)


def pose(
    codec: ValueCodec[T],
    request: Request,
    announce: Callable[[str], dict[str, str]] | None = None,
    *,
    on_sent_back: Callable[[Asked, AnswerSentBack], object] | None = None,
) -> T:
    """In a transactional action: ask unless it has been asked, then return the answer, fail or suspend.

    `announce` is called with the question's id just before it is asked, and gives labels to store with it.
    `on_sent_back` is called when an answer that had been taken turns out not to fit its type.
    """
    running = step()
    tx, run, task = running.tx, running.run_id, request.name or request.prompt[:80]
    if fault := request.fault():
        raise HumanTaskFailed("request_invalid", task, 0, [], fault)
    identity = [running.idempotency_key] if request.name is None else ["named", running.round, request.name]
    id = digest(*identity)
    asked = questions.find(tx, run, id)
    if asked is not None and existing(tx, run).resumed and not _asks_the_same(asked.request, request):
        # After a repair, a name may stand for a changed question, which must be asked afresh.
        changed = digest(*identity, ascii(request))
        if not running.waited or questions.find(tx, run, changed):
            id, asked = changed, questions.find(tx, run, changed)
    if asked is not None and not running.waited and not _asks_the_same(asked.request, request):
        raise HumanTaskFailed(
            "request_invalid", task, 0, [], f"two different questions are named {task!r}: rename one"
        )
    if asked is None or not (running.waited or asked.answer or asked.listed):
        event = QuestionAsked(
            question=id,
            kind=request.kind,
            prompt=request.prompt,
            max_attempts=request.max_attempts + (asked.attempt - 1 if asked else 0),
            name=request.name,
            context=msgspec.Raw(msgspec.json.encode(request.context)),
            options=None if request.options is None else tuple(request.options),
            schema=request.schema,
            deadline=None if request.timeout is None else tx.now + milliseconds(request.timeout),
            labels=announce(id) if announce else {},
            form=question_form(codec.annotation) if request.kind == "json" else None,
        )
        tx.append(stream_of(run), event)
        asked = Asked(run, event, tx.now, asked.attempt if asked else 1, None, None)
    if answer := asked.answer:
        try:
            return codec.encoding.decode(answer.value, "the answer", class_in(answer.details), answer.details)
        except InvalidValue as error:  # The type has rules that its schema could not state.
            sent_back = send_back(tx, asked, answer.value, str(error), by=answer.by, via=answer.via)
            if on_sent_back:
                on_sent_back(asked, sent_back)
            asked = asked._replace(attempt=asked.attempt + 1)
    raise _unanswered(asked, task)


def unpack(question: Node[Any]) -> tuple[Any, Any]:
    """Return the request and the answer's type of a node made by `ask`, `confirm`, `select` or `ask_json`."""
    if (
        not isinstance(question, Call)
        or not question.target.built_in
        or question.own_key
        or question.arguments.keys() != {"request"}
    ):
        message = f"expected a question, such as `confirm(...)`, not {question!r}"
        raise PlanError("request_invalid", message, caller_site())
    question.use()
    request = question.arguments["request"]
    request = request.value if type(request) is Known else fill(request, lambda reference: reference)
    return request, question.target.contract.result.annotation


def _unanswered(asked: Asked, task: str) -> Exception:
    """Return what to raise for want of an answer: `Suspend`, or a failure if attempts or time ran out."""
    tx, request = step().tx, asked.request
    spent = asked.attempt > request.max_attempts
    if not spent and (request.deadline is None or tx.now < request.deadline):
        topic = questions.topic_of(asked.run, request.question)
        return Suspend("question", topic=topic, until=request.deadline, detail=request.prompt[:200])
    sent_back = questions.rejections(tx, asked.run, request.question)
    reasons = summarize_rejections([f"attempt {each.attempt}: {each.reason}" for each in sent_back])
    if spent:
        message = f"all {request.max_attempts} answers to {task!r} were sent back"
        message += f", the last because {sent_back[-1].reason[:200]}" if sent_back else ""
        return FailAfterAppending(HumanTaskFailed("rejected", task, request.max_attempts, reasons, message))
    tx.append(stream_of(asked.run), QuestionClosed(request.question, "timeout"))
    return FailAfterAppending(
        QuestionTimeout("timeout", task, asked.attempt, reasons, f"nobody answered {task!r} in time")
    )


def _required_part(schema: Any) -> object:
    if type(schema) is not dict:
        return schema
    if type(schema.get("properties")) is dict:
        required = {
            name: each for name, each in schema["properties"].items() if name in schema.get("required", ())
        }
        schema = schema | {"properties": required}
    return {name: _required_part(each) for name, each in schema.items()}


def _asks_the_same(asked: QuestionAsked, request: Request) -> bool:
    options = None if asked.options is None else list(asked.options)
    stored = (asked.kind, asked.prompt, options, asked.schema, msgspec.json.decode(asked.context))
    return stored == (request.kind, request.prompt, request.options, request.schema, request.context)


def _pose(codec: ValueCodec[T], request: Request) -> T:  # A wait's parameters are part of its key.
    return pose(codec, request)


def _as_data(context: object) -> Any:
    """Return a context as JSON data, or a reference to it as that, since a reader may lack its classes."""
    if isinstance(freeze(context), Reference | Template):
        return compute(_plain, context).output
    try:
        return _plain(context)
    except InvalidValue as error:
        raise PlanError("request_invalid", str(error), caller_site()) from None


def _plain(context: object) -> Any:  # Its name is part of stored keys.
    return msgspec.json.decode(store_undeclared(context, "the question's context", for_display=True).data)
