"""Tables that follow from the log: applied as events are appended, rebuilt and checked by replay."""

from projections.projection import Projection
from projections.replay import rebuild, replay
from projections.verify import Problem, Report, verify

__all__ = ["Problem", "Projection", "Report", "rebuild", "replay", "verify"]
