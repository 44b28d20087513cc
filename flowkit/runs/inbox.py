"""What is sent to a run: signals, which complete a wait point once, and messages, which queue."""

from flowkit.errors import InvalidValue, Refused
from flowkit.runs.lookup import existing
from flowkit.runs.topics import message_topic, signal_topic
from flowkit.runs.transitions import wake, wake_receiver
from flowkit.values.codec import store_undeclared
from flowkit.values.masking import masked, refuse_secret
from journal import WriteTransaction
from journal.common.names import name_fault
from projections.flows import Run, inbox, runs
from projections.flows.events import MessageSent, Signalled, Typed, stream_of


def checked_label(text: str, what: str) -> str:
    if fault := name_fault(text, what, blank=True):
        raise Refused("invalid_name", fault)
    return text


def stored(value: object, what: str, code: str = "invalid_value") -> Typed:
    """Return a value from outside in its stored form, or refuse it."""
    try:
        typed = store_undeclared(value, what)
        refuse_secret(typed.data, what)
    except InvalidValue as error:
        raise Refused(code, masked(str(error))) from None
    return typed


def signal(tx: WriteTransaction, run: str, signalled: Signalled) -> bool:
    """Complete a wait point, whether or not the run has reached it. Return false if it was complete."""
    found = existing(tx, run)
    if inbox.signal(tx, run, checked_label(signalled.name, "a signal's name")) is not None:
        return False
    _require_open(found)
    tx.append(stream_of(run), signalled)
    wake(tx, signal_topic(run, signalled.name))
    return True


def send(tx: WriteTransaction, run: str, message: MessageSent) -> bool:
    """Queue a message. Return false if one with its key has been sent before."""
    found = existing(tx, run)
    name = checked_label(message.name, "a message's name")
    if message.key is not None and inbox.was_sent(
        tx, run, name, checked_label(message.key, "a message's key")
    ):
        return False
    _require_open(found)
    refuse_secret(message.key or "", "the message's key")
    tx.append(stream_of(run), message)
    if found.due_at != runs.NOW and runs.is_due(found.due_at, tx):
        wake(tx, message_topic(run, name))  # A timer is overdue, and may have beaten any one of them.
    else:
        wake_receiver(tx, run, name)
    return True


def _require_open(run: Run) -> None:
    if run.status.ended:
        raise Refused("not_open", f"run {run.id!r} is {run.status}, so nothing would receive this")
