"""Looking a name up on the roster, with the right error for one that is missing or has left."""

from collections.abc import Callable, Iterable

from journal import Transaction
from projections import square as facts
from projections.square.model import ParticipantFact
from square.errors import SquareError, invalid, quoted
from square.limits import MAX_NAME_CHARACTERS
from square.rules.mentions import likely_name
from square.rules.names import check_name


def look_up(tx: Transaction, name: str) -> ParticipantFact | None:
    """Check a name and return whoever has it. A migrated name may be longer than a new one."""
    found = facts.participant(tx, name) if isinstance(name, str) else None
    if found is None and isinstance(name, str) and len(name) > MAX_NAME_CHARACTERS:
        raise SquareError(
            "invalid_name", f"{quoted(name)} is too long: a name has up to {MAX_NAME_CHARACTERS} characters"
        )
    check_name(name)
    return found


def require_actor(tx: Transaction, name: str) -> ParticipantFact:
    """Return the participant who is about to act, or raise `not_joined`."""
    found = look_up(tx, name)
    if found is None:
        raise _not_joined(name)
    return found


def require_known(tx: Transaction, name: str) -> ParticipantFact:
    """Return a participant whom an argument names, or raise an error that suggests a similar name."""
    found = look_up(tx, name)
    if found is None:
        likely = likely_name(name, [fact.name for fact in facts.roster(tx)])
        fix = f"did you mean @{likely}?" if likely else "check the name, or join under it"
        raise invalid(f"@{name} has never joined this square: {fix}", reason="never_joined")
    return found


def require_standing(fact: ParticipantFact) -> None:
    """Refuse someone who has left, or who never came in."""
    if fact.done:
        raise SquareError("already_done", f"@{fact.name} has left this square: join again")
    if not fact.joined:
        raise _not_joined(fact.name)


def standing_name(tx: Transaction, name: str) -> str:
    """Return the roster's spelling of a name, and refuse a name that is not standing."""
    found = require_actor(tx, name)
    require_standing(found)
    return found.name


def has_left(tx: Transaction) -> Callable[[str], bool]:
    """Return a test of whether a name was in the square and has left."""
    return lambda name: (fact := facts.participant(tx, name)) is not None and fact.done


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return names as a tuple. A single string is one name, and not a sequence of letters."""
    return (names,) if isinstance(names, str) else tuple(names)


def _not_joined(name: str) -> SquareError:
    return SquareError("not_joined", f"@{name} has not joined this square: join first")
