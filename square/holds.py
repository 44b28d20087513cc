"""Holding the square and resuming it. This lies above `square.flows`, since a resume wakes flows too."""

from journal import WriteTransaction
from square.limits import check_text, tidy
from square.results import Acted
from square.rules import roster, topics
from square.writing.operations import land_activity


def hold(tx: WriteTransaction, name: str, reason: str = "") -> Acted:
    """Stop all says and waiting catches until anyone resumes."""
    actor = roster.standing_name(tx, name)
    check_text(reason, "the reason")
    tx.ring(topics.EVERYONE)
    return Acted(land_activity(tx, "hold", actor, body=tidy(reason)))


def resume(tx: WriteTransaction, name: str) -> Acted:
    """End a hold, for participants and for flows."""
    actor = roster.standing_name(tx, name)
    tx.ring(topics.EVERYONE)
    wake_held_flows(tx)
    return Acted(land_activity(tx, "resume", actor))


def wake_held_flows(tx: WriteTransaction) -> None:
    """Let the flows that found the square held try again, if this journal has any flows."""
    if "flows" in tx.catalog():
        from square.flows.reactions import wake_waiting_speakers  # Only a journal with flows loads flowkit.

        wake_waiting_speakers(tx)
