"""The square: reading it, and taking part under a name.

Reading a page marks nothing as seen. Speaking marks what the page showed, and a button marks the rest.
"""

from contextlib import suppress
from typing import NamedTuple

from starlette.responses import RedirectResponse, Response

from journal import Transaction
from journal_tools.ui import rounds
from journal_tools.ui.visits import BadRequest, Done, Page, Visit, link
from projections import square as facts
from projections.square.model import MAX_INDEX, VISIBLE_KINDS, Act, ActivityFilter
from projections.square.origins import Origin
from square import Participant, SquareError
from square.flows import origin_of
from square.limits import MAX_PAGE
from square.reading import views
from square.rules.names import activity_id

PAGE_SIZE = 50
MOST_READERS = 3000
"""Each receipt is a read of its own, so a page of messages to many people ends early."""
_AFTER_THE_CHOSEN = 10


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


def show(visit: Visit) -> Page:
    """Show the latest activities, those `before` or `after` an index, or those around the one `at` it."""
    if not visit.console.square():
        return Page("no_square.html", {})
    with visit.console.journal.read() as tx:
        status = views.status(tx)
        me = facts.participant(tx, visit.remembered.get("participant", ""))
        speakers = [visit.text("from")] if visit.text("from") else None
        entries = _entries(tx, visit, speakers)

        def has(*, after: int = -1, before: int | None = None) -> bool:
            which = ActivityFilter(after, before, kinds=VISIBLE_KINDS, actors=speakers)
            return bool(facts.activity_heads(tx, which, newest=before is not None, limit=1).items)

        reply = _index(visit, "reply")
        context = {
            "status": status,
            "purpose": "\n".join(facts.context(tx).preamble).strip(),
            "entries": entries,
            "has_older": bool(entries) and has(before=entries[0].act.index),
            "has_newer": bool(entries) and has(after=entries[-1].act.index),
            "me": me if me and me.joined else None,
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
    """Speak, or reply."""
    speaker, reply = _speaker(visit), _index(visit, "reply")
    for id in visit.fields.getlist("shown")[:PAGE_SIZE]:
        with suppress(SquareError):  # The square may have been built anew since the page showed it.
            speaker.catch(id=id)
    try:
        said = speaker.express(
            visit.text("body"),
            bell="bell" in visit.fields,
            reply=None if reply is None else activity_id(reply),
        )
    except SquareError as refusal:
        if refusal.code != "behind":
            raise
        raise BadRequest(
            "earlier words to you are still unseen: read them, or mark them all as seen"
        ) from None
    reached = ", ".join(f"@{recipient.name}" for recipient in said.audience)
    return Done(
        f"Said to {reached}." if reached else "Said, but to nobody: an @name reaches someone.", "square"
    )


def catch_up(visit: Visit) -> Done:
    """Mark all that was said to a participant as seen."""
    speaker = _speaker(visit)
    while speaker.catch(limit=MAX_PAGE).remaining:
        pass
    return Done("Marked as seen.", "square")


def _speaker(visit: Visit) -> Participant:
    return visit.square.participant(visit.text("name"))


def _index(visit: Visit, name: str) -> int | None:
    index = visit.number(name)
    return None if index is None else min(index, MAX_INDEX)


def _entries(tx: Transaction, visit: Visit, speakers: list[str] | None) -> list[Entry]:
    after, before, chosen = _index(visit, "after"), _index(visit, "before"), _index(visit, "at")
    if chosen is not None:
        before = chosen + _AFTER_THE_CHOSEN + 1
    which = ActivityFilter(-1 if after is None else after, before, kinds=VISIBLE_KINDS, actors=speakers)
    page = facts.activity_heads(tx, which, newest=after is None, limit=PAGE_SIZE)
    acts = [facts.hydrate(tx, head) for head in page.items]
    entries: list[Entry] = []
    for act in reversed(acts) if after is None else acts:
        entries.append(_entry(tx, act, acts))
        if len(entries) > _AFTER_THE_CHOSEN and sum(len(each.readers) for each in entries) > MOST_READERS:
            break
    return sorted(entries, key=lambda entry: entry.act.index)


def _entry(tx: Transaction, act: Act, page: list[Act]) -> Entry:
    if act.kind != "say":
        return Entry(act, None, [], [], None)
    receipts = {each.name: facts.receipt(tx, each.name, act.index) for each in facts.audience(tx, act.index)}
    readers = [Reader(name, receipt.at if receipt else None) for name, receipt in receipts.items()]
    answers = None if act.reply is None else facts.activity(tx, act.reply)
    replies = [other for other in page if other.reply == act.index]
    return Entry(act, answers, replies, readers, origin_of(tx, act.index))
