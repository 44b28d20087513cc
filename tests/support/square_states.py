"""A square's whole state, read through the product, in the layout of the reference data."""

import msgspec

from projections import square as facts
from projections.square.model import DirectedFilter
from square.reading import presence


def unseen(tx, name):
    pages = facts.walk_directed(tx, name, DirectedFilter(unseen_only=True))
    return [say.index for page in pages for say in page]


def pending(tx):
    """Return each participant's pending says, found in small pages as a sweep would."""
    found, after = {}, -1
    while (page := facts.pending_audience(tx, after, facts.header(tx).last_index, 3)).items:
        for group in page.items:
            for recipient in group.recipients:
                found.setdefault(recipient.name, []).append(group.index)
        after = page.items[-1].index
        if not page.has_more:
            break
    return found


def state_of(square):
    statuses = {status.name: status for status in square.participants()}
    with square.journal.read() as tx:
        header, hold, roster, waiting = facts.header(tx), facts.hold(tx), facts.roster(tx), pending(tx)
        attention = [msgspec.to_builtins(one) for fact in roster for one in facts.attention(tx, fact.name)]
        return {
            "at": tx.now,
            "revision": header.revision,
            "next_index": header.next_index,
            "hold": hold and {"actor": hold.actor, "reason": hold.body, "at": hold.at},
            "attention": sorted(attention, key=lambda fact: fact["since_index"]),
            "receipts": in_order(msgspec.to_builtins(facts.receipts(tx))),
            "roster": [
                {
                    "name": fact.name,
                    "first_index": fact.first_index,
                    "joined": fact.joined,
                    "done": fact.done,
                    "say_count": fact.say_count,
                    "last_active_at": fact.last_active_at,
                    "last_join_index": None if fact.last_join_index < 0 else fact.last_join_index,
                    "cursor": presence.cursor(tx, fact),
                    "behind": presence.unread_count(tx, fact),
                    "pending": waiting.get(fact.name, []),
                    "unseen": unseen(tx, fact.name),
                    "presence_anchor": presence.last_witnessed(tx, fact),
                    "terminal": presence.end_of_conversation(tx, fact),
                    "status": {
                        "presence": statuses[fact.name].presence,
                        "last_active_at": statuses[fact.name].last_active_at,
                        "unread": statuses[fact.name].unread_activity_count,
                        "pending": statuses[fact.name].pending_mention_count,
                    },
                }
                for fact in roster
            ],
        }


def in_order(receipts):
    return sorted(receipts, key=lambda receipt: (receipt["owner"], receipt["index"]))
