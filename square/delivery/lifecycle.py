"""What the start, the interruption and the end of a session do to its names."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from projections import host
from projections import square as facts
from projections.host.events import Cancelled
from projections.host.model import Binding
from square.delivery.ledger import ACCESS_ERRORS, Ledger, canonical, session_topic
from square.delivery.ownership import SessionNames, is_in_force, stay_of, unbind
from square.delivery.routes import FRESH_MS
from square.delivery.session import Session
from square.writing import operations

SQUARES_FOLDER = ".square"


def public_square(folder: Path) -> Path | None:
    """Return the square that every session in a folder joins, if it has one."""
    path = folder / SQUARES_FOLDER / "PUBLIC.square"
    return path if path.is_file() else None


def start(ledger: Ledger, session: Session, folder: Path, name: str | None = None) -> None:
    """Rejoin the names that left when this session last ended, and join the folder's public square."""
    with ledger.journal.read() as tx:
        known = host.bindings_of(tx, session.id)
    wanted = [(one.seat.location, one.seat.participant) for one in known if one.ended == "retired"]
    if public := public_square(folder):
        location = canonical(str(public))
        if name or all(one.seat.location != location for one in known):
            wanted.append((location, name or _generated_name(session)))
    for location, participant in wanted:
        with suppress(*ACCESS_ERRORS):
            _enter(ledger, session, location, participant)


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


def cancel(ledger: Ledger, session: Session) -> None:
    """Keep the says so far from waking a session that its user has interrupted. They can still be caught."""
    for binding in ledger.bindings(session.id):
        with suppress(*ACCESS_ERRORS):
            with ledger.square_journal(binding.seat.location).read() as tx:
                through = facts.header(tx).last_index
            if through > binding.cancelled_through:
                with ledger.journal.write() as tx:
                    host.record(tx, Cancelled(binding.seat, through))
                    tx.ring(session_topic(session.id))


def end(ledger: Ledger, session: Session) -> None:
    """Leave under every name that the session still has."""
    for binding in ledger.bindings(session.id):
        with suppress(*ACCESS_ERRORS):
            _retire(ledger, session, binding)


def _enter(ledger: Ledger, session: Session, location: str, name: str) -> None:
    journal = ledger.square_journal(location)
    session_names = SessionNames(ledger, session, journal)
    old = session_names.latest(name)
    with journal.write() as tx:
        fact = facts.participant(tx, name)
        if fact and old and old.ended == "retired" and old.seat.stay == stay_of(tx, fact):
            operations.join(tx, name)
        elif old and old.ended == "retired" and fact and fact.joined:
            return  # Someone else has joined under it since.
        else:
            operations.join_implicitly(tx, name)
    session_names.bind(name)


def _retire(ledger: Ledger, session: Session, binding: Binding) -> None:
    journal, name = ledger.square_journal(binding.seat.location), binding.seat.participant
    with journal.read() as tx:
        in_force = is_in_force(tx, binding)
    # The ledger goes first: if the host kills us now, the name is free, and is not taken to have left.
    unbind(ledger, binding, "retired" if in_force else "left")
    with journal.write() as tx:
        if is_in_force(tx, binding):
            SessionNames(ledger, session, journal).drop_routes(tx, name)
            operations.done(tx, name)


def _generated_name(session: Session) -> str:
    digest = sha256(session.id.encode(errors="surrogatepass")).hexdigest()
    return f"{session.channel.removesuffix('-code')}-{digest[:12]}"
