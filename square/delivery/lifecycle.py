"""What the start, the interruption and the end of a session do to its names.

A name that someone chose outlives its session: it is *away*, and its mail waits for whoever takes it
next. A name that was generated for one session leaves with it.
"""

import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from projections import host
from projections import square as facts
from projections.host.events import Cancelled
from projections.host.model import Binding
from projections.square.model import DirectedFilter
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, session_topic
from square.delivery.ownership import SessionNames, is_in_force, own_bindings, unbind
from square.delivery.routes import FRESH_MS
from square.delivery.session import Session
from square.delivery.state import SessionState, read_state, update_state
from square.environment import public_square
from square.errors import invalid
from square.reading import agents
from square.writing import operations

_GENERATED = re.compile(r"[\w-]+-[0-9a-f]{12}")


def start(
    ledger: Ledger,
    session: Session,
    folder: Path,
    name: str | None = None,
    *,
    is_name_inherited: bool = False,
    terminal: str = "",
    predecessor: str | None = None,
) -> None:
    """Take back the names that this session had, or its `predecessor`, and join the folder's public square.

    It joins under `name`, unless that was meant for another session.
    """
    public = public_square(folder)
    location = canonical(str(public)) if public else None
    if name and location and not is_name_inherited:
        with suppress(*ACCESS_ERRORS):
            is_name_inherited = SessionNames(ledger, session, ledger.square_journal(location)).is_anothers(
                name
            )
    inherited, name = (name, None) if is_name_inherited else (None, name)
    now = ledger.journal.clock.now()

    def begun(old: SessionState) -> SessionState:
        return replace(
            session.first_state(now),
            started_at=old.started_at,
            wakes=old.wakes,
            subagent_names=old.subagent_names,
            inherited_name=inherited,
            terminal=terminal,
        )

    update_state(ledger, session.id, begun, first=session.first_state(now))
    with ledger.journal.read() as tx:
        known = host.bindings_of(tx, session.id)
        if predecessor is not None:
            known += own_bindings(tx, predecessor, ended="retired")
    if predecessor is not None:
        update_state(ledger, predecessor, lambda old: replace(old, successor=session.id))
    wanted = [(one.seat.location, one.seat.participant) for one in known if one.ended == "retired"]
    if location and (name or all(one.seat.location != location for one in known)):
        wanted.append((location, name or _generated_name(session)))
    for place, participant in wanted:
        with suppress(*ACCESS_ERRORS):
            _enter(ledger, session, place, participant)


def renew(ledger: Ledger, session: Session, bindings: list[Binding]) -> None:
    """Keep a long session's bindings and routes from running out, and end those that have lapsed."""
    for binding in bindings:
        if binding.updated_at <= ledger.journal.clock.now() - FRESH_MS:
            with suppress(*ACCESS_ERRORS):
                journal = ledger.square_journal(binding.seat.location)
                with journal.read() as tx:
                    in_force = is_in_force(tx, binding)
                if in_force:
                    SessionNames(ledger, session, journal).bind(binding.seat.participant)
                else:
                    unbind(ledger, binding, "left")


def cancel(ledger: Ledger, session: Session, at: int | None = None) -> None:
    """Keep the says so far, or up to a time, from waking a session that its user has interrupted."""
    for binding in ledger.bindings(session.id):
        with suppress(*ACCESS_ERRORS):
            with ledger.square_journal(binding.seat.location).read() as tx:
                through = facts.header(tx).last_index
                if at is not None:
                    unseen = DirectedFilter(after=binding.after, unseen_only=True)
                    pages = facts.walk_directed(tx, binding.seat.participant, unseen)
                    through = max((say.index for page in pages for say in page if say.at <= at), default=-1)
            if through > binding.cancelled_through:
                with ledger.journal.write() as tx:
                    host.record(tx, Cancelled(binding.seat, through))
                    tx.ring(session_topic(session.id))


def end(ledger: Ledger, session: Session, *, is_cleared: bool = False) -> None:
    """Give up the session's names. One that `is_cleared` keeps even a generated one, for its successor."""
    now = ledger.journal.clock.now()

    def ended(state: SessionState) -> SessionState:
        return replace(state, phase="cleared" if is_cleared else "ended", at=now, offered=())

    update_state(ledger, session.id, ended, first=session.first_state(now))
    for binding in ledger.bindings(session.id):
        with suppress(*ACCESS_ERRORS):
            _retire(ledger, session, binding, leaves=is_generated(binding) and not is_cleared)


def is_generated(binding: Binding) -> bool:
    """Return whether a name was made up for a session, and not chosen."""
    name = binding.seat.participant
    return name.startswith(_prefix(binding.channel)) and _GENERATED.fullmatch(name) is not None


def drop_generated_names(ledger: Ledger, session: Session) -> None:
    """Leave under a generated name that nobody has used, once the session has chosen one in that square."""
    with ledger.journal.read() as ledger_tx:
        bindings = own_bindings(ledger_tx, session.id)
    named_in = {binding.seat.location for binding in bindings if not is_generated(binding)}
    for binding in filter(is_generated, bindings):
        if binding.seat.location in named_in:
            with suppress(*ACCESS_ERRORS):
                journal, name = ledger.square_journal(binding.seat.location), binding.seat.participant
                names = SessionNames(ledger, session, journal)
                with journal.write() as tx:
                    fact = facts.participant(tx, name)
                    if fact and not fact.say_count and not fact.directed_count and is_in_force(tx, binding):
                        names.drop_routes(tx, name)
                        operations.done(tx, name)
                names.unbind(name)


def acting_name(names: SessionNames, variable: str | None) -> str | None:
    """Return a session's name for a command that gives none. `variable` is SQUARE_PARTICIPANT_NAME."""
    state = read_state(names.ledger, names.session.id)
    if variable is not None and not (state and state.inherited_name == variable):
        return variable
    bindings = names.bindings()
    found = [one.seat.participant for one in [one for one in bindings if not is_generated(one)] or bindings]
    if len(found) > 1:
        raise invalid(f"this session has several names here: pass --as with one of {', '.join(found)}")
    return found[0] if found else None


def is_reached_when_idle(ledger: Ledger, session: Session) -> bool:
    """Return whether mail starts a turn by itself, so that the agent need not wait for it."""
    is_routed = session.paseo_agent is not None or session.channel == "codex"
    return is_routed or read_state(ledger, session.id) is not None


def _enter(ledger: Ledger, session: Session, location: str, name: str) -> None:
    journal = ledger.square_journal(location)
    session_names = SessionNames(ledger, session, journal)
    old = session_names.latest(name)
    with journal.write() as tx:
        fact = facts.participant(tx, name)
        if fact and old and old.ended == "retired" and old.seat.stay == agents.stay_of(tx, fact):
            if agents.mark_of(tx, name) != "away":  # It left with its session, and not by choice.
                operations.join(tx, name)
        elif old and old.ended == "retired" and fact and fact.joined:
            return  # Someone else has joined under it since.
        else:
            operations.join_implicitly(tx, name)
    session_names.bind(name)


def _retire(ledger: Ledger, session: Session, binding: Binding, *, leaves: bool) -> None:
    journal, name = ledger.square_journal(binding.seat.location), binding.seat.participant
    with journal.read() as tx:
        in_force = is_in_force(tx, binding)
    # The ledger goes first: if the host kills us now, the name is free, and is not taken to have left.
    unbind(ledger, binding, "retired" if in_force else "left")
    with journal.write() as tx:
        if is_in_force(tx, binding):
            SessionNames(ledger, session, journal).drop_routes(tx, name)
            if leaves:
                operations.done(tx, name)
            else:
                agents.put_mark(tx, name, binding.seat.stay, "away")


def _prefix(channel: str) -> str:
    return f"{channel.removesuffix('-code')}-"


def _generated_name(session: Session) -> str:
    return _prefix(session.channel) + sha256(session.id.encode(errors="surrogatepass")).hexdigest()[:12]
