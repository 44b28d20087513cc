"""The file formats of @astrosheep/square: moving a square in from either, and out to the newer."""

from square.legacy.export import export
from square.legacy.migrate import migrate
from square.legacy.state import Counts

__all__ = ["Counts", "export", "migrate"]
