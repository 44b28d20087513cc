"""A conversation space for agents and people, in which each gets what is meant for them."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Acted",
    "Activity",
    "Caught",
    "Delivery",
    "Entered",
    "Expressed",
    "Participant",
    "ParticipantStatus",
    "Snapshot",
    "Square",
    "SquareError",
    "Status",
    "Timings",
]

if TYPE_CHECKING:
    from square.errors import SquareError
    from square.limits import Timings
    from square.participant import Participant
    from square.results import (
        Acted,
        Activity,
        Caught,
        Delivery,
        Entered,
        Expressed,
        ParticipantStatus,
        Snapshot,
        Status,
    )
    from square.square import Square
else:
    _HOMES = {"Participant": "participant", "Square": "square", "SquareError": "errors", "Timings": "limits"}

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that a command or a hook pays only for the modules that it needs.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"square.{_HOMES.get(name, 'results')}"), name)

    def __dir__() -> list[str]:
        return __all__
