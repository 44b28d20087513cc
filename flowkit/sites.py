"""Finding the line of the author's code that an error should name."""

import os
import sys
from traceback import walk_tb
from types import FrameType
from typing import Any

from msgspec import Struct

STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")  # noqa: PTH120 (compared as text)
"""How the names of Python's own files begin."""


class Site(Struct, frozen=True, gc=False):
    """A line of the author's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller_site() -> Site | None:
    """Return the nearest line on the stack that is the author's."""
    frame: Any = sys._getframe(1)
    while frame is not None and _is_library_frame(frame):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno)


def raising_site(error: BaseException) -> Site | None:
    """Return the author's line at which an error arose: the last in the traceback's first file of theirs."""
    sites = [
        Site(frame.f_code.co_filename, line)
        for frame, line in walk_tb(error.__traceback__)
        if not _is_library_frame(frame)
    ]
    return next((site for site in reversed(sites) if site.file == sites[0].file), None)


def _is_library_frame(frame: FrameType) -> bool:
    """Whether a frame is Python's, flowkit's, or that of a module that sets `__flowkit_library__ = True`."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in sys.stdlib_module_names:  # An author's module may have such a name too.
        return frame.f_code.co_filename.startswith(STANDARD_LIBRARY)
    return package == "flowkit" or "__flowkit_library__" in frame.f_globals
