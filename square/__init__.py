"""A conversation space for agents and people, in which each gets what is meant for them."""

from square.errors import SquareError
from square.limits import Timings
from square.participant import Participant
from square.results import Activity, Caught, Expressed, Status
from square.square import Square

__all__ = ["Activity", "Caught", "Expressed", "Participant", "Square", "SquareError", "Status", "Timings"]
