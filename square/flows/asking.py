"""Putting a flow's question to the square."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from msgspec.structs import replace

from flowkit import Node, ask, step
from flowkit.extending import Request, ValueCodec, pose, unpack, wait_action
from journal import Duration
from journal.common.durations import seconds
from projections import square as facts
from square.admission import Utterance
from square.errors import invalid
from square.flows.answers import how_to_answer
from square.flows.speaking import as_list, join_from_flow, speak, split_by_standing

__flowkit_library__ = True

T = TypeVar("T")

ACTIVITY_LABEL = "square.activity"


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
        body = _wording(request, absent, facts.header(tx).next_index)
        utterance = Utterance(body, mentions=tuple(present), no_mention=True, force=True)
        said = speak(name, utterance, question=question, to=to)
        return {ACTIVITY_LABEL: said.activity.id}

    return pose(codec, request, announce)


def _wording(request: Request, absent: list[str], index: int) -> str:
    context, schema = request.context, request.schema
    paragraphs = [
        request.prompt,
        context if isinstance(context, str | None) else _as_json(context),
        "\n".join(f"{number}. {option}" for number, option in enumerate(request.options or (), 1)),
        f"The answer must fit this schema: {_as_json(schema)}" if schema else "",
        f"Also for {', '.join(absent)}, not here now." if absent else "",
        how_to_answer(request.kind, index),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
