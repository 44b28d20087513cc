"""Handing a participant a task. It is a question that only a reply marked as the result answers."""

import json
from typing import Any, TypeVar, overload

from msgspec.structs import replace

from flowkit import Node, ask, ask_json, step
from flowkit.extending import Request, ValueCodec, pose, unpack, wait_action
from journal import Duration, Transaction
from journal.common.durations import seconds
from projections import square as facts
from projections.square.model import name_key
from square.admission import Utterance
from square.errors import invalid
from square.flows.asking import ACTIVITY_LABEL, report_sent_back
from square.flows.speaking import join_from_flow, speak
from square.rules import roster
from square.tasks import how_to_finish

__flowkit_library__ = True

T = TypeVar("T")


@overload
def task_in_square(name: str, task: str, *, to: str, timeout: Duration | None = None) -> Node[str]: ...
@overload
def task_in_square(
    name: str, task: str, *, to: str, returns: type[T], timeout: Duration | None = None
) -> Node[T]: ...
@overload
def task_in_square(
    name: str, task: str, *, to: str, returns: Any, timeout: Duration | None = None
) -> Node[Any]: ...
def task_in_square(
    name: str, task: str, *, to: str, returns: Any = str, timeout: Duration | None = None
) -> Node[Any]:
    """Speak as `name` to hand `to` a task, and wait until they finish it. Other replies are progress.

    The result is text, or JSON for any other type in `returns`. It fails at once with a `SquareError` if
    the task would not reach `to`, and with `QuestionTimeout` after `timeout`.
    """
    if isinstance(to, list | tuple):
        raise invalid("a task has one assignee, as in to='aoi'")
    request, result_type = unpack(ask(task) if returns is str else ask_json(task, returns))
    if timeout is not None:
        request = replace(request, timeout=seconds(timeout))
    return wait_action("task_in_square", _assign, result_type)(name, request, to)


def _assign(codec: ValueCodec[T], name: str, request: Request, to: str) -> T:
    def announce(question: str) -> dict[str, str]:
        tx = step().tx
        join_from_flow(tx, name)
        assignee = _reachable(tx, name, to)
        body = _wording(request, facts.header(tx).next_index)
        utterance = Utterance(body, mentions=(assignee,), no_mention=True, force=True)
        said = speak(name, utterance, question=question, to=[assignee], task=True)
        return {ACTIVITY_LABEL: said.activity.id}

    return pose(codec, request, announce, on_sent_back=report_sent_back)


def _reachable(tx: Transaction, name: str, to: str) -> str:
    """Return the assignee's name, and refuse one whom the task would not reach."""
    assignee = roster.require_known(tx, to)
    relation = facts.relation(tx, assignee.name, name)
    if not assignee.joined:
        why = "has left the square: have them join again"
    elif name_key(assignee.name) == name_key(name):
        why = "is the name that hands it out: speak under another"
    elif relation and relation.kind == "ignore":
        why = f"ignores @{name}: have them listen to it"
    else:
        return assignee.name
    raise invalid(f"the task would not reach @{assignee.name}, who {why}", reason="unreachable")


def _wording(request: Request, index: int) -> str:
    # How to finish comes first, since whatever shortens a say keeps its beginning.
    lead = f"A task. {how_to_finish(index)} Other replies only report progress."
    if request.kind != "json":
        return f"{lead}\n\n{request.prompt}"
    schema = json.dumps(request.schema, ensure_ascii=False)
    return f"{lead} The result is JSON that fits the schema below.\n\n{request.prompt}\n\nSchema: {schema}"
