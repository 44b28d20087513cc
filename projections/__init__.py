"""Tables that follow from the log: applied as events are appended, rebuilt and checked by replay."""

from journal.maintenance.checking import Problem
from projections.backup import backup
from projections.projection import Projection
from projections.replay import rebuild, replay
from projections.verify import Report, verify

__all__ = ["Problem", "Projection", "Report", "backup", "rebuild", "replay", "verify"]
