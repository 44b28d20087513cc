"""Finishing a task that a flow has handed out. Its result is a reply that begins with `Result:`.

So whatever can reply can finish one, and the history shows which reply it was. Nothing here loads flowkit.
"""

import re

from journal import Transaction
from projections.square.model import name_key
from projections.square.origins import Origin, origin_of
from square.admission import Utterance
from square.errors import invalid
from square.limits import check_text, trim
from square.rules.names import activity_id, parse_id

_MARK = re.compile(r"(?i)(?:@\S++\s++)?(?:#++ )?([*_]{0,3})result(?:\1 ?[:\uff1a]|[:\uff1a]\1)")


def how_to_finish(index: int) -> str:
    """Return the line that tells an assignee how to finish. It fits the shortest preview."""
    return (
        f"""When done, run `square finish {activity_id(index)} 'RESULT'`, or start a reply with "Result:"."""
    )


def result_in(body: str) -> str | None:
    """Return the result that a reply gives, or None if it only reports progress."""
    mark = _MARK.match(text := trim(body))
    return None if mark is None else trim(text[mark.end() :])


def question_origin(tx: Transaction, index: int) -> Origin | None:
    """Return the origin of the question or task that a reply to this activity would answer."""
    origin = origin_of(tx, index)
    if origin and origin.about is not None:
        origin = origin_of(tx, origin.about)
    return origin if origin and origin.question else None


def is_asked(name: str, origin: Origin) -> bool:
    """Return whether a question or a task is for this name."""
    return name_key(name) in map(name_key, origin.to)


def finish_utterance(tx: Transaction, name: str, task: str, result: str, *, force: bool = False) -> Utterance:
    """Return the reply that finishes a task, or refuse if it is no task of this name's."""
    check_text(result, "the result")
    origin = question_origin(tx, parse_id(task, activity_unsent=True))
    if origin is None or not origin.task:
        fix = "check the id, or answer it with an ordinary reply"
        raise invalid(f"{task} is not a task: {fix}", reason="not_a_task", activity_unsent=True)
    if not is_asked(name, origin):
        message = f"{task} is a task for @{origin.to[0]}: only they can finish it"
        raise invalid(message, reason="not_assigned", activity_unsent=True)
    if not trim(result):
        raise invalid("the result is blank: say what came of the task", activity_unsent=True)
    return Utterance(f"Result: {result}", no_mention=True, reply=task, force=force)
