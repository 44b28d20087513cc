"""What each agent is doing, and why each waiting say is unseen, as far as this user's ledger can tell."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from journal import Journal
from projections import host
from projections import square as facts
from projections.host.model import Evidence
from projections.square.model import DirectedFilter, DirectedHead, Time, name_key
from square.delivery import routes
from square.delivery.inbox import Mail, mail_of
from square.delivery.ledger import Ledger, canonical
from square.delivery.ownership import is_in_force, own_bindings
from square.delivery.state import availability
from square.reading import agents
from square.results import Availability, Result
from square.rules.names import activity_id

State: TypeAlias = Literal[
    "presented-not-delivered", "wake-accepted", "wake-unknown", "unreachable", "awaiting"
]

PROBLEMS: tuple[State, ...] = ("wake-unknown", "unreachable")


class UnseenSay(Result, frozen=True):
    """A say that one recipient has not seen."""

    id: str
    recipient: str
    sender: str
    at: Time
    state: State
    why: str


def classify(
    mail: Mail | None, *, can_be_woken: bool, doing: Availability | None, is_overdue: bool
) -> tuple[State, str]:
    """Return the first state that fits a say, and the reason. `mail` is None if no session has the name."""
    if doing == "away":
        return "awaiting", "its session has ended: it waits for the next one under this name"
    if mail is None:
        return "unreachable" if is_overdue else "awaiting", "no session of yours has this name: it must catch"
    if doing == "dead":
        return "unreachable", "its host has died: it waits for the next session under this name"
    if mail.was_shown:
        return "presented-not-delivered", "it was shown in part, and is seen once it is caught"
    if mail.wake is not None and mail.wake.outcome == "accepted":
        return "wake-accepted", "the host took a wake, and the agent has yet to look"
    if mail.wake is not None and mail.wake.outcome == "unknown":
        return "wake-unknown", mail.wake.message
    if failure := _failure(mail.wake) or _failure(mail.presentation):
        return "unreachable", failure
    if mail.is_cancelled:
        return "awaiting", "the user interrupted the session, so it waits for a boundary or a catch"
    if doing == "paused":
        return "awaiting", "agents have woken it too often in a row: give it a prompt, or run `square wake`"
    if doing == "working" or mail.catch_until is not None:
        return "awaiting", "the session is at work, and will come to it"
    if can_be_woken:
        return "awaiting", "no wake has been sent yet"
    return "unreachable" if is_overdue else "awaiting", "no sender can wake this session: it must look"


def unseen_says(ledger: Ledger, journal: Journal) -> list[UnseenSay]:
    """Return every say that someone standing has not seen, oldest first, without loading any text."""
    found: list[tuple[DirectedHead, UnseenSay]] = []
    with journal.read() as tx, ledger.journal.read() as ledger_tx:
        all_routes = facts.routes(tx)
        bindings = {
            name_key(binding.seat.participant): binding
            for binding in host.bindings_in(ledger_tx, canonical(journal.location))
            if is_in_force(tx, binding)
        }
        for fact in facts.roster(tx):
            if not fact.joined or not fact.unseen_count:
                continue
            binding = bindings.get(name_key(fact.name))
            mail = {one.say.index: one for one in mail_of(ledger, tx, binding)} if binding else {}
            doing: Availability | None = "away" if agents.is_away(tx, fact.name) else None
            can_be_woken = False
            if binding is not None:
                doing = availability(ledger, ledger_tx, binding.session_id)
                is_watched = ledger.watcher_of(ledger_tx, binding.session_id) == "alive"
                can_be_woken = is_watched or bool(routes.selected(all_routes, binding))
            after = binding.after if binding else fact.last_join_index
            unseen = DirectedFilter(after=after, unseen_only=True)
            for say in (say for page in facts.walk_directed(tx, fact.name, unseen) for say in page):
                is_overdue = tx.now - say.at > ledger.timings.notify_delivery_wait_ms
                piece = mail.get(say.index)
                state = classify(piece, can_be_woken=can_be_woken, doing=doing, is_overdue=is_overdue)
                found.append((say, UnseenSay(activity_id(say.index), fact.name, say.actor, say.at, *state)))
    return [waiting for _, waiting in sorted(found, key=lambda pair: pair[0].index)]


def availabilities(ledger: Ledger, journal: Journal, names: Iterable[str]) -> dict[str, Availability]:
    """Return what the session that has each of these names is doing, where its host reports that."""
    found = {}
    with journal.read() as tx, ledger.journal.read() as ledger_tx:
        for name in names:
            binding = host.binding(ledger_tx, canonical(journal.location), name)
            if binding is None or not is_in_force(tx, binding):
                continue
            is_own = binding in own_bindings(ledger_tx, binding.session_id)  # A subagent reports nothing.
            if is_own and (doing := availability(ledger, ledger_tx, binding.session_id)):
                found[name] = doing
    return found


def _failure(attempt: Evidence | None) -> str | None:
    if attempt is None or attempt.outcome != "failed":
        return None
    return f"{attempt.means} {attempt.attempt} failed: {attempt.message}"
