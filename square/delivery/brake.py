"""The brake, which keeps agents from waking each other for ever.

A session counts how often in a row the says of other agents have started or prolonged its turn. A
prompt or a say from a person starts the count again, and so does work. At the limit its mail is kept,
and is neither shown nor woken for.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from projections import host
from projections.square.origins import origin_of
from square.delivery.inbox import Mail
from square.delivery.ledger import Ledger
from square.delivery.state import SessionState, all_states, read_state, update_state
from square.reading import agents
from square.tasks import question_origin


def allows(ledger: Ledger, mail: Sequence[Mail]) -> bool:
    """Return whether one session's mail may start or prolong a turn."""
    state = read_state(ledger, mail[0].binding.session_id) if mail else None
    return state is None or state.wakes < ledger.timings.wake_limit or _is_from_person_or_flow(ledger, mail)


def count(ledger: Ledger, mail: Sequence[Mail]) -> None:
    """Count a turn that one session's mail has started or prolonged."""
    starts_again = _is_from_person_or_flow(ledger, mail)

    def counted(state: SessionState) -> SessionState:
        return replace(state, wakes=0 if starts_again else state.wakes + 1)

    update_state(ledger, mail[0].binding.session_id, counted)


def release(ledger: Ledger, location: str) -> list[str]:
    """Let the paused agents of a square be woken again, and return their names."""
    with ledger.journal.read() as tx:
        paused = {id for id, state in all_states(tx).items() if state.wakes >= ledger.timings.wake_limit}
        bindings = [
            one for one in host.bindings_in(tx, location) if one.session_id in paused and not one.ended
        ]
    for binding in bindings:
        update_state(ledger, binding.session_id, lambda state: replace(state, wakes=0))
    return [binding.seat.participant for binding in bindings]


def notice(ledger: Ledger) -> str:
    """Return what the person at a paused session is told."""
    return (
        f"Other agents have woken this one {ledger.timings.wake_limit} times in a row, with no person and no "
        "work between, so the square has paused its wakes. Its mail is kept. To go on, type anything here, "
        "or run `square wake`."
    )


def _is_from_person_or_flow(ledger: Ledger, mail: Sequence[Mail]) -> bool:
    """Return whether any of this is a person's say, or a flow's task or question."""
    for one in mail:
        with ledger.square_journal(one.binding.seat.location).read() as tx:
            origin = origin_of(tx, one.say.index)
            if origin is None and agents.mark_of(tx, one.say.actor) is None:
                return True
            if origin is not None and origin.about is None and question_origin(tx, one.say.index):
                return True
    return False
