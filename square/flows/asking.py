"""Putting a flow's question to the square."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from msgspec.structs import replace

from flowkit import AnswerSentBack, Node, ask, step
from flowkit.extending import Request, ValueCodec, pose, unpack, wait_action
from journal import Duration, Transaction
from journal.common.durations import seconds
from projections import square as facts
from projections.flows.questions import Asked
from projections.square.origins import origin_of
from square.admission import Utterance
from square.errors import invalid
from square.flows.answers import how_to_answer
from square.flows.reactions import ask_again
from square.flows.speaking import as_list, join_from_flow, speak, split_by_standing
from square.limits import DEFAULT_TIMINGS
from square.rules.mentions import likely_name
from square.rules.names import parse_id
from square.waking import wake_audience

__flowkit_library__ = True

T = TypeVar("T")

ACTIVITY_LABEL = "square.activity"

_LONG_QUESTION = 300


@overload
def ask_in_square(
    name: str, question: Node[T], *, to: Sequence[str], timeout: Duration | None = None
) -> Node[T]: ...
@overload
def ask_in_square(
    name: str, question: str, *, to: Sequence[str], timeout: Duration | None = None
) -> Node[str]: ...
def ask_in_square(
    name: str, question: Any, *, to: Sequence[str], timeout: Duration | None = None
) -> Node[Any]:
    """Speak a question as `name`, and wait until one of `to` replies to it, or it is answered directly.

    `question` is an `ask`, `confirm`, `select` or `ask_json`; plain text is an `ask`. After `timeout`
    it fails with `QuestionTimeout`, which a flow can catch.
    """
    if isinstance(to, list | tuple) and not to:
        raise invalid("`to` lists who may answer, as in to=['ops']")
    request, answer_type = unpack(question if isinstance(question, Node) else ask(question))
    if timeout is not None:
        request = replace(request, timeout=seconds(timeout))
    return wait_action("ask_in_square", _ask, answer_type, must_use=request.kind == "confirm")(
        name, request, as_list(to)
    )


def _ask(codec: ValueCodec[T], name: str, request: Request, to: Sequence[str]) -> T:
    def announce(question: str) -> dict[str, str]:
        tx = step().tx
        if not to:
            raise invalid("`to` is empty, so nobody could answer")
        join_from_flow(tx, name)
        present, absent = split_by_standing(tx, to)
        absent = [_with_likely_name(tx, one) for one in absent]
        if absent:
            step().log.warning("asked someone who is not in the square", absent=absent)
        body = _wording(request, absent, facts.header(tx).next_index)
        utterance = Utterance(body, mentions=tuple(present), no_mention=True, force=True)
        said = speak(name, utterance, question=question, to=to)
        return {ACTIVITY_LABEL: said.activity.id}

    return pose(codec, request, announce, on_sent_back=report_sent_back)


def report_sent_back(asked: Asked, sent_back: AnswerSentBack) -> None:
    """In the asking step: tell the square that an answer which had been taken does not fit after all."""
    tx, label = step().tx, asked.request.labels.get(ACTIVITY_LABEL)
    if label is None:  # A question of the same name was first asked outside the square.
        return
    tx.attach(projections=[facts.PROJECTION])
    origin = origin_of(tx, parse_id(label))
    if origin is None or (origin.run, origin.question) != (asked.run, asked.request.question):
        return  # The square has been built anew.
    via = asked.answer.via if asked.answer else ""
    reply = parse_id(via) if via.startswith("act/") else None
    notice = ask_again(tx, origin, asked.request.kind, sent_back, reply=reply)
    step().after_commit(lambda journal: wake_audience(journal, notice, DEFAULT_TIMINGS))


def _with_likely_name(tx: Transaction, name: str) -> str:
    likely = None if facts.participant(tx, name) else likely_name(name, facts.standing_names(tx))
    return f"{name} (a misspelling of {likely}?)" if likely else name


def _wording(request: Request, absent: list[str], index: int) -> str:
    context, schema = request.context, request.schema
    paragraphs = [
        request.prompt,
        context if isinstance(context, str | None) else _as_json(context),
        "\n".join(f"{number}. {option}" for number, option in enumerate(request.options or (), 1)),
        f"The answer must fit this schema: {_as_json(schema)}" if schema else "",
        f"Also for {', '.join(absent)}, not here now." if absent else "",
    ]
    question, how = "\n\n".join(filter(None, paragraphs)), how_to_answer(request.kind, index)
    # Whatever shortens a say keeps its beginning.
    return f"{how}\n\n{question}" if len(question) > _LONG_QUESTION else f"{question}\n\n{how}"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
