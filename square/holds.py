"""Ending a hold, which also wakes the flows that were waiting to speak."""

from journal import WriteTransaction
from square.results import Acted
from square.writing import operations


def resume(tx: WriteTransaction, name: str) -> Acted:
    """End a hold, for participants and for flows."""
    resumed = operations.resume(tx, name)
    wake_held_flows(tx)
    return resumed


def wake_held_flows(tx: WriteTransaction) -> None:
    """Let the flows that found the square held try again, if this journal has any flows."""
    if "flows" in tx.catalog():
        from square.flows.reactions import wake_speakers  # Only a journal with flows loads flowkit.

        wake_speakers(tx)
