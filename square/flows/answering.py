"""An agent as a participant: a function from a prompt to a reply answers each say that reaches its name."""

import json
from collections.abc import Awaitable, Callable
from inspect import isawaitable

from msgspec import Struct

from flowkit import action, step
from flowkit.extending import Trigger, wait_action
from journal import Transaction
from projections import square as facts
from projections.square.model import name_key
from projections.square.origins import Origin, origin_of
from square.errors import invalid
from square.flows.listening import DEFAULT_MAX_DEPTH, on_mention
from square.flows.reactions import open_question
from square.flows.speaking import say
from square.limits import MAX_PAGE, check_count
from square.reading.history import Query, history
from square.results import Activity, activity_of
from square.rules.names import activity_id, check_name, parse_id
from square.tasks import is_asked, question_origin, result_in

__flowkit_library__ = True

_PROMPT = """\
You are {name}, in a conversation with people and other agents. These are the latest messages to you and \
from you, as JSON, oldest first:

{messages}

Answer the last one. {audience} To reach someone else, write their name after an @."""

_TASK = """

Your answer is a reply to the task {id}, and you have no command to run for it. To finish the task, start \
your answer with "Result:" and give the whole result after that. Anything else only reports progress."""

_NOT_FINISHED = """

You answered {text}, which did not finish the task. Do the work now, and start your answer with "Result:"."""

_TURNS_AT_A_TASK = 3


class _Turn(Struct, frozen=True):
    prompt: str
    reply_to: str | None
    assigner: str | None = None
    """Who handed out the task that the answer replies to, if it does."""


def answering(
    name: str,
    respond: Callable[[str], Awaitable[str | None]],
    *,
    remember: int = 20,
    max_depth: int = DEFAULT_MAX_DEPTH,
) -> Trigger:
    """Make an agent a participant, for `Engine(triggers=[...])`.

    For each say that reaches `name`, `respond` runs as plain code on a prompt that holds that say and up to
    `remember` earlier ones. Its text is said once, as a reply. If it gives none, nothing is said. At a task,
    it is prompted again, twice at most, unless it gives the result or turns to someone else.
    """
    check_name(name)
    check_count(remember, "remember", least=0, most=MAX_PAGE)
    if not callable(respond):
        raise invalid(f"answering takes an async function from a prompt to a reply, not {respond!r}")

    @action(name=f"{name}.respond")
    async def reply_to(turn: _Turn) -> None:
        prompt = turn.prompt
        for _ in range(_TURNS_AT_A_TASK):
            pending: object = respond(prompt)
            if not isawaitable(pending) or not isinstance(text := await pending, str | None):
                raise TypeError(f"{name} must answer with an async function that returns text or None")
            said = await say(name, text, reply=turn.reply_to) if text and not text.isspace() else None
            has_asked_another = said and set(said.activity.mentions) - {turn.assigner}
            if turn.assigner is None or has_asked_another or result_in(text or "") is not None:
                return
            # Nothing else would ever prompt it to go on.
            prompt += _NOT_FINISHED.format(text=json.dumps(text or "", ensure_ascii=False))
        raise invalid(
            f"{name} gave no result for {turn.reply_to} in {_TURNS_AT_A_TASK} turns: retry this run"
        )

    @action(name=name)
    async def answer(heard: Activity) -> None:
        turn: _Turn = await wait_action("read_square", _read, _Turn)(name, heard, remember).key("turn")
        try:
            await reply_to(turn)  # It is a step, so that retrying the run also takes back what follows.
        except Exception as error:
            why = f"I could not answer: run {step().run_id} failed with {type(error).__name__}."
            await say(name, why, reply=turn.reply_to, no_mention=True)
            raise

    return on_mention(name, answer, max_depth=max_depth)


def _read(_: object, name: str, heard: Activity, remember: int) -> _Turn:
    tx = step().tx
    tx.attach(projections=[facts.PROJECTION])
    queries = Query(remember, before=heard.id, mention=name), Query(remember, before=heard.id, from_=(name,))
    found = {each.index: each for query in queries if remember for each in history(tx, query).activities}
    earlier = [found[index] for index in sorted(found) if found[index].kind == "say"][-remember:]
    asker = _whom_to_answer(tx, name, heard)
    prompt = _PROMPT.format(
        name=name,
        # As JSON, no message can pass for another speaker's, or for these instructions.
        messages="\n".join(
            json.dumps({"from": each.actor, "text": each.body}, ensure_ascii=False)
            for each in (*earlier, heard)
        ),
        audience=f"Your answer goes to {asker.actor}." if asker else "Your answer is addressed to nobody.",
    )
    origin = _open_task(tx, name, asker)
    if asker is None or origin is None:
        return _Turn(prompt, asker.id if asker else None)
    task = json.dumps(facts.activities(tx, [origin.index])[0].body, ensure_ascii=False)
    prompt += _TASK.format(id=activity_id(origin.index))
    if origin.index not in (each.index for each in (*earlier, heard)):
        prompt += f" The task, as JSON: {task}"
    return _Turn(prompt, asker.id, asker.actor)


def _whom_to_answer(tx: Transaction, name: str, heard: Activity) -> Activity | None:
    """Return the say to reply to. Another flow's answer goes to whoever asked first, so no loop forms."""
    if question_origin(tx, heard.index):  # A task, or the notice that sends its result back.
        return heard
    own = _replied_to(tx, heard)
    first = _replied_to(tx, own) if own else None
    is_an_answer = own is not None and name_key(own.actor or "") == name_key(name)
    # For the sake of a task, a person's answer is passed on too.
    return first if is_an_answer and (origin_of(tx, heard.index) or _open_task(tx, name, first)) else heard


def _open_task(tx: Transaction, name: str, activity: Activity | None) -> Origin | None:
    """Return the task of this name's that a reply to an activity could finish."""
    origin = question_origin(tx, activity.index) if activity else None
    return origin if origin and origin.task and is_asked(name, origin) and open_question(tx, origin) else None


def _replied_to(tx: Transaction, activity: Activity) -> Activity | None:
    # In a migrated square, a reply may point into a gap.
    act = facts.activity(tx, parse_id(activity.reply)) if activity.reply else None
    return activity_of(act) if act else None
