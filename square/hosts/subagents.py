"""Keeping a subagent of Claude Code from its parent's name and mail.

Its shell has its parent's session id, so only hooks can tell the two apart. The names that it uses are
noted before its command runs, and their mail waits for its own `catch`.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from projections.host.model import Binding
from projections.square.model import name_key
from square.delivery.ledger import Ledger
from square.delivery.ownership import own_bindings
from square.delivery.state import SessionState, state_of, update_state
from square.hosts.hook_events import HookEvent

_REFUSAL = (
    "You are a subagent, and this would act under your parent's name in the square. "
    "Join under a name of your own, and give it to every command: square --as NAME ..."
)


def note_names(ledger: Ledger, event: HookEvent) -> str | None:
    """Note the names that a subagent's event shows it to use. Return why its command is refused, if it is."""
    with ledger.journal.read() as tx:
        state, bindings = state_of(tx, event.session_id), own_bindings(tx, event.session_id)
    if state is None:
        return None
    commands = [command for call in event.calls for command in call.square_commands]
    parents = {name_key(binding.seat.participant) for binding in bindings}
    used = {name_key(command.name) for command in commands if command.name} - parents
    if event.hook_event_name != "PreToolUse":  # A script may have joined, under a name that it did not show.
        used.update(_additional_names(bindings, since=state.at))
    if used:
        _change_names(ledger, event, lambda names: names | used)
    for command in commands if parents else ():
        if command.name is None or (name_key(command.name) in parents and command.verb in ("catch", "done")):
            return _REFUSAL
    return None


def take_back_names(ledger: Ledger, event: HookEvent) -> None:
    """Note that the parent itself is about to join under a name, even if a subagent has used it."""
    commands = (command for call in event.calls for command in call.square_commands)
    if joined := {name_key(command.name) for command in commands if command.name and command.verb == "join"}:
        _change_names(ledger, event, lambda names: names - joined)


def _additional_names(bindings: list[Binding], since: int) -> Iterator[str]:
    """Yield the keys of the names taken since a time, in squares where the session had one already."""
    squares = set()
    for binding in sorted(bindings, key=lambda one: one.after):
        if binding.seat.location in squares and binding.updated_at >= since:
            yield name_key(binding.seat.participant)
        squares.add(binding.seat.location)


def _change_names(ledger: Ledger, event: HookEvent, change: Callable[[set[str]], set[str]]) -> None:
    def changed(state: SessionState) -> SessionState:
        return replace(state, subagent_names=tuple(sorted(change(set(state.subagent_names)))))

    update_state(ledger, event.session_id, changed)
