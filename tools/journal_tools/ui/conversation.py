"""The square: reading it, and taking part under a name.

Reading a page marks nothing as seen. A say that lands marks what had been in view, and a button the rest.
"""

from contextlib import suppress
from typing import NamedTuple

from starlette.responses import RedirectResponse, Response

from journal import Transaction
from journal_tools.ui import rounds
from journal_tools.ui.questions import QuestionProgress, progress_of
from journal_tools.ui.rendering import MAX_SHOWN_CHARACTERS
from journal_tools.ui.visits import BadRequest, Done, Page, Visit, link
from projections import square as facts
from projections.flows import questions
from projections.square.model import MAX_INDEX, VISIBLE_KINDS, Act, ActivityFilter, DirectedFilter
from projections.square.origins import Origin
from square import Participant, SquareError
from square.admission import Utterance
from square.application import Application
from square.flows import origin_of
from square.limits import MAX_PAGE
from square.reading import presence
from square.reading.threads import thread_indexes
from square.rules.names import activity_id
from square.tasks import is_asked, question_origin

PAGE_SIZE = 50
MOST_READERS = 3000
"""Each receipt is a read of its own, so a page of messages to many people ends early."""
_MOST_CHARACTERS = 60_000
"""So does a page of long ones, whose Markdown takes time."""
_GROWTH = 4
"""How many times as much an open page may come to hold, before it stops taking in what is said."""
_AFTER_THE_CHOSEN = 10
_PRESENT = ("working", "idle")


class Reader(NamedTuple):
    """A participant whom a message reached."""

    name: str
    seen_at: float | None


class Entry(NamedTuple):
    """An activity, with what it answers, what on this page answers it, and the step that made it."""

    act: Act
    answers: Act | None
    replies: list[Act]
    readers: list[Reader]
    origin: Origin | None
    asks: QuestionProgress | None = None
    """If it is a flow's question or task, how far that has got."""
    settles: QuestionProgress | None = None
    """If it has been taken as the answer to one, the same."""


def show(visit: Visit) -> Page:
    """Show the latest activities, those `before` or `after` an index, or those around the one `at` it.

    With `thread`, only that activity's thread is shown.
    """
    if not visit.console.square():
        return Page("no_square.html", {})
    visit.console.engine()  # This attaches the event classes of questions to the journal.
    # Read before the unseen says are counted, so that the count covers every activity up to this one.
    with visit.console.journal.read() as tx:
        latest = facts.activity_heads(tx, ActivityFilter(-1, None), newest=True, limit=1).items
    status = visit.square.status()
    with visit.console.journal.read() as tx:
        me = facts.participant(tx, visit.cookies.get("participant", ""))
        speakers = [visit.text("from")] if visit.text("from") else None
        root = _index(visit, "thread")
        thread = None if root is None else thread_indexes(tx, activity_id(root))
        entries = _entries(tx, visit, speakers, thread)

        def has(*, after: int = -1, before: int | None = None) -> bool:
            if thread is not None:
                return thread[-1] > after if before is None else thread[0] < before
            which = ActivityFilter(after, before, kinds=VISIBLE_KINDS, actors=speakers)
            return bool(facts.activity_heads(tx, which, newest=before is not None, limit=1).items)

        reply = _index(visit, "reply")
        asked = None if reply is None else question_origin(tx, reply)
        context = {
            "status": status,
            "known": latest[0].index + 1 if latest else 0,
            "purpose": "\n".join(facts.context(tx).preamble).strip(),
            "entries": entries,
            "first_unseen": {
                each.name: _first_unseen(tx, each.name)
                for each in status.participants
                if each.pending_mention_count
            },
            "has_older": bool(entries) and has(before=entries[0].act.index),
            "has_newer": bool(entries) and has(after=entries[-1].act.index),
            "me": me if me and me.joined else None,
            "may_finish": bool(me and asked and asked.task and is_asked(me.name, asked)),
            "replying_to": None if reply is None else facts.activity(tx, reply),
        }
    return Page("square.html", context)


def origin(visit: Visit) -> Response:
    """Lead to the step that made an activity, in whichever round of its run that was."""
    index = _index(visit, "at") or 0
    with visit.square.journal.read() as tx:
        made = origin_of(tx, index)
        if made is None:
            raise BadRequest(f"no step made {activity_id(index)}", 404)
        number = rounds.of_activity(tx, visit.engine.handle(made.run).info(), index)
    return RedirectResponse(link("run", id=made.run, round=number, step=made.step) + "#step")


def join(visit: Visit) -> Done:
    """Join under a name, or speak as the participant who already has it."""
    entered = visit.square.participant(visit.text("name").strip().removeprefix("@")).join()
    name = entered.participant
    if entered.activity:
        return Done(f"You joined as @{name}.", "square", {"participant": name})
    return Done(f"@{name} was here already: you now speak as it.", "square", {"participant": name})


def leave(visit: Visit) -> Done:
    """Leave the square."""
    _speaker(visit).done()
    return Done("You left the square.", "square", {"participant": ""})


def say(visit: Visit) -> Done:
    """Speak, reply, or finish a task."""
    speaker, reply = _speaker(visit), _index(visit, "reply")
    in_view = set(visit.fields.getlist("in-view")[:MAX_PAGE])
    app, body = Application(visit.square, speaker.name), visit.text("body")
    reply_id = None if reply is None else activity_id(reply)
    in_view.update([reply_id] if reply_id else ())
    # What has been in view holds nobody back, though it is not yet marked.
    force = in_view.issuperset(_unseen(visit, speaker.name, limit=len(in_view) + 1))
    utterance = Utterance(body, bell="bell" in visit.fields, reply=reply_id, force=force)
    if "finish" in visit.fields:
        utterance = app.finish_utterance(reply_id or "", body, force=force)
    try:
        said = app.express(utterance, wait=False, needs_audience=False)
    except SquareError as refusal:
        if refusal.code != "behind":
            raise
        raise BadRequest(
            "earlier words to you are still unseen: read them, or mark them all as seen"
        ) from None
    for id in in_view:
        with suppress(SquareError):  # It may not have been said to them.
            speaker.catch(id=id)
    if said.notice:
        return Done(f"Said, and @{said.notice.activity.actor} replies: {said.notice.activity.body}", "square")
    if said.reminder:
        return Done(
            "Said as progress. To finish the task, reply to it and tick “This is the result”.", "square"
        )
    with visit.square.journal.read() as tx:
        settles = _settled_by(tx, said.activity.index, reply)
    if settles and settles.state == "checking":
        return Done("Sent as the answer, for a worker to check.", "square")
    if settles:
        return Done("Accepted as the answer.", "square")
    absent = {
        name: f" ({doing})" for name, doing in (said.availability or {}).items() if doing not in _PRESENT
    }
    reached = ", ".join(f"@{each.name}{absent.get(each.name, '')}" for each in said.audience)
    return Done(
        f"Said to {reached}." if reached else "Said, but to nobody: an @name reaches someone.", "square"
    )


def catch_up(visit: Visit) -> Done:
    """Mark as seen what was said to a participant `before` an index, which is as far as the page knew."""
    speaker, before = _speaker(visit), _index(visit, "before") or 0
    while unseen := _unseen(visit, speaker.name, before=before, limit=MAX_PAGE):
        for id in unseen:
            speaker.catch(id=id)
    return Done("Marked as seen.", "square")


def _speaker(visit: Visit) -> Participant:
    return visit.square.participant(visit.text("name"))


def _unseen(visit: Visit, name: str, *, before: int | None = None, limit: int) -> list[str]:
    with visit.square.journal.read() as tx:
        fact = facts.participant(tx, name)
        if fact is None:
            return []
        unseen = DirectedFilter(presence.cursor(tx, fact), before, unseen_only=True)
        return [activity_id(say.index) for say in facts.directed(tx, fact.name, unseen, limit=limit).items]


def _first_unseen(tx: Transaction, name: str) -> int | None:
    fact = facts.participant(tx, name)
    unseen = DirectedFilter(after=fact.last_join_index if fact else -1, unseen_only=True)
    return next((say.index for say in facts.directed(tx, name, unseen, limit=1).items), None)


def _index(visit: Visit, name: str) -> int | None:
    index = visit.number(name)
    return None if index is None else min(index, MAX_INDEX)


def _entries(
    tx: Transaction, visit: Visit, speakers: list[str] | None, thread: list[int] | None
) -> list[Entry]:
    after, before, chosen = _index(visit, "after"), _index(visit, "before"), _index(visit, "at")
    if chosen is not None:
        before = chosen + _AFTER_THE_CHOSEN + 1
    if thread is not None:
        after = -1 if after is None and before is None else after  # A thread is read from its start.
        thread = [
            each for each in thread if (after is None or after < each) and (before is None or each < before)
        ]
        thread = thread[-PAGE_SIZE:] if after is None else thread[:PAGE_SIZE]
    room = 1
    if visit.shown and after is None and thread is None:  # What is being read must stay on the page.
        after, room = min(visit.shown[0], MAX_INDEX) - 1, _GROWTH
    which = ActivityFilter(-1 if after is None else after, before, thread, VISIBLE_KINDS, speakers)
    page = facts.activity_heads(tx, which, newest=after is None, limit=room * PAGE_SIZE)
    acts = [facts.hydrate(tx, head) for head in page.items]
    entries: list[Entry] = []
    readers = characters = 0
    for act in reversed(acts) if after is None else acts:
        entries.append(_entry(tx, act, acts))
        readers += len(entries[-1].readers)
        characters += min(len(act.body or ""), MAX_SHOWN_CHARACTERS)
        is_full = readers > room * MOST_READERS or characters > room * _MOST_CHARACTERS
        if is_full and len(entries) > _AFTER_THE_CHOSEN:
            break
    return sorted(entries, key=lambda entry: entry.act.index)


def _entry(tx: Transaction, act: Act, page: list[Act]) -> Entry:
    if act.kind != "say":
        return Entry(act, None, [], [], None)
    receipts = {each.name: facts.receipt(tx, each.name, act.index) for each in facts.audience(tx, act.index)}
    readers = [Reader(name, receipt.at if receipt else None) for name, receipt in receipts.items()]
    answers = None if act.reply is None else facts.activity(tx, act.reply)
    replies = [other for other in page if other.reply == act.index]
    origin, asks = origin_of(tx, act.index), None
    if origin and origin.question:
        asked = questions.find(tx, origin.run, origin.question)
        asks = progress_of(tx, asked) if asked else QuestionProgress("closed", "Closed: its run is gone")
    return Entry(act, answers, replies, readers, origin, asks, _settled_by(tx, act.index, act.reply))


def _settled_by(tx: Transaction, index: int, reply: int | None) -> QuestionProgress | None:
    """Return how the question stands that has a say as its answer, if one has."""
    origin = None if reply is None else question_origin(tx, reply)
    asked = questions.find(tx, origin.run, origin.question) if origin else None
    is_its_answer = asked and asked.answer and asked.answer.via == activity_id(index)
    return progress_of(tx, asked) if asked and is_its_answer else None
