"""The square's busiest rows, held in memory through one batch of events.

Every activity changes the head and its actor's row, and adds rows that the next few events often ask
about. A rebuild that went to the tables for each would take three times as long.
"""

from collections.abc import Collection, Iterable
from operator import attrgetter

from msgspec.structs import replace

from journal import Tables
from journal.core.store import Row
from projections.square import (
    activity_index,
    attention_index,
    audience_index,
    participant_index,
    receipt_index,
)
from projections.square.head import Head
from projections.square.model import (
    Act,
    AttentionFact,
    ParticipantFact,
    Receipt,
    ReceiptFacts,
    Recipient,
    name_key,
)

_FIRST_ACT = attrgetter("first_index")


class Batch:
    """A write-back cache. Its reads see its writes at once, and the tables get them at `flush`."""

    def __init__(self, tx: Tables) -> None:
        self._tx = tx
        self._head: Head | None = None
        self._participants: dict[str, ParticipantFact | None] = {}
        self._changed: dict[str, ParticipantFact] = {}
        self._incoming: dict[str, list[AttentionFact]] = {}
        self._actors: dict[int, str | None] = {}
        self._activities: list[Row] = []
        self._audience: dict[tuple[str, int], audience_index.Entry] = {}
        self._receipts: list[Receipt] = []
        self._readers: dict[str, ReceiptFacts] = {}

    @property
    def head(self) -> Head:
        self._head = self._head or Head(self._tx)
        return self._head

    def participant(self, name: str) -> ParticipantFact | None:
        key = name_key(name)
        if key not in self._participants:
            self._participants[key] = participant_index.participant(self._tx, name)
        return self._participants[key]

    def standing(self) -> list[str]:
        """Return the names of all who are standing, in roster order."""
        self._cache(participant_index.standing(self._tx))
        return _standing(self._participants.values())

    def standing_among(self, names: Collection[str]) -> list[str]:
        """Return those of these names that are standing, as the roster spells and orders them."""
        keys = set(map(name_key, names))
        if unknown := [name for name in names if name_key(name) not in self._participants]:
            self._cache(participant_index.standing(self._tx, unknown))
        return _standing(map(self._participants.get, keys))

    def put(self, fact: ParticipantFact) -> None:
        key = name_key(fact.name)
        self._participants[key] = self._changed[key] = fact

    def incoming_attention(self, sender: str) -> list[AttentionFact]:
        if sender not in self._incoming:
            self._incoming[sender] = attention_index.incoming_attention(self._tx, sender)
        return self._incoming[sender]

    def set_attention(self, fact: AttentionFact) -> None:
        attention_index.put(self._tx, fact)
        self._incoming.clear()

    def stop_listening(self, listener: str, target: str | None = None) -> None:
        attention_index.stop_listening(self._tx, listener, target)
        self._incoming.clear()

    def actor_of(self, index: int) -> str | None:
        """Return who made an activity, if it exists and anyone did."""
        if index in self._actors:
            return self._actors[index]
        found = activity_index.activity_head(self._tx, index)
        return None if found is None else found.actor

    def add_activity(self, act: Act, ordinal: int | None) -> None:
        totals = self.head.advance(act)
        self._actors[act.index] = act.actor
        self._activities.append(activity_index.row_of(act, ordinal, totals, self._tx.record.version))

    def add_recipient(self, index: int, place: int, recipient: Recipient) -> None:
        """Record that a say reached someone, and add it to their counts."""
        fact = self.participant(recipient.name)
        assert fact is not None
        ordinal = fact.directed_count + 1
        unseen, pending = fact.unseen_count + 1, fact.pending_count + 1
        self.put(replace(fact, directed_count=ordinal, unseen_count=unseen, pending_count=pending))
        self._audience[recipient.name, index] = audience_index.Entry(recipient, index, place, ordinal)

    def add_receipt(self, receipt: Receipt) -> None:
        """Record a receipt. Only one in the roster's spelling takes a say out of the unseen ones."""
        owner, index = receipt.owner, receipt.index
        self._receipts.append(receipt)
        old = self._readers.get(owner) or receipt_index.facts_of(self._tx, owner)
        self._readers[owner] = ReceiptFacts(
            receipt.at if old.latest_at is None else max(old.latest_at, receipt.at),
            index if index > old.latest_index and self.actor_of(index) is not None else old.latest_index,
        )
        fact = self.participant(owner)
        if fact is not None and fact.name == owner and self._mark_seen(owner, index):
            was_pending = fact.joined and fact.last_join_index < index
            unseen, pending = fact.unseen_count - 1, fact.pending_count - was_pending
            self.put(replace(fact, unseen_count=unseen, pending_count=pending))

    def flush(self) -> None:
        tx = self._tx
        if self._head is not None:
            self._head.write()
        participant_index.put_all(tx, self._changed.values())
        activity_index.insert_all(tx, self._activities)
        audience_index.insert_all(tx, self._audience.values())
        receipt_index.insert_all(tx, self._receipts, self._readers)
        Batch.__init__(self, tx)

    def _cache(self, facts: Iterable[ParticipantFact]) -> None:
        for fact in facts:
            self._participants.setdefault(name_key(fact.name), fact)

    def _mark_seen(self, owner: str, index: int) -> bool:
        """Mark a say as seen by a recipient, and say whether it had reached them unseen."""
        entry = self._audience.get((owner, index))
        if entry is None:
            return audience_index.mark_seen(self._tx, owner, index)
        was_seen, entry.seen = entry.seen, True
        return not was_seen


def _standing(facts: Iterable[ParticipantFact | None]) -> list[str]:
    return [fact.name for fact in sorted((each for each in facts if each and each.joined), key=_FIRST_ACT)]
