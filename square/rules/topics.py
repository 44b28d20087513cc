"""What waiters listen for. A say rings only those it concerns, so a crowd sleeps through the rest."""

from projections.square.model import name_key

ACTIVITY = "square/activity"
"""Any activity landed."""

EVERYONE = "square/everyone"
"""Something that may end anyone's wait: a hold, a resume, a reset, or the last peer leaving."""

RESUMED = "square/resumed"
"""What a flow that found the square held waits on."""


def inbox(name: str) -> str:
    """Return the topic that rings when something changes for one participant."""
    return f"square/to/{name_key(name)}"
