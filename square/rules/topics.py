"""The topics that the square's writers ring. A say rings only those it reaches, so others stay asleep."""

from projections.square.model import name_key

ACTIVITY = "square/activity"
"""Rings for every activity."""

EVERYONE = "square/everyone"
"""Rings for what may end anyone's wait: a hold, a resume, a reset, or the last peer leaving."""

RESUMED = "square/resumed"
"""A flow that found the square held waits on this topic."""


def inbox(name: str) -> str:
    """Return the topic that rings when something changes for one participant."""
    return f"square/to/{name_key(name)}"
