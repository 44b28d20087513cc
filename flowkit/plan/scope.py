"""Where a node was made: in which file, under which flows, and inside which fan-out."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import walk_tb
from types import FrameType
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from flowkit.authority.capabilities import UNLIMITED, Ceiling
from flowkit.authority.effects import Effects

if TYPE_CHECKING:
    from flowkit.authoring.declaration import Declaration
    from flowkit.plan.nodes import Item, Node

STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")  # noqa: PTH120 (compared as text)
"""How the names of Python's own files begin."""

_OURS = __file__.removesuffix("plan/scope.py")


class Site(Struct, frozen=True, gc=False):
    """A line of the author's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller_site(*, skip: int = 0) -> Site | None:
    """Return the nearest line on the stack that is the author's, past `skip` frames known to be ours."""
    frame: Any = sys._getframe(1 + skip)
    while frame is not None and (frame.f_code.co_filename.startswith(_OURS) or _is_plumbing(frame)):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno)


def raising_site(error: BaseException) -> Site | None:
    """Return the last line, on an error's way, of the first file that is the author's."""
    sites = [
        Site(frame.f_code.co_filename, line)
        for frame, line in walk_tb(error.__traceback__)
        if not _is_plumbing(frame)
    ]
    return next((site for site in reversed(sites) if site.file == sites[0].file), None)


def _is_plumbing(frame: FrameType) -> bool:
    """A library that makes nodes for its callers says so with `__flowkit_library__ = True` in each module."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in sys.stdlib_module_names:  # An author's module may have such a name too.
        return frame.f_code.co_filename.startswith(STANDARD_LIBRARY)
    return package == "flowkit" or "__flowkit_library__" in frame.f_globals


class Scope(Struct, frozen=True):
    """What the nodes made in one body, or in one action's code, have in common."""

    owners: "tuple[Declaration[..., Any], ...]" = ()
    """The flows, or the action, whose code is running, outermost first."""
    ceiling: Ceiling = UNLIMITED
    effects: Effects | None = None
    item: "Item | None" = None
    unused: "dict[Node[Any], None]" = {}


current_scope: ContextVar[Scope | None] = ContextVar("flowkit_scope", default=None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current_scope.set(scope)
    try:
        yield
    finally:
        current_scope.reset(token)


def per_item(item: "Item") -> Scope:
    return replace(current_scope.get() or Scope(), item=item)
