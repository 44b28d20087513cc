"""The square as a whole: its status, its participants and its snapshot."""

from typing import Literal

from journal import Transaction
from projections import square as facts
from projections.square.model import ParticipantFact
from square.limits import DEFAULT_TIMINGS, Timings
from square.reading import presence
from square.results import Hold, Member, ParticipantStatus, Snapshot, Status, activity_of
from square.rules.names import activity_id, name_order


def listening(tx: Transaction, name: str) -> tuple[str, ...]:
    """Return whom a participant listens to, oldest first."""
    return tuple(fact.target for fact in facts.attention(tx, name) if fact.kind == "listen")


def participants(tx: Transaction, timings: Timings = DEFAULT_TIMINGS) -> list[ParticipantStatus]:
    """Return the status of every participant, the most recently active first."""
    watching = _watching(tx, timings)
    statuses = [_status_of(tx, fact, fact.name in watching) for fact in facts.roster(tx)]
    return sorted(statuses, key=lambda status: (-status.last_active_at, name_order(status.name)))


def status(tx: Transaction, timings: Timings = DEFAULT_TIMINGS) -> Status:
    """Return the square at a glance."""
    header, count, hold = facts.header(tx), facts.headcount(tx), facts.hold(tx)
    latest = facts.activity(tx, header.last_public)
    return Status(
        now=tx.now,
        hard_cap=header.hard_cap,
        throttle_per_minute=header.throttle,
        active_count=count.standing,
        done_count=count.done,
        hold_active=hold is not None,
        hold_reason=hold.body if hold else None,
        hold_actor=hold.actor if hold else None,
        hold_at=hold.at if hold else None,
        participants=tuple(participants(tx, timings)),
        latest_act=activity_of(latest) if latest else None,
    )


def snapshot(tx: Transaction, timings: Timings = DEFAULT_TIMINGS) -> Snapshot:
    """Return a detached copy of the square's state."""
    header, context, hold = facts.header(tx), facts.context(tx), facts.hold(tx)
    watching = _watching(tx, timings)
    members = tuple(
        Member(
            fact.name,
            "joined" if fact.joined else "done",
            None if (cursor := presence.cursor(tx, fact)) < 0 else activity_id(cursor),
            fact.joined and fact.name in watching,
            listening(tx, fact.name),
        )
        for fact in facts.roster(tx)
    )
    return Snapshot(
        context="\n".join((*context.preamble, *context.warmup)),
        act_count=header.activity_count,
        hard_cap=header.hard_cap,
        throttle_per_minute=header.throttle,
        held=Hold(hold.actor, hold.body) if hold else None,
        participants=members,
        receipts=frozenset((receipt.owner, receipt.index) for receipt in facts.receipts(tx)),
    )


def _watching(tx: Transaction, timings: Timings) -> set[str]:
    now, leases = facts.lease_time(tx), facts.all_leases(tx)
    return {owner for owner, lease in leases.items() if presence.is_lease_fresh(lease, now, timings)}


def _status_of(tx: Transaction, fact: ParticipantFact, is_watching: bool) -> ParticipantStatus:
    seen_at = facts.receipt_facts(tx, fact.name).latest_at if fact.joined else None
    here: Literal["watching", "active"] = "watching" if is_watching else "active"
    return ParticipantStatus(
        name=fact.name,
        state="active" if fact.joined else "done" if fact.done else "not joined",
        presence=here if fact.joined else "done" if fact.done else "never-joined",
        activity_count=fact.say_count,
        last_active_at=fact.last_active_at if seen_at is None else max(fact.last_active_at, seen_at),
        unread_activity_count=presence.unread_count(tx, fact) if fact.joined else 0,
        pending_mention_count=fact.pending_count,
        listening=listening(tx, fact.name),
    )
